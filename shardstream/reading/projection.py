"""Applying `fields=` and `defaults=`: choosing the fields to decode, then casting and filling them.

Throughout, `found` is the spec that indexing found in the files, and `asked` is what the user
passed as `fields=`, or the part of it for one field.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, Dense, Lists, Struct
from shardstream.blocks.concatenate import join
from shardstream.blocks.ownership import copy_objects
from shardstream.blocks.spec import Field, Path, Spec, dotted, fields_of, label
from shardstream.errors import ShardstreamWarning, UnknownFieldError, UsageError
from shardstream.reading.casting import CastError, as_struct, cast, column, remapping, without_nulls

ORIGIN: dict[str, Spec] = {"__file__": Field(str), "__record__": Field(np.dtype(np.int64))}
"""The fields that `origin=True` adds."""

_MISSING = Field(object, nullable=True)


@dataclass(frozen=True)
class Projection:
    """Turns decoded blocks into blocks of `spec`, which is the same whichever records they hold."""

    decoded: Spec
    """The fields that the format is asked to decode, as they are in the files."""
    spec: Spec
    defaults: dict[Path, Block]
    """The default of each field that has one, as a column of one element."""

    def with_fields(self, names: Iterable[Any]) -> "Projection":
        """The projection of these top-level fields alone."""
        if not isinstance(self.spec, dict):
            return self
        spec = {name: self.spec[name] for name in names if name in self.spec}
        return Projection(_to_decode(self.decoded, spec), spec, self.defaults)

    def keeps(self, path: Path) -> bool:
        """Whether the field passes through unchanged, with no cast and no default."""
        return path in self._kept

    @cached_property
    def _kept(self) -> set[Path]:
        decoded = dict(fields_of(self.decoded))
        same = {path for path, field in fields_of(self.spec) if decoded.get(path) == field}
        return same - self.defaults.keys()

    def apply(self, block: Block) -> Block:
        """Casts and fills a decoded block. Raises `CastError` if a value does not fit."""
        return self._apply(block, self.decoded, self.spec, ())

    def _apply(self, block: Block, found: Spec, wanted: Spec, path: Path) -> Block:
        """Converts the field at `path` from `found` to `wanted`, recursing into dicts."""
        if isinstance(wanted, dict):
            known = found if isinstance(found, dict) else {}
            if found is wanted or (known == wanted and list(known) == list(wanted)):
                return block
            fields = as_struct(block, list(wanted)).fields
            for name, child in wanted.items():
                decoded = known.get(name, _MISSING)
                fields[name] = self._apply(fields[name], decoded, child, (*path, name))
            return Struct(fields, len(block))
        default = self.defaults.get(path)
        if found == wanted and default is None:
            return block
        try:
            return cast(block, wanted) if default is None else _fill_nulls(block, wanted, default)
        except CastError as error:
            problem = f"{label(path)} is to be {wanted}, but {error}."
            raise CastError(error.index, problem + _csv_hint(found, wanted, path)) from None


def project(
    found: Spec, fields: Any, defaults: Mapping[str, Any], origin: bool = False
) -> Projection:
    """Checks `fields=` and `defaults=` against a corpus's spec, and builds their projection.

    It warns of numeric fields that have nulls and no default, since those cannot be batched as
    arrays.
    """
    if not isinstance(defaults, Mapping):
        raise UsageError(f"defaults= takes a dict of values by field, not {defaults!r}.")
    resolver = _Resolver(defaults)
    spec = resolver.resolve(found, _without_origin(found, _names_as_dict(fields, ()), origin), ())
    for name in resolver.unused:
        if name not in _names(found):  # A default for an unselected field is harmless.
            raise UnknownFieldError.among(name, _names(found))
    gaps = [
        dotted(path) for path, leaf in fields_of(spec) if path and leaf.nullable and leaf.numeric
    ]
    if gaps:
        warnings.warn(
            f"{', '.join(map(repr, gaps[:10]))}{', ...' * (len(gaps) > 10)}: null or absent in "
            "some records, so a batch holds a list with None in it and not an array. For an array, "
            f"give a value for those records: defaults={{{gaps[0]!r}: 0}}.",
            ShardstreamWarning,
            stacklevel=4,
        )
    return Projection(_to_decode(found, spec), spec, resolver.defaults)


def assumed_spec(fields: Any, defaults: Mapping[str, Any]) -> Spec:
    """What stands for `found` if indexing did not survey the fields: those that are asked for."""
    asked = _names_as_dict(fields, ())
    if not isinstance(asked, Mapping):
        if defaults:
            raise UsageError("With a custom format, defaults= needs fields= to name the fields.")
        return Field(object)
    return {
        name: Field(object, nullable=name in defaults or getattr(child, "nullable", False))
        for name, child in asked.items()
        if name not in ORIGIN
    }


class _Resolver:
    """Works out the spec that `fields=` asks for, and matches each default to its field.

    Defaults move from `unused` to `defaults` as their fields are met.
    """

    def __init__(self, defaults: Mapping[str, Any]) -> None:
        self.unused = dict(defaults)
        self.defaults: dict[Path, Block] = {}

    def resolve(self, found: Spec, asked: Any, path: Path) -> Spec:
        """The spec of the field at `path`.

        `asked` is None to keep the field as it is, or a list of names, a dtype, a `Field`, or a
        dict of any of those.
        """
        asked = _names_as_dict(asked, path)
        if asked is None and isinstance(found, dict):
            asked = dict.fromkeys(found)
        if isinstance(asked, Mapping):
            return self._branch(found, asked, path)
        if isinstance(found, tuple) and (asked is None or asked == found):
            return found
        if isinstance(asked, tuple):
            return asked
        return self._leaf(found if isinstance(found, Field) else Field(object), asked, path)

    def _branch(self, found: Spec, asked: Mapping[Any, Any], path: Path) -> Spec:
        """The spec of a dict. A name that the files lack needs a default, or a nullable `Field`."""
        if isinstance(self.unused.get(dotted(path)), Mapping):
            inner = self.unused.pop(dotted(path))
            self.unused.update({dotted((*path, name)): value for name, value in inner.items()})
        known = found if isinstance(found, dict) else {}
        # Dicts with too many keys to survey, or with nulls among them, are Python objects.
        unsurveyed = isinstance(found, Field) and found.dtype is object
        spec = {}
        for name, child in asked.items():
            optional = isinstance(child, Field) and child.nullable
            has_default = dotted((*path, name)) in self.unused
            if not (name in known or unsurveyed or optional or has_default):
                raise UnknownFieldError.among(name, known)
            spec[name] = self.resolve(known.get(name, _MISSING), child, (*path, name))
        return spec

    def _leaf(self, found: Field, asked: Any, path: Path) -> Field:
        """The `Field` of a single value. Its default, if it has one, is cast and recorded."""
        field = found
        if isinstance(asked, Field):
            field = replace(asked, lengths=found.lengths)
        elif asked is not None:
            dtype = _dtype(asked, path)
            field = replace(found, dtype=dtype, shape=() if dtype is object else found.shape)
        if dotted(path) not in self.unused:
            return field
        value = self.unused.pop(dotted(path))
        if value is None:
            return field
        if field.shape and not isinstance(asked, Field) and np.shape(value)[:1] != field.shape[:1]:
            field = replace(field, shape=(None, *field.shape[1:]))
        field = replace(field, nullable=False)
        try:
            self.defaults[path] = column([value], field)
        except CastError as error:
            raise UsageError(
                f"The default for {label(path)} must be {field}, but {error}. Give another, or "
                "another dtype in fields=."
            ) from None
        return field


def _names_as_dict(asked: Any, path: Path) -> Any:
    """Turns a list, tuple or set of field names, or a lone top-level name, into a dict's keys."""
    if isinstance(asked, set | frozenset):
        return dict.fromkeys(sorted(asked))
    if isinstance(asked, list | tuple) and not _is_spec(asked):
        return dict.fromkeys(asked)
    return {asked: None} if isinstance(asked, str) and not path else asked


