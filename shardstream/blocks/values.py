"""Classifying a user's Python values, and converting them to arrays without changing them.

Each answer depends on the value alone, never on the other elements of its block.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import cache
from typing import Any

import numpy as np

from shardstream.blocks.columns import Array
from shardstream.blocks.ragged import Ragged
from shardstream.errors import ElementError


class Kind(Enum):
    """How a value is treated in a batch. Text, bytes, None and unknown objects are `OTHER`."""

    DICT = auto()
    TUPLE = auto()
    LIST = auto()
    ARRAY = auto()
    RAGGED = auto()
    NUMBER = auto()
    OTHER = auto()


def _kind_of(cls: type) -> Kind:
    if issubclass(cls, str | bytes):
        return Kind.OTHER
    if issubclass(cls, int | float | complex | np.generic):
        return Kind.NUMBER
    if hasattr(cls, "__array__") and hasattr(cls, "dtype"):  # Frameworks' tensors too.
        return Kind.ARRAY
    bases = {Mapping: Kind.DICT, tuple: Kind.TUPLE, list: Kind.LIST, Ragged: Kind.RAGGED}
    return next((kind for base, kind in bases.items() if issubclass(cls, base)), Kind.OTHER)


kind_of: Callable[[type], Kind] = cache(_kind_of)


def kinds_of(values: list[Any]) -> set[Kind]:
    return set(map(kind_of, set(map(type, values))))


def tuple_type(value: Any) -> type:
    """The class of a named tuple, or plain `tuple` for any other."""
    return type(value) if hasattr(value, "_make") else tuple


def numbers(value: Any) -> Array | None:
    """Converts a number, an array or an evenly nested list to an array.

    Returns None if the value is not numeric, or if converting would round an integer.
    """
    if not isinstance(value, list):
        if kind_of(type(value)) not in (Kind.ARRAY, Kind.NUMBER):
            return None
        try:
            array = np.asarray(value)
        except TypeError:  # A tensor of a dtype that NumPy lacks.
            return None
        return None if array.dtype.kind in "OSUT" else array
    if not value:
        return np.empty(0, np.int64)
    if kinds_of(value) == {Kind.NUMBER}:
        array = np.array(value)
        rounded = array.dtype.kind == "f" and any(
            type(item) is int and item != int(held) for item, held in zip(value, array, strict=True)
        )
        return None if rounded or array.dtype.kind == "O" else array
    rows = all_numbers(value)
    if not rows or len({row.shape for row in rows}) > 1:
        return None
    return np.stack(rows, dtype=common_dtype(rows), casting="unsafe")


def all_numbers(values: list[Any]) -> list[Array] | None:
    """Converts each value with `numbers`, or returns None if any cannot be converted."""
    arrays = []
    for value in values:
        if (array := numbers(value)) is None:
            return None
        arrays.append(array)
    return arrays


def common_dtype(arrays: list[Array]) -> "np.dtype[Any]":
    """A dtype for all the arrays' values.

    It is NumPy's choice, except for uint64 beside signed integers, which NumPy would round to
    floats.
    """
    dtypes = {array.dtype for array in arrays}
    common = np.result_type(*dtypes)
    if common.kind != "f" or any(dtype.kind == "f" for dtype in dtypes):
        return common
    if max(int(array.max(initial=0)) for array in arrays) < 1 << 63:
        return np.dtype(np.int64)
    if min(int(array.min(initial=0)) for array in arrays) < 0:
        raise ElementError("No dtype holds both negative integers and those of 2**63 or more.")
    return np.dtype(np.uint64)


def concatenated(arrays: list[Array]) -> Array:
    """Concatenates arrays in their `common_dtype`."""
    return np.concatenate(arrays, dtype=common_dtype(arrays), casting="unsafe")


def is_native(value: Any) -> bool:
    """Whether a numeric value is made of Python's own lists and numbers."""
    while isinstance(value, list) and value:
        value = value[0]
    return type(value) in (list, int, float, bool)
