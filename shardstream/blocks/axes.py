"""Padding along other axes than the first: a spectrogram's last, or both of a list of lists.

Such values do not lie end to end along the padded axis, so they are copied one at a time. A field
that is padded along its first axis alone takes the faster path in `padding.py`.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np

from shardstream.blocks.columns import (
    Allocate,
    Array,
    Block,
    Dense,
    Indices,
    Lists,
    Nullable,
    offsets_of,
)
from shardstream.blocks.destination import Prepadded
from shardstream.blocks.field_options import check_names, is_named, not_a_sequence, option_for
from shardstream.blocks.padding import Length, Padded, Padding, bad_stored_mask, cast_fill, per_axis
from shardstream.blocks.spec import Path, Spec, dotted, fields_of, label
from shardstream.blocks.structure import UnlikeElements, is_numeric, leaves, sequences
from shardstream.blocks.values import Kind, concatenated, is_native, kind_of, numbers
from shardstream.errors import ElementError

Axes: TypeAlias = tuple[int, ...]
Nested: TypeAlias = "Array | list[Nested]"
"""One element's value: an array or, where its parts differ in shape, a list of those."""


@dataclass(eq=False)
class AlongAxes(Lists):
    """A column that is to be padded along `axes`. It is not a block to be passed on.

    For the checks that look at sequences, `items` has all its numbers and `lengths` follows the
    first of `axes`. `shapes` has a row for each of `values`, with its longest extent on each axis.
    """

    values: list[Nested]
    shapes: Indices
    axes: Axes


