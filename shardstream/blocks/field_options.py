"""Options that name fields: `{"labels": -100}`, or `{"inputs.ids": 0}` for a nested one."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from shardstream.blocks.columns import Block, Lists, Nullable, Objects
from shardstream.blocks.spec import Path, dotted, label
from shardstream.blocks.structure import is_numeric, leaves, sequences
from shardstream.errors import ElementError, UnknownFieldError


def names_of(path: Path) -> list[Any]:
    """The names by which an option can refer to a field, most specific first: "a.b", "a"."""
    return [dotted(path[:depth]) for depth in range(len(path), 1, -1)] + list(path[:1])


def is_named(path: Path, names: Collection[Any]) -> bool:
    return any(name in names for name in names_of(path))


def option_for(option: Any, path: Path, default: Any = None) -> Any:
    """An option's value for one field. An option that is not a dict applies to every field."""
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
    block: Block, names: Collection[Any] | None, *options: Any, numeric: bool = True
) -> dict[Path, Lists]:
    """Finds the sequence fields that a stage should work on, by path.

    These are the fields in `names`, which must be sequences, or without `names` every field that is
    one. With `numeric`, only sequences of numbers count. It raises if `names`, or one of the
    stage's other `options`, names a field that is not there.
    """
    if names or options:
        check_names((path for path, _ in leaves(block)), names, *options)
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
    """The error for a field that was named in an option but is not the `wanted` sequence."""
    if isinstance(leaf, Nullable):
        return ElementError(
            f"Expected a {wanted}, but {label(path)} is null or absent in some records. "
            f"Give it a value, as in ss.open(..., defaults={{{dotted(path)!r}: []}})."
        )
    found = type(leaf.slice(0, 1).elements()[0]).__name__
    return ElementError(f"Expected a {wanted}, but {label(path)} is of type {found}.")


def common_lengths(rows: Mapping[Path, Lists], remedy: str) -> Any:
    """Each element's sequence length. Raises, with `remedy`, unless all its fields agree."""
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
