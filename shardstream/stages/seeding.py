"""Seeds the global random generators for `map(seed=)`, and puts their states back afterwards.

The generators belong to the whole process, so only one thread at a time may have them seeded.
"""

import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from shardstream._locks import RLock

T = TypeVar("T")

_LOW = 0xFFFFFFFF
_lock = RLock()
_active: list["Seeder"] = []
"""The seeders in use. There are several if a seeded function reads another seeded dataset."""


def _unlock_in_child() -> None:
    global _lock
    _lock = RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


class Seeder:
    """Seeds the global generators for each element, and later restores the states that they had.

    Saving the states costs several times as much as seeding. So they are saved at the first `seed`
    only, and kept for many elements until `restore`.
    """

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._torch: Any = None
        self._key = 0

    def seed(self, key: int) -> None:
        """Seeds Python's, NumPy's and, if it is imported, torch's generator from a 64-bit key."""
        if not self._undo:
            self._save()
        self._key = key
        # All three are Mersenne Twisters. Each is seeded in another way, or they would draw alike.
        random.seed(key)
        np.random.seed((key & _LOW, key >> 32, 1))
        if self._torch is not None:
            self._torch.manual_seed(key)

    def restore(self) -> None:
        """Gives the generators their saved states back, and lets other threads seed them."""
        self._torch = None
        while self._undo:
            self._undo.pop()()

    def restoring(self, results: Iterator[T]) -> Iterator[T]:
        """Yields the results, restoring the generators each time before the caller gets control."""
        while True:
            try:
                result = next(results)
            except StopIteration:
                return
            finally:
                self.restore()
            yield result

    def include_torch(self) -> None:
        """Saves and seeds torch's generator too, if torch is imported."""
        generator = getattr(sys.modules.get("torch"), "default_generator", None)
        if generator is not None:
            self._undo.append(partial(generator.set_state, generator.get_state()))
            self._torch = generator.manual_seed(self._key)

    def _save(self) -> None:
        _lock.acquire()
        self._undo.append(_lock.release)
        _active.append(self)
        self._undo += [_active.pop, _snapshot()]
        self.include_torch()
        if self._torch is None and _TorchImport not in sys.meta_path:
            sys.meta_path.insert(0, _TorchImport)


def saved_generators() -> Callable[[], None]:
    """A function that puts the global generators back, once no other thread has them seeded."""
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    with _lock:
        restore_others, torch_state = _snapshot(), torch and torch.get_state()

    def restore() -> None:
        with _lock:
            restore_others()
            if torch:
                torch.set_state(torch_state)

    return restore


def _snapshot() -> Callable[[], None]:
    """A function that gives Python's and NumPy's generators the states that they have now."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)

    return restore


class _TorchImport:
    """An import hook that seeds torch when a seeded function imports it in the middle of a call.

    Without it, the first element on each worker would get unseeded draws. Importing torch ahead
    would cost seconds where it is not used, and a second call would repeat the function's effects.
    """

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or not _active:
            return None
        others = (finder for finder in sys.meta_path if finder is not cls)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            loader.exec_module = partial(cls._execute, loader, loader.exec_module)
        return spec

    @staticmethod
    def _execute(loader: Any, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        """Runs torch's import, and then seeds torch for the seeded calls that are under way."""
        loader.exec_module = execute
        restore = _snapshot()  # What the import itself draws must not count.
        execute(module)
        if _lock.acquire(blocking=False):  # Otherwise the seeded call is another thread's.
            try:
                for seeder in _active:
                    restore()
                    seeder.include_torch()
            finally:
                _lock.release()