def _without_origin(found: Spec, asked: Any, origin: bool) -> Any:
    """Removes `__file__` and `__record__` from `asked`, since the reader adds them itself.

    They are there if the user names them along with `origin=True`, or passes the spec of a dataset
    that had it. The key "value", under which `origin=True` puts a record that is no dict, is
    unwrapped too.
    """
    if not isinstance(asked, dict):
        return asked
    imposed = all(asked.get(name) == field for name, field in ORIGIN.items())
    if not (origin or imposed):
        return asked
    known = found if isinstance(found, dict) else {}
    added = [
        name for name, field in ORIGIN.items() if asked.get(name) is None or field == asked[name]
    ]
    rest = {name: child for name, child in asked.items() if name in known or name not in added}
    # Python objects may be dicts with a "value" of their own.
    bare = not known and (imposed or getattr(found, "dtype", None) is not object)
    return rest.get("value") if bare and rest.keys() <= {"value"} else rest


def _csv_hint(found: Spec, wanted: Spec, path: Path) -> str:
    """Extra advice for the error when a number was asked for as a string."""
    number = isinstance(found, Field) and found.numeric and not found.shape
    if number and isinstance(wanted, Field) and wanted.dtype is str and len(path) == 1:
        return f" In a CSV file, as_text=[{path[0]!r}] keeps the cells as they are written."
    return ""


def _to_decode(found: Spec, spec: Spec) -> Spec:
    """The top-level fields of `found` that are needed to make `spec`."""
    if not (isinstance(found, dict) and isinstance(spec, dict)):
        return found
    return {name: found[name] for name in spec if name in found}


def _is_spec(asked: Any) -> bool:
    """Whether a sequence is another dataset's spec, rather than a list of names."""
    return isinstance(asked, tuple) and any(isinstance(x, Field | dict | tuple) for x in asked)


def _names(spec: Spec) -> list[str]:
    """The dotted name of every field in `spec`, and of every dict that holds one."""
    paths = [path[:n] for path, _ in fields_of(spec) for n in range(1, len(path) + 1)]
    return list(dict.fromkeys(map(dotted, paths)))


def _dtype(asked: Any, path: Path) -> "np.dtype[Any] | type":
    try:
        dtype: np.dtype[Any] = np.dtype(asked)
    except TypeError:
        raise UsageError(f"fields= gives {asked!r} for {label(path)}, which is no dtype.") from None
    return {"U": str, "S": bytes, "O": object}.get(dtype.kind, dtype)


def _fill_nulls(block: Block, spec: Spec, default: Block) -> Block:
    """Casts a column to `spec`, with `default` wherever a value is null or absent."""
    values, states = without_nulls(block)
    present = states == 0
    with remapping(present):
        values = cast(values, spec)
    indices = np.where(present, np.cumsum(present) - 1, len(values))
    return copy_objects(join([values, _native_as(values, default)]).take(indices))


def _native_as(model: Block, block: Block) -> Block:
    """Makes `block` give Python or NumPy numbers, as `model` does, so that they can be joined."""
    if isinstance(model, Lists) and isinstance(block, Lists):
        return Lists(_native_as(model.items, block.items), block.offsets)
    if isinstance(model, Dense) and isinstance(block, Dense):
        return Dense(block.array, model.native)
    return block
