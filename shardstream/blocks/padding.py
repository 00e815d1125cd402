"""Padding and cutting numeric sequences to one length, and making their masks."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import (
    PRESENT,
    Allocate,
    Array,
    Block,
    Dense,
    Indices,
    Lists,
    Nullable,
    Objects,
    Struct,
    as_bytes,
    row_bytes,
)
from shardstream.blocks.destination import Prepadded
from shardstream.blocks.field_options import check_names, chosen_sequences, is_named, option_for
from shardstream.blocks.spec import Field, Path, Spec, dotted, fields_of, label
from shardstream.blocks.structure import is_numeric, leaves, sequences
from shardstream.errors import ElementError

BARE = "value"
"""The field name for an element that is a plain sequence, when a mask makes it a dict."""

Padded: TypeAlias = tuple[Block, Block | None]
"""A padded column and, if one was asked for, its mask."""

Length: TypeAlias = int | tuple[int, ...]
"""A length to pad to: one for all the padded axes, or one for each."""

NewLength: TypeAlias = Callable[[Path, int, int | None], int | None]
"""A function from a field's path, the index of a padded axis and its size to its new size."""


def per_axis(length: Length, count: int) -> tuple[int, ...]:
    """The length for each of `count` padded axes."""
    return length if isinstance(length, tuple) else (length,) * count


def cast_fill(value: Any, dtype: "np.dtype[Any]", path: Path) -> Array:
    """Converts a padding value to a field's dtype. Raises if an integer dtype cannot hold it."""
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
    """Stacks the spans `values[start:stop]` as rows padded to `length`. None may be longer."""
    out = allocate((len(starts), length, *values.shape[1:]), values.dtype)
    if out.size:
        row = np.full(values.shape[1:], fill, values.dtype).tobytes()
        width = row_bytes(values)
        _core.pad(as_bytes(values), width, starts, stops, row, length, left, as_bytes(out))
    return out


