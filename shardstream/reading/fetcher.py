"""Prefetching shards into the shared cache, on threads, ahead of the workers that read them."""

import heapq
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count
from time import monotonic
from typing import NamedTuple

from shardstream._locks import RLock
from shardstream.blocks.columns import Indices
from shardstream.errors import ShardstreamError
from shardstream.formats.interface import SHARD_BYTES
from shardstream.manifest.manifest import StoredManifest
from shardstream.reading.data_file import DataFile
from shardstream.reading.decoding import distinct
from shardstream.reading.record_bounds import record_bounds
from shardstream.reading.shard_loader import ShardLoader
from shardstream.storage.claims import Claims
from shardstream.storage.counters import counters
from shardstream.storage.filesystem import is_url
from shardstream.storage.waiting import loader_timeout, stop_signal, timed_out

_MAX_AHEAD_BYTES = 768 << 20
_REMOTE_THREADS = 32
_TRUST_SECONDS = 1.0
_THREAD_NAME = "shardstream-fetcher"
_REQUESTS_OF_A_JOB = 3
"""At this many requests, the rest of a remote manifest is downloaded. Fewer may be only a look at
the first records, which is not worth it.
"""


class FetchResult(list[Future[None]]):
    """The futures of the shards that one request is waiting for."""

    def wait(self) -> None:
        """Returns once the shards are in the cache, or raises the error that kept one out."""
        for _ in self.waiting(loader_timeout.get()):
            pass

    def waiting(self, timeout: float | None) -> Iterator[None]:
        """Like `wait`, but raises once nothing has been loaded for `timeout` seconds.

        With a timeout it yields several times in that span, as a sign of life.
        """
        for future in self:
            moved, since = None, 0.0
            while timeout and not future.done() and not wait([future], min(timeout / 4, 1)).done:
                if (total := counters.fetched + counters.decoded) != moved:
                    moved, since = total, monotonic()
                elif monotonic() - since >= timeout:
                    raise timed_out("loading shards into the cache", timeout)
                yield
            future.result()


class _Stretch(NamedTuple):
    """A stretch's number, its shards, and how many bytes before a shard are worth caching too."""

    number: int
    shards: range
    keep_bytes: int


