"""Decoding for the formats that the C core parses (see `trees.py`).

It takes three steps. `_plan` lists the flat columns that a spec needs, the core fills them from the
records, and `_Assembler` wraps them in a block. The first and the last walk the spec in the same
order, each column before its children.
"""

from collections.abc import Callable, Iterator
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
from shardstream.blocks.destination import Destination, PadTarget, Prepadded
from shardstream.blocks.spec import Field, Path, Spec
from shardstream.errors import BadFileError
from shardstream.formats.interface import Records
from shardstream.formats.trees import DTYPES

Load: TypeAlias = Callable[[Strings], list[Any]]
"""Parses the values of an `object` field, which the core hands over as their unparsed bytes."""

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
    """Decodes records into a block, with the core's parser called `dialect`.

    With `native`, elements get their numbers as Python ints, floats and lists, and not as NumPy's.
    """
    spans = records.which, records.starts, records.stops
    plan = tuple(_plan(spec, (), records, destination))
    try:
        columns = iter(_core.decode(dialect, tuple(records.buffers), *spans, plan))
    except ValueError as error:
        raise BadFileError(f"a record is not as it was when it was indexed: {error}.") from None
    return _Assembler(columns, destination, native, load).block(spec, (), len(records.starts))


def _plan(spec: Spec, path: Path, records: Records, destination: Destination) -> Iterator[Any]:
    """Yields a description of each column that the core is to fill for the spec at `path`.

    Each is (name, kind, nullable, fixed length or -1, number of children, padding, output memory).
    """
    name = path[-1] if path else None
    if isinstance(spec, dict):
        yield name, "MAP", False, -1, len(spec), None, None
        for key, child in spec.items():
            yield from _plan(child, (*path, key), records, destination)
        return
    assert isinstance(spec, Field)
    nullable, target = spec.nullable, destination.pad_targets.get(path)
    memory = _output_memory(spec, target, records, destination)
    if target and not spec.shape:  # A MessagePack array, which the core sees and pads as bytes.
        in_bytes = target._replace(length=target.length * target.fill.itemsize)
        yield name, "BYTES", nullable, -1, 0, _padding(in_bytes), memory
        return
    for length in spec.shape:
        fixed = -1 if length is None else length
        yield name, "LIST", nullable, fixed, 1, target and _padding(target), None
        name, nullable = None, False
    yield name, _KINDS[spec.dtype], nullable, -1, 0, None, memory


def _output_memory(
    field: Field, target: PadTarget | None, records: Records, destination: Destination
) -> Array | None:
    """Memory at the destination for a field's values, or None to let the core allocate it.

    The size must be known before decoding. It is for padded rows, and nearly so for strings that
    make up most of their records.
    """
    count = len(records.starts)
    if target:
        return destination.allocate((count * target.length * target.fill.itemsize,), np.uint8)
    if field.dtype in (str, bytes) and field.lengths and not field.shape:
        most = int(records.stops.sum() - records.starts.sum())
        if 2 * count * field.lengths.total > most * sum(field.lengths.histogram):
            return destination.allocate((most,), np.uint8)
    return None


def _padding(target: PadTarget) -> tuple[int, int, bool, bool]:
    """A pad target as the core takes it, with the fill value repeated to make 8 bytes."""
    fill = int.from_bytes((target.fill.tobytes() * 8)[:8], "little")
    return target.length, fill, target.pad_left, target.cut_left


class _Assembler(NamedTuple):
    """Makes blocks of the columns that the core filled, taking them in the plan's order.

    Each column is three buffers: its values, its offsets, and whether each row is null or absent.
    """

    columns: Iterator[Any]
    destination: Destination
    native: bool
    load: Load

    def block(self, spec: Spec, path: Path, count: int) -> Block:
        """The block of `count` rows for the spec at `path`, made from the next columns."""
        column = next(self.columns)
        if isinstance(spec, dict):
            fields = {name: self.block(child, (*path, name), count) for name, child in spec.items()}
            return Struct(fields, count)
        assert isinstance(spec, Field)
        if target := self.destination.pad_targets.get(path):
            values = next(self.columns)[0] if spec.shape else column[0]
            rows = np.frombuffer(values, target.fill.dtype).reshape(count, target.length)
            return Prepadded(Dense(rows), np.frombuffer(column[1], np.int64))
        values = self._array(spec.dtype, spec.shape, column, count)
        return Nullable(values, np.frombuffer(column[2], np.uint8)) if spec.nullable else values

    def _array(self, dtype: Any, shape: tuple[int | None, ...], column: Any, count: int) -> Block:
        """The values of one field. Each axis of `shape` uses one column, and the items another."""
        if not shape and isinstance(dtype, np.dtype):
            return Dense(np.frombuffer(column[0], dtype), self.native)
        offsets = np.frombuffer(column[1], np.int64)
        if not shape:
            strings = Strings(np.frombuffer(column[0], np.uint8), offsets, dtype is str)
            return Objects(self.load(strings), opaque=True) if dtype is object else strings
        if (length := shape[0]) is None:
            items = self._array(dtype, shape[1:], next(self.columns), int(offsets[-1]))
            return Lists(items, offsets)
        items = self._array(dtype, shape[1:], next(self.columns), count * length)
        if isinstance(items, Dense):
            return Dense(items.array.reshape(count, length, *items.array.shape[1:]), self.native)
        return Lists(items, np.arange(count + 1) * length)
