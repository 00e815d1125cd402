"""Decoding the usual columns of a Parquet row group straight from their pages.

pyarrow's general reader copies text several times and takes lists apart value by value. This is a
shortcut for numbers, text, bytes and lists of those, with no nulls, in the plain and dictionary
encodings. Anything else, damage included, is left to pyarrow, which reads it or names the fault.

Parquet's metadata is Thrift, whose fields have numbers and no names. Those in use here are listed
below, as `parquet.thrift` in the format's specification has them.
"""

import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from shardstream import _core
from shardstream.blocks.columns import Array, Indices, offsets_of

MAX_GROUP_BYTES = 64 << 20
"""A row group is decoded whole, so a larger one is left to pyarrow, which reads it in parts."""
MIN_CHUNK_BYTES = 8 << 10
"""Python runs for each column of a row group, so pyarrow is the faster if they are smaller."""

_ROW_GROUPS = 4  # In FileMetaData.
_CHUNKS, _GROUP_BYTES, _GROUP_ROWS = 1, 2, 3  # In RowGroup.
_OTHER_FILE, _CHUNK_METADATA = 1, 3  # In ColumnChunk.
_CODEC, _CHUNK_COUNT, _CHUNK_BYTES, _DATA_AT, _DICTIONARY_AT = 4, 5, 7, 9, 11  # In ColumnMetaData.
_PAGE_KIND, _PLAIN_BYTES, _STORED_BYTES, _CRC = 1, 2, 3, 4  # In PageHeader.
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_DETAILS = {_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}  # The field that each kind of page adds.
_COUNT, _ENCODING, _DEFINITION_ENCODING, _REPETITION_ENCODING = 1, 2, 3, 4  # In those fields.
_V2_ENCODING, _V2_DEFINITION_BYTES, _V2_REPETITION_BYTES, _V2_COMPRESSED = 4, 5, 6, 7
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8
_CODECS = {0: None, 1: "snappy", 2: "gzip", 6: "zstd"}

_STORED_DTYPES = {"INT32": "<i4", "INT64": "<i8", "FLOAT": "<f4", "DOUBLE": "<f8"}
_DTYPES = {pa.from_numpy_dtype(np.dtype(code)): np.dtype(code) for code in "bBhHiIqQfd"}
_STRINGS = {pa.string(), pa.binary(), pa.large_string(), pa.large_binary()}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_STARTS_ROW = bytes([True, False])
"""What the two repetition levels of a list mean."""
_VALUE, _EMPTY, _NULL = range(3)


class _Column(NamedTuple):
    """A column that can be decoded here."""

    number: int
    kind: Any
    item: Any
    """The Arrow type of its values, which is `kind` unless it is a column of lists."""
    stored: Any
    """The dtype in which its numbers are stored, or None for strings."""
    meanings: bytes
    """What each definition level stands for: `_EMPTY` (a list), `_VALUE` or `_NULL`."""


class _Page(NamedTuple):
    """A decompressed page. Its `size` counts its values and empty lists."""

    is_dictionary: bool
    size: int
    encoding: int
    values: memoryview
    repetitions: memoryview
    definitions: memoryview


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("It is left to pyarrow.")


def row_group_offsets(footer: bytes) -> list[int]:
    """Where in the footer each row group is described."""
    offsets: list[int] = _core.thrift_struct(footer, 0, 2)[0][_ROW_GROUPS]
    return offsets


def chunks_of(footer: bytes, offset: int) -> list[dict[int, Any]]:
    """The metadata of each column chunk of the row group that is described at `offset`."""
    return [chunk[_CHUNK_METADATA] for chunk in _core.thrift_struct(footer, offset, 4)[0][_CHUNKS]]


def chunk_range(metadata: dict[int, Any]) -> tuple[int, int]:
    """Where the pages of a column chunk start and stop in the file."""
    start, size = metadata.get(_DICTIONARY_AT) or metadata[_DATA_AT], metadata[_CHUNK_BYTES]
    _require(0 <= start < 1 << 48 and size >= 0)
    return start, start + size


