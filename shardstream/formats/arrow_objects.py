"""Turning Arrow arrays into Python objects, the same with or without pandas.

Values are those of pyarrow's `to_pylist`. But that gives nanoseconds as pandas' types, or fails
without pandas, and it fails on years past 9999. Here a time has its type from `datetime` if that
holds it exactly, and is otherwise a `numpy.datetime64` (in UTC) or a `numpy.timedelta64`.
"""

from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from itertools import islice
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from shardstream.formats.arrow_arrays import extension_name, fields_within, plain

_NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
_EPOCH = datetime(1970, 1, 1)
_INT96 = {b"shardstream": b"int96"}


def objects(array: Any, field: Any) -> list[Any]:
    """The values of an array of `field`. Raises `ValueError` for one that nothing can hold."""
    if not _is_special(field):
        return list(array.to_pylist())
    if field.metadata == _INT96:
        return list(map(_exact, *map(objects, array.flatten(), array.type)))
    array = plain(array, field)
    kind = array.type
    if kind.num_fields:
        return _nested(array)
    if _is_time(kind):
        convert = _time_converter(kind)
        array = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    elif extension_name(field) == "arrow.uuid":
        convert = _uuid
    else:
        return list(array.to_pylist())
    return [None if value is None else convert(value) for value in array.to_pylist()]


def _is_special(field: Any) -> bool:
    """Whether a field has something in it that `to_pylist` would not convert as `objects` does."""
    return any(_is_time(one.type) or extension_name(one) for one in fields_within(field))


def _is_time(kind: Any) -> bool:
    return bool(pa.types.is_temporal(kind) and not pa.types.is_interval(kind))


def _uuid(value: Any) -> Any:
    return UUID(bytes=value)


def _nested(array: Any) -> list[Any]:
    """The values of an array of structs, unions, maps or lists."""
    kind = array.type
    if pa.types.is_union(kind):
        members = dict(zip(kind.type_codes, kind, strict=True))
        return [
            objects(pa.repeat(one.value, 1), members[one.type_code])[0] if one.is_valid else None
            for one in array
        ]
    if pa.types.is_struct(kind):
        names = [field.name for field in kind]
        if len(set(names)) < len(names):
            raise ValueError("two fields of a struct have the same name")
        rows = zip(*map(objects, array.flatten(), kind), strict=True)
        present = zip(rows, array.is_valid().to_pylist(), strict=True)
        return [dict(zip(names, row, strict=True)) if valid else None for row, valid in present]
    if pa.types.is_map(kind):
        maps = _nested(array.view(pa.list_(kind.field(0))))
        return [pairs and [tuple(pair.values()) for pair in pairs] for pairs in maps]
    items = iter(objects(array.flatten(), kind.value_field))
    lengths = array.value_lengths().to_pylist()
    return [None if length is None else list(islice(items, length)) for length in lengths]


def _time_converter(kind: Any) -> Callable[[int], Any]:
    """A function from the number that is stored for a date, time or duration to its value."""
    unit: Any = getattr(kind, "unit", "D" if kind == pa.date32() else "ms")
    stamp, day, clock = pa.types.is_timestamp(kind), pa.types.is_date(kind), pa.types.is_time(kind)
    zone = pa.lib.string_to_tzinfo(kind.tz) if stamp and kind.tz else None
    epoch = date(1970, 1, 1) if day else _EPOCH.replace(tzinfo=zone and UTC)
    in_numpy = np.datetime64 if stamp or day else np.timedelta64

    def convert(number: int) -> Any:
        microseconds, rest = divmod(number * _NANOSECONDS[unit], 1000)
        if rest:
            return in_numpy(number, unit)
        try:
            span = timedelta(microseconds=microseconds)
            value: Any = epoch + span if stamp or day or clock else span
            return value.time() if clock else value.astimezone(zone) if zone else value
        except OverflowError:
            return in_numpy(number, unit)

    return convert


def int96_pair(coarse: tuple[Any, Any], fine: tuple[Any, Any]) -> tuple[Any, Any]:
    """One array and field that stand for two readings of a column with INT96 timestamps.

    No Arrow type holds such a timestamp. In microseconds (`coarse`) it loses digits, and in
    nanoseconds (`fine`) it wraps round every 584 years. `objects` puts the two together.
    """
    fields = [coarse[1].with_name("coarse"), fine[1].with_name("fine")]
    mask = coarse[0].is_null()
    pair = pa.StructArray.from_arrays([coarse[0], fine[0]], fields=fields, mask=mask)
    return pair, pa.field("", pair.type, metadata=_INT96)


def _exact(coarse: Any, fine: Any) -> Any:
    """The true value, from the two readings that `int96_pair` describes."""
    if isinstance(coarse, dict):
        return {name: _exact(value, fine[name]) for name, value in coarse.items()}
    if isinstance(coarse, list | tuple):
        return type(coarse)(map(_exact, coarse, fine))
    if not isinstance(coarse, datetime | np.datetime64):
        return coarse
    floor = _nanoseconds(coarse)
    rest = (_nanoseconds(fine) - floor) % 2**64
    if rest and abs(floor + rest) >= 2**63:
        raise ValueError(f"{coarse} and {rest} ns is too far from 1970 to keep its nanoseconds")
    return np.datetime64(floor + rest, "ns") if rest else coarse


def _nanoseconds(moment: Any) -> int:
    if isinstance(moment, np.datetime64):
        return int(moment.astype(np.int64)) * _NANOSECONDS[np.datetime_data(moment.dtype)[0]]
    since = moment - _EPOCH.replace(tzinfo=moment.tzinfo and UTC)
    return int(since // timedelta(microseconds=1)) * 1000