class Fetcher:
    """Loads the shards of requested positions in the background, in the order of the requests.

    Each stretch has its own queue, which one thread serves at a time, so that its decoder only
    goes forward. Threads are started as they are needed, and end when there is nothing to
    load, since a mix may have a thousand fetchers.

    A stretch that another process has claimed is left to that process, and looked at again a moment
    later. So the ranks of one machine load each shard once between them.
    """

    def __init__(self, manifest: StoredManifest, loader: ShardLoader, threads: int) -> None:
        """`threads` is the most threads to use, except that a remote corpus may get more."""
        self.max_ahead_bytes = min(loader.cache.limit // 4, _MAX_AHEAD_BYTES)
        """How many bytes of records may be requested ahead of those in use."""
        self.keep_bytes = loader.keep_bytes
        self._manifest = manifest
        self._loader = loader
        self._source = lru_cache(4096)(partial(DataFile, manifest))
        self._sequence = count()
        self._lock = RLock()
        self._pending: dict[int, Future[None]] = {}
        self._queues: dict[int, deque[tuple[int, int, _Stretch, Future[None]]]] = {}
        """Each stretch's waiting shards, as (request order, shard, stretch, future)."""
        self._ready: list[tuple[int, int]] = []
        """A heap of the stretches that no thread serves, as (next shard's order, stretch)."""
        self._left_to_others: list[tuple[int, int]] = []
        """Likewise, the stretches whose next shard another process is loading."""
        self._claims = Claims[_Stretch](loader.cache)
        self._watcher: threading.Thread | None = None
        self._seen: set[int] = set()
        """Shards lately seen to need no loading. If one is evicted, its reader loads it again."""
        self._seen_since = 0.0
        self._threads: list[threading.Thread] = []
        self._requests = 0
        # Threads that wait for a network cost nothing, and hide its delay.
        self._max_threads = max(threads, _REMOTE_THREADS if manifest.remote else 1)

    def request(self, positions: Indices) -> FetchResult:
        """Queues the shards of `positions` that are not in the cache, and returns at once."""
        return self.request_shards(self.shards_at(positions))

    def shards_at(self, positions: Indices) -> list[int]:
        return distinct(self._manifest.shards_at(positions))[0]

    def stretches_of(self, shards: list[int]) -> list[int]:
        stretches: list[int] = self._manifest.stretches_of(shards).tolist()
        return stretches

    def missing(self, shards: list[int]) -> list[int]:
        """Those of `shards` that need loading. The others are marked as recently used."""
        if monotonic() - self._seen_since > _TRUST_SECONDS:
            self._seen, self._seen_since = set(), monotonic()
        found = []
        for shard, file in zip(shards, self._manifest.files_of(shards).tolist(), strict=True):
            if shard not in self._pending and (shard in self._seen or self._is_ready(shard, file)):
                self._seen.add(shard)
            else:
                found.append(shard)
        return found

    def request_shards(self, shards: list[int], keep_bytes: int | None = None) -> FetchResult:
        """Like `request`. `keep_bytes` is that of `ShardLoader.load`."""
        self._requests += 1
        if self._requests == _REQUESTS_OF_A_JOB and is_url(self._manifest.path):
            threading.Thread(target=self._fetch_manifest, name=_THREAD_NAME, daemon=True).start()
        keep_bytes = self.keep_bytes(shards) if keep_bytes is None else keep_bytes
        missing = self.missing(shards)
        return FetchResult(
            self._enqueue(shard, stretch, keep_bytes)
            for shard, stretch in zip(missing, self.stretches_of(missing), strict=True)
        )

    def close(self) -> None:
        """Cancels the shards that are waiting, and stops the threads."""
        with self._lock:
            self._loader.stopped.set()
        for future in list(self._pending.values()):
            future.cancel()
        self._claims.close()
        for thread in filter(None, [*self._threads, self._watcher]):
            if thread is not threading.current_thread():
                # A thread that is waiting for a silent server is left to end by itself.
                thread.join(0.05 if self._manifest.remote else None)

    def _fetch_manifest(self) -> None:
        with suppress(ShardstreamError):  # A read that needs the missing part will raise it.
            self._manifest.container.download_rest(self._loader.stopped.is_set)

    def _is_ready(self, shard: int, file: int) -> bool:
        """Whether a shard needs no loading, as far as is known without asking for a remote file."""
        with suppress(ShardstreamError):  # Fetching the shard will raise the error again.
            source = self._source(file)
            if not self._loader.uses_cache(source):
                return True
            key = self._loader.key(source, source.shard(shard))
            return self._loader.is_cached(source, key, may_request=False)
        return False

    def _enqueue(self, shard: int, number: int, keep_bytes: int) -> Future[None]:
        """Adds a shard to the queue of stretch `number`, and starts a thread if one would help."""
        with self._lock:
            if future := self._pending.get(shard):
                return future
            ends = self._manifest.stretches[number : number + 2] - (0, 1)
            first, last = self._manifest.shards_at(ends).tolist()
            stretch = _Stretch(number, range(first, last + 1), keep_bytes)
            order, future = next(self._sequence), Future[None]()
            self._pending[shard] = future
            if number not in self._queues:
                self._queues[number] = deque()
                heapq.heappush(self._ready, (order, number))
            self._queues[number].append((order, shard, stretch, future))
            self._add_thread()
        return future

    def _add_thread(self) -> None:
        unclaimed = len(self._queues) - len(self._left_to_others)
        wanted = min(self._max_threads, unclaimed) if self._ready else 0
        if len(self._threads) < wanted and not self._loader.stopped.is_set():
            thread = threading.Thread(target=self._serve, name=_THREAD_NAME, daemon=True)
            self._threads.append(thread)
            thread.start()

    def _serve(self) -> None:
        """A thread's loop: loads the earliest requested shard among the stretches that are free."""
        stop_signal.set(stopped := self._loader.stopped)
        while True:
            with self._lock:
                if stopped.is_set() or not self._ready:
                    self._threads.remove(threading.current_thread())
                    return
                _, number = heapq.heappop(self._ready)
                queue = self._queues[number]
                order, shard, stretch, future = queue[0]
                last_shard = queue[-1][1]
            failure, done = None, True
            try:
                done = self._fetch(shard, stretch, last_shard)
            except Exception as error:
                failure = error
            with self._lock:
                if stopped.is_set():
                    return
                if not done:
                    self._left_to_others.append((order, number))
                    self._start_watching()
                    continue
                queue.popleft()
                del self._pending[shard]
                if queue:
                    heapq.heappush(self._ready, (queue[0][0], number))
                else:
                    del self._queues[number]
            if failure:
                future.set_exception(failure)
            else:
                future.set_result(None)

    def _fetch(self, shard: int, stretch: _Stretch, last_shard: int) -> bool:
        """Loads one shard, or returns False if another process is about to.

        `last_shard` is the last one queued for its stretch, to read ahead to.
        """
        file = int(self._manifest.files_of(shard))
        if self._source(file).changed():
            self._source.cache_clear()
        source, loader = self._source(file), self._loader
        key = loader.key(source, source.shard(shard))
        self._manifest.offsets_of(shard, shard + 1)  # Downloads them, if the manifest is remote.
        record_bounds(self._manifest, source, shard)  # Caches them, if the file has an index.
        name, index = (
            loader.key(source, source.shard(stretch.shards.start)),
            shard - stretch.shards.start,
        )
        reach = stretch.keep_bytes // SHARD_BYTES + 1
        if not loader.is_cached(source, key):
            if self._claims.take(name, stretch, index - reach):
                self._start_watching()
            elif self._claims.ask(name, index, last_shard - stretch.shards.start, 2 * reach):
                return False
        following = None
        try:
            if not loader.is_cached(source, key):  # The last holder may just have loaded it.
                loader.load(source, shard, stretch.keep_bytes, source.shard(last_shard).stored_stop)
                self._seen.clear()  # The cache may have evicted any of them to store this one.
            following = index + 1 if shard + 1 in stretch.shards else None
        finally:
            self._claims.advance(name, following)
        return True

    def _start_watching(self) -> None:
        with self._lock:
            if not self._watcher and not self._loader.stopped.is_set():
                self._watcher = threading.Thread(target=self._watch, name=_THREAD_NAME, daemon=True)
                self._watcher.start()

    def _watch(self) -> None:
        """A thread's loop: loads what others ask for, and looks again at what was left to them."""
        starts, waiting = self._manifest.shard_starts, 0
        while not self._loader.stopped.wait(self._claims.pause(waiting)):
            with self._lock:
                waiting = len(self._left_to_others)
                for stretch, asked in self._claims.requests(
                    lambda stretch: stretch.number in self._queues
                ):
                    for shard in stretch.shards[asked]:
                        if starts[shard] < starts[shard + 1]:
                            self._enqueue(shard, stretch.number, stretch.keep_bytes)
                while self._left_to_others:
                    heapq.heappush(self._ready, self._left_to_others.pop())
                    self._add_thread()
                if not self._claims and not self._queues:
                    self._watcher = None
                    return
