"""What `fields=` and `defaults=` ask for: which fields to decode, and what to do to them.

Every block that a plan gives has the plan's spec, whichever records are in it.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, Dense, Lists, Struct
from shardstream.blocks.joining import join
from shardstream.blocks.owning import unshared
from shardstream.blocks.spec import Field, Path, Spec, dotted, fields_of, label
from shardstream.errors import ShardstreamWarning, UnknownFieldError, UsageError
from shardstream.manifest.fitting import Misfit, among, as_struct, column, fit, without_nulls

ORIGIN: dict[str, Spec] = {"__file__": Field(str), "__record__": Field(np.dtype(np.int64))}
"""The fields that `origin=True` adds."""

_NOWHERE = Field(object, nullable=True)


@dataclass(frozen=True)
class Plan:
    decoded: Spec
    """What the format is asked for."""
    spec: Spec
    defaults: dict[Path, Block]
    """Each is a column of one element."""

    def narrowed(self, names: Iterable[Any]) -> "Plan":
        if not isinstance(self.spec, dict):
            return self
        spec = {name: self.spec[name] for name in names if name in self.spec}
        return Plan(_decoded(self.decoded, spec), spec, self.defaults)

    def keeps(self, path: Path) -> bool:
        """Whether the field is given as it was decoded."""
        return path in self._kept

    @cached_property
    def _kept(self) -> set[Path]:
        decoded = dict(fields_of(self.decoded))
        same = {path for path, field in fields_of(self.spec) if decoded.get(path) == field}
        return same - self.defaults.keys()

    def apply(self, block: Block) -> Block:
        """Raises `Misfit`."""
        return self._apply(block, self.decoded, self.spec, ())

    def _apply(self, block: Block, found: Spec, wanted: Spec, path: Path) -> Block:
        if isinstance(wanted, dict):
            known = found if isinstance(found, dict) else {}
            if found is wanted or (known == wanted and list(known) == list(wanted)):
                return block
            fields = as_struct(block, list(wanted)).fields
            for name, child in wanted.items():
                fields[name] = self._apply(
                    fields[name], known.get(name, _NOWHERE), child, (*path, name)
                )
            return Struct(fields, len(block))
        default = self.defaults.get(path)
        if found == wanted and default is None:
            return block
        try:
            return fit(block, wanted) if default is None else _filled(block, wanted, default)
        except Misfit as misfit:
            problem = f"{label(path)} is to be {wanted}, but {misfit}."
            raise Misfit(misfit.index, problem + _remedy(found, wanted, path)) from None


def plan(found: Spec, fields: Any, defaults: Mapping[str, Any], origin: bool = False) -> Plan:
    if not isinstance(defaults, Mapping):
        raise UsageError(f"defaults= takes a dict of values by field, not {defaults!r}.")
    planner = _Planner(defaults)
    spec = planner.resolve(found, _less_origin(found, _keyed(fields, ()), origin), ())
    for name in planner.unused:
        if name not in _names(found):  # One for a field that was not asked for does no harm.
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
    return Plan(_decoded(found, spec), spec, planner.defaults)


class _Planner:
    def __init__(self, defaults: Mapping[str, Any]) -> None:
        self.unused = dict(defaults)
        self.defaults: dict[Path, Block] = {}

    def resolve(self, found: Spec, asked: Any, path: Path) -> Spec:
        """`asked` is None for a field as it is, names, a dtype, a Field, or a dict of those."""
        asked = _keyed(asked, path)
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
        if isinstance(self.unused.get(dotted(path)), Mapping):
            inner = self.unused.pop(dotted(path))
            self.unused.update({dotted((*path, name)): value for name, value in inner.items()})
        known = found if isinstance(found, dict) else {}
        # Dicts with too many keys to survey, or with nulls among them, are Python objects.
        unsurveyed = isinstance(found, Field) and found.dtype is object
        spec = {}
        for name, child in asked.items():
            optional = isinstance(child, Field) and child.nullable
            if not (
                name in known or unsurveyed or optional or dotted((*path, name)) in self.unused
            ):
                raise UnknownFieldError.among(name, known)
            spec[name] = self.resolve(known.get(name, _NOWHERE), child, (*path, name))
        return spec

    def _leaf(self, found: Field, asked: Any, path: Path) -> Field:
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
        except Misfit as misfit:
            raise UsageError(
                f"The default for {label(path)} must be {field}, but {misfit}. Give another, or "
                "another dtype in fields=."
            ) from None
        return field


def _keyed(asked: Any, path: Path) -> Any:
    """Names, however they are listed, as a dict."""
    if isinstance(asked, set | frozenset):
        return dict.fromkeys(sorted(asked))
    if isinstance(asked, list | tuple) and not _is_spec(asked):
        return dict.fromkeys(asked)
    return {asked: None} if isinstance(asked, str) and not path else asked


def _less_origin(found: Spec, asked: Any, origin: bool) -> Any:
    """What is asked for, less what `origin=True` adds, or added to another dataset's spec."""
    if not isinstance(asked, dict):
        return asked
    imposed = all(asked.get(name) == field for name, field in ORIGIN.items())
    if not (origin or imposed):
        return asked
    held = found if isinstance(found, dict) else {}
    added = [
        name for name, field in ORIGIN.items() if asked.get(name) is None or field == asked[name]
    ]
    rest = {name: child for name, child in asked.items() if name in held or name not in added}
    # Python objects may be dicts with a "value" of their own.
    bare = not held and (imposed or getattr(found, "dtype", None) is not object)
    return rest.get("value") if bare and rest.keys() <= {"value"} else rest


def _remedy(found: Spec, wanted: Spec, path: Path) -> str:
    number = isinstance(found, Field) and found.numeric and not found.shape
    if number and isinstance(wanted, Field) and wanted.dtype is str and len(path) == 1:
        return f" In a CSV file, as_text=[{path[0]!r}] keeps the cells as they are written."
    return ""


def _decoded(found: Spec, spec: Spec) -> Spec:
    if not (isinstance(found, dict) and isinstance(spec, dict)):
        return found
    return {name: found[name] for name in spec if name in found}


def _is_spec(asked: Any) -> bool:
    """Whether a sequence is another dataset's spec, and not names."""
    return isinstance(asked, tuple) and any(isinstance(x, Field | dict | tuple) for x in asked)


def _names(spec: Spec) -> list[str]:
    paths = [path[:n] for path, _ in fields_of(spec) for n in range(1, len(path) + 1)]
    return list(dict.fromkeys(map(dotted, paths)))


def _dtype(asked: Any, path: Path) -> "np.dtype[Any] | type":
    try:
        dtype: np.dtype[Any] = np.dtype(asked)
    except TypeError:
        raise UsageError(f"fields= gives {asked!r} for {label(path)}, which is no dtype.") from None
    return {"U": str, "S": bytes, "O": object}.get(dtype.kind, dtype)


def _filled(block: Block, spec: Spec, default: Block) -> Block:
    values, states = without_nulls(block)
    present = states == 0
    with among(present):
        values = fit(values, spec)
    places = np.where(present, np.cumsum(present) - 1, len(values))
    return unshared(join([values, _native_as(values, default)]).take(places))


def _native_as(model: Block, block: Block) -> Block:
    if isinstance(model, Lists) and isinstance(block, Lists):
        return Lists(_native_as(model.items, block.items), block.offsets)
    if isinstance(model, Dense) and isinstance(block, Dense):
        return Dense(block.array, model.native)
    return block
