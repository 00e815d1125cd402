"""Writing records to compressed files that allow random access, and that ordinary tools read.

A file is a series of small zstd frames followed by the seekable format's table, or a series of gzip
members.
"""

import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from shardstream.errors import BadFileError
from shardstream.manifest.manifest import StoredManifest

SUFFIXES = {"zstd": ".zst", "gzip": ".gz", None: ""}
_FRAME_BYTES = 1 << 20
_SEEK_TABLE, _SEEKABLE = 0x184D2A5E, 0x8F92EAB1


class Frame(NamedTuple):
    """One zstd frame or gzip member, or plain bytes if there is no compression."""

    stored: bytes
    plain_size: int


def compress(plain: bytes | memoryview, compression: str | None) -> list[Frame]:
    """Compresses the bytes as frames of up to 1 MiB, each of which can be decoded alone."""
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


class FrameWriter:
    """Appends frames to an empty file. For zstd, `finish` adds the seek table after them."""

    def __init__(self, file: BinaryIO, compression: str | None) -> None:
        self._file, self._compression, self._table = file, compression, bytearray()

    def extend(self, frames: Iterable[Frame]) -> None:
        for stored, plain_size in frames:
            self._file.write(stored)
            self._table += struct.pack("<II", len(stored), plain_size)

    def finish(self) -> None:
        if not self._table:  # Zero bytes are not valid gzip.
            self.extend(compress(b"", self._compression))
        if self._compression == "zstd":
            table = self._table + struct.pack("<IBI", len(self._table) // 8, 0, _SEEKABLE)
            self._file.write(struct.pack("<II", _SEEK_TABLE, len(table)) + table)


def write_frames(path: Path, frames: Iterable[Frame], compression: str | None) -> None:
    """Creates a file of these frames."""
    with open(path, "xb") as file:
        writer = FrameWriter(file, compression)
        writer.extend(frames)
        writer.finish()


def check_count(manifest: StoredManifest, expected: int) -> None:
    """Raises unless indexing the new files found as many records as were written."""
    if manifest.records != expected:
        raise BadFileError(
            f"{expected:,} records were written and {manifest.records:,} read back, so nothing "
            f"was kept. They do not stay apart as {manifest.format.name}."
        )
