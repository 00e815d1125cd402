"""Finding the messages of an Arrow IPC stream or file, and checking the sizes that they claim.

A message is a marker, the length of its metadata, the metadata (a flatbuffer) and a body. A stream
is a schema, then dictionaries and record batches, then an end marker. A file is a stream between a
signature and a footer, which has the schema again and lists the other messages.

pyarrow decodes the messages, but does not tell where they are, and allocates whatever they claim.
The field numbers here are those of Message.fbs and File.fbs in Arrow's specification.
"""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from shardstream.errors import BadFileError

SIGNATURE = b"ARROW1"
SCHEMA, DICTIONARY, RECORD_BATCH = 1, 2, 3

_MARKER = b"\xff\xff\xff\xff"
_MAX_METADATA_BYTES = 256 << 20
_SURELY_AFFORDABLE = 1 << 30
_MAX_GROWTH = 1024
"""Past `_SURELY_AFFORDABLE`, a message may decode to at most this many times its stored size."""


class Message(NamedTuple):
    """Where a message lies in its file, and what its metadata says."""

    start: int
    stop: int
    kind: int
    rows: int = 0
    decoded_bytes: int = 0
    compressed: bool = False
    dictionary: int = 0
    """The id of a dictionary."""
    delta: bool = False
    """Whether a dictionary adds to the one before it, rather than replacing it."""


class Contents(NamedTuple):
    """What a stream or file holds. `messages` are in the order in which they are to be decoded."""

    schema: bytes
    """A whole schema message."""
    little_endian: bool
    messages: list[Message]
    has_footer: bool


def damaged(problem: str) -> BadFileError:
    return BadFileError(f"it is cut short, damaged or not Arrow: {problem}. Copy it again.")


class _Table:
    """The flatbuffer table that the offset at `pointer` leads to. Every read is checked."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self.start = pointer + self._read("<I", pointer)
        self._vtable = self.start - self._read("<i", self.start)

    def _read(self, code: str, at: int) -> int:
        if not 0 <= at <= len(self._data) - struct.calcsize(code):
            raise damaged("its metadata points outside itself")
        return int(struct.unpack_from(code, self._data, at)[0])

    def find(self, field: int) -> int:
        """Where a field is, or 0 if it is left out."""
        entry = 4 + 2 * field
        offset = entry < self._read("<H", self._vtable) and self._read("<H", self._vtable + entry)
        return offset and self.start + offset

    def number(self, field: int, code: str) -> int:
        return (at := self.find(field)) and self._read(code, at)

    def table(self, field: int) -> "_Table":
        if not (at := self.find(field)):
            raise damaged("a part of its metadata is missing")
        return _Table(self._data, at)

    def structs(self, field: int, code: str) -> list[Any]:
        if not (at := self.find(field)):
            return []
        start = at + self._read("<I", at) + 4
        stop = start + self._read("<I", start - 4) * struct.calcsize(code)
        if stop > len(self._data):
            raise damaged("its metadata points outside itself")
        return list(struct.iter_unpack(code, self._data[start:stop]))


def _read(file: BinaryIO, start: int, count: int, size: int) -> bytes:
    """Reads `count` bytes that have to lie within the first `size`."""
    if start < 0 or not 0 <= count <= min(size - start, _MAX_METADATA_BYTES):
        raise damaged(f"the part at byte {start:,} does not fit in the file")
    file.seek(start)
    if len(data := file.read(count)) < count:
        raise damaged("it ends too soon")
    return data


def _metadata(file: BinaryIO, start: int, size: int) -> tuple[bytes, int]:
    """A message's metadata, which is empty for the end marker, and where its body starts."""
    if (word := _read(file, start, 4, size)) == _MARKER:  # Arrow before 0.15 wrote none.
        word = _read(file, start := start + 4, 4, size)
    length = int.from_bytes(word, "little")
    return _read(file, start + 4, length, size), start + 4 + length


