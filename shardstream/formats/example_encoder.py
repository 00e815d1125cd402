"""Encoding dicts as TFRecord files of `tf.train.Example`, without TensorFlow or protobuf.

Integers become int64, floats float32, and text UTF-8 bytes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Array
from shardstream.blocks.values import numbers

_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3
_SHIFTS = np.arange(0, 64, 7, dtype=np.uint64)


def encode(elements: list[Any]) -> bytes:
    return b"".join(_framed(_example(element)) for element in elements)


def _framed(payload: bytes) -> bytes:
    """One TFRecord record: the length and the payload, each followed by its checksum."""
    length = len(payload).to_bytes(8, "little")
    return b"".join((length, _masked_crc(length), payload, _masked_crc(payload)))


def _masked_crc(data: bytes) -> bytes:
    crc = _core.crc32c(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _example(element: Any) -> bytes:
    if not isinstance(element, Mapping) or not all(isinstance(name, str) for name in element):
        raise TypeError("it is not a dict with text for keys")
    entries = [
        _field(1, _field(1, name.encode()) + _field(2, _feature(name, value)))
        for name, value in element.items()
    ]
    return _field(1, b"".join(entries))


def _feature(name: str, value: Any) -> bytes:
    """Encodes one field as a `Feature` message. Refuses numbers that the cast would change."""
    if value is None or (isinstance(value, list) and not value):
        return b""  # A feature of no kind, which agrees with whatever the other records hold.
    items = value if isinstance(value, list) else [value]
    if all(isinstance(item, str | bytes) for item in items):
        encoded = (item.encode() if isinstance(item, str) else item for item in items)
        return _field(_BYTES_LIST, b"".join(_field(1, item) for item in encoded))
    array = numbers(value)
    if array is None or array.ndim > 1 or array.dtype.kind not in "biuf":
        raise TypeError(f"field {name!r} is not a number, text, bytes or a flat sequence of those")
    floats = array.dtype.kind == "f"
    dtype = np.dtype("<f4" if floats else np.int64)
    with np.errstate(over="ignore"):
        stored = array.astype(dtype).reshape(-1)
    if not np.array_equal(stored, array.reshape(-1), equal_nan=floats):
        raise ValueError(f"field {name!r} would change as {dtype}: cast it first to allow that")
    if floats:
        return _field(_FLOAT_LIST, _field(1, stored.tobytes()))
    return _field(_INT64_LIST, _field(1, _varints(stored)))


def _varints(values: Array) -> bytes:
    """Encodes int64 values as protobuf varints: 7 bits in each byte, lowest first."""
    rests = values.view(np.uint64)[:, None] >> _SHIFTS
    needed = rests != 0
    needed[:, 0] = True
    septets = rests.astype(np.uint8) & 0x7F
    septets[rests > 0x7F] |= 0x80
    return bytes(septets[needed])


def _field(number: int, body: bytes) -> bytes:
    """A length-delimited protobuf field with this field number."""
    head, length = [number << 3 | 2], len(body)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + body
