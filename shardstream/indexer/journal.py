"""The journal, which keeps the results of scanned files on disk until their manifest is written.

Thanks to it, interrupted indexing loses little, and memory does not grow with the corpus. It is
also a lock: of several indexers of one corpus, all but one wait.
"""

import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

import numpy as np

from shardstream import _core
from shardstream._locks import Lock
from shardstream.errors import ShardstreamWarning, StorageError
from shardstream.manifest.container import VERSION, pack, unpack
from shardstream.manifest.entries import FileIndex, Settings, Shard, Skipped
from shardstream.storage.atomic import NoLocksError, remove_locked, writing
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.filesystem import File
from shardstream.storage.mounts import mount_of

# The sizes of an entry's description and of its offsets, and the checksum of both.
_FRAME = struct.Struct("<QQI")


class Journal:
    """An append-only file of `FileIndex` entries, looked up by file.

    Each entry has a checksum. Opening a journal drops everything from the first incomplete entry
    on.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._lock = Lock()
        self._offsets: dict[File, int] = {}
        self._end = 0
        self._size = os.fstat(file.fileno()).st_size
        while entry := self._read(self._end):
            self._offsets[entry[0].file], self._end = self._end, entry[1]
        file.truncate(self._end)

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, file: File) -> bool:
        return file in self._offsets

    def __getitem__(self, file: File) -> FileIndex:
        entry = self._read(self._offsets[file])
        if not entry or entry[0].file != file:
            raise StorageError(
                f"The scan of {file.path} was overwritten in the cache, perhaps by another machine "
                "that this one's locks do not reach. Set SHARDSTREAM_CACHE to a local disk."
            )
        return entry[0]

    def add(self, files: Sequence[FileIndex]) -> None:
        """Appends entries and flushes them. Several threads may call this at once."""
        with self._lock, Cache.configured().writing():
            self._file.seek(self._end)
            for indexed in files:
                described = pack([value for value in indexed if value is not indexed.offsets])
                offsets = indexed.offsets.data
                checksum = _core.crc32c(offsets, _core.crc32c(described))
                self._file.write(_FRAME.pack(len(described), offsets.nbytes, checksum) + described)
                self._file.write(offsets)
                self._offsets[indexed.file] = self._end
                self._end += _FRAME.size + len(described) + offsets.nbytes
            self._file.flush()
            self._size = self._end

    def _read(self, start: int) -> tuple[FileIndex, int] | None:
        """The entry at offset `start` and where it ends, or None if it is incomplete or damaged."""
        if start + _FRAME.size > self._size:
            return None
        self._file.seek(start)
        head, tail, checksum = _FRAME.unpack(self._file.read(_FRAME.size))
        stop = start + _FRAME.size + head + tail
        if not head or stop > self._size:
            return None
        data = memoryview(self._file.read(head + tail))
        if _core.crc32c(data) != checksum:
            return None
        file, compression, size, shards, skipped, notes, points = unpack(data[:head])
        shards, skipped = list(map(Shard._make, shards)), list(map(Skipped._make, skipped))
        offsets = np.frombuffer(data[head:], "<u4")
        indexed = FileIndex(File(*file), compression, size, shards, offsets, skipped, notes, points)
        return indexed, stop


@contextmanager
def journal_for(target: str, settings: Settings, skip: bool) -> Iterator[Journal]:
    """Locks and opens the journal for the manifest `target`, waiting for any other indexer.

    The journal is deleted when the `with` block succeeds. After a failure it is kept, unless empty.
    """
    cache = Cache.configured()
    # Machines that cannot lock each other out must not append to one file.
    machine = [os.uname().nodename] if mount_of(cache.folder).has_local_locks else []
    name = f"{hashed_name(VERSION, target, settings, skip, *machine)}.journal"
    with ExitStack() as stack:
        try:
            file = stack.enter_context(cache.locked("manifests", name))
        except OSError as error:  # The manifest itself may be going somewhere that is writable.
            if isinstance(error, NoLocksError):
                message = f"Each process indexes by itself, and cannot resume. {error}"
                warnings.warn(message, ShardstreamWarning, stacklevel=1)
            from tempfile import TemporaryFile

            with writing("A temporary file", "Set SHARDSTREAM_CACHE to a writable folder."):
                file = stack.enter_context(TemporaryFile())
        journal = Journal(file)
        finished = False
        try:
            yield journal
            finished = True
        finally:
            if finished or not journal:
                remove_locked(file, cache.path("manifests", name))
