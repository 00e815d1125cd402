"""Threads that bring shards into the shared cache ahead of the workers that will read them.

Requests are served in the order given. The shards of a run are made by one thread at a time, so
that the run's decoder only goes forward.
"""

import heapq
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from time import monotonic

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.errors import ShardstreamError
from shardstream.manifest.manifest import Manifest, distinct
from shardstream.manifest.shards import Source, Supply

_MAX_ROOM = 768 << 20
_REMOTE_THREADS = 32
_TRUST_SECONDS = 1.0


class Handle:
    def __init__(self, futures: list[Future[None]]) -> None:
        self._futures = futures

    def done(self) -> bool:
        return all(future.done() for future in self._futures)

    def wait(self) -> None:
        """Returns once the shards are in the cache, or raises what kept one out."""
        for future in self._futures:
            future.result()


@dataclass
class _Job:
    turn: int
    shard: int
    reach: int
    future: Future[None] = field(default_factory=Future)


class Fetcher:
    def __init__(self, manifest: Manifest, supply: Supply, threads: int) -> None:
        self.room = min(supply.cache.limit // 4, _MAX_ROOM)
        """How many bytes of records may be requested ahead of those in use."""
        self._manifest = manifest
        self._supply = supply
        self._source = lru_cache(4096)(partial(Source, manifest))
        self._turns = count()
        self._changed = threading.Condition()
        self._pending: dict[int, Future[None]] = {}
        self._queues: dict[int, deque[_Job]] = {}
        self._ready: list[tuple[int, int]] = []
        self._found: set[int] = set()
        """Shards lately seen at hand. If one is evicted meanwhile, its reader makes it again."""
        self._found_since = 0.0
        self._threads: list[threading.Thread] = []
        # Threads that wait for a network cost nothing, and hide its delay.
        self._most_threads = max(threads, _REMOTE_THREADS if manifest.remote else 1)

    def request(self, positions: Indices) -> Handle:
        manifest = self._manifest
        shards = distinct(manifest.shards_at(positions))[0]
        firsts = manifest.shard_starts[shards]
        files = manifest.file_starts.searchsorted(firsts, "right") - 1
        runs = manifest.runs.searchsorted(firsts, "right")
        reach = self._supply.reach(len(np.unique(files)) or 1)
        if monotonic() - self._found_since > _TRUST_SECONDS:
            self._found, self._found_since = set(), monotonic()
        futures = []
        for shard, file, run in zip(shards, files.tolist(), runs.tolist(), strict=True):
            if future := self._pending.get(shard):
                futures.append(future)
            elif shard in self._found or self._at_hand(shard, file):
                self._found.add(shard)
            else:
                futures.append(self._queue(run, _Job(next(self._turns), shard, reach)))
        return Handle(futures)

    def close(self) -> None:
        with self._changed:
            self._supply.stopped.set()
            self._changed.notify_all()
        for future in list(self._pending.values()):
            future.cancel()
        for thread in self._threads:
            if thread is not threading.current_thread():
                # One that waits for a silent server is left to end by itself.
                thread.join(0.05 if self._manifest.remote else None)

    def _at_hand(self, shard: int, file: int) -> bool:
        with suppress(ShardstreamError):  # The job meets it again, and raises it in its turn.
            source = self._source(file)
            if not self._supply.needed_for(source):
                return True
            key = self._supply.key(source, self._manifest.shard(shard, source.plain_size))
            return self._supply.has(source, key, ask=False)
        return False

    def _queue(self, run: int, job: _Job) -> Future[None]:
        with self._changed:
            self._pending[job.shard] = job.future
            if run not in self._queues:
                self._queues[run] = deque()
                heapq.heappush(self._ready, (job.turn, run))
                self._changed.notify()
            self._queues[run].append(job)
            if len(self._threads) < min(self._most_threads, len(self._queues)):
                name = "shardstream-fetcher"
                self._threads.append(threading.Thread(target=self._serve, name=name, daemon=True))
                self._threads[-1].start()
        return job.future

    def _serve(self) -> None:
        stopped = self._supply.stopped
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready or stopped.is_set())
                if stopped.is_set():
                    return
                _, run = heapq.heappop(self._ready)
                queue = self._queues[run]
                job, last = queue[0], queue[-1]
            if not job.future.set_running_or_notify_cancel():
                return
            failure = None
            try:
                self._fetch(job, last.shard)
            except Exception as error:
                failure = error
            with self._changed:
                queue.popleft()
                del self._pending[job.shard]
                if queue:
                    heapq.heappush(self._ready, (queue[0].turn, run))
                else:
                    del self._queues[run]
            if failure:
                job.future.set_exception(failure)
            else:
                job.future.set_result(None)

    def _fetch(self, job: _Job, last: int) -> None:
        file = self._manifest.file_of(job.shard)
        if self._source(file).changed():
            self._source.cache_clear()
        source = self._source(file)
        shard = self._manifest.shard(job.shard, source.plain_size)
        self._manifest.offsets_of(job.shard, job.shard + 1)  # A remote manifest's are fetched too.
        if not self._supply.has(source, self._supply.key(source, shard)):
            needed = self._manifest.shard(last, source.plain_size).stored_stop
            self._supply.make(source, job.shard, job.reach, needed)
            self._found.clear()  # Any of them may have made way for it.
