"""Finding the leaves of a spec in a record batch, and keeping them in the cache.

A section's unpacked form is a series of Arrow IPC streams, each of one record batch and followed by
that batch's number columns, interleaved (see `arrow_numbers.py`). The batch has a column of nulls,
which counts the rows, and a column for each other leaf which the file has, named by its number
among those. Lists of integers are kept in the narrowest unsigned type that holds the batch's, since
token ids are often stored four times as wide as they are.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from shardstream.blocks.columns import Indices
from shardstream.blocks.spec import Field, Path, Spec, fields_of
from shardstream.formats.arrow_arrays import plain
from shardstream.formats.arrow_numbers import FieldGroups

Leaf: TypeAlias = tuple[Any, Any]
"""An Arrow array, and the Arrow field that describes it."""

_ALIGNMENT = 8
"""Arrow wants a stream to begin at a multiple of this."""


class Leaves(NamedTuple):
    """Consecutive rows, as an array for each leaf of a spec, or None where the file has none."""

    rows: int
    columns: list[Leaf | None]


class MappedBatch(NamedTuple):
    """A record batch that is ready to be gathered from."""

    others: Leaves
    """The leaves that are not number columns."""
    number_addresses: Indices
    """Where the number columns are, as the kernels' `BatchNumbers`."""
    owner: Any
    """What keeps the memory at those addresses alive."""


def leaves_of(batch: Any, spec: Spec) -> Leaves:
    """Finds each leaf of `spec` in a record batch.

    Unless a leaf holds Python objects, its encodings are undone and it is cast to the spec's dtype.
    """
    schema, columns = batch.schema, []
    for path, field in fields_of(spec):
        index = schema.get_field_index(path[0])
        leaf = None if index < 0 else _find((batch.column(index), schema.field(index)), path[1:])
        if leaf and field.dtype is not object:
            array = _conform(*leaf, field, len(field.shape))
            leaf = leaf if array is leaf[0] else (array, pa.field("", array.type))
        columns.append(leaf)
    return Leaves(len(batch), columns)


def _find(leaf: Leaf | None, path: Path) -> Leaf | None:
    """Follows `path` through nested structs."""
    if not (leaf and path):
        return leaf
    array = plain(*leaf)
    if not pa.types.is_struct(array.type) or (index := array.type.get_field_index(path[0])) < 0:
        return None
    return _find((array.field(index), array.type.field(index)), path[1:])


def _conform(array: Any, described: Any, field: Field, depth: int) -> Any:
    """Undoes the encodings at each of an array's `depth` levels of lists, and casts its items.

    `described` is the array's Arrow field, and `field` the spec's. It copies only what it must.
    """
    if not depth and array.type == _arrow_type(field.dtype) and array.null_count == 0:
        return array
    array = plain(array, described)
    kind = array.type
    if array.null_count == len(array):  # Its type is its writer's guess, and may not be the spec's.
        return pa.Array.from_buffers(pa.null(), len(array), [None])
    if not depth:
        wanted = _arrow_type(field.dtype) if field.numeric else kind
        return array if kind == wanted else array.cast(wanted)
    return _with_items(array, _conform(array.values, kind.value_field, field, depth - 1))


def _with_items(array: Any, items: Any) -> Any:
    """A list array with its items replaced by as many others, which may be of another type."""
    kind = array.type
    if pa.types.is_large_list(kind):
        kind = pa.large_list(items.type)
    else:
        kind = pa.list_(items.type, getattr(kind, "list_size", -1))
    own = array.buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(kind, len(array), own, array.null_count, array.offset, [items])


def _narrowed(array: Any, depth: int) -> Any:
    """An array that `_conform` made, with its integers in as few bytes as they need."""
    if depth and array.type.num_fields:
        return _with_items(array, _narrowed(array.values, depth - 1))
    if not pa.types.is_integer(array.type) or array.null_count or not len(array):
        return array
    width = array.type.byte_width
    # Read as unsigned, a negative number needs all of its bytes.
    values = np.frombuffer(array.buffers()[1], f"u{width}", len(array), array.offset * width)
    if (dtype := np.min_scalar_type(values.max())).itemsize == width:
        return array
    narrow = pa.allocate_buffer(len(array) * dtype.itemsize)
    np.copyto(np.frombuffer(narrow, dtype), values, casting="unsafe")
    return pa.Array.from_buffers(_arrow_type(dtype), len(array), [None, narrow])


@cache
def _arrow_type(dtype: Any) -> Any:
    return pa.from_numpy_dtype(dtype) if isinstance(dtype, np.dtype) else pa.null()


class _Parts(list[memoryview]):
    """A file for pyarrow that keeps the buffers written to it, and so copies none."""

    closed = False

    def write(self, data: Any) -> None:
        if len(data):
            self.append(memoryview(data).cast("B"))


def serialised(leaves: Leaves, spec: Spec) -> Iterator[memoryview]:
    """Yields the unpacked form of these rows in parts: an IPC stream, then the number columns."""
    fields = FieldGroups.of(spec)
    numbers: list[Any] = []
    others: list[Leaf | None] = []
    for (path, field), leaf in zip(fields_of(spec), leaves.columns, strict=True):
        # A slice is left as it is, or the items of the whole would be narrowed for each.
        if leaf and field.numeric and field.shape and not leaf[0].offset:
            array = _narrowed(leaf[0], len(field.shape))
            others.append((array, pa.field("", array.type)))
        elif path[0] not in fields.numbers:
            others.append(leaf)
        elif leaf and not leaf[0].null_count:
            numbers.append(leaf[0])
        else:
            raise pa.ArrowInvalid(f"{path[0]!r} lacks values that it had when it was indexed.")
    present = {str(number): leaf for number, leaf in enumerate(others) if leaf}
    present["rows"] = pa.nulls(leaves.rows), pa.field("", pa.null())
    schema = pa.schema(field.with_name(name) for name, (_, field) in present.items())
    parts = _Parts()
    with pa.ipc.new_stream(pa.PythonFile(parts, "w"), schema) as writer:
        writer.write_batch(pa.record_batch([array for array, _ in present.values()], schema=schema))
    yield from parts
    yield from fields.interleaved(numbers, leaves.rows)
    yield memoryview(bytes(-leaves.rows * fields.row_size % _ALIGNMENT))


def deserialised(data: memoryview, fields: FieldGroups) -> Iterator[MappedBatch]:
    """Reads a section's unpacked form, without copying it."""
    source, count = pa.BufferReader(pa.py_buffer(data)), len(list(fields_of(fields.others)))
    while source.tell() < len(data):
        (batch,) = pa.ipc.open_stream(source)
        batch.validate()
        found = {leaf[1].name: leaf for leaf in zip(batch.columns, batch.schema, strict=True)}
        others = Leaves(len(batch), [found.get(str(number)) for number in range(count)])
        size = len(batch) * fields.row_size
        numbers = source.read_buffer(size + -size % _ALIGNMENT)
        yield MappedBatch(others, fields.addresses_in_rows(numbers, len(batch)), numbers)
