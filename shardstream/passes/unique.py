"""`Dataset.unique`: keeping the first of the elements that have equal keys."""

from typing import Any

from shardstream.passes.count import counted
from shardstream.passes.key_hashes import equality_hashes, first_occurrences
from shardstream.passes.run import Pass
from shardstream.stages import subscript
from shardstream.stages.base import Stage
from shardstream.stages.keys import check_key
from shardstream.stages.lengths import require_finite


def unique(stage: Stage, key: Any, data_pass: Pass) -> Stage:
    """The elements whose key no earlier one has. An unknown length is counted first."""
    check_key("unique", key)
    require_finite(stage, "unique")
    stage = counted(stage, None, None, data_pass)
    return subscript.picked(stage, first_occurrences(equality_hashes(stage, key, data_pass)))
