"""The entries of a manifest: plain tuples that the indexer produces and the reader consumes.

A file's "stored" bytes are those on disk. Its "plain" bytes are those after decompression and, for
text, conversion to UTF-8.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardstream import formats
from shardstream.blocks.columns import Array
from shardstream.formats.interface import BaseFormat
from shardstream.manifest.container import unpack
from shardstream.plugins import Format
from shardstream.storage.decoded_reader import Layers
from shardstream.storage.filesystem import File


class Settings(NamedTuple):
    """The format and options that a corpus is read with. With a file, they decide its index."""

    format: str
    options: dict[str, Any]
    encoding: str
    max_window_bytes: int
    version: int = 1
    """The oldest `version` of the format that scanned any file. Manifests of version 1 lack it."""

    def create_format(self, plugin: type[Format] | None = None) -> BaseFormat:
        return formats.create(self.format, self.options, plugin)

    def layers(self, compression: str | None) -> Layers:
        """What must be undone to get the plain bytes of a file with this compression."""
        return Layers(compression, self.encoding, self.max_window_bytes)


class Shard(NamedTuple):
    """A range of a file's plain bytes that holds whole records, and has one checksum.

    A file's shards cover all its bytes, so some may hold no records.
    """

    start: int
    stop: int
    records: int
    checksum: int
    entry_stored: int
    """The stored offset of the entry point that the shard is decompressed from. In a plain file
    that is the shard's own start.
    """
    entry_plain: int
    """The plain offset of the same entry point."""
    stored_stop: int
    """Roughly where the shard's stored bytes end, which tells how far to read ahead."""


class Skipped(NamedTuple):
    """A bad record that `on_bad="skip"` left out, with its offset in the file's plain bytes."""

    record: int
    """Its number in its file, counting good and bad records alike."""
    offset: int


class Notes(NamedTuple):
    """The free-form facts about one file, which the manifest stores as MessagePack."""

    context: Any
    """What the format needs to decode the file's records, such as a CSV's column names."""
    survey: Any
    reasons: list[str]
    """Why the first few records that were skipped are bad."""


class FileIndex(NamedTuple):
    """Everything that indexing learns about one file."""

    file: File
    compression: str | None
    plain_size: int
    shards: Sequence[Shard]
    offsets: Array
    """Each good record's offset in its shard, as uint32. It is empty for a table format."""
    skipped: Sequence[Skipped]
    notes: bytes
    """The file's `Notes`, packed as MessagePack."""
    seek_points: Mapping[int, bytes | memoryview] = {}
    """Each packed seek point, by the index in `shards` of the first shard that it leads to."""


class SmallFiles(NamedTuple):
    """What indexing learns about consecutive local files, each one plain shard with no bad record.

    It is kept by column, since a `FileIndex` for each would cost more than scanning them does.
    """

    files: list[File]
    records: list[int]
    checksums: list[int]
    notes: list[bytes]
    survey: Any
    """The surveys in `notes`, merged."""
    offsets: Array
    """Those of all the files, end to end."""

    def only(self, file: File) -> "SmallFiles":
        """The same for one of the files."""
        at = self.files.index(file)
        start, count, notes = sum(self.records[:at]), self.records[at], self.notes[at]
        survey, offsets = Notes(*unpack(notes)).survey, self.offsets[start : start + count]
        return SmallFiles([file], [count], [self.checksums[at]], [notes], survey, offsets)


class FileRow(NamedTuple):
    """A row of the "files" table.

    The last four columns say where the file's entries begin in other tables. They end where the
    next row's begin, so the table has one more row than there are files.
    """

    size: int
    stamp: int
    compression: int
    plain_size: int
    path: int
    notes: int
    shard: int
    skipped: int
