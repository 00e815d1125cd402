"""Checks on what callers pass, so that a mistake is named where it is made."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from shardstream.errors import UsageError

T = TypeVar("T")


def whole(name: str, value: Any, least: int | None = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and value < least:
        raise UsageError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def whole_or_none(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else whole(name, value, least)


def whole_by_field(name: str, value: Any) -> int | dict[Any, int]:
    if isinstance(value, Mapping):
        return {field: whole(f"{name}[{field!r}]", number) for field, number in value.items()}
    return whole(name, value)


def worker_count(value: Any) -> int | str:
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
    """One name, several, or None."""
    if not isinstance(value, int | Iterable | None):
        raise UsageError(f"Expected the name of a field, or a list of names, not {value!r}.")
    return None if value is None else [value] if isinstance(value, str | int) else list(value)