class PageReader:
    """Reads the columns `names` of a file, of which `reader` is pyarrow's `ParquetFile`.

    Without `numbers`, pages are checked and their values counted, but numbers are not decoded, and
    arrays of them hold arbitrary ones.
    """

    def __init__(
        self, file: BinaryIO, footer: bytes, reader: Any, names: list[str], numbers: bool
    ) -> None:
        self._file, self._footer, self._numbers = file, footer, numbers
        self._room = 0
        """How many more bytes the row group may decode to."""
        try:
            self._schema = pa.schema(map(reader.schema_arrow.field, names))
            leaves = {path[0]: number for number, path in enumerate(reader.reader.column_paths)}
            self._columns = [_column(f, leaves[f.name], reader.schema) for f in self._schema]
            self._group_offsets = row_group_offsets(footer)
        except (ValueError, LookupError, TypeError):
            self._columns = []

    def read(self, number: int) -> Any:
        """A row group as a record batch, or None if it is left to pyarrow."""
        if not self._columns:
            return None
        try:
            group = _core.thrift_struct(self._footer, self._group_offsets[number], 4)[0]
            chunks, self._room = group[_CHUNKS], MAX_GROUP_BYTES
            _require(MIN_CHUNK_BYTES * len(chunks) <= group[_GROUP_BYTES])
            arrays = [self._array(column, chunks[column.number]) for column in self._columns]
            _require({len(array) for array in arrays} == {group[_GROUP_ROWS]})
            return pa.RecordBatch.from_arrays(arrays, schema=self._schema)
        except (ValueError, LookupError, TypeError, AttributeError):  # Thrift may hold anything.
            return None

    def _allocate(self, count: int, dtype: Any) -> Array:
        """Like `np.empty`, but within the row group's limit, and from memory that Arrow reuses."""
        size = count * np.dtype(dtype).itemsize
        _require(0 <= size <= self._room)
        self._room -= size
        return np.frombuffer(pa.allocate_buffer(size), dtype)

    def _array(self, column: _Column, chunk: dict[int, Any]) -> Any:
        """Decodes one column of a row group."""
        _require(_OTHER_FILE not in chunk)
        metadata, nested = chunk[_CHUNK_METADATA], column.kind is not column.item
        total = metadata[_CHUNK_COUNT]
        out = self._allocate(total, column.stored or np.int64)
        strings = None if column.stored else _StringPages()
        dictionary, row_starts, filled = out[:0], [], 0
        for page in self._pages(metadata, nested, len(column.meanings) > 1):
            if page.is_dictionary:
                _require(not len(dictionary) and page.encoding in (_PLAIN, _PLAIN_DICTIONARY))
                dictionary = strings.add(page) if strings else _plain(page, out.dtype)
                continue
            count, starts = _levels(page, column.meanings, nested)
            row_starts.append(starts + filled)
            part, filled = out[filled : filled + count], filled + count
            if page.encoding == _PLAIN:
                page = page._replace(size=count)
                part[:] = strings.add(page) if strings else _plain(page, out.dtype)
                continue
            _require(page.encoding in (_PLAIN_DICTIONARY, _RLE_DICTIONARY))
            if count and (strings or self._numbers):
                bits, codes = page.values[0], page.values[1:]
                _core.parquet_lookup(codes, bits, dictionary, out.itemsize, part)
        if strings:
            values = self._strings(column.item, strings, out[:filled])
        else:
            numbers = pa.py_buffer(_as_dtype(out[:filled], _DTYPES[column.item]))
            values = pa.Array.from_buffers(column.item, filled, [None, numbers])
        if not nested:
            return values
        return _lists(column.kind, np.concatenate([*row_starts, [filled]]), values)

    def _strings(self, kind: Any, pages: "_StringPages", numbers: Indices) -> Any:
        """Copies the strings with these numbers out of their pages, into one array."""
        which, starts, stops = np.concatenate(pages.spans, axis=1).take(numbers, axis=1)
        offsets = offsets_of(stops - starts)
        data = self._allocate(int(offsets[-1]), np.uint8)
        _core.collect(tuple(pages.buffers), which, starts, stops, data)
        wide = pa.types.is_large_string(kind) or pa.types.is_large_binary(kind)
        buffers = map(pa.py_buffer, (offsets if wide else offsets.astype(np.int32), data))
        return pa.Array.from_buffers(kind, len(numbers), [None, *buffers])

    def _pages(self, metadata: dict[int, Any], nested: bool, defined: bool) -> Iterator[_Page]:
        """The pages of one column chunk. The flags say which kinds of level they have."""
        start, stop = chunk_range(metadata)
        _require(stop - start <= self._room)
        self._file.seek(start)
        data, codec = memoryview(self._file.read(stop - start)), _CODECS[metadata[_CODEC]]
        at, left, room = 0, metadata[_CHUNK_COUNT], MAX_GROUP_BYTES
        while left:
            header, at = _core.thrift_struct(data, at, 2)
            body, at = data[at : at + header[_STORED_BYTES]], at + header[_STORED_BYTES]
            room -= header[_PLAIN_BYTES]
            _require(len(body) == header[_STORED_BYTES] and room >= 0)
            _require(_CRC not in header or zlib.crc32(body) == header[_CRC] % (1 << 32))
            page = _page(header, body, codec, nested, defined)
            left -= 0 if page.is_dictionary else page.size
            _require(page.size >= 0 and left >= 0)
            yield page


class _StringPages:
    """The pages of a chunk that hold strings. Those are numbered on from page to page."""

    def __init__(self) -> None:
        self.buffers: list[memoryview] = []
        self.spans: list[Indices] = []
        """For each page, three rows: its index, where its strings start, and where they stop."""
        self._count = 0

    def add(self, page: _Page) -> Indices:
        """Finds the strings of a page, and returns their numbers."""
        _require(4 * page.size <= len(page.values))
        spans = np.full((3, page.size), len(self.buffers), np.int64)
        _core.parquet_spans(page.values, spans[1], spans[2])
        self.buffers.append(page.values)
        self.spans.append(spans)
        self._count += page.size
        return np.arange(self._count - page.size, self._count)


