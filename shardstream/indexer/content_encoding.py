"""Refusing remote files whose `Content-Encoding` would leave compressed bytes taken for data.

A file is read as it is stored. Most formats tell gzip and zstd by their first bytes, but some may
begin with any bytes, and go by the name alone.
"""

from collections.abc import Iterable

from shardstream.errors import BadFileError
from shardstream.manifest.paths import name_of
from shardstream.storage.compression import split_suffix
from shardstream.storage.filesystem import File
from shardstream.storage.local import Storage


def check_content_encodings(files: Iterable[File], format: str, storage: Storage) -> None:
    """Raises `BadFileError` for the first file that `format` would read without decoding it."""
    encodings = storage.content_encodings
    for path, _, _ in files if encodings else ():
        encoding = encodings.get(path)
        if not encoding or split_suffix(name_of(path))[1]:
            continue
        if encoding not in ("gzip", "zstd") or format in ("bin", "megatron", "mds", "files"):
            raise BadFileError(
                f"{path} is stored with Content-Encoding: {encoding}, which cannot be undone for "
                f"the format {format!r}. Upload it again without a Content-Encoding."
            )
