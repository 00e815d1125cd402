"""Who does the work: this process, worker processes, or someone else's executor."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from time import perf_counter
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np

from shardstream.engine.ranks import ranks_here
from shardstream.engine.tasks import Compute, Job, Read, Report, Work
from shardstream.errors import UsageError
from shardstream.stages.base import Stage, Trait, walk
from shardstream.stages.files import Corpus

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

    from shardstream.workers.pool import Pool

_MOST_AUTO_WORKERS = 32
_TRIALS, _TRIAL_RESULTS = 4, 32
_EXECUTOR_TASKS = 1024
_EXECUTOR_TASK_BYTES = 16 << 20
"""Results wait whole in the caller, so a larger pass has more tasks."""


class Crew:
    workers = 0
    depth = 0
    """How many tasks are begun ahead of the one being read."""
    threads = 1
    """How many may fetch and decompress shards."""
    supplied = True
    """Whether it can use this machine's cache and this process's chunks."""

    def start(self, job: Job, work: Work, priority: int) -> Iterable[Report]:
        raise NotImplementedError

    def cuts(self, job: Job, whole: Read | Compute) -> Iterable[range] | None:
        """The units of each task, if they are not to be sized by measurement."""
        return None

    def new_restarts(self) -> int:
        """How many workers have been replaced since the last call."""
        return 0

    def close(self) -> None:
        pass


class InProcess(Crew):
    def start(self, job: Job, work: Work, priority: int) -> Iterable[Report]:
        return job.reports(work)


class Workers(Crew):
    """Starts its processes at the first task."""

    def __init__(self, workers: int, prefetch: int, timeout: float | None) -> None:
        self.workers = self.threads = workers
        self.depth = workers * prefetch
        self.pool: Pool | None = None
        self._timeout = timeout
        self._restarts = 0

    def start(self, job: Job, work: Work, priority: int) -> Iterable[Report]:
        if self.pool is None or self.pool.closed:
            from shardstream.workers.pool import Pool

            try:
                self.pool = Pool(job, self.workers, timeout=self._timeout, describe=job.describe)
            except UsageError as error:
                raise _unpicklable(job, error) from error.__cause__
        return self.pool.submit(work, priority)

    def new_restarts(self) -> int:
        before, self._restarts = self._restarts, self.pool.restarts if self.pool else 0
        return max(self._restarts - before, 0)

    def close(self) -> None:
        if self.pool:
            self.pool.close()


class Auto(Workers):
    """Goes on in this process once handing the work over has proved slower than doing it."""

    def __init__(self, workers: int, prefetch: int) -> None:
        super().__init__(workers, prefetch, None)
        self._losses: list[float] = []
        """For each result, the seconds that it held this process up, less those of its work."""
        self._lost_trials = 0
        self._unread: WeakSet[Iterator[Report]] = WeakSet()

    def start(self, job: Job, work: Work, priority: int) -> Iterable[Report]:
        if not self.workers:
            if not self._unread:
                self.close()
            return job.reports(work)
        began = perf_counter()
        reports = super().start(job, work, priority)
        self._unread.add(timed := self._timed(reports, perf_counter() - began))
        return timed

    def _timed(self, reports: Iterable[Report], spent: float) -> Iterator[Report]:
        began = perf_counter() - spent
        for report in reports:
            self._judge(perf_counter() - began - report.seconds)
            yield report
            began = perf_counter()

    def _judge(self, loss: float) -> None:
        """Only several trials in a row count, since a start or a restart spoils one."""
        self._losses.append(loss)
        if len(self._losses) == _TRIAL_RESULTS:
            self._lost_trials = self._lost_trials + 1 if sum(self._losses) > 0 else 0
            self._losses.clear()
        # What has ended a worker must not get to end the trainer.
        if self._lost_trials >= _TRIALS and self.pool and not self.pool.restarts:
            self.workers = self.depth = 0


class OnExecutor(Crew):
    depth = 256
    supplied = False

    def __init__(self, executor: "Executor") -> None:
        self._executor = executor
        self._pickled = b""
        self._futures: set[Future[list[Report]]] = set()

    def start(self, job: Job, work: Work, priority: int) -> Iterable[Report]:
        import cloudpickle

        try:
            self._pickled = self._pickled or cloudpickle.dumps(job)
        except Exception as error:
            raise _unpicklable(job, error) from error
        future = self._executor.submit(_run_pickled, self._pickled, work)
        self._futures.add(future)
        return self._reports(future)

    def cuts(self, job: Job, whole: Read | Compute) -> Iterable[range]:
        """At the ends of runs, since another machine would decode a file's start again."""
        count = len(whole.units)
        reads = isinstance(whole, Read)
        layout = (job.stages[whole.stage] if reads else job.chunk_order(whole.stage)).layout
        tasks = max(_EXECUTOR_TASKS, layout.nbytes // _EXECUTOR_TASK_BYTES if layout else 0)
        cuts = np.linspace(0, count, tasks + 1).astype(np.int64)
        if layout:
            cuts = layout.bounds[np.searchsorted(layout.bounds, cuts)]
        return [whole.units[start:stop] for start, stop in pairwise(np.unique(cuts).tolist())]

    def close(self) -> None:
        for future in self._futures:
            future.cancel()

    def _reports(self, future: "Future[list[Report]]") -> Iterator[Report]:
        yield from future.result()
        self._futures.discard(future)


def _run_pickled(pickled: bytes, work: Work) -> list[Report]:
    import cloudpickle

    job: Job = cloudpickle.loads(pickled)
    return list(job.reports(work))


def _unpicklable(job: Job, error: Exception) -> UsageError:
    import cloudpickle

    for stage in job.stages:
        try:
            cloudpickle.dumps(getattr(stage, "fn", getattr(stage, "items", None)))
        except Exception as cause:
            return UsageError(
                f"{stage.call} cannot be sent to workers: {cause}. Make that object inside the "
                "function, at its first call, or use workers=0."
            )
    return UsageError(str(error))


def crew_for(
    root: Stage,
    workers: Any,
    *,
    executor: "Executor | None" = None,
    world: int = 1,
    prefetch: int = 2,
    timeout: float | None = None,
) -> Crew:
    if executor is not None:
        return OnExecutor(executor)
    if workers == "auto":
        workers = _auto_workers(root, world, timeout)
        if workers and timeout is None:
            return Auto(workers, prefetch)
    return Workers(workers, prefetch, timeout) if workers else InProcess()


def _auto_workers(root: Stage, world: int, timeout: float | None) -> int:
    """None where there is so little to do that handing the results over would cost more."""
    from shardstream.workers.cores import usable_cores

    nbytes = sum(stage.manifest.nbytes for stage in walk(root) if isinstance(stage, Corpus))
    if Trait.USER not in root.traits and nbytes < 16 << 20 and timeout is None:
        return 0
    return max(1, min(usable_cores() // ranks_here(world), _MOST_AUTO_WORKERS))