@dataclass(frozen=True)
class AxisPadding(Padding):
    """`Padding` with `axis=`. A field that a dict leaves out is padded along its first axis.

    It is a separate class because stored results are compared by a digest of the stages' options. A
    field added to `Padding` would change that digest for pipelines without `axis=` too.
    """

    axis: Axes | Mapping[Any, Axes] = (0,)

    @property
    def options(self) -> tuple[Any, ...]:
        return *super().options, self.axis

    def axes(self, path: Path) -> Axes:
        axes: Axes = option_for(self.axis, path, (0,))
        return axes

    def chosen(
        self, block: Block, names: Collection[Any] | None, *options: Any
    ) -> dict[Path, Lists]:
        """As for `Padding`, less the stored masks, which are padded as their fields are."""
        columns = dict(leaves(block))
        check_names(columns, names, *options)
        masks, found = self.mask_paths(columns), {}
        for path, leaf in columns.items():
            if masks.get(path, path) != path or not (names is None or is_named(path, names)):
                continue
            if (rows := self._column(path, leaf, names is not None)) is not None:
                found[path] = rows
            elif names is not None:
                raise not_a_sequence(path, leaf, "sequence of numbers")
        return found

    def _column(self, path: Path, leaf: Block, named: bool) -> Lists | None:
        """One field's sequences along its axes, or None if it does not hold any."""
        axes = self.axes(path)
        if axes == (0,):
            opaque = getattr(leaf, "opaque", False) and path and not named
            rows = None if opaque else sequences(leaf)
            return rows if is_numeric(rows) else None
        if axes == (-1,):
            with suppress(UnlikeElements):
                if _is_flat(rows := sequences(leaf)):
                    return rows
        return None if isinstance(leaf, Nullable) else _along(leaf.elements(), axes, path)

    def sizes(self, rows: Lists) -> Indices:
        if isinstance(rows, AlongAxes) and len(rows.axes) > 1:
            return rows.shapes[:, list(rows.axes)]
        return rows.lengths

    def spec(self, spec: Spec, names: Any, length: Any) -> Spec | None:
        """As for `Padding`, but None if an `object` field is padded: its new dtype is unknown."""
        for path, field in fields_of(spec):
            left_out = isinstance(names, Mapping) and not is_named(path, names)
            if field.dtype is object and self.axes(path) != (0,) and not left_out:
                check_names((path for path, _ in fields_of(spec)), names, *self.options)
                return None
        return super().spec(spec, names, length)

    def _axes_in(self, path: Path, ndim: int) -> Axes:
        return _resolved(self.axes(path), ndim, path)

    def _pad_column(
        self, path: Path, rows: Lists, length: Length, cut_left: bool, allocate: Allocate
    ) -> Padded:
        """Fills one array for the field, and copies each element's value into its row."""
        if not isinstance(rows, AlongAxes):
            return super()._pad_column(path, rows, length, cut_left, allocate)
        assert isinstance(rows.items, Dense)
        dtype, value = rows.items.array.dtype, option_for(self.value, path, 0)
        if rows.items.native and not len(rows.items) and isinstance(value, float):
            dtype = np.dtype(np.float64)  # An empty list has no dtype of its own.
        lengths = dict(zip(rows.axes, per_axis(length, len(rows.axes)), strict=True))
        shape = [lengths.get(axis, size) for axis, size in enumerate(rows.shapes[0].tolist())]
        out = allocate((len(rows), *shape), dtype)
        out[...] = cast_fill(value, dtype, path)
        mask = None
        if self.mask_name(path) is not None:
            mask = np.zeros((len(rows), *(shape[axis] for axis in sorted(lengths))), bool)
        placer = _Placer(path, rows.axes, self.side == "left", cut_left)
        for row, nested in enumerate(rows.values):
            placer.place(nested, out[row], None if mask is None else mask[row])
        return Dense(out), None if mask is None else Dense(mask)

    def _stored_mask(
        self, path: Path, stored: Block, masked: Lists, length: Length, cut_left: bool
    ) -> Array | None:
        """As for `Padding`. A mask has the axes along which its field is padded, and no others."""
        if not isinstance(masked, AlongAxes) or len(masked.axes) == 1:
            return super()._stored_mask(path, stored, masked, length, cut_left)
        order, count = np.argsort(masked.axes), len(masked.axes)
        kept = np.ones((len(masked), *np.array(per_axis(length, count))[order]), bool)
        placer = _Placer(path, tuple(range(count)), self.side == "left", cut_left)
        shapes = self.sizes(masked)[:, order].tolist()
        for value, shape, row in zip(stored.elements(), shapes, kept, strict=True):
            if value is None or not all(shape):
                continue
            if (flags := _nested(value)) is None or list(_shape(flags)) != shape:
                raise bad_stored_mask(path, f"must be numbers of shape {tuple(shape)}")
            placer.place(flags, row, None)
        return kept


@dataclass(frozen=True)
class _Placer:
    """Copies the values of the field at `path` into padded arrays, and cuts what does not fit."""

    path: Path
    axes: Axes
    pad_left: bool
    cut_left: bool

    def place(self, value: Nested, out: Array, mask: Array | None, depth: int = 0) -> None:
        """Writes `value`, which begins at axis `depth` of its element, and marks it in `mask`."""
        sizes = (len(value),) if isinstance(value, list) else value.shape
        spans = [
            self._spans(depth + k, *both)
            for k, both in enumerate(zip(sizes, out.shape, strict=False))
        ]
        source, target = zip(*spans, strict=True)
        if isinstance(value, list):
            if mask is not None and depth not in self.axes:
                raise self._uneven(f"so its mask needs axis {depth} too")
            for row, part in enumerate(value[source[0]], target[0].start):
                self.place(part, out[row], None if mask is None else mask[row], depth + 1)
        elif value.size:
            if value.ndim != out.ndim:
                raise ElementError(f"The lists in {label(self.path)} are not all equally deep.")
            out[target] = value[source]
            if mask is not None:
                mask[tuple(at for axis, at in enumerate(target, depth) if axis in self.axes)] = True

    def _spans(self, axis: int, size: int, room: int) -> tuple[slice, slice]:
        """Along one axis, the part of a value that is kept, and where it goes."""
        if axis not in self.axes and size != room:
            raise self._uneven(f"along axis {axis}, which is not padded")
        kept = min(size, room)
        start, offset = (size - kept) * self.cut_left, (room - kept) * self.pad_left
        return slice(start, start + kept), slice(offset, offset + kept)

    def _uneven(self, detail: str) -> ElementError:
        return ElementError(
            f"The lists in {label(self.path)} differ in length, {detail}. Give several axes, as in "
            "axis=(0, 1)."
        )


