"""Options that name fields: `{"labels": -100}`, or `{"inputs.ids": 0}` for a nested one."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from shardstream.blocks.columns import Block, Lists, Nullable, Objects
from shardstream.blocks.spec import Path, dotted, label
from shardstream.blocks.structure import is_numeric, leaves, sequences
from shardstream.errors import ElementError, UnknownFieldError


def names_of(path: Path) -> list[Any]:
    """The names that reach a leaf, most specific first."""
    return [dotted(path[:depth]) for depth in range(len(path), 1, -1)] + list(path[:1])


def is_named(path: Path, names: Collection[Any]) -> bool:
    return any(name in names for name in names_of(path))


def setting(option: Any, path: Path, default: Any = None) -> Any:
    """An option's value for one leaf. An option that is not a dict holds for all."""
    if not isinstance(option, Mapping):
        return option
    return next((option[name] for name in names_of(path) if name in option), default)


def check_names(paths: Iterable[Path], *options: Any) -> None:
    """Raises if a dict or list among the options names a field that is not there."""
    paths = list(paths)
    known = {name for path in paths for name in names_of(path)}
    for option in options:
        for name in option if isinstance(option, Mapping | list) else ():
            if name not in known:
                raise UnknownFieldError.among(name, [dotted(path) for path in paths if path])


def chosen_sequences(
    block: Block, names: Collection[Any] | None, *, numeric: bool = True
) -> dict[Path, Lists]:
    """The named leaves, which must be sequences, or else all that are."""
    found = {}
    for path, leaf in leaves(block):
        if names is None:
            if isinstance(leaf, Objects) and leaf.opaque and path:
                continue
        elif not is_named(path, names):
            continue
        rows = sequences(leaf)
        if rows is not None and (is_numeric(rows) or not numeric):
            found[path] = rows
        elif names is not None:
            raise not_a_sequence(path, leaf, "sequence of numbers" if numeric else "sequence")
    return found


def not_a_sequence(path: Path, leaf: Block, wanted: str) -> ElementError:
    if isinstance(leaf, Nullable):
        return ElementError(
            f"Expected a {wanted}, but {label(path)} is null or absent in some records. "
            f"Give it a value, as in ss.open(..., defaults={{{dotted(path)!r}: []}})."
        )
    found = type(leaf.slice(0, 1).elements()[0]).__name__
    return ElementError(f"Expected a {wanted}, but {label(path)} is of type {found}.")


def common_lengths(rows: Mapping[Path, Lists], remedy: str) -> Any:
    """The lengths, which must be the same in every field."""
    (path, first), *others = rows.items()
    for other, column in others:
        differ = column.lengths != first.lengths
        if differ.any():
            at = differ.argmax()
            raise ElementError(
                f"In one element {label(path)} has length {first.lengths[at]} and {label(other)} "
                f"has length {column.lengths[at]}. {remedy}"
            )
    return first.lengths
