"""A shuffled epoch over HTTP, from an empty cache, with and without 50 ms added to each request.

It needs the `http` extra.
"""

from statistics import median
from time import perf_counter

import shardstream as ss
from benchmarks.checks import harness
from benchmarks.checks.server import serving
from benchmarks.consuming import touch
from benchmarks.contestants.shardstream import loaded
from benchmarks.corpora import warm
from benchmarks.processes import call


def index(urls, output):
    output.parent.mkdir(parents=True, exist_ok=True)
    output.unlink(missing_ok=True)
    ss.index(urls, output)
    yield {}


def epoch(manifest):
    start = perf_counter()
    batches = ss.open(manifest, fields=["text"]).shuffle(seed=0).batch(256)
    count = sum(map(touch, loaded(batches, 1, workers=2)))
    yield {"seconds": perf_counter() - start, "count": count}


def check(gigabytes, rounds, keep):
    for suffix in ".jsonl", ".jsonl.zst":
        corpus = harness.documents(gigabytes * 1e9, suffix, 16)
        with harness.temporary(corpus, keep), serving(corpus) as server:
            manifest, found = corpus.derived("remote.manifest"), {0: [], 0.05: []}
            call(f"{__spec__.name}:index", server.urls, manifest)
            for delay in [*found] * rounds:
                warm(corpus.folder)
                server.delay = delay
                found[delay].append(call(f"{__spec__.name}:epoch", manifest))
        pairs = list(zip(*found.values(), strict=True))
        yield harness.equal(f"{suffix}: records", pairs[-1][1]["count"], corpus.records)
        seconds = median(near["seconds"] for near, _ in pairs)
        yield harness.Row(f"{suffix}: an epoch without the delay", f"{seconds:.1f} s")
        shares = [100 * near["seconds"] / far["seconds"] for near, far in pairs]
        yield harness.at_least(f"{suffix}: speed with the delay", shares, 80, "%")


if __name__ == "__main__":
    harness.run(check, __doc__, gigabytes=4.0, rounds=3, keep=False)
