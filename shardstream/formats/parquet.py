"""The Parquet format, read by `parquet_pages.py` where it can be, and otherwise by pyarrow.

Picking single rows out of Parquet is slow, so each section is unpacked once into the cache, in the
form that `arrow_leaves.py` describes.
"""

import base64
import binascii
import io
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

from shardstream.blocks.columns import Indices
from shardstream.blocks.spec import Spec
from shardstream.errors import BadFileError, MissingExtraError
from shardstream.formats.columnar import Part
from shardstream.formats.interface import SHARD_BYTES, Context, Section, TableScan

try:
    from pyarrow import ArrowInvalid
    from pyarrow.parquet import ParquetFile, ParquetWriter, read_metadata

    from shardstream.formats import arrow_arrays, arrow_survey
    from shardstream.formats.arrow_leaves import Leaves, leaves_of
    from shardstream.formats.arrow_objects import int96_pair
    from shardstream.formats.arrow_tables import ArrowTable, with_index, written_subset
    from shardstream.formats.parquet_chunks import ColumnChunks, names_checksum
    from shardstream.formats.parquet_pages import PageReader
except ImportError as error:
    raise MissingExtraError('Parquet needs pyarrow: pip install "shardstream[parquet]".') from error

_MAX_READ_ROWS = 4096
# Unpacking a section reads the footer again, so a section is at least this many footers in size.
_FOOTERS_PER_SECTION = 8
# The footer's entry for Arrow's schema, as Thrift encodes it: the key, then the value's length.
_STORED_SCHEMA = re.compile(rb"ARROW:schema(?:\x18|\x08\x04)([\x80-\xff]{0,4}[\x00-\x7f])")


class _RowGroup(NamedTuple):
    """What the footer says of one row group."""

    number: int
    rows: int
    encoded_bytes: int
    metadata: Any

    @property
    def start(self) -> int:
        """The offset of its first page. Ask only once the file has been read without an error.

        Asked about a damaged column, pyarrow ends the process. Reading it raises instead.
        """
        column = self.metadata.column(0)
        return int(column.dictionary_page_offset or column.data_page_offset)


@dataclass(frozen=True)
class Parquet(ArrowTable):
    """Each row is a record, and a section is one or more whole row groups."""

    name = "parquet"
    version = 2

    def scan_batches(self, file: BinaryIO, size: int) -> tuple[TableScan, Any]:
        footer, metadata = _read_footer(file)
        reader, groups = _reader(file, metadata), _row_groups(metadata)
        pages = PageReader(file, footer, reader, reader.schema_arrow.names, numbers=False)
        batches = arrow_arrays.joined(_quick_batches(pages, reader, groups, None))
        survey = arrow_survey.survey(reader.schema_arrow, batches)
        min_bytes = max(SHARD_BYTES, _FOOTERS_PER_SECTION * metadata.serialized_size)
        sections = _sections(groups, size, min_bytes)
        try:
            chunks = ColumnChunks(footer, reader)
            context = chunks.checksums(file, size, _groups_by_section(groups, sections))
        except (ValueError, LookupError, TypeError, AttributeError):  # Thrift may hold anything.
            context = None  # pyarrow could read the file all the same, so it will be read whole.
        return TableScan(sections, survey, context), reader.schema_arrow

    def footer_part(self, context: Context) -> Part | None:
        if "footer" not in (context or {}):
            return None
        start, stop, checksum = context["footer"]
        return Part([(start, stop)], checksum)

    def column_parts(
        self, file: BinaryIO, section: Section, spec: Spec, context: Context
    ) -> list[Part] | None:
        """Parts serve even for all columns, since a chunk may lie outside its group's section."""
        assert isinstance(spec, dict)
        if "names" not in (context or {}):
            return None
        if len(context["sections"]) == 1 and context["names"] == names_checksum(spec):
            return None  # The whole file is wanted, which takes one request.
        footer, metadata = _read_footer(file)
        groups = [group.number for group in _groups_in(section, metadata)]
        chunks = ColumnChunks(footer, _reader(file, metadata))
        return chunks.parts(spec, groups, section.start, context)

    def read_leaves(
        self, file: BinaryIO, section: Section, spec: dict[str, Spec], context: Context
    ) -> Iterator[Leaves]:
        """Reads the section's row groups. Columns of INT96 timestamps are read in two units."""
        footer, metadata = _read_footer(file)
        groups = _groups_in(section, metadata)
        reader, fine = _reader(file, metadata), _reader(file, metadata, "ns")
        names = [name for name in reader.schema_arrow.names if name in spec]
        twice = [name for name in _int96_columns(reader, fine) if name in spec]
        if not twice:
            pages = PageReader(file, footer, reader, names, numbers=True)
            batches = _quick_batches(pages, reader, groups, names)
            for batch in with_index(arrow_arrays.joined(batches), context, section):
                yield leaves_of(batch, spec)
            return
        batches = with_index(_batches(reader, groups, names), context, section)
        for batch, again in _in_step(batches, _batches(fine, groups, twice)):
            pairs = zip(leaves_of(batch, spec).columns, leaves_of(again, spec).columns, strict=True)
            columns = [int96_pair(a, b) if a and b and a[1] != b[1] else a for a, b in pairs]
            yield Leaves(len(batch), columns)

    def subset(self, file: BinaryIO, context: Context, rows: Indices) -> Iterator[bytes]:
        with self.naming_damage():
            reader = _exact_reader(file, metadata := _read_footer(file)[1])
            batches = arrow_arrays.joined(_batches(reader, _row_groups(metadata), None))
            new_writer = partial(ParquetWriter, compression="zstd")
            parts = written_subset(with_index(batches, context, None), rows, new_writer)
            for part, footer in pairwise(parts):  # noqa: B007
                yield part
            yield _change_schema(footer, arrow_arrays.show_extensions)


