"""Annotations for the copies of a user's functions and classes.

From Python 3.14 on, annotations are computed when they are first read, by a hidden function named
`__annotate__`. So reading them may raise, as for a name that is imported only for type checkers.
The hidden function cannot stand in for them in a copy, since it holds its class's whole namespace.
"""

import sys
from types import FunctionType
from typing import Any

DEFERRED = sys.version_info >= (3, 14)
"""Whether this Python computes annotations when they are first read."""


def annotations_of(value: FunctionType | type) -> dict[str, Any]:
    """A function's or class's annotations, or their text if they cannot be computed."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        try:
            return get_annotations(value)
        except Exception:  # An annotation is any expression.
            return get_annotations(value, format=Format.STRING)
    return value.__annotations__


def with_computed_annotations(function: FunctionType) -> FunctionType:
    """A shallow copy of a function, whose annotations can be read without an error."""
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in "name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict":
        setattr(copy, f"__{name}__", getattr(function, f"__{name}__"))
    copy.__annotations__ = annotations_of(function)
    return copy
