"""The trainer's side of the hand-over: it turns a worker's slots and spill files into results.

A slot goes back to its worker when the one array that all views of it refer to has died, and is
not used again if the trainer forked meanwhile: the child may still be reading it.
"""

import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from io import FileIO
from typing import Any, TypeAlias

import numpy as np

from shardstream import _core
from shardstream.workers.outbox import Label, Place
from shardstream.workers.pickling import Bytes, unflatten

Parcel: TypeAlias = Callable[[], Any]
"""Gives a result, and holds on to its bytes until it is dropped."""

_COPIED_BYTES = 128 << 10  # A kept label or loss must not hold on to a whole slot.
_MOST_LENT = 32

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


# Twice, since another thread may receive a slot between the first call and the fork.
os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


class SpillFile:
    def __init__(self, file: FileIO) -> None:
        self._fd = file.fileno()
        weakref.finalize(self, file.close)

    def load(self, start: int, stop: int) -> Any:
        memory = rest = np.empty(stop - start, np.uint8).data
        while rest:
            if not (count := os.preadv(self._fd, [rest], stop - len(rest))):
                raise EOFError("A worker's temporary file was cut short.")
            rest = rest[count:]
        return unflatten(memory)


class _Watch(weakref.ref[Any]):
    __slots__ = ("forks", "serial")
    forks: int
    serial: int


class Inbox:
    def __init__(self) -> None:
        self._slots: dict[int, memoryview] = {}
        self._watches: dict[int, _Watch] = {}
        self._dead: deque[_Watch] = deque()
        self._lent: set[int] = set()

    def open_slot(self, serial: int, capacity: int, file: FileIO) -> None:
        with file:
            self._slots[serial] = memoryview(_core.Mapping(file.fileno(), 0, capacity, True))

    def close_slot(self, serial: int) -> None:
        del self._slots[serial]

    def open_spill(self, serial: int, file: FileIO) -> SpillFile:
        spill = SpillFile(file)
        self._watch(serial, spill)
        return spill

    def accept(self, label: Label) -> Parcel:
        data, places = label
        roots: dict[int, Bytes] = {}
        for serial, _, _ in (*places, data) if isinstance(data, tuple) else places:
            if serial not in roots:
                roots[serial] = np.frombuffer(self._slots[serial], np.uint8)
                self._watch(serial, roots[serial])
        return partial(self._load, data, places, roots)

    def returns(self) -> Iterator[tuple[int, bool]]:
        """Each slot or spill file that has fallen out of use, and whether it may be used again."""
        while self._dead:
            watch = self._watches.pop(self._dead.popleft().serial)
            self._lent.discard(watch.serial)
            yield watch.serial, watch.forks == _forks

    def close(self) -> None:
        self._slots.clear()
        self._watches.clear()

    def _load(self, data: bytes | Place, places: list[Place], roots: dict[int, Bytes]) -> Any:
        lending = len(self._lent) < _MOST_LENT
        buffers = []
        for serial, start, stop in places:
            if lending and stop - start > _COPIED_BYTES:
                self._lent.add(serial)
                buffers.append(roots[serial][start:stop])
            else:
                buffers.append(roots[serial][start:stop].copy())
        source = data if isinstance(data, bytes) else roots[data[0]][data[1] : data[2]].data
        return pickle.loads(source, buffers=buffers)

    def _watch(self, serial: int, holder: object) -> None:
        # The callback runs at any moment. One written in Python could swallow a Ctrl-C.
        watch = self._watches[serial] = _Watch(holder, self._dead.append)
        watch.serial, watch.forks = serial, _forks
