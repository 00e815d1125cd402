"""The file format that holds a manifest: a preamble, binary tables, and a MessagePack header.

No byte is used before its checksum agrees. The preamble holds the header's checksum, and the header
holds one for each page of the tables. A page is checked when it is first needed, so opening costs
the same at any size. A remote manifest's pages are downloaded at that point, into a sparse file in
the cache (its "mirror") that all processes map.

Indexing again replaces the file, and clearing the cache deletes it, while jobs still use it. So
another process is given a `ContainerRef`, with which it reads the very bytes that this one opened.
"""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import msgpack
import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Array
from shardstream.errors import BadFileError, MissingFileError, ShardstreamError, StaleManifestError
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.descriptors import KeptFile, Link, current_owner, may_keep
from shardstream.storage.filesystem import is_url
from shardstream.storage.local import Storage, unreadable

MAGIC = b"\x89SSM\r\n\x1a\n"
VERSION = 2
PAGE = 1 << 18
SEEK_POINTS_TABLE = "seek_points"
"""The last table, if it is there. A job can do without it, so it is downloaded ahead of need only
with a manifest that is small in all.
"""
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, SyntaxError)
"""The exceptions that Python code raises when it takes apart values of an unexpected shape."""
_PAGES_AT_ONCE = 32
_SMALL_BYTES = 1 << 20
"""Tables up to this size are cheap to fetch or to pickle whole."""
_CREATE = os.O_RDWR | os.O_CREAT
# The magic bytes, the format version, and the header's checksum, offset and size.
_PREAMBLE = struct.Struct("<8sIIQQ")


def pack(value: Any) -> bytes:
    """Encodes a value as MessagePack. Lone surrogates, as in undecodable file names, are kept."""
    return packer()(value)


def packer() -> Callable[[Any], bytes]:
    """A `pack` for one thread, which is faster for many small values."""
    function: Callable[[Any], bytes] = msgpack.Packer(unicode_errors="surrogatepass").pack
    return function


