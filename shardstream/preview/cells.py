"""One value as a short piece of HTML. All text goes through `text`, which escapes it."""

import html
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardstream.blocks.ragged import Ragged
from shardstream.preview.thumbnails import thumbnail

_CHARACTERS = 200
_THUMBNAILS = 4


def text(value: str, limit: int = _CHARACTERS) -> str:
    """The start of a string, escaped, with what cannot be printed spelled as Python would."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in value[:limit])
    return html.escape(shown) + "…" * (len(value) > limit)


def cell(value: Any) -> str:
    """Thumbnails if the value is an image or a batch of them, and else the start of its text."""
    if isinstance(value, str):
        return text(value)
    is_batch = isinstance(value, list) or getattr(value, "ndim", 0) == 4
    images = list(map(thumbnail, value[:_THUMBNAILS] if is_batch else [value]))
    if not any(images):
        return text(_Brief().repr(value))
    tags = " ".join(f'<img src="{image}" alt="image">' for image in images if image)
    return f"{tags}<br><small>{text(_caption(value))}</small>"


def _caption(value: Any) -> str:
    if isinstance(value, Mapping):
        return str(value.get("path") or _caption(value["bytes"]))
    if isinstance(value, bytes | list):
        return f"{len(value):,} {'bytes' if isinstance(value, bytes) else 'items'}"
    return str(list(value.shape) if hasattr(value, "shape") else value.size)


class _Brief(reprlib.Repr):
    """A `repr` whose cost does not grow with the value."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxlist, self.maxstring, self.maxother = 3, 8, 60, _CHARACTERS

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, bytes | bytearray):
            return repr(x[:24]) + (f"… ({len(x):,} bytes)" if len(x) > 24 else "")
        if isinstance(x, np.generic) or (isinstance(x, np.ndarray) and not x.ndim):
            return str(x)
        if isinstance(x, np.ndarray | Ragged):
            return self.repr_list(list(x[: self.maxlist + 1]), level)
        return super().repr1(x, level)
