"""Assigns each element to one part of a split, from the hashes of its keys.

Each function returns the number of every element's part. `sizes` are the numbers of elements that
the parts should have, and `key` comes from the split's seed.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardstream.order.arithmetic import Positions, hashed, permutation, scale

Hashes: TypeAlias = NDArray[np.uint64]

_SEARCHED_GROUPS = 256
_SEARCHED_SUM = 1 << 21
_TRIED_WAYS = 1 << 18


def by_hash(keys: Hashes, fractions: Sequence[float], key: int) -> Positions:
    """For `split(by=)`. A key's part depends on that key alone, so it stays as the corpus grows.

    >>> by_hash(np.uint64([1, 2, 3, 1]), [0.5, 0.5], key=0)
    array([1, 0, 0, 1])
    >>> by_hash(np.uint64([3]), [0.5, 0.5], key=0)
    array([0])
    """
    cuts = [min(int(cut * 2**64), 2**64 - 1) for cut in accumulate(map(Fraction, fractions[:-1]))]
    return np.searchsorted(np.array(cuts, np.uint64), hashed(key, keys), side="right")


def by_stratum(strata: Hashes, sizes: Sequence[int], key: int) -> Positions:
    """For `split(stratify=)`. The parts have exactly `sizes`, and each its share of every stratum.

    A part of a third gets two of the six 7s, and one of the three 9s:

    >>> strata = np.uint64([7, 7, 7, 7, 7, 7, 9, 9, 9])
    >>> strata[by_stratum(strata, [6, 3], key=0) == 1].tolist()
    [7, 7, 9]
    """
    parts = np.zeros(len(strata), np.int64)
    left = permutation(len(strata), key)
    left = left[np.argsort(hashed(key, strata[left]), kind="stable")]
    for part in range(len(sizes) - 1, 0, -1):
        taken = scale(2 * np.arange(sizes[part]) + 1, len(left), 2 * sizes[part])
        parts[left[taken]] = part
        left = np.delete(left, taken)
    return parts


def by_group(groups: Hashes, sizes: Sequence[int], key: int) -> Positions:
    """For `split(group=)`. Each group stays whole, and the parts come as near to `sizes` as can be.

    >>> by_group(np.uint64([5, 5, 5, 8, 8, 9]), [4, 2], key=0)  # Only the 8s make a part of two.
    array([0, 0, 0, 1, 1, 0])
    """
    _, group, counts = np.unique(hashed(key, groups), return_inverse=True, return_counts=True)
    few = len(counts) < 32 and len(sizes) ** len(counts) <= _TRIED_WAYS
    return (_try_every_way if few else _fill_in_turn)(counts, sizes)[group]


def by_group_and_stratum(
    groups: Hashes, strata: Hashes, sizes: Sequence[int], key: int
) -> Positions:
    """For `group=` with `stratify=`. Each group stays whole, and the strata are kept near balance.

    Largest first, each group goes to the part that has the least of its share of that group's
    strata. Here each half gets one of the two groups of 7s, and one of the two groups of 9s:

    >>> groups, strata = np.uint64([1, 1, 2, 2, 3, 4]), np.uint64([7, 7, 7, 7, 9, 9])
    >>> by_group_and_stratum(groups, strata, [3, 3], key=0)
    array([1, 1, 0, 0, 0, 1])
    """
    _, group, counts = np.unique(hashed(key, groups), return_inverse=True, return_counts=True)
    _, stratum, totals = np.unique(strata, return_inverse=True, return_counts=True)
    cells, amounts = np.unique(group * len(totals) + stratum, return_counts=True)
    spans = list(pairwise(np.searchsorted(cells // len(totals), np.arange(len(counts) + 1))))
    capacity = np.outer(sizes, totals).astype(np.float64)
    filled = np.zeros_like(capacity)
    parts = np.empty(len(counts), np.int64)
    for number in np.argsort(-counts, kind="stable").tolist():
        span = slice(*spans[number])
        columns, amount = cells[span] % len(totals), amounts[span]
        fullness = amount * (filled[:, columns] + amount / 2) / capacity[:, columns]
        # A running sum adds in one order, so that ties fall the same way on every machine.
        parts[number] = part = np.cumsum(fullness, axis=1)[:, -1].argmin()
        filled[part, columns] += amount
    return parts[group]


def _try_every_way(counts: Positions, sizes: Sequence[int]) -> Positions:
    """The part for each of a few groups of `counts` elements, by trying all the assignments.

    The best one leaves no part empty, and then misses `sizes` by the least.
    """
    ways = np.indices([len(sizes)] * len(counts), np.int8).reshape(len(counts), -1).T
    got = np.stack([(ways == part) @ counts for part in range(len(sizes))], axis=1)
    misses = np.abs(got - sizes).sum(axis=1) + 4 * counts.sum() * (got == 0).sum(axis=1)
    best: Positions = ways[misses.argmin()].astype(np.int64)
    return best


def _fill_in_turn(counts: Positions, sizes: Sequence[int]) -> Positions:
    """The part for each of many groups. The smallest part is filled first, and so on."""
    *turns, largest = sorted(range(len(sizes)), key=lambda part: sizes[part])
    parts = np.full(len(counts), largest)
    left, unfilled = np.arange(len(counts)), sum(sizes)
    for part in turns:
        target = int(counts[left].sum()) * sizes[part] // unfilled
        taken = _subset_near(counts[left].tolist(), target)
        parts[left[taken]] = part
        left, unfilled = np.delete(left, taken), unfilled - sizes[part]
    return parts


def _subset_near(counts: list[int], target: int) -> list[int]:
    """The indices of some `counts` whose sum is near `target`.

    Most are taken as they come, while they fit. The rest of the sum is found by a subset-sum search
    among the first few, in which bit `s` of an integer says that the sum `s` can be reached.

    >>> sorted(_subset_near([5, 3, 9, 4], target=7))
    [1, 3]
    """
    searched = counts[:_SEARCHED_GROUPS]
    reserve = target * sum(searched) // max(sum(counts), 1)
    taken = []
    for number in range(len(searched), len(counts)):
        if counts[number] <= target - reserve:
            taken.append(number)
            target -= counts[number]

    unit = sum(searched) // _SEARCHED_SUM + 1
    steps = [-(-count // unit) for count in searched]
    reachable = list(accumulate(steps, lambda sums, step: sums | sums << step, initial=1))
    digits = np.frombuffer(f"{reachable[-1]:b}"[::-1].encode(), np.uint8)
    sums = np.flatnonzero(digits == ord("1"))[0 if taken or not searched else 1 :]
    goal = int(sums[np.abs(sums * unit - target).argmin()])
    for number in reversed(range(len(steps))):
        if not reachable[number] >> goal & 1:
            taken.append(number)
            goal -= steps[number]
    return taken