def message_at(file: BinaryIO, start: int, size: int) -> Message | None:
    """The dictionary or record batch at `start`, or None for the end marker."""
    metadata, body = _metadata(file, start, size)
    if not metadata:
        return None
    root = _Table(metadata)
    kind, header, stop = root.number(1, "B"), root.table(2), body + root.number(3, "<q")
    if kind not in (DICTIONARY, RECORD_BATCH) or not body <= stop <= size:
        raise damaged(f"there is no whole record batch at byte {start:,}")
    batch = header.table(1) if kind == DICTIONARY else header
    rows, compressed, decoded = batch.number(0, "<q"), bool(batch.find(3)), stop - body
    for offset, length in batch.structs(2, "<qq") if compressed else ():
        if length:  # A compressed buffer begins with its decoded size, or -1 if it was left plain.
            claimed = struct.unpack("<q", _read(file, body + offset, 8, stop))[0]
            decoded += max(claimed - length, 0)
    # Nulls take no bytes, so the number of values needs a limit of its own.
    counts = [rows, *(count for count, _ in batch.structs(1, "<qq"))]
    most = max(decoded, max(counts) // 8)
    if min(counts) < 0 or most > max(_SURELY_AFFORDABLE, _MAX_GROWTH * (stop - start)):
        raise BadFileError(
            f"its record batch at byte {start:,} claims to expand to {most:,} bytes, so it is "
            "damaged or a decompression bomb. If it is meant to, write smaller record batches."
        )
    if kind == RECORD_BATCH:
        return Message(start, stop, kind, rows, decoded, compressed)
    number, delta = header.number(0, "<q"), bool(header.number(2, "B"))
    return Message(start, stop, kind, 0, decoded, compressed, number, delta)


def messages_between(file: BinaryIO, start: int, stop: int) -> Iterator[Message]:
    """Yields consecutive messages, up to `stop` or an end marker."""
    while start < stop and (message := message_at(file, start, stop)):
        yield message
        start = message.stop


def contents(file: BinaryIO, size: int) -> Contents:
    """Lists the messages of a whole stream or file."""
    head = _read(file, 0, len(SIGNATURE), size)
    if head.startswith(b"FEA1"):
        raise BadFileError(
            "it is of Feather's version 1, which is not Arrow. Write it again with "
            "pyarrow.feather.write_feather."
        )
    return _file_contents(file, size) if head == SIGNATURE else _stream_contents(file, size)


def _stream_contents(file: BinaryIO, size: int) -> Contents:
    """Walks a stream. Only its end marker shows that no record batch has been cut off."""
    metadata, start = _metadata(file, 0, size)
    if (root := _Table(metadata)).number(1, "B") != SCHEMA:
        raise damaged("it does not begin with a schema")
    messages = list(messages_between(file, start, size))
    end = messages[-1].stop if messages else start
    if end == size:
        raise damaged("it has no end marker, which its writer adds on being closed")
    if _metadata(file, end, size)[1] < size:
        raise damaged(f"it goes on after the end marker at byte {end:,}")
    return Contents(_framed(metadata), not root.table(2).number(0, "<h"), messages, False)


def _file_contents(file: BinaryIO, size: int) -> Contents:
    """Reads a file's footer. Its dictionaries apply to every record batch, wherever they lie."""
    length, signature = struct.unpack("<i6s", _read(file, size - 10, 10, size))
    if signature != SIGNATURE:
        raise damaged("it has no footer")
    footer = _Table(data := _read(file, size - 10 - length, length, size))
    messages = []
    for field, kind in ((2, DICTIONARY), (3, RECORD_BATCH)):
        previous = 0
        for start, metadata_bytes, body_bytes in footer.structs(field, "<qi4xq"):
            message, stop = message_at(file, start, size), start + metadata_bytes + body_bytes
            if not message or message[1:3] != (stop, kind) or start < previous:
                raise damaged(f"its footer is wrong about the part at byte {start:,}")
            messages.append(message)
            previous = stop
    # A schema message is made by putting a table in front of the footer, which points into it.
    schema = footer.table(1)
    vtable = struct.pack("<5H2x", 10, 12, 8, 10, 4)
    table = struct.pack("<iIhB5x", 12, 12 + schema.start, footer.number(0, "<h"), SCHEMA)
    metadata = struct.pack("<I", 16) + vtable + table + data
    return Contents(_framed(metadata), not schema.number(0, "<h"), messages, True)


def _framed(metadata: bytes) -> bytes:
    padding = bytes(-len(metadata) % 8)
    return _MARKER + struct.pack("<i", len(metadata) + len(padding)) + metadata + padding
