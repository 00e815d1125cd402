"""A worker's side of passing results: it puts them into slots of shared memory, or on disk.

A slot is a file in memory that the worker and the trainer both map. The worker writes to it only
after the trainer has returned it, and until it sends the next result in it. A task that is far
ahead of the trainer writes ("spills") to a temporary file instead. `inbox.py` is the other side.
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
from shardstream._platform import memory_file, temporary_file
from shardstream.workers.channel import Channel
from shardstream.workers.pickling import Array, Pickled, aligned, flatten, write_all

SlotRange: TypeAlias = tuple[int, int, int]
"""The serial number of a slot, and where some bytes start and stop in it."""

SharedResult: TypeAlias = tuple[bytes | SlotRange, list[SlotRange]]
"""A result as it is sent: its pickle (or where a large pickle is), and where its arrays are."""

_INLINE_BYTES = 8 << 10
_SMALLEST_SLOT = 1 << 20
_IDLE_SLOT_BYTES = 128 << 20
_POOL_SPILL_BYTES = 8 << 30
_SHARE_OF_FREE_DISK = 0.25
_LEAST_SPILL_COST = 64 << 10  # The trainer keeps a note of each result, however small.


@dataclass(eq=False, slots=True)
class _Slot:
    """A buffer of shared memory, whose first `used` bytes are allocated."""

    serial: int
    memory: memoryview
    address: int
    used: int = 0


class Outbox:
    """One worker's slots and spill files. It tells the trainer as it opens and closes them."""

    def __init__(self, channel: Channel, workers: int) -> None:
        self._channel = channel
        self._workers = workers
        self._serials = itertools.count()
        self._filling: list[_Slot] = []  # In use for the result that is being made.
        self._sent: dict[int, _Slot] = {}  # With the trainer, by serial.
        self._idle: list[_Slot] = []  # Newest last: the CPU's cache may still hold that one.
        self._spilling: dict[int, tuple[int, FileIO]] = {}  # A serial and a file, by attempt.
        self._spilled: dict[int, int] = {}  # The bytes charged for each file, by serial.
        self._spill_limit = _POOL_SPILL_BYTES // workers

    def allocate(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        """Like `np.empty`, in memory that need not be copied if it is part of the next result."""
        dtype = np.dtype(dtype)
        count = math.prod(map(int, shape)) if isinstance(shape, Sequence) else operator.index(shape)
        if dtype.hasobject or count * dtype.itemsize <= _INLINE_BYTES:
            return np.empty(shape, dtype)
        slot, start = self._reserve(count * dtype.itemsize)
        return np.ndarray(shape, dtype, slot.memory, start)

    def share(self, result: Pickled) -> SharedResult:
        """Copies into slots the arrays that are not in one yet, and returns what to send.

        The slots that the result uses belong to the trainer until `take_back`.
        """
        data, arrays = result
        found = [self._find(array) for array in arrays]
        to_copy = [array for array, where in zip(arrays, found, strict=True) if not where]
        if len(data) > _INLINE_BYTES:
            to_copy.append(np.frombuffer(data, np.uint8))
        copies = iter(self._copy(to_copy))
        ranges = [where or next(copies) for where in found]
        pickle_range = next(copies, None)
        sent = {where[0] for where in (*ranges, pickle_range) if where}
        self._sent.update({slot.serial: slot for slot in self._filling if slot.serial in sent})
        self._filling = [slot for slot in self._filling if slot.serial not in sent]
        return pickle_range or data, ranges

    def reset(self) -> None:
        """Frees the slots that were allocated from but are not part of any result."""
        while self._filling:
            self._make_idle(self._filling.pop())

    def take_back(self, serial: int, reusable: bool) -> None:
        """Accepts a slot or spill file that the trainer no longer uses."""
        if serial in self._spilled:
            del self._spilled[serial]
        elif reusable:
            self._make_idle(self._sent.pop(serial))
        else:
            self._channel.post("close", self._sent.pop(serial).serial)

    @property
    def can_spill(self) -> bool:
        return sum(self._spilled.values()) < self._spill_limit

    def spill(self, result: Pickled, number: int) -> tuple[int, int] | None:
        """Appends a result to the spill file of attempt `number`, and returns its byte range.

        Returns None if the disk refuses it, and `can_spill` is then false.
        """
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
        """Makes an attempt's spill file, and fits the spill limit to the free disk space."""
        serial, file = next(self._serials), temporary_file()
        disk = os.fstatvfs(file.fileno())
        share = int(disk.f_bavail * disk.f_frsize * _SHARE_OF_FREE_DISK)
        self._spill_limit = min(_POOL_SPILL_BYTES, share) // self._workers
        self._channel.post("spill", serial, number, file=FileIO(os.dup(file.fileno())))
        self._spilling[number], self._spilled[serial] = (serial, file), 0
        return serial, file

    def _find(self, array: Array) -> SlotRange | None:
        """Where an array is, if it came from `allocate` and so needs no copy."""
        if self._filling and array.flags.c_contiguous:
            address = array.ctypes.data
            for slot in self._filling:
                if 0 <= (start := address - slot.address) < slot.used:
                    return slot.serial, start, start + array.nbytes
        return None

    def _copy(self, arrays: list[Array]) -> list[SlotRange]:
        """Copies arrays into one slot, and returns where each is."""
        if not arrays:
            return []
        slot, start = self._reserve(sum(aligned(array.nbytes) for array in arrays))
        ranges = []
        for array in arrays:
            np.ndarray(array.shape, array.dtype, slot.memory, start)[...] = array
            ranges.append((slot.serial, start, start + array.nbytes))
            start += aligned(array.nbytes)
        return ranges

    def _reserve(self, size: int) -> tuple[_Slot, int]:
        """Allocates `size` bytes for the next result. Returns the slot and the offset in it."""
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
        """An idle slot of about `size` bytes or, failing that, a new one."""
        for slot in reversed(self._idle):
            if size <= len(slot.memory) <= 4 * size:
                self._idle.remove(slot)
                return slot
        # Pages that are never touched cost nothing, and a round size suits later results too.
        step = 1 << min(size.bit_length() - 1, 26)
        capacity = -(-size // step) * step
        file = memory_file()
        file.truncate(capacity)
        memory = memoryview(_core.Mapping(file.fileno(), 0, capacity, True))
        slot = _Slot(next(self._serials), memory, np.frombuffer(memory, np.uint8).ctypes.data)
        self._channel.post("slot", slot.serial, capacity, file=file)
        return slot

    def _make_idle(self, slot: _Slot) -> None:
        """Keeps a slot for reuse, and closes the oldest if idle slots hold too much memory."""
        slot.used = 0
        idle = self._idle
        idle.append(slot)
        while len(idle) > 2 and sum([len(slot.memory) for slot in idle]) > _IDLE_SLOT_BYTES:
            self._channel.post("close", idle.pop(0).serial)
