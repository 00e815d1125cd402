"""The journal, which keeps the results of scanned files on disk until their manifest is written.

Thanks to it, interrupted indexing loses little, and memory does not grow with the corpus. It is
also a lock: of several indexers of one corpus, all but one wait.
"""

import os
import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import groupby
from typing import BinaryIO, TypeAlias

import numpy as np

from shardstream import _core
from shardstream._locks import Lock
from shardstream.errors import ShardstreamWarning, StorageError
from shardstream.manifest.container import VERSION, pack, unpack
from shardstream.manifest.entries import FileIndex, Settings, Shard, Skipped, SmallFiles
from shardstream.storage.atomic import NoLocksError, remove_locked, writing
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.filesystem import File
from shardstream.storage.mounts import mount_of

_LAYOUT_VERSION = 2
"""Part of a journal's name, so that one which an earlier release left is not misread."""
# The sizes of an entry's description and of its offsets, and the checksum of both.
_FRAME = struct.Struct("<QQI")

Entry: TypeAlias = FileIndex | SmallFiles


class Journal:
    """An append-only file of entries, looked up by file.

    Each entry has a checksum. Opening a journal drops everything from the first incomplete entry
    on.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._lock = Lock()
        self._offsets: dict[File, int] = {}
        self._end = 0
        self._size = os.fstat(file.fileno()).st_size
        while found := self._read(self._end):
            self._offsets |= dict.fromkeys(_files_of(found[0]), self._end)
            self._end = found[1]
        file.truncate(self._end)
        self._reread = lru_cache(1)(self._read)  # An entry's files may lie between known ones.

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, file: File) -> bool:
        return file in self._offsets

    def entries(self, files: Iterable[File]) -> Iterator[Entry]:
        """Yields entries that have just these files, in this order."""
        for start, group in groupby(files, self._offsets.__getitem__):
            wanted, found = list(group), self._reread(start)
            held = _files_of(found[0]) if found else []
            if not (found and set(wanted).issubset(held)):
                raise StorageError(
                    f"The scan of {wanted[0].path} was overwritten in the cache, perhaps by "
                    "another machine that this one's locks do not reach. Set SHARDSTREAM_CACHE to "
                    "a local disk."
                )
            if isinstance(entry := found[0], FileIndex):
                yield from [entry] * len(wanted)
            else:
                yield from [entry] if wanted == held else map(entry.only, wanted)

    def add(self, entries: Sequence[Entry]) -> None:
        """Appends entries and flushes them. Several threads may call this at once."""
        with self._lock, Cache.configured().writing():
            self._file.seek(self._end)
            for entry in entries:
                values = [value for value in entry if value is not entry.offsets]
                described = pack([isinstance(entry, SmallFiles), *values])
                offsets = entry.offsets.data
                checksum = _core.crc32c(offsets, _core.crc32c(described))
                self._file.write(_FRAME.pack(len(described), offsets.nbytes, checksum) + described)
                self._file.write(offsets)
                self._offsets |= dict.fromkeys(_files_of(entry), self._end)
                self._end += _FRAME.size + len(described) + offsets.nbytes
            self._file.flush()
            self._size = self._end

    def _read(self, start: int) -> tuple[Entry, int] | None:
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
        (is_small, *values), offsets = unpack(data[:head]), np.frombuffer(data[head:], "<u4")
        if is_small:
            return SmallFiles._make([list(map(File._make, values[0])), *values[1:], offsets]), stop
        file, compression, size, shards, skipped, notes, points = values
        shards, skipped = list(map(Shard._make, shards)), list(map(Skipped._make, skipped))
        indexed = FileIndex(File(*file), compression, size, shards, offsets, skipped, notes, points)
        return indexed, stop


def _files_of(entry: Entry) -> list[File]:
    return entry.files if isinstance(entry, SmallFiles) else [entry.file]


@contextmanager
def journal_for(target: str, settings: Settings, skip: bool) -> Iterator[Journal]:
    """Locks and opens the journal for the manifest `target`, waiting for any other indexer.

    The journal is deleted when the `with` block succeeds. After a failure it is kept, unless empty.
    """
    cache = Cache.configured()
    # Machines that cannot lock each other out must not append to one file.
    machine = [os.uname().nodename] if mount_of(cache.folder).has_local_locks else []
    name = f"{hashed_name(VERSION, _LAYOUT_VERSION, target, settings, skip, *machine)}.journal"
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
