"""The file in which `counted` keeps its counts.

It is a magic line, a version and a CRC-32 of the rest as two little-endian 32-bit numbers, and a
MessagePack map from each chain's fingerprint to its bytes in all and its chunks' 64-bit counts.
"""

import struct
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.errors import BadFileError
from shardstream.storage.writing import Draft

MAGIC = b"shardstream counts\n"
VERSION = 1
_HEAD = struct.Struct("<II")


class Counts(NamedTuple):
    counts: Indices
    nbytes: int


def write_counts(path: str, tables: Mapping[str, Counts]) -> None:
    import msgpack

    body = msgpack.packb(
        {k: [t.nbytes, t.counts.astype("<i8").tobytes()] for k, t in tables.items()}
    )
    with Draft(path) as draft:
        draft.file.write(MAGIC + _HEAD.pack(VERSION, zlib.crc32(body)) + body)
        draft.publish()


def read_counts(path: str) -> dict[str, Counts] | None:
    """None if nothing has been stored there yet."""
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
        if version == VERSION and checksum == zlib.crc32(body):
            pairs = msgpack.unpackb(body).items()
            return {
                k: Counts(np.frombuffer(t, "<i8").astype(np.int64), int(n)) for k, (n, t) in pairs
            }
    except (struct.error, ValueError, TypeError, AttributeError):
        version = VERSION
    if version > VERSION:
        raise BadFileError(
            f"{path} has version {version}, from a newer shardstream. Upgrade to read it."
        )
    raise BadFileError(f"{path} is damaged. Delete it, and the elements will be counted again.")
