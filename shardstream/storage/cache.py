"""The shard cache: plain bytes that every process of one user on this machine maps.

An entry is a file that appears whole, ends in the checksum of its content, and is never changed.
Its time is that of its last request, and the oldest go first. A job asks for a window's shards
again and again as it reads them, so what is in use or requested goes last. Losing an entry costs
time and nothing else.
"""

import errno
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from shardstream import _core
from shardstream.errors import StorageError, UsageError
from shardstream.storage.writing import Draft, locked, writing

_DEFAULT_LIMIT = 20 << 30
_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
# The folder may be one that holds other things, so only names like ours are ever removed.
_OURS = re.compile(r"[0-9a-f]{32}(\.[a-z]+)?|\.[0-9a-f]{16}\.partial")
_BLOCK = 4096
_RESERVE = 512 << 20


class Contents(NamedTuple):
    shards: int
    shard_bytes: int
    manifests: int
    manifest_bytes: int


@dataclass(frozen=True)
class Cache:
    folder: str
    limit: int
    """On the bytes of its shards."""

    @classmethod
    def configured(cls) -> "Cache":
        folder = os.environ.get("SHARDSTREAM_CACHE")
        if not folder:
            from platformdirs import user_cache_dir

            folder = user_cache_dir("shardstream")
        size = os.environ.get("SHARDSTREAM_CACHE_SIZE")
        limit = _parse_size(size) if size else _DEFAULT_LIMIT
        return cls(os.path.realpath(os.path.expanduser(folder)), limit)

    def path(self, part: str, name: str = "") -> str:
        """`part` is "shards" or "manifests". Users who share the folder share neither."""
        return f"{self.folder}/{part}-{os.getuid()}/{name}"

    def prepare(self, part: str) -> str:
        """The folder of `part`, made if need be, and open to this user alone."""
        folder = self.path(part)
        with self.writing():
            os.makedirs(folder, 0o700, exist_ok=True)
            if os.stat(folder).st_uid != os.getuid():
                raise StorageError(f"{folder} is another user's. Set SHARDSTREAM_CACHE elsewhere.")
        return folder

    def writing(self) -> AbstractContextManager[None]:
        remedy = "Set SHARDSTREAM_CACHE to a folder that is writable and has room."
        return writing(f"The cache in {self.folder}", remedy)

    def last_request(self, key: str) -> int | None:
        """In nanoseconds, or None if there is no such entry."""
        try:
            return os.stat(self.path("shards", key)).st_mtime_ns
        except OSError:
            return None

    def touch(self, key: str) -> None:
        now = time.time_ns()  # The kernel's own "now" is milliseconds behind.
        with suppress(OSError):  # It has just been evicted, or the cache is read-only.
            os.utime(self.path("shards", key), ns=(now, now))

    def get(self, key: str) -> memoryview | None:
        try:
            with open(self.path("shards", key), "rb", buffering=0) as file:
                entry = _map(file)
        except OSError:
            return None
        # Entries are not synced to disk, so one may have lost its content with the power.
        whole = entry[-4:] == _core.crc32c(entry[:-4]).to_bytes(4, "little")
        return entry[:-4] if whole else None

    def put(
        self,
        key: str,
        parts: Iterable[memoryview],
        vouch: Callable[[int, int], None] | None = None,
    ) -> memoryview:
        """The parts end to end, mapped. They are kept unless they alone are over the limit.

        `vouch` is given their size and checksum, and may raise before anyone sees them.
        """
        folder = self.prepare("shards")
        with self.writing(), Draft(folder + key) as draft:
            checksum = 0
            for part in parts:
                self.make_room(part.nbytes)
                draft.file.write(part)
                checksum = _core.crc32c(part, checksum)
            if vouch:
                vouch(draft.file.tell(), checksum)
            draft.file.write(checksum.to_bytes(4, "little"))
            draft.file.flush()
            entry = _map(draft.file)
            size = _on_disk(len(entry))
            if size <= self.limit:
                with self._ledger() as ledger:
                    used = _balance(ledger)
                    if used is None or used + size > self.limit:
                        # Going a little below the limit makes the listing rare.
                        used = self._evict(keep=self.limit - self.limit // 32 - size)
                    _record(ledger, used + size)
                    draft.publish()
                self.touch(key)
        return entry[:-4]

    def make_room(self, size: int) -> None:
        """Sees to it that `size` more bytes leave the disk some room, or raises."""
        total, free = _disk(self.folder)
        reserve = min(total // 10, _RESERVE)
        if (lacking := size + reserve - free) > 0:
            with self._ledger() as ledger:
                used = sum(size for _, size, _ in self._listing("shards"))
                _record(ledger, self._evict(keep=used - used // 32 - lacking))
            # An entry's room comes back only when its readers let go, and the reserve bridges that.
            if size + reserve // 4 > _disk(self.folder)[1]:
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
            _record(ledger, self._evict(keep=0))
            for _, _, path in self._listing("manifests"):
                with suppress(FileNotFoundError):
                    os.unlink(path)

    @contextmanager
    def _ledger(self) -> Iterator[BinaryIO]:
        """The file that tells the bytes in use. After a crash it can only tell too many."""
        with locked(self.prepare("shards") + "ledger") as ledger:
            yield ledger

    def _evict(self, keep: int) -> int:
        entries = sorted(self._listing("shards"), reverse=True)
        used = sum(size for _, size, _ in entries)
        while entries and used > keep:
            _, size, path = entries.pop()
            with suppress(FileNotFoundError):
                os.unlink(path)
            used -= size
        return used

    def _listing(self, part: str) -> list[tuple[int, int, str]]:
        """Each entry's time, size and path."""
        found = []
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(self.path(part)) as entries,
        ):
            for entry in entries:
                if _OURS.fullmatch(entry.name):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        found.append((status.st_mtime_ns, _on_disk(status.st_size), entry.path))
        return found


def hashed_name(*parts: object) -> str:
    """A name for an entry that depends on these plain values."""
    from hashlib import blake2b

    return blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _disk(folder: str) -> tuple[int, int]:
    """Its size, and its free bytes."""
    disk = os.statvfs(folder)
    return disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize


def _map(file: BinaryIO) -> memoryview:
    return memoryview(_core.Mapping(file.fileno(), 0, os.fstat(file.fileno()).st_size, False))


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _balance(ledger: BinaryIO) -> int | None:
    text = ledger.read(20)
    return int(text) if text.isdigit() else None


def _record(ledger: BinaryIO, used: int) -> None:
    os.pwrite(ledger.fileno(), b"%020d" % used, 0)


def _parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    if not match:
        raise UsageError(f"SHARDSTREAM_CACHE_SIZE is {text!r}. Give a size such as 500MB or 20GiB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * int((1024 if binary else 1000) ** power))
