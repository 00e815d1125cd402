"""Where each column of a Parquet file is stored, and checksums that let one be read alone.

A shard's checksum covers all its columns, so it cannot vouch for a download of only some. Indexing
therefore adds more to the file's context:

- "footer": the footer's offset, the file's size, and the checksum of the bytes between them.
- "sections": the offset of each section.
- "columns": for each section, the checksum of each top-level column, as little-endian u32.
- "names": the checksum of those columns' names.

The names themselves are left to the footer, since a reader holds the contexts of thousands of
files. Manifests of the format's version 1 have none of these entries.
"""

from collections.abc import Container, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from shardstream import _core
from shardstream.formats.columnar import Part
from shardstream.formats.interface import SHARD_BYTES, Context
from shardstream.formats.parquet_pages import chunk_range, chunks_of, row_group_offsets


class ColumnChunks:
    """Finds the column chunks in a file's `footer`. `reader` is pyarrow's `ParquetFile` of it."""

    def __init__(self, footer: bytes, reader: Any) -> None:
        self._footer = footer
        self._offsets = row_group_offsets(footer)
        self._names = [path[0] for path in reader.reader.column_paths]
        """For each leaf of the schema, the top-level column that it is part of."""

    def within(self, groups: Iterable[int]) -> Iterator[tuple[str, int, int]]:
        """Yields the top-level column, start and stop of each chunk of these row groups."""
        for number in groups:
            chunks = chunks_of(self._footer, self._offsets[number])
            for name, chunk in zip(self._names, chunks, strict=True):
                yield name, *chunk_range(chunk)

    def checksums(self, file: BinaryIO, size: int, sections: dict[int, list[int]]) -> Context:
        """Reads the file, and returns its context. `sections` has their row groups, by offset."""
        rows = []
        for groups in sections.values():
            row = dict.fromkeys(self._names, 0)
            for name, start, stop in self.within(groups):
                row[name] = _checksum(file, start, stop, row[name])
            rows.append(list(row.values()))
        start = size - len(self._footer) - 8
        return {
            "footer": [start, size, _checksum(file, start, size, 0)],
            "sections": list(sections),
            "columns": np.array(rows, "<u4").tobytes(),
            "names": names_checksum(self._names),
        }

    def parts(
        self, wanted: Container[str], groups: Iterable[int], section_start: int, context: Context
    ) -> list[Part]:
        """A part for each `wanted` column, in a section that has these row groups."""
        rows = np.frombuffer(context["columns"], "<u4").reshape(len(context["sections"]), -1)
        row = rows[context["sections"].index(section_start)].tolist()
        checksums = zip(dict.fromkeys(self._names), row, strict=True)
        parts = {name: Part([], checksum) for name, checksum in checksums if name in wanted}
        for name, start, stop in self.within(groups):
            if name in parts:
                parts[name].ranges.append((start, stop))
        return list(parts.values())


def names_checksum(names: Iterable[str]) -> int:
    """A checksum of which names there are, in whatever order."""
    return _core.crc32c("\0".join(sorted(set(names))).encode(errors="replace"))


def _checksum(file: BinaryIO, start: int, stop: int, checksum: int) -> int:
    """Carries `checksum` on over a range. Raises `ValueError` if the file does not hold it all."""
    file.seek(start)
    while start < stop:
        if not (data := file.read(min(stop - start, SHARD_BYTES))):
            raise ValueError("A column chunk ends past the end of the file.")
        start, checksum = start + len(data), _core.crc32c(data, checksum)
    return checksum
