"""Copies of Python values, so that changing one element never changes another, or its source.

Dicts, lists, tuples and NumPy arrays are copied. Other objects are passed on as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Block, Lists, Nullable, Objects, Struct
from shardstream.blocks.mixed import Mixed
from shardstream.blocks.ragged import Ragged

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
        case Mixed():
            return Mixed(list(map(unshared, block.columns)), block.order)
        case Objects(values, opaque):
            return Objects(owned(values), opaque)
        case Lists(items, offsets):
            return Lists(unshared(items), offsets)
        case Nullable(values, states):
            return Nullable(unshared(values), states)
        case Struct():
            return block.each(unshared, len(block))
    return block


def keeper(inputs: set[int]) -> Callable[[Any], Any]:
    """Copies a function's result unless it is new, or made of the arrays with these ids.

    So a function may fill one buffer again and again, or look its results up.
    """
    return partial(_core.kept, np.ndarray, owned, inputs)
