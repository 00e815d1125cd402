"""How much a shuffled epoch reads from the disk when the page cache starts without the corpus.

A machine whose memory holds the whole corpus never reads a page twice, however scattered the
reads. So this also shows how far reading gets ahead of delivery: about the page cache needed.
"""

import os

import shardstream as ss
from benchmarks.checks import harness
from benchmarks.checks.harness import Row, equal
from benchmarks.processes import call, family, total
from shardstream.order.lanes import WINDOW_BYTES


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bytes():
    return total(family(), "io", "read_bytes")


def epoch(corpus, manifest):
    for path in *corpus.paths, manifest:
        evict(path)
    size = sum(map(os.path.getsize, corpus.paths))
    records = ss.open(manifest, fields=["id", "text"])
    ids, lead, before = [], 0, disk_bytes()
    with ss.Loader(records.shuffle(seed=0).batch(256), workers=2) as loader:
        for step, batch in enumerate(loader):
            ids.append(batch["id"].copy())
            if step % 50 == 0:
                lead = max(lead, disk_bytes() - before - size * step / len(loader))
        read = disk_bytes() - before
    yield {"once": harness.seen_once(ids, corpus.records), "read": read / size, "lead": lead}


def check(windows, keep):
    with harness.temporary(
        harness.documents(windows * WINDOW_BYTES, ".jsonl", 100), keep
    ) as corpus:
        found = call(f"{__spec__.name}:epoch", corpus, harness.indexed(corpus))
    yield equal("Records given exactly once", found["once"], corpus.records)
    # Much less than the whole corpus would mean that the cache was not cold.
    read = found["read"]
    yield Row("Read from disk", f"{read:.2f}x the corpus", "1x to 1.2x", 0.99 <= read <= 1.2)
    yield Row("Read ahead of delivery, at most", f"{found['lead'] / WINDOW_BYTES:.2f} windows")


if __name__ == "__main__":
    harness.run(check, __doc__, windows=10.0, keep=False)
