"""The encodings of an MDS column: checking its values while indexing, and decoding them.

Every function here takes the values of one column as `Records`, with one span of bytes for each.
Images and pickles stay bytes.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from shardstream.blocks.columns import Block, Dense, Lists, Objects, Strings, offsets_of
from shardstream.blocks.spec import Field
from shardstream.errors import BadFileError
from shardstream.formats.indexed import collected, collected_lists
from shardstream.formats.interface import Records
from shardstream.formats.widening import length_stats

_DTYPES = {
    8: "uint8",
    16: "uint16",
    32: "uint32",
    64: "uint64",
    9: "int8",
    17: "int16",
    33: "int32",
    65: "int64",
    18: "float16",
    34: "float32",
    66: "float64",
}
"""The dtypes of scalars and arrays, by the code that an array may begin with."""
_NDARRAY = re.compile(rf"ndarray(?::|:({'|'.join(_DTYPES.values())})(?::([\d, ]+))?)?")
_BYTE, _SIZE = np.dtype(np.uint8), np.dtype("<u4")

INVALID = (ValueError, ArithmeticError, LookupError, RecursionError)
"""What checking a value that is not of its column's encoding may raise."""


class ValueType(NamedTuple):
    """The type of some of a column's values. A survey has the length stats of each type."""

    dtype: str
    """The name of a NumPy dtype, or "str", "bytes" or "object"."""
    shape: tuple[int | None, ...] = ()


ValueTypes = dict[ValueType, list[Any]]
"""The types that a column's values have, each with its length stats."""


class Encoding:
    """The encoding of bytes, and the base of the others."""

    size: int | None = None
    """The bytes in a value, if all have the same number. Otherwise each sample states it."""

    def survey(self, values: Records) -> ValueTypes:
        """Checks the values, raising one of `INVALID`, and says what types they have."""
        return {ValueType("bytes"): []}

    def decode(self, values: Records, field: Field) -> Block:
        """The values as a block of `field`, unless that is `object`: then any block will do."""
        return _strings(values, text=False)


class _Text(Encoding):
    """Text in UTF-8."""

    def survey(self, values: Records) -> ValueTypes:
        for value in _strings(values, text=False).elements():
            value.decode()
        return {ValueType("str"): []}

    def decode(self, values: Records, field: Field) -> Block:
        return _strings(values, text=True)


class _Fixed(Encoding):
    """Numbers, or arrays of one dtype and shape. With `native`, users see Python's numbers."""

    def __init__(self, dtype: str, shape: tuple[int, ...] = (), native: bool = False) -> None:
        self._dtype, self._shape, self._native = np.dtype(dtype), shape, native
        self.size = self._dtype.itemsize * math.prod(shape)

    def survey(self, values: Records) -> ValueTypes:
        return {ValueType(self._dtype.name, self._shape): []}

    def decode(self, values: Records, field: Field) -> Block:
        shape = (len(values.starts), *self._shape)
        return Dense(collected(values, shape, self._dtype), self._native)


class _Parsed(Encoding):
    """Values that `parse` makes of their bytes. They are a column of `dtype` if they all fit it."""

    def __init__(self, parse: Callable[[bytes], Any], dtype: str = "object") -> None:
        self._parse, self._dtype = parse, dtype

    def survey(self, values: Records) -> ValueTypes:
        parsed = self._parsed(values)
        fits = self._dtype != "int64" or -(1 << 63) <= min(parsed) <= max(parsed) < 1 << 63
        return {ValueType(self._dtype if fits else "object"): []}

    def decode(self, values: Records, field: Field) -> Block:
        parsed = self._parsed(values)
        return Dense(np.array(parsed, field.dtype), True) if field.numeric else Objects(parsed)

    def _parsed(self, values: Records) -> list[Any]:
        return list(map(self._parse, _strings(values, text=False).elements()))


class _Images(Encoding):
    """Lists of images: after `skip` unused bytes, their number, their sizes and their bytes."""

    def __init__(self, skip: int) -> None:
        self._skip = skip

    def survey(self, values: Records) -> ValueTypes:
        counts = Counter(map(len, self._lists(values)))
        return {ValueType("bytes", (None,)): length_stats(counts.items())}

    def decode(self, values: Records, field: Field) -> Block:
        lists = self._lists(values)
        images = Objects([image for images in lists for image in images])
        return Lists(images, offsets_of(list(map(len, lists))))

    def _lists(self, values: Records) -> list[list[bytes]]:
        lists = []
        for value in _strings(values, text=False).elements():
            count = int(np.frombuffer(value, _SIZE, 1, self._skip)[0])
            sizes = np.frombuffer(value, _SIZE, count, self._skip + 4)
            ends = (offsets_of(sizes) + self._skip + 4 + sizes.nbytes).tolist()
            if ends[-1] != len(value):
                raise ValueError("its images' sizes do not add up")
            lists.append(list(map(value.__getitem__, map(slice, ends, ends[1:]))))
        return lists


