"""Cuts work into tasks, keeps a few of them running ahead, and gives their outputs in order."""

import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np

from shardstream.engine import arena
from shardstream.engine.backends import Backend
from shardstream.engine.chunk_cache import is_worth_sharing
from shardstream.engine.meter import Meter
from shardstream.engine.prefetch import Prefetcher
from shardstream.engine.tasks import BatchTask, Job, Output, PieceTask, Task, TaskResult
from shardstream.stages.base import Stage, StageFlag
from shardstream.stages.chain import PIECE_BYTES, ChainStage
from shardstream.stages.combining import Mix
from shardstream.stages.precomputed import ChunkedSource

_TASK_SECONDS = 0.08
"""Long enough to pay for a task's trip to a worker."""
_SOURCE_SECONDS = 0.004
"""Long enough to pay for a visit to one source of a mix, which every task makes to each."""
_LARGEST_TASK = 1 << 16
_KEPT_BYTES = 16 << 20
_IN_PROCESS = Backend()


class Runner:
    """Runs a pipeline's tasks on a backend, by default in this process.

    It measures each task, and sizes the next to take about 80 ms and give at most 8 MiB. Results
    never depend on those sizes.
    """

    def __init__(
        self, root: Stage, backend: Backend = _IN_PROCESS, meter: Meter | None = None
    ) -> None:
        """The runner owns `backend`, and closes it when it is closed or dropped."""
        # Freeing one large block teaches glibc to keep freed memory, not to fault it in each time.
        np.empty(_KEPT_BYTES, np.uint8)
        self.job = Job(root)
        self.backend = backend
        self.meter = meter or Meter()
        self.meter.failures.watch(root)
        self._sizes: dict[tuple[type, int], int] = {}
        """How many indices the next task should have, for each kind of task and stage."""
        sources = sum(len(stage.parts) for stage in self.job.stages if isinstance(stage, Mix))
        self._task_seconds = max(_TASK_SECONDS, _SOURCE_SECONDS * sources)
        self._head_start: tuple[Task | None, list[tuple[Task, Iterator[Output]]]] = None, []
        """The work that is expected next, and those of its tasks that are running already."""
        # Nothing refers back to a runner, so one that is dropped ends its workers at once.
        start = partial(Runner.start, weakref.proxy(self))
        self.prefetcher = Prefetcher(self.job, start, backend)
        self._owner = os.getpid()
        self._finalizer = weakref.finalize(self, _close, self._owner, backend, self.prefetcher)
        self._in_trainer = _best_run_in_trainer(self.job.stages) if backend.local else set()

    def run(self, whole: Task, world_size: int = 1, then: Task | None = None) -> Iterator[Output]:
        """The outputs of one large task, such as an epoch, which is cut into small ones.

        As they run out, the first tasks of `then` are started, so no worker idles between epochs.
        """
        (expected, started), self._head_start = self._head_start, (None, [])
        if expected != whole:
            started = []
        rest = replace(whole, indices=whole.indices[sum(len(t.indices) for t, _ in started) :])
        tasks = chain(self._cut(rest, world_size), self._start_early(then))
        return self.run_each(tasks, whole.stage, [outputs for _, outputs in started])

    def run_each(
        self, tasks: Iterator[Task], stage: int, started: Iterable[Iterator[Output]] = ()
    ) -> Iterator[Output]:
        """The outputs of the `started` tasks and then of `tasks`, in order.

        An error in making a task is raised after the outputs of the tasks before it.
        """
        depth = 0 if self.job.stages[stage] in self._in_trainer else self.backend.depth
        pending, failure = deque(started), None
        while True:
            try:
                if failure is None:
                    for task in islice(tasks, max(depth + 1 - len(pending), 0)):
                        pending.append(self.start(task, priority=1))
            except Exception as error:
                failure = error
            if not pending:
                break
            yield from pending.popleft()
        if failure is not None:
            raise failure

    def start(self, task: Task, priority: int = 0) -> Iterator[Output]:
        """Hands one task to the backend. Iterating over the result waits for its outputs."""
        backend = _IN_PROCESS if self.job.stages[task.stage] in self._in_trainer else self.backend
        if self.backend.local and (prefetched := self.prefetcher.elements_for(task)):
            task = replace(task, prefetched=prefetched)
        if freed := self.prefetcher.freed:
            task = replace(task, freed=[freed.popleft() for _ in range(len(freed))])
        # A task that brings its input holds up a batch now, and a chunk only one that is to come.
        urgent = bool(task.prefetched) or isinstance(task, PieceTask | BatchTask)
        results = backend.start(self.job, task, priority + urgent)
        self.meter.workers = self.backend.workers
        kind, count = (type(task), task.stage), len(task.indices)
        return _outputs(results, self.meter, backend, self._sizes, kind, count, self._task_seconds)

    def close(self) -> None:
        self._head_start = None, []
        self._finalizer()

    @property
    def closed(self) -> bool:
        """Also true in a forked child, which has none of the workers or threads."""
        return not self._finalizer.alive or self._owner != os.getpid()

    def _cut(self, whole: Task, world_size: int) -> Iterator[Task]:
        """The small tasks that make up `whole`, each given once its shards have been prefetched."""
        if (cuts := self.backend.cuts(self.job, whole)) is not None:
            yield from (replace(whole, indices=indices) for indices in cuts)
            return
        if self.prefetcher.needed and self.job.stages[whole.stage] not in self._in_trainer:
            self.prefetcher.measure_chunks()
            self.backend.prepare(self.job)
        # Even a short epoch is spread over all the workers.
        most = max(1, len(whole.indices) // max(2 * self.backend.depth, 1))
        for part in self.prefetcher.ready_parts(whole, world_size):
            indices = part.indices
            while indices:
                size = min(self._size(whole), most)
                yield replace(part, indices=indices[:size])
                indices = indices[size:]

    def _start_early(self, whole: Task | None) -> Iterator[Task]:
        """Starts a few tasks of `whole` when it is iterated over, and yields nothing.

        They are so few that a file which changes between two epochs is still noticed.
        """
        if whole and self.backend.depth and not self.prefetcher.needed:
            size = 1 if StageFlag.USER in self.job.stages[-1].flags else self._size(whole)
            first = whole.indices[: min(size * self.backend.depth, len(whole.indices) // 8)]
            tasks = [
                replace(whole, indices=first[k : k + size]) for k in range(0, len(first), size)
            ]
            self._head_start = whole, [(task, self.start(task, priority=1)) for task in tasks]
        yield from ()

    def _size(self, task: Task) -> int:
        return self._sizes.get((type(task), task.stage), 1)


def _outputs(
    results: Iterable[TaskResult],
    meter: Meter,
    backend: Backend,
    sizes: dict[tuple[type, int], int],
    kind: tuple[type, int],
    count: int,
    task_seconds: float,
) -> Iterator[Output]:
    """Unpacks the results of a task of `count` indices, and sizes the next task of its `kind`."""
    seconds, nbytes = 0.0, 0
    for result in results:
        meter.add_seconds(result.stage_seconds)
        meter.failures.add(result.tallies)
        if backend.workers:
            meter.add_bytes(*result.moved)
            meter.busy += result.seconds
            meter.restarts += backend.new_restarts()
        seconds, nbytes = seconds + result.seconds, nbytes + result.nbytes
        while result.outputs:  # Memory is given back as soon as the consumer is done with it.
            yield result.outputs.pop(0)
    by_time = int(count * task_seconds / max(seconds, 1e-9))
    # Time shrinks a task only when far over, since part of it is the same for any size.
    limit = by_time if seconds > 4 * task_seconds else max(by_time, sizes.get(kind, 1))
    sizes[kind] = max(1, min(limit, count * PIECE_BYTES // (nbytes + 1), 8 * count, _LARGEST_TASK))


def _close(owner: int, backend: Backend, prefetcher: Prefetcher) -> None:
    if owner == os.getpid():
        prefetcher.close_arenas()
        backend.close()
        prefetcher.close()


def _best_run_in_trainer(stages: list[Stage]) -> set[Stage]:
    """The cheap stages whose input is in the trainer already, so a worker would only add copies."""
    cheap: set[Stage] = set()
    streams: set[Stage] = set()
    for stage in stages:
        costly = StageFlag.USER in stage.own_flags or (
            isinstance(stage, ChainStage) and stage.required_chunk_size
        )
        if stage.length is None and not isinstance(stage, ChainStage):
            streams.add(stage)
        elif isinstance(stage, ChunkedSource):
            if not (arena.AVAILABLE and is_worth_sharing(stage)):
                cheap.add(stage)
        elif stage.inputs and not costly and all(i in cheap or i in streams for i in stage.inputs):
            cheap.add(stage)
    return cheap
