"""The 128-bit hash by which `unique` and `sliding` recognise equal keys, whatever their types.

`hashing.key_hash` would not do. It has 64 bits, even for the items of a tuple, and cannot change
because stored splits depend on it. This hash is never stored.
"""

import hashlib
import marshal
import os
from collections.abc import Mapping, Set
from datetime import UTC, date, datetime, time, timedelta
from typing import Any
from uuid import UUID

import numpy as np

from shardstream.errors import ElementError

_PLAIN = frozenset({str, bytes, int, type(None)})


def key_digest(key: Any) -> bytes:
    """Sixteen bytes that are the same for equal keys, such as 7, 7.0 and `np.int32(7)`."""
    return hashlib.sha256(_encoded(key)).digest()[:16]


def _encoded(value: Any) -> bytes:
    return marshal.dumps(_normal(value), 2)  # Versions above 2 mark shared objects.


def _normal(value: Any) -> Any:
    """A form that equal values share: a plain value, a list, or a tuple that names its kind."""
    if type(value) in _PLAIN:
        return value
    match value:
        case list() | tuple():
            plain = _PLAIN.issuperset(map(type, value))
            return list(value if plain else map(_normal, value))
        case np.ndarray() if value.dtype.kind in "mM":  # `tolist` would lose their unit.
            return _normal(list(value) if value.ndim else value[()])
        case datetime() | timedelta() if hasattr(value, "to_numpy"):  # pandas' have nanoseconds.
            return _normal(value.to_numpy())
        case datetime(tzinfo=zone) if zone is not None:
            return _normal(value.astimezone(UTC).replace(tzinfo=None))
        case date() | np.datetime64():
            return "date", str(np.datetime_as_string(np.datetime64(value), unit="auto"))
        case timedelta() | np.timedelta64():
            return "duration", np.timedelta64(value).astype("m8[ns]").tobytes()
        case np.ndarray() | np.generic() if value.dtype != np.longdouble:
            return _normal(value.tolist())
        case str():
            return str.__str__(value)
        case bytes() | bytearray() | memoryview():
            return bytes(value)
        case Mapping():
            return "dict", sorted(map(_encoded, value.items()))
        case Set():
            return "set", sorted(map(_encoded, value))
        case time() | UUID() | os.PathLike():
            return type(value).__name__, str(value)
    return _number(value)


def _number(value: Any) -> Any:
    """The exact value of a bool, float, Decimal or Fraction. All NaNs are one key."""
    if not hasattr(value, "as_integer_ratio"):
        raise ElementError(
            "A key must be text, bytes, a number, a date, or a list, array or dict of them, not "
            f"{type(value).__name__}. Give a function that returns one."
        )
    try:
        numerator, denominator = value.as_integer_ratio()
    except (OverflowError, ValueError):
        return "number", str(float(value))
    return int(numerator) if denominator == 1 else ("number", numerator, denominator)
