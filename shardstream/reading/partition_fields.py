"""Adding the values in `key=value` folder names to the records of the files below them."""

from dataclasses import replace
from typing import Any

import numpy as np

from shardstream.blocks.columns import NULL, Block, Dense, Objects, Struct
from shardstream.blocks.spec import Field, Spec
from shardstream.manifest.manifest import StoredManifest
from shardstream.reading.casting import column, with_nulls


def partition_fields(manifest: StoredManifest) -> dict[str, Field]:
    """The fields that come from folder names. Only records that are dicts can have any.

    If the files store a field of the same name, the folders' values replace it, as in pyarrow, but
    only if every file has a value and its type can hold them all. For records whose fields are not
    known, see `fill_objects`.
    """
    if not manifest.partition_values or not isinstance(stored := manifest.spec, dict):
        return {}
    fields = {}
    for name, values in manifest.partition_values.items():
        integers = any(isinstance(value, int) for value in values)
        field = Field(np.dtype(np.int32) if integers else str, nullable=None in values)
        if name not in stored:
            fields[name] = field
        elif isinstance(own := stored[name], Field) and _can_hold(own, field):
            fields[name] = replace(field, dtype=own.dtype)
    return fields


def _can_hold(own: Field, partition: Field) -> bool:
    dtypes = (str,) if partition.dtype is str else (np.dtype(np.int32), np.dtype(np.int64))
    return not (own.shape or partition.nullable) and own.dtype in dtypes


def with_partitions(stored: Spec, fields: dict[str, Field]) -> Spec:
    return {**stored, **fields} if fields and isinstance(stored, dict) else stored


def fills_objects(manifest: StoredManifest) -> bool:
    """Whether there are partitions, and the records are Python objects that may be dicts."""
    if not manifest.partition_values or not isinstance(stored := manifest.spec, Field):
        return False
    return stored.dtype is object


def fill_objects(block: Block, columns: dict[str, Block], spec: Spec) -> Block:
    """Gives each dict in `block` the values in `columns` that it lacks, or for which it has None.

    If `spec` is a dict, the result has just those fields.
    """
    elements = block.elements()
    for name, values in columns.items():
        for element, value in zip(elements, values.elements(), strict=True):
            if isinstance(element, dict) and element.get(name) is None:
                element[name] = value
    if not isinstance(spec, dict):
        return Objects(elements)
    return Struct({name: Objects([one[name] for one in elements]) for name in spec}, len(elements))


def values_block(values: list[Any], field: Field) -> Block:
    """A partition's distinct values as a column, from which each record's value is taken."""
    if field.dtype is str:
        return column(values, field)
    numbers = Dense(np.array([value for value in values if value is not None], field.dtype), True)
    states = np.array([NULL * (value is None) for value in values], np.uint8)
    return with_nulls(numbers, states, field) if field.nullable else numbers