class _Arrays(Encoding):
    """Arrays that each begin with their shape and, unless `dtype` is given, first with their dtype.

    A shape is one byte and then the sizes. The byte's upper six bits are the number of axes, and
    its lower two are the logarithm of the bytes in each size.
    """

    def __init__(self, dtype: str | None) -> None:
        self._dtype = dtype

    def survey(self, values: Records) -> ValueTypes:
        heads, bodies = self._split(values)
        sizes = (bodies.stops - bodies.starts).tolist()
        pairs = Counter(zip(_strings(heads, text=False).elements(), sizes, strict=True))
        lengths: dict[ValueType, list[tuple[int, int]]] = {}
        for (head, size), count in pairs.items():
            dtype, shape = self._parse(head)
            if not size or size != np.dtype(dtype).itemsize * math.prod(shape):
                raise ValueError(f"it does not have the size of {dtype}{list(shape)}")
            lengths.setdefault(ValueType(dtype, (None, *shape[1:])), []).append((shape[0], count))
        return {kind: length_stats(counts) for kind, counts in lengths.items()}

    def decode(self, values: Records, field: Field) -> Block:
        heads, bodies = self._split(values)
        if isinstance(field.dtype, np.dtype):
            row = [size or 0 for size in field.shape[1:]]
            items, offsets = collected_lists(bodies, field.dtype, *row)
            if field.shape[0] is None:
                return Lists(Dense(items), offsets)
            return Dense(items.reshape(len(values.starts), field.shape[0], *row))
        layouts = map(self._parse, _strings(heads, text=False).elements())
        pairs = zip(layouts, _strings(bodies, text=False).elements(), strict=True)
        return Objects([np.ndarray(shape, dtype, bytearray(b)) for (dtype, shape), b in pairs])

    def _split(self, values: Records) -> tuple[Records, Records]:
        """The spans of each array's dtype and shape, and the spans of its numbers."""
        at = values.starts + (self._dtype is None)
        codes = collected(values._replace(starts=at, stops=at + 1), (len(at),), _BYTE)
        middles = at + 1 + ((codes >> 2).astype(np.int64) << (codes & 3))
        if (middles > values.stops).any():
            raise ValueError("its shape is cut short")
        return values._replace(stops=middles), values._replace(starts=middles)

    def _parse(self, head: bytes) -> tuple[str, tuple[int, ...]]:
        dtype, head = (self._dtype, head) if self._dtype else (_DTYPES[head[0]], head[1:])
        return dtype, tuple(np.frombuffer(head[1:], f"<u{1 << (head[0] & 3)}").tolist())


_ENCODINGS: dict[str, Encoding] = {
    **dict.fromkeys(("bytes", "pkl", "pil", "jpeg", "png"), Encoding()),
    **dict.fromkeys(("list[pil]", "list[jpeg]", "list[png]"), _Images(skip=4)),
    **dict.fromkeys(("jpeg_array", "jpegarray"), _Images(skip=0)),
    **{dtype: _Fixed(dtype) for dtype in _DTYPES.values()},
    "int": _Fixed("int64", native=True),
    "str": _Text(),
    "str_int": _Parsed(int, "int64"),
    "str_float": _Parsed(float, "float64"),
    "str_decimal": _Parsed(lambda value: Decimal(value.decode())),
    "json": _Parsed(lambda value: json.loads(value.decode())),
}


@cache
def encoding_named(name: str) -> Encoding:
    """The encoding that a shard calls `name`. Raises `BadFileError` if there is none."""
    if name in _ENCODINGS:
        return _ENCODINGS[name]
    if not (match := _NDARRAY.fullmatch(name)):
        raise BadFileError(
            f"a column has the encoding {name!r}, which is not one of Mosaic's own. Write it "
            "again with that column as bytes."
        )
    dtype, shape = match.groups()
    return _Fixed(dtype, tuple(map(int, shape.split(",")))) if shape else _Arrays(dtype)


def _strings(values: Records, text: bool) -> Strings:
    return Strings(*collected_lists(values, _BYTE), text)
