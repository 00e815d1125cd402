"""Storing the attributes of a user's `ss.Format`, and making an instance of them again.

Each is stored as a Python literal. Unlike MessagePack, that tells a tuple from a list.
"""

import ast
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from shardstream.errors import UsageError
from shardstream.plugins import Format


def attributes_of(instance: Format) -> dict[str, str]:
    """The instance's attributes as literals, apart from what a `cached_property` has computed."""
    cls, stored = type(instance), {}
    state: Any = object.__getstate__(instance) or {}
    values = (state[0] or {}) | state[1] if isinstance(state, tuple) else state  # With __slots__.
    for name, value in sorted(values.items()):
        if isinstance(getattr(cls, name, None), cached_property):
            continue
        try:
            stored[name] = _literal(value)
        except (TypeError, RecursionError) as error:
            raise UsageError(
                f"The attribute {name!r} of {cls.__name__} cannot be stored in a manifest: {error}"
                ". Keep to None, bools, numbers, str and bytes, and lists, tuples, sets and dicts "
                "of them. Make anything else from those in a functools.cached_property."
            ) from None
    return stored


def restore(cls: type[Format], attributes: Mapping[str, str]) -> Format:
    """An instance with these attributes. Any that a later version has added get their defaults."""
    try:
        instance = cls()
    except TypeError:  # It needs arguments.
        instance = cls.__new__(cls)
    for name, literal in attributes.items():
        object.__setattr__(instance, name, ast.literal_eval(literal))
    return instance


def _literal(value: Any) -> str:
    """The text that `ast.literal_eval` turns into `value`, which is the same in every process."""
    cls = type(value)
    if value is None or cls in (bool, int, str, bytes):
        return repr(value)
    if cls is float and not math.isnan(value):
        return repr(value).replace("inf", "1e999")
    if cls is dict:
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    if cls is set:
        return "{" + ", ".join(sorted(map(_literal, value))) + "}" if value else "set()"
    if cls is list:
        return "[" + ", ".join(map(_literal, value)) + "]"
    if cls is tuple:
        return "(" + ", ".join(map(_literal, value)) + "," * (len(value) == 1) + ")"
    raise TypeError(f"it holds {'NaN' if cls is float else f'a {cls.__name__}'}")
