"""Formats whose records differ in size, and that come with an index of where each one begins.

The manifest keeps no copy of such an index, only a checksum for each section, so it stays small
however many records there are. A section's part of the index is read when the section is first
mapped (see `reading/record_bounds.py`).
"""

import math
from abc import abstractmethod
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Allocate, Array, Block, Indices, as_bytes, offsets_of
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Spec
from shardstream.errors import BadFileError
from shardstream.formats import interface
from shardstream.formats.interface import (
    Context,
    Records,
    Section,
    SectionData,
    TableFormat,
    TableScan,
)

MAX_SECTION_RECORDS = 1 << 16
"""The most records in a section, so that its part of the index is quick to read."""

MAX_RECORD_BYTES = 2 << 30
"""A record's offset in its section has 32 bits."""


@dataclass(frozen=True)
class IndexedFormat(TableFormat):
    """A format whose index lies in the file itself, or in a second file beside it: its sidecar.

    A file's context is a dict. Under "bounds" it has `SectionCutter.checksums`; a file without that
    key is read as those of any `TableFormat` are. Under "sidecar", the indexer adds the sidecar's
    size, stamp and checksum.
    """

    @staticmethod
    def sidecar(name: str) -> str | None:
        """The name of a file's sidecar, if the format has any. `name` has no compression suffix."""
        return None

    def scan_sidecar(self, sidecar: BinaryIO, sidecar_size: int, size: int) -> TableScan:
        """Stands in for `scan` where there is a sidecar. `size` is that of the file itself."""
        raise NotImplementedError

    def scan(self, file: BinaryIO, size: int) -> TableScan:
        raise NotImplementedError

    def decode(self, part: SectionData, rows: Indices, spec: Spec) -> Block:
        raise NotImplementedError

    @abstractmethod
    def bounds(self, index: BinaryIO, context: Context, first: int, count: int) -> Indices:
        """Where in the file `count` records from number `first` begin, and where the last ends.

        `index` is the sidecar if there is one, and else the file.
        """

    @abstractmethod
    def decode_records(
        self, records: Records, spec: Spec, destination: Destination = ANYWHERE
    ) -> Block:
        """As `RecordFormat.decode`, except that each record ends exactly at its stop."""


class SectionCutter:
    """Divides a file's records into sections, and takes the checksum of each one's bounds."""

    def __init__(self) -> None:
        self.sections: list[Section] = []
        self.checksums = bytearray()
        """For each section, the number of its first record and the checksum, as two int64."""
        self.records = 0

    def add(self, bounds: Indices) -> list[Indices]:
        """Adds the next records, given as by `IndexedFormat.bounds`. Returns each new section's."""
        if (too_long := np.diff(bounds) > MAX_RECORD_BYTES).any():
            raise BadFileError(
                f"its record {self.records + int(too_long.argmax()):,} is longer than "
                f"{MAX_RECORD_BYTES:,} bytes, which is the most that one may have."
            )
        parts = []
        while len(bounds) > 1:
            count = int(bounds[1:-1].searchsorted(bounds[0] + interface.SHARD_BYTES)) + 1
            count = min(count, MAX_SECTION_RECORDS)
            part, bounds = bounds[: count + 1], bounds[count:]
            self.sections.append(Section(int(part[0]), int(part[-1]), count))
            checksum = _core.crc32c(packed_bounds(part))
            self.checksums += np.array([self.records, checksum], "<i8").tobytes()
            self.records += count
            parts.append(part)
        return parts


def packed_bounds(bounds: Indices) -> bytes:
    """A section's bounds as they are checked and kept: uint32 offsets from the section's start."""
    return bytes((bounds - bounds[0]).astype("<u4"))


def bounds_checksum(context: Context, first: int) -> int:
    """The checksum of the bounds of the section that begins with record `first` of its file."""
    firsts, checksums = np.frombuffer(context["bounds"], "<i8").reshape(-1, 2).T
    return int(checksums[bisect_left(firsts, first)])


def read_array(file: BinaryIO, start: int, count: int, dtype: "np.dtype[Any]") -> Indices:
    """Reads `count` integers of `dtype` from the offset `start`, as int64."""
    file.seek(start)
    data = file.read(count * dtype.itemsize)
    if len(data) != count * dtype.itemsize:
        raise BadFileError("its index is cut short. Copy it again.")
    return np.frombuffer(data, dtype).astype(np.int64)


def collected(
    records: Records, shape: tuple[int, ...], dtype: Any, allocate: Allocate = np.empty
) -> Array:
    """The bytes of all the records end to end, in an array that they fill exactly."""
    out = allocate(shape, dtype)
    _core.collect(
        tuple(records.buffers), records.which, records.starts, records.stops, as_bytes(out)
    )
    return out


def collected_lists(records: Records, dtype: "np.dtype[Any]", *row: int) -> tuple[Array, Indices]:
    """The records as sequences of rows of this dtype and shape: their values, and their offsets."""
    offsets = offsets_of((records.stops - records.starts) // (dtype.itemsize * math.prod(row)))
    return collected(records, (int(offsets[-1]), *row), dtype), offsets
