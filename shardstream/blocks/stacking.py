"""Stacking elements into the batches that a user sees: arrays, in the elements' structure."""

from collections.abc import Collection
from itertools import chain, pairwise
from typing import Any

import numpy as np

from shardstream.blocks.columns import (
    Allocate,
    Array,
    Block,
    Dense,
    Indices,
    Lists,
    Mixed,
    Objects,
    Struct,
    offsets_of,
)
from shardstream.blocks.ragged import Ragged
from shardstream.blocks.spec import Path, label
from shardstream.blocks.structure import flattened, map_leaves
from shardstream.blocks.values import (
    Kind,
    all_numbers,
    common_dtype,
    concatenated,
    kinds_of,
    numbers,
)
from shardstream.errors import ElementError


def stack_batch(
    block: Block, ragged: bool = False, allocate: Allocate = np.empty, path: Path = ()
) -> Any:
    """Makes one batch of all the block's elements. See `stack_batches`."""
    return stack_batches(block, np.array([0, len(block)]), ragged, allocate, path).elements()[0]


def stack_batches(
    block: Block,
    offsets: Indices,
    ragged: bool = False,
    allocate: Allocate = np.empty,
    path: Path = (),
) -> Block:
    """Makes a block whose element k is the batch of `block[offsets[k]:offsets[k + 1]]`.

    With `ragged`, sequences that are not known to have one shape become `Ragged`. Without it, they
    are stacked, and raise if their shapes differ. `path` locates the block in its element.
    """

    def stack_column(path: Path, column: Block) -> Block:
        spans = pairwise(offsets.tolist())
        if isinstance(column, Dense):
            return Lists(Dense(column.array, native=column.array.dtype.kind in "SU"), offsets)
        if isinstance(column, Lists) and isinstance(column.items, Dense):
            return Objects([_stack_rows(column.slice(*span), path, ragged) for span in spans])
        if isinstance(column, Mixed):
            return Objects([_stack_mixed(column.slice(*s), path, ragged, allocate) for s in spans])
        if isinstance(column, Objects) and not column.opaque:
            groups = (column.values[start:stop] for start, stop in spans)
            return Objects([_stack_values(group, path, ragged, allocate) for group in groups])
        return Lists(column, offsets)

    return map_leaves(stack_column, block, len(offsets) - 1, path)


def _stack_mixed(block: Block, path: Path, ragged: bool, allocate: Allocate) -> Any:
    """Stacks a slice of a `Mixed` column, which is a typed column again if it has only one type."""
    if not isinstance(block, Mixed):
        return stack_batch(block, ragged, allocate, path)
    fixed = {field for field, _ in _fixed_shapes(block, path)}
    return _stack_values(block.values, path, ragged, allocate, fixed)


def _stack_rows(rows: Lists, path: Path, ragged: bool) -> Any:
    """Stacks sequences that already lie end to end in one array, without a copy."""
    assert isinstance(rows.items, Dense)
    values, lengths = rows.items.array, rows.lengths
    if values.dtype.kind in "SU":
        return Lists(Dense(values, native=True), rows.offsets).elements()
    if ragged:
        return Ragged(values, rows.offsets)
    if lengths.min() != lengths.max():
        raise _uneven(path, f"lengths from {lengths.min()} to {lengths.max()}")
    return values.reshape(len(rows), lengths[0], *values.shape[1:])


def _stack_values(
    values: list[Any], path: Path, ragged: bool, allocate: Allocate, fixed: Collection[Path] = ()
) -> Any:
    """Stacks Python values, field by field. What is not numeric stays a list.

    The fields in `fixed` are known to have one shape, so they never become `Ragged`.
    """

    def stack_field(key: Any, column: list[Any]) -> Any:
        return _stack_values(column, (*path, key), ragged, allocate, fixed)

    kinds = kinds_of(values)
    if kinds == {Kind.DICT}:
        keys = dict.fromkeys(chain.from_iterable(values))
        return {key: stack_field(key, [value.get(key) for value in values]) for key in keys}
    if kinds == {Kind.TUPLE} and len(set(map(len, values))) == 1:
        columns = enumerate(zip(*values, strict=True))
        fields = [stack_field(index, list(column)) for index, column in columns]
        return getattr(type(values[0]), "_make", tuple)(fields)
    if kinds == {Kind.NUMBER}:
        array = numbers(values)
        return values if array is None else array
    if kinds == {Kind.LIST} and (rows := flattened(values)):
        return _stack_rows(rows, path, ragged and path not in fixed)
    if arrays := all_numbers(values):
        return _stack_arrays(arrays, path, ragged and path not in fixed, allocate)
    return [_plain(value) for value in values] if Kind.ARRAY in kinds else values


def _stack_arrays(arrays: list[Array], path: Path, ragged: bool, allocate: Allocate) -> Any:
    """Copies separate arrays into one. With `ragged`, unequal inner shapes stay a list."""
    # An empty list has no dtype or inner shape of its own, so it must not affect the result's.
    typed = [array for array in arrays if array.shape != (0,)] or arrays
    shapes = {array.shape for array in arrays}
    if ragged and () not in shapes:
        if len({array.shape[1:] for array in typed}) > 1:
            return arrays
        return Ragged(concatenated(typed), offsets_of([*map(len, arrays)]))
    if len(shapes) > 1:
        raise _uneven(path, f"the shapes {min(shapes)} and {max(shapes)}")
    out = allocate((len(arrays), *arrays[0].shape), common_dtype(typed))
    for row, array in enumerate(arrays):
        out[row] = array
    return out


def _fixed_shapes(block: Block, path: Path) -> set[tuple[Path, tuple[int, ...]]]:
    """The path and shape of each field that is `Dense`, with that shape, in every column."""
    if isinstance(block, Mixed):
        return set.intersection(*(_fixed_shapes(column, path) for column in block.columns))
    if isinstance(block, Struct):
        return set().union(
            *(_fixed_shapes(column, (*path, key)) for key, column in block.fields.items())
        )
    return {(path, block.array.shape[1:])} if isinstance(block, Dense) else set()


def _plain(value: Any) -> Any:
    """Turns an array of text or objects into a list, and leaves any other value as it is."""
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "OSUT" else value


def _uneven(path: Path, found: str) -> ElementError:
    return ElementError(
        f"Cannot stack {label(path)}, which has {found} in one batch. Use pad(length) before "
        "batch, padded_batch(size), or batch(size, ragged=True)."
    )
