"""Keyed hashes and permutations, and other operations on arrays of positions.

They do not use NumPy's random generators, whose output may change between its versions.
"""

import hashlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardstream import _core

Positions: TypeAlias = NDArray[np.int64]


def key_of(*parts: int | str) -> int:
    """A 64-bit key that depends on every part and on their order, and is the same in every run.

    >>> key_of("shuffle", 0) == key_of("shuffle", 0) != key_of("shuffle", 1)
    True
    """
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def hashed(key: int | NDArray[np.uint64], values: NDArray[Any]) -> NDArray[np.uint64]:
    """A 64-bit hash of each value: that output of the SplitMix64 generator whose seed is `key`.

    >>> hex(hashed(0, np.array([1]))[0])  # SplitMix64's first output from seed 0.
    '0xe220a8397b1dcdaf'
    """
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(key, np.uint64)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)), np.uint64)


def hashed_below(key: int, values: Positions, limits: int | Positions) -> Positions:
    """For each value, a pseudo-random number from 0 up to its limit."""
    return (hashed(key, values) % np.asarray(limits).astype(np.uint64)).astype(np.int64)


def permute(
    positions: Positions, size: int | Positions, key: int | NDArray[np.uint64]
) -> Positions:
    """Where the permutation of `range(size)` that `key` chooses sends each position.

    Each is worked out by itself, so a few positions of a huge permutation cost no time or memory.
    `size` and `key` may also be arrays, with an entry for each position.

    >>> permute(np.arange(5), 5, key=1)
    array([4, 0, 1, 2, 3])
    >>> permute(np.array([4, 0]), 5, key=1)
    array([3, 4])
    """
    out = np.empty(len(positions), np.int64)
    if len(out):
        sizes, keys = np.array(size, np.int64, ndmin=1), np.array(key, np.uint64, ndmin=1)
        _core.permute(np.ascontiguousarray(positions), sizes, keys, out)
    return out


def permutation(size: int, key: int) -> Positions:
    """The whole permutation of `range(size)` that `key` chooses."""
    return permute(np.arange(size), size, key)


def runs_at(bounds: Positions, positions: Positions) -> Positions:
    """Which run between the ascending `bounds` holds each position. None may lie outside them.

    >>> runs_at(np.array([0, 3, 10]), np.array([0, 2, 3, 9]))  # The runs are 0 to 2, and 3 to 9.
    array([0, 0, 1, 1])
    """
    out = np.empty(len(positions), np.int64)
    _core.runs_at(np.ascontiguousarray(bounds), np.ascontiguousarray(positions), out)
    return out


def scale(values: Positions, multiplier: int, divisor: int, addend: int = 0) -> Positions:
    """`(values * multiplier + addend) // divisor`, even where the product overflows 64 bits.

    >>> scale(np.array([10, 10**18]), 300, 1000).tolist()
    [3, 300000000000000000]
    """
    out = np.empty(len(values), np.int64)
    _core.scale(np.ascontiguousarray(values), multiplier, addend, divisor, out)
    return out


def positions_of(span: range) -> Positions:
    """The numbers of a range, as an array."""
    return np.arange(len(span)) * span.step + span.start


def groups_of(values: Positions) -> list[tuple[int, Positions]]:
    """Each distinct value, in ascending order, with the indices at which it occurs.

    >>> groups_of(np.array([7, 2, 7]))
    [(2, array([1])), (7, array([0, 2]))]
    """
    if not len(values):
        return []
    narrow = values.min() >= 0 and values.max() < 1 << 16  # NumPy sorts 16 bits in linear time.
    order = np.argsort(values.astype(np.uint16) if narrow else values, kind="stable")
    ordered = values[order]
    cuts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(values)]
    return [(int(ordered[cuts[k]]), order[cuts[k] : cuts[k + 1]]) for k in range(len(cuts) - 1)]
