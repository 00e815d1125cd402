"""Decoding trees of values: a spec says which columns the core fills, and those become a block."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import (
    Array,
    Block,
    Dense,
    Lists,
    Nullable,
    Objects,
    Strings,
    Struct,
)
from shardstream.blocks.destination import Destination, Prepadded, Room
from shardstream.blocks.spec import Field, Path, Spec
from shardstream.errors import BadFileError
from shardstream.formats.base import Records
from shardstream.formats.trees import DTYPES

Load: TypeAlias = Callable[[Strings], list[Any]]
"""Makes the values of an `object` field from their bytes."""

_KINDS = {dtype: kind for kind, dtype in DTYPES.items()}


def decode_trees(
    dialect: str,
    records: Records,
    spec: Spec,
    destination: Destination,
    *,
    native: bool,
    load: Load = Strings.elements,
) -> Block:
    """`native` numbers are Python's."""
    places = records.which, records.starts, records.stops
    plan = tuple(_Planner(records, destination).columns(spec, ()))
    try:
        filled = _core.decode(dialect, tuple(records.buffers), *places, plan)
    except ValueError as error:
        raise BadFileError(f"a record is not as it was when it was indexed: {error}.") from None
    assembler = _Assembler(iter(filled), destination.rooms, native, load)
    return assembler.block(spec, (), len(records.starts))


class _Planner(NamedTuple):
    records: Records
    destination: Destination

    def columns(self, spec: Spec, path: Path) -> Iterator[Any]:
        """Those that the core is to fill, each before its children."""
        name = path[-1] if path else None
        if isinstance(spec, dict):
            yield name, "MAP", False, -1, len(spec), None, None
            for key, child in spec.items():
                yield from self.columns(child, (*path, key))
            return
        assert isinstance(spec, Field)
        nullable, room = spec.nullable, self.destination.rooms.get(path)
        if room and not spec.shape:  # The bytes of an array.
            in_bytes = _for_core(room._replace(length=room.length * room.fill.itemsize))
            yield name, "BYTES", nullable, -1, 0, in_bytes, self._memory(spec, room)
            return
        for length in spec.shape:
            fixed = -1 if length is None else length
            yield name, "LIST", nullable, fixed, 1, room and _for_core(room), None
            name, nullable = None, False
        yield name, _KINDS[spec.dtype], nullable, -1, 0, None, self._memory(spec, room)

    def _memory(self, field: Field, room: Room | None) -> Array | None:
        """For padded rows, whose size is known, and for strings that are most of their records."""
        count, allocate = len(self.records.starts), self.destination.allocate
        if room:
            return allocate((count * room.length * room.fill.itemsize,), np.uint8)
        if field.dtype in (str, bytes) and field.lengths and not field.shape:
            most = int(self.records.stops.sum() - self.records.starts.sum())
            if 2 * count * field.lengths.total > most * sum(field.lengths.histogram):
                return allocate((most,), np.uint8)
        return None


def _for_core(room: Room) -> tuple[int, int, bool, bool]:
    fill = int.from_bytes((room.fill.tobytes() * 8)[:8], "little")
    return room.length, fill, room.pad_left, room.cut_left


class _Assembler(NamedTuple):
    """Makes blocks of the columns that the core filled, taking them in the plan's order."""

    filled: Iterator[Any]
    rooms: Mapping[Path, Room]
    native: bool
    load: Load

    def block(self, spec: Spec, path: Path, count: int) -> Block:
        column = next(self.filled)
        if isinstance(spec, dict):
            fields = {name: self.block(child, (*path, name), count) for name, child in spec.items()}
            return Struct(fields, count)
        assert isinstance(spec, Field)
        if room := self.rooms.get(path):
            values = next(self.filled)[0] if spec.shape else column[0]
            rows = np.frombuffer(values, room.fill.dtype).reshape(count, room.length)
            return Prepadded(Dense(rows), np.frombuffer(column[1], np.int64))
        values = self._array(spec.dtype, spec.shape, column, count)
        return Nullable(values, np.frombuffer(column[2], np.uint8)) if spec.nullable else values

    def _array(self, dtype: Any, shape: tuple[int | None, ...], column: Any, count: int) -> Block:
        if not shape and isinstance(dtype, np.dtype):
            return Dense(np.frombuffer(column[0], dtype), self.native)
        offsets = np.frombuffer(column[1], np.int64)
        if not shape:
            strings = Strings(np.frombuffer(column[0], np.uint8), offsets, dtype is str)
            return Objects(self.load(strings), opaque=True) if dtype is object else strings
        if (length := shape[0]) is None:
            items = self._array(dtype, shape[1:], next(self.filled), int(offsets[-1]))
            return Lists(items, offsets)
        items = self._array(dtype, shape[1:], next(self.filled), count * length)
        if isinstance(items, Dense):
            return Dense(items.array.reshape(count, length, *items.array.shape[1:]), self.native)
        return Lists(items, np.arange(count + 1) * length)
