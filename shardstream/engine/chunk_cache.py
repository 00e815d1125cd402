"""The computed chunks of one stage that are in use.

A stage such as `counted()` can answer any positions by itself, but only by computing their whole
chunks. The cache spares it that: each chunk is computed once.

Workers leave their chunks in an arena. The trainer then only keeps count, and tells each task where
its chunks are. Without workers, and for tiny or huge chunks or a generator's, the trainer keeps the
chunks themselves and sends each task its own rows.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise, starmap
from typing import TypeAlias

import numpy as np

from shardstream.blocks.columns import Block, Dense, Indices
from shardstream.blocks.concatenate import join
from shardstream.blocks.ownership import copy_objects
from shardstream.blocks.structure import leaves
from shardstream.engine import arena
from shardstream.engine.shared_chunks import SharedChunks, read_rows
from shardstream.engine.tasks import Output
from shardstream.order.lanes import COMPUTED_WINDOW_BYTES, Lanes
from shardstream.reading.decoding import distinct
from shardstream.stages.base import Epoch, StageFlag
from shardstream.stages.evaluate import Prefetched
from shardstream.stages.precomputed import ChainOutput, ChunkedSource, Counted, Generated

IN_ORDER_BYTES = 64 << 20

_Key: TypeAlias = tuple[Epoch, int]
_StartChunks: TypeAlias = Callable[
    [ChainOutput, list[int], Epoch, arena.Arena | None], list[Iterator[Output]]
]


class ChunkCache:
    """Keeps each chunk until all of it is read. If memory is short, the least recently used goes.

    `shuffled` says that the stage is read out of order, which needs a window of chunks at once.
    `depth` is how many tasks the backend runs ahead. `new_arena` gives None without workers.
    """

    def __init__(
        self,
        stage: ChunkedSource,
        shuffled: bool,
        depth: int,
        new_arena: Callable[[], arena.Arena | None],
    ) -> None:
        """Nothing is computed until it is prefetched or taken."""
        self._new_arena = new_arena if is_worth_sharing(stage) else lambda: None
        self._arena: arena.Arena | None = None
        self._all_shared = True
        self._running: dict[_Key, Iterator[Output]] = {}
        self._stage = stage
        self._shuffled = shuffled
        self._depth = depth
        self._limit = 4 * COMPUTED_WINDOW_BYTES if shuffled else IN_ORDER_BYTES
        self.clear()

    def clear(self) -> None:
        if self._running:  # Their chunks will never be received, so go only with the whole arena.
            self._arena = None
        self._chunks: dict[_Key, tuple[Block, int, int]] = {}
        """Each chunk, its bytes and how many of its rows are unread, least recently used first."""
        self._running = {}
        self._generators: dict[Epoch, tuple[int, Iterator[Block]]] = {}
        """For a user's generator: the number of its next chunk, and the chunks from there on."""
        self._nbytes = 0

    def close_arena(self) -> None:
        if self._arena:
            self._arena.close()

    @property
    def serves_ranges(self) -> bool:
        """Whether one `take` may serve several tasks, as they read from the same shared chunks."""
        return self._shuffled and self._arena is not None and self._all_shared

    @cached_property
    def look_ahead(self) -> int:
        """How many positions ahead of need the chunks should be started."""
        length = self._stage.length or 1
        if self._shuffled:
            lanes = Lanes.over(self._stage.layout)
            return lanes.count * lanes.window if lanes else min(length, 1 << 20)
        chunks = int(self._stage.numbers(np.array([length - 1]))[0]) + 1
        return 2 * max(self._depth, 4) * length // chunks + 1

    def prefetch(self, positions: Indices, epoch: Epoch, start: _StartChunks) -> None:
        """Starts computing the chunks of these positions, unless they are here or under way."""
        self._start_missing(distinct(self._stage.numbers(positions))[0], epoch, start)

    def take(
        self, positions: Indices, epoch: Epoch, start: _StartChunks, lendable: bool
    ) -> Prefetched | SharedChunks:
        """The elements at these positions, or their chunks if workers can reach all of those."""
        positions = _ascending(positions)
        parts = self._stage.parts(positions) if len(positions) else []
        numbers = [number for number, _ in parts]
        self._start_missing(numbers, epoch, start)
        chunks = [self._read(number, epoch, len(rows)) for number, rows in parts]
        self._evict(keep=len(chunks))
        pairs = zip(numbers, chunks, strict=True)
        stored = {number: chunk for number, chunk in pairs if isinstance(chunk, arena.Stored)}
        if len(stored) == len(chunks):
            return SharedChunks(stored, lendable)
        lendable = lendable and not self.serves_ranges
        self._all_shared, blocks = False, []
        for chunk, (number, rows) in zip(chunks, parts, strict=True):
            blocks.append(_rows_of(chunk, rows, is_kept=(epoch, number) in self._chunks))
        return Prefetched(positions, join(blocks), lendable)

    def _start_missing(self, numbers: list[int], epoch: Epoch, start: _StartChunks) -> None:
        keys = ((epoch, number) for number in numbers)
        new = [key for key in keys if key not in self._chunks and key not in self._running]
        if new and isinstance(self._stage, ChainOutput):
            self._arena = self._arena or self._new_arena()
            started = start(self._stage, [number for _, number in new], epoch, self._arena)
            self._running.update(zip(new, started, strict=True))

    def _read(self, number: int, epoch: Epoch, count: int) -> Block:
        """A chunk, of which `count` more rows are being read."""
        if (epoch, number) not in self._chunks:
            self._wait_for(number, epoch)
        block, nbytes, unread = self._chunks.pop((epoch, number))
        if unread > count:
            self._chunks[epoch, number] = block, nbytes, unread - count
        else:
            self._nbytes -= nbytes
        return block

    def _wait_for(self, number: int, epoch: Epoch) -> None:
        """Brings a chunk in: from its task, or by running a user's generator as far as it."""
        stage = self._stage
        if isinstance(stage, ChainOutput):
            outputs = self._running.pop((epoch, number))
            blocks = (self._arena.receive(b) if self._arena else b for _, b in outputs)
            self._add(number, epoch, stage.checked(number, blocks, epoch))
            return
        assert isinstance(stage, Generated)
        reached, chunks = self._generators.pop(epoch, (number + 1, iter(())))
        if reached > number:
            reached, chunks = 0, stage.blocks()
        for passed, block in zip(range(reached, number + 1), chunks, strict=False):
            self._add(passed, epoch, block)
            self._evict(keep=1)
        if stage.first(number + 1) != stage.length:
            self._generators[epoch] = number + 1, chunks

    def _add(self, number: int, epoch: Epoch, block: Block) -> None:
        if (epoch, number) not in self._chunks:
            self._chunks[epoch, number] = block, (nbytes := block.nbytes), len(block)
            self._nbytes += nbytes

    def _evict(self, keep: int) -> None:
        while self._nbytes > self._limit and len(self._chunks) > keep:
            self._nbytes -= self._chunks.pop(next(iter(self._chunks)))[1]


