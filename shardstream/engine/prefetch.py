"""Getting a task's inputs ready before it starts.

Two kinds of input are too costly to make inside each task, since a shuffle has many tasks read from
the same one: shards that must be downloaded or decompressed, and the chunks behind `counted()`. A
task's plan tells which it needs without reading anything. So they are asked for about a shuffle
window ahead, and each is made once.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.engine import arena
from shardstream.engine.backends import Backend
from shardstream.engine.chunk_cache import ChunkCache
from shardstream.engine.fetch_workers import THREADS_EACH, FetchWorkers
from shardstream.engine.shared_chunks import SharedChunks
from shardstream.engine.tasks import ChunkTask, Job, Output, ShareTask, Task
from shardstream.stages.base import Epoch, Stage, StageFlag, sources_of
from shardstream.stages.corpus import Corpus
from shardstream.stages.evaluate import Prefetched
from shardstream.stages.ordering import Picked, Shuffle
from shardstream.stages.planned_buckets import PlannedBuckets
from shardstream.stages.precomputed import ChainOutput, ChunkedSource
from shardstream.stages.sampling import Sample

# The look-ahead is asked for in ranges: at least this many, each of at most this many bytes.
_RANGES = 8
_RANGE_BYTES = 64 << 20
FETCH_WORKER_BYTES = 64 << 20
"""Smaller corpora are left to threads of the trainer, which are done before a process starts."""
_SHUFFLED_FACTOR = 16
"""The limit is so many times as high for shuffled corpora, which makes it a shuffle window."""

_Needs: TypeAlias = dict[tuple[Stage, Epoch], Indices]
_Elements: TypeAlias = Mapping[tuple[int, Epoch], Prefetched | SharedChunks]


class _Requested(NamedTuple):
    """A task whose shards and chunks have been asked for."""

    cost: float
    """The fraction of the look-ahead that they take."""
    fullness: float
    """The fraction of one range that they take."""
    shards: list[Any]
    chunk_needs: _Needs

    def wait(self) -> None:
        """Returns once the shards are in the cache."""
        for handle in self.shards:
            handle.wait()


class Prefetcher:
    """Has a shard fetcher for each corpus that needs one, and a cache for each counted chain.

    `start` runs the tasks that compute chunks, on `backend`.
    """

    def __init__(
        self, job: Job, start: Callable[[Task], Iterator[Output]], backend: Backend
    ) -> None:
        """Makes the fetchers and caches. Nothing is fetched until a task asks for it."""
        self._job = job
        self._start = start
        self.freed: deque[arena.Place] = deque()
        """The places in any arena that have fallen out of use, for the next task to free."""
        self.new_arena = partial(_new_arena, backend, self.freed)
        out_of_order = Shuffle, Picked, Sample, PlannedBuckets
        shuffled = _before(job.stages, lambda stage: isinstance(stage, out_of_order))
        self._mutable = _before(job.stages, lambda stage: StageFlag.USER in stage.own_flags)
        """The stages whose elements a user's function may change."""
        self._caches: dict[Stage, ChunkCache] = {
            stage: ChunkCache(stage, stage in shuffled, backend.depth, self.new_arena)
            for stage in job.stages
            if isinstance(stage, ChunkedSource)
        }
        corpora = [s for s in job.stages if isinstance(s, Corpus) and s.reader.needs_fetching]
        self._fetchers = {stage: stage.reader.fetcher(backend.threads) for stage in corpora}
        self._fetch_workers: FetchWorkers | None = None
        if _fetch_workers_pay(corpora, shuffled, backend):
            self._fetch_workers = FetchWorkers([s.reader for s in corpora], backend.threads)
        self._from_prefetched: set[Stage] = {*self._caches, *self._fetchers}
        for stage in job.stages:
            if not self._from_prefetched.isdisjoint(stage.inputs):
                self._from_prefetched.add(stage)
        self.needed = bool(self._caches or self._fetchers)

    def measure_chunks(self) -> None:
        """Has each stage size its chunks for a shuffle, which may run a user's function on one.

        Call it before the job is sent to workers. Then they need not, and all have the same order.
        """
        for cache in self._caches.values():
            _ = cache.look_ahead

    def ready_parts(self, whole: Task, world_size: int) -> Iterator[Task]:
        """The task a range of indices at a time, each given once its shards are in the cache.

        Where its chunks are shared, a part also has them as `prefetched`.
        """
        if not self.needed:
            yield whole
            return
        indices, size, used = whole.indices, 1, 0.0
        ahead: deque[tuple[Task, _Requested]] = deque()
        while indices or ahead:
            for _ in range(2):  # The look-ahead grows gradually, so the first batch is not delayed.
                if indices and used < 1:
                    part, indices = replace(whole, indices=indices[:size]), indices[size:]
                    ahead.append((part, requested := self._request(part)))
                    # Ranks share a window, so each gets through it `world_size` times as fast.
                    used += requested.cost * world_size
                    fitting = int(size / max(requested.fullness * world_size, 1e-9))
                    size = max(1, min(4 * size, fitting, 1 << 16))
            part, requested = ahead.popleft()
            requested.wait()
            needs = requested.chunk_needs
            if needs and all(self._caches[stage].serves_ranges for stage, _ in needs):
                part = replace(part, prefetched=self._take(needs))
            yield part
            used -= requested.cost * world_size

    def elements_for(self, task: Task) -> _Elements:
        """The elements that the task needs from the chunk caches. This waits for their chunks."""
        if task.prefetched or not self._caches or not self._reads_prefetched(task):
            return task.prefetched
        return self._take(self._needs(task))

    def clear(self) -> None:
        """Drops the chunks that an earlier iteration left."""
        for cache in self._caches.values():
            cache.clear()

    def close_arenas(self) -> None:
        for cache in self._caches.values():
            cache.close_arena()

    def close(self) -> None:
        self.clear()
        for fetcher in self._fetchers.values():
            fetcher.close()
        if self._fetch_workers:
            self._fetch_workers.close()

    def _request(self, task: Task) -> _Requested:
        """Starts on a task's shards and chunks."""
        cost, fetched, chunk_needs = 0.0, 0.0, {}
        handles: list[Any] = []
        needs = self._needs(task) if self._reads_prefetched(task) else {}
        for (stage, epoch), positions in needs.items():
            if cache := self._caches.get(stage):
                cache.prefetch(positions, epoch, self._start_chunks)
                chunk_needs[stage, epoch] = positions
                cost += len(positions) / cache.look_ahead
            elif isinstance(stage, Corpus) and (fetcher := self._fetchers.get(stage)):
                if self._fetch_workers:
                    handles += self._fetch_workers.request(stage.reader, fetcher, positions)
                else:
                    handles.append(fetcher.request(positions))
                nbytes = len(positions) * stage.manifest.decoded_bytes / (stage.length or 1)
                cost, fetched = cost + nbytes / max(fetcher.max_ahead_bytes, 1), fetched + nbytes
        return _Requested(cost, max(cost * _RANGES, fetched / _RANGE_BYTES), handles, chunk_needs)

    def _take(self, needs: _Needs) -> _Elements:
        return {
            (self._job.numbers[stage], epoch): cache.take(
                positions, epoch, self._start_chunks, lendable=stage not in self._mutable
            )
            for (stage, epoch), positions in needs.items()
            if (cache := self._caches.get(stage))
        }

    def _reads_prefetched(self, task: Task) -> bool:
        """Whether a task can need a cache or a fetcher. If not, the trainer need not plan it."""
        return self._job.stages[task.stage] in self._from_prefetched

    def _needs(self, task: Task) -> _Needs:
        """The positions that the task will ask of each stage whose plan ends with itself."""
        needs: dict[tuple[Stage, Epoch], list[Indices]] = {}
        for request in task.requests(self._job):
            for source in sources_of(request):
                needs.setdefault((source.stage, source.epoch), []).append(source.positions)
        return {key: np.concatenate(parts) for key, parts in needs.items()}

    def _start_chunks(
        self, stage: ChainOutput, numbers: list[int], epoch: Epoch, into: arena.Arena | None
    ) -> list[Iterator[Output]]:
        """Starts a task for each of these chunks of `stage`."""
        last, source = self._job.numbers[stage.input], self._job.numbers[stage]
        tasks = [
            ShareTask(last, epoch, range(n, n + 1), source=source, files=into.files)
            if into
            else ChunkTask(last, epoch, range(n, n + 1))
            for n in numbers
        ]
        started = []
        for task, requested in zip(tasks, list(map(self._request, tasks)), strict=True):
            requested.wait()
            started.append(self._start(task))
        return started


def _fetch_workers_pay(corpora: list[Corpus], shuffled: set[Stage], backend: Backend) -> bool:
    """Whether to load the shards in other processes, rather than on threads of the trainer.

    Corpora that are shuffled in one window are loaded whole before the first batch. The trainer
    only waits meanwhile, so one other process would spare it nothing.
    """
    least = FETCH_WORKER_BYTES
    if shuffled.issuperset(corpora) and backend.threads <= THREADS_EACH:
        least *= _SHUFFLED_FACTOR
    return backend.workers > 0 and sum(c.manifest.decoded_bytes for c in corpora) >= least


def _new_arena(backend: Backend, freed: deque[arena.Place]) -> arena.Arena | None:
    return arena.Arena(backend.workers, freed) if backend.workers and arena.AVAILABLE else None


def _before(stages: list[Stage], matches: Callable[[Stage], bool]) -> set[Stage]:
    """The stages that lead to one that matches."""
    found: set[Stage] = set()
    for stage in reversed(stages):
        if stage in found or matches(stage):
            found.update(stage.inputs)
    return found
