"""Bringing numeric sequences to one length."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from shardstream import _core
from shardstream.blocks.choosing import check_names, is_named, setting
from shardstream.blocks.columns import (
    Allocate,
    Array,
    Block,
    Dense,
    Indices,
    Lists,
    Struct,
    as_bytes,
    row_bytes,
)
from shardstream.blocks.destination import Prepadded
from shardstream.blocks.spec import Field, Path, Spec, dotted, fields_of, label
from shardstream.errors import ElementError

BARE = "value"
"""The name that a bare element takes when it has to become a dict."""

Padded: TypeAlias = tuple[Block, Block | None]
"""A column and, if one was asked for, its mask."""


def filler(value: Any, dtype: "np.dtype[Any]", path: Path) -> Array:
    """`value` in a field's dtype, which must hold it."""
    if np.ndim(value) or np.asarray(value).dtype.kind not in "biufc":
        raise ElementError(
            f"The value for {label(path)} must be a number, not {value!r}. For a nested field, "
            "write a dict such as {'outer.inner': 0}."
        )
    with np.errstate(all="ignore"):
        fill = np.asarray(value).astype(dtype)
    if dtype.kind in "biu" and fill.item() != value:
        remedy = f"a value of its own, as in {{{dotted(path)!r}: 0}}," if path else "another value"
        raise ElementError(
            f"The value {value!r} does not fit {label(path)}, which is {dtype}. Give it {remedy} "
            "or a wider dtype."
        )
    return fill


def pad_spans(
    values: Array,
    starts: Indices,
    stops: Indices,
    length: int,
    fill: Array,
    left: bool = False,
    allocate: Allocate = np.empty,
) -> Array:
    """`values[start:stop]` for each pair, none of them longer than `length`, as rows."""
    out = allocate((len(starts), length, *values.shape[1:]), values.dtype)
    if out.size:
        row = np.full(values.shape[1:], fill, values.dtype).tobytes()
        width = row_bytes(values)
        _core.pad(as_bytes(values), width, starts, stops, row, length, left, as_bytes(out))
    return out


@dataclass(frozen=True)
class Padding:
    """How to fill: with what, on which side, and whether to say so in a mask."""

    value: Any = 0
    side: str = "right"
    mask: bool | Mapping[Any, str] = False

    @property
    def options(self) -> tuple[Any, ...]:
        """Those that may name fields."""
        return self.value, self.mask

    def mask_name(self, path: Path) -> str | None:
        if isinstance(self.mask, Mapping):
            name: str | None = setting(self.mask, path)
            return name
        return f"{path[-1] if path else BARE}_mask" if self.mask else None

    def pad(
        self,
        block: Block,
        targets: Mapping[Path, tuple[Lists, int]],
        cut_left: bool = False,
        allocate: Allocate = np.empty,
    ) -> Block:
        """The block with each target's rows padded, or cut, to its length."""
        columns = {
            path: self._column(path, rows, length, cut_left, allocate)
            for path, (rows, length) in targets.items()
        }
        if isinstance(block, Struct):
            return self._placed(block, (), columns)
        column, mask = columns[()]
        if mask is None:
            return column
        return Struct({BARE: column, self.mask_name(()): mask}, len(block))

    def _column(
        self, path: Path, rows: Lists, length: int, cut_left: bool, allocate: Allocate
    ) -> Padded:
        assert isinstance(rows.items, Dense)
        left, kept = self.side == "left", np.minimum(rows.lengths, length)
        column = rows.items
        if not isinstance(rows, Prepadded):
            values, value = rows.items.array, setting(self.value, path, 0)
            if rows.items.native and not len(values) and isinstance(value, float):
                values = values.astype(np.float64)  # An empty list has no dtype of its own.
            starts = rows.offsets[1:] - kept if cut_left else rows.offsets[:-1]
            fill = filler(value, values.dtype, path)
            column = Dense(pad_spans(values, starts, starts + kept, length, fill, left, allocate))
        if self.mask_name(path) is None:
            return column, None
        return column, Dense(np.arange(length)[:: -1 if left else 1] < kept[:, None])

    def _placed(self, parent: Struct, path: Path, columns: Mapping[Path, Padded]) -> Struct:
        fields, masks = dict(parent.fields), {}
        for key, column in parent.fields.items():
            here = (*path, key)
            if isinstance(column, Struct):
                fields[key] = self._placed(column, here, columns)
            elif here in columns:
                fields[key], mask = columns[here]
                if mask is not None:
                    masks[self._free_name(parent, here)] = mask
        return Struct(fields | masks, parent.count, parent.kind)

    def spec(self, spec: Spec, names: Any, length: Callable[[Path, Field], int | None]) -> Spec:
        """What `pad` gives: for the fields in `names` if that is a dict, and else for all."""
        check_names((path for path, _ in fields_of(spec)), names, *self.options)

        def changed(path: Path, child: Spec) -> list[tuple[Any, Spec]]:
            key = path[-1] if path else BARE
            if not isinstance(child, Field):
                pairs = child.items() if isinstance(child, dict) else enumerate(child)
                fields = dict(new for name, old in pairs for new in changed((*path, name), old))
                return [(key, fields if isinstance(child, dict) else tuple(fields.values()))]
            passed_over = isinstance(names, Mapping) and not is_named(path, names)
            if passed_over or child.nullable or not (child.numeric and child.shape):
                return [(key, child)]
            size, mask = length(path, child), self.mask_name(path)
            field = Field(child.dtype, (size, *child.shape[1:]))
            return [(key, field), *([(mask, Field(np.dtype(bool), (size,)))] if mask else [])]

        top = changed((), spec)
        return top[0][1] if len(top) == 1 else dict(top)

    def _free_name(self, parent: Struct, path: Path) -> str | None:
        name = self.mask_name(path)
        if parent.kind is not dict:
            raise ElementError(
                "A mask needs a name, so mask= needs dicts. Map the tuples to dicts."
            )
        if name in parent.fields and self.mask is True:
            raise ElementError(
                f"mask=True would overwrite field {name!r}. Name the mask, as in "
                f"mask={{{dotted(path)!r}: {name!r}}}, or leave mask= out."
            )
        return name
