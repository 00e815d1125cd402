"""Elements as the records of a file. What a format cannot hold is refused, never bent to fit."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block
from shardstream.blocks.values import Kind, kind_of
from shardstream.errors import ElementError, UsageError
from shardstream.formats import example_encoder, msgpack_values


def extension(format: str) -> str:
    if format not in _ENCODERS:
        raise UsageError(f"Elements can be written as {', '.join(_ENCODERS)}, not as {format!r}.")
    return ".txt" if format == "text" else f".{format}"


def encode(block: Block, format: str) -> bytes:
    try:
        return _ENCODERS[format](block.elements())
    except (TypeError, ValueError, RecursionError) as error:
        hint = "" if format == "msgpack" else ' The default, format="msgpack", holds more.'
        raise ElementError(f"An element cannot be written as {format}: {error}.{hint}") from error


def _json_lines(elements: list[Any]) -> bytes:
    dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    lines = "".join(dump(_plain(element)) + "\n" for element in elements)
    return lines.encode(errors="backslashreplace")  # Which spells a lone surrogate as JSON does.


def _plain(value: Any) -> Any:
    """Arrays and tuples become lists. `json` would also turn keys into text, which loses them."""
    if isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"the key {odd[0]!r} is not text")
        return {key: _plain(item) for key, item in value.items()}
    cls: type = type(value)
    kind = kind_of(cls)
    if kind is Kind.ARRAY or isinstance(value, np.generic):
        array = np.asarray(value)
        if array.dtype.kind not in "biufU":
            raise TypeError(f"JSON has no values of dtype {array.dtype}")
        return array.tolist()
    if kind in (Kind.LIST, Kind.TUPLE, Kind.RAGGED):
        flat = set(map(type, value)) <= {int, float, str}
        return list(value if flat else map(_plain, value))
    return value


def _lines(elements: list[Any]) -> bytes:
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
