"""Encoding dicts as Arrow tables, for writing Parquet.

The types come from the values, so two blocks may differ, as when a field is null throughout one of
them. `wider` finds the types that hold both. pyarrow's own inference is not trusted with values of
several kinds, since it would turn text into bytes and drop the time of a `datetime`.
"""

import sys
from collections.abc import Mapping
from datetime import datetime, timedelta
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.blocks.columns import Block, Dense, Indices, Lists, Struct, offsets_of
from shardstream.blocks.structure import flattened
from shardstream.blocks.values import Kind, kind_of

_SEQUENCES = (Kind.LIST, Kind.TUPLE, Kind.ARRAY, Kind.RAGGED)
_ORDINARY = frozenset({type(None), bool, int, float, str, bytes, list, dict})


def table_of(block: Block) -> Any:
    """The block's elements as a table's rows. Raises TypeError or ValueError if one is unfit."""
    column = _from_block(block)
    if not pa.types.is_struct(column.type) or column.null_count:
        raise TypeError("it is not a dict. Give it a field's name with map")
    return pa.Table.from_struct_array(column)


def wider(first: Any, second: Any) -> Any:
    """The schema that holds the rows of both. Raises TypeError if there is none."""
    return pa.schema(_wider(pa.struct(first), pa.struct(second), ""))


def widened(table: Any, schema: Any) -> Any:
    """The same rows under a `wider` schema. Raises ValueError if a number would be rounded."""
    if table.schema == schema:
        return table
    rows = [_cast(batch.to_struct_array(), pa.struct(schema)) for batch in table.to_batches()]
    return pa.Table.from_batches(map(pa.RecordBatch.from_struct_array, rows), schema)


def _from_block(block: Block) -> Any:
    """Converts columns of numbers in bulk, and anything else by way of its values."""
    if isinstance(block, Struct) and block.kind is dict:
        return _struct({name: _from_block(column) for name, column in block.fields.items()})
    if isinstance(block, Lists):
        return _lists(block.offsets, _from_block(block.items))
    # Python's empty lists have no dtype.
    if isinstance(block, Dense) and (block.array.size or not block.native):
        return _from_array(block.array)
    return _from_values(block.elements())


def _from_array(array: Any) -> Any:
    if array.ndim > 1:
        items = array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
        return _lists(np.arange(len(array) + 1) * array.shape[1], _from_array(items))
    if array.dtype.kind in "OSU":
        return _from_values(array.tolist())
    if array.dtype.kind in "Mm":
        array = _in_arrows_unit(array)
    return pa.array(array.astype(array.dtype.newbyteorder("="), copy=False))


def _in_arrows_unit(times: Any) -> Any:
    """NumPy's times in a unit that Arrow has. pyarrow would misread one such as "10s" as "s"."""
    kind, unit = times.dtype.kind, np.datetime_data(times.dtype)[0]
    if kind == "M" and unit in ("Y", "M", "W", "D"):
        unit = "D"
    elif unit in ("W", "D", "h", "m", "generic"):
        unit = "s"
    return times.astype(f"{kind}8[{unit}]", copy=False)


def _is_missing(value: Any) -> bool:
    """Whether a value is NumPy's or pandas' stand-in for None."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NaT or value is pandas.NA)


def _from_values(values: list[Any]) -> Any:
    """Converts Python values, of which all but the Nones must be of one kind."""
    if not _ORDINARY.issuperset(map(type, values)):
        values = [None if _is_missing(value) else value for value in values]
    present = [value for value in values if value is not None]
    if not present:
        return pa.nulls(len(values))
    kinds = set(map(_kind, dict(zip(map(type, present), present, strict=True)).values()))
    if len(kinds) > 1:
        raise TypeError(f"a field mixes {' and '.join(sorted(kinds))}")
    if kinds == {"dicts"}:
        names = dict.fromkeys(chain.from_iterable(present))
        column = _struct({name: _from_values([row.get(name) for row in present]) for name in names})
    elif kinds == {"sequences"}:
        column = _sequences(present)
    elif kinds == {"numbers"} and kind_of(type(present[0])) is Kind.ARRAY:
        column = _from_scalar_arrays(present)
    elif kinds <= {"datetime", "time", "timedelta"}:
        column = _from_times(present)
    elif kinds <= {"datetime64", "timedelta64"}:
        if len(dtypes := {str(one.dtype) for one in present}) > 1:
            raise TypeError(f"a field mixes {' and '.join(sorted(dtypes))}")
        column = _from_array(np.array(present))
    else:
        column = pa.array(present)
    if len(present) == len(values):
        return column
    missing = np.array([value is None for value in values])
    return column.take(pa.array(np.cumsum(~missing) - 1, mask=missing))


def _from_scalar_arrays(values: list[Any]) -> Any:
    """Converts arrays with no axes. Stacking those of several dtypes could round them."""
    arrays = list(map(np.asarray, values))
    if len({array.dtype for array in arrays}) == 1:
        return _from_array(np.stack(arrays))
    return _from_values([array[()] for array in arrays])


def _from_times(values: list[Any]) -> Any:
    """Converts datetimes, times of day or durations, and keeps the nanoseconds of pandas' types."""
    zoned = {getattr(value, "tzinfo", None) is not None for value in values}
    if len(zoned) > 1:
        raise TypeError("a field has times with a time zone and times without")
    column = pa.array(values)
    if pa.types.is_time(column.type) and True in zoned:
        raise TypeError("Parquet has no time of day with a time zone")
    if any(getattr(value, "nanosecond", 0) for value in values):
        return pa.array(values, pa.timestamp("ns", column.type.tz))
    if any(getattr(value, "nanoseconds", 0) for value in values):
        return pa.array(values, pa.duration("ns"))
    return column


