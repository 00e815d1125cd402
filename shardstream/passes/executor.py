"""Running a pass on the user's `concurrent.futures.Executor`, such as a cluster's."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardstream.engine.backends import Backend, sending
from shardstream.engine.repeated_draws import GeneratorWatch
from shardstream.engine.tasks import Job, ReadTask, Task, TaskResult
from shardstream.errors import StaleManifestError
from shardstream.passes.part_tasks import PartsTask
from shardstream.stages.warn_once import WarnOnce
from shardstream.storage.descriptors import KeptFile
from shardstream.workers import pickling

_EXECUTOR_TASKS = 1024
_EXECUTOR_TASK_BYTES = 16 << 20
"""A task's whole result waits in the caller's memory, so a large pass is cut into more tasks."""


class ExecutorResult(NamedTuple):
    """What one task sends back: its results, perhaps pickled, and a warning for the caller."""

    payload: list[TaskResult] | bytes
    warning: str | None = None
    stale: StaleManifestError | None = None
    """Set if nothing was run, because a manifest was replaced after the job was pickled."""


def run_pickled(pickled: bytes, sender: int, task: Task) -> ExecutorResult:
    """What the executor calls: runs one task of the job that the process `sender` pickled."""
    try:
        job: Job = pickling.from_bytes(pickled)
    except StaleManifestError as error:
        return ExecutorResult([], stale=error)
    elsewhere = os.getpid() != sender
    watch = GeneratorWatch(job.stages, imported=elsewhere) if job.has_captured_generators else None
    results = list(job.results(task))
    warning = watch.message() if watch else None
    # A result may hold classes that came by value, which the executor's pickle would seek by name.
    if elsewhere and pickling.has_adopted_classes():
        return ExecutorResult(pickling.to_bytes(pickling.pickle_result(results)), warning)
    return ExecutorResult(results, warning)


class ExecutorBackend(Backend):
    """The backend that submits each task to an executor, and reads its results when it ends."""

    depth = 256
    local = False

    def __init__(self, executor: Executor) -> None:
        self._manifests: list[KeptFile] = []
        self._executor = executor
        self._pickled: bytes | None = None
        self._futures: dict[object, tuple[Task, Future[ExecutorResult]]] = {}
        """The tasks that have not been read, each under a ticket."""
        self._warn_once = WarnOnce()

    def start(self, job: Job, task: Task, priority: int) -> Iterable[TaskResult]:
        self._submit(job, task, ticket := object())
        return self._results(job, ticket)

    def cuts(self, job: Job, whole: Task) -> Iterable[range]:
        """Divides the work into tasks.

        A task ends where a run does, or the next would have to decode the run's start again.
        """
        if isinstance(whole, PartsTask):
            return whole.by_run(job)
        count = len(whole.indices)
        reads = isinstance(whole, ReadTask)
        layout = (job.stages[whole.stage] if reads else job.chunk_order(whole.stage)).layout
        tasks = max(_EXECUTOR_TASKS, layout.nbytes // _EXECUTOR_TASK_BYTES if layout else 0)
        cuts = np.linspace(0, count, tasks + 1).astype(np.int64)
        if layout:
            cuts = layout.bounds[np.searchsorted(layout.bounds, cuts)]
        return [whole.indices[start:stop] for start, stop in pairwise(np.unique(cuts).tolist())]

    def close(self) -> None:
        for _, future in self._futures.values():
            future.cancel()
        self._manifests.clear()

    def _submit(self, job: Job, task: Task, ticket: object) -> None:
        if self._pickled is None:
            with sending(job, self._manifests):
                self._pickled = pickling.to_bytes(pickling.pickle_task(job))
        future = self._executor.submit(run_pickled, self._pickled, os.getpid(), task)
        self._futures[ticket] = task, future

    def _results(self, job: Job, ticket: object) -> Iterator[TaskResult]:
        """Waits for a task and yields its results. Resubmits tasks that met a replaced manifest."""
        if self._futures[ticket][1].result().stale:
            # A manifest that has been replaced is pickled whole, so a new pickle needs no file.
            self._pickled = None
            for other, (task, future) in list(self._futures.items()):
                if not future.done() or _found_stale(future):
                    future.cancel()
                    self._submit(job, task, other)
        payload, warning, stale = self._futures[ticket][1].result()
        del self._futures[ticket]
        if stale:
            raise stale
        if warning:
            self._warn_once(warning)
        yield from pickling.from_bytes(payload) if isinstance(payload, bytes) else payload


def _found_stale(future: Future[ExecutorResult]) -> bool:
    return future.exception() is None and future.result().stale is not None
