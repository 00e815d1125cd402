"""What indexing and an epoch cost on a mock of the Hugging Face Hub, in requests and in bytes.

The mock enforces the quota that the hub documents for users with no token, in real windows of five
minutes, so the check may wait for one to end. "Needed" are the bytes of the footers and of the
wanted columns' pages, by pyarrow's account. Every epoch starts from an empty cache.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b

import shardstream as ss
from benchmarks.checks import harness
from benchmarks.checks.harness import Row, at_most, equal
from benchmarks.processes import call
from tests.support.hub import ANONYMOUS, URL, mock_hub
from tests.support.parquet_files import documents, needed_bytes, rows_of

FIELDS = ["id", "tokens"]
PRO = {"api": 2500, "resolvers": 12_000}
LARGE_FILES, LARGE_ROWS = 4, 20_000
"""So many of the files have three shards each."""


def checksum(rows):
    """A sum that does not depend on the order."""
    return sum(int.from_bytes(blake2b(repr(row).encode(), digest_size=8).digest()) for row in rows)


def index(output):
    ss.index(URL, output)
    yield {}


def epoch(source, fields, shuffled=True, rank=0, world_size=1):
    ds = ss.open(source, fields=fields)
    ds = ds.shuffle(seed=0) if shuffled else ds
    with ss.Loader(ds, workers=2, rank=rank, world_size=world_size) as loader:
        yield {"checksum": checksum(loader)}


def check(files, rows, ranks):
    sizes = [LARGE_ROWS] * LARGE_FILES + [rows] * (files - LARGE_FILES)
    corpus = [documents(number, size, min(size // 2, 1000)) for number, size in enumerate(sizes)]
    expected = {
        bool(fields): sum(checksum(rows_of([data], fields)) for data in corpus)
        for fields in (None, FIELDS)
    }
    stored = sum(map(len, corpus))
    yield Row("The corpus", f"{files:,} files, {stored / 1e6:,.0f} MB")
    yield Row("Needed for two columns", f"{needed_bytes(corpus, FIELDS) / 1e6:,.1f} MB")
    with mock_hub() as hub, tempfile.TemporaryDirectory() as folder:
        hub.commit({f"data/{number:05}.parquet": data for number, data in enumerate(corpus)})
        manifest = f"{folder}/corpus.manifest"

        def run(function, *arguments, **variables):
            variables |= {"HF_ENDPOINT": hub.endpoint, "HF_HOME": folder, "HF_TOKEN": ""}
            return call(f"{__spec__.name}:{function}", *arguments, variables=variables)

        def start(new_window=True):
            hub.sent = 0
            hub.requests.clear()
            if new_window:
                hub.new_window()

        def costs(name):
            kinds = "api", "resolvers", "cdn"
            counts = ", ".join(f"{hub.requests[kind]:,}" for kind in kinds)
            yield Row(f"{name}: requests to the API, resolvers and CDN", counts)
            yield equal("Of those, refused", hub.requests["refused"], 0)

        def outcome(name, found, fields, indexing=0, machines=1):
            yield from costs(name)
            ratio = (hub.sent - indexing) / needed_bytes(corpus, fields)
            yield at_most("The epoch's bytes over those needed", ratio, 1.2 * machines, "x")
            same = sum(one["checksum"] for one in found) == expected[bool(fields)]
            yield Row("Values equal pyarrow's", str(same), "True", same)

        start()
        run("index", manifest)
        yield from costs("Indexing")
        yield at_most("Its bytes over the corpus's", (indexing := hub.sent) / stored, 1.05, "x")
        start(new_window=False)
        found = [run("epoch", manifest, FIELDS, False)]
        yield from outcome("At once, another program's epoch of two columns", found, FIELDS)
        for fields, name in (None, "all columns"), (FIELDS, "two columns"):
            start()
            found = [run("epoch", URL, fields)]
            yield from outcome(f"Indexing and a shuffled epoch of {name}", found, fields, indexing)
        for bucket, quota in ANONYMOUS.items():
            yield at_most(f"The most {bucket} requests in one window", hub.most[bucket], quota, "")

        hub.quota = PRO  # What follows counts requests, and need not wait for windows.
        for machines in 1, ranks:

            def rank(number, machines=machines):
                cache = f"{folder}/cache-{number % machines}-of-{machines}"
                return run("epoch", manifest, FIELDS, True, number, ranks, SHARDSTREAM_CACHE=cache)

            start()
            with ThreadPoolExecutor(ranks) as threads:
                found = list(threads.map(rank, range(ranks)))
            name = f"{ranks} ranks with {machines} cache(s), two columns"
            yield from outcome(name, found, FIELDS, machines=machines)


if __name__ == "__main__":
    harness.run(check, __doc__, files=2000, rows=100, ranks=2)
