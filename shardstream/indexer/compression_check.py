"""Telling how a file is compressed, and refusing files that cannot be read in place."""

import re
from contextlib import suppress

from shardstream import formats
from shardstream.errors import BadFileError
from shardstream.manifest.paths import name_of
from shardstream.storage.compression import COMPRESSIONS, by_signature, split_suffix
from shardstream.storage.decoded_reader import DecodedReader, Layers
from shardstream.storage.raw_reader import RawReader

_HEAD = 4096
_ZIP = b"PK\3\4"
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\s+oid \S+\s+size \d+\s*")


def is_surely_plain(name: str, head: bytes) -> bool:
    """A quick test on a file's name and first bytes that `compression_of` would give None."""
    marked = by_signature(head) or head.startswith(_ZIP) or _LFS_POINTER.match(head)
    return not (marked or split_suffix(name)[1])


def compression_of(stored: RawReader, format: str | None) -> str | None:
    """The name of a file's compression, judged by its first bytes and its suffix, or None.

    `format` is None if it is not known yet. Raises `BadFileError` for a file that cannot be read in
    place, or whose suffix promises a compression that it lacks.
    """
    _, named = split_suffix(name_of(stored.file.path))
    if format == "files":
        return None
    head = bytes(stored.read(0, _HEAD))
    if _LFS_POINTER.fullmatch(head):
        raise BadFileError(
            "it is a Git LFS pointer, and not the data that it stands for. Run `git lfs pull`."
        )
    if format in ("bin", "megatron", "mds") and not named:  # These may begin with any bytes.
        return None
    seen = by_signature(head)
    named = "zip" if head.startswith(_ZIP) else named
    # A TFRecord file begins with a length, which may look like any compression's signature. A
    # Parquet file is often named after the codec of its pages, as "a.parquet.gzip".
    if (seen or named) and formats.by_content(head) in ("tfrecord", "parquet"):
        return None
    if seen == "zlib" and named != "zlib":
        inner = b""
        with suppress(BadFileError):
            inner = bytes(DecodedReader(stored, Layers("zlib")).read(0, 12))
        seen = "zlib" if format == "tfrecord" or formats.by_content(inner) == "tfrecord" else None
    if seen or not named:
        return seen
    if named == "zip":
        raise BadFileError(
            "it is a ZIP archive, which cannot be read in place. Unpack it: an .npz file then "
            "gives .npy files. Save a spreadsheet as CSV."
        )
    if named not in COMPRESSIONS:
        raise BadFileError(
            f"it is a {named} file, which cannot be read in place. Unpack it, or compress it again "
            "with zstd or gzip."
        )
    raise BadFileError(
        f"its name says {named}, but it does not begin as {named} does. If it was decompressed on "
        "its way here, take the suffix off its name. If not, download or copy it again."
    )