@dataclass(frozen=True)
class Padding:
    """The options that padding stages share: the fill value, the side, and the masks to add.

    `value` and `mask` may be dicts by field name. A mask is True where a value is not padding.
    """

    value: Any = 0
    side: str = "right"
    mask: bool | Mapping[Any, str] = False

    @property
    def options(self) -> tuple[Any, ...]:
        """The options that may be dicts by field name, for `check_names`."""
        return self.value, self.mask

    def axes(self, path: Path) -> tuple[int, ...]:
        """The axes along which a field is padded. `axes.py` has the padding along others."""
        return (0,)

    def _axes_in(self, path: Path, ndim: int) -> tuple[int, ...]:
        """`axes`, as counted from the first of the field's `ndim`."""
        return (0,)

    def chosen(
        self, block: Block, names: Collection[Any] | None, *options: Any
    ) -> dict[Path, Lists]:
        """The sequences to pad, by path. The arguments are those of `chosen_sequences`."""
        return chosen_sequences(block, names, *options)

    def sizes(self, rows: Lists) -> Indices:
        """The lengths of chosen sequences. With several padded axes, there is a column for each."""
        return rows.lengths

    def mask_name(self, path: Path) -> str | None:
        """The name of this field's mask, or None if it gets no mask."""
        if isinstance(self.mask, Mapping):
            name: str | None = option_for(self.mask, path)
            return name
        return f"{path[-1] if path else BARE}_mask" if self.mask else None

    def mask_paths(self, paths: Iterable[Path]) -> dict[Path, Path]:
        """Maps the path of each mask that the user named to the path of the field that it masks."""
        if not isinstance(self.mask, Mapping):
            return {}
        return {(*path[:-1], name): path for path in paths if (name := self.mask_name(path))}

    def pad(
        self,
        block: Block,
        targets: Mapping[Path, tuple[Lists, Length]],
        cut_left: bool = False,
        allocate: Allocate = np.empty,
    ) -> Block:
        """Pads or cuts fields of the block, and adds their masks.

        `targets` gives each field's sequences and the length to bring them to.
        """
        columns = {
            path: self._pad_column(path, rows, length, cut_left, allocate)
            for path, (rows, length) in targets.items()
        }
        if masks := self.mask_paths(targets):
            for path, stored in leaves(block):
                if (owner := masks.get(path)) is not None:
                    column, mask = columns[owner]
                    rows, length = targets[owner]
                    kept = self._stored_mask(path, stored, rows, length, cut_left)
                    if kept is not None and isinstance(mask, Dense):
                        columns[owner] = column, Dense(mask.array & kept)
        if isinstance(block, Struct):
            return self._replace_columns(block, (), columns)
        column, mask = columns[()]
        if mask is None:
            return column
        return Struct({BARE: column, self.mask_name(()): mask}, len(block))

    def _pad_column(
        self, path: Path, rows: Lists, length: Length, cut_left: bool, allocate: Allocate
    ) -> Padded:
        """Pads one field, unless the decoder has done so, and makes its mask if it gets one."""
        assert isinstance(rows.items, Dense)
        assert isinstance(length, int)
        left, kept = self.side == "left", np.minimum(rows.lengths, length)
        column = rows.items
        if not isinstance(rows, Prepadded):
            values, value = rows.items.array, option_for(self.value, path, 0)
            if rows.items.native and not len(values) and isinstance(value, float):
                values = values.astype(np.float64)  # An empty list has no dtype of its own.
            starts = rows.offsets[1:] - kept if cut_left else rows.offsets[:-1]
            fill = cast_fill(value, values.dtype, path)
            column = Dense(pad_spans(values, starts, starts + kept, length, fill, left, allocate))
        if self.mask_name(path) is None:
            return column, None
        return column, Dense(np.arange(length)[:: -1 if left else 1] < kept[:, None])

    def _stored_mask(
        self, path: Path, stored: Block, masked: Lists, length: Length, cut_left: bool
    ) -> Array | None:
        """Pads and cuts a mask that the elements already have, as the `masked` sequences are.

        The new mask replaces the stored one, and must keep its zeros. Returns None if it has none.
        """
        assert isinstance(length, int)
        lengths, present = masked.lengths, np.ones(len(stored), bool)
        if isinstance(stored, Nullable):
            present, stored = stored.states == PRESENT, stored.values
        mixed = isinstance(stored, Objects) and stored.opaque
        rows = None if mixed else sequences(stored)
        if mixed or (rows is not None and not is_numeric(rows)):
            raise bad_stored_mask(path, "is not all numbers")
        if rows is None or not isinstance(rows.items, Dense) or rows.items.array.all():
            return None
        flags = rows.items.array != 0
        zeros = np.flatnonzero(~flags.reshape(len(flags), -1).all(axis=1))
        has_zeros = np.zeros(len(rows), bool)
        has_zeros[np.searchsorted(rows.offsets, zeros, side="right") - 1] = True
        has_zeros &= present
        if flags.ndim > 1 or (rows.lengths != lengths)[has_zeros].any():
            raise bad_stored_mask(path, "has zeros, but not one value for each of its sequence's")
        kept = np.minimum(lengths, length) * has_zeros
        starts = rows.offsets[1:] - kept if cut_left else rows.offsets[:-1]
        return pad_spans(
            flags, starts, starts + kept, length, np.ones((), bool), self.side == "left"
        )

    def _replace_columns(
        self, parent: Struct, path: Path, columns: Mapping[Path, Padded]
    ) -> Struct:
        """Rebuilds `parent` with the padded columns, and their masks after its other fields."""
        fields, masks = dict(parent.fields), {}
        for key, column in parent.fields.items():
            here = (*path, key)
            if isinstance(column, Struct):
                fields[key] = self._replace_columns(column, here, columns)
            elif here in columns:
                fields[key], mask = columns[here]
                if mask is not None:
                    masks[self._checked_mask_name(parent, here)] = mask
        return Struct(fields | masks, parent.count, parent.kind)

    def spec(self, spec: Spec, names: Any, length: NewLength) -> Spec | None:
        """The spec after padding, where `length` gives each padded axis's new length.

        If `names` is a dict, only its fields are padded. Otherwise every numeric sequence is.
        """
        check_names((path for path, _ in fields_of(spec)), names, *self.options)

        def is_padded(path: Path, field: Field) -> bool:
            left_out = isinstance(names, Mapping) and not is_named(path, names)
            return field.numeric and bool(field.shape) and not (left_out or field.nullable)

        replaced = self.mask_paths(path for path, f in fields_of(spec) if is_padded(path, f))

        def changed(path: Path, child: Spec) -> list[tuple[Any, Spec]]:
            """The (key, spec) pairs that replace `child`: none, itself, or it and its mask."""
            key = path[-1] if path else BARE
            if replaced.get(path, path) != path:
                return []
            if not isinstance(child, Field):
                pairs = child.items() if isinstance(child, dict) else enumerate(child)
                fields = dict(new for name, old in pairs for new in changed((*path, name), old))
                return [(key, fields if isinstance(child, dict) else tuple(fields.values()))]
            if not is_padded(path, child):
                return [(key, child)]
            axes, mask = self._axes_in(path, len(child.shape)), self.mask_name(path)
            shape = list(child.shape)
            for number, axis in enumerate(axes):
                shape[axis] = length(path, number, shape[axis])
            flags = Field(np.dtype(bool), tuple(shape[axis] for axis in sorted(axes)))
            return [(key, Field(child.dtype, tuple(shape))), *([(mask, flags)] if mask else [])]

        top = changed((), spec)
        return top[0][1] if len(top) == 1 else dict(top)

    def _checked_mask_name(self, parent: Struct, path: Path) -> str | None:
        """The name of a field's mask. Raises if `parent` cannot take a field of that name."""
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


def bad_stored_mask(path: Path, problem: str) -> ElementError:
    """The error for a mask in the data that cannot be combined with the new mask of its name."""
    return ElementError(
        f"The stored mask, {label(path)}, {problem}. Mend it with map, leave it out with select, "
        "or give the new mask another name."
    )


def type_empty_lists(parts: list[tuple[Block, dict[Path, Lists]]]) -> None:
    """Gives empty lists the type that their field has in the other parts of a batch, in place.

    An empty list has no type of its own. If the field is not padded in the other parts, its empty
    lists are not padded either.
    """
    item_types: dict[Path, Block | None] = {}
    for part, chosen in parts:
        for path, _ in leaves(part):
            if path not in chosen:
                item_types.setdefault(path, None)
            elif not _is_untyped(chosen[path]):
                item_types[path] = chosen[path].items.slice(0, 0)
    for _, chosen in parts:
        for path in [p for p, rows in chosen.items() if _is_untyped(rows) and p in item_types]:
            empty = chosen.pop(path)
            if (no_items := item_types[path]) is not None:
                chosen[path] = replace(empty, items=no_items)


def _is_untyped(rows: Lists) -> bool:
    """Whether these are all empty Python lists, which say nothing of their items' type."""
    return isinstance(rows.items, Dense) and rows.items.native and not len(rows.items)
