"""Plain bytes: a file's content once it is decompressed and its text is UTF-8.

They can only be made going forward from an entry point. Going back is correct, and begins again.
"""

import codecs
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardstream.errors import BadFileError
from shardstream.storage.compression import (
    MAX_WINDOW_BYTES,
    STEP,
    Decoder,
    Decompressor,
    EntryPoint,
    Inflater,
    Unzstd,
)
from shardstream.storage.counters import counters
from shardstream.storage.stored import Stored

_BEGINNING = EntryPoint()


class Layers(NamedTuple):
    """What lies between a file's stored bytes and its plain bytes."""

    compression: str | None = None
    encoding: str = "utf-8"
    max_window_bytes: int = MAX_WINDOW_BYTES

    def __bool__(self) -> bool:
        return self.compression is not None or self.encoding != "utf-8"


class _Verbatim(Decompressor):
    def _begin(self) -> bool:
        return False

    def _continue(self, size: int) -> bytes:
        data = self._stored.onward(self.position)[:size]
        self.position += len(data)
        return bytes(data)


class _Transcoder(Decoder):
    """Gives UTF-8."""

    def __init__(self, source: Decoder, encoding: str) -> None:
        self._source = source
        self._encoding = encoding
        self._codec = codecs.getincrementaldecoder(encoding)()
        self._left = b""

    def read(self, size: int) -> bytes:
        while not self._left:
            data = self._source.read(max(size, 4096))
            try:
                self._left = self._codec.decode(data, final=not data).encode()
            except UnicodeError as error:
                raise BadFileError(
                    f"it is not {self._encoding} text ({getattr(error, 'reason', error)}). Give "
                    "the encoding that it was saved in as encoding=."
                ) from None
            if not data:
                break
        plain, self._left = self._left[:size], self._left[size:]
        return plain


class Forward:
    def __init__(self, stored: Stored, layers: Layers, entry: EntryPoint = _BEGINNING) -> None:
        self.stored = stored
        self._layers = layers
        self._entry = entry
        self._rewind()

    def _rewind(self) -> None:
        compression, encoding, max_window_bytes = self._layers
        self._decompressor: Decompressor
        if compression == "zstd":
            self._decompressor = Unzstd(self.stored, self._entry, max_window_bytes)
        elif compression:
            self._decompressor = Inflater(self.stored, self._entry, compression)
        else:
            self._decompressor = _Verbatim(self.stored, self._entry)
        self._decoder: Decoder = self._decompressor
        if encoding != "utf-8":
            self._decoder = _Transcoder(self._decoder, encoding)
        self.start = self._entry.plain
        """The first byte that can be had without beginning again."""
        self._held = memoryview(b"")

    def read(self, start: int, stop: int) -> memoryview:
        if start < self.start:
            self._rewind()
        while (gap := start - self.start - len(self._held)) > 0:
            self.start += len(self._held)
            self._held = memoryview(self._more(gap))
            if not self._held:
                return self._held
        self._held, self.start = self._held[start - self.start :], start
        size = stop - start
        if 0 < size <= STEP and not self._held:  # One step may give it all, with no copy.
            self._held = memoryview(self._more(size))
        if (filled := len(self._held)) < size:
            buffer = np.empty(size, np.uint8)
            buffer[:filled] = self._held
            while filled < size and (count := self._decoder.read_into(buffer[filled:])):
                counters.decoded += count
                filled += count
            self._held = buffer[:filled].data
        return self._held[:size]

    def pieces(self, start: int, stop: int, again: int) -> Iterator[memoryview]:
        """`read`, a step at a time. The bytes from `again` on can be read once more."""
        last = min(max(again, start), stop)
        for first in range(start, last, STEP):
            yield self.read(first, min(first + STEP, last))
        yield self.read(last, stop)

    def forget(self, position: int) -> None:
        """Frees the bytes before `position`, so that a file that waits its turn holds little."""
        count = min(max(position - self.start, 0), len(self._held))
        self._held, self.start = memoryview(bytes(self._held[count:])), self.start + count
        self.entry_before(self.start)
        self.stored.forget(self._decompressor.position)

    def entry_before(self, position: int) -> EntryPoint:
        """The last entry point at or before `position`. Earlier ones are forgotten."""
        entries = self._decompressor.entries
        while len(entries) > 1 and entries[1].plain <= position:
            entries.popleft()
        return entries[0] if self._layers.encoding == "utf-8" else _BEGINNING

    def entries_after(self, position: int) -> list[EntryPoint]:
        """The later entry points that have been met."""
        if self._layers.encoding != "utf-8":
            return []
        return [entry for entry in self._decompressor.entries if entry.plain > position]

    def stored_stop(self, position: int) -> int:
        """A place by which the stored bytes have given the plain bytes before `position`."""
        later = self.entries_after(position - 1)
        return later[0].stored if later else self._decompressor.position

    def _more(self, size: int) -> bytes:
        data = self._decoder.read(min(size, STEP))
        counters.decoded += len(data)
        return data