def _read_footer(file: BinaryIO) -> tuple[bytes, Any]:
    """The file's metadata, as bytes and as pyarrow reads it, with its extension types hidden."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - 8, 0))
    tail = file.read(8)
    length = int.from_bytes(tail[:4], "little")
    if tail[4:] not in (b"PAR1", b"PARE") or length > size - 12:
        raise ArrowInvalid("the file has no footer.")
    file.seek(size - 8 - length)
    footer = _change_schema(file.read(length), arrow_arrays.hide_extensions)
    return footer, read_metadata(io.BytesIO(b"PAR1" + footer + tail))


def _change_schema(footer: bytes, change: Callable[[bytes], bytes]) -> bytes:
    """Applies `change`, which keeps lengths, to the Arrow schema that a footer holds as base64."""
    changed = bytearray(footer)
    for match in _STORED_SCHEMA.finditer(footer):
        length = sum((byte & 127) << 7 * place for place, byte in enumerate(match[1]))
        span = slice(match.end(), match.end() + length)
        try:
            text = base64.b64encode(change(base64.b64decode(footer[span], validate=True)))
        except binascii.Error:
            text = b""
        if len(text) != length:
            raise ArrowInvalid("the Arrow schema in the footer is not base64.")
        changed[span] = text
    return bytes(changed)


def _reader(file: BinaryIO, metadata: Any, int96_unit: str = "us") -> Any:
    # Without pre_buffer, and with a buffer_size, a huge column chunk is read page by page.
    return ParquetFile(
        file,
        metadata=metadata,
        pre_buffer=False,
        buffer_size=1 << 20,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
    )


def _int96_columns(coarse: Any, fine: Any) -> list[str]:
    """The columns with INT96 timestamps in them, to which two readers give different types."""
    pairs = zip(coarse.schema_arrow, fine.schema_arrow, strict=True)
    return [one.name for one, other in pairs if one.type != other.type]


def _in_step(batches: Iterator[Any], others: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
    """Pairs the same rows of two readings, which pyarrow may have cut into other batches."""
    other: Any = ()
    for batch in batches:
        while len(batch):
            while not len(other):
                if (other := next(others, None)) is None:
                    raise ArrowInvalid("its columns have different numbers of rows.")
            rows = min(len(batch), len(other))
            yield batch[:rows], other[:rows]
            batch, other = batch[rows:], other[rows:]


def _exact_reader(file: BinaryIO, metadata: Any) -> Any:
    """A reader in whose unit all the file's INT96 timestamps are exact."""
    coarse, fine = _reader(file, metadata), _reader(file, metadata, "ns")
    names, groups = _int96_columns(coarse, fine), _row_groups(metadata)
    far = precise = False
    readings = (_batches(reader, groups if names else [], names) for reader in (coarse, fine))
    for batch, again in zip(*readings, strict=True):
        # Nanoseconds wrap round alike, whether they are read so or cast.
        precise |= not batch.cast(again.schema, safe=False).equals(again)
        try:
            batch.cast(again.schema)
        except ArrowInvalid:
            far = True
    if far and precise:
        raise BadFileError(
            "some of its INT96 timestamps have nanoseconds and some are too far from 1970 for "
            "them, so pyarrow cannot write them again. Split it without --export."
        )
    return fine if precise else coarse


def _row_groups(metadata: Any) -> list[_RowGroup]:
    """The file's row groups, leaving out the empty ones."""
    groups = []
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        if group.num_rows and group.num_columns:
            groups.append(_RowGroup(number, group.num_rows, group.total_byte_size, group))
    return groups


def _groups_in(section: Section, metadata: Any) -> list[_RowGroup]:
    return [group for group in _row_groups(metadata) if section.start <= group.start < section.stop]


def _groups_by_section(groups: list[_RowGroup], sections: list[Section]) -> dict[int, list[int]]:
    """The numbers of each section's row groups, by the section's offset."""
    starts = [section.start for section in sections]
    found: dict[int, list[int]] = {start: [] for start in starts}
    for group in groups:
        found[starts[bisect_right(starts, group.start) - 1]].append(group.number)
    return found


def _sections(groups: list[_RowGroup], size: int, min_bytes: int) -> list[Section]:
    """Gathers row groups into sections of at least `min_bytes`, except for the last.

    The sections cover the whole file, so that every byte of it is under a shard's checksum.
    """
    ascending = all(before.start < after.start for before, after in pairwise(groups))
    sections, start, rows = [], 0, 0
    for group in groups:
        at = group.start
        if ascending and rows and at - start >= min_bytes:
            sections.append(Section(start, at, rows))
            start, rows = at, 0
        rows += group.rows
    return [*sections, Section(start, size, rows)] if rows else []


def _quick_batches(
    pages: PageReader, reader: Any, groups: list[_RowGroup], names: list[str] | None
) -> Iterator[Any]:
    """As `_batches`, but by the faster `pages` until that leaves a row group to pyarrow."""
    for done, group in enumerate(groups):
        if (batch := pages.read(group.number)) is None:
            yield from _batches(reader, groups[done:], names)
            return
        yield batch


def _batches(reader: Any, groups: list[_RowGroup], names: list[str] | None) -> Iterator[Any]:
    """Reads the columns `names` (None for all) of row groups.

    The footer does not say how large dictionary pages are once decoded. So this reads few rows at a
    time.
    """
    if not groups:
        return
    row_bytes = max(group.encoded_bytes // group.rows for group in groups)
    rows = min(SHARD_BYTES // max(row_bytes, 1) + 1, _MAX_READ_ROWS)
    yield from reader.iter_batches(rows, [g.number for g in groups], names, use_threads=False)
