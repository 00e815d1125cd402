"""The shards that a reader has mapped. Their number is bounded, and a read checks their files."""

import mmap
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from shardstream import _core
from shardstream.formats.base import SHARD_BYTES
from shardstream.manifest.manifest import Manifest
from shardstream.manifest.model import Shard
from shardstream.manifest.shards import Source, Supply, prefetch

MAX_MAPPINGS = 16_384
"""In a process. Linux allows 65,530, and a read may hold as many again."""
_MAX_BYTES = 4 << 30
_TOUCHES = 3
"""After so many reads of a shard, the rest of it is likely to be wanted."""

_mapped: deque[tuple["weakref.ref[Holder]", int]] = deque()


@dataclass(slots=True)
class Held:
    source: Source
    shard: Shard
    data: memoryview
    key: str | None = None
    """Its name in the cache, if it is mapped there."""


class Holder:
    def __init__(self, manifest: Manifest, supply: Supply) -> None:
        self._manifest = manifest
        self._supply = supply
        self._held: dict[int, Held] = {}
        self._bytes = 0
        self._cold: dict[int, tuple[_core.Mapping, int]] = {}
        """Those not yet prefetched, each with the number of reads that it waits for."""
        self._sources: weakref.WeakValueDictionary[int, Source] = weakref.WeakValueDictionary()

    def hold(self, numbers: list[int], bulk: bool) -> list[Held]:
        """`bulk` says that most of these shards' records will soon be read."""
        held = list(map(self._held.get, numbers))
        if changed := [s for s in {shard.source for shard in held if shard} if s.changed()]:
            self.release(changed)
            return self.hold(numbers, bulk)
        shards = [shard or self._map(n, numbers) for shard, n in zip(held, numbers, strict=True)]
        for number in self._cold.keys() & numbers if self._cold else ():
            if cold := self._cold.pop(number, None):
                mapping, patience = cold
                if bulk or patience <= 1:
                    prefetch(mapping)
                else:
                    self._cold[number] = mapping, patience - 1
        return shards

    def release(self, sources: Iterable[Source]) -> None:
        for source in sources:
            self._sources.pop(source.number, None)
            for number in self._manifest.shards_of(source.number):
                self._drop(number)

    def _map(self, number: int, among: list[int]) -> Held:
        manifest, supply = self._manifest, self._supply
        file = manifest.file_of(number)
        source = self._sources.get(file)
        if source is None or source.changed():
            source = self._sources[file] = Source(manifest, file)
        shard = manifest.shard(number, source.plain_size)
        manifest.offsets_of(number, number + 1)  # The reader takes them unchecked.
        if supply.needed_for(source):
            key = supply.key(source, shard)
            data = supply.cache.get(key) if supply.has(source, key) else None
            if data is None:
                files = manifest.file_starts.searchsorted(manifest.shard_starts[among], "right")
                data = supply.make(source, number, supply.reach(len(set(files.tolist()))))
            held = Held(source, shard, data, key)
        else:
            mapping = source.map(shard)
            held = Held(source, shard, memoryview(mapping))
            if len(mapping) <= 16 * SHARD_BYTES:
                # Left to guess, the kernel reads hundreds of kilobytes around each record.
                mapping.advise(mmap.MADV_RANDOM, 0, len(mapping))
                self._cold[number] = mapping, min(shard.records, _TOUCHES)
        self._make_room()
        self._held[number] = held
        self._bytes += len(held.data)
        _mapped.append((weakref.ref(self), number))
        return held

    def _make_room(self) -> None:
        with suppress(IndexError, RuntimeError, StopIteration):  # Another thread is at it too.
            while len(_mapped) >= MAX_MAPPINGS:
                owner, number = _mapped.popleft()
                if holder := owner():
                    holder._drop(number)
            while self._held:
                number, oldest = next(iter(self._held.items()))
                # An evicted shard takes room on the disk for as long as it is mapped.
                evicted = oldest.key and self._supply.cache.last_request(oldest.key) is None
                if self._bytes <= _MAX_BYTES and not evicted:
                    break
                self._drop(number)

    def _drop(self, number: int) -> None:
        self._cold.pop(number, None)
        if held := self._held.pop(number, None):
            self._bytes -= len(held.data)
