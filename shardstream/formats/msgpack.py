"""MessagePack: a record is one top-level object, and equals what `msgpack_values.unpack` gives.

The core shows our tuples and arrays as maps with marked keys: a tuple's items by number, and an
array's bytes under the name of its layout. So they are surveyed and gathered as any map is, and
here the spec and the columns are given their true shape.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, Dense, Indices, Lists, Strings, Struct
from shardstream.blocks.destination import ANYWHERE, Destination, Prepadded
from shardstream.blocks.spec import Field, Spec, fields_of
from shardstream.errors import BadFileError, UsageError
from shardstream.formats import trees
from shardstream.formats.base import Context, Records, Scan, Survey
from shardstream.formats.msgpack_values import MARK, layout_of, parse_layout, unpack
from shardstream.formats.tree_columns import decode_trees

_ITEM, _ROWS = f"{MARK}t", f"{MARK}n"
_DEEPEST = 1000  # The msgpack package stops at 1,024.


@dataclass(frozen=True, repr=False, eq=False)
class _Array(Field):
    """A field that was written from NumPy, and not as numbers and lists. Only `decode` cares."""

    def __eq__(self, other: object) -> bool:
        return other == Field(self.dtype, self.shape, self.nullable)

    __hash__ = Field.__hash__


@dataclass(frozen=True)
class MessagePack(trees.TreeFormat):
    name = "msgpack"

    max_depth: int = 256
    """How many lists and maps may lie within one another."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.max_depth <= _DEEPEST:
            raise UsageError(f"max_depth must be from 1 to {_DEEPEST}, not {self.max_depth!r}.")

    def scan(self, data: memoryview, context: Context, final: bool) -> Scan:
        return self._scan("msgpack", data, final, self.max_depth)

    def spec(self, survey: Survey) -> Spec:
        seen = trees.Seen.of([survey])
        return _spec(seen, "NULL" in seen.kinds) if seen.count else {}

    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        destination = _for_maps(destination, spec)
        try:
            block = decode_trees(
                "msgpack", records, _as_maps(spec), destination, native=True, load=_load
            )
            return _from_maps(block, spec)
        except BadFileError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            raise BadFileError(f"a record has a damaged array or key: {error}.") from None


def _spec(seen: trees.Seen, nullable: bool) -> Spec:
    if seen.kind != "MAP" or nullable:
        return trees.spec_of(seen, nullable)
    fields = {name: _spec(child, missing) for name, child, missing in seen.fields()}
    if not any(name.startswith(MARK) for name in fields):
        return fields
    if any(child.count < seen.count for child in seen.children.values()):
        return Field(object)
    layout = next(iter(fields))
    if layout.startswith(_ITEM):
        return tuple(fields.values())
    try:
        dtype, row = parse_layout(layout)
    except ValueError as error:
        raise BadFileError(f"The MessagePack files have a damaged array: {error}.") from None
    if (rows := seen.children.get(_ROWS)) is None:
        return _Array(dtype)
    return _Array(dtype, (rows.length, *row), False, rows.lengths) if all(row) else Field(object)


def _layout(field: Any) -> str:
    return layout_of(field.dtype, field.shape[1:] if field.shape else None)


def _as_maps(spec: Spec) -> Spec:
    if isinstance(spec, dict):
        return {name: _as_maps(child) for name, child in spec.items()}
    if isinstance(spec, tuple):
        return {f"{_ITEM}{number}": _as_maps(child) for number, child in enumerate(spec)}
    return {_layout(spec): Field(bytes)} if isinstance(spec, _Array) else spec


def _for_maps(destination: Destination, spec: Spec) -> Destination:
    """An array's room goes to its bytes. The core pads with a pattern of 8."""
    rooms = dict(destination.rooms)
    for path, field in fields_of(spec) if rooms else ():
        if isinstance(field, _Array) and path in rooms and rooms[path].fill.itemsize <= 8:
            rooms[*path, _layout(field)] = rooms.pop(path)
    return destination._replace(rooms=rooms)


def _from_maps(block: Block, spec: Any) -> Block:
    if not isinstance(block, Struct):
        return block
    columns, count = block.fields.values(), len(block)
    if not isinstance(spec, _Array):
        children = spec.items() if isinstance(spec, dict) else enumerate(spec)
        pairs = zip(children, columns, strict=True)
        fields = {key: _from_maps(column, child) for (key, child), column in pairs}
        return Struct(fields, count, type(spec))
    (stored,) = columns
    if isinstance(stored, Prepadded):
        return Prepadded(stored.items, _in_rows(stored.offsets, spec))
    assert isinstance(stored, Strings)
    values = np.frombuffer(stored.data, spec.dtype)
    if None not in spec.shape:
        return Dense(values.reshape(count, *spec.shape))
    row: Any = spec.shape[1:]
    return Lists(Dense(values.reshape(-1, *row)), _in_rows(stored.offsets, spec))


def _in_rows(offsets: Indices, field: Any) -> Indices:
    rows, odd = np.divmod(offsets, field.dtype.itemsize * math.prod(field.shape[1:]))
    if odd.any():
        raise ValueError("its size does not suit its dtype")
    return np.asarray(rows)


def _load(values: Strings) -> list[Any]:
    loaded: list[Any] = unpack(b"".join((b"\xdd", len(values).to_bytes(4), values.data.data)))
    return loaded
