"""Keyed hashes and permutations that owe nothing to NumPy's generators."""

import hashlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardstream import _core

Positions: TypeAlias = NDArray[np.int64]


def key_of(*parts: int | str) -> int:
    """A 64-bit key that depends on every part."""
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def hashed(key: int | NDArray[np.uint64], values: NDArray[Any]) -> NDArray[np.uint64]:
    """SplitMix64's output at each of `values`, from the state `key`."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(key, np.uint64)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)), np.uint64)


def hashed_below(key: int, values: Positions, limits: int | Positions) -> Positions:
    return (hashed(key, values) % np.asarray(limits).astype(np.uint64)).astype(np.int64)


def permute(
    positions: Positions, size: int | Positions, key: int | NDArray[np.uint64]
) -> Positions:
    """Where the permutation of `range(size)` that `key` chooses sends each position."""
    out = np.empty(len(positions), np.int64)
    if len(out):
        sizes, keys = np.array(size, np.int64, ndmin=1), np.array(key, np.uint64, ndmin=1)
        _core.permute(np.ascontiguousarray(positions), sizes, keys, out)
    return out


def permutation(size: int, key: int) -> Positions:
    return permute(np.arange(size), size, key)


def runs_at(bounds: Positions, positions: Positions) -> Positions:
    """Which run between the ascending `bounds` holds each position. None may lie outside them."""
    out = np.empty(len(positions), np.int64)
    _core.runs_at(np.ascontiguousarray(bounds), np.ascontiguousarray(positions), out)
    return out


def scale(values: Positions, multiplier: int, divisor: int, addend: int = 0) -> Positions:
    """`(values * multiplier + addend) // divisor`, with no overflow on the way."""
    out = np.empty(len(values), np.int64)
    _core.scale(np.ascontiguousarray(values), multiplier, addend, divisor, out)
    return out


def positions_of(span: range) -> Positions:
    return np.arange(len(span)) * span.step + span.start


def groups_of(labels: Positions) -> list[tuple[int, Positions]]:
    """Each distinct label, in ascending order, with the places where it stands."""
    if not len(labels):
        return []
    order = np.argsort(labels, kind="stable")
    ordered = labels[order]
    cuts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(labels)]
    return [(int(ordered[cuts[k]]), order[cuts[k] : cuts[k + 1]]) for k in range(len(cuts) - 1)]
