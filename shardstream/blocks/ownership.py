"""Copies of Python values, so that changing one element never changes another, or its source.

Dicts, lists, tuples and NumPy arrays are copied. Other objects are passed on as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Block, Lists, Mixed, Nullable, Objects, Struct
from shardstream.blocks.ragged import Ragged

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def copy_value(value: Any) -> Any:
    """Copies a value's dicts, lists, tuples and arrays, at every depth."""
    cls = type(value)
    if cls in _ATOMS:
        return value
    if cls is dict:
        return {
            key: item if type(item) in _ATOMS else copy_value(item) for key, item in value.items()
        }
    if cls is list:
        return value.copy() if _ATOMS.issuperset(map(type, value)) else list(map(copy_value, value))
    if cls is np.ndarray:
        return value.copy("K")
    if cls is Ragged:
        return Ragged(copy_value(value.values), copy_value(value.offsets))
    if isinstance(value, tuple) and (cls is tuple or hasattr(cls, "_make")):
        return getattr(cls, "_make", tuple)(map(copy_value, value))
    return value


def copy_objects(block: Block) -> Block:
    """Copies the Python values in a block. `Block.take` copies only arrays, and shares these."""
    match block:
        case Mixed():
            return Mixed(list(map(copy_objects, block.columns)), block.order)
        case Objects(values, opaque):
            return Objects(copy_value(values), opaque)
        case Lists(items, offsets):
            return Lists(copy_objects(items), offsets)
        case Nullable(values, states):
            return Nullable(copy_objects(values), states)
        case Struct():
            return block.each(copy_objects, len(block))
    return block


def owning_caller(inputs: set[int]) -> Callable[[Callable[[Any], Any], Any], Any]:
    """Returns `call(fn, argument)`, which gives a result of `fn` that nothing else can change.

    The result is copied unless it is new, or made of views of the arrays whose ids are in `inputs`.
    So a user's function may fill one buffer again and again, or return entries of a table.
    """
    return partial(_core.call_and_own, np.ndarray, copy_value, inputs)
