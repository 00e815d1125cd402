"""Hashes of values that are the same in every process, on every machine and in every release."""

import hashlib
import os
from collections.abc import Mapping
from datetime import date, time
from typing import Any
from uuid import UUID

import numpy as np

from shardstream.errors import ElementError


def key_hash(value: Any) -> int:
    """A 64-bit hash that is equal for values that compare equal: 7, 7.0 and `np.int32(7)`."""
    return _digest(_canonical_bytes(value, strict=True))


def content_key(value: Any) -> int:
    """A cheap `key_hash` that accepts any value.

    Only the first 64 items of a sequence count, and only the type of an unsupported object.
    """
    return _digest(_canonical_bytes(value, strict=False))


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def _canonical_bytes(value: Any, strict: bool) -> bytes:
    """Encodes a value for hashing, as a letter for its type and then its content.

    Stored splits depend on these bytes, so they must not change. `strict` encodes long sequences
    whole, and raises for an unsupported type.
    """
    if isinstance(value, str):
        return b"s" + value.encode(errors="surrogatepass")
    if isinstance(value, np.ndarray | np.generic):
        small = strict or not value.ndim
        return _canonical_bytes(value.tolist() if small else value.flat[:64].tolist(), strict)
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return b"i%x" % int(value)
    if isinstance(value, float):
        return b"f" + value.hex().encode()
    if isinstance(value, bytes):
        return b"b" + value
    if value is None:
        return b"n"
    if isinstance(value, list | tuple):
        items = value if strict else value[:64]
        return b"l" + b"".join(b"%016x" % _digest(_canonical_bytes(item, strict)) for item in items)
    if isinstance(value, Mapping):
        return b"d" + b"".join(sorted(_canonical_bytes(pair, strict) for pair in value.items()))
    if isinstance(value, date | time | UUID | os.PathLike):
        return _canonical_bytes(str(value), strict)
    if strict:
        raise ElementError(
            f"A key must be text, bytes, a number, a date or a tuple of them, not "
            f"{type(value).__name__}. Give a function that returns one."
        )
    return b"o" + type(value).__name__.encode()
