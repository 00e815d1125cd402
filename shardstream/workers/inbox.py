"""The trainer's side of passing results: it turns a worker's slots and spill files into values.

All arrays in a slot are views of one base array, and the slot goes back to its worker when that
array is freed. The slot is not used again if the trainer forked meanwhile, since the child may
still be reading it. `outbox.py` is the worker's side.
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
from shardstream.workers.outbox import SharedResult, SlotRange
from shardstream.workers.pickling import Array, unflatten

LazyResult: TypeAlias = Callable[[], Any]
"""Call it to unpickle a result. It keeps the result's slots or spill file in use while it lives."""

_MAX_COPIED_BYTES = 128 << 10
"""Arrays up to this size are copied, so that keeping a batch's labels does not pin a whole slot."""
_MAX_PINNED_SLOTS = 32
"""Once the caller's arrays keep this many slots in use, all further arrays are copied."""

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


# Twice, since another thread may receive a slot between the first call and the fork.
os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


class SpillFile:
    """A temporary file of one task's results. It is closed when this object is freed."""

    def __init__(self, file: FileIO) -> None:
        self._fd = file.fileno()
        weakref.finalize(self, file.close)

    def load(self, start: int, stop: int) -> Any:
        """Reads and unpickles the result at these offsets."""
        memory = rest = np.empty(stop - start, np.uint8).data
        while rest:
            if not (count := os.preadv(self._fd, [rest], stop - len(rest))):
                raise EOFError("A worker's temporary file was cut short.")
            rest = rest[count:]
        return unflatten(memory)


class Inbox:
    """The trainer's mappings of one worker's slots, and the record of which are still in use."""

    def __init__(self) -> None:
        self._slots: dict[int, memoryview] = {}
        self._watches: dict[int, tuple[weakref.ref[Any], int, int]] = {}
        """By the id of a weak reference: itself, the serial that it watches, and `_forks` then."""
        self._dead: deque[weakref.ref[Any]] = deque()
        self._pinned: set[int] = set()

    def open_slot(self, serial: int, capacity: int, file: FileIO) -> None:
        with file:
            self._slots[serial] = memoryview(_core.Mapping(file.fileno(), 0, capacity, True))

    def close_slot(self, serial: int) -> None:
        del self._slots[serial]

    def open_spill(self, serial: int, file: FileIO) -> SpillFile:
        spill = SpillFile(file)
        self._watch(serial, spill)
        return spill

    def accept(self, result: SharedResult) -> LazyResult:
        """Takes a worker's result. Its slots stay in use until it and its arrays are freed."""
        data, ranges = result
        bases: dict[int, Array] = {}
        for serial, _, _ in (*ranges, data) if isinstance(data, tuple) else ranges:
            if serial not in bases:
                bases[serial] = np.frombuffer(self._slots[serial], np.uint8)
                self._watch(serial, bases[serial])
        return partial(self._load, data, ranges, bases)

    def released(self) -> Iterator[tuple[int, bool]]:
        """Yields the serial of each slot or spill file now out of use, and if it is reusable."""
        while self._dead:
            _, serial, forks = self._watches.pop(id(self._dead.popleft()))
            self._pinned.discard(serial)
            yield serial, forks == _forks

    def close(self) -> None:
        self._slots.clear()
        self._watches.clear()

    def _load(
        self, data: bytes | SlotRange, ranges: list[SlotRange], bases: dict[int, Array]
    ) -> Any:
        """Unpickles a result. Its large arrays are views of the slots, and the rest are copies."""
        may_pin = len(self._pinned) < _MAX_PINNED_SLOTS
        buffers = []
        for serial, start, stop in ranges:
            if may_pin and stop - start > _MAX_COPIED_BYTES:
                self._pinned.add(serial)
                buffers.append(bases[serial][start:stop])
            else:
                buffers.append(bases[serial][start:stop].copy())
        source = data if isinstance(data, bytes) else bases[data[0]][data[1] : data[2]].data
        return pickle.loads(source, buffers=buffers)

    def _watch(self, serial: int, owner: object) -> None:
        """Arranges for `released` to report `serial` once `owner` has been freed."""
        # The callback runs at any moment. One written in Python could swallow a Ctrl-C.
        reference = weakref.ref(owner, self._dead.append)
        self._watches[id(reference)] = reference, serial, _forks
