"""The arithmetic of `sharding="local"`: which of a step's positions each rank takes.

Position `p` of a large shuffle is in lane `p % lanes`, and each lane has shards of its own. So each
row of positions is sorted by lane before it is dealt, and a rank always gets the same few lanes.
Three ranks share eight lanes like this, with only the lanes 2 and 1 going to two of them:

>>> rows = np.arange(0, 300, 3)
>>> for index in range(3):
...     print(np.unique(by_lane(rows, index, world_size=3, lanes=8) % 8))
[0 2 5]
[1 2 4 7]
[1 3 6]
"""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from shardstream.order.arithmetic import Positions, hashed, key_of, permute

_KEY = key_of("within lanes")
_TRADING_KEY = key_of("trading")
_NEIGHBOURS = 4
"""The fewest ranks that between them see all of some lane, and that a machine does not part."""


def by_lane(rows: Positions, index: int | Positions, world_size: int, lanes: int) -> Positions:
    """The position of rank `index` in each of the rows that begin at `rows`.

    Rank 0 takes the row's first position in lane 0. Each next rank takes the position `lanes`
    further on, which is in the same lane until that wraps around the row. If the two numbers have a
    common divisor, the walk closes early, and the next group of ranks begins one in lane 1.

    A row seldom holds equally many positions of every lane. In the order in which this walk visits
    the lanes, those with one more are evenly spaced in every row. So a rank never strays from its
    `1 / world_size` of the lanes, and no dealing of equal shares can have fewer ranks in a lane.
    """
    group, member = np.divmod(index, world_size // math.gcd(world_size, lanes))
    positions: Positions = rows + ((group - rows) % lanes + member * lanes) % world_size
    return positions


def within_lanes(
    positions: Positions, starts: Positions, sizes: Positions, lanes: int
) -> Positions:
    """Exchanges each position for a random one of the same lane and the same step.

    Each position's step begins at its `starts`, and has `sizes` positions. Ranks that share a lane
    would otherwise take turns in it, and could fall into step with the sources of a mix.
    """
    depth, column = np.divmod(positions - starts, lanes)
    first, count = starts + column, -((column - sizes) // lanes)
    exchanged: Positions = first + permute(depth, count, hashed(_KEY, first)) * lanes
    return exchanged


def could_starve(shares: Iterable[Fraction], world_size: int, size: int, lanes: int) -> bool:
    """Whether a rank that takes `size` positions at a step could miss a source of a mix for ever.

    Each source has one of the `shares` of every lane. A rank with only parts of two lanes gets the
    same few of every `period` positions in each, unless a step is large enough for `within_lanes`
    to vary them. A source may never come up at those. That happens to five equal ones on 40 ranks:

    >>> [could_starve([Fraction(1, 5)], world, size=1, lanes=64) for world in (40, 48)]
    [True, False]
    """
    period = world_size // math.gcd(world_size, lanes)
    if 2 * world_size <= lanes or size * world_size >= period * lanes:
        return False
    return any(share.numerator < math.gcd(share.denominator, period) for share in shares)


def traded(rows: Positions, index: int, world_size: int) -> Positions:
    """For each row, the neighbour whose position rank `index` takes. A group trades at random."""
    last = max(world_size // _NEIGHBOURS - 1, 0) * _NEIGHBOURS
    first = min(index - index % _NEIGHBOURS, last)
    count = world_size - last if first == last else _NEIGHBOURS
    return first + permute(np.full(len(rows), index - first), count, hashed(_TRADING_KEY, rows))


def machines_in_lane(
    world_size: int, per_machine: int, lanes: int, dealt_lanes: int | None
) -> float:
    """The mean number of machines that read each of `lanes`, with `per_machine` ranks on each.

    `dealt_lanes` is the number that `by_lane` is given, or None if the ranks go by stride.

    >>> machines_in_lane(1000, 8, 64, None), machines_in_lane(1000, 8, 64, 64)
    (125.0, 2.9375)
    """
    ranks = np.arange(world_size)[:, None]
    period = dealt_lanes or lanes
    rows = np.arange(period // math.gcd(world_size, period)) * world_size
    dealt = by_lane(rows, ranks, world_size, dealt_lanes) if dealt_lanes else rows + ranks
    return len(np.unique(ranks // per_machine * lanes + dealt % lanes)) / lanes
