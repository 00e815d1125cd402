"""Finding the fields and sequences of a block, whether it holds columns or Python values.

Python values become columns only where they are all alike. Elsewhere `UnlikeElements` is raised and
`in_parts` tries smaller parts, so an element's result never depends on its neighbours.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import (
    Block,
    Dense,
    Indices,
    Lists,
    Mixed,
    Objects,
    Struct,
    offsets_of,
)
from shardstream.blocks.concatenate import join
from shardstream.blocks.ragged import as_lists
from shardstream.blocks.spec import Path
from shardstream.blocks.values import Kind, is_native, kind_of, kinds_of, numbers, tuple_type
from shardstream.errors import ElementError

T = TypeVar("T")


class UnlikeElements(Exception):
    """A block's elements differ in structure or type. A single element never raises this."""


def in_parts(work: Callable[[Block], T], block: Block) -> list[T]:
    """Calls `work` on the structured block, halving it for as long as its elements are unlike.

    Returns the result for each part, in order.
    """
    try:
        return [work(structured(block))]
    except UnlikeElements:
        middle = len(block) // 2
        halves = block.slice(0, middle), block.slice(middle, len(block))
    return [result for half in halves for result in in_parts(work, half)]


def unmixed(block: Block) -> tuple[list[Block], list[Indices]]:
    """Splits a block by the types in its `Mixed` columns, and gives the indices for `scatter`.

    Where the types are few, this is faster than the halving of `in_parts`.
    """
    found = (leaf for _, leaf in leaves(block) if isinstance(leaf, Mixed))
    mixed = next((leaf for leaf in found if 4 * len(leaf.columns) <= len(leaf)), None)
    if mixed is None:
        return [block], [np.arange(len(block))]
    blocks, indices = [], []
    for outer in mixed.indices:
        parts, inner = unmixed(block.take(outer))
        blocks += parts
        indices += [outer[at] for at in inner]
    return blocks, indices


def structured(block: Block, top: bool = True) -> Block:
    """Turns a block's Python dicts and tuples into `Struct`s, with a column for each field.

    Raises `UnlikeElements` if their keys differ. An opaque field below the `top` is left alone.
    """
    if isinstance(block, Struct):
        return block.each(lambda column: structured(column, top=False), len(block))
    if not isinstance(block, Objects) or (block.opaque and not top):
        return block
    values = block.values
    kinds = kinds_of(values)
    if not kinds & {Kind.DICT, Kind.TUPLE}:
        return block
    first = values[0]
    if kinds == {Kind.DICT} and all(value.keys() == first.keys() for value in values):
        keys, kind = list(first), dict
    elif kinds == {Kind.TUPLE} and len({(type(value), len(value)) for value in values}) == 1:
        keys, kind = list(range(len(first))), tuple_type(first)  # type: ignore[assignment]
    else:
        raise UnlikeElements
    columns = {k: Objects([value[k] for value in values], block.opaque, block.inputs) for k in keys}
    return structured(Struct(dict(columns), len(values), kind))


def leaves(block: Block, path: Path = ()) -> Iterator[tuple[Path, Block]]:
    """Yields every column that is not a `Struct`, with its path."""
    if not isinstance(block, Struct):
        yield path, block
        return
    for key, column in block.fields.items():
        yield from leaves(column, (*path, key))


def map_leaves(
    change: Callable[[Path, Block], Block], block: Block, count: int, path: Path = ()
) -> Block:
    """Rebuilds a block with each leaf replaced by `change(path, leaf)`, of `count` elements."""
    if not isinstance(block, Struct):
        return change(path, block)
    fields = {
        key: map_leaves(change, column, count, (*path, key)) for key, column in block.fields.items()
    }
    return Struct(fields, count, block.kind)


