"""Dealing positions to ranks.

Positions are laid out in rows of `world_size`, and every rank takes one position from each row. So
all ranks move through the order side by side. Rank 1 of 4 takes the second of each row:

>>> Rank(1, world_size=4).positions(np.array([0, 4, 8]), stop=12)
array([1, 5, 9])

If a rank always took the same column, anything that repeats along the order could fall to that rank
alone: a 1:1 mix would give each of two ranks one source. So the ranks can rotate from row to row.
Each then has as many odd positions as even ones, and a row still goes to both:

>>> rows = np.arange(0, 12, 2)
>>> for index in 0, 1:
...     print(Rank(index, world_size=2).positions(rows, stop=12, lanes=1))
[ 0  3  5  6  9 10]
[ 1  2  4  7  8 11]

A `local` rank takes other positions of the same step, so as to read fewer shards. They are those of
its own lanes (see `local_dealing.py`) or, if there are no lanes, consecutive ones:

>>> rank = Rank(1, world_size=2, rotates=False, local=True)
>>> rank.positions(rows, stop=12, lanes=1, steps=range(0, 12, 6))
array([ 3,  4,  5,  9, 10, 11])
"""

import math
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np

from shardstream.order.arithmetic import Positions, groups_of, hashed, key_of, permute
from shardstream.order.local_dealing import by_lane, traded, within_lanes

_KEY = key_of("rotation")
_NO_STOP = np.iinfo(np.int64).max

KeptLanes: TypeAlias = int | tuple[tuple[int, int], ...]
"""A number of lanes or, if that changes along the order, pairs of a start and a number."""


@dataclass(frozen=True)
class Rank:
    """One of the `world_size` ranks of a job, and which positions it is dealt."""

    index: int = 0
    world_size: int = 1
    rotates: bool = True
    """False where results that are gathered from the ranks in turn must be in dataset order."""
    local: bool = False
    """Whether it has `sharding="local"`."""
    moved: int = 0
    """By how much `for_pass` has moved `index` on."""
    trades_from: int | None = None
    """The position from which local neighbours trade, so that none misses a source of a mix."""

    def positions(
        self,
        rows: Positions,
        stop: int,
        lanes: KeptLanes | None = None,
        steps: range | None = None,
    ) -> Positions:
        """This rank's position for each of the rows that begin at `rows`.

        The ranks rotate if `lanes` is given. Only ranks that read the same lanes of a shuffle swap
        columns, so each keeps its own shards. A last row that `stop` cuts short does not rotate, so
        the same ranks are left short as without rotation.

        A `local` rank may be given a position of another row of the same step. `steps` has the
        start of each step, and rows past its end go by stride. Without it, each row is a step.
        """
        world = self.world_size
        if not (self.local and lanes) or world == 1:
            return self._by_stride(rows, stop, lanes)
        starts, size, end = rows, world, stop
        if steps is not None:
            starts, size, end = rows - (rows - steps.start) % steps.step, steps.step, steps.stop
        dealt, past = np.empty_like(rows), rows + world > end
        dealt[past] = self._by_stride(rows[past], stop, lanes)
        whole, sizes = np.flatnonzero(~past), np.minimum((end - starts) // world * world, size)
        # A step in which a mix's phase begins is dealt by the lanes of that phase.
        for count, phase in _phases(lanes, (starts + sizes - 1)[whole]):
            at = whole[phase]
            if count > 1:
                dealt[at] = self._by_lane(rows[at], starts[at], sizes[at], count)
            else:
                dealt[at] = self._consecutive(rows[at], starts[at], sizes[at], starts[at] // size)
        return dealt

    def _by_stride(self, rows: Positions, stop: int, lanes: KeptLanes | None) -> Positions:
        """Its own column of each row, or the one that it has rotated to."""
        if isinstance(lanes, tuple):
            dealt = np.empty_like(rows)
            for count, at in _phases(lanes, rows):
                dealt[at] = self._by_stride(rows[at], stop, count)
            return dealt
        world = self.world_size
        stride = math.gcd(world, lanes or 0)
        turns = world // stride
        if turns == 1 or not self.rotates:
            return rows + self.index
        # Every `turns` rows have each turn once, so shares are even as well as unpredictable.
        group, within = divmod(rows // world, turns)
        turn = permute(within, turns, hashed(_KEY, group)) * (rows + world <= stop)
        positions: Positions = rows + (self.index + turn * stride) % world
        return positions

    def _by_lane(
        self, rows: Positions, starts: Positions, sizes: Positions, lanes: int
    ) -> Positions:
        """Its positions in its own lanes. `for_pass` is undone, to keep a machine's ranks close."""
        index = (self.index - self.moved) % self.world_size
        indices = np.full(len(rows), index)
        if self.trades_from is not None:
            later = rows >= self.trades_from
            indices[later] = traded(rows[later], index, self.world_size)
        dealt = by_lane(rows, indices, self.world_size, lanes)
        return within_lanes(dealt, starts, sizes, lanes) if self.rotates else dealt

    def _consecutive(
        self, rows: Positions, starts: Positions, sizes: Positions, numbers: Positions
    ) -> Positions:
        """With no lanes, cuts each step into a slice for each rank. `numbers` count the steps."""
        world = self.world_size
        slices = self._by_stride(numbers * world, _NO_STOP, 1) % world
        positions: Positions = starts + slices * (sizes // world) + (rows - starts) // world
        return positions

    def count_below(self, position: int) -> int:
        """How many of the positions below `position` it has, if the ranks take them in turn."""
        return len(range(self.index, position, self.world_size))

    def share_of(self, totals: Positions) -> Positions:
        """Its even share of each total. The ranks' shares add up to the totals."""
        return (totals + self.world_size - 1 - self.index) // self.world_size

    @property
    def shares_streams(self) -> bool:
        """Whether it shares a stream's chunks and mixes with other ranks, position by position."""
        return self.world_size > 1

    def for_pass(self, number: int) -> Self:
        """Ranks move on by one at each pass of a repeat, so that none is always left short."""
        index = (self.index + number) % self.world_size
        return replace(self, index=index, moved=self.moved + number)

    def for_part(self, number: int) -> Self:
        """Ranks also move on by one at each part of a concat."""
        return self.for_pass(number)


def lanes_at(lanes: KeptLanes, position: int) -> int:
    """The number of lanes at one position of the order."""
    return _phases(lanes, np.array([position]))[0][0]


def _phases(lanes: KeptLanes, positions: Positions) -> list[tuple[int, Positions | slice]]:
    """Each number of lanes that is in force at some of `positions`, with the indices of those."""
    if not isinstance(lanes, tuple):
        return [(lanes, slice(None))]
    starts, counts = zip(*lanes, strict=True)
    numbers = np.searchsorted(starts, positions, "right") - 1
    return [(counts[number], at) for number, at in groups_of(numbers)]
