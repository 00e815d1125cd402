"""What indexing learns, in the form that passes between the indexer, a manifest and a reader."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardstream import formats
from shardstream.blocks.columns import Array
from shardstream.formats.base import Format
from shardstream.storage.plain import Layers
from shardstream.storage.store import File


class Settings(NamedTuple):
    """How files are read. Under equal settings, equal files are indexed alike."""

    format: str
    options: dict[str, Any]
    encoding: str
    max_window_bytes: int

    def create_format(self) -> Format:
        return formats.create(self.format, self.options)

    def layers(self, compression: str | None) -> Layers:
        return Layers(compression, self.encoding, self.max_window_bytes)


class Shard(NamedTuple):
    """Plain bytes that hold whole records, or none. A file's shards cover all its bytes."""

    start: int
    stop: int
    records: int
    checksum: int
    entry_stored: int
    """The entry point from which the shard is made. In a plain file that is its own start."""
    entry_plain: int
    stored_stop: int
    """About where its stored bytes end."""


class Skipped(NamedTuple):
    record: int
    """In its file, counted with the good ones."""
    offset: int


class Notes(NamedTuple):
    context: Any
    survey: Any
    reasons: list[str]
    """Why the first few records that were skipped are bad."""


class Indexed(NamedTuple):
    """All that is known of one file."""

    file: File
    compression: str | None
    plain_size: int
    shards: Sequence[Shard]
    offsets: Array
    """Of each good record in its shard, as uint32. Tables need none."""
    skipped: Sequence[Skipped]
    notes: bytes
    """Its `Notes`, packed."""


class FileRow(NamedTuple):
    """A file in the manifest. Its parts of other tables end where the next row's begin."""

    size: int
    stamp: int
    compression: int
    plain_size: int
    path: int
    notes: int
    shard: int
    skipped: int
