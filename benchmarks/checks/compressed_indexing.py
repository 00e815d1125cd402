"""Indexing compressed text, against decompressing it and nothing more on the same cores.

What seek points take is how much more indexing stores than for the same records uncompressed.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import zstandard
from isal import igzip

import shardstream as ss
from benchmarks.checks import harness
from benchmarks.contestants.shardstream import index
from benchmarks.corpora import warm
from benchmarks.processes import call
from benchmarks.workloads import DOCUMENTS, LINES

CORPORA = [
    replace(LINES, suffix=".txt.zst"),
    replace(LINES, suffix=".txt.gz"),
    DOCUMENTS,
    replace(DOCUMENTS, suffix=".json.gz"),
]


SEEK_POINT_PERCENT = {".gz": 1, ".zst": 4}


def opened(path):
    return (zstandard if path.endswith(".zst") else igzip).open(path, "rb")


def decompress(path):
    """Both libraries release the GIL."""
    buffer = bytearray(1 << 20)
    with opened(path) as file:
        while file.readinto(buffer):
            pass


def bare(corpus):
    start = perf_counter()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(decompress, corpus.paths))
    yield {"seconds": perf_counter() - start}


def indexing(corpus):
    start = perf_counter()
    [records] = index(corpus, 1)
    yield {"seconds": perf_counter() - start, "records": records}


def bytes_below(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def stored(path):
    """All that indexing a file leaves: in its manifest, beside that and in the cache."""
    before = bytes_below(".")
    ss.index(path, f"{Path(path).name}.manifest")
    return bytes_below(".") - before


def growth(corpus):
    """By the first file, against a decompressed copy of it."""
    path = Path(corpus.paths[0])
    with opened(str(path)) as source, open(path.stem, "wb") as copy:
        shutil.copyfileobj(source, copy)
    yield {"percent": 100 * (stored(path) - stored(path.stem)) / path.stat().st_size}


def check(rounds):
    for corpus in CORPORA:
        shares = []
        for _ in range(rounds):
            warm(corpus.make().folder)
            theirs, ours = (
                call(f"{__spec__.name}:{side}", corpus) for side in ("bare", "indexing")
            )
            shares.append(100 * theirs["seconds"] / ours["seconds"])
        name = f"{corpus.kind}{corpus.suffix}"
        yield harness.equal(f"{name}: records", ours["records"], corpus.records)
        yield harness.at_least(f"{name}: speed, of bare decompression's", shares, 65, "%")
        percent = call(f"{__spec__.name}:growth", corpus)["percent"]
        limit = SEEK_POINT_PERCENT[Path(corpus.paths[0]).suffix]
        yield harness.at_most(f"{name}: seek points, of the file's size", percent, limit, "%")


if __name__ == "__main__":
    harness.run(check, __doc__, rounds=5, checkout="")
