"""Casting a column to the dtype and shape of a `Field`.

A cast never changes a value, except by rounding a float. Anything else raises `CastError`.
"""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from shardstream.blocks.columns import (
    ABSENT,
    NULL,
    Array,
    Block,
    Dense,
    Lists,
    Nullable,
    Objects,
    Strings,
    Struct,
    offsets_of,
)
from shardstream.blocks.spec import Field, Spec

_NUMBERS = (int, float, complex, np.number, np.bool_)


class CastError(Exception):
    """Element `index` of a block cannot be cast. Callers turn this into an error for the user."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def column(values: list[Any], spec: Spec) -> Block:
    """Converts Python values to the block that a decoder would give for `spec`."""
    return cast(Objects(values), spec)


def cast(block: Block, spec: Spec) -> Block:
    """Converts a block to `spec`, field by field. Raises `CastError` for a value that won't fit."""
    if isinstance(spec, Field):
        values, states = without_nulls(block)
        if spec.nullable:
            with remapping(states == 0):
                return with_nulls(_cast_values(values, spec), states, spec)
        if spec.dtype is object:
            return _cast_values(block, spec)
        if states.any():
            raise CastError(int(states.argmax()), "it has no value, and defaults= gives none")
        return _cast_values(values, spec)
    if isinstance(spec, tuple):
        rows = block.elements()
        alike = [isinstance(row, tuple) and len(row) == len(spec) for row in rows]
        _require(alike, rows, f"is not a tuple of {len(spec)}")
        fields = {at: column([row[at] for row in rows], child) for at, child in enumerate(spec)}
        return Struct(dict(fields), len(rows), tuple)
    block = as_struct(block, list(spec))
    return Struct({name: cast(block.fields[name], spec[name]) for name in spec}, len(block))


def as_struct(block: Block, names: list[Any]) -> Struct:
    """Splits a block of dicts into a column for each of `names`. A missing key is marked absent."""
    if isinstance(block, Struct) and block.kind is dict:
        absent = Nullable(Objects([None] * len(block)), np.full(len(block), ABSENT, np.uint8))
        return Struct({name: block.fields.get(name, absent) for name in names}, len(block))
    dicts = block.elements()
    _require([isinstance(value, dict | None) for value in dicts], dicts, "is not a dict")
    fields: dict[Any, Block] = {}
    for name in names:
        values = [(value or {}).get(name) for value in dicts]
        absent_at = np.array([name not in (value or {}) for value in dicts], bool)
        null_at = np.array([value is None for value in values], bool)
        states = np.where(absent_at, ABSENT, null_at * NULL).astype(np.uint8)
        fields[name] = Nullable(Objects(values), states)
    return Struct(fields, len(dicts))


def without_nulls(block: Block) -> tuple[Block, Array]:
    """The values that are present, and each element's state: 0 if present, else NULL or ABSENT."""
    states = np.zeros(len(block), np.uint8)
    if isinstance(block, Nullable):
        states, block = block.states, block.values
    elif isinstance(block, Objects):
        states[[value is None for value in block.values]] = NULL
    return block.take(np.flatnonzero(states == 0)) if states.any() else block, states


def with_nulls(values: Block, states: Array, field: Field) -> Block:
    """The reverse of `without_nulls`: spreads `values` over the elements whose state is 0."""
    if not len(values) and len(states):
        values = _placeholder(field)
    indices = np.maximum(np.cumsum(states == 0) - 1, 0)
    return Nullable(values.take(indices) if states.any() else values, states)


@contextmanager
def remapping(counts: Array) -> Iterator[None]:
    """Translates the index of a `CastError` from an inner block back to the caller's block.

    Element i of the caller's block gave `counts[i]` elements to the inner one: the items of its
    list, say, or none if it is null.
    """
    try:
        yield
    except CastError as error:
        error.index = int(counts.cumsum().searchsorted(error.index, "right"))
        raise


def _placeholder(field: Field) -> Block:
    """A column of one arbitrary value of `field`, to stand under nulls."""
    if isinstance(field.dtype, np.dtype):
        value: Any = np.zeros([size or 0 for size in field.shape], field.dtype)[()]
    else:
        value = field.dtype()
        for size in reversed(field.shape):
            value = [value] * (size or 0)
    return _cast_values(Objects([value]), field)


