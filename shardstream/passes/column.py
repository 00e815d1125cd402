"""`Dataset.column`: one value of every element, as one array."""

from typing import Any

import numpy as np

from shardstream.blocks.columns import Array, Block, Dense, Objects
from shardstream.blocks.concatenate import join
from shardstream.blocks.ownership import copy_value
from shardstream.blocks.values import numbers
from shardstream.errors import UsageError
from shardstream.passes.run import Pass
from shardstream.stages.base import Stage
from shardstream.stages.keys import Column
from shardstream.stages.lengths import require_finite


def column(stage: Stage, key: Any, data_pass: Pass) -> Array:
    """Each element's value for `key`. Unless all are numbers of one shape, they are objects."""
    if not (callable(key) or isinstance(key, str | int)):
        raise UsageError(f"column takes one field's name or a function, not {key!r}.")
    require_finite(stage, "column")
    block = join(list(map(_kept, data_pass.blocks(Column.over(stage, [key]), alone=False))))
    if isinstance(block, Dense):
        return block.array
    values = block.elements()
    array = numbers(values)
    return np.fromiter(values, object, len(values)) if array is None else array


def _kept(block: Block) -> Block:
    """A copy of a block, so that the workers can use its shared memory again."""
    if isinstance(block, Dense):
        return Dense(block.array.copy(), block.native)
    return Objects(copy_value(block.elements()))
