"""Locks that an exception from a signal handler, such as Ctrl-C's, cannot leave locked.

Python 3.14 runs signal handlers between a lock's `__enter__` and the body of the `with` statement.
If one raises there, `__exit__` is never called, and whatever needs the lock next waits for ever
(https://github.com/python/cpython/issues/148874). Use these in place of `threading`'s locks.
"""

import os
import threading
from typing import Any

_LOCKS_OF_A_KIND = 256


class _SignalSafe:
    """Wraps a lock so that no handler can run after it is taken, or before it is released.

    Handlers run when a Python function starts, when a C function that Python code called returns,
    and when a loop goes round. So `__enter__` does not call `acquire` itself but has a `for`
    statement do so, and `__exit__` is the lock's own C method. It is stored in a slot because
    `with` looks for it on the class.
    """

    __slots__ = ("__exit__", "_acquiring", "acquire", "release")

    def __init__(self, lock: Any) -> None:
        self.acquire, self.release = lock.acquire, lock.release
        self.__exit__ = lock.__exit__
        self._acquiring = iter(lock.acquire, False)

    def __enter__(self) -> None:
        for _ in self._acquiring:
            return


class Lock(_SignalSafe):
    """Stands for `threading.Lock`."""

    __slots__ = ("locked",)

    def __init__(self) -> None:
        super().__init__(lock := threading.Lock())
        self.locked = lock.locked


class RLock(_SignalSafe):
    """Stands for `threading.RLock`."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__(threading.RLock())


class KeyedLocks:
    """Gives threads the same lock for the same key. Keys of one kind may share one, to save memory.

    A forked child gets new locks, since one may have been held by a thread that it lacks.
    """

    def __init__(self, lock_type: type[Lock | RLock]) -> None:
        self._lock_type = lock_type
        self._locks: dict[tuple[int, str, int], Lock | RLock] = {}

    def get(self, kind: str, key: object) -> Lock | RLock:
        slot = os.getpid(), kind, hash(key) % _LOCKS_OF_A_KIND
        return self._locks.setdefault(slot, self._lock_type())