def _cast_values(block: Block, field: Field) -> Block:
    """Casts a column that has no nulls, one axis of `field.shape` at a time."""
    if field.dtype is object:
        return Objects(block.elements(), opaque=True)
    if not field.shape:
        return _cast_scalars(block, field)
    lists, size = _as_lists(block), field.shape[0]
    if size is not None:
        _require(lists.lengths == size, lists, f"does not have {size} values")
    with remapping(lists.lengths):
        items = _cast_values(lists.items, replace(field, shape=field.shape[1:]))
    if size is None or not isinstance(items, Dense):
        return Lists(items, lists.offsets)
    return Dense(items.array.reshape(len(lists), size, *items.array.shape[1:]), items.native)


def _as_lists(block: Block) -> Lists:
    """Views each element as a list. A scalar becomes a list of one, as it is in a TFRecord."""
    if isinstance(block, Lists):
        return block
    if isinstance(block, Dense) and block.array.ndim > 1:
        count, size, *rest = block.array.shape
        items = Dense(block.array.reshape(count * size, *rest), block.native)
        return Lists(items, np.arange(count + 1) * size)
    if isinstance(block, Dense | Strings):
        return Lists(block, np.arange(len(block) + 1))
    sequences = (list, tuple, np.ndarray)
    rows = [row if isinstance(row, sequences) else [row] for row in block.elements()]
    lengths = np.array([len(row) for row in rows], np.int64)
    return Lists(Objects([item for row in rows for item in row]), offsets_of(lengths))


def _cast_scalars(block: Block, field: Field) -> Block:
    """Casts a column to a field without axes. A list of exactly one value counts as that value."""
    if isinstance(block, Lists) or (isinstance(block, Dense) and block.array.ndim > 1):
        lists = _as_lists(block)
        _require(lists.lengths == 1, lists, "is not one value")
        return _cast_scalars(lists.items, field)
    dtype = field.dtype
    if not isinstance(dtype, np.dtype):
        return _cast_strings(block, text=dtype is str)
    if isinstance(block, Dense) and block.array.dtype == dtype:
        return block
    if isinstance(block, Dense) and block.array.dtype.kind in "biuf" and field.numeric:
        converted, kept = _cast_numbers(block.array, dtype)
        _require(kept, block, f"does not fit {dtype}")
        return Dense(converted)
    values = block.elements()
    array = np.zeros(len(values), dtype)
    _require([_store(array, i, v) for i, v in enumerate(values)], values, f"does not fit {dtype}")
    return Dense(array)


def _cast_numbers(array: Array, dtype: "np.dtype[Any]") -> tuple[Array, Array]:
    """The numbers as `dtype`, and a mask of those whose value survived."""
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if array.dtype.kind in "iu" and dtype.kind in "iu":
            limits = np.iinfo(dtype)
            if limits.min <= int(array.min(initial=0)) <= int(array.max(initial=0)) <= limits.max:
                return converted, np.ones(1, bool)
        if array.dtype.kind == "f" and dtype.kind in "fc":
            return converted, np.isfinite(converted) == np.isfinite(array)
        # Both tests are needed: comparing may round the values, and an integer that overflowed
        # may overflow back to where it began.
        return converted, (converted == array) & (converted.real.astype(array.dtype) == array)


def _store(array: Array, index: int, value: Any) -> bool:
    """Sets `array[index]` to `value`, and returns whether the value survived."""
    if isinstance(value, _NUMBERS) != (array.dtype.kind in "biufc"):
        return False
    try:
        with np.errstate(all="ignore"):
            array[index] = value
    except (ValueError, TypeError, OverflowError):
        return False
    if isinstance(value, float | np.floating) and array.dtype.kind in "fc":
        return bool(np.isfinite(array[index]) == np.isfinite(value))
    return bool(array[index].item() == (value.item() if isinstance(value, np.generic) else value))


def _cast_strings(block: Block, text: bool) -> Block:
    """Casts a column to `str` if `text`, and else to `bytes`."""
    if isinstance(block, Strings) and (block.text or not text):
        return replace(block, text=text)
    values = block.elements()
    _require([isinstance(value, str | bytes) for value in values], values, "is not a string")
    if text:
        _require([isinstance(v, str) or _is_utf8(v) for v in values], values, "is not UTF-8")
    parts = [v.encode(errors="surrogatepass") if isinstance(v, str) else v for v in values]
    offsets = offsets_of(np.array([len(part) for part in parts], np.int64))
    return Strings(np.frombuffer(bytearray().join(parts), np.uint8), offsets, text)


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _require(good: Array | list[bool], values: Block | list[Any], problem: str) -> None:
    """Raises `CastError` for the first of `values` that is not `good`."""
    if not np.all(good):
        index = int(np.argmin(good))
        value = values[index] if isinstance(values, list) else values.elements()[index]
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        raise CastError(index, f"{reprlib.repr(value)} {problem}")