def _kind(value: Any) -> str:
    """What a value is, in words. Those of one kind can share a column."""
    cls: type = type(value)
    kind = kind_of(cls)
    if isinstance(value, Mapping):
        return "dicts"
    if isinstance(value, set | frozenset | np.ma.MaskedArray):
        raise TypeError(f"Parquet has no {cls.__name__}")
    if kind in _SEQUENCES and getattr(value, "ndim", None) != 0:
        return "sequences"
    if isinstance(value, bool | np.bool_):
        return "bool"
    for base in datetime, timedelta, np.datetime64, np.timedelta64:
        if isinstance(value, base):
            return base.__name__
    return "numbers" if kind in (Kind.NUMBER, Kind.ARRAY) else cls.__name__.rstrip("_")


def _sequences(rows: list[Any]) -> Any:
    if flat := flattened(rows):
        return _from_block(flat)
    offsets = offsets_of([*map(len, rows)])
    if all(kind_of(type(row)) is Kind.ARRAY for row in rows):
        arrays = list(map(np.asarray, rows))
        if len({(array.dtype, array.shape[1:]) for array in arrays}) == 1:
            return _lists(offsets, _from_array(np.concatenate(arrays)))
    return _lists(offsets, _from_values(list(chain.from_iterable(rows))))


def _lists(offsets: Indices, items: Any) -> Any:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items)


def _struct(fields: dict[Any, Any]) -> Any:
    if not fields or not all(isinstance(name, str) for name in fields):
        raise TypeError("a dict is empty, or has a key that is not text")
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def _wider(first: Any, second: Any, path: str) -> Any:
    """The type that holds both, for the field at `path`."""
    types = pa.types
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    if types.is_list(first) and types.is_list(second):
        return pa.list_(_wider(first.value_type, second.value_type, path))
    if types.is_struct(first) and types.is_struct(second):
        fields = {field.name: field.type for field in first}
        for field in second:
            inner = f"{path}.{field.name}".removeprefix(".")
            fields[field.name] = _wider(fields.get(field.name, pa.null()), field.type, inner)
        return pa.struct(fields)
    pair = first, second
    if (
        all(types.is_integer(one) or types.is_floating(one) for one in pair)
        or all(map(types.is_decimal, pair))
        or all(map(types.is_timestamp, pair))
        or all(map(types.is_duration, pair))
    ):
        schemas = [pa.schema({path: one}) for one in pair]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    raise TypeError(f"field {path!r} is {first} in some elements and {second} in others")


def _cast(column: Any, target: Any) -> Any:
    """Casts a column, and adds the fields that it lacks as nulls."""
    if column.type == target:
        return column
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), target)
    if pa.types.is_list(target):
        lengths = column.value_lengths().fill_null(0).to_numpy()
        offsets = pa.array(offsets_of(lengths), pa.int32())
        items = _cast(column.flatten(), target.value_type)
        return pa.ListArray.from_arrays(offsets, items, mask=column.is_null())
    if pa.types.is_struct(target):
        has = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
        fields = [_cast(has.get(f.name, pa.nulls(len(column))), f.type) for f in target]
        return pa.StructArray.from_arrays(fields, fields=list(target), mask=column.is_null())
    return column.cast(target)
