"""Shared memory in which one worker leaves a block for others, unseen by the trainer.

An arena is a few nameless files in memory. The trainer holds them open, so a block outlives the
worker that made it, and nothing outlives the job. No other job can name them, and they are never on
disk, so blocks are stored as pickles.

A worker appends a block and sends the trainer a `Stored`, which says where it is. The block stays
for as long as that object lives in the trainer, and a task that is to read it refers to the object.
Afterwards some worker gives its pages back. No place is used twice, so a task that is run again, or
that runs on after it was cancelled, cannot overwrite anything.
"""

import fcntl
import mmap
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardstream import _core
from shardstream._platform import HAS_MEMORY_FILES, memory_file
from shardstream.blocks.columns import Block, Indices
from shardstream.errors import WorkerError
from shardstream.storage.descriptors import KeptFile, Link

AVAILABLE = HAS_MEMORY_FILES and os.path.isdir("/proc/self/fd")
LEAST_BYTES = 64 << 10
"""A smaller block costs the trainer less to handle than to keep track of."""
MOST_BYTES = 64 << 20
"""The most that a task stores. More goes as results, which wait on disk if they run far ahead."""
_MOST_FILES = 8

Files: TypeAlias = tuple[Link, ...]
"""An arena as workers know it."""


class Place(NamedTuple):
    """Some whole pages of an arena's file."""

    link: Link
    start: int
    size: int

    def mapped(self, writable: bool = False) -> _core.Mapping:
        with _opened(self.link) as file:
            return _core.Mapping(file.fileno(), self.start, self.size, writable)


@dataclass(eq=False)
class Stored(Block):
    """Stands for the rows from `start` to `stop` of a block in an arena."""

    place: Place
    start: int
    stop: int
    row_bytes: float
    whole: "Stored | None" = None
    """In the trainer, what this is a slice of, which keeps the place in use."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Stored, (self.place, self.start, self.stop, self.row_bytes)

    def __len__(self) -> int:
        return self.stop - self.start

    def load(self, copy: bool) -> Block:
        """The rows. Without `copy`, their arrays are read-only, and end when the place is freed."""
        memory = memoryview(self.place.mapped())
        block = unpacked(memoryview(bytearray(memory)) if copy else memory)
        return block if len(block) == len(self) else block.slice(self.start, self.stop)

    def elements(self) -> list[Any]:
        return self.take(np.arange(len(self))).elements()

    def take(self, indices: Indices) -> Block:
        return self.load(copy=True).take(indices)

    def slice(self, start: int, stop: int) -> "Stored":
        rows = self.start + start, self.start + stop
        return Stored(self.place, *rows, self.row_bytes, self.whole or self)

    @property
    def nbytes(self) -> int:
        return round(self.row_bytes * len(self))


class Arena:
    """The trainer's hold on an arena. The places that fall out of use are added to `freed`."""

    def __init__(self, workers: int, freed: deque[Place]) -> None:
        files = []
        for _ in range(min(workers, _MOST_FILES)):  # A file takes one writer at a time.
            with memory_file() as file:
                files.append(KeptFile(os.dup(file.fileno())))
        self.files: Files = tuple(file.link for file in files)
        self._freed = freed
        self._finalizer = weakref.finalize(self, _empty, os.getpid(), files)
        self._finalizer.atexit = False

    def close(self) -> None:
        """Lets go of the files before the workers end, so that they are the ones to free them."""
        self._finalizer.detach()

    def receive(self, block: Block) -> Block:
        """Takes charge of a block from a worker. If it is `Stored`, it keeps the arena open."""
        if isinstance(block, Stored):
            weakref.finalize(block, self._release, block.place).atexit = False
        return block

    def _release(self, place: Place) -> None:
        self._freed.append(place)


def store(block: Block, files: Files, nbytes: int) -> Stored | None:
    """Appends a block of `nbytes` to an arena. Returns None if that cannot be done."""
    from shardstream.workers.pickling import flatten, pickle_result, write_all

    link = files[os.getpid() % len(files)]
    # Where this fails, the block goes to the trainer as a result, and any error is raised then.
    with suppress(Exception), _opened(link) as file:
        parts = list(flatten(pickle_result(block)))
        size = -(-sum(map(len, parts)) // mmap.PAGESIZE) * mmap.PAGESIZE
        fcntl.flock(file, fcntl.LOCK_EX)
        start = file.seek(0, os.SEEK_END)
        file.truncate(start + size)
        fcntl.flock(file, fcntl.LOCK_UN)
        write_all(file, parts)
        return Stored(Place(link, start, size), 0, len(block), nbytes / max(len(block), 1))
    return None


def unpacked(memory: memoryview) -> Block:
    """The block in a place's memory, of which its large arrays are views."""
    from shardstream.workers.pickling import unflatten

    check_in_use(memory)
    block: Block = unflatten(memory)
    return block


def check_in_use(memory: memoryview) -> None:
    """Raises if a place has been freed, and so is all zeros. Only a cancelled task sees that."""
    if not any(memory[:8]):
        raise WorkerError("A task's input is no longer in shared memory.")


def free(places: Iterable[Place]) -> None:
    """Gives the pages of these places back to the system."""
    for place in places:
        with suppress(OSError, WorkerError):  # The whole arena has gone.
            place.mapped(writable=True).advise(mmap.MADV_REMOVE, 0, place.size)


def _empty(owner: int, files: list[KeptFile]) -> None:
    """Frees what is left in an arena, since a worker's mapping would keep it."""
    if owner == os.getpid():
        for file in files:  # Whole, a file may be larger than a limit on address space allows.
            link, size = file.link, os.fstat(file.descriptor).st_size
            starts = range(0, size, MOST_BYTES)
            free(Place(link, start, min(MOST_BYTES, size - start)) for start in starts)


@contextmanager
def _opened(link: Link) -> Iterator[FileIO]:
    if (descriptor := link.open(os.O_RDWR)) is None:
        raise WorkerError(f"The trainer's shared memory cannot be opened at {link.path}.")
    with FileIO(descriptor, "r+") as file:
        yield file
