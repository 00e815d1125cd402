"""One type for a field whose files differ, such that no value changes."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from shardstream.blocks.spec import Lengths


def common_dtype(dtypes: Sequence["np.dtype[Any]"]) -> "np.dtype[Any] | None":
    """The dtype that holds all of these exactly and keeps their kind, if there is one."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    kinds = {dtype.kind.replace("u", "i") for dtype in dtypes}
    if len(kinds) > 1 or not kinds <= set("ifcSU"):
        return None
    common: np.dtype[Any] = np.result_type(*dtypes)
    return common if common.kind.replace("u", "i") in kinds else None


def spread(counts: Iterable[tuple[int, int]]) -> list[Any]:
    """The fields of `Lengths`, from pairs of a length and how many sequences have it."""
    return widest(
        [length, length, length * count, [0] * length.bit_length() + [count]]
        for length, count in counts
    )


def widest(spreads: Iterable[list[Any]]) -> list[Any]:
    """One spread of all these. That of no sequences has an empty histogram."""
    measured = [one for one in spreads if one[3]] or [[0, 0, 0, []]]
    shortest, longest, totals, histograms = zip(*measured, strict=True)
    histogram = [sum(counts) for counts in zip_longest(*histograms, fillvalue=0)]
    return [min(shortest), max(longest), sum(totals), histogram]


def lengths_of(spread: list[Any]) -> Lengths:
    shortest, longest, total, histogram = spread
    return Lengths(shortest, longest, total, tuple(histogram))
