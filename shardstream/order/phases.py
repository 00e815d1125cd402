"""The order of a mix whose weights change from phase to phase.

Each phase is an `Interleave` of its own, over what the earlier phases have left of its sources. So
no position depends on a later phase, and each source goes on where it was:

>>> first, second = Phase(0, (0, 1), Interleave((1, 1))), Phase(4, (1, 2), Interleave((1, 1)))
>>> Phases((first, second)).draws(np.arange(8))
(array([1, 0, 1, 0, 2, 1, 2, 1]), array([0, 0, 1, 1, 0, 2, 1, 3]))

A phase that draws lane by lane stops at another offset in each lane of a source, so what it has
given is not a prefix. The gaps between those offsets are carried over, and the next phase gives
them first. That levels the lanes, which therefore do not drift apart however many phases there are.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardstream.order.arithmetic import Positions, groups_of
from shardstream.order.interleave import Interleave


class Phase(NamedTuple):
    """From position `start` on, `interleave` chooses among the sources with these numbers."""

    start: int
    sources: tuple[int, ...]
    interleave: Interleave


class _Rest(NamedTuple):
    """What is left of a source that has `given` elements: its `gaps`, and then all that follows."""

    given: int
    gaps: Positions

    def at(self, indices: Positions) -> Positions:
        """The source's positions at these indices into what is left."""
        positions = indices + self.given
        early = indices < len(self.gaps)
        positions[early] = self.gaps[indices[early]]
        return positions

    def without(self, prefix: int, others: Positions) -> "_Rest":
        """What is left once the first `prefix` indices have been drawn, and some `others`."""
        unused = np.ones(max(len(self.gaps), others.max(initial=-1) + 1, prefix) - prefix, bool)
        unused[others - prefix] = False
        return _Rest(self.given + prefix + len(others), self.at(np.flatnonzero(unused) + prefix))


@dataclass(frozen=True)
class Phases:
    """The phases of a mix, in order. The first starts at 0, and so may the second."""

    phases: tuple[Phase, ...]

    def draws(self, positions: Positions) -> tuple[Positions, Positions]:
        """The source that each position comes from, and the position in that source."""
        if len(self.phases) == 1:
            chosen, own = self.phases[0].interleave.draws(positions)
            return np.take(self.phases[0].sources, chosen), own
        sources, own = np.empty((2, len(positions)), np.int64)
        for number, rows in groups_of(np.searchsorted(self._starts, positions, "right") - 1):
            phase = self.phases[number]
            chosen, indices = phase.interleave.draws(positions[rows] - phase.start)
            for choice, at in groups_of(chosen):
                source = phase.sources[choice]
                rest = self._rests[number][source]
                sources[rows[at]] = source
                own[rows[at]] = rest.at(_in_lane(phase, choice, rest, indices[at]))
        return sources, own

    def counts(self, stop: int) -> Positions:
        """How many elements each source gives to the positions before `stop`."""
        number = max(bisect_left(self._starts, stop) - 1, 0)
        phase, counts = self.phases[number], np.array([r.given for r in self._rests[number]])
        drawn = phase.interleave.drawn(stop - phase.start)
        counts[list(phase.sources)] += [prefix + len(others) for prefix, others in drawn]
        return counts

    @cached_property
    def _starts(self) -> list[int]:
        return [phase.start for phase in self.phases]

    @cached_property
    def _rests(self) -> list[list[_Rest]]:
        """For each phase, what is left of every source as it begins."""
        count = 1 + max(max(phase.sources) for phase in self.phases)
        table = [[_Rest(0, np.zeros(0, np.int64))] * count]
        for phase, following in pairwise(self.phases):
            table.append(rests := list(table[-1]))
            drawn = phase.interleave.drawn(following.start - phase.start)
            for choice, (prefix, others) in enumerate(drawn):
                rest = rests[source := phase.sources[choice]]
                rests[source] = rest.without(prefix, _in_lane(phase, choice, rest, others))
        return table


def _in_lane(phase: Phase, choice: int, rest: _Rest, indices: Positions) -> Positions:
    """A source's draws, turned within their rows so that each lane of the mix reads its own.

    The phase and the source may each begin anywhere in a row. A last row that the mix's length cuts
    short is not turned, so that the source still ends without gaps.
    """
    lanes = phase.interleave.lanes
    if not (turn := (phase.start - rest.given) % lanes):
        return indices
    rows = indices - indices % lanes
    turned: Positions = rows + (indices + turn) % lanes
    if phase.interleave.length is None:
        return turned
    return np.where(rows + lanes <= phase.interleave.quota_of(choice), turned, indices)
