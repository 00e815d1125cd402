"""The files that an indexer has finished, kept on disk until their manifest is written.

So an interrupted run loses little, memory does not grow with the corpus, and of several indexers
of one corpus all but one wait. An entry counts only if it is whole.
"""

import os
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

import numpy as np

from shardstream import _core
from shardstream.manifest.container import VERSION, pack, unpack
from shardstream.manifest.model import Indexed, Settings, Shard, Skipped
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.store import File
from shardstream.storage.writing import locked, writing

# The sizes of an entry's description and of its offsets, and the checksum of both.
_FRAME = struct.Struct("<QQI")


class Journal:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._places: dict[File, int] = {}
        self._end = 0
        self._size = os.fstat(file.fileno()).st_size
        while entry := self._read(self._end):
            self._places[entry[0].file], self._end = self._end, entry[1]
        file.truncate(self._end)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, file: File) -> bool:
        return file in self._places

    def __getitem__(self, file: File) -> Indexed:
        entry = self._read(self._places[file])
        assert entry
        return entry[0]

    def add(self, files: Sequence[Indexed]) -> None:
        with self._lock, Cache.configured().writing():
            self._file.seek(self._end)
            for indexed in files:
                described = pack([value for value in indexed if value is not indexed.offsets])
                offsets = indexed.offsets.data
                checksum = _core.crc32c(offsets, _core.crc32c(described))
                self._file.write(_FRAME.pack(len(described), offsets.nbytes, checksum) + described)
                self._file.write(offsets)
                self._places[indexed.file], self._end = self._end, self._file.tell()
            self._file.flush()
            self._size = self._end

    def _read(self, start: int) -> tuple[Indexed, int] | None:
        """An entry, and where it ends."""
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
        file, compression, plain_size, shards, skipped, notes = unpack(data[:head])
        shards, skipped = list(map(Shard._make, shards)), list(map(Skipped._make, skipped))
        offsets = np.frombuffer(data[head:], "<u4")
        return Indexed(File(*file), compression, plain_size, shards, offsets, skipped, notes), stop


@contextmanager
def journal_for(target: str, settings: Settings, skip: bool) -> Iterator[Journal]:
    """It is removed once the block has run to its end."""
    cache = Cache.configured()
    path = cache.path("manifests", f"{hashed_name(VERSION, target, settings, skip)}.journal")
    with ExitStack() as stack:
        try:
            cache.prepare("manifests")
            file = stack.enter_context(locked(path))
        except OSError:  # The manifest itself may be going somewhere that is writable.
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
                with suppress(OSError):
                    os.unlink(path)
