"""The shard cache: decompressed or downloaded bytes on disk, shared by one user's processes.

An entry is a file that appears whole, ends in the checksum of its content, and is never changed.
Its modification time is that of its last request, and the oldest entries are evicted first. A job
requests a shuffle window's shards again and again as it reads them, so the entries in use are
evicted last. Losing an entry costs time and nothing else.
"""

import errno
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, TypeVar

from shardstream import _core
from shardstream.errors import StorageError, UsageError
from shardstream.storage.address_space import explaining_limit
from shardstream.storage.atomic import TempFile, if_present, locked, writing

T = TypeVar("T")

_ATTEMPTS = 20
_DEFAULT_LIMIT = 20 << 30
_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
# The folder may be one that holds other things, so only names like ours are ever removed.
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\.[a-z]+)?|\.[0-9a-f]{16}\.partial")
_DISK_BLOCK_BYTES = 4096
_WRITE_BYTES = 256 << 10
"""An entry is written in pieces of this size. Linux keeps a larger write in huge pages, which it
takes from memory that is not in use, and a virtual machine has to get those back from its host.
"""
_WRITING_NANOSECONDS = 600 * 10**9
"""An unfinished entry that has not changed for this long was left by a process that died."""
_RESERVE_BYTES = 512 << 20
"""How much of its disk the cache tries to leave free, or a tenth if that is less."""


class Contents(NamedTuple):
    """How many shards and manifests the cache holds, and their sizes on disk."""

    shards: int
    shard_bytes: int
    manifests: int
    manifest_bytes: int


