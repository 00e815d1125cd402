"""What a manifest knows of sidecars: second files that a data file cannot be read without.

Megatron's `x.idx` is the sidecar of `x.bin`. A sidecar has no row of its own in the manifest. Its
size, stamp and checksum are in the context of its data file.
"""

from typing import NamedTuple

from shardstream.formats.indexed import IndexedFormat
from shardstream.formats.interface import Context
from shardstream.manifest.paths import folder_of, name_of
from shardstream.storage.compression import split_suffix
from shardstream.storage.filesystem import File


class Sidecar(NamedTuple):
    """A sidecar as it was when it was indexed."""

    file: File
    checksum: int


def sidecar_path(format: object, path: str) -> str | None:
    """Where the sidecar of the data file `path` lies, if the format has sidecars."""
    if not isinstance(format, IndexedFormat):
        return None
    name = format.sidecar(split_suffix(name_of(path))[0])
    return name and folder_of(path) + name


def indexed_sidecar(format: object, path: str, context: Context) -> Sidecar | None:
    """The sidecar of the data file that has this path and context, if it has one."""
    if not (found := context and sidecar_path(format, path)):
        return None
    size, stamp, checksum = context["sidecar"]
    return Sidecar(File(found, size, stamp), checksum)
