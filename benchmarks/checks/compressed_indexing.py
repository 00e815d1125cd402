"""Indexing compressed text, against decompressing it and nothing more on the same cores."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from time import perf_counter

import zstandard
from isal import igzip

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


def decompress(path):
    """Both libraries release the GIL."""
    buffer = bytearray(1 << 20)
    with (zstandard if path.endswith(".zst") else igzip).open(path, "rb") as file:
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
        yield harness.at_least(f"{name}: speed, of bare decompression's", shares, 70, "%")


if __name__ == "__main__":
    harness.run(check, __doc__, rounds=5)
