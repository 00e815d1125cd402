"""Parquet, through pyarrow: a record is a row, and a section is one or more whole row groups.

A section is unpacked once, a few MiB at a time, into Arrow batches that rows are picked from
without decoding. Each is an IPC stream with a column for each leaf of the spec, already of that
leaf's type. A table of the batches' byte and row offsets follows them, and last its length.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardstream.blocks.columns import Block, Indices
from shardstream.blocks.joining import scatter
from shardstream.blocks.spec import Spec
from shardstream.errors import BadFileError, MissingExtraError, ShardstreamError
from shardstream.formats.base import SHARD_BYTES, Part, Section, Survey, Table, TableFormat

try:
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile, ParquetWriter

    from shardstream.formats import arrow
except ImportError as error:
    raise MissingExtraError('Parquet needs pyarrow: pip install "shardstream[parquet]".') from error

_MAX_READ_ROWS = 4096
_BATCH_BYTES = 2 * SHARD_BYTES
# Every section's unpacking reads the footer again, which must be a small part of its work.
_FOOTERS_PER_SECTION = 8


class _Group(NamedTuple):
    number: int
    start: int
    rows: int
    encoded_bytes: int


@dataclass(frozen=True)
class Parquet(TableFormat):
    name = "parquet"
    packed = True

    def scan(self, file: BinaryIO, size: int) -> Table:
        with _opened(file) as reader:
            metadata, names = reader.metadata, reader.schema_arrow.names
            if len(set(names)) < len(names):
                raise BadFileError("two of its columns have the same name. Rename one.")
            groups = _row_groups(metadata)
            survey = arrow.survey(reader.schema_arrow, _batches(reader, groups, None))
        if survey["count"] != sum(group.rows for group in groups):
            raise BadFileError("it does not hold the rows that its footer lists. Copy it again.")
        least = max(SHARD_BYTES, _FOOTERS_PER_SECTION * metadata.serialized_size)
        return Table(_sections(groups, size, least), survey)

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        return arrow.merge(surveys)

    def spec(self, survey: Survey) -> Spec:
        return arrow.spec(survey)

    def unpack(self, file: BinaryIO, section: Section, spec: Spec) -> Iterator[memoryview]:
        assert isinstance(spec, dict)
        offsets = [(0, 0)]
        with _opened(file) as reader:
            inside = range(section.start, section.stop)
            groups = [group for group in _row_groups(reader.metadata) if group.start in inside]
            names = [name for name in reader.schema_arrow.names if name in spec]
            for batch in _batches(reader, groups, names):
                stream = arrow.pack(batch, spec)
                offsets.append((offsets[-1][0] + len(stream), offsets[-1][1] + len(batch)))
                yield stream
        if offsets[-1][1] != section.rows:
            raise BadFileError("its row groups are not the ones that were indexed.")
        yield memoryview(np.append(offsets, len(offsets)).astype("<i8").tobytes())

    def decode(self, part: Part, rows: Indices, spec: Spec) -> Block:
        count = int.from_bytes(part.data[-8:], "little")
        bounds, firsts = np.frombuffer(part.data[-8 - 16 * count : -8], "<i8").reshape(-1, 2).T
        batches = np.searchsorted(firsts, rows, side="right") - 1
        blocks, places = [], []
        for batch in np.unique(batches).tolist() or [0]:
            place = np.flatnonzero(batches == batch)
            stream = part.data[bounds[batch] : bounds[batch + 1]]
            blocks.append(arrow.pick(stream, rows[place] - firsts[batch], spec))
            places.append(place)
        return scatter(blocks, places)


def subset(file: BinaryIO, rows: Indices) -> Iterator[bytes]:
    """A Parquet file of these ascending rows, in parts."""
    out, first = io.BytesIO(), 0
    with _opened(file) as reader, ParquetWriter(out, reader.schema_arrow, compression="zstd") as to:
        for batch in _batches(reader, _row_groups(reader.metadata), None):
            start, stop = rows.searchsorted([first, first + len(batch)])
            if start < stop:
                to.write_batch(batch.take(rows[start:stop] - first))
                yield out.getvalue()
                out.seek(0)
                out.truncate()
            first += len(batch)
    yield out.getvalue()


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Any]:
    try:
        # Without pre_buffer, and with a buffer_size, a huge column chunk is read page by page.
        yield ParquetFile(
            file, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True
        )
    except (ArrowException, OSError, UnicodeError) as error:
        # pyarrow reports a damaged page as a bare OSError, and passes on those of the file.
        if isinstance(error, ShardstreamError | MemoryError) or getattr(error, "errno", None):
            raise
        raise BadFileError(
            f"it is cut short, damaged or not Parquet. Copy it again. pyarrow says: {error}"
        ) from error


def _row_groups(metadata: Any) -> list[_Group]:
    """Those that have rows."""
    groups = []
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        if group.num_rows and group.num_columns:
            column = group.column(0)
            start = column.dictionary_page_offset or column.data_page_offset
            groups.append(_Group(number, start, group.num_rows, group.total_byte_size))
    return groups


def _sections(groups: list[_Group], size: int, least: int) -> list[Section]:
    """They cover the whole file, so that every byte of it is under a checksum."""
    ascending = all(before.start < after.start for before, after in pairwise(groups))
    sections, start, rows = [], 0, 0
    for _, at, count, _ in groups:
        if ascending and rows and at - start >= least:
            sections.append(Section(start, at, rows))
            start, rows = at, 0
        rows += count
    return [*sections, Section(start, size, rows)] if rows else []


def _batches(reader: Any, groups: list[_Group], names: list[str] | None) -> Iterator[Any]:
    """The footer cannot say how large dictionary pages decode, so small reads are joined."""
    if not groups:
        return
    row_bytes = max(group.encoded_bytes // group.rows for group in groups)
    rows = min(SHARD_BYTES // max(row_bytes, 1) + 1, _MAX_READ_ROWS)
    held, size = [], 0
    for batch in reader.iter_batches(rows, [g.number for g in groups], names, use_threads=False):
        held.append(batch)
        size += batch.get_total_buffer_size()
        if size >= _BATCH_BYTES:
            yield from arrow.joined(held)
            held, size = [], 0
    yield from arrow.joined(held)
