"""Inferring a spec from elements that are in memory."""

from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, Dense, Lists, Struct
from shardstream.blocks.spec import Field, Spec
from shardstream.blocks.values import Kind, kinds_of, numbers


def spec_of_block(block: Block) -> Spec:
    """The spec of a block's elements, read from its columns' types where that is possible."""
    if isinstance(block, Struct):
        fields = {name: spec_of_block(column) for name, column in block.fields.items()}
        return fields if block.kind is dict else tuple(fields.values())
    if isinstance(block, Dense):
        return Field(block.array.dtype, block.array.shape[1:])
    if isinstance(block, Lists) and isinstance(block.items, Dense):
        return Field(block.items.array.dtype, (None, *block.items.array.shape[1:]))
    return spec_of(block.elements())


def spec_of(values: list[Any]) -> Spec:
    """The narrowest spec that describes all of these Python values."""
    present = [value for value in values if value is not None]
    kinds = kinds_of(present)
    if len(present) == len(values):
        if kinds == {Kind.DICT}:
            names = dict.fromkeys(name for value in values for name in value)
            return {name: spec_of([value.get(name) for value in values]) for name in names}
        if kinds == {Kind.TUPLE} and len(set(map(len, values))) == 1:
            return tuple(spec_of(list(column)) for column in zip(*values, strict=True))
    return _field(present, nullable=len(present) < len(values))


def _field(values: list[Any], nullable: bool = False) -> Field:
    """Describes one field from its values, none of which is None. Unlike values give `object`."""
    if values and kinds_of(values) <= {Kind.LIST, Kind.RAGGED}:
        inner = _field([item for value in values for item in value])
        return Field(inner.dtype, (_common_size(map(len, values)), *inner.shape), nullable)
    for cls in str, bytes:
        if values and all(isinstance(value, cls) for value in values):
            return Field(cls, (), nullable)
    arrays: list[Any] = list(map(numbers, values))
    if any(array is None for array in arrays) or len({array.ndim for array in arrays}) != 1:
        return Field(object, (), nullable)
    shape = tuple(map(_common_size, zip(*(array.shape for array in arrays), strict=True)))
    return Field(np.result_type(*{array.dtype for array in arrays}), shape, nullable)


def _common_size(sizes: Any) -> int | None:
    distinct = set(sizes)
    return distinct.pop() if len(distinct) == 1 else None
