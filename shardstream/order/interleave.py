"""Works out which source each position of a mix comes from, and which position of that source.

The sources are split into two halves, and each half again, down to single sources. At each split
the positions are shared between the halves as evenly as their weights allow, by Bresenham's line
algorithm. So the proportions hold over every prefix of the mix. Weights of 3 and 1 give the second
source every fourth position:

>>> Interleave((3, 1)).draws(np.arange(8))
(array([0, 1, 0, 0, 0, 1, 0, 0]), array([0, 0, 1, 2, 3, 1, 4, 5]))

With several lanes, each lane follows the pattern by itself, out of phase with the others, and takes
only that lane of each source. So a rank that reads some lanes of the mix reads the same lanes of
its sources. With two lanes, even positions of the mix come from even positions of a source:

>>> for source, rows, positions in Interleave((1, 1), lanes=2)(np.arange(8)):
...     print(source, rows, positions)
0 [0 3 4 7] [0 1 2 3]
1 [1 2 5 6] [1 0 3 2]
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardstream.order.arithmetic import Positions, groups_of

_MAX_DENOMINATOR = 1 << 24


class _Tree(NamedTuple):
    """The splits of a mix, as arrays, so that all positions go down one level in one step.

    The root is node 1, and the halves of node `n` are `2n` and `2n + 1`. A node sends
    `top / bottom` of its positions to its second half. A single source sends all to its first, and
    so every source has a node in the last level.
    """

    depth: int
    top: Positions
    bottom: Positions
    phase: Positions
    source: Positions
    """The first of each node's sources."""