@dataclass(frozen=True)
class Cache:
    """The cache in one folder. All its state is on disk, so any process can make its own object."""

    folder: str
    limit: int
    """The most bytes that cached shards may take. Manifests do not count."""

    @classmethod
    def configured(cls) -> "Cache":
        """The cache that SHARDSTREAM_CACHE and SHARDSTREAM_CACHE_SIZE give, or the default."""
        folder = os.environ.get("SHARDSTREAM_CACHE")
        if not folder:
            from platformdirs import user_cache_dir

            folder = user_cache_dir("shardstream")
        size = os.environ.get("SHARDSTREAM_CACHE_SIZE")
        limit = parse_size("SHARDSTREAM_CACHE_SIZE", size) if size else _DEFAULT_LIMIT
        return cls(os.path.realpath(os.path.expanduser(folder)), limit)

    def path(self, part: str, name: str = "") -> str:
        """The path of a file in this user's `part`: "shards", "manifests" or "claims"."""
        return f"{self.folder}/{part}-{os.getuid()}/{name}"

    def prepare(self, part: str) -> str:
        """Creates the folder of `part`, open to this user alone, and returns its path."""
        return self.within(part, str)

    def within(self, part: str, action: Callable[[str], T]) -> T:
        """Creates the folder of `part` if need be, and returns `action(folder)`.

        If the folder is removed meanwhile, both steps are tried again.
        """
        folder = self.path(part)

        def attempt() -> T:
            os.makedirs(folder, 0o700, exist_ok=True)
            if os.stat(folder).st_uid != os.getuid():
                raise StorageError(f"{folder} is another user's. Set SHARDSTREAM_CACHE elsewhere.")
            return action(folder)

        with self.writing():
            for _ in range(_ATTEMPTS):
                with if_present(), suppress(FileExistsError):
                    return attempt()
            return attempt()

    def writing(self) -> AbstractContextManager[None]:
        """Turns an `OSError` in the block into a message that says how to move the cache."""
        remedy = "Set SHARDSTREAM_CACHE to a folder that is writable and has room."
        return writing(f"The cache in {self.folder}", remedy)

    @contextmanager
    def locked(self, part: str, name: str) -> Iterator[BinaryIO]:
        """Opens a file of `part`, creating it if need be, for one process at a time."""
        remedy = "Set SHARDSTREAM_CACHE to a folder on a local disk."
        with ExitStack() as stack:
            yield self.within(part, lambda at: stack.enter_context(locked(at + name, remedy)))

    def last_request(self, key: str) -> int | None:
        """When an entry was last requested, in nanoseconds. None if there is no such entry."""
        try:
            return os.stat(self.path("shards", key)).st_mtime_ns
        except OSError:
            return None

    def touch(self, key: str) -> None:
        """Marks an entry as requested now, so that it is evicted last."""
        now = time.time_ns()  # The kernel's own "now" is milliseconds behind.
        with suppress(OSError):  # The entry was just evicted, or the cache is read-only.
            os.utime(self.path("shards", key), ns=(now, now))

    def get(self, key: str) -> memoryview | None:
        """Maps an entry's content. Returns None if the entry is missing or damaged."""
        try:
            with explaining_limit(), open(self.path("shards", key), "rb", buffering=0) as file:
                entry = _map(file)
        except StorageError:  # Loading it again would not help.
            raise
        except OSError:
            return None
        # Entries are not synced to disk, so one may have lost its content with the power.
        intact = entry[-4:] == _core.crc32c(entry[:-4]).to_bytes(4, "little")
        return entry[:-4] if intact else None

    def put(
        self,
        key: str,
        parts: Iterable[memoryview],
        verify: Callable[[int, int], None] | None = None,
    ) -> memoryview:
        """Stores the parts end to end as one entry, and returns a mapping of its content.

        An entry that is itself over the limit is returned but not kept. `verify(size, checksum)` is
        called before any other process can see the entry, and may raise to reject it.
        """
        with self.writing(), self.within("shards", lambda folder: TempFile(folder + key)) as temp:
            checksum = 0
            for part in parts:
                self.free_disk_space(part.nbytes)
                for start in range(0, len(part), _WRITE_BYTES):
                    piece = part[start : start + _WRITE_BYTES]
                    temp.file.write(piece)
                    checksum = _core.crc32c(piece, checksum)
            if verify:
                verify(temp.file.tell(), checksum)
            temp.file.write(checksum.to_bytes(4, "little"))
            temp.file.flush()
            entry = _map(temp.file)
            size = _on_disk(len(entry))
            if size <= self.limit:
                with self._ledger() as ledger:
                    used = _read_usage(ledger)
                    if used is None or used + size > self.limit:
                        # Evicting a little extra means that the folder is seldom listed.
                        used = self._evict(keep=self.limit - self.limit // 32 - size)
                    _write_usage(ledger, used + size)
                    with if_present():  # The cache has just been removed.
                        temp.publish()
                self.touch(key)
        return entry[:-4]

    def free_disk_space(self, size: int) -> None:
        """Evicts shards until `size` more bytes fit on the disk, or else raises `OSError`."""
        total, free = _disk_space(self.folder)
        reserve = min(total // 10, _RESERVE_BYTES)
        if (lacking := size + reserve - free) > 0:
            with self._ledger() as ledger:
                used = sum(size for _, size, _ in self._listing("shards"))
                _write_usage(ledger, self._evict(keep=used - used // 32 - lacking))
            # An evicted entry is freed only when its readers unmap it. The reserve covers the gap.
            if size + reserve // 4 > _disk_space(self.folder)[1]:
                raise OSError(errno.ENOSPC, "its disk is nearly full")

    def contents(self) -> Contents:
        shards, manifests = self._listing("shards"), self._listing("manifests")
        return Contents(
            shards=len(shards),
            shard_bytes=sum(size for _, size, _ in shards),
            manifests=sum(path.endswith(".manifest") for _, _, path in manifests),
            manifest_bytes=sum(size for _, size, _ in manifests),
        )

    def clear(self) -> None:
        with self.writing(), self._ledger() as ledger:
            _write_usage(ledger, self._evict(keep=0))
            for _, _, path in self._listing("manifests") + self._listing("claims"):
                with if_present():
                    os.unlink(path)

    def _ledger(self) -> AbstractContextManager[BinaryIO]:
        """Locks and opens the file that counts the bytes in use.

        After a crash its count can be too high, but never too low.
        """
        return self.locked("shards", "ledger")

    def _evict(self, keep: int) -> int:
        """Removes the oldest shards until at most `keep` bytes are left. Returns the bytes left."""
        entries = sorted(self._listing("shards"), reverse=True)
        used = sum(size for _, size, _ in entries)
        recently = time.time_ns() - _WRITING_NANOSECONDS
        while entries and used > keep:
            changed, size, path = entries.pop()
            if path.endswith(".partial") and changed > recently:
                continue  # On NFS, removing it would make another machine's write fail.
            with if_present():
                os.unlink(path)
            used -= size
        return used

    def _listing(self, part: str) -> list[tuple[int, int, str]]:
        """The time of last request, size on disk and path of each entry in `part`."""
        found = []
        folder = self.path(part)
        with if_present(), suppress(NotADirectoryError), os.scandir(folder) as entries:
            for entry in entries:
                if _ENTRY_NAME.fullmatch(entry.name):
                    with if_present():
                        status = entry.stat()
                        found.append((status.st_mtime_ns, _on_disk(status.st_size), entry.path))
        return found


def hashed_name(*parts: object) -> str:
    """A name for a cache entry, made by hashing the reprs of these values."""
    from hashlib import blake2b

    return blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _disk_space(folder: str) -> tuple[int, int]:
    """The total and free bytes of the disk that holds a folder."""
    with if_present():
        disk = os.statvfs(folder)
        return disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
    return _disk_space(os.path.dirname(folder))  # It will be made again in its parent.


def _map(file: BinaryIO) -> memoryview:
    return memoryview(_core.Mapping(file.fileno(), 0, os.fstat(file.fileno()).st_size, False))


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES


def _read_usage(ledger: BinaryIO) -> int | None:
    text = ledger.read(20)
    return int(text) if text.isdigit() else None


def _write_usage(ledger: BinaryIO, used: int) -> None:
    os.pwrite(ledger.fileno(), b"%020d" % used, 0)


def parse_size(name: str, text: str) -> int:
    """The bytes in a size such as "500MB" or "20GiB", which is the setting `name`."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise UsageError(f"{name} is {text!r}. Give a size such as 500MB or 20GiB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * int((1024 if binary else 1000) ** power))
