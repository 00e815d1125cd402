"""A file's bytes as they are stored. A `Stored` holds no descriptor, so many may be in use."""

import fcntl
import io
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, BinaryIO, Protocol

from shardstream import _core
from shardstream.errors import MissingFileError
from shardstream.storage.files import LOCAL
from shardstream.storage.store import File, Store, is_url, stale

_LOCAL_STEP = 512 << 10
_REMOTE_STEP = 8 << 20
_WORTH_MAPPING = 1 << 20


class Bytes(Protocol):
    def read(self, start: int, stop: int) -> memoryview:
        """Fewer bytes only where the file ends. They stay valid."""


class Stored:
    """Keeps what it read last, so that small reads near one another cost one request."""

    def __init__(self, store: Store, file: File) -> None:
        self.file = file
        self.needed = file.size
        """How far the caller means to go: a remote file is read ahead no further."""
        self._store = store
        self._start = 0
        self._held = memoryview(b"")

    def read(self, start: int, stop: int) -> memoryview:
        stop = min(stop, self.file.size)
        if start >= stop:
            return self._held[:0]
        if not self._start <= start < stop <= self._start + len(self._held):
            self._load(start, stop)
        return self._held[start - self._start : stop - self._start]

    def onward(self, start: int, least: int = 1) -> memoryview:
        """As many bytes from `start` as come cheaply, and `least` if the file has them."""
        if not self._start <= start <= self._start + len(self._held) - least:
            far = is_url(self.file.path) and self.needed > start
            step = min(self.needed - start, _REMOTE_STEP) if far else _LOCAL_STEP
            return self.read(start, start + max(step, least))
        return self._held[start - self._start :]

    def forget(self, position: int) -> None:
        """Frees the bytes before `position`, if they are the greater part."""
        if (count := position - self._start) > len(self._held) // 2:
            self._start, self._held = position, memoryview(bytes(self._held[count:]))

    def _load(self, start: int, stop: int) -> None:
        path, size, _ = self.file
        try:
            # Asking for a byte past the end shows at no cost whether the file has grown.
            data = self._store.read(path, start, stop + (stop == size))
        except MissingFileError:
            raise stale(path, "has gone") from None
        if len(data) != stop - start:
            raise stale(path, "has changed in size")
        self._start, self._held = start, memoryview(data)


class _Leased(Stored):
    """Maps bytes, which is faster than copying them, for as long as nobody waits to write."""

    def __init__(self, store: Store, file: File, descriptor: int) -> None:
        super().__init__(store, file)
        self._descriptor = descriptor

    def _load(self, start: int, stop: int) -> None:
        if fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            mapping = _core.Mapping(self._descriptor, start, stop - start, False)
            self._start, self._held = start, memoryview(mapping)
        else:
            _end_lease(self._descriptor)
            super()._load(start, stop)


@contextmanager
def streaming(stored: Stored) -> Iterator[Stored]:
    """The same bytes for one pass, in which each read is done with before the next.

    A file cut short under a mapping kills the process, so it is mapped only under a lease, which
    makes a writer wait. Linux gives one to a file's owner.
    """
    path, size, _ = stored.file
    with ExitStack() as stack:
        if size > _WORTH_MAPPING and not is_url(path):
            with suppress(OSError, AttributeError):
                descriptor = stack.enter_context(open(path, "rb", buffering=0)).fileno()
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # Ignored, unlike SIGIO.
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                stack.callback(_end_lease, descriptor)
                if os.fstat(descriptor).st_size == size:
                    stored = _Leased(LOCAL, stored.file, descriptor)
        yield stored


def _end_lease(descriptor: int) -> None:
    with suppress(OSError):  # It has ended already.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


class _Seekable(io.RawIOBase):
    def __init__(self, source: Bytes, size: int) -> None:
        self._source = source
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def as_file(source: Bytes, size: int) -> BinaryIO:
    return io.BufferedReader(_Seekable(source, size), 1 << 16)
