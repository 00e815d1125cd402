"""Helpers that write small corpora, and read them with a `Reader` instead of a Dataset."""

import gzip
import json
import logging
import os
import struct
import zlib
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import zstandard

from shardstream.indexer import scan
from shardstream.reading.reader import Reader
from shardstream.storage.counters import counters

SHARD = 4096


@pytest.fixture
def small_shards(monkeypatch):
    """Shrinks shards, so that kilobytes make many, and a file of 64 KiB is scanned in parallel."""
    monkeypatch.setattr(scan, "SHARD_BYTES", SHARD)
    monkeypatch.setattr(scan, "SEGMENT_BYTES", 8 * SHARD)


def lines(count, seed=0, longest=120):
    """Distinct lines of text of random lengths, each with a character that is not ASCII."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, longest // 2, count).tolist()
    return [f"{seed}:{number} é{rng.bytes(size).hex()}" for number, size in enumerate(sizes)]


def text_of(rows):
    return "".join(f"{row}\n" for row in rows).encode()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def write_lines(path, rows):
    """Writes rows as lines, compressed if the path ends in .gz or .zst."""
    compress = {".gz": gzip.compress, ".zst": zstandard.compress}.get(path.suffix, bytes)
    return write(path, compress(text_of(rows)))


def write_jsonl(path, records):
    return write_lines(path, map(json.dumps, records))


def write_corpus(folder, files=3, count=200, suffix=".txt"):
    """Writes several text files into `folder`, and returns all their lines in order."""
    parts = [lines(count, seed) for seed in range(files)]
    for number, part in enumerate(parts):
        write_lines(folder / f"{number:05}{suffix}", part)
    return [line for part in parts for line in part]


def rewrite(path, data):
    """Replaces a file's bytes and makes its time later, however coarse the file system's clock."""
    before = path.stat().st_mtime_ns
    path.write_bytes(data)
    os.utime(path, ns=(before + 10**9, before + 10**9))


def overwrite_unnoticed(path, data):
    """Replaces a file's bytes but keeps its size and time, so only a checksum can tell."""
    status = path.stat()
    assert path.write_bytes(data) == status.st_size
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def flipped(data, at):
    """`data` with one bit of the byte at `at` flipped."""
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def slices_of(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def bgzf(data, size=1000):
    """Compresses `data` as bgzip does, in gzip members of `size` plain bytes each."""

    def member(plain):
        deflated = zlib.compress(plain, wbits=-15)
        head = struct.pack(
            "<4sIBBH2sHH", b"\x1f\x8b\x08\x04", 0, 0, 255, 6, b"BC", 2, len(deflated) + 25
        )
        return head + deflated + struct.pack("<II", zlib.crc32(plain), len(plain))

    return b"".join(map(member, [*slices_of(data, size), b""]))


def read_all(manifest, **options):
    return Reader(manifest, **options).read(np.arange(manifest.records)).elements()


def shuffled_equals(manifest, expected):
    """Whether reading all of a manifest's records in a random order gives `expected`'s."""
    positions = np.random.default_rng(0).permutation(len(expected))
    found = Reader(manifest).read(positions).elements()
    return len(manifest) == len(expected) and found == [expected[at] for at in positions]


@contextmanager
def counting_io():
    """Gives counters that, after the `with` block, hold the bytes it read, decoded and fetched."""
    moved = replace(counters)
    yield moved
    for name, before in vars(moved).items():
        setattr(moved, name, getattr(counters, name) - before)


@contextmanager
def scans():
    """Gives a list that gains the number of files scanned by each indexing in the `with` block."""
    counts, log, handler = [], logging.getLogger("shardstream"), logging.Handler()
    handler.emit = lambda record: (
        record.msg.startswith("Scanning") and counts.append(record.args[0])
    )
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield counts
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