def unpack(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogatepass", strict_map_key=False)


class ContainerWriter:
    """Writes a container to an empty, seekable file: `append` each table, then `finish`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = 0
        self._checksums: list[int] = []
        self._tables: dict[str, list[int]] = {}
        file.write(bytes(_PREAMBLE.size))

    def append(self, table: str, data: Any) -> None:
        """Adds bytes to a table. All the parts of one table must be appended consecutively."""
        if table not in self._tables:
            self._write(memoryview(bytes(-self._size % 8)))
            self._tables[table] = [self._size, 0]
        data = memoryview(data).cast("B")
        self._write(data)
        self._tables[table][1] += len(data)

    def finish(self, header: dict[str, Any]) -> None:
        """Writes the header, with the tables' ranges and checksums added, and then the preamble."""
        pages = np.array(self._checksums, "<u4").tobytes()
        packed = pack({**header, "tables": self._tables, "pages": pages})
        self._file.write(packed)
        self._file.seek(0)
        start = _PREAMBLE.size + self._size
        self._file.write(_PREAMBLE.pack(MAGIC, VERSION, _core.crc32c(packed), start, len(packed)))

    def _write(self, data: memoryview) -> None:
        """Writes table bytes, and updates the checksums of the pages that they fall in."""
        self._file.write(data)
        while data:
            if self._size % PAGE == 0:
                self._checksums.append(0)
            free = PAGE - self._size % PAGE
            self._checksums[-1] = _core.crc32c(data[:free], self._checksums[-1])
            self._size += min(free, len(data))
            data = data[free:]


class ContainerRef(NamedTuple):
    """What another process needs to read an open container, even if its path was overwritten."""

    link: Link | None = None
    """A link to the open file or, for a remote manifest, to its mirror."""
    header: bytes = b""
    """The packed header. It is empty if the linked file contains it."""
    tables: Array | None = None
    """The bytes of all the tables, if there is no link."""


class Container:
    """An open manifest file, which gives its header and its tables as checked arrays.

    It is opened through `ref` if there is one and it works on this machine, and else by its path.
    """

    def __init__(self, path: str, storage: Storage, ref: ContainerRef | None = None) -> None:
        """Reads and checks the header. A small remote manifest is downloaded whole."""
        self.path = path
        self._store = storage[path]
        self._mirror: KeptFile | None = None
        self._link: Link | None = None
        self._kept: list[KeptFile] = []
        """Descriptors held open for pickles that no workers or executor own. Such a pickle may be
        loaded at any time, so they last as long as the container.
        """
        self._tables: dict[str, tuple[Array, int, int]] = {}
        opened = self._open_ref(ref) if ref else None
        packed, self._body = opened or (self._open_remote() if is_url(path) else self._open_local())
        self._packed = packed
        with self.checking():
            self.header: dict[str, Any] = unpack(packed)
            self._checksums = np.frombuffer(self.header["pages"], "<u4")
            self.require(len(self._checksums) == -(-len(self._body) // PAGE))
            size, seek_points = len(self._body), self.header["tables"].get(SEEK_POINTS_TABLE)
            leaves_out = seek_points and size > _SMALL_BYTES
            self._essential_bytes = min(int(seek_points[0]), size) if leaves_out else size
            """How much of the tables to download ahead of need."""
        self._checked = bytearray(len(self._checksums))
        if self._mirror and self._essential_bytes <= _SMALL_BYTES:
            self.check(0, self._essential_bytes)

    def make_ref(self) -> ContainerRef:
        """Makes the reference that is pickled with a manifest.

        It is a link to the open file if a descriptor can be spared, and else a copy of the bytes.
        """
        small = len(self._body) <= _SMALL_BYTES
        if self._mirror and not small:
            return ContainerRef(self._mirror.link, bytes(self._packed))
        descriptor = self._link.open() if self._link else None
        tables = np.frombuffer(self._body, np.uint8)
        if descriptor is None:
            return ContainerRef(None, bytes(self._packed), tables.copy() if small else tables)
        if not self._kept and may_keep(important=not small):
            owner = current_owner()
            (self._kept if owner is None else owner).append(kept := KeptFile(descriptor))
            return ContainerRef(kept.link)
        os.close(descriptor)
        if self._kept:
            return ContainerRef(self._kept[0].link)
        return ContainerRef(None, bytes(self._packed), tables.copy())

    def download_rest(self, stopped: Callable[[], bool]) -> None:
        """Completes a remote manifest's mirror, so that it outlives a change to the remote file."""
        step = PAGE * _PAGES_AT_ONCE
        for start in range(0, self._essential_bytes if self._mirror else 0, step):
            if stopped():
                return
            self.check(start, min(start + step, self._essential_bytes))

    def table(self, name: str, dtype: str, columns: int | None = None) -> Array:
        """Declares a table's type, and returns it unchecked. Use `rows` to read it safely."""
        start, size = self.header["tables"][name]
        self.require(0 <= start <= start + size <= len(self._body) and start % 8 == 0)
        array = np.frombuffer(self._body[start : start + size], dtype)
        table = array.reshape(-1, columns) if columns else array
        self._tables[name] = table, start, array.itemsize * (columns or 1)
        return table

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        """Rows of a table that `table` has declared, after checking the pages that hold them."""
        table, offset, row_bytes = self._tables[name]
        stop = len(table) if stop is None else stop
        self.require(0 <= start <= stop <= len(table))
        self.check(offset + start * row_bytes, offset + stop * row_bytes)
        return table[start:stop]

    def check(self, start: int = 0, stop: int | None = None) -> None:
        """Checks the pages that hold this byte range of the tables, downloading them if needed."""
        end = len(self._checked) if stop is None else -(-stop // PAGE)
        page = start // PAGE
        while (page := self._checked.find(0, page, end)) >= 0:
            if self._mirror is not None and not self._page_is_intact(page):
                self._download(self._mirror.descriptor, page, min(end, page + _PAGES_AT_ONCE))
            self.require(self._page_is_intact(page))
            self._checked[page] = 1

    def require(self, condition: object) -> None:
        """Raises the error for a damaged manifest, unless `condition` holds."""
        if not condition:
            raise self._damaged()

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Turns an error from interpreting the manifest's values into a `BadFileError`."""
        try:
            yield
        except ShardstreamError:
            raise
        except MALFORMED as error:
            raise BadFileError(
                f"The manifest {self.path} agrees with its checksums, but this shardstream cannot "
                f"make sense of it ({type(error).__name__}: {error}). If another version or "
                "program wrote it, index the corpus again."
            ) from error

    def _damaged(self) -> BadFileError:
        return BadFileError(
            f"The manifest {self.path} is damaged or cut short. Delete it, and index the corpus "
            "again."
        )

    def _page_is_intact(self, page: int) -> bool:
        data = self._body[page * PAGE : (page + 1) * PAGE]
        return bool(_core.crc32c(data) == self._checksums[page])

    def _parse_preamble(self, preamble: bytes | memoryview, size: int) -> tuple[int, int]:
        """Checks the preamble of a file of `size` bytes. Gives the header's offset and checksum."""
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

    def _open_ref(self, ref: ContainerRef) -> tuple[bytes | memoryview, memoryview] | None:
        """The packed header and the tables that `ref` leads to, or None if it is no use here."""
        link, packed, tables = ref
        if tables is not None:
            return packed, tables.data
        descriptor = link.open(os.O_RDWR if packed else os.O_RDONLY) if link else None
        if descriptor is None:
            return None
        if not packed:
            return self._open_local(descriptor)
        self._mirror = KeptFile(descriptor)
        return packed, memoryview(_core.Mapping(descriptor, 0, os.fstat(descriptor).st_size, False))

    def _open_local(self, descriptor: int | None = None) -> tuple[bytes | memoryview, memoryview]:
        """Maps a local file, and returns its packed header and its tables."""
        try:
            with open(self.path if descriptor is None else descriptor, "rb", buffering=0) as file:
                self._link = Link.to(self.path, file.fileno())
                size = os.fstat(file.fileno()).st_size
                whole = memoryview(_core.Mapping(file.fileno(), 0, size, False))
        except OSError as error:
            raise unreadable(self.path, error) from None
        start, checksum = self._parse_preamble(whole[: _PREAMBLE.size], size)
        self.require(_core.crc32c(whole[start:]) == checksum)
        return whole[start:], whole[_PREAMBLE.size : start]

    def _open_remote(self) -> tuple[bytes | memoryview, memoryview]:
        """Downloads the packed header, and returns it with the mirror, which may still be empty."""
        try:
            start, packed = self._remote_header()
        except (BadFileError, StaleManifestError):  # The file may have been replaced meanwhile.
            start, packed = self._remote_header()
        cache, name = Cache.configured(), f"{hashed_name(packed)}.mirror"
        with cache.writing():
            # The mirror is kept open, because clearing the cache deletes its name.
            self._mirror = KeptFile(
                cache.within("manifests", lambda at: os.open(at + name, _CREATE, 0o600))
            )
            os.ftruncate(self._mirror.descriptor, start - _PREAMBLE.size)
            mapping = _core.Mapping(self._mirror.descriptor, 0, start - _PREAMBLE.size, False)
        return packed, memoryview(mapping)

    def _remote_header(self) -> tuple[int, bytes]:
        """Downloads and checks the header. Returns its offset in the file, and its bytes."""
        file = self._store.stat(self.path)
        size = file.size if file else 0
        start, checksum = self._parse_preamble(self._store.read(self.path, 0, _PREAMBLE.size), size)
        packed = self._store.read(self.path, start, size)
        self.require(_core.crc32c(packed) == checksum)
        return start, packed

    def _download(self, mirror: int, page: int, end: int) -> None:
        """Copies the pages from `page` up to `end` of a remote manifest into its mirror."""
        start, stop = page * PAGE, min(end * PAGE, len(self._body))
        try:
            data = self._store.read(self.path, _PREAMBLE.size + start, _PREAMBLE.size + stop)
        except MissingFileError:
            raise replaced(self.path, gone=True) from None
        except StaleManifestError:  # The remote file has become shorter.
            data = b""
        # Other processes rely on the pages that they have checked, so only good ones are written.
        pages = [data[at : at + PAGE] for at in range(0, len(data), PAGE)]
        if list(map(_core.crc32c, pages)) != self._checksums[page:end].tolist():
            same = self._remote_header()[1] == self._packed
            raise self._damaged() if same else replaced(self.path, gone=False)
        cache = Cache.configured()
        with cache.writing():
            cache.free_disk_space(len(data))
            while data:  # Threads and forks share the descriptor, so its position is not used.
                written = os.pwrite(mirror, data, start)
                data, start = data[written:], start + written


def replaced(path: str, gone: bool) -> StaleManifestError:
    """The error for a manifest that was deleted or rewritten while a dataset was using it."""
    change = "has gone" if gone else "has been made again, from other records,"
    return StaleManifestError(
        f"The manifest {path} {change} since the dataset was opened. Open the dataset again."
    )
