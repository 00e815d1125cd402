"""Storing elements as files that can be entered anywhere, and that ordinary tools still read.

A file is a run of small zstd frames with the seekable format's table after them, or of gzip
members. Its bytes depend on the pieces alone, wherever those were made.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from shardstream.blocks.columns import Block
from shardstream.errors import BadFileError, UsageError
from shardstream.formats import encoders
from shardstream.indexer.indexing import index
from shardstream.indexer.placing import Folder
from shardstream.indexer.publishing import publish
from shardstream.manifest.manifest import Manifest
from shardstream.manifest.paths import MANIFEST_NAME

SUFFIXES = {"zstd": ".zst", "gzip": ".gz", None: ""}
FILE_BYTES = 512 << 20
_FRAME_BYTES = 1 << 20
_SEEK_TABLE, _SEEKABLE = 0x184D2A5E, 0x8F92EAB1


class Frame(NamedTuple):
    stored: bytes
    plain_size: int


class Encoded(NamedTuple):
    """Whole records, ready for a file."""

    frames: list[Frame]
    records: int


def encode_piece(block: Block, format: str, compression: str | None) -> Encoded:
    return Encoded(compress(encoders.encode(block, format), compression), len(block))


def write(
    pieces: Callable[[], Iterable[Encoded]],
    folder: Folder,
    *,
    format: str,
    compression: str | None,
    stamp: str,
    agrees: Callable[[Manifest], bool],
    sources: Sequence[Manifest] = (),
) -> Manifest:
    """Stores `pieces()`, unless `folder` has an earlier result of this `stamp` that `agrees`."""
    if compression not in SUFFIXES:
        raise UsageError(f'compression must be "zstd", "gzip" or None, not {compression!r}.')
    suffix = encoders.extension(format) + SUFFIXES[compression]

    def name(number: int) -> str:
        return f"part-{number:06}{suffix}"

    def fill(draft: Path) -> None:
        remaining, records = iter(pieces()), 0

        def one_file(first: Encoded) -> Iterator[Frame]:
            nonlocal records
            size = 0
            for piece in chain([first], remaining):
                yield from piece.frames
                records += piece.records
                size += sum(frame.plain_size for frame in piece.frames)
                if size >= FILE_BYTES:
                    return

        firsts = chain([next(remaining, Encoded([], 0))], remaining)
        for number, first in enumerate(firsts):
            save(draft / name(number), one_file(first), compression)
        check_count(index(draft, draft / MANIFEST_NAME, format=format), records)

    stamp = f"{stamp}{suffix}"
    return publish(
        folder, fill, stamp=stamp, agrees=agrees, sources=sources, names=[name(0)], replace=True
    )


def compress(plain: bytes | memoryview, compression: str | None) -> list[Frame]:
    pack: Callable[[memoryview], bytes] = bytes
    if compression == "zstd":
        import zstandard

        pack = zstandard.ZstdCompressor(write_checksum=True).compress
    elif compression == "gzip":
        from isal import isal_zlib

        pack = lambda data: isal_zlib.compress(data, wbits=31)  # noqa: E731
    view = memoryview(plain)
    parts = [view[start : start + _FRAME_BYTES] for start in range(0, len(view), _FRAME_BYTES)]
    return [Frame(pack(part), len(part)) for part in parts or [view]]


def save(path: Path, frames: Iterable[Frame], compression: str | None) -> None:
    table = bytearray()
    frames = iter(frames)
    first = next(frames, None) or compress(b"", compression)[0]  # No frame at all is not gzip.
    with open(path, "xb") as file:
        for stored, plain_size in chain([first], frames):
            file.write(stored)
            table += struct.pack("<II", len(stored), plain_size)
        if compression == "zstd":
            table += struct.pack("<IBI", len(table) // 8, 0, _SEEKABLE)
            file.write(struct.pack("<II", _SEEK_TABLE, len(table)) + table)


def check_count(manifest: Manifest, expected: int) -> None:
    if manifest.records != expected:
        raise BadFileError(
            f"{expected:,} records were written and {manifest.records:,} read back, so nothing "
            f"was kept. They do not stay apart as {manifest.format.name}."
        )
