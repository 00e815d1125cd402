"""Checking that a corpus's file still holds what was indexed, and mapping its shards."""

import mmap
import os
from functools import cached_property

from shardstream import _core
from shardstream.errors import MissingFileError
from shardstream.formats.columnar import ColumnarFormat
from shardstream.formats.interface import Context
from shardstream.manifest.entries import Shard
from shardstream.manifest.manifest import StoredManifest
from shardstream.storage.compression import EntryPoint, SeekPoint
from shardstream.storage.decoded_reader import DecodedReader
from shardstream.storage.filesystem import is_url, stale
from shardstream.storage.local import unreadable
from shardstream.storage.raw_reader import RawReader


class DataFile:
    """One file of a corpus: its entry in the manifest, and its state when this object was made.

    Its bytes may be used only if it has the size and time that were indexed, or if they have the
    checksum that was indexed. A missing file, or one of another size, raises `StaleManifestError`.
    """

    def __init__(self, manifest: StoredManifest, number: int) -> None:
        self.number = number
        self.file, compression, self.plain_size = manifest.file(number)
        self.path = self.file.path
        self.layers = manifest.settings.layers(compression)
        self.remote = is_url(self.path)
        self._manifest = manifest
        self._stamp = self._current_stamp()
        self.touched = self._stamp != self.file.stamp
        """Whether its time differs from the indexed one, so that its shards' checksums must be
        checked.
        """

    @cached_property
    def version(self) -> tuple[object, ...]:
        """What the file is known by in the cache.

        A footer decides what every shard means, and can change while size and time do not.
        """
        version = self.path, self.file.size, self._stamp, self.layers[:2]
        format = self._manifest.format
        footer = isinstance(format, ColumnarFormat) and format.footer_part(self.context)
        return (*version, footer.checksum) if footer else version

    @cached_property
    def context(self) -> Context:
        """What the format needs to decode this file's records, such as a CSV's column names."""
        return self._manifest.notes(self.number).context

    @cached_property
    def is_indexed_version(self) -> bool:
        """Whether a remote file is the version that was indexed. This costs one request, once."""
        try:
            now = self._manifest.storage[self.path].stat(self.path)
        except MissingFileError:
            raise stale(self.path, "has gone") from None
        if now is None or now.size != self.file.size:
            raise stale(self.path, "has changed in size")
        return now.stamp == self.file.stamp

    def changed(self) -> bool:
        """Whether a local file has been modified since this object was made."""
        return self._current_stamp() != self._stamp

    def shard(self, number: int) -> Shard:
        return self._manifest.shard(number, self.plain_size)

    def stored(self) -> RawReader:
        """A new reader of the file's bytes as they are stored."""
        return RawReader(self._manifest.storage[self.path], self.file)

    def plain(self) -> DecodedReader | RawReader:
        """A new reader of the file's bytes once they are decompressed and its text is UTF-8."""
        return DecodedReader(self.stored(), self.layers) if self.layers else self.stored()

    def seek_shard(self, number: int) -> int | None:
        """The shard whose seek point is the best way to shard `number`, if a seek point is."""
        shards = self._manifest.shards_of(self.number)
        before = self._manifest.seek_tables.among(range(shards.start, number + 1))
        if not len(before):
            return None
        last = int(before[-1])
        return last if self.shard(last).entry_stored == self.shard(number).entry_stored else None

    def decoder(self, stored: RawReader, shard: Shard, seek_shard: int | None) -> DecodedReader:
        """Decodes `stored` from the seek point of `seek_shard`, or else `shard`'s entry point."""
        entry: EntryPoint | SeekPoint = EntryPoint(shard.entry_stored, shard.entry_plain)
        if seek_shard is not None:
            entry = SeekPoint.unpack(self._manifest.seek_tables.packed(seek_shard))
            self._manifest.container.require(entry.plain <= shard.start)
        return DecodedReader(stored, self.layers, entry)

    def check(self, shard: Shard, data: memoryview) -> memoryview:
        """Returns `data` if it is what was indexed for `shard`, and raises otherwise."""
        self.check_checksum(shard, len(data), _core.crc32c(data))
        return data

    def check_checksum(self, shard: Shard, size: int, checksum: int) -> None:
        if (size, checksum) != (shard.stop - shard.start, shard.checksum):
            raise stale(self.path, "has changed", unnoticed=not self.touched)

    def map(self, shard: Shard) -> _core.Mapping:
        """Maps a shard of a plain local file, and checks it if the file was touched."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size < shard.stop:
                    raise stale(self.path, "has changed in size")
                mapping = _core.Mapping(file.fileno(), shard.start, shard.stop - shard.start, False)
        except OSError as error:
            raise unreadable(self.path, error) from None
        if self.touched:
            read_ahead(mapping)
            self.check(shard, memoryview(mapping))
        return mapping

    def _current_stamp(self) -> int:
        """A local file's modification time, after checking its size. Remote files are not asked."""
        if self.remote:
            return self.file.stamp
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            raise stale(self.path, "has gone") from None
        except OSError as error:
            raise unreadable(self.path, error) from None
        if status.st_size != self.file.size:
            raise stale(self.path, "has changed in size")
        return status.st_mtime_ns


def read_ahead(mapping: _core.Mapping) -> None:
    """Asks the kernel to start reading a whole mapping from disk."""
    step = 128 << 10  # One call reads no more than the disk's read-ahead, which may be this small.
    for start in range(0, len(mapping), step):
        mapping.advise(mmap.MADV_WILLNEED, start, min(step, len(mapping) - start))
