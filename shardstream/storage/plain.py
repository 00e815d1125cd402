"""Plain bytes: a file's content once it is decompressed and its text is UTF-8.

They can only be made going forward from an entry point. Going back is correct, and begins again.
"""

import codecs
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shardstream.errors import BadFileError
from shardstream.storage.compression import (
    MAX_WINDOW_BYTES,
    Decompressor,
    EntryPoint,
    Inflater,
    Unzstd,
)
from shardstream.storage.counters import counters
from shardstream.storage.stored import Stored

_STEP = 256 << 10  # Small enough to be copied on while it is still in the processor's cache.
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
        self._next: Callable[[int], bytes] = self._decompressor.read
        if encoding != "utf-8":
            self._next = _transcoder(self._next, encoding)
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
        if size and not self._held:  # One step may give it all, and then nothing is copied.
            self._held = memoryview(self._more(size))
        if 0 < (filled := len(self._held)) < size:
            buffer = np.empty(size, np.uint8).data
            buffer[:filled] = self._held
            while filled < size and (data := self._more(size - filled)):
                if filled + len(data) > size:  # Text has grown on its way to UTF-8.
                    buffer = memoryview(b"".join((buffer[:filled], data)))
                else:
                    buffer[filled : filled + len(data)] = data
                filled += len(data)
            self._held = buffer[:filled]
        return self._held[:size]

    def pieces(self, start: int, stop: int, again: int) -> Iterator[memoryview]:
        """`read`, a step at a time. The bytes from `again` on can be read once more."""
        last = min(max(again, start), stop)
        for first in range(start, last, _STEP):
            yield self.read(first, min(first + _STEP, last))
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
        data = self._next(min(size, _STEP))
        counters.decoded += len(data)
        return data


def _transcoder(source: Callable[[int], bytes], encoding: str) -> Callable[[int], bytes]:
    """Reads as `source` does, but gives UTF-8, and so perhaps more than was asked for."""
    decoder = codecs.getincrementaldecoder(encoding)()

    def read(size: int) -> bytes:
        while True:
            data = source(max(size, 4096))
            try:
                plain = decoder.decode(data, final=not data).encode()
            except UnicodeError as error:
                raise BadFileError(
                    f"it is not {encoding} text ({getattr(error, 'reason', error)}). Give the "
                    "encoding that it was saved in as encoding=."
                ) from None
            if plain or not data:
                return plain

    return read
