"""Encoding elements as the records of a file, for `ds.write`.

A value that the format cannot hold is refused, and never changed to fit.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block
from shardstream.blocks.values import Kind, kind_of
from shardstream.errors import ElementError
from shardstream.formats import example_encoder, msgpack_values


def extension(format: str) -> str:
    """The file extension for one of the `FORMATS`."""
    return ".txt" if format == "text" else f".{format}"


def encode(block: Block, format: str) -> bytes:
    """A block's elements as consecutive records. Raises `ElementError` if one does not fit."""
    with refusing(format):
        return _ENCODERS[format](block.elements())


@contextmanager
def refusing(format: str) -> Iterator[None]:
    """Turns the errors by which an encoder turns a value down into an `ElementError`."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, NotImplementedError, RecursionError) as error:
        hint = "" if format == "msgpack" else ' The default, format="msgpack", holds more.'
        raise ElementError(f"An element cannot be written as {format}: {error}.{hint}") from error


def _json_lines(elements: list[Any]) -> bytes:
    dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    lines = "".join(dump(_for_json(element)) + "\n" for element in elements)
    return lines.encode(errors="backslashreplace")  # This escapes a lone surrogate as JSON does.


def _for_json(value: Any) -> Any:
    """Converts a value to what `json` can write: arrays and tuples become lists.

    Keys that are not text are refused, since `json` would silently turn them into text.
    """
    if isinstance(value, Mapping):
        if bad_keys := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"the key {bad_keys[0]!r} is not text")
        return {key: _for_json(item) for key, item in value.items()}
    cls: type = type(value)
    kind = kind_of(cls)
    if kind is Kind.ARRAY or isinstance(value, np.generic):
        array = np.asarray(value)
        if array.dtype.kind not in "biufU":
            raise TypeError(f"JSON has no values of dtype {array.dtype}")
        return array.tolist()
    if kind in (Kind.LIST, Kind.TUPLE, Kind.RAGGED):
        flat = set(map(type, value)) <= {int, float, str}
        return list(value if flat else map(_for_json, value))
    return value


def _lines(elements: list[Any]) -> bytes:
    """Encodes strings as lines, refusing any that would not be read back the same."""
    for line in elements:
        if not isinstance(line, str):
            raise TypeError(f"it is a {type(line).__name__}, not a str")
        if "\n" in line or line.endswith("\r") or line.startswith("\ufeff"):
            raise ValueError(f"{line[:60]!r} holds a line end or a byte-order mark")
    return "\n".join([*elements, ""]).encode()


_ENCODERS: dict[str, Callable[[list[Any]], bytes]] = {
    "msgpack": msgpack_values.pack,
    "jsonl": _json_lines,
    "text": _lines,
    "tfrecord": example_encoder.encode,
}
FORMATS = tuple(_ENCODERS)
"""The formats whose files are records end to end."""
