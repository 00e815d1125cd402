"""Many real files, a synthetic manifest of 10^10 records, and a range of as many."""

import shutil
import sys
import tempfile
from itertools import repeat
from pathlib import Path
from time import perf_counter

import numpy as np

import shardstream as ss
from benchmarks.checks import harness
from benchmarks.checks.harness import Row, at_most, equal
from benchmarks.corpora import Corpus, warm
from benchmarks.environments import WORK
from benchmarks.processes import call
from shardstream.indexer.build import open_manifest
from shardstream.manifest.writer import write_manifest

HUGE = 10**10
SYNTHETIC_FILES = 1_000_000


def index(corpus, output):
    start = perf_counter()
    records = len(ss.index(corpus.folder, output))
    yield {"seconds": perf_counter() - start, "records": records}


def reopen(manifest):
    start = perf_counter()
    len(ss.open(manifest))
    yield {"seconds": perf_counter() - start}


def add_one(corpus, manifest):
    """Python's audit events tell which of the corpus's files the indexer opens."""
    added, opened = corpus.folder / f"added{corpus.suffix}", set()

    def audit(event, arguments):
        if event == "open" and str(arguments[0]).endswith(corpus.suffix):
            opened.add(arguments[0])

    shutil.copy(corpus.paths[0], added)
    sys.addaudithook(audit)
    try:
        records = len(ss.index(corpus.folder, manifest, workers=0))
    finally:
        added.unlink()
    yield {"opened": len(opened), "records": records}


def synthesise(folder):
    """One real file of 1 KiB records is listed a million times, by the manifest's own writer.

    Its format is `bin`, which needs no table of offsets. That would take 40 GB, and is only ever
    read a shard at a time.
    """
    np.zeros((HUGE // SYNTHETIC_FILES, 512), np.uint16).tofile(folder / "tokens.bin")
    one = open_manifest(folder / "tokens.bin", dtype="uint16", length=512)
    files = repeat(one.indexed(0), SYNTHETIC_FILES)
    write_manifest(str(folder / "huge.manifest"), one.storage, one.settings, files)
    yield {}


def seek(manifest):
    start = perf_counter()
    whole = ss.open(manifest) if manifest else ss.from_items(range(HUGE))
    length = len(whole)
    train, _ = whole.train_test_split(0.1, seed=0)
    batches = train.shuffle(seed=0).batch(64)
    with ss.Loader(batches, workers=0, rank=511, world_size=1024) as loader:
        loader.seek(len(loader) // 2)
        next(iter(loader))
        yield {"seconds": perf_counter() - start, "length": length}


def many_files(files, folder, keep):
    seconds = []
    for count in files // 10, files:
        manifest = folder / f"{count}.manifest"
        with harness.temporary(Corpus("lines", 10 * count, ".txt", count), keep) as corpus:
            warm(corpus.folder)
            found = call(f"{__spec__.name}:index", corpus, manifest)
            opening = call(f"{__spec__.name}:reopen", manifest)
            adding = call(f"{__spec__.name}:add_one", corpus, manifest)
        seconds.append(found["seconds"])
        yield equal(f"{count:,} files: records", found["records"], corpus.records)
        yield Row(f"{count:,} files: indexing", f"{found['seconds']:.2f} s")
        yield at_most(
            f"{count:,} files: opening the manifest", 1000 * opening["seconds"], 100, " ms"
        )
        # The new one is scanned, and the head of the first tells the folder's format.
        name, opened = f"{count:,} files and one more: files opened", adding["opened"]
        yield Row(name, str(opened), "1 or 2", 1 <= opened <= 2)
        yield equal(
            f"{count:,} files and one more: records", adding["records"], corpus.records + 10
        )
    yield at_most("Indexing ten times the files", seconds[1] / seconds[0], 12, "x")


def huge(folder):
    call(f"{__spec__.name}:synthesise", folder)
    for name, manifest in ("A million files", folder / "huge.manifest"), ("A range", None):
        found = call(f"{__spec__.name}:seek", manifest)
        yield equal(f"{name}: len", found["length"], HUGE)
        steps = "open, split, shuffle, seek and one batch, as rank 511 of 1,024"
        yield at_most(f"{name}: {steps}", found["seconds"], 2, " s")
        yield at_most(f"{name}: private memory", found["memory"] / 1e6, 300, " MB")


def check(files, keep):
    WORK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        yield from many_files(files, Path(folder), keep)
        yield from huge(Path(folder))


if __name__ == "__main__":
    harness.run(check, __doc__, files=100_000, keep=False)
