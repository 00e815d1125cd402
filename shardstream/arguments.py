"""Checks on the arguments of public calls, so that a mistake is reported where it is made.

Each check returns the value in its normal form, or raises a UsageError that names the argument.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from shardstream.errors import UsageError

T = TypeVar("T")


def whole(name: str, value: Any, least: int | None = 1) -> int:
    """The value as an int, which must be at least `least` if that is given. A bool is refused."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and value < least:
        raise UsageError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def whole_or_none(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else whole(name, value, least)


def worker_count(value: Any) -> int | str:
    """The `workers=` argument: "auto", or a whole number from 0."""
    return "auto" if value == "auto" else whole("workers", value, 0)


def one_of(name: str, value: T, *choices: Any) -> T:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def function(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise UsageError(f"{name} needs a function, not {value!r}.")
    checked: Callable[..., Any] = value
    return checked


def field_names(value: Any) -> list[Any] | None:
    """A list of field names, from one name or several. None stays None."""
    if not isinstance(value, int | Iterable | None):
        raise UsageError(f"Expected the name of a field, or a list of names, not {value!r}.")
    return None if value is None else [value] if isinstance(value, str | int) else list(value)
