"""`ds.sample`: drawing elements with replacement, each as often as its weight says."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardstream import _core
from shardstream.errors import ShardstreamWarning, UsageError
from shardstream.order.arithmetic import hashed, key_of
from shardstream.stages.base import Epoch, Reordering, Request, Stage, StageFlag
from shardstream.stages.lengths import exact_length
from shardstream.stages.locality import scattering
from shardstream.storage.cache import Cache


class Sample(Reordering):
    """`ds.sample`. Each position is hashed to a number from 0 up to 1, which picks its element.

    `ends` has the cumulative weights, scaled to end at 1. Element `k` is picked by the numbers from
    `ends[k - 1]` up to `ends[k]`. A weight belongs to a position of the input, so the shuffles
    before this stage keep their first order.
    """

    ends: NDArray[np.float64]
    count: int
    seed: int

    @property
    def call(self) -> str:
        return f"sample(length={self.count}, seed={self.seed})"

    @property
    def order_key(self) -> tuple[Any, ...]:
        return "sample", self.count, self.seed, _core.crc32c(self.ends)

    @cached_property
    def length(self) -> int | None:
        return self.count

    @cached_property
    def flags(self) -> StageFlag:
        return self.input.flags & ~StageFlag.PINNED | StageFlag.RESHUFFLED | StageFlag.REPEATED

    def plan(self, request: Request) -> list[Request]:
        bits = hashed(key_of("sample", self.seed, request.epoch.order), request.positions)
        order = bits.argsort()  # Searching in ascending order is several times as fast.
        drawn = np.empty_like(order)
        drawn[order] = self.ends.searchsorted((bits[order] >> np.uint64(11)) * 2.0**-53, "right")
        return [request.to(self.input, drawn)._replace(epoch=Epoch(0, request.epoch.draw))]


def sampled(stage: Stage, weights: Any, length: int | None, seed: int) -> Sample:
    """The stage for `ds.sample`. By default it draws as many elements as there are."""
    total = exact_length(stage, "sample")
    weights = _checked_weights(weights, total)
    ends = np.cumsum(weights / weights.max())  # Scaled first, so that the sum cannot overflow.
    ends /= ends[-1]
    if warning := scattering(stage, Cache.configured().limit):
        warnings.warn(warning, ShardstreamWarning, stacklevel=3)
    return Sample(stage, ends, total if length is None else length, seed)


def _checked_weights(weights: Any, total: int) -> NDArray[np.float64]:
    """The weights as floats. Raises unless they say how often to draw each of `total` elements."""
    needed = f"sample needs a weight for each of the {total:,} elements"
    try:
        array = np.asarray(weights)
    except ValueError as error:
        raise UsageError(f"{needed}, but these are unevenly nested.") from error
    if array.shape != (total,):
        given = f"the shape {array.shape}" if array.ndim else f"a {type(weights).__name__}"
        raise UsageError(
            f"{needed}, but got {given}. If you have one for each class, give "
            'class_weights[ds.column("label")].'
        )
    if array.dtype.kind not in "biuf":
        raise UsageError(f"Weights must be numbers, with no None, but their type is {array.dtype}.")
    floats = array.astype(np.float64, copy=False)
    if len(bad := np.flatnonzero(~np.isfinite(floats) | (floats < 0))):
        raise UsageError(
            f"Weights must be finite and 0 or more, but element {bad[0]} has {array[bad[0]]}."
        )
    if not floats.any():
        raise UsageError("sample has nothing to draw, since no element has a weight above 0.")
    return floats