@dataclass(frozen=True)
class Interleave:
    """The order of a mix.

    Lanes that are out of phase do not end together: one has taken a little too much of a source,
    and another too little. Given the mix's `length`, such draws are swapped, so that the mix takes
    exactly the first `quotas(length)` positions of each source.
    """

    weights: tuple[float, ...]
    lanes: int = 1
    length: int | None = None

    def __call__(self, positions: Positions) -> Iterator[tuple[int, Positions, Positions]]:
        """Yields a source's number, the indices into `positions` that it fills, and its positions.

        There is one such triple for each source that is drawn.
        """
        sources, own = self.draws(positions)
        return ((source, indices, own[indices]) for source, indices in groups_of(sources))

    def draws(self, positions: Positions) -> tuple[Positions, Positions]:
        """The source that each position comes from, and the position in that source."""
        # `rows` counts, for each position, the earlier ones of its lane that reached its node.
        rows = positions // self.lanes
        lanes = positions - rows * self.lanes
        nodes = np.ones(1, np.int64)
        for _ in range(self._tree.depth):
            before, goes = self._halve(nodes, rows, lanes)
            nodes, rows = 2 * nodes + goes, np.where(goes, before, rows - before)
        sources = self._tree.source[np.broadcast_to(nodes, rows.shape)]
        return self._swapped(sources, rows * self.lanes + lanes)

    def quotas(self, length: int) -> list[int]:
        """How many of the first `length` elements each source is due.

        >>> Interleave((0.7, 0.2, 0.1)).quotas(1000)
        [700, 200, 100]
        """

        def divide(sources: range, count: int) -> list[int]:
            if len(sources) == 1:
                return [count]
            left, right = _halves(sources)
            share = int(count * self._second_share(sources) + Fraction(1, 2))
            return divide(left, count - share) + divide(right, share)

        return divide(range(len(self.weights)), length)

    @cached_property
    def shares(self) -> set[Fraction]:
        """The different parts of the mix that sources have.

        >>> sorted(Interleave((0.4, 0.4, 0.2)).shares)
        [Fraction(1, 5), Fraction(2, 5)]
        """
        total, weights = self._weights_before[-1], map(Fraction, set(self.weights))
        return {(weight / total).limit_denominator(_MAX_DENOMINATOR) for weight in weights}

    def quota_of(self, source: int) -> int:
        """How many elements a source is due in the mix's `length`."""
        return int(self._swaps[0][source])

    def drawn(self, count: int) -> list[tuple[int, Positions]]:
        """What the first `count` positions take of each source: a prefix, and some positions more.

        A prefix is whole rows of the lanes.

        >>> Interleave((1, 1), lanes=2).drawn(5)
        [(2, array([2])), (2, array([], dtype=int64))]
        """
        lanes = np.arange(self.lanes)
        taken = self._taken(-((lanes - count) // self.lanes))
        prefixes = taken.min(axis=1)
        if self.length is not None:
            prefixes = np.minimum(prefixes, self._swaps[0] // self.lanes)
        # These are the rows past each prefix, as far as the lane that is furthest ahead.
        beyond = np.arange((taken - prefixes[:, None]).max())[:, None]
        sources, rows, lanes = np.nonzero(beyond < (taken - prefixes[:, None])[:, None])
        sources, own = self._swapped(sources, (prefixes[sources] + rows) * self.lanes + lanes)
        others = {source: own[at] for source, at in groups_of(sources)}
        return [(n * self.lanes, others.get(k, own[:0])) for k, n in enumerate(prefixes.tolist())]

    def counts_in_lane(self, lane: int, count: int) -> Positions:
        """How many of the first `count` positions of one lane each source fills."""
        return self._taken(np.full(self.lanes, count))[:, lane]

    def _swapped(self, sources: Positions, own: Positions) -> tuple[Positions, Positions]:
        """The draws, with those past a quota exchanged in place."""
        if self.length is not None:
            quotas, swaps = self._swaps
            for at in np.flatnonzero(own >= quotas[sources]).tolist():
                sources[at], own[at] = swaps[sources[at], own[at]]
        return sources, own

    @cached_property
    def _tree(self) -> _Tree:
        """The splits, worked out once, since exact fractions are slow."""
        depth = (len(self.weights) - 1).bit_length()
        top, bottom, phase, source = np.zeros((4, 2 << depth), np.int64)
        bottom[:] = 1

        def add(node: int, sources: range) -> None:
            source[node] = sources.start
            if len(sources) > 1:
                share = self._second_share(sources).limit_denominator(_MAX_DENOMINATOR)
                top[node], bottom[node] = share.as_integer_ratio()
                phase[node] = 11 * sources.start + 23 * len(sources)
                for child, half in enumerate(_halves(sources), 2 * node):
                    add(child, half)
            elif node < 1 << depth:
                add(2 * node, sources)

        add(1, range(len(self.weights)))
        return _Tree(depth, top, bottom, phase, source)

    def _halve(
        self, nodes: Positions, rows: Positions, lanes: Positions
    ) -> tuple[Positions, NDArray[np.bool_]]:
        """How many of a lane's earlier rows went to the second half, and whether this row does."""
        top, bottom = self._tree.top[nodes], self._tree.bottom[nodes]
        lead = bottom >> 1
        if self.lanes > 1:
            # An odd stride visits every phase, and one near the golden ratio parts neighbours.
            phases = (lanes * 39 + self._tree.phase[nodes]) % self.lanes
            lead = (2 * phases + 1) * bottom // (2 * self.lanes)
        periods, within = np.divmod(rows, bottom)  # `rows * top` could overflow.
        before, carried = np.divmod(within * top + lead, bottom)
        return periods * top + before, carried + top >= bottom

    def _taken(self, rows: Positions) -> Positions:
        """A row for each source: how many of its elements each lane has taken after its `rows`."""
        nodes, taken = np.ones((1, 1), np.int64), rows[None]
        for _ in range(self._tree.depth):
            before, _ = self._halve(nodes, taken, np.arange(self.lanes))
            nodes, taken = (
                np.vstack([2 * nodes, 2 * nodes + 1]),
                np.vstack([taken - before, before]),
            )
        by_source = np.zeros((len(self.weights), self.lanes), np.int64)
        np.add.at(by_source, self._tree.source[nodes[:, 0]], taken)  # An unused node has taken 0.
        return by_source

    @cached_property
    def _swaps(self) -> tuple[Positions, dict[tuple[int, int], tuple[int, int]]]:
        """Each source's quota, and the draw that takes the place of each one past a quota.

        A draw is a source and a position. Unused positions of the same source come first, which
        leaves the proportions as they were.
        """
        length, lanes = self.length or 0, np.arange(self.lanes)
        quotas = self.quotas(length)
        taken = self._taken(-((lanes - length) // self.lanes))
        swaps: dict[tuple[int, int], tuple[int, int]] = {}
        unfilled, spare = [], []
        for source, (quota, rows) in enumerate(zip(quotas, taken, strict=True)):
            ends, step = (rows * self.lanes + lanes).tolist(), self.lanes
            extra = sorted((source, p) for end in ends for p in range(end - step, quota - 1, -step))
            missing = sorted((source, p) for end in ends for p in range(end, quota, step))
            swaps.update(zip(extra, missing, strict=False))
            unfilled += extra[len(missing) :]
            spare += missing[len(extra) :]
        swaps.update(zip(unfilled, reversed(spare), strict=True))
        return np.array(quotas), swaps

    @cached_property
    def _weights_before(self) -> list[Fraction]:
        return list(accumulate(map(Fraction, self.weights), initial=Fraction()))

    def _second_share(self, sources: range) -> Fraction:
        """The part of these sources' weight that their second half has."""
        before, middle = self._weights_before, _halves(sources)[1].start
        end = before[sources.stop]
        return (end - before[middle]) / (end - before[sources.start])


def _halves(sources: range) -> tuple[range, range]:
    return sources[: len(sources) // 2], sources[len(sources) // 2 :]
