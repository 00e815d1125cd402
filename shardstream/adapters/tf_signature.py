"""Working out the `element_spec` of a Loader's batches, without moving the loader.

The first batch gives the structure. The dtypes and shapes are those of the dataset's spec or, where
there is none, what the first batches have in common.
"""

from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf

from shardstream.adapters.sampled_shapes import (
    SAMPLED_BATCHES,
    Shape,
    common_shape,
    has_sequences,
    with_any_length,
)
from shardstream.adapters.tf_tensors import flattened, map_leaves
from shardstream.blocks.spec import Field, Path, fields_of
from shardstream.dataset import Dataset
from shardstream.engine.rank_share import gives_batches, per_rank_batch
from shardstream.engine.schedule import VALID
from shardstream.errors import UsageError
from shardstream.loader import Loader
from shardstream.passes.cloning import cloned
from shardstream.stages.base import Stage
from shardstream.stages.seeding import saved_generators


def signature_of(loader: Loader) -> Any:
    """The structure of `tf.TensorSpec`s and `tf.RaggedTensorSpec`s that every batch fits."""
    root = loader._root
    declared = _declared_fields(root)
    structure, seen, ragged = _sample(root, declared)
    if not seen.keys() <= declared.keys():
        seen = _with_varying_axes(root, seen)

    def tensor_spec(path: Path, _: Any) -> Any:
        field = declared.get(path, seen[path])
        dtype = tf.as_dtype(field.dtype) if field.numeric else tf.string
        if not ragged[path]:
            return tf.TensorSpec(field.shape, dtype)
        depth = max(ragged[path], *(n * (size is None) for n, size in enumerate(field.shape)))
        shape = (field.shape[0], *[None] * depth, *field.shape[depth + 1 :])
        return tf.RaggedTensorSpec(shape, dtype, depth, tf.int64)

    signature = map_leaves(tensor_spec, structure)
    if loader._remainder == "pad" and isinstance(signature, dict):
        signature[VALID] = tf.TensorSpec([None] if gives_batches(root) else [], tf.bool)
    return signature


def _declared_fields(root: Stage) -> dict[Path, Field]:
    """The spec's fields. Ranks and resumes can shorten a last batch that the spec has as full."""
    fields = {path: old for path, old in fields_of(root.spec or {}) if old.dtype is not object}
    if (batch := per_rank_batch(root)) and not batch.drop_last:
        return {path: replace(old, shape=(None, *old.shape[1:])) for path, old in fields.items()}
    return fields


def _sample(
    root: Stage, declared: dict[Path, Field]
) -> tuple[Any, dict[Path, Field], dict[Path, int]]:
    """The structure of the first batches, and each leaf's field and number of ragged axes.

    They are made by copies of the functions, and the global random generators are put back.
    """
    seen: dict[Path, list[Field]] = {}
    ragged: dict[Path, int] = {}

    def note(path: Path, leaf: Any) -> None:
        values, splits = flattened(path, leaf)
        shape = (len(splits[0]) - 1, *[None] * len(splits), *values.shape[1:]) if splits else None
        seen.setdefault(path, []).append(Field(values.dtype, shape or values.shape))
        ragged[path] = max(ragged.get(path, 0), len(splits))

    restore = saved_generators()
    try:
        for batch in islice(Dataset(cloned(root)[0]), SAMPLED_BATCHES):
            structure = map_leaves(note, batch)
            if seen.keys() <= declared.keys():
                break
    finally:
        restore()
    if not seen:
        raise UsageError("An empty dataset has no batch to go by. Give as_dataset element_spec=.")
    common = {path: reduce(_common_field, fields) for path, fields in seen.items()}
    return structure, common, ragged


def _common_field(one: Field, other: Field) -> Field:
    return Field(np.result_type(one.dtype, other.dtype), common_shape(one.shape, other.shape))


def _with_varying_axes(root: Stage, seen: dict[Path, Field]) -> dict[Path, Field]:
    """Frees the axes that may change after the sample: the rows, and the length of sequences."""
    batched = gives_batches(root)
    shapes: list[Shape] = [(None, *field.shape[batched:]) for field in seen.values()]
    if has_sequences(root, batched):
        like = [  # Arrays of these shapes that take no memory. An axis that has varied counts as 2.
            np.broadcast_to(np.empty((), field.dtype), [size or 2 for size in shape])
            for field, shape in zip(seen.values(), shapes, strict=True)
        ]
        sized: list[Shape] = [(None, *array.shape[1:]) for array in like]
        shapes = list(map(common_shape, shapes, with_any_length(sized, like)))
    return {
        path: replace(field, shape=shape[not batched :] if field.shape else ())
        for (path, field), shape in zip(seen.items(), shapes, strict=True)
    }
