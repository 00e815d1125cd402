"""Finding the fields and sequences of a block, whether it holds columns or Python values.

Python values become columns only where they are all alike. Elsewhere `Unlike` is raised and
`in_parts` tries smaller parts, so an element fares the same whatever its neighbours are.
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
    Objects,
    Struct,
    offsets_of,
)
from shardstream.blocks.joining import join
from shardstream.blocks.mixed import Mixed
from shardstream.blocks.ragged import as_lists
from shardstream.blocks.spec import Path
from shardstream.blocks.values import Kind, is_native, kind_of, kinds_of, numbers, tuple_type
from shardstream.errors import ElementError

T = TypeVar("T")


class Unlike(Exception):
    """The elements of a block differ in form. A single element never raises it."""


def in_parts(work: Callable[[Block], T], block: Block) -> list[T]:
    """`work` on the block, with its fields found, or else on runs of like elements in turn."""
    try:
        return [work(structured(block))]
    except Unlike:
        middle = len(block) // 2
        halves = block.slice(0, middle), block.slice(middle, len(block))
    return [result for half in halves for result in in_parts(work, half)]


def unmixed(block: Block) -> tuple[list[Block], list[Indices]]:
    """The block split by form, with places for `scatter`. If forms are few, that beats halving."""
    found = (leaf for _, leaf in leaves(block) if isinstance(leaf, Mixed))
    mixed = next((leaf for leaf in found if 4 * len(leaf.columns) <= len(leaf)), None)
    if mixed is None:
        return [block], [np.arange(len(block))]
    blocks, places = [], []
    for outer in mixed.places:
        parts, inner = unmixed(block.take(outer))
        blocks += parts
        places += [outer[at] for at in inner]
    return blocks, places


def structured(block: Block, top: bool = True) -> Block:
    """The block with its dicts and tuples as `Struct`s."""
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
        raise Unlike
    columns = {k: Objects([value[k] for value in values], block.opaque, block.inputs) for k in keys}
    return structured(Struct(dict(columns), len(values), kind))


def leaves(block: Block, path: Path = ()) -> Iterator[tuple[Path, Block]]:
    if not isinstance(block, Struct):
        yield path, block
        return
    for key, column in block.fields.items():
        yield from leaves(column, (*path, key))


def map_leaves(
    change: Callable[[Path, Block], Block], block: Block, count: int, path: Path = ()
) -> Block:
    """The same structure over new leaves, which have `count` elements."""
    if not isinstance(block, Struct):
        return change(path, block)
    fields = {
        key: map_leaves(change, column, count, (*path, key)) for key, column in block.fields.items()
    }
    return Struct(fields, count, block.kind)


def sequences(leaf: Block) -> Lists | None:
    """The leaf's values as sequences along their first axis, or None if they have none."""
    if isinstance(leaf, Dense) and leaf.array.ndim > 1:
        count, length, *inner = leaf.array.shape
        items = Dense(leaf.array.reshape(count * length, *inner), leaf.native)
        return Lists(items, np.arange(count + 1) * length)
    if not isinstance(leaf, Objects):
        return leaf if isinstance(leaf, Lists) else None
    if not kinds_of(leaf.values) & {Kind.LIST, Kind.ARRAY, Kind.RAGGED}:
        return None
    if flat := flattened(leaf.values) or _like_arrays(leaf):
        return flat
    rows: list[Any] = list(map(_items, leaf.values))
    if len({_form(row) for row in rows}) > 1:
        raise Unlike
    return None if rows[0] is None else Lists(join(rows), offsets_of([*map(len, rows)]))


def flattened(values: list[Any]) -> Lists | None:
    """The quick way for plain lists of one type of number."""
    if (flat := _core.flatten(values)) is None:
        return None
    dtype, items, offsets = flat
    return Lists(Dense(np.frombuffer(items, dtype), True), np.frombuffer(offsets, np.int64))


def _like_arrays(leaf: Objects) -> Lists | None:
    """The quick way for numeric arrays of one dtype and inner shape."""
    values = leaf.values
    if set(map(type, values)) != {np.ndarray}:
        return None
    (dtype, ndim, _), *others = {(array.dtype, array.ndim, array.shape[1:]) for array in values}
    if others or not ndim or dtype.kind not in "biufc":
        return None
    offsets = offsets_of([*map(len, values)])
    first, base, inputs = values[0], values[0].base, leaf.inputs or set()
    if id(base) not in inputs or values[-1].base is not base or not _core.adjoin((*values,)):
        return Lists(Dense(np.concatenate(values)), offsets)
    # Rows that a function has only reshaped still lie end to end, and need no copy.
    inputs.remove(id(base))
    start = first.ctypes.data - base.ctypes.data
    return Lists(Dense(np.ndarray((offsets[-1], *first.shape[1:]), dtype, base, start)), offsets)


def array_ids(block: Block) -> set[int]:
    """For `Objects.inputs`. NumPy makes the first array of a chain of views the base of all."""
    arrays = (leaf.array for _, leaf in leaves(block) if isinstance(leaf, Dense))
    bases = (array.base if isinstance(array.base, np.ndarray) else array for array in arrays)
    return {id(base) for base in bases if base.flags.c_contiguous}


def is_numeric(rows: Lists | None) -> bool:
    items = None if rows is None else rows.items
    return isinstance(items, Dense) and items.array.dtype.kind in "biufc"


def _items(value: Any) -> Block | None:
    kind = kind_of(type(value))
    if kind is Kind.RAGGED:
        return as_lists(value)
    if kind not in (Kind.LIST, Kind.ARRAY) or (kind is Kind.ARRAY and not value.ndim):
        return None
    array = numbers(value)
    if array is not None:
        return Dense(array, is_native(value))
    return Objects(value.tolist() if isinstance(value, np.ndarray) else list(value))


def _form(items: Block | None) -> Any:
    if isinstance(items, Dense):
        return items.array.dtype, items.array.shape[1:], items.native
    return type(items)


def from_batch(batch: Any) -> Block:
    """The elements that lie along the first axis of a structure of arrays and lists."""
    kind = kind_of(type(batch))
    if kind is Kind.LIST:
        return Objects(list(batch))
    if isinstance(batch, Mapping | tuple):
        pairs = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
        fields = {key: from_batch(column) for key, column in pairs}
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
