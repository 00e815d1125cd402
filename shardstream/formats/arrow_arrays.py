"""Bringing Arrow arrays into the few plain layouts that the other Arrow modules deal with.

pyarrow builds an extension type by calling whatever class has been registered for its name. The
result would depend on what a process has imported, and some classes unpickle the file's bytes. So
a schema goes through `hide_extensions` before pyarrow sees it. An extension's name then stays in
its field's metadata, and the few that change a value's meaning are applied here.
"""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.blocks.columns import Indices
from shardstream.errors import BadFileError
from shardstream.formats.interface import SHARD_BYTES

BATCH_BYTES = 2 * SHARD_BYTES
"""The size of record batch to aim for, once decoded."""

_NAME_KEY, _HIDDEN_NAME_KEY = b"ARROW:extension:name", b"hidden:extension:key"
_TENSOR = "arrow.fixed_shape_tensor"
_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def hide_extensions(schema: bytes) -> bytes:
    """Renames the key that marks extension types in a serialised schema. Its length stays."""
    return schema.replace(_NAME_KEY, _HIDDEN_NAME_KEY)


def show_extensions(schema: bytes) -> bytes:
    return schema.replace(_HIDDEN_NAME_KEY, _NAME_KEY)


def extension_name(field: Any) -> str:
    """The name of a field's extension type, or "". pyarrow makes some from Parquet's own types."""
    hidden = (field.metadata or {}).get(_HIDDEN_NAME_KEY, b"").decode(errors="replace")
    return str(getattr(field.type, "extension_name", hidden))


def fields_within(field: Any) -> Iterator[Any]:
    """Yields a field and all those that are nested in it."""
    yield field
    if pa.types.is_dictionary(field.type):
        yield from fields_within(pa.field("", field.type.value_type))
    for index in range(field.type.num_fields):
        yield from fields_within(field.type.field(index))


def plain(array: Any, field: Any) -> Any:
    """The array of `field` with its outermost encoding undone. A tensor becomes nested lists."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(array, pa.DictionaryArray):
        array = take(plain(array.dictionary, pa.field("", array.type.value_type)), array.indices)
    elif isinstance(array, pa.RunEndEncodedArray):
        ends = np.from_dlpack(array.run_ends)
        runs = ends.searchsorted(np.arange(len(array)) + array.offset, "right")
        array = take(plain(array.values, array.type.field(1)), int64_array(runs))
    elif array.type.id in _VIEWS:
        array = array.cast(_VIEWS[array.type.id])
    name = extension_name(field) if field.metadata else ""
    if name == _TENSOR and isinstance(array, pa.FixedSizeListArray):
        return _nested(array, field)
    return array.cast(pa.bool_()) if name == "arrow.bool8" else array


def needs_copy(field: Any) -> bool:
    """Whether `plain` has to copy the arrays of a field."""
    kind, name = field.type, extension_name(field)
    if name == _TENSOR and pa.types.is_fixed_size_list(kind):
        axes = _tensor_layout(field)[1]
        return axes != sorted(axes)
    encoded = pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind)
    return encoded or kind.id in _VIEWS or name == "arrow.bool8"


def _tensor_layout(field: Any) -> tuple[list[int], list[int]]:
    """The shape in which a tensor's values are stored, and the order of its axes when read."""
    try:
        described = json.loads(field.metadata[b"ARROW:extension:metadata"])
        shape = described["shape"]
        axes = described.get("permutation") or list(range(len(shape)))
        whole = all(type(number) is int and number >= 0 for number in (*shape, *axes))
        fits = whole and math.prod(shape) == field.type.list_size
        if fits and sorted(axes) == list(range(len(shape))):
            return shape, axes
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise BadFileError(f"the shape of its tensor {field.name!r} is damaged. Copy it again.")


def _nested(tensors: Any, field: Any) -> Any:
    """Turns tensors, which are stored flat, into lists of lists."""
    shape, axes = _tensor_layout(field)
    size = tensors.type.list_size
    if len(shape) < 2 or not size:
        return tensors
    values = tensors.values.slice(tensors.offset * size, len(tensors) * size)
    if axes != sorted(axes):
        order = np.arange(len(values)).reshape(len(tensors), *shape)
        values = take(values, int64_array(order.transpose(0, *np.add(axes, 1)).ravel()))
    for axis in reversed(axes[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, shape[axis])
    mask = tensors.is_null() if tensors.null_count else None
    return pa.FixedSizeListArray.from_arrays(values, shape[axes[0]], mask=mask)


def int64_array(values: Indices) -> Any:
    """The same numbers as an Arrow array. `pa.array` would import pandas."""
    buffer = pa.py_buffer(np.ascontiguousarray(values, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(values), [None, buffer])


def take(array: Any, indices: Any) -> Any:
    """`array.take(indices)`, also for the types that pyarrow can only slice."""
    try:
        return array.take(indices)
    except pa.ArrowNotImplementedError:
        null = pa.nulls(1, array.type)
        rows = (null if row is None else array.slice(row, 1) for row in indices.to_pylist())
        return pa.concat_arrays([array.slice(0, 0), *rows])


def split_if_huge(batch: Any) -> Iterator[Any]:
    """Cuts a huge record batch into copies of about `BATCH_BYTES` once decoded, one at a time."""
    size = batch.get_total_buffer_size()
    for column in batch.columns:
        if isinstance(column, pa.DictionaryArray) and (words := len(column.dictionary)):
            size += column.dictionary.get_total_buffer_size() * len(batch) // words
    if size <= 4 * BATCH_BYTES:
        yield batch
        return
    rows = len(batch) * BATCH_BYTES // size + 1
    for start in range(0, len(batch), rows):
        # A slice would still lead to all the items of the batch's lists.
        columns = [pa.concat_arrays([column.slice(start, rows)]) for column in batch.columns]
        yield pa.record_batch(columns, schema=batch.schema)


def joined(batches: Iterator[Any]) -> Iterator[Any]:
    """Joins small record batches into ones of about `BATCH_BYTES`."""
    pending, size = [], 0
    for batch in batches:
        pending.append(batch)
        size += batch.get_total_buffer_size() + 256 * batch.num_columns
        # One that is large enough by itself is not worth a copy.
        if size >= (BATCH_BYTES if len(pending) > 1 else BATCH_BYTES // 8):
            yield from _combine(pending)
            pending, size = [], 0
    yield from _combine(pending)


def _combine(batches: list[Any]) -> list[Any]:
    if len(batches) < 2 or not batches[0].num_columns:
        return batches
    try:
        return list(pa.Table.from_batches(batches).combine_chunks().to_batches())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Not all dictionaries can be united.
        return batches
