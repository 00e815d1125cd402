"""A manifest's file: a preamble, tables end to end, and a MessagePack header.

No byte is believed before its checksum agrees. The preamble holds the header's, and the header
holds one for each page of the tables. A page is checked, and if remote fetched, when it is first
needed, so that opening costs the same at any size.
"""

import os
import struct
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import msgpack
import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Array
from shardstream.errors import BadFileError, ShardstreamError
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.files import Storage, unreadable
from shardstream.storage.store import is_url

MAGIC = b"\x89SSM\r\n\x1a\n"
VERSION = 1
PAGE = 1 << 18
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, SyntaxError)
"""What code raises when the values that it takes apart are not as we write them."""
_PAGES_AT_ONCE = 32
# Magic, version, then the header's checksum, start and size.
_PREAMBLE = struct.Struct("<8sIIQQ")


def pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
    return packed


def unpack(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogatepass", strict_map_key=False)


class ContainerWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = 0
        self._checksums: list[int] = []
        self._tables: dict[str, list[int]] = {}
        file.write(bytes(_PREAMBLE.size))

    def append(self, table: str, data: Any) -> None:
        """A table's parts must come one after another."""
        if table not in self._tables:
            self._write(memoryview(bytes(-self._size % 8)))
            self._tables[table] = [self._size, 0]
        data = memoryview(data).cast("B")
        self._write(data)
        self._tables[table][1] += len(data)

    def finish(self, header: dict[str, Any]) -> None:
        pages = np.array(self._checksums, "<u4").tobytes()
        packed = pack({**header, "tables": self._tables, "pages": pages})
        self._file.write(packed)
        self._file.seek(0)
        start = _PREAMBLE.size + self._size
        self._file.write(_PREAMBLE.pack(MAGIC, VERSION, _core.crc32c(packed), start, len(packed)))

    def _write(self, data: memoryview) -> None:
        self._file.write(data)
        while data:
            if self._size % PAGE == 0:
                self._checksums.append(0)
            room = PAGE - self._size % PAGE
            self._checksums[-1] = _core.crc32c(data[:room], self._checksums[-1])
            self._size += min(room, len(data))
            data = data[room:]


class Container:
    def __init__(self, path: str, storage: Storage) -> None:
        self.path = path
        self._store = storage[path]
        self._mirror: int | None = None
        packed, self._body = self._open_remote() if is_url(path) else self._open_local()
        with self.checking():
            self.header: dict[str, Any] = unpack(packed)
            self._checksums = np.frombuffer(self.header["pages"], "<u4")
            self.require(len(self._checksums) == -(-len(self._body) // PAGE))
        self._checked = bytearray(len(self._checksums))

    def table(self, name: str, dtype: str, columns: int | None = None) -> "Table":
        start, size = self.header["tables"][name]
        self.require(0 <= start <= start + size <= len(self._body) and start % 8 == 0)
        array = np.frombuffer(self._body[start : start + size], dtype)
        return Table(self, start, array.reshape(-1, columns) if columns else array)

    def check(self, start: int = 0, stop: int | None = None) -> None:
        """Makes these bytes of the tables fit to be read."""
        end = len(self._checked) if stop is None else -(-stop // PAGE)
        page = start // PAGE
        while (page := self._checked.find(0, page, end)) >= 0:
            if self._mirror is not None and not self._intact(page):
                self._fetch(self._mirror, page, min(end, page + _PAGES_AT_ONCE))
            self.require(self._intact(page))
            self._checked[page] = 1

    def require(self, condition: object) -> None:
        if not condition:
            raise self._damaged()

    @contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except ShardstreamError:
            raise
        except MALFORMED as error:
            raise self._damaged() from error

    def _damaged(self) -> BadFileError:
        return BadFileError(
            f"The manifest {self.path} is damaged or cut short. Delete it, and index the corpus "
            "again."
        )

    def _intact(self, page: int) -> bool:
        data = self._body[page * PAGE : (page + 1) * PAGE]
        return bool(_core.crc32c(data) == self._checksums[page])

    def _locate(self, preamble: bytes | memoryview, size: int) -> tuple[int, int]:
        """Where the header begins, and its checksum."""
        if preamble[: len(MAGIC)] != MAGIC:
            raise BadFileError(
                f"{self.path} is not a shardstream manifest, or is a damaged one. If it is data, "
                "give its format=."
            )
        self.require(len(preamble) == _PREAMBLE.size)
        _, version, checksum, start, length = _PREAMBLE.unpack(preamble)
        if version > VERSION:
            raise BadFileError(
                f"The manifest {self.path} has format version {version}, and this shardstream "
                f"reads up to version {VERSION}. Upgrade shardstream, or index the corpus again."
            )
        self.require(version and _PREAMBLE.size <= start == size - length)
        return start, checksum

    def _open_local(self) -> tuple[bytes | memoryview, memoryview]:
        try:
            with open(self.path, "rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                whole = memoryview(_core.Mapping(file.fileno(), 0, size, False))
        except OSError as error:
            raise unreadable(self.path, error) from None
        start, checksum = self._locate(whole[: _PREAMBLE.size], size)
        self.require(_core.crc32c(whole[start:]) == checksum)
        return whole[start:], whole[_PREAMBLE.size : start]

    def _open_remote(self) -> tuple[bytes | memoryview, memoryview]:
        """The tables are those of a sparse local copy, which every process fills in and maps."""
        file = self._store.stat(self.path)
        size = file.size if file else 0
        start, checksum = self._locate(self._store.read(self.path, 0, _PREAMBLE.size), size)
        packed = self._store.read(self.path, start, size)
        self.require(_core.crc32c(packed) == checksum)
        self._cache = Cache.configured()
        path = f"{self._cache.prepare('manifests')}{hashed_name(packed)}.mirror"
        with self._cache.writing():
            # It stays open, since clearing the cache takes its name away.
            self._mirror = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._mirror).atexit = False
            os.ftruncate(self._mirror, start - _PREAMBLE.size)
            mapping = _core.Mapping(self._mirror, 0, start - _PREAMBLE.size, False)
        return packed, memoryview(mapping)

    def _fetch(self, mirror: int, page: int, end: int) -> None:
        start, stop = page * PAGE, min(end * PAGE, len(self._body))
        data = self._store.read(self.path, _PREAMBLE.size + start, _PREAMBLE.size + stop)
        # Other processes rely on the pages that they have checked, so only good ones are written.
        pages = [data[at : at + PAGE] for at in range(0, len(data), PAGE)]
        self.require(list(map(_core.crc32c, pages)) == self._checksums[page:end].tolist())
        with self._cache.writing():
            self._cache.make_room(len(data))
            while data:  # Threads and forks share the descriptor, so its position is not used.
                written = os.pwrite(mirror, data, start)
                data, start = data[written:], start + written


class Table:
    def __init__(self, container: Container, start: int, array: Array) -> None:
        self._container = container
        self._start = start
        self._width = array.itemsize * (array.shape[1] if array.ndim > 1 else 1)
        self.unchecked = array
        """Fit to be read only where `rows` has been."""

    def __len__(self) -> int:
        return len(self.unchecked)

    def rows(self, start: int, stop: int) -> Array:
        self._container.require(0 <= start <= stop <= len(self.unchecked))
        self._container.check(self._start + start * self._width, self._start + stop * self._width)
        return self.unchecked[start:stop]

    def whole(self) -> Array:
        return self.rows(0, len(self))
