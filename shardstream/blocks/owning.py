"""Copies of Python values, so that changing one element never changes another, or its source.

Dicts, lists, tuples and NumPy arrays are copied. Other objects are passed on as they are.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from shardstream.blocks.columns import Block, Lists, Nullable, Objects, Struct
from shardstream.blocks.ragged import Ragged

T = TypeVar("T")

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def owned(value: Any) -> Any:
    cls = type(value)
    if cls in _ATOMS:
        return value
    if cls is dict:
        return {key: item if type(item) in _ATOMS else owned(item) for key, item in value.items()}
    if cls is list:
        return value.copy() if _ATOMS.issuperset(map(type, value)) else list(map(owned, value))
    if cls is np.ndarray:
        return value.copy("K")
    if cls is Ragged:
        return Ragged(owned(value.values), owned(value.offsets))
    if isinstance(value, tuple) and (cls is tuple or hasattr(cls, "_make")):
        return getattr(cls, "_make", tuple)(map(owned, value))
    return value


def unshared(block: Block) -> Block:
    """Completes the copy that `take` began, which leaves Python values shared."""
    match block:
        case Objects(values, opaque):
            return Objects(owned(values), opaque)
        case Lists(items, offsets):
            return Lists(unshared(items), offsets)
        case Nullable(values, states):
            return Nullable(unshared(values), states)
        case Struct():
            return block.each(unshared, len(block))
    return block


class Keeper:
    """Keeps a function's results, by copying them if it fills one buffer again and again.

    Copying always would halve the speed of large results, so the first two decide.
    """

    def __init__(self) -> None:
        self._first: list[Any] = []
        self._reuses: bool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Keeper, ()

    def keep(self, result: T) -> T:
        if self._reuses is False:
            return result
        if self._reuses is None:
            if self._first:
                self._reuses = _overlap(self._first.pop(), result)
            else:
                self._first.append(result)
        kept: T = owned(result)
        return kept


def _overlap(first: Any, second: Any) -> bool:
    return not set(_places(first)).isdisjoint(_places(second))


def _places(value: Any) -> Iterator[int]:
    """The addresses of the value's containers, and of the ends of its arrays' memory."""
    if isinstance(value, np.ndarray):
        yield from (value.ctypes.data, value.ctypes.data + value.nbytes - 1)
    elif isinstance(value, Ragged):
        yield from _places(value.values)
    elif isinstance(value, dict | list | tuple):
        if not isinstance(value, tuple):
            yield id(value)
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in _ATOMS:
                yield from _places(item)
