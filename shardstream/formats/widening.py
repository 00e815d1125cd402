"""One type for a field whose files differ, such that no value changes."""

from collections.abc import Iterable, Sequence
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


def spread(counts: Iterable[tuple[int, int]]) -> Lengths:
    """From pairs of a length and how many sequences have it."""
    pairs = sorted(counts)
    histogram = [0] * (pairs[-1][0].bit_length() + 1)
    for length, count in pairs:
        histogram[length.bit_length()] += count
    total = sum(length * count for length, count in pairs)
    return Lengths(pairs[0][0], pairs[-1][0], total, tuple(histogram))
