"""A worker's side of the hand-over: it puts results into slots of shared memory, or on disk.

A slot is written only between the trainer's returning it and the next result that names it.
"""

import itertools
import math
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from io import FileIO
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from shardstream import _core
from shardstream.workers.channel import Channel, nameless_file, temporary_file
from shardstream.workers.pickling import Array, Pickled, aligned, flatten, write_all

Place: TypeAlias = tuple[int, int, int]
"""The serial number of a slot, and where some bytes start and stop in it."""

Label: TypeAlias = tuple[bytes | Place, list[Place]]
"""A result's pickle and its arrays."""

_INLINE_BYTES = 8 << 10
_SMALLEST_SLOT = 1 << 20
_IDLE_SLOT_BYTES = 128 << 20
_POOL_SPILL_BYTES = 8 << 30
_SHARE_OF_FREE_DISK = 0.25
_LEAST_SPILL_COST = 64 << 10  # The trainer keeps a note of each result, however small.


@dataclass(eq=False, slots=True)
class _Slot:
    serial: int
    memory: memoryview
    address: int
    used: int = 0


class Outbox:
    def __init__(self, channel: Channel, workers: int) -> None:
        self._channel = channel
        self._workers = workers
        self._serials = itertools.count()
        self._filling: list[_Slot] = []
        self._sent: dict[int, _Slot] = {}
        self._idle: list[_Slot] = []  # The last came back last, so the CPU's cache may hold it.
        self._spilling: dict[int, tuple[int, FileIO]] = {}  # A serial and a file, by attempt.
        self._spilled: dict[int, int] = {}  # What each file costs, by serial.
        self._spill_limit = _POOL_SPILL_BYTES // workers

    def allocate(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        """Like `np.empty`, in memory that need not be copied if it is part of the next result."""
        dtype = np.dtype(dtype)
        count = math.prod(map(int, shape)) if isinstance(shape, Sequence) else operator.index(shape)
        if dtype.hasobject or count * dtype.itemsize <= _INLINE_BYTES:
            return np.empty(shape, dtype)
        slot, start = self._reserve(count * dtype.itemsize)
        return np.ndarray(shape, dtype, slot.memory, start)

    def share(self, result: Pickled) -> Label:
        """Puts into slots whatever is not in one yet."""
        data = result.data
        found = [self._find(array) for array in result.arrays]
        loose = [array for array, place in zip(result.arrays, found, strict=True) if not place]
        if len(data) > _INLINE_BYTES:
            loose.append(np.frombuffer(data, np.uint8))
        copies = iter(self._copy(loose))
        places = [place or next(copies) for place in found]
        last = next(copies, None)
        named = {place[0] for place in (*places, last) if place}
        self._sent.update({slot.serial: slot for slot in self._filling if slot.serial in named})
        self._filling = [slot for slot in self._filling if slot.serial not in named]
        return last or data, places

    def reset(self) -> None:
        """Takes back what was allocated and not sent."""
        while self._filling:
            self._keep(self._filling.pop())

    def take_back(self, serial: int, reusable: bool) -> None:
        if serial in self._spilled:
            del self._spilled[serial]
        elif reusable:
            self._keep(self._sent.pop(serial))
        else:
            self._channel.post("close", self._sent.pop(serial).serial)

    @property
    def can_spill(self) -> bool:
        return sum(self._spilled.values()) < self._spill_limit

    def spill(self, result: Pickled, number: int) -> tuple[int, int] | None:
        """Where the result is in the spill file of this attempt. None if the disk refuses it."""
        try:
            serial, file = self._spilling.get(number) or self._open_spill(number)
            start = file.tell()
            write_all(file, flatten(result))
        except OSError:
            self._spill_limit = 0
            return None
        self._spilled[serial] += max(file.tell() - start, _LEAST_SPILL_COST)
        return start, file.tell()

    def close_spill(self, number: int) -> None:
        if number in self._spilling:
            self._spilling.pop(number)[1].close()

    def _open_spill(self, number: int) -> tuple[int, FileIO]:
        serial, file = next(self._serials), temporary_file()
        disk = os.fstatvfs(file.fileno())
        share = int(disk.f_bavail * disk.f_frsize * _SHARE_OF_FREE_DISK)
        self._spill_limit = min(_POOL_SPILL_BYTES, share) // self._workers
        self._channel.post("spill", serial, number, file=FileIO(os.dup(file.fileno())))
        self._spilling[number], self._spilled[serial] = (serial, file), 0
        return serial, file

    def _find(self, array: Array) -> Place | None:
        if self._filling and array.flags.c_contiguous:
            address = array.ctypes.data
            for slot in self._filling:
                if 0 <= (start := address - slot.address) < slot.used:
                    return slot.serial, start, start + array.nbytes
        return None

    def _copy(self, arrays: list[Array]) -> list[Place]:
        if not arrays:
            return []
        slot, start = self._reserve(sum(aligned(array.nbytes) for array in arrays))
        places = []
        for array in arrays:
            np.ndarray(array.shape, array.dtype, slot.memory, start)[...] = array
            places.append((slot.serial, start, start + array.nbytes))
            start += aligned(array.nbytes)
        return places

    def _reserve(self, size: int) -> tuple[_Slot, int]:
        size = aligned(size)
        for slot in self._filling:
            if slot.used + size <= len(slot.memory):
                break
        else:
            # Slots grow as a result does, so that it needs few however many arrays it has.
            slot = self._empty_slot(max(size, _SMALLEST_SLOT << len(self._filling)))
            self._filling.append(slot)
        slot.used += size
        return slot, slot.used - size

    def _empty_slot(self, size: int) -> _Slot:
        for slot in reversed(self._idle):
            if size <= len(slot.memory) <= 4 * size:
                self._idle.remove(slot)
                return slot
        # Pages that are never touched cost nothing, and a round size suits later results too.
        step = 1 << min(size.bit_length() - 1, 26)
        capacity = -(-size // step) * step
        file = nameless_file()
        file.truncate(capacity)
        memory = memoryview(_core.Mapping(file.fileno(), 0, capacity, True))
        slot = _Slot(next(self._serials), memory, np.frombuffer(memory, np.uint8).ctypes.data)
        self._channel.post("slot", slot.serial, capacity, file=file)
        return slot

    def _keep(self, slot: _Slot) -> None:
        slot.used = 0
        idle = self._idle
        idle.append(slot)
        while len(idle) > 2 and sum([len(slot.memory) for slot in idle]) > _IDLE_SLOT_BYTES:
            self._channel.post("close", idle.pop(0).serial)
