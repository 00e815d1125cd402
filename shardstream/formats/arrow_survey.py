"""Surveying Arrow record batches, and telling the fields of a corpus from the survey.

Numbers, text, bytes, lists of those, and structs that are never null stay columns. Any other field
holds Python objects.

A survey is a tree of dicts. Each node has the `count` of its values that are not null, and their
`kinds`. A list's node also has `lengths` and `items`, and a struct's has `fields`.

A node's `bytes` are the size of its values once decoded. Shuffled orders depend on them, so they
are counted from the values, and not from pyarrow's buffers: a number's width, a string's length and
4, a list's items and 4, and 8 for a value of another kind. A manifest of version 1 lacks them.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError
from shardstream.formats.arrow_arrays import extension_name, plain, split_if_huge
from shardstream.formats.interface import Survey
from shardstream.formats.widening import (
    length_stats_of,
    lengths_of,
    lossless_dtype,
    merge_length_stats,
)

_NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_WIDTHS = {"list": 4, **{name: np.dtype(name).itemsize for name in _NUMBERS.split()}}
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
    """Validates and surveys record batches. `schema` gives the columns even if there is no row."""
    if len(set(schema.names)) < len(schema.names):
        raise BadFileError("two of its columns have the same name. Rename one.")
    root = _survey_columns(0, schema, [pa.nulls(0, field.type) for field in schema])
    for batch in batches:
        batch.validate(full=True)
        found = (_survey_columns(len(part), schema, part.columns) for part in split_if_huge(batch))
        root = merge([root, *found])
    return root


def _survey_columns(count: int, fields: Iterable[Any], arrays: list[Any]) -> Survey:
    """The survey node of a struct or a record batch that has `count` values."""
    nodes = {field.name: _survey(array, field) for field, array in zip(fields, arrays, strict=True)}
    size = sum(node["bytes"] for node in nodes.values())
    return {"count": count, "kinds": {"struct": count}, "fields": nodes, "bytes": size}


def _survey(array: Any, field: Any) -> Survey:
    """The survey node of one Arrow array, with those of its children."""
    array = plain(array, field)
    kind, count = _KINDS.get(array.type.id, "object"), len(array) - array.null_count
    if kind == "struct":
        return _survey_columns(count, array.type, array.flatten())
    size = _own_bytes(array, kind, count)
    if extension_name(field) == "arrow.uuid":
        kind = "object"
    node = {"count": count, "kinds": {kind: count}, "bytes": size}
    if kind == "list":
        lengths = array.value_lengths().drop_null().cast(pa.int64())
        values = np.frombuffer(lengths.buffers()[1] or b"", np.int64, count, 8 * lengths.offset)
        node["lengths"] = length_stats_of(values)
        node["items"] = _survey(array.flatten(), array.type.value_field)
        node["bytes"] += node["items"]["bytes"]
    return node


def _own_bytes(array: Any, kind: str, count: int) -> int:
    """The decoded size of an array's `count` values, leaving out the items of lists."""
    if isinstance(array, pa.MapArray):
        pairs = pa.list_(array.type.field(0))
        return int(_survey(array.view(pairs), pa.field("", pairs))["bytes"])
    if isinstance(array, pa.FixedSizeBinaryArray) and kind == "bytes":
        return int(count * (4 + array.type.byte_width))
    if kind in ("str", "bytes") and count:
        wide = isinstance(array, pa.LargeStringArray | pa.LargeBinaryArray)
        offsets = np.frombuffer(
            array.buffers()[1], np.int64 if wide else np.int32, array.offset + len(array) + 1
        )
        return 4 * count + int(offsets[-1] - offsets[array.offset])
    return count * _WIDTHS.get(kind, 8)


def merge(nodes: Sequence[Survey]) -> Survey:
    """Combines survey nodes of the same field, or the roots of several surveys."""
    kinds: Counter[str] = Counter()
    fields: dict[str, list[Survey]] = {}
    for node in nodes:
        kinds.update(node["kinds"])
        for name, child in node.get("fields", {}).items():
            fields.setdefault(name, []).append(child)
    merged = {"count": kinds.total(), "kinds": dict(kinds)}
    if all("bytes" in node for node in nodes):
        merged["bytes"] = sum(node["bytes"] for node in nodes)
    if fields:
        merged["fields"] = {name: merge(children) for name, children in fields.items()}
    if lists := [node for node in nodes if "items" in node]:
        merged["lengths"] = merge_length_stats(node["lengths"] for node in lists)
        merged["items"] = merge([node["items"] for node in lists])
    return merged


def spec(root: Survey) -> Spec:
    """The spec of a survey's root, or of a struct's node: a dict of its fields."""
    return {name: _spec(node, root["count"]) for name, node in root.get("fields", {}).items()}


def _spec(node: Survey, expected: int) -> Spec:
    """The spec of one survey node. It is nullable if it has fewer than `expected` values."""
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
        dtype = lossless_dtype([np.dtype(kind) for kind in kinds])
        return Field(object if dtype is None else dtype, (), nullable)
    return Field(object, (), nullable)
