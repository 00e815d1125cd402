"""Reads a file's plain bytes: its content once it is decompressed and its text is UTF-8.

Plain bytes can only be made by decoding forward from an entry point or a seek point. Reading
backward gives the right bytes too, but is slow, since it decodes again from that point.
"""

import codecs
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardstream.errors import BadFileError
from shardstream.storage.compression import (
    MAX_WINDOW_BYTES,
    STEP,
    Bz2Decompressor,
    Decoder,
    Decompressor,
    EntryPoint,
    GzipDecompressor,
    SeekPoint,
    XzDecompressor,
    ZstdDecompressor,
)
from shardstream.storage.counters import counters
from shardstream.storage.raw_reader import RawReader

_BEGINNING = EntryPoint()


class Layers(NamedTuple):
    """How to turn a file's stored bytes into plain bytes. It is false if they are the same."""

    compression: str | None = None
    encoding: str = "utf-8"
    max_window_bytes: int = MAX_WINDOW_BYTES

    def __bool__(self) -> bool:
        return self.compression is not None or self.encoding != "utf-8"


class _Uncompressed(Decompressor):
    """Passes the stored bytes on as they are, for a file that only needs transcoding."""

    def _next_member(self) -> bool:
        return False

    def _read_member(self, size: int) -> bytes:
        data = self._stored.read_ahead(self.position)[:size]
        self.position += len(data)
        return bytes(data)


def _decompressor_for(stored: RawReader, layers: Layers, entry: EntryPoint) -> Decompressor:
    match layers.compression:
        case None:
            return _Uncompressed(stored, entry)
        case "zstd":
            return ZstdDecompressor(stored, entry, layers.max_window_bytes)
        case "xz":
            return XzDecompressor(stored, entry, layers.max_window_bytes)
        case "bz2":
            return Bz2Decompressor(stored, entry)
        case gzip_or_zlib:
            return GzipDecompressor(stored, entry, gzip_or_zlib)


class _Transcoder(Decoder):
    """Converts another decoder's text from `encoding` to UTF-8."""

    def __init__(self, source: Decoder, encoding: str) -> None:
        self._source = source
        self._encoding = encoding
        self._codec = codecs.getincrementaldecoder(encoding)()
        self._pending = b""

    def read(self, size: int) -> bytes:
        """Returns up to `size` bytes of UTF-8, and keeps any surplus for the next call."""
        while not self._pending:
            data = self._source.read(max(size, 4096))
            try:
                self._pending = self._codec.decode(data, final=not data).encode()
            except UnicodeError as error:
                raise BadFileError(
                    f"it is not {self._encoding} text ({getattr(error, 'reason', error)}). Give "
                    "the encoding that it was saved in as encoding=."
                ) from None
            if not data:
                break
        plain, self._pending = self._pending[:size], self._pending[size:]
        return plain


class DecodedReader:
    """Reads ranges of the plain bytes of a compressed or non-UTF-8 file, from `entry` on.

    It keeps the last range that it read, so ranges may overlap as long as their starts do not go
    back.
    """

    def __init__(
        self, stored: RawReader, layers: Layers, entry: EntryPoint | SeekPoint = _BEGINNING
    ) -> None:
        self.stored = stored
        self._layers = layers
        self._entry = entry
        self._rewind()

    def _new_decompressor(self) -> Decompressor:
        decompressor = _decompressor_for(self.stored, self._layers, EntryPoint(*self._entry[:2]))
        if isinstance(self._entry, SeekPoint):
            decompressor.prime(self._entry)
        return decompressor

    def _rewind(self) -> None:
        """Starts decoding afresh from the entry point."""
        self._decompressor = self._new_decompressor()
        self._decoder: Decoder = self._decompressor
        if self._layers.encoding != "utf-8":
            self._decoder = _Transcoder(self._decoder, self._layers.encoding)
        self.start = self._entry.plain
        """The first offset that can be read without decoding again from the entry point."""
        self._buffer = memoryview(b"")

    def read(self, start: int, stop: int) -> memoryview:
        """The plain bytes from `start` to `stop`, or fewer where the file ends."""
        if start < self.start:
            self._rewind()
        while (gap := start - self.start - len(self._buffer)) > 0:
            self.start += len(self._buffer)
            self._buffer = memoryview(self._decode(gap))
            if not self._buffer:
                return self._buffer
        self._buffer, self.start = self._buffer[start - self.start :], start
        size = stop - start
        if 0 < size <= STEP and not self._buffer:  # One step may give it all, with no copy.
            self._buffer = memoryview(self._decode(size))
        if (filled := len(self._buffer)) < size:
            buffer = np.empty(size, np.uint8)
            buffer[:filled] = self._buffer
            while filled < size and (count := self._decoder.read_into(buffer[filled:])):
                counters.decoded += count
                filled += count
            self._buffer = buffer[:filled].data
        return self._buffer[:size]

    def read_in_parts(self, start: int, stop: int, again: int) -> Iterator[memoryview]:
        """Yields the bytes from `start` to `stop` in small parts, to bound the memory in use.

        The bytes from `again` on come as one part, so that they can be read again without a rewind.
        """
        last = min(max(again, start), stop)
        for first in range(start, last, STEP):
            yield self.read(first, min(first + STEP, last))
        yield self.read(last, stop)

    def forget(self, position: int) -> None:
        """Frees the bytes before `position`, so that an idle reader holds little memory."""
        count = min(max(position - self.start, 0), len(self._buffer))
        self._buffer, self.start = memoryview(bytes(self._buffer[count:])), self.start + count
        if isinstance(self._entry, SeekPoint):  # Its primer may be megabytes.
            self._entry = _BEGINNING
        self.entry_before(self.start)
        self.stored.forget(self._decompressor.position)

    def entry_before(self, position: int) -> EntryPoint:
        """The last entry point at or before `position`. Earlier ones are forgotten."""
        entries = self._decompressor.entries
        while len(entries) > 1 and entries[1].plain <= position:
            entries.popleft()
        return entries[0] if self._layers.encoding == "utf-8" else _BEGINNING

    def entries_after(self, position: int) -> list[EntryPoint]:
        """The entry points after `position` that have been met. Transcoded text has none."""
        if self._layers.encoding != "utf-8":
            return []
        return [entry for entry in self._decompressor.entries if entry.plain > position]

    def stored_stop(self, position: int) -> int:
        """An offset in the stored bytes by which all plain bytes before `position` are made."""
        later = self.entries_after(position - 1)
        return later[0].stored if later else self._decompressor.position

    def _decode(self, size: int) -> bytes:
        data = self._decoder.read(min(size, STEP))
        counters.decoded += len(data)
        return data
