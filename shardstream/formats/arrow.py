"""Arrow's columns as surveys and as blocks.

Numbers, text, bytes, lists of those and structs that are never null stay columns. Any other field
is what `to_pylist` gives. Buffers are read directly, since pyarrow's own conversions load pandas.

A survey is a tree. A node has the `count` of its values that are not null and their `kinds`; for
lists also `lengths` and `items`, and for structs `fields`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.blocks.columns import (
    ABSENT,
    NULL,
    Array,
    Block,
    Dense,
    Indices,
    Lists,
    Nullable,
    Objects,
    Strings,
    Struct,
)
from shardstream.blocks.spec import Field, Path, Spec, fields_of, label
from shardstream.errors import BadFileError
from shardstream.formats.base import Survey
from shardstream.formats.widening import common_dtype, lengths_of, spread, widest

_NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_KINDS = {
    **{pa.from_numpy_dtype(np.dtype(name)).id: name for name in _NUMBERS.split()},
    **{kind.id: "str" for kind in (pa.string(), pa.large_string(), pa.string_view())},
    **{kind.id: "bytes" for kind in (pa.binary(), pa.large_binary(), pa.binary_view())},
    **{kind(pa.null()).id: "list" for kind in (pa.list_, pa.large_list)},
    pa.binary(1).id: "bytes",
    pa.list_(pa.null(), 1).id: "list",
    pa.struct([]).id: "struct",
}


def survey(schema: Any, batches: Iterable[Any]) -> Survey:
    root = _survey(pa.nulls(0, pa.struct(schema)))
    for batch in batches:
        batch.validate(full=True)
        root = merge([root, _survey(batch.to_struct_array())])
    return root


def _survey(array: Any) -> Survey:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind, count = _KINDS.get(array.type.id, "object"), len(array) - array.null_count
    node = {"count": count, "kinds": {kind: count}}
    if kind == "list":
        lengths = array.value_lengths().drop_null().cast(pa.int64())
        distinct, counts = np.unique(_buffer(lengths, np.int64, len(lengths)), return_counts=True)
        node["lengths"] = spread(zip(distinct.tolist(), counts.tolist(), strict=True))
        node["items"] = _survey(array.flatten())
    elif kind == "struct":
        fields = zip(array.type, array.flatten(), strict=True)
        node["fields"] = {field.name: _survey(child) for field, child in fields}
    return node


def merge(nodes: Sequence[Survey]) -> Survey:
    kinds: Counter[str] = Counter()
    fields: dict[str, list[Survey]] = {}
    for node in nodes:
        kinds.update(node["kinds"])
        for name, child in node.get("fields", {}).items():
            fields.setdefault(name, []).append(child)
    merged = {"count": kinds.total(), "kinds": dict(kinds)}
    if fields:
        merged["fields"] = {name: merge(children) for name, children in fields.items()}
    if lists := [node for node in nodes if "items" in node]:
        merged["lengths"] = widest(node["lengths"] for node in lists)
        merged["items"] = merge([node["items"] for node in lists])
    return merged


def spec(root: Survey) -> Spec:
    return {name: _spec(node, root["count"]) for name, node in root.get("fields", {}).items()}


def _spec(node: Survey, expected: int) -> Spec:
    # The type of a column with no values is whatever its writer guessed, so it counts last.
    kinds = {kind for kind, count in node["kinds"].items() if count} or set(node["kinds"])
    nullable = node["count"] < expected
    if kinds == {"struct"} and not nullable:
        return spec(node)
    if kinds == {"list"}:
        lengths = lengths_of(node["lengths"])
        item = _spec(node["items"], lengths.total)
        if isinstance(item, Field) and item.dtype is not object and not item.nullable:
            fixed = lengths.shortest == lengths.longest and not nullable
            size = lengths.longest if fixed else None
            return Field(item.dtype, (size, *item.shape), nullable, lengths)
    elif kinds in ({"str"}, {"bytes"}):
        return Field(str if "str" in kinds else bytes, (), nullable)
    elif kinds <= set(_NUMBERS.split()):
        dtype = common_dtype([np.dtype(kind) for kind in kinds])
        return Field(object if dtype is None else dtype, (), nullable)
    return Field(object, (), nullable)


def joined(batches: list[Any]) -> list[Any]:
    """As few batches as can hold these rows."""
    if len(batches) < 2 or not batches[0].num_columns:
        return batches
    return list(pa.Table.from_batches(batches).combine_chunks().to_batches())


def pack(batch: Any, spec: Spec) -> memoryview:
    """An IPC stream of the leaves of `spec` that the batch has."""
    columns = {}
    for path, field in fields_of(spec):
        if (array := _leaf(batch, path)) is not None:
            columns[repr(path)] = array if field.dtype is object else _cast(array, field)
    leaves = pa.record_batch(list(columns.values()), names=list(columns))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, leaves.schema) as writer:
        writer.write_batch(leaves)
    return memoryview(sink.getvalue()).cast("B")


def _leaf(batch: Any, path: Path) -> Any:
    if path[0] not in batch.schema.names:
        return None
    array = batch.column(path[0])
    for name in path[1:]:
        if array.type.get_field_index(name) < 0:
            return None
        array = array.field(name)
    return array


def _cast(array: Any, field: Field) -> Any:
    kind = _type_of(field)
    return pa.nulls(len(array), kind) if array.null_count == len(array) else array.cast(kind)


def _type_of(field: Field) -> Any:
    if field.dtype is str or field.dtype is bytes:
        kind = pa.large_string() if field.dtype is str else pa.large_binary()
    else:
        kind = pa.null() if field.dtype is object else pa.from_numpy_dtype(field.dtype)
    for _ in field.shape:
        kind = pa.large_list(kind)
    return kind


def pick(stream: memoryview, rows: Indices, spec: Spec) -> Block:
    """These rows of what `pack` gave."""
    batch = pa.ipc.open_stream(pa.py_buffer(stream)).read_next_batch()
    indices = pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)])
    taken = batch.take(indices) if batch.num_columns else batch
    return _block(dict(zip(taken.schema.names, taken.columns, strict=True)), len(rows), spec, ())


def _block(leaves: dict[str, Any], count: int, spec: Spec, path: Path) -> Block:
    if isinstance(spec, dict):
        fields = {name: _block(leaves, count, part, (*path, name)) for name, part in spec.items()}
        return Struct(fields, count)
    assert isinstance(spec, Field)
    absent = repr(path) not in leaves
    array = pa.nulls(count, _type_of(spec)) if absent else leaves[repr(path)]
    values = _objects(array, path) if spec.dtype is object else _values(array, spec, spec.shape)
    if not spec.nullable:
        return values
    return Nullable(values, _bits(array.is_null()) * np.uint8(ABSENT if absent else NULL))


def _objects(array: Any, path: Path) -> Objects:
    try:
        return Objects(array.to_pylist(), opaque=True)
    except (ValueError, OverflowError) as error:
        raise BadFileError(
            f"{label(path)} has a value that Python cannot hold. Leave it out with fields=. "
            f"pyarrow says: {error}"
        ) from error


def _values(array: Any, field: Field, shape: tuple[int | None, ...]) -> Block:
    if field.numeric and not shape:
        numbers = (
            _bits(array) if field.dtype == np.bool_ else _buffer(array, field.dtype, len(array))
        )
        return Dense(numbers, native=True)
    offsets = _buffer(array, np.int64, len(array) + 1)
    if not shape:
        data = np.frombuffer(array.buffers()[2] or bytearray(), np.uint8, offsets[-1])
        return Strings(data, offsets, field.dtype is str)
    items = _values(array.values.slice(0, offsets[-1]), field, shape[1:])
    if shape[0] is None or not isinstance(items, Dense):
        return Lists(items, offsets)
    return Dense(items.array.reshape(len(array), shape[0], *items.array.shape[1:]), native=True)


def _buffer(array: Any, dtype: Any, count: int) -> Array:
    """A copy of the values, or offsets, of an array that is no slice of another."""
    return np.frombuffer(array.buffers()[1] or b"", dtype, count).copy()


def _bits(array: Any) -> Array:
    packed = _buffer(array, np.uint8, (len(array) + 7) // 8)
    return np.unpackbits(packed, count=len(array), bitorder="little").view(np.bool_)
