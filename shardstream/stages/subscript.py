"""Checks what goes between a dataset's square brackets, and turns it into a position or a stage."""

import operator
from typing import Any

import numpy as np

from shardstream.errors import PositionError, UsageError
from shardstream.stages.base import Stage, StageFlag
from shardstream.stages.lengths import exact_length
from shardstream.stages.ordering import Picked, Slice


def _bound(stage: Stage, from_end: bool) -> int:
    """The length to check an index against. An endless dataset takes any but a negative index."""
    if StageFlag.ENDLESS in stage.flags and stage.length is not None and not from_end:
        return stage.length
    return exact_length(stage, "Indexing")


def position(stage: Stage, index: Any) -> int:
    """The position that `ds[index]` stands for. A negative index counts from the end."""
    if not hasattr(index, "__index__"):
        hint = f" For a field, use select({index!r})." if isinstance(index, str) else ""
        raise UsageError(f"A dataset is indexed by position, not by {index!r}.{hint}")
    length = _bound(stage, index < 0)
    if not -length <= index < length:
        raise PositionError(f"There is no element {index} among {length:,}.")
    return operator.index(index) % length


def sliced(stage: Stage, index: slice) -> Stage:
    """The stage for `ds[start:stop:step]`. Only a negative number needs a known length."""
    start, stop, step = (
        None if part is None else operator.index(part)
        for part in (index.start, index.stop, index.step)
    )
    if step == 0:
        raise UsageError("A slice's step cannot be 0.")
    if (start or 0) >= 0 and (stop or 0) >= 0 and (step is None or step > 0):
        return Slice(stage, start or 0, stop, step or 1)
    span = range(exact_length(stage, "A slice from the end"))[index]
    if not span:
        return Slice(stage, 0, 0)
    return Slice(stage, span.start, span.stop if span.stop >= 0 else None, span.step)


def picked(stage: Stage, index: Any) -> Stage:
    """The stage for `ds[positions]` or `ds[mask]`."""
    indices = np.asarray(index)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "biu"):
        raise UsageError("Positions must be a flat sequence of whole numbers, or a boolean mask.")
    if indices.dtype == bool:
        if len(indices) != (length := exact_length(stage, "A mask")):
            raise PositionError(f"A mask of {len(indices):,} does not fit {length:,} elements.")
        return Picked(stage, np.flatnonzero(indices))
    length = _bound(stage, bool((indices < 0).any()))
    for extreme in (indices.min(), indices.max()) if indices.size else ():
        position(stage, int(extreme))
    return Picked(stage, indices.astype(np.int64) % max(length, 1))
