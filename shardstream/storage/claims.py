"""How the processes that share a cache agree on which of them loads a stretch of shards.

A stretch can only be decoded forward, so it is decoded once only if one process does all of it.
That process **claims** the stretch, by locking a small file in the cache. The others write there
how far they need it, and wait for the shards to appear. The file has three little-endian int64:

    position    the first shard that the holder may still load, counted from the stretch's start
    pulse       changes while the holder has work on the stretch
    wanted      the end of the shards that others have asked for

A claim only saves work. The lock ends with its holder, however that dies. A process loads for
itself when the holder is elsewhere in the stretch, or has no pulse.
"""

import errno
import fcntl
import math
import os
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import FileIO
from time import monotonic, monotonic_ns
from typing import Generic, TypeVar
from weakref import WeakSet

from shardstream._locks import Lock
from shardstream.storage.atomic import is_at
from shardstream.storage.cache import Cache

T = TypeVar("T")

PATIENCE_SECONDS = 5.0
"""How long a holder may go without a pulse before others stop waiting for it."""
_POSITION, _PULSE, _WANTED = range(3)
_FIELDS = struct.Struct("<3q")
_MAX_KEPT = 256
"""How many claims a process keeps between two shards. Each takes a descriptor."""
_SHORT_PAUSE, _LONG_PAUSE, _PAUSE_EACH = 0.01, 0.1, 0.001
_CONTACT_SECONDS = 2.0
_NOT_BEGUN = 1 << 62


@dataclass(eq=False)
class _Claim(Generic[T]):
    """A claim that this process holds. Others' requests for shards before `served` are ignored."""

    file: FileIO
    stretch: T
    served: int


_all_held: WeakSet[object] = WeakSet()


class Claims(Generic[T]):
    """One fetcher's claims, and its waits for those of others. Threads may share it.

    A claim has a `name`, which is the same in every process, and the caller's own `stretch`.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._lock = Lock()
        self._held: dict[str, _Claim[T]] = {}
        self._pulses: dict[str, tuple[int, float]] = {}
        """For each claim that is waited for: its last pulse, and when that was first seen."""
        self._contact = -math.inf
        self._closed = False

    def __len__(self) -> int:
        return len(self._held)

    def pause(self, waiting: int) -> float:
        """The seconds until the next look at the claims, of which `waiting` are others'.

        It is short while other processes are about, but looking never takes much of a core.
        """
        if monotonic() - self._contact > _CONTACT_SECONDS:
            return _LONG_PAUSE
        return _SHORT_PAUSE + waiting * _PAUSE_EACH

    def take(self, name: str, stretch: T, position: int) -> bool:
        """Claims a stretch, unless another process has. Returns whether this one holds it."""
        with self._lock:
            if name in self._held or self._closed:
                return True
            file = self._open(name)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                free = self._is_current(file, name)  # Or else it has just been given up.
            except OSError as error:  # If there are no locks, storing the shard will say so.
                free = error.errno not in (errno.EAGAIN, errno.EACCES, errno.ESTALE)
            if not free:
                _close(file)
                return False
            _write(file, _POSITION, position)
            _write(file, _WANTED, 0)
            _write(file, _PULSE, monotonic_ns())
            self._held[name] = claim = _Claim(file, stretch, _NOT_BEGUN)
            _all_held.add(claim)
            self._pulses.pop(name, None)
            return True

    def advance(self, name: str, position: int | None) -> None:
        """Tells others which shard comes next. None gives the claim up, if it is held."""
        with self._lock:
            if not (claim := self._held.get(name)):
                if position is None:
                    self._pulses.pop(name, None)
                return
            if position is None or len(_all_held) > _MAX_KEPT:
                self._release(name)
            else:
                claim.served = position
                _write(claim.file, _POSITION, position)

    def ask(self, name: str, first: int, last: int, reach: int) -> bool:
        """Asks the holder for the shards from `first` to `last`. Returns whether to wait for it.

        The holder is not sent more than `reach` shards ahead of where it is.
        """
        try:
            file = FileIO(self._cache.path("claims", name), "r+")
        except OSError as error:  # If it has just been given up, the next look will find it free.
            return error.errno in (errno.ENOENT, errno.ESTALE)
        with self._lock, ExitStack() as stack:
            stack.callback(_close, file)
            position, pulse, wanted = _read(file)
            self._contact = now = monotonic()
            if name not in self._pulses or self._pulses[name][0] != pulse:
                self._pulses[name] = pulse, now
            if pulse and not position <= first <= position + reach:  # No pulse: it is just begun.
                return False
            if pulse and (stop := min(max(first, last), position + reach) + 1) > wanted:
                _write(file, _WANTED, stop)
                if wanted <= max(position, 0):  # Until now it may have had no work.
                    self._pulses[name] = pulse, now
            return now - self._pulses[name][1] < PATIENCE_SECONDS

    def requests(self, busy: Callable[[T], bool]) -> list[tuple[T, slice]]:
        """The shards of each held stretch that others wait for. `busy` ones get a pulse."""
        found = []
        with self._lock:
            for claim in self._held.values():
                if busy(claim.stretch):
                    _write(claim.file, _PULSE, monotonic_ns())
                if (wanted := _read(claim.file)[_WANTED]) > claim.served:
                    found.append((claim.stretch, slice(claim.served, wanted)))
                    claim.served, self._contact = wanted, monotonic()
        return found

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for name in list(self._held):
                self._release(name)

    def _open(self, name: str) -> FileIO:
        flags = os.O_RDWR | os.O_CREAT
        descriptor = self._cache.within("claims", lambda at: os.open(at + name, flags, 0o600))
        return FileIO(descriptor, "r+")

    def _is_current(self, file: FileIO, name: str) -> bool:
        return is_at(file.fileno(), self._cache.path("claims", name))

    def _release(self, name: str) -> None:
        with suppress(OSError), self._held.pop(name).file as file:
            if self._is_current(file, name):  # Or else the name may be another's claim by now.
                os.unlink(self._cache.path("claims", name))


def _close(file: FileIO) -> None:
    with suppress(OSError):  # NFS reports a failed write here.
        file.close()


def _read(file: FileIO) -> tuple[int, ...]:
    """A claim's fields. They are zero if it is new, or if another machine has removed it."""
    data = b""
    with suppress(OSError):
        data = os.pread(file.fileno(), _FIELDS.size, 0)
    return _FIELDS.unpack(data.ljust(_FIELDS.size, b"\0"))


def _write(file: FileIO, field: int, value: int) -> None:
    with suppress(OSError):  # The disk is full. Others then stop waiting, and find that out too.
        os.pwrite(file.fileno(), value.to_bytes(8, "little", signed=True), 8 * field)
