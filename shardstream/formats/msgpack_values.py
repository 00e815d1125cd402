"""Python values to MessagePack and back, with one extension type for what it lacks.

The extension is number 83. Its data is "ss", the version (byte 1), and a letter:

- "a", an array: its dtype as a .npy header spells it, a tab and a length for each axis but the
  first, a line feed, the first axis's length (8 bytes, little-endian), and the values in C order.
- "s", a NumPy scalar: its dtype, a line feed, and its value.
- "i", an integer past 64 bits: two's complement, big-endian.
- "t", with nothing after it: as the first item of a list, it makes the others a tuple.

Text may hold lone surrogates, as Python's "surrogatepass" writes them.
"""

import ast
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgpack
import numpy as np
from numpy.lib import format as npy

from shardstream.blocks.values import Kind, kind_of

MARK = "ss\1"
_CODE, _MARK = 83, MARK.encode()
_TUPLE = msgpack.ExtType(_CODE, _MARK + b"t")


def pack(values: Iterable[Any]) -> bytes:
    """Encodes values as consecutive MessagePack objects.

    Raises TypeError or ValueError for a value that would not be read back the same.
    """
    packer = msgpack.Packer(
        default=_to_extension, strict_types=True, unicode_errors="surrogatepass"
    )
    return b"".join(map(packer.pack, values))


def unpack(data: bytes | memoryview) -> Any:
    """Decodes one MessagePack object, restoring its arrays, tuples and large integers."""
    return msgpack.unpackb(
        data,
        ext_hook=_from_extension,
        list_hook=lambda items: tuple(items[1:]) if items and items[0] is _TUPLE else items,
        strict_map_key=False,
        unicode_errors="surrogatepass",
    )


@lru_cache(256)
def layout_of(dtype: "np.dtype[Any]", row: tuple[int, ...] | None) -> str:
    """The text that describes a stored array: everything before the extension's line feed.

    `row` is the array's shape without its first axis, or None for a scalar.
    """
    axes = "".join(f"\t{length}" for length in row or ())
    layout = f"{MARK}{'s' if row is None else 'a'}{npy.dtype_to_descr(dtype)}{axes}"
    if dtype.hasobject or parse_layout(layout)[0] != dtype:
        raise TypeError(f"an array of dtype {dtype} cannot be stored: make it a list, or cast it")
    return layout


@lru_cache(256)
def parse_layout(layout: str) -> tuple["np.dtype[Any]", tuple[int, ...]]:
    """The dtype and row shape in what `layout_of` gave. Raises ValueError if it is damaged."""
    spelling, *axes = layout[4:].split("\t")
    try:
        descr: Any = ast.literal_eval(spelling) if spelling[0] == "[" else spelling
        dtype = npy.descr_to_dtype(descr)
    except (IndexError, TypeError, SyntaxError, RecursionError) as error:
        raise ValueError(f"{layout[4:64]!r} is no dtype") from error
    if dtype.hasobject or dtype.shape or not dtype.itemsize or not all(map(str.isdecimal, axes)):
        raise ValueError(f"no array can be stored as {layout[4:64]!r}")
    return dtype, tuple(map(int, axes))


def _to_extension(value: Any) -> Any:
    """Converts a value that MessagePack has no type for, as the packer's `default` hook."""
    cls: type = type(value)
    kind = kind_of(cls)
    if isinstance(value, np.str_ | np.bytes_):
        return value.item()
    if isinstance(value, np.generic) or (kind is Kind.ARRAY and not hasattr(value, "mask")):
        array = np.asarray(value)
        layout = layout_of(array.dtype, array.shape[1:] if array.ndim else None).encode()
        rows = len(array).to_bytes(8, "little") if array.ndim else b""
        return msgpack.ExtType(_CODE, b"".join((layout, b"\n", rows, array.tobytes())))
    if cls is int:
        digits = value.to_bytes(value.bit_length() // 8 + 1, signed=True)
        return msgpack.ExtType(_CODE, _MARK + b"i" + digits)
    if cls is tuple:
        return [_TUPLE, *value]
    if kind in (Kind.DICT, Kind.LIST, Kind.RAGGED):
        return dict(value) if kind is Kind.DICT else list(value)
    raise TypeError(
        f"a {cls.__name__} cannot be stored: use map() to make it numbers, text, bytes, "
        "arrays, or lists, dicts or plain tuples of those"
    )


def _from_extension(code: int, data: bytes) -> Any:
    """Decodes our extension type, as the unpacker's `ext_hook`. Others stay `ExtType`s."""
    letter = data[3:4] if code == _CODE and data.startswith(_MARK) else b""
    if not letter:
        return msgpack.ExtType(code, data)
    if letter in b"ti":
        return _TUPLE if letter == b"t" else int.from_bytes(data[4:], signed=True)
    end = data.index(b"\n")
    dtype, row = parse_layout(data[:end].decode())
    body = memoryview(data)[end + 1 :]
    if letter == b"s":
        return np.frombuffer(bytearray(body), dtype).reshape(())[()]
    rows = int.from_bytes(body[:8], "little")
    return np.frombuffer(bytearray(body[8:]), dtype).reshape(rows, *row)
