"""Describing a field that differs from file to file: one dtype, and one summary of its lengths.

A survey holds only plain values, so it keeps a `Lengths` as "length stats": the list `[shortest,
longest, total, histogram]`.
"""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.blocks.spec import Lengths


def lossless_dtype(dtypes: Sequence["np.dtype[Any]"]) -> "np.dtype[Any] | None":
    """A dtype of the same kind that holds every value of all `dtypes` exactly, or None."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    kinds = {dtype.kind.replace("u", "i") for dtype in dtypes}
    if len(kinds) > 1 or not kinds <= set("ifcSU"):
        return None
    common: np.dtype[Any] = np.result_type(*dtypes)
    return common if common.kind.replace("u", "i") in kinds else None


def length_stats(counts: Iterable[tuple[int, int]]) -> list[Any]:
    """Length stats from pairs of a length and the number of sequences that have it."""
    return merge_length_stats(
        [length, length, length * count, [0] * length.bit_length() + [count]]
        for length, count in counts
    )


def length_stats_of(lengths: Indices) -> list[Any]:
    """Length stats from the length of each sequence."""
    if not len(lengths):
        return merge_length_stats([])
    histogram = np.bincount(np.frexp(lengths)[1]).tolist()
    return [int(lengths.min()), int(lengths.max()), int(lengths.sum()), histogram]


def merge_length_stats(stats: Iterable[list[Any]]) -> list[Any]:
    """Combines several length stats. Those of no sequences at all have an empty histogram."""
    measured = [one for one in stats if one[3]] or [[0, 0, 0, []]]
    shortest, longest, totals, histograms = zip(*measured, strict=True)
    histogram = [sum(counts) for counts in zip_longest(*histograms, fillvalue=0)]
    return [min(shortest), max(longest), sum(totals), histogram]


def lengths_of(stats: list[Any]) -> Lengths:
    shortest, longest, total, histogram = stats
    return Lengths(shortest, longest, total, tuple(histogram))
