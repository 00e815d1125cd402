"""Which source each position of a mix comes from.

The sources are halved again and again, and each halving is a line drawn as by Bresenham, so the
proportions hold over every prefix. With several lanes each draws its own line, out of phase with
the others, and takes only that lane of each source.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from shardstream.order.arithmetic import Positions, scale

_FINEST = 1 << 24


@dataclass(frozen=True)
class Interleave:
    weights: tuple[float, ...]
    lanes: int = 1

    def __call__(self, positions: Positions) -> Iterator[tuple[int, Positions, Positions]]:
        """For each source drawn: its number, the places that it fills, and its own positions."""
        rows, lanes = np.divmod(positions, self.lanes)
        return self._deal(range(len(self.weights)), np.arange(len(positions)), rows, lanes)

    def _deal(
        self, sources: range, places: Positions, rows: Positions, lanes: Positions
    ) -> Iterator[tuple[int, Positions, Positions]]:
        if not len(places):
            return
        if len(sources) == 1:
            yield sources[0], places, rows * self.lanes + lanes
            return
        left, right = sources[: len(sources) // 2], sources[len(sources) // 2 :]
        share = Fraction(self._weight(right) / self._weight(sources)).limit_denominator(_FINEST)
        top, bottom = share.numerator, share.denominator
        # An odd stride visits every phase, and one near the golden ratio keeps neighbours apart.
        phases = (lanes * 39 + 11 * sources.start + 23 * len(sources)) % self.lanes
        lead = (2 * phases + 1) * bottom // (2 * self.lanes)
        carried = rows % bottom * top % bottom + lead
        before = scale(rows, top, bottom) + carried // bottom
        goes = carried % bottom + top >= bottom
        stays = ~goes
        yield from self._deal(left, places[stays], (rows - before)[stays], lanes[stays])
        yield from self._deal(right, places[goes], before[goes], lanes[goes])

    def _weight(self, sources: range) -> Fraction:
        return sum(map(Fraction, self.weights[sources.start : sources.stop]), Fraction())
