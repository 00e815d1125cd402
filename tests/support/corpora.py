"""Small corpora, and short ways to read them below the Dataset."""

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

from shardstream.indexer import scanning
from shardstream.manifest.reader import Reader
from shardstream.storage.counters import counters

SHARD = 4096


@pytest.fixture
def small_shards(monkeypatch):
    """So that kilobytes make many shards, and a file of 64 KiB is scanned in pieces."""
    monkeypatch.setattr(scanning, "SHARD_BYTES", SHARD)
    monkeypatch.setattr(scanning, "PIECE_BYTES", 8 * SHARD)


def lines(count, seed=0, longest=120):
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
    """Compressed as the name says."""
    compress = {".gz": gzip.compress, ".zst": zstandard.compress}.get(path.suffix, bytes)
    return write(path, compress(text_of(rows)))


def write_jsonl(path, records):
    return write_lines(path, map(json.dumps, records))


def write_corpus(folder, files=3, count=200, suffix=".txt"):
    """Gives every line."""
    parts = [lines(count, seed) for seed in range(files)]
    for number, part in enumerate(parts):
        write_lines(folder / f"{number:05}{suffix}", part)
    return [line for part in parts for line in part]


def rewrite(path, data):
    """With a later time, however coarse the file system's clock."""
    before = path.stat().st_mtime_ns
    path.write_bytes(data)
    os.utime(path, ns=(before + 10**9, before + 10**9))


def overwrite_unnoticed(path, data):
    """With the same size and time."""
    status = path.stat()
    assert path.write_bytes(data) == status.st_size
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def bgzf(data, size=1000):
    def member(plain):
        deflated = zlib.compress(plain, wbits=-15)
        head = struct.pack(
            "<4sIBBH2sHH", b"\x1f\x8b\x08\x04", 0, 0, 255, 6, b"BC", 2, len(deflated) + 25
        )
        return head + deflated + struct.pack("<II", zlib.crc32(plain), len(plain))

    return b"".join(map(member, [*pieces(data, size), b""]))


def read_all(manifest, **options):
    return Reader(manifest, **options).read(np.arange(manifest.records)).elements()


def shuffled_equals(manifest, expected):
    positions = np.random.default_rng(0).permutation(len(expected))
    found = Reader(manifest).read(positions).elements()
    return len(manifest) == len(expected) and found == [expected[at] for at in positions]


@contextmanager
def moving():
    """Afterwards, holds the bytes that were read, decoded and fetched in the block."""
    moved = replace(counters)
    yield moved
    for name, before in vars(moved).items():
        setattr(moved, name, getattr(counters, name) - before)


@contextmanager
def scans():
    """Afterwards, holds the number of files that each indexer in the block scanned."""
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
