"""The chunks of one stage that are in use, kept in the trainer's process."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardstream.blocks.columns import Block, Indices
from shardstream.blocks.joining import join
from shardstream.blocks.owning import unshared
from shardstream.engine.tasks import Output
from shardstream.order.lanes import COMPUTED_WINDOW_BYTES, Lanes
from shardstream.stages.base import Epoch, Stage
from shardstream.stages.chunked import Chunked, Computed, Generated
from shardstream.stages.reading import Given

Start = Callable[[Stage, Iterable[int], Epoch], list[Iterator[Output]]]

IN_ORDER_BYTES = 64 << 20


@dataclass
class _Held:
    block: Block
    nbytes: int
    unread: int


class ChunkStore:
    """A chunk goes once it has all been read or, if memory is short, when least recently used."""

    def __init__(self, stage: Chunked, start: Start, scattered: bool, depth: int) -> None:
        self._stage = stage
        self._start = start
        self._scattered = scattered
        self._depth = depth
        self._limit = 4 * COMPUTED_WINDOW_BYTES if scattered else IN_ORDER_BYTES
        self.clear()

    def clear(self) -> None:
        self._held: dict[tuple[Epoch, int], _Held] = {}
        self._coming: dict[tuple[Epoch, int], Iterator[Output]] = {}
        self._generators: dict[Epoch, tuple[int, Iterator[Block]]] = {}
        self._nbytes = 0

    @cached_property
    def lead(self) -> int:
        """How many positions ahead of need chunks should be started."""
        length = self._stage.length or 1
        if self._scattered:
            lanes = Lanes.over(self._stage.layout)
            return lanes.count * lanes.window if lanes else min(length, 1 << 20)
        chunks = int(self._stage.numbers(np.array([length - 1]))[0]) + 1
        return 2 * max(self._depth, 4) * length // chunks + 1

    def expect(self, positions: Indices, epoch: Epoch) -> None:
        if isinstance(self._stage, Computed):
            keys = [(epoch, number) for number, _ in self._stage.parts(_ascending(positions))]
            new = [key for key in keys if key not in self._held and key not in self._coming]
            started = self._start(self._stage.input, [number for _, number in new], epoch)
            self._coming.update(zip(new, started, strict=True))

    def given(self, positions: Indices, epoch: Epoch, lendable: bool) -> Given:
        positions = _ascending(positions)
        self.expect(positions, epoch)
        parts = self._stage.parts(positions)
        block = join([self._read(number, epoch, rows) for number, rows in parts])
        self._shrink(spare=len(parts))
        return Given(positions, block, lendable)

    def _read(self, number: int, epoch: Epoch, rows: Indices) -> Block:
        key = epoch, number
        if key not in self._held:
            self._obtain(number, epoch)
        held = self._held.pop(key)
        held.unread -= len(rows)
        if held.unread <= 0:
            self._nbytes -= held.nbytes
            return held.block.take(rows)
        self._held[key] = held
        return unshared(held.block.take(rows))  # These rows may be asked for again.

    def _obtain(self, number: int, epoch: Epoch) -> None:
        stage = self._stage
        if isinstance(stage, Computed):
            pieces = (block for _, block in self._coming.pop((epoch, number)))
            self._hold(number, epoch, stage.checked(number, pieces, epoch))
            return
        assert isinstance(stage, Generated)
        reached, blocks = self._generators.pop(epoch, (number + 1, iter(())))
        if reached > number:
            reached, blocks = 0, stage.blocks()
        for passed, block in zip(range(reached, number + 1), blocks, strict=False):
            self._hold(passed, epoch, block)
            self._shrink(spare=1)
        if stage.first(number + 1) != stage.length:
            self._generators[epoch] = number + 1, blocks

    def _hold(self, number: int, epoch: Epoch, block: Block) -> None:
        if (epoch, number) not in self._held:
            self._held[epoch, number] = held = _Held(block, block.nbytes, len(block))
            self._nbytes += held.nbytes

    def _shrink(self, spare: int) -> None:
        while self._nbytes > self._limit and len(self._held) > spare:
            self._nbytes -= self._held.pop(next(iter(self._held))).nbytes


def _ascending(positions: Indices) -> Indices:
    return positions if (positions[1:] > positions[:-1]).all() else np.unique(positions)