def is_worth_sharing(stage: ChunkedSource) -> bool:
    """Whether workers make the stage's chunks, and those are not known to be tiny or huge."""
    if isinstance(stage, Counted):
        return (
            arena.LEAST_BYTES <= stage.nbytes / (stage.input.chain.count or 1) <= arena.MOST_BYTES
        )
    if not isinstance(stage, ChainOutput):
        return False
    if StageFlag.USER in stage.flags or not stage.element_bytes:
        return True
    return stage.element_bytes * stage.chunk_length >= arena.LEAST_BYTES


def _rows_of(chunk: Block, rows: Indices, is_kept: bool) -> Block:
    """A chunk's ascending rows. They are copied if it is kept, as they may be read again."""
    if isinstance(chunk, arena.Stored):
        return read_rows(chunk, rows)
    if is_kept:
        return copy_objects(chunk.take(rows))
    first, stop = int(rows[0]), int(rows[-1]) + 1
    as_view = stop - first == len(rows) and _is_separate_arrays(chunk)
    return chunk.slice(first, stop) if as_view else chunk.take(rows)


def _is_separate_arrays(block: Block) -> bool:
    """Whether a change to one value leaves the others alone. A function's views may overlap."""
    columns = [leaf for _, leaf in leaves(block)]
    arrays = [leaf.array for leaf in columns if isinstance(leaf, Dense) and leaf.array.flags.carray]
    arrays = [array for array in arrays if array.size]  # An empty one could hide an overlap.
    arrays.sort(key=lambda array: array.ctypes.data)
    return len(arrays) == len(columns) and not any(starmap(np.may_share_memory, pairwise(arrays)))


def _ascending(positions: Indices) -> Indices:
    if (positions[1:] > positions[:-1]).all():
        return positions
    ordered = np.sort(positions)  # Several times as fast as `np.unique`.
    return ordered.compress(np.append(True, ordered[1:] != ordered[:-1]))
