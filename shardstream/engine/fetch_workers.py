"""Running the shard fetchers in processes of their own, so that the trainer decodes nothing.

They are not the workers that run tasks. A decoder has to stay in one process from shard to shard,
whereas a task goes to any worker that is free. And a download should neither keep a worker idle nor
wait for a user's function to let go of the interpreter.
"""

import atexit
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from shardstream.blocks.columns import Indices
from shardstream.reading.reader import Reader
from shardstream.storage.counters import counters
from shardstream.storage.descriptors import KeptFile, kept_in
from shardstream.storage.waiting import loader_timeout

if TYPE_CHECKING:
    from shardstream.reading.fetcher import Fetcher
    from shardstream.workers.pool import Pool, TaskHandle

THREADS_EACH = 4
"""Decoders run outside the interpreter's lock, but the Python between their steps does not."""


class _Fetch(NamedTuple):
    """Asks for some shards of one corpus. With `wait`, the answer comes once they are cached."""

    corpus: int
    shards: list[int]
    keep_bytes: int
    wait: bool = False
    timeout: float | None = None


class _Progress(NamedTuple):
    """Whether the shards are cached, and the bytes moved since the fetch worker last answered."""

    ready: bool
    decoded: int
    fetched: int


class _FetchJob:
    """What a fetch worker runs. Its fetchers' threads go on loading between the tasks."""

    def __init__(self, readers: list[Reader], threads: int) -> None:
        self._readers = readers
        self._threads = threads
        self._fetchers: dict[int, Fetcher] = {}
        self._reported = 0, 0

    def __call__(self, task: _Fetch, allocate: Any) -> Generator[_Progress, None, _Progress]:
        if task.corpus not in self._fetchers:
            self._fetchers[task.corpus] = self._readers[task.corpus].fetcher(self._threads)
            atexit.register(self._fetchers[task.corpus].close)  # Removes its claims' files.
        pending = self._fetchers[task.corpus].request_shards(task.shards, task.keep_bytes)
        if task.wait:
            for _ in pending.waiting(task.timeout):
                yield _Progress(False, 0, 0)
        (decoded, fetched), self._reported = self._reported, (counters.decoded, counters.fetched)
        ready = task.wait or not pending
        return _Progress(ready, self._reported[0] - decoded, self._reported[1] - fetched)


@dataclass
class _Requested:
    """Shards that a fetch worker has been asked for."""

    pool: "Pool"
    fetch: _Fetch
    handle: "TaskHandle"

    def wait(self) -> None:
        """Asks again if need be, so that it holds even if the worker has been replaced since."""
        if not _counted(next(self.handle)).ready:
            fetch = self.fetch._replace(wait=True, timeout=loader_timeout.get())
            for progress in self.pool.submit(fetch):
                _counted(progress)


def _counted(progress: _Progress) -> _Progress:
    counters.decoded += progress.decoded
    counters.fetched += progress.fetched
    return progress


class FetchWorkers:
    """Loads the shards of some corpora on `threads` threads, in a process for every few of those.

    A stretch always goes to the same process. None starts until a shard is missing from the cache.
    """

    def __init__(self, readers: list[Reader], threads: int) -> None:
        self._count = -(-threads // THREADS_EACH)
        self._job = _FetchJob(readers, -(-threads // self._count))
        self._corpora = {reader: number for number, reader in enumerate(readers)}
        self._pools: dict[int, Pool] = {}
        self._manifests: list[KeptFile] = []

    def request(self, reader: Reader, fetcher: "Fetcher", positions: Indices) -> list[_Requested]:
        """Starts on the shards of `positions`. `fetcher` is the trainer's, and loads nothing."""
        shards, corpus = fetcher.shards_at(positions), self._corpora[reader]
        if not self._pools and not fetcher.missing(shards):
            return []
        shares = defaultdict(list)
        for shard, stretch in zip(shards, fetcher.stretches_of(shards), strict=True):
            shares[(corpus + stretch) % self._count].append(shard)
        requested, keep_bytes = [], fetcher.keep_bytes(shards)
        for number, share in shares.items():
            pool, fetch = self._pool(number), _Fetch(corpus, share, keep_bytes)
            requested.append(_Requested(pool, fetch, pool.submit(fetch)))
        return requested

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()
        self._manifests.clear()

    def _pool(self, number: int) -> "Pool":
        if number not in self._pools or self._pools[number].closed:
            from shardstream.workers.pool import Pool

            with kept_in(self._manifests):
                timeout = loader_timeout.get()
                self._pools[number] = Pool(self._job, 1, timeout=timeout, describe=_describe)
        return self._pools[number]


def _describe(task: _Fetch) -> str:
    return f"loading shard {task.shards[0]} and {len(task.shards) - 1} more into the cache"