def sequences(leaf: Block) -> Lists | None:
    """Views a column's values as sequences along their first axis, or gives None for scalars.

    Raises `UnlikeElements` if the values differ in dtype or inner shape.
    """
    if isinstance(leaf, Dense) and leaf.array.ndim > 1:
        count, length, *inner = leaf.array.shape
        items = Dense(leaf.array.reshape(count * length, *inner), leaf.native)
        return Lists(items, np.arange(count + 1) * length)
    if not isinstance(leaf, Objects):
        return leaf if isinstance(leaf, Lists) else None
    if not kinds_of(leaf.values) & {Kind.LIST, Kind.ARRAY, Kind.RAGGED}:
        return None
    if flat := flattened(leaf.values) or _uniform_arrays(leaf):
        return flat
    rows: list[Any] = list(map(_items, leaf.values))
    if len({_item_type(row) for row in rows}) > 1:
        raise UnlikeElements
    return None if rows[0] is None else Lists(join(rows), offsets_of([*map(len, rows)]))


def flattened(values: list[Any]) -> Lists | None:
    """The fast path of `sequences` for plain lists of one type of number. None for others."""
    if (flat := _core.flatten(values)) is None:
        return None
    dtype, items, offsets = flat
    return Lists(Dense(np.frombuffer(items, dtype), True), np.frombuffer(offsets, np.int64))


def _uniform_arrays(leaf: Objects) -> Lists | None:
    """The fast path of `sequences` for numeric arrays of one dtype and inner shape, or None."""
    values = leaf.values
    if set(map(type, values)) != {np.ndarray}:
        return None
    (dtype, ndim, _), *others = {(array.dtype, array.ndim, array.shape[1:]) for array in values}
    if others or not ndim or dtype.kind not in "biufc":
        return None
    offsets = offsets_of([*map(len, values)])
    first, base, inputs = values[0], values[0].base, leaf.inputs or set()
    if id(base) not in inputs or values[-1].base is not base or not _core.are_adjacent((*values,)):
        return Lists(Dense(np.concatenate(values)), offsets)
    # Rows that a function has only reshaped still lie end to end, and need no copy.
    inputs.remove(id(base))
    start = first.ctypes.data - base.ctypes.data
    return Lists(Dense(np.ndarray((offsets[-1], *first.shape[1:]), dtype, base, start)), offsets)


def array_ids(block: Block) -> set[int]:
    """The ids of the arrays that own a block's memory, to recognise views of them later.

    NumPy makes the first array of a chain of views the `base` of all the others.
    """
    arrays = (leaf.array for _, leaf in leaves(block) if isinstance(leaf, Dense))
    bases = (array.base if isinstance(array.base, np.ndarray) else array for array in arrays)
    return {id(base) for base in bases if base.flags.c_contiguous}


def is_numeric(rows: Lists | None) -> bool:
    items = None if rows is None else rows.items
    return isinstance(items, Dense) and items.array.dtype.kind in "biufc"


def _items(value: Any) -> Block | None:
    """One sequence's items as a block, or None if the value is not a sequence."""
    kind = kind_of(type(value))
    if kind is Kind.RAGGED:
        return as_lists(value)
    if kind not in (Kind.LIST, Kind.ARRAY) or (kind is Kind.ARRAY and not value.ndim):
        return None
    array = numbers(value)
    if array is not None:
        return Dense(array, is_native(value))
    return Objects(value.tolist() if isinstance(value, np.ndarray) else list(value))


def _item_type(items: Block | None) -> Any:
    if isinstance(items, Dense):
        return items.array.dtype, items.array.shape[1:], items.native
    return type(items)


def from_batch(batch: Any, special: Callable[[Any], Block | None] | None = None) -> Block:
    """Turns a batch (arrays and lists, perhaps in dicts or tuples) into a block of its rows.

    `special` is asked first about each part, and gives its block or None.
    """
    if special and (block := special(batch)) is not None:
        return block
    kind = kind_of(type(batch))
    if kind is Kind.LIST:
        return Objects(list(batch))
    if isinstance(batch, Mapping | tuple):
        pairs = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
        fields = {key: from_batch(column, special) for key, column in pairs}
        counts = {key: len(column) for key, column in fields.items()}
        if len(set(counts.values())) != 1:
            raise ElementError(
                f"Every field needs the same number of rows, but they have {counts}."
            )
        cls = dict if isinstance(batch, Mapping) else tuple_type(batch)
        return Struct(fields, max(counts.values()), cls)
    items = _items(list(batch) if isinstance(batch, range) else batch)
    if items is None:
        raise ElementError(
            f"Expected arrays or lists with a row for each element, but got {type(batch).__name__}."
        )
    return items
