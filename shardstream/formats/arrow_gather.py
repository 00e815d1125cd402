"""Gathering rows from many Arrow record batches into one block, with a few C calls for a column.

When a section is opened, the address and size of each of its buffers go into a table. The kernels
of `_core/kernels/arrow_buffers.h` find a row's bytes through that table and check every offset,
so the calls for a block are as few from a thousand batches as from one.

A batch's row of the table begins with the addresses of its number columns. Each other leaf then has
its validity bitmap, the offsets of each level of lists or strings, and its values. A leaf of Python
objects has only the bitmap.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream import _core
from shardstream.blocks.columns import (
    ABSENT,
    NULL,
    PRESENT,
    Block,
    Dense,
    Indices,
    Lists,
    Nullable,
    Objects,
    Strings,
    Struct,
    as_bytes,
    offsets_of,
)
from shardstream.blocks.destination import Destination, PadTarget, Prepadded
from shardstream.blocks.spec import Field, Path, Spec, fields_of, label
from shardstream.errors import BadFileError
from shardstream.formats.arrow_arrays import int64_array, take
from shardstream.formats.arrow_leaves import Leaf, MappedBatch
from shardstream.formats.arrow_numbers import FieldGroups
from shardstream.formats.arrow_objects import objects

_WIDE = {kind.id for kind in (pa.large_string(), pa.large_binary(), pa.large_list(pa.null()))}
_BLANK = (type(None), pa.NullArray)
"""What a leaf has where no row leads to a value."""
_NO_OFFSETS = np.empty(0, np.int64)
_Entry = tuple[int, int, int, int, int]
"""An `ArrowBuffer` of the kernels: its address, its size, its first item, a width and, for
offsets, the number of items that they may lead to.
"""


class OpenSection:
    """A section's record batches, and the table of their buffers. It keeps those alive."""

    def __init__(self, batches: Iterable[MappedBatch], fields: FieldGroups) -> None:
        """Checks the buffers of objects, and makes a row of the table for each batch with rows."""
        self.fields = fields
        self.batches = [batch for batch in batches if batch.others.rows]
        others = [field for _, field in fields_of(fields.others)]
        table = [
            [
                word
                for pair in zip(batch.others.columns, others, strict=True)
                for entry in _entries(*pair)
                for word in entry
            ]
            for batch in self.batches
        ]
        numbers = np.array([batch.number_addresses for batch in self.batches], np.int64, ndmin=2)
        self._table = np.hstack([numbers, np.array(table, np.int64, ndmin=2)])
        self.addresses = self._table.ctypes.data + self._table.strides[0] * np.arange(len(table))
        """For each batch, the address of its row of the table."""
        bounds = offsets_of([batch.others.rows for batch in self.batches])
        self.firsts, self.rows = bounds[:-1], int(bounds[-1])


def _entries(leaf: Leaf | None, field: Field) -> Iterator[_Entry]:
    """The table's entries for one leaf of one batch."""
    array: Any = leaf[0] if leaf else None
    if field.dtype is object:  # Their nulls are found later: a union's are in no bitmap.
        if array is not None:
            array.validate(full=True)  # pyarrow reads these, and trusts their offsets.
        yield _entry(None, width=ABSENT if array is None else PRESENT)
        return
    if isinstance(array, _BLANK):
        yield _entry(None, width=ABSENT if array is None else NULL)
    else:
        yield _entry(array.buffers()[0] if array.null_count else None, array.offset, PRESENT)
    numeric = field.numeric
    for level in range(len(field.shape) + (not numeric)):
        yield _entry(None) if isinstance(array, _BLANK) else _offsets_entry(array)
        if level < len(field.shape):
            array = getattr(array, "values", None)
    if isinstance(array, _BLANK):
        yield _entry(None)
    elif numeric:  # Integers may have been narrowed for the cache.
        narrow = array.type.byte_width if pa.types.is_unsigned_integer(array.type) else 0
        yield _entry(array.buffers()[-1], array.offset, narrow)
    else:
        yield _entry(array.buffers()[-1])


