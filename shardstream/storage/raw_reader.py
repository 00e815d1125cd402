"""Reads ranges of a file's bytes as they are stored, before any decompression."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, BinaryIO, Protocol

from shardstream import _core
from shardstream._platform import end_lease, holds_read_lease, take_read_lease
from shardstream.errors import MissingFileError
from shardstream.storage.filesystem import File, FileSystem, is_url, stale
from shardstream.storage.local import LOCAL

_LOCAL_STEP = 512 << 10
_REMOTE_STEP = 8 << 20
_MIN_MAPPED_BYTES = 1 << 20


class RangeReader(Protocol):
    """Anything that reads ranges of bytes: a `RawReader` or a `DecodedReader`."""

    def read(self, start: int, stop: int) -> memoryview:
        """Reads a range, or less where the file ends. The view stays valid after later reads."""


class RawReader:
    """Reads one local or remote file, and raises if it has gone or changed in size.

    It keeps the bytes that it read last, so that small reads near one another cost one request. It
    holds no descriptor, so any number of readers may be in use.
    """

    def __init__(self, filesystem: FileSystem, file: File) -> None:
        self.file = file
        self.needed = file.size
        """The offset up to which the caller means to read. Remote read-ahead stops there."""
        self._filesystem = filesystem
        self._start = 0
        self._buffer = memoryview(b"")

    def read(self, start: int, stop: int) -> memoryview:
        stop = min(stop, self.file.size)
        if start >= stop:
            return self._buffer[:0]
        if not self._start <= start < stop <= self._start + len(self._buffer):
            self._load(start, stop)
        return self._buffer[start - self._start : stop - self._start]

    def read_ahead(self, start: int, minimum: int = 1) -> memoryview:
        """As many bytes from `start` as come cheaply, and `minimum` if the file has them."""
        if not self._start <= start <= self._start + len(self._buffer) - minimum:
            remote = is_url(self.file.path) and self.needed > start
            step = min(self.needed - start, _REMOTE_STEP) if remote else _LOCAL_STEP
            return self.read(start, start + max(step, minimum))
        return self._buffer[start - self._start :]

    def forget(self, position: int) -> None:
        """Frees the buffered bytes before `position`, if they are most of the buffer."""
        if (count := position - self._start) > len(self._buffer) // 2:
            self._start, self._buffer = position, memoryview(bytes(self._buffer[count:]))

    def _load(self, start: int, stop: int) -> None:
        """Replaces the buffer with this range of the file."""
        path, size, _ = self.file
        try:
            # Asking for a byte past the end shows at no cost whether the file has grown.
            data = self._filesystem.read(path, start, stop + (stop == size))
        except MissingFileError:
            raise stale(path, "has gone") from None
        if len(data) != stop - start:
            raise stale(path, "has changed in size")
        self._start, self._buffer = start, memoryview(data)


class _MappedReader(RawReader):
    """Maps a leased file, which is faster than copying. It copies once a writer is waiting."""

    def __init__(self, filesystem: FileSystem, file: File, descriptor: int) -> None:
        super().__init__(filesystem, file)
        self._descriptor = descriptor

    def _load(self, start: int, stop: int) -> None:
        if holds_read_lease(self._descriptor):
            mapping = _core.Mapping(self._descriptor, start, stop - start, False)
            self._start, self._buffer = start, memoryview(mapping)
        else:
            end_lease(self._descriptor)
            super()._load(start, stop)


@contextmanager
def streaming(stored: RawReader) -> Iterator[RawReader]:
    """Gives a faster reader of the same file if there is one, for a scan from front to back.

    The caller must be done with each read's bytes before the next read. A file cut short under a
    mapping kills the process, so a file is mapped only under a lease, which makes a writer wait.
    """
    path, size, _ = stored.file
    with ExitStack() as stack:
        if size > _MIN_MAPPED_BYTES and not is_url(path):
            with suppress(OSError):
                descriptor = stack.enter_context(open(path, "rb", buffering=0)).fileno()
                if take_read_lease(descriptor):
                    stack.callback(end_lease, descriptor)
                    if os.fstat(descriptor).st_size == size:
                        stored = _MappedReader(LOCAL, stored.file, descriptor)
        yield stored


class _SeekableFile(io.RawIOBase):
    """Adapts a `RangeReader` to Python's interface for raw files."""

    def __init__(self, source: RangeReader, size: int) -> None:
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


def as_file(source: RangeReader, size: int) -> BinaryIO:
    """Wraps a reader of `size` bytes as a seekable file, for libraries that need one."""
    return io.BufferedReader(_SeekableFile(source, size), 1 << 16)
