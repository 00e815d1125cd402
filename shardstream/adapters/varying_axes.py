"""Tells Keras which axes of a batch vary, on its TensorFlow backend.

There Keras reads two batches, takes every axis on which they agree to be fixed, and fails at the
first batch that differs. It reads only their `shape` and `dtype`, so it is shown a batch whose
shapes have None for each axis that can vary.
"""

from itertools import islice
from typing import Any

import numpy as np
from keras import tree

from shardstream.adapters.sampled_shapes import (
    SAMPLED_BATCHES,
    Shape,
    common_shape,
    has_sequences,
    with_any_length,
)
from shardstream.blocks.spec import Field
from shardstream.dataset import Dataset
from shardstream.loader import Loader
from shardstream.stages.base import Stage


class _ShapedArray(np.ndarray[Any, Any]):
    """A real array that reports `described` as its shape."""

    described: Shape

    @property  # type: ignore[misc]
    def shape(self) -> Any:
        return getattr(self, "described", super().shape)


def example_batch(root: Stage) -> Any:
    """The first batch, with None in its shapes for the axes that vary. None if it is not arrays."""
    with Loader(Dataset(root), workers=0, rank=0, world_size=1) as loader:
        batches = iter(loader)
        first = next(batches)
        leaves = tree.flatten(first)
        if not all(isinstance(leaf, np.ndarray) for leaf in leaves):
            return None
        shapes = _declared_shapes(root, len(leaves))
        if shapes is None:
            shapes = [leaf.shape for leaf in leaves]
            for batch in islice(batches, SAMPLED_BATCHES - 1):
                shapes = list(map(common_shape, shapes, map(np.shape, tree.flatten(batch))))
            if has_sequences(root):
                shapes = with_any_length(shapes, leaves)
    return tree.pack_sequence_as(first, list(map(_described, leaves, shapes)))


def _declared_shapes(root: Stage, count: int) -> list[Shape] | None:
    if root.spec is None:
        return None
    fields: list[Field] = tree.flatten(root.spec)
    return [field.shape for field in fields] if len(fields) == count else None


def _described(array: Any, shape: Shape) -> _ShapedArray:
    described: _ShapedArray = array.copy().view(_ShapedArray)
    described.described = shape
    return described
