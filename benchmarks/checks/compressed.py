"""A shuffled epoch of a corpus that can only be decoded forward, through a smaller cache."""

import os
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import shardstream as ss
from benchmarks.checks import harness
from benchmarks.checks.harness import Row, at_most, equal
from benchmarks.processes import call
from shardstream.indexer.build import open_manifest

CACHE_BYTES = 2_500_000_000
FORMS = {
    "16 .jsonl.zst": (".jsonl.zst", 16),
    "16 .json.gz": (".json.gz", 16),
    "1 .jsonl.zst": (".jsonl.zst", 1),
}


def cache_bytes():
    size = 0
    for path in Path(os.environ["SHARDSTREAM_CACHE"]).glob("*/*"):
        with suppress(FileNotFoundError):
            size += path.stat().st_blocks * 512
    return size


def epoch(corpus, manifest):
    records = ss.open(manifest, fields=["id", "text"])
    ids, cached, start = [], 0, perf_counter()
    with ss.Loader(records.shuffle(seed=0).batch(256), workers=2) as loader:
        for step, batch in enumerate(loader):
            ids.append(batch["id"].copy())
            if step % 100 == 0:
                cached = max(cached, cache_bytes())
        yield {
            "seconds": perf_counter() - start,
            "length": len(records),
            "once": harness.seen_once(ids, corpus.records),
            "cached": cached,
            "decoded": loader.stats().bytes_decoded,
            "plain": open_manifest(manifest).nbytes,
        }


def check(gigabytes, keep):
    for form, (suffix, files) in FORMS.items():
        with harness.temporary(harness.documents(gigabytes * 1e9, suffix, files), keep) as corpus:
            found = call(
                f"{__spec__.name}:epoch",
                corpus,
                harness.indexed(corpus),
                variables={"SHARDSTREAM_CACHE_SIZE": str(CACHE_BYTES)},
            )
        plain, decoded = found["plain"], found["decoded"] / found["plain"]
        yield Row(f"{form}: epoch", f"{plain / 1e9:.2f} GB in {found['seconds']:.1f} s")
        yield equal(f"{form}: len", found["length"], corpus.records)
        yield equal(f"{form}: records given exactly once", found["once"], corpus.records)
        yield at_most(f"{form}: cache", found["cached"] / 1e9, CACHE_BYTES / 1e9, " GB")
        yield at_most(f"{form}: private memory", found["memory"] / 1e6, 500, " MB")
        # Less than the whole corpus would mean that the loader's count is wrong.
        yield Row(f"{form}: decompressed", f"{decoded:.2f}x", "1x to 1.2x", 1 <= decoded <= 1.2)


if __name__ == "__main__":
    harness.run(check, __doc__, gigabytes=4.0, keep=False)
