"""Where tasks run: in this process, or in worker processes. `passes.executor` adds clusters."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from shardstream._launchers import cores_per_rank
from shardstream._platform import usable_cores
from shardstream.engine.tasks import Job, Task, TaskResult
from shardstream.errors import UsageError
from shardstream.stages.base import Stage, StageFlag, walk
from shardstream.stages.corpus import Corpus
from shardstream.storage.descriptors import KeptFile, kept_in

if TYPE_CHECKING:
    from shardstream.workers.pool import Pool

_MOST_AUTO_WORKERS = 32
_SMALL_CORPUS_BYTES = 16 << 20
_TRIALS, _TRIAL_RESULTS = 4, 32


class Backend:
    """Runs tasks in this process, as their results are asked for. Subclasses run them elsewhere."""

    workers = 0
    depth = 0
    """How many tasks are started ahead of the one being read."""
    threads = 2
    """How many threads may fetch and decompress shards. The second uses the core that the trainer
    leaves idle while it waits for them.
    """
    local = True
    """Whether tasks run on this machine, and so can use what the trainer has prefetched."""

    def prepare(self, job: Job) -> None:
        """Starts any workers, so that they get ready while the first shards are fetched."""

    def start(self, job: Job, task: Task, priority: int) -> Iterable[TaskResult]:
        """Queues a task. Those of higher priority run first."""
        return job.results(task)

    def cuts(self, job: Job, whole: Task) -> Iterable[range] | None:
        """The indices of each task, or None to have the runner size tasks by measuring them."""
        return None

    def new_restarts(self) -> int:
        """How many workers have been replaced since the last call."""
        return 0

    def close(self) -> None:
        pass


class WorkerBackend(Backend):
    """Runs tasks in a pool of worker processes, which it starts at the first task."""

    def __init__(self, workers: int, prefetch: int, timeout: float | None) -> None:
        self.workers = workers
        self.threads = max(workers, Backend.threads)
        self.depth = workers * prefetch
        self.pool: Pool | None = None
        self._timeout = timeout
        self._restarts = 0
        self._manifests: list[KeptFile] = []
        """Kept open for workers that have yet to start."""

    def prepare(self, job: Job) -> None:
        if self.workers and (self.pool is None or self.pool.closed):
            from shardstream.workers.pool import Pool

            with sending(job, self._manifests):
                self.pool = Pool(job, self.workers, timeout=self._timeout, describe=job.describe)

    def start(self, job: Job, task: Task, priority: int) -> Iterable[TaskResult]:
        self.prepare(job)
        assert self.pool
        return self.pool.submit(task, priority)

    def new_restarts(self) -> int:
        before, self._restarts = self._restarts, self.pool.restarts if self.pool else 0
        return max(self._restarts - before, 0)

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self._manifests.clear()


class AutoBackend(WorkerBackend):
    """For `workers="auto"`: gives up its workers if waiting for them takes longer than the work."""

    def __init__(self, workers: int, prefetch: int) -> None:
        super().__init__(workers, prefetch, None)
        self._losses: list[float] = []
        """For each result, the seconds that this process waited, less those that the work took."""
        self._lost_trials = 0
        self._unread: WeakSet[Iterator[TaskResult]] = WeakSet()

    def start(self, job: Job, task: Task, priority: int) -> Iterable[TaskResult]:
        if not self.workers:
            if not self._unread:
                self.close()
            return job.results(task)
        began = perf_counter()
        results = super().start(job, task, priority)
        self._unread.add(timed := self._timed(results, perf_counter() - began))
        return timed

    def _timed(self, results: Iterable[TaskResult], spent: float) -> Iterator[TaskResult]:
        began = perf_counter() - spent
        for result in results:
            self._judge(perf_counter() - began - result.seconds)
            yield result
            began = perf_counter()

    def _judge(self, loss: float) -> None:
        """Sums losses in trials. Several in a row must be lost, since start-up loses one."""
        self._losses.append(loss)
        if len(self._losses) == _TRIAL_RESULTS:
            self._lost_trials = self._lost_trials + 1 if sum(self._losses) > 0 else 0
            self._losses.clear()
        # A function that has killed a worker must not get the chance to kill the trainer.
        if self._lost_trials >= _TRIALS and self.pool and not self.pool.restarts:
            self.workers = self.depth = 0


@contextmanager
def sending(job: Job, manifests: list[KeptFile]) -> Iterator[None]:
    """Wraps the pickling of a job for other processes. If that fails, it names the stage at fault.

    The files that those processes will open are kept in `manifests`.
    """
    from shardstream.engine.repeated_draws import GeneratorWatch
    from shardstream.workers.by_value import dumps

    job.has_captured_generators = bool(GeneratorWatch(job.stages))
    try:
        with kept_in(manifests):
            yield
    except UsageError as error:
        for stage in job.stages:
            try:
                dumps(getattr(stage, "fn", getattr(stage, "items", None)))
            except Exception as cause:
                raise UsageError(
                    f"{stage.call} cannot be sent to workers: {cause}. Make that object inside the "
                    "function, at its first call, or use workers=0."
                ) from error.__cause__
        raise


def backend_for(
    root: Stage,
    workers: Any,
    world_size: int | None,
    prefetch: int = 2,
    timeout: float | None = None,
) -> Backend:
    """The backend for a number of `workers`, or for "auto", which shares out the cores.

    With no `world_size`, any other ranks are waiting for this one, so it takes all that it may use.
    """
    if workers != "auto":
        return WorkerBackend(workers, prefetch, timeout) if workers else Backend()
    cores = usable_cores() if world_size is None else cores_per_rank(world_size)
    count = min(cores, _MOST_AUTO_WORKERS)
    if timeout is not None:
        return WorkerBackend(count, prefetch, timeout)
    nbytes = sum(stage.manifest.nbytes for stage in walk(root) if isinstance(stage, Corpus))
    little_work = StageFlag.USER not in root.flags and nbytes < _SMALL_CORPUS_BYTES
    return Backend() if little_work else AutoBackend(count, prefetch)