def _column(field: Any, number: int, schema: Any) -> _Column:
    """Describes the column of an Arrow field, whose leaf in Parquet's `schema` has `number`."""
    kind, leaf = field.type, schema.column(number)
    item, meanings = kind, [_NULL] * field.nullable + [_VALUE]
    if nested := isinstance(kind, _LISTS):
        item = kind.value_type
        meanings[-1:-1] = [_EMPTY] + [_NULL] * kind.value_field.nullable
    _require((leaf.max_repetition_level, leaf.max_definition_level) == (nested, len(meanings) - 1))
    if item in _STRINGS and leaf.physical_type == "BYTE_ARRAY":
        return _Column(number, kind, item, None, bytes(meanings))
    stored = _STORED_DTYPES[leaf.physical_type]
    _require((_DTYPES[item].kind == "f") == ("f" in stored))
    return _Column(number, kind, item, stored, bytes(meanings))


def _page(
    header: dict[int, Any], body: memoryview, codec: str | None, nested: bool, defined: bool
) -> _Page:
    """Decompresses a page, and parts its levels from its values."""
    kind, size = header[_PAGE_KIND], header[_PLAIN_BYTES]
    details = header[_DETAILS[kind]]
    if kind == _DATA_V2:  # Its levels are never compressed.
        middle = details[_V2_REPETITION_BYTES]
        stop = middle + details[_V2_DEFINITION_BYTES]
        _require(0 <= middle <= stop)
        codec = codec if details.get(_V2_COMPRESSED, True) else None
        values = _decompressed(body[stop:], size - stop, codec)
        return _Page(
            False, details[_COUNT], details[_V2_ENCODING], values, body[:middle], body[middle:stop]
        )
    values, levels = _decompressed(body, size, codec), []
    for stored, encoding in ((nested, _REPETITION_ENCODING), (defined, _DEFINITION_ENCODING)):
        stop = 0
        if stored and kind == _DATA:
            stop = 4 + int.from_bytes(values[:4], "little")
            _require(details[encoding] == _RLE and stop <= len(values))
        levels.append(values[4:stop])
        values = values[stop:]
    return _Page(kind == _DICTIONARY, details[_COUNT], details[_ENCODING], values, *levels)


def _decompressed(data: memoryview, size: int, codec: str | None) -> memoryview:
    """Exactly `size` bytes. pyarrow checks that of zstd alone, so the others' own word is read."""
    if codec is None:
        _require(len(data) == size)
        return data
    if codec == "snappy":
        digits = range(0, max(size.bit_length(), 1), 7)
        varint = bytes(size >> shift & 127 | 128 * (shift != digits[-1]) for shift in digits)
        _require(data[: len(varint)] == varint)
    _require(size >= 0 and (codec != "gzip" or int.from_bytes(data[-4:], "little") == size))
    try:
        return memoryview(pa.decompress(data, size, codec)).cast("B")
    except (OSError, pa.ArrowNotImplementedError) as error:
        raise ValueError(error) from error


def _plain(page: _Page, dtype: Any) -> Array:
    return np.frombuffer(page.values, dtype, page.size)


def _as_dtype(numbers: Array, dtype: Any) -> Array:
    """Parquet stores unsigned and narrow integers as signed ones of 4 or 8 bytes."""
    return numbers.view(dtype) if numbers.itemsize == dtype.itemsize else numbers.astype(dtype)


def _levels(page: _Page, meanings: bytes, nested: bool) -> tuple[int, Indices]:
    """How many values a page has and, if it is of lists, the first value of each that starts."""
    slots = np.empty(page.size, np.uint8)
    empties = starts = np.empty(0, np.int64)
    if bits := (len(meanings) - 1).bit_length():
        _core.parquet_lookup(page.definitions, bits, meanings, 1, slots)
        if slots.view(bool).any():
            _require(_NULL not in slots)
            empties = np.flatnonzero(slots == _EMPTY)
    if nested:
        _core.parquet_lookup(page.repetitions, 1, _STARTS_ROW, 1, slots)
        starts = np.flatnonzero(slots.view(bool))
        if len(empties):
            _require(slots[empties].all())
            starts -= empties.searchsorted(starts)
    return page.size - len(empties), starts


def _lists(kind: Any, offsets: Indices, values: Any) -> Any:
    _require(offsets[0] == 0)
    if isinstance(kind, pa.FixedSizeListType):
        _require((np.diff(offsets) == kind.list_size).all())
        own = []
    else:
        own = [pa.py_buffer(offsets.astype("<i8" if pa.types.is_large_list(kind) else "<i4"))]
    return pa.Array.from_buffers(kind, len(offsets) - 1, [None, *own], children=[values])