def _along(values: list[Any], axes: Axes, path: Path) -> AlongAxes | None:
    """The values as a column to pad along `axes`, or None if they are not sequences of numbers.

    Raises `UnlikeElements` if they differ in dtype, or along an axis that is not padded.
    """
    nested = [found for found in map(_nested, values) if found is not None]
    if not nested:
        return None
    if len(nested) < len(values):
        raise UnlikeElements
    items, shapes, kinds = [], [], set()
    for value, original in zip(nested, values, strict=True):
        arrays, shape = [array.reshape(-1) for array in _arrays(value)], _shape(value)
        filled = [array for array in arrays if array.size] or arrays[:1]
        items.append(filled[0] if len(filled) == 1 else concatenated(filled))
        untyped = not items[-1].size and is_native(original)
        if untyped:  # An empty list does not show how deep it is.
            shape += (0,) * (_least_ndim(axes) - len(shape))
        own = _resolved(axes, len(shape), path)
        others = tuple(size for axis, size in enumerate(shape) if axis not in own)
        shapes.append(shape)
        kinds.add((items[-1].dtype, untyped, others))
    if len(kinds) > 1:
        raise UnlikeElements
    table, flat = np.array(shapes, np.int64), Dense(np.concatenate(items), untyped)
    return AlongAxes(flat, offsets_of(table[:, own[0]]), nested, table, own)


def _least_ndim(axes: Axes) -> int:
    """How many axes a value needs, to have all of these."""
    return max(len(axes), *(-axis if axis < 0 else axis + 1 for axis in axes))


def _resolved(axes: Axes, ndim: int, path: Path) -> Axes:
    """The axes as counted from the first. Raises unless they are different axes of the field."""
    if ndim < _least_ndim(axes) or len({axis % ndim for axis in axes}) < len(axes):
        example = f" Give each field its own, as in axis={{{dotted(path)!r}: 0}}." if path else ""
        raise ElementError(
            f"axis={axes[0] if len(axes) == 1 else axes} does not suit {label(path)}, which has "
            f"{ndim} ax{'i' if ndim == 1 else 'e'}s.{example}"
        )
    return tuple(axis % ndim for axis in axes)


def _is_flat(rows: Lists | None) -> bool:
    """Whether these are sequences of single numbers."""
    if rows is None or not isinstance(rows.items, Dense) or not is_numeric(rows):
        return False
    return isinstance(rows, Prepadded) or rows.items.array.ndim == 1


def _nested(value: Any) -> "Nested | None":
    """A user's value as arrays, or None if it is not a sequence of numbers at some depth."""
    if (array := numbers(value)) is not None:
        return array if array.ndim and array.dtype.kind in "biufc" else None
    of_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim
    if not of_objects and kind_of(type(value)) not in (Kind.LIST, Kind.RAGGED):
        return None
    parts = [part for part in map(_nested, value) if part is not None]
    return None if len(parts) < len(value) else parts or np.empty(0, np.int64)


def _shape(value: Nested) -> tuple[int, ...]:
    """The smallest shape that holds the value."""
    if not isinstance(value, list):
        return value.shape
    return len(value), *map(max, zip_longest(*map(_shape, value), fillvalue=0))


def _arrays(value: Nested) -> Iterator[Array]:
    if isinstance(value, list):
        for part in value:
            yield from _arrays(part)
    else:
        yield value