def _offsets_entry(array: Any) -> _Entry:
    """The entry that leads from lists to their items, or from strings to their bytes."""
    kind, buffers = array.type, array.buffers()
    items = len(array.values) if kind.num_fields else len(buffers[-1] or b"")
    if pa.types.is_fixed_size_list(kind):
        return _entry(None, array.offset, kind.list_size, items)
    if pa.types.is_fixed_size_binary(kind):
        return _entry(None, array.offset, kind.byte_width, items)
    return _entry(buffers[1], array.offset, 8 if kind.id in _WIDE else 4, items)


def _entry(buffer: Any, first: int = 0, width: int = 0, items: int = 0) -> _Entry:
    address, size = (0, 0) if buffer is None else (buffer.address, buffer.size)
    return address, size, first, width, items


class Gather:
    """Builds one block, whose element i is row `rows[i]` of `sections[which[i]]`."""

    def __init__(
        self,
        sections: Sequence[OpenSection],
        which: Indices,
        rows: Indices,
        destination: Destination,
    ) -> None:
        """Finds the record batch of each row, as if the sections lay end to end."""
        self._sections, self._fields = sections, sections[0].fields
        self._allocate, self._pad_targets = destination
        starts = offsets_of([section.rows for section in sections])
        firsts = np.concatenate([section.firsts for section in sections])
        firsts += starts[:-1].repeat([len(section.firsts) for section in sections])
        positions = starts.take(which) + rows
        self._batch = np.empty_like(positions)
        _core.runs_at(np.append(firsts, starts[-1]), positions, self._batch)
        self._rows = positions - firsts.take(self._batch)
        # For each row, where its batch's row of the table has the number columns and the others.
        self._numbers_at = np.concatenate([one.addresses for one in sections]).take(self._batch)
        self._entries_at = self._numbers_at + 8 * (1 + len(self._fields.numbers))
        self._leaf_numbers, self._entry_numbers = count(), count()

    def block(self, spec: Spec) -> Block:
        """Gathers the fields of `spec`, which is the one that the sections were opened with."""
        assert isinstance(spec, dict)
        shape, (dtypes, others) = self._rows.shape, self._fields
        numbers = {name: self._allocate(shape, dtype) for name, dtype in dtypes.items()}
        _core.gather_numbers(self._numbers_at, self._rows, tuple(numbers.values()))
        columns = {name: self._column(part, (name,)) for name, part in others.items()}
        columns |= {name: Dense(array, native=True) for name, array in numbers.items()}
        return Struct({name: columns[name] for name in spec}, len(self._rows))

    def _column(self, spec: Spec, path: Path) -> Block:
        """Gathers a field that is not a number column, from the next entries of the table."""
        if isinstance(spec, dict):
            fields = {name: self._column(part, (*path, name)) for name, part in spec.items()}
            return Struct(fields, len(self._rows))
        assert isinstance(spec, Field)
        leaf, bitmap = next(self._leaf_numbers), next(self._entry_numbers)
        starts, stops = self._rows.copy(), self._rows + 1
        if not spec.nullable and spec.dtype is not object:
            target = self._pad_targets.get(path)
            if target and spec.shape == (None,) and _width(target.fill.dtype):
                return self._padded(target, starts, stops)
            return self._values(spec, spec.shape, starts, stops, top=True)
        states = np.empty(len(starts), np.uint8)
        _core.arrow_states((self._entries_at, bitmap, starts, stops), states)
        if spec.dtype is not object:
            return Nullable(self._values(spec, spec.shape, starts, stops, top=True), states)
        values = self._objects(leaf, path)
        if not spec.nullable:
            return values
        states[np.array([value is None for value in values.values], bool) & (states == PRESENT)] = (
            NULL
        )
        return Nullable(values, states)

    def _values(
        self, field: Field, shape: tuple[Any, ...], starts: Indices, stops: Indices, top: bool
    ) -> Block:
        """Gathers spans of values of one `shape`. At the `top`, a null has an empty span."""
        length = len(starts) if top else int((stops - starts).sum())
        if field.numeric and None not in shape:
            for _ in shape:
                self._descend(starts, stops, _NO_OFFSETS)
            out = self._allocate((length, *shape), field.dtype)
            spans = self._next(starts, stops)
            _core.arrow_values(spans, _width(out.dtype), top and not shape, as_bytes(out))
            return Dense(out, native=True)
        offsets = _NO_OFFSETS if top else np.empty(length + 1, np.int64)
        self._descend(starts, stops, offsets)
        offsets = offsets_of(stops - starts) if top else offsets
        if shape:
            return Lists(self._values(field, shape[1:], starts, stops, top=False), offsets)
        data = self._allocate((int(offsets[-1]),), np.uint8)
        _core.arrow_values(self._next(starts, stops), 1, False, data)
        return Strings(data, offsets, field.dtype is str)

    def _padded(self, target: PadTarget, starts: Indices, stops: Indices) -> Prepadded:
        """Gathers lists of numbers straight into padded rows."""
        self._descend(starts, stops, _NO_OFFSETS)
        offsets, kept = offsets_of(stops - starts), np.minimum(stops - starts, target.length)
        starts = stops - kept if target.cut_left else starts
        filler = np.full(target.length, target.fill)
        out = self._allocate((len(starts), target.length), filler.dtype)
        spans = self._next(starts, starts + kept)
        _core.arrow_padded(spans, out.itemsize, as_bytes(filler), target.pad_left, as_bytes(out))
        return Prepadded(Dense(out), offsets)

    def _descend(self, starts: Indices, stops: Indices, offsets: Indices) -> None:
        """Turns spans of lists or strings into the spans of their items or bytes, in place."""
        _core.arrow_descend(self._next(starts, stops), offsets)

    def _next(self, starts: Indices, stops: Indices) -> tuple[Indices, int, Indices, Indices]:
        """The kernels' argument for these spans of the next buffer in the table."""
        return self._entries_at, next(self._entry_numbers), starts, stops

    def _objects(self, number: int, path: Path) -> Objects:
        """Converts a leaf's rows to Python objects. Arrays of one type are converted as one."""
        batches = [batch for section in self._sections for batch in section.batches]
        order = self._batch.argsort(kind="stable")
        used, bounds = np.unique(self._batch[order], return_index=True)
        rows = int64_array(self._rows[order])
        groups: list[tuple[Any, list[Any], list[Indices]]] = []
        spans = pairwise([*bounds.tolist(), len(order)])
        for batch, (start, stop) in zip(used.tolist(), spans, strict=True):
            if leaf := batches[batch].others.columns[number]:
                array, field = leaf
                if not (groups and groups[-1][0].equals(field, check_metadata=True)):
                    groups.append((field, [], []))
                groups[-1][1].append(take(array, rows.slice(start, stop - start)))
                groups[-1][2].append(order[start:stop])
        values: list[Any] = [None] * len(order)
        for field, arrays, output_rows in groups:
            for row, value in zip(
                np.concatenate(output_rows).tolist(), _convert(arrays, field, path), strict=True
            ):
                values[row] = value
        return Objects(values, opaque=True)


def _width(dtype: "np.dtype[Any]") -> int:
    """The bytes that Arrow stores for a number, or 0 for the single bit of a boolean."""
    return 0 if dtype.kind == "b" else dtype.itemsize


def _convert(arrays: list[Any], field: Any, path: Path) -> list[Any]:
    """The values of several arrays of one field, end to end."""
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Not all can be joined.
        arrays = [pa.concat_arrays(arrays)]
    try:
        return [value for array in arrays for value in objects(array, field)]
    except (ValueError, OverflowError, KeyError) as error:
        raise BadFileError(
            f"{label(path)} has a value that Python cannot hold: {error}. "
            "Leave it out with fields=."
        ) from error
