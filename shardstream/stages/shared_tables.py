"""Builds a large shuffle's table of runs once for each machine, and lets its processes map it.

Every worker and every rank needs the same table in an epoch. The first to need it builds it and
stores it as an entry of the cache, while the others wait. The entry holds each run's start and then
the runs' bounds, as little-endian int64, and then a byte for each run: see `ShuffledRuns`. Its name
is a hash of the version and of all that decides the table.

Sharing only saves time and memory. Where the cache cannot be used, each process builds its own.
"""

import hashlib
from contextlib import suppress
from functools import cached_property

import numpy as np

from shardstream.order.lanes import Lanes, Layout, ShuffledRuns
from shardstream.storage.atomic import hold_lock
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.mounts import mount_of

VERSION = 1
LEAST_RUNS = 1 << 17
"""The table of fewer runs takes about 2 MB at most, and a few milliseconds to build."""
_BYTES_PER_RUN = 17


def lanes_over(layout: Layout | None, nbytes: int | None) -> Lanes | None:
    """Like `Lanes.over`, but a large table is shared."""
    large = layout is not None and len(layout.bounds) > LEAST_RUNS
    return (_SharedLanes if large else Lanes).over(layout, nbytes)


class _SharedLanes(Lanes):
    """Lanes that get their tables through the cache."""

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.layout.bounds, "<i8").data).hexdigest()

    def _make_runs(self, key: int) -> ShuffledRuns:
        cache, runs = Cache.configured(), len(self.layout.bounds) - 1
        # A table must not crowd the shards out. Nor may another machine evict it while it is used.
        if 8 * _BYTES_PER_RUN * runs <= cache.limit and not mount_of(cache.folder).is_shared:
            with suppress(OSError):
                table = self._stored(cache, key)
                numbers = np.frombuffer(table, "<i8", 2 * runs + 1)
                return numbers[:runs], numbers[runs:], np.frombuffer(table[numbers.nbytes :], bool)
        return super()._make_runs(key)

    def _stored(self, cache: Cache, key: int) -> memoryview:
        """Maps the entry for this key, after making it if no other process has."""
        name = f"{hashed_name(VERSION, self._digest, self.count, key)}.runs"
        cache.prepare("shards")  # Checks that the folder is this user's.
        cache.touch(name)
        if table := cache.get(name):
            return table
        with hold_lock(cache.prepare("claims") + name):
            if cache.last_request(name) is None:
                return self._store(cache, name, key)
        return cache.get(name) or self._store(cache, name, key)

    def _store(self, cache: Cache, name: str, key: int) -> memoryview:
        starts, bounds, spanning = super()._make_runs(key)
        parts = starts.astype("<i8", copy=False), bounds.astype("<i8", copy=False), spanning
        return cache.put(name, [part.view(np.uint8).data for part in parts])
