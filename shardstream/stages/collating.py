"""`batch(collate=)`, as two stages: one makes lists of elements, and one calls the function.

So the ranks fill their own batches as with any `Batch`, and the function runs where a `map` would.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardstream.arguments import function
from shardstream.blocks.columns import Allocate, Block, Dense, Indices, Lists, Objects
from shardstream.blocks.spec import Spec
from shardstream.errors import UsageError
from shardstream.stages.base import Stage, name_of
from shardstream.stages.batching import Batch
from shardstream.stages.functions import Map


class ListBatch(Batch):
    """Batches that are plain lists of their elements."""

    @cached_property
    def spec(self) -> Spec | None:
        return None

    def batches(self, block: Block, offsets: Indices, allocate: Allocate = np.empty) -> Block:
        if isinstance(block, Dense):  # As `Lists`, each batch would be one array.
            return Objects([block.slice(*span).elements() for span in pairwise(offsets.tolist())])
        return Lists(block, offsets)


class Collate(Map):
    """Calls the user's function on each list of a `ListBatch`, seeded as by `map(seed=)`.

    Collators draw from the global generators to mask tokens or mix images, and take no generator.
    """

    method = "collate"
    seed = 0
    order_key = ()

    @property
    def call(self) -> str:
        return f"collate({name_of(self.fn)})"


def collated(batch: Batch, fn: Callable[[list[Any]], Any]) -> Stage:
    """The stage that groups elements as `batch` does, and gives each group to `fn`."""
    if batch.ragged:
        raise UsageError("ragged=True has no effect with collate=, whose function makes the batch.")
    return Collate(ListBatch(**batch.settings()), function("collate", fn))
