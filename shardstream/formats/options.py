"""A format gets each option as the plain value that its annotation names, or not at all."""

from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any, get_args

import numpy as np

from shardstream.errors import UsageError

_WANTED: dict[Any, str] = {
    bool: "True or False",
    int: "a whole number from 0 to 2**63 - 1",
    str: "a string",
    Sequence[str]: "a string or a list of strings",
}


def checked(name: str, value: Any, annotation: Any) -> Any:
    """An annotation is one of `_WANTED`, perhaps `| None`, or Any for a format's own check."""
    kind, *others = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    if kind is Any or (value is None and NoneType in others):
        return value
    plain = value.item() if isinstance(value, np.generic) else value
    if kind == Sequence[str]:
        items = [plain] if isinstance(plain, str) else plain
        if isinstance(items, list | tuple | set) and all(isinstance(item, str) for item in items):
            return tuple(sorted(items) if isinstance(items, set) else items)
    elif type(plain) is kind and (kind is not int or 0 <= plain < 1 << 63):
        return plain
    raise UsageError(f"{name}= must be {_WANTED[kind]}, not {value!r}.")
