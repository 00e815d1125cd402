"""The file in which `counted` keeps its counts.

It is a magic line, a version and a CRC-32 of the rest as two little-endian 32-bit numbers, and a
MessagePack map from each chain's name to its bytes in all, its chunks' 64-bit counts and its
recipe. Version 1 has no recipes.
"""

import struct
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.errors import BadFileError
from shardstream.passes.reuse import Recipe
from shardstream.storage.atomic import TempFile

MAGIC = b"shardstream counts\n"
VERSION = 2
_HEAD = struct.Struct("<II")


class Counts(NamedTuple):
    """How many elements each chunk of one chain makes, and the bytes of all those elements."""

    counts: Indices
    nbytes: int
    recipe: Recipe | None = None
    """What they were counted from, or None if they come from a file of version 1."""


def write_counts(path: str, tables: Mapping[str, Counts]) -> None:
    """Replaces the file atomically with these counts, by the name of their chain."""
    import msgpack

    body = msgpack.packb(
        {
            name: [nbytes, counts.astype("<i8").tobytes(), recipe and recipe._asdict()]
            for name, (counts, nbytes, recipe) in tables.items()
        }
    )
    with TempFile(path) as draft:
        draft.file.write(MAGIC + _HEAD.pack(VERSION, zlib.crc32(body)) + body)
        draft.publish()


def _parsed(nbytes: int, counts: bytes, recipe: Any = None) -> Counts:
    table = np.frombuffer(counts, "<i8").astype(np.int64)
    return Counts(table, int(nbytes), None if recipe is None else Recipe.parse(recipe))


def read_counts(path: str) -> dict[str, Counts] | None:
    """Reads each chain's counts, by name. Returns None if the file is missing or empty.

    Any other file raises BadFileError, so that a mistaken path is never overwritten.
    """
    import msgpack

    try:
        with open(path, "rb") as file:
            magic = file.read(len(MAGIC))
            data = file.read() if magic == MAGIC else None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise BadFileError(f"{path}: {error.strerror}. Give counted() a file's path.") from None
    if not magic:
        return None
    if data is None:
        raise BadFileError(
            f"{path} is not a file of counts, and is left as it is. Give another path."
        )
    try:
        (version, checksum), body = _HEAD.unpack_from(data), data[_HEAD.size :]
        if version in (1, VERSION) and checksum == zlib.crc32(body):
            return {name: _parsed(*entry) for name, entry in msgpack.unpackb(body).items()}
    except (struct.error, ValueError, TypeError, AttributeError):
        version = VERSION
    if version > VERSION:
        raise BadFileError(
            f"{path} has version {version}, from a newer shardstream. Upgrade to read it."
        )
    raise BadFileError(f"{path} is damaged. Delete it, and the elements will be counted again.")
