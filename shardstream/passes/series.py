"""`Dataset.sliding`: finding where each series begins, so that no window spans two."""

import warnings
from typing import Any

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.errors import ShardstreamWarning, UsageError
from shardstream.order.selections import Draw, Fold
from shardstream.passes.key_hashes import equality_hashes, first_occurrences
from shardstream.passes.run import Pass
from shardstream.stages.base import FIRST, Reordering, Stage, StageFlag
from shardstream.stages.chain import OneToOne
from shardstream.stages.keys import check_key
from shardstream.stages.lengths import exact_length
from shardstream.stages.on_error import refuse_replacing
from shardstream.stages.ordering import Part, Picked, Shuffle, Slice
from shardstream.stages.sampling import Sample
from shardstream.stages.sliding import Sliding


def sliding(stage: Stage, size: int, step: int, by: Any, data_pass: Pass) -> Sliding:
    """The stage for `ds.sliding`. Without `by`, all elements are one series and nothing is read."""
    total = exact_length(stage, "sliding")
    refuse_replacing(stage, "would be out of place in its windows", "Call sliding")
    bounds = np.array([0, total])
    if by is not None:
        check_key("by=", by)
        if StageFlag.RESHUFFLED in stage.flags:  # The series are found in the first epoch's order.
            stage = Slice(stage, 0, None)
        bounds = np.append(_series_starts(stage, by, data_pass), total)
    if size > 1 and (warning := _order_warning(stage)):
        warnings.warn(warning, ShardstreamWarning, stacklevel=3)
    return Sliding(stage, size, step, bounds)


def _order_warning(stage: Stage) -> str | None:
    """A warning if a shuffle or a random split comes before `sliding`, or else None."""
    sorted_again = False
    while isinstance(stage, Reordering | OneToOne):
        if isinstance(stage, Part) and isinstance(stage.selection, Draw | Fold):
            return (
                "sliding follows a random split, so its windows pass over the rows of the other "
                "parts. Split with shuffle=False, with group=, or with a mask of the times."
            )
        if isinstance(stage, Shuffle | Sample) and not sorted_again:
            return (
                f"sliding follows {stage.call}, so its windows are of unrelated rows. Call "
                "sliding first or, for random groups, use batch."
            )
        sorted_again |= isinstance(stage, Picked) and not stage.ascends
        stage = stage.input
    return None


def _series_starts(stage: Stage, by: Any, data_pass: Pass) -> Indices:
    """The positions at which the key changes. Raises if a key comes back after another."""
    hashes = equality_hashes(stage, by, data_pass)
    changes = np.ones(hashes.shape[1], bool)
    changes[1:] = (hashes[:, 1:] != hashes[:, :-1]).any(axis=0)
    starts = np.flatnonzero(changes)
    if len(again := starts[~first_occurrences(hashes[:, starts])]):
        first = (hashes == hashes[:, again[:1]]).all(axis=0).argmax()
        raise UsageError(
            f"sliding needs equal keys to be adjacent, but element {again[0]} has the key of "
            f"element {first}, with others between them. It is {stage.locate(int(again[0]), FIRST)}"
            ". Sort by the key first, as in ds[np.argsort(ds.column(key), kind='stable')], and "
            "shuffle after sliding."
        )
    return starts
