"""Keeping shards memory-mapped between reads, within limits on their number and size."""

import mmap
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from shardstream import _core
from shardstream.formats.interface import SHARD_BYTES
from shardstream.manifest.entries import Shard
from shardstream.manifest.manifest import StoredManifest
from shardstream.reading.data_file import DataFile, read_ahead
from shardstream.reading.record_bounds import record_bounds
from shardstream.reading.shard_loader import ShardLoader
from shardstream.storage import address_space

MAX_MAPPINGS = 16_384
"""The most shards that a process keeps mapped. Linux allows 65,530 mappings, and a read in progress
may hold as many again as are kept.
"""
_MAX_BYTES = 4 << 30
_READS_BEFORE_READ_AHEAD = 3
"""After this many reads of a shard, the rest of it is likely to be wanted."""

_mapping_order: deque[tuple["weakref.ref[OpenShards]", int]] = deque()


@dataclass(slots=True)
class MappedShard:
    """A shard's bytes in memory, with the file that it belongs to."""

    source: DataFile
    shard: Shard
    data: memoryview
    key: str | None = None
    """The shard's name in the cache, or None if it is mapped from its own file."""
    opened: object = None
    """What a `ColumnarFormat` has made of `data`, once it has been read."""
    bounds: bytes | None = None
    """Where its records begin, if its file's own index says that (see `record_bounds.py`)."""

    @property
    def weight(self) -> int:
        """What it counts towards `_MAX_BYTES`. Bounds count more, since they are not shared."""
        return len(self.data) + 16 * len(self.bounds or b"")


class OpenShards:
    """The shards that one reader has mapped, of which the oldest go first. Threads may share it."""

    def __init__(self, manifest: StoredManifest, loader: ShardLoader) -> None:
        self._manifest = manifest
        self._loader = loader
        self._shards: dict[int, MappedShard] = {}
        self._bytes = 0
        self._cold: dict[int, tuple[_core.Mapping, int]] = {}
        """The shards not yet read ahead, each with the number of reads left until it will be."""
        self._sources: weakref.WeakValueDictionary[int, DataFile] = weakref.WeakValueDictionary()

    def get(self, numbers: list[int], bulk: bool) -> list[MappedShard]:
        """The shards with these numbers, mapped anew if they are missing or their files changed.

        `bulk` says that most of their records will soon be read, so they are read ahead at once.
        """
        mapped = list(map(self._shards.get, numbers))
        if changed := [s for s in {shard.source for shard in mapped if shard} if s.changed()]:
            self.release(changed)
            return self.get(numbers, bulk)
        shards = [old or self._map(n, numbers) for old, n in zip(mapped, numbers, strict=True)]
        for number in self._cold.keys() & numbers if self._cold else ():
            if waiting := self._cold.pop(number, None):
                mapping, reads_left = waiting
                if bulk or reads_left <= 1:
                    read_ahead(mapping)
                else:
                    self._cold[number] = mapping, reads_left - 1
        return shards

    def release(self, sources: Iterable[DataFile]) -> None:
        """Forgets these files and their shards, so that the next read checks them afresh."""
        for source in sources:
            self._sources.pop(source.number, None)
            for number in self._manifest.shards_of(source.number):
                self._drop(number)

    def _map(self, number: int, requested: list[int]) -> MappedShard:
        """Maps one of the `requested` shards, from its file or from the cache, and keeps it."""
        manifest, loader = self._manifest, self._loader
        file = int(manifest.files_of(number))
        source = self._sources.get(file)
        if source is None or source.changed():
            source = self._sources[file] = DataFile(manifest, file)
        shard = source.shard(number)
        manifest.offsets_of(number, number + 1)  # Checks them: decoding reads them unchecked.
        bounds = record_bounds(manifest, source, number)
        if loader.uses_cache(source):
            key = loader.key(source, shard)
            with loader.run_lock(source, shard):
                data = loader.cache.get(key) if loader.is_cached(source, key) else None
                if data is None:
                    data = loader.load(source, number, loader.keep_bytes(requested))
            mapped = MappedShard(source, shard, data, key)
        else:
            mapping = source.map(shard)
            mapped = MappedShard(source, shard, memoryview(mapping))
            if len(mapping) <= 16 * SHARD_BYTES:
                # Left to guess, the kernel reads hundreds of kilobytes around each record.
                mapping.advise(mmap.MADV_RANDOM, 0, len(mapping))
                self._cold[number] = mapping, min(shard.records, _READS_BEFORE_READ_AHEAD)
        mapped.bounds = bounds
        self._evict()
        if self._shards.setdefault(number, mapped) is mapped:  # Another thread may have been first.
            self._add_bytes(mapped.weight)
            _mapping_order.append((weakref.ref(self), number))
        return mapped

    def _evict(self) -> None:
        """Drops the oldest shards until the process and this reader are within their limits."""
        with suppress(IndexError, RuntimeError, StopIteration):  # Another thread is evicting too.
            while len(_mapping_order) >= MAX_MAPPINGS or address_space.is_scarce():
                owner, number = _mapping_order.popleft()
                if open_shards := owner():
                    open_shards._drop(number)
            while self._shards:
                number, oldest = next(iter(self._shards.items()))
                # A shard that the cache has evicted uses disk space for as long as it is mapped.
                evicted = oldest.key and self._loader.cache.last_request(oldest.key) is None
                if self._bytes <= _MAX_BYTES and not evicted:
                    break
                self._drop(number)

    def _drop(self, number: int) -> None:
        self._cold.pop(number, None)
        if mapped := self._shards.pop(number, None):
            self._add_bytes(-mapped.weight)

    def _add_bytes(self, change: int) -> None:
        self._bytes += change  # This statement makes no call, so no other thread can interrupt it.
