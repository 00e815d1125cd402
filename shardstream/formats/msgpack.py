"""The MessagePack format, which `ds.write` uses by default.

Tuples and NumPy arrays are stored with an extension type (see `msgpack_values.py`). The core
presents them as maps with specially marked keys: a tuple's items are keyed by number, and an
array's bytes by its layout (its dtype and row shape). So the core can survey and decode them like
any other map, and this module turns the spec and the columns back into tuples and arrays.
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
from shardstream.formats.interface import Context, Records, Scan, Survey
from shardstream.formats.msgpack_values import MARK, layout_of, parse_layout, unpack
from shardstream.formats.tree_columns import decode_trees

# The core's marked keys: the prefix of a tuple's items, and an array's number of rows.
_ITEM, _ROWS = f"{MARK}t", f"{MARK}n"
_MAX_DEPTH = 1000  # The msgpack package stops at 1,024.


@dataclass(frozen=True, repr=False, eq=False)
class _Array(Field):
    """A field that was written as a NumPy array or scalar, and not as numbers and lists.

    Only `decode` needs to know the difference, so it compares equal to the plain `Field`.
    """

    def __eq__(self, other: object) -> bool:
        return other == Field(self.dtype, self.shape, self.nullable)

    __hash__ = Field.__hash__


@dataclass(frozen=True)
class MessagePack(trees.TreeFormat):
    """Each top-level object is a record, and equals what `msgpack_values.unpack` gives."""

    name = "msgpack"

    max_depth: int = 256
    """How many lists and maps may lie within one another."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.max_depth <= _MAX_DEPTH:
            raise UsageError(f"max_depth must be from 1 to {_MAX_DEPTH}, not {self.max_depth!r}.")

    def scan(self, data: memoryview, context: Context, final: bool) -> Scan:
        return self._scan("msgpack", data, final, self.max_depth)

    def spec(self, survey: Survey) -> Spec:
        node = trees.SurveyNode.merged([survey])
        return _spec(node, "NULL" in node.kinds) if node.count else {}

    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        as_maps, destination = _spec_as_maps(spec), _destination_for_maps(destination, spec)
        try:
            block = decode_trees("msgpack", records, as_maps, destination, native=True, load=_load)
            return _from_maps(block, spec)
        except BadFileError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            raise BadFileError(f"a record has a damaged array or key: {error}.") from None


def _spec(node: trees.SurveyNode, nullable: bool) -> Spec:
    """Like `trees.spec_of`, but turns maps with marked keys back into tuples and arrays."""
    if node.kind != "MAP" or nullable:
        return trees.spec_of(node, nullable)
    fields = {name: _spec(child, missing) for name, child, missing in node.fields()}
    if not any(name.startswith(MARK) for name in fields):
        return fields
    if any(child.count < node.count for child in node.children.values()):
        return Field(object)
    layout = next(iter(fields))
    if layout.startswith(_ITEM):
        return tuple(fields.values())
    try:
        dtype, row = parse_layout(layout)
    except ValueError as error:
        raise BadFileError(f"The MessagePack files have a damaged array: {error}.") from None
    if (rows := node.children.get(_ROWS)) is None:
        return _Array(dtype)
    return _Array(dtype, (rows.length, *row), False, rows.lengths) if all(row) else Field(object)


def _layout(field: Any) -> str:
    """The marked key under which the core presents an `_Array` field's bytes."""
    return layout_of(field.dtype, field.shape[1:] if field.shape else None)


def _spec_as_maps(spec: Spec) -> Spec:
    """The spec as the core sees the records, with tuples and arrays as maps."""
    if isinstance(spec, dict):
        return {name: _spec_as_maps(child) for name, child in spec.items()}
    if isinstance(spec, tuple):
        return {f"{_ITEM}{number}": _spec_as_maps(child) for number, child in enumerate(spec)}
    return {_layout(spec): Field(bytes)} if isinstance(spec, _Array) else spec


def _destination_for_maps(destination: Destination, spec: Spec) -> Destination:
    """Moves each array's pad target to the path at which the core sees that array's bytes.

    The core pads with a pattern of 8 bytes, so this leaves out dtypes that are wider.
    """
    targets = dict(destination.pad_targets)
    for path, field in fields_of(spec) if targets else ():
        if isinstance(field, _Array) and path in targets and targets[path].fill.itemsize <= 8:
            targets[*path, _layout(field)] = targets.pop(path)
    return Destination(destination.allocate, targets)


def _from_maps(block: Block, spec: Any) -> Block:
    """Turns a block that was decoded with `_spec_as_maps(spec)` into a block of `spec`."""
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
        return Prepadded(stored.items, _row_offsets(stored.offsets, spec))
    assert isinstance(stored, Strings)
    values = np.frombuffer(stored.data, spec.dtype)
    if None not in spec.shape:
        return Dense(values.reshape(count, *spec.shape))
    row: Any = spec.shape[1:]
    return Lists(Dense(values.reshape(-1, *row)), _row_offsets(stored.offsets, spec))


def _row_offsets(offsets: Indices, field: Any) -> Indices:
    """Converts offsets in bytes to offsets in rows of the field's arrays."""
    rows, remainder = np.divmod(offsets, field.dtype.itemsize * math.prod(field.shape[1:]))
    if remainder.any():
        raise ValueError("its size does not suit its dtype")
    return np.asarray(rows)


def _load(values: Strings) -> list[Any]:
    """Parses the values of an `object` field at once, by putting an array header before them."""
    loaded: list[Any] = unpack(b"".join((b"\xdd", len(values).to_bytes(4), values.data.data)))
    return loaded
