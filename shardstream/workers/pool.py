"""A pool of worker processes that runs one job on many tasks. This is the package's interface.

Each task's results arrive in order and once each, and tasks may be read in any order. A task may be
run again after a worker's death, so the job must give the same results each time. An array in a
result is writable, and valid as long as anything refers to it.
"""

import copy
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Self

from shardstream.errors import UsageError, WorkerError
from shardstream.workers.backlog import TASK_NAME, Task
from shardstream.workers.dispatcher import Dispatcher
from shardstream.workers.libraries import shared_libraries
from shardstream.workers.pickling import pickle_task, to_bytes
from shardstream.workers.reports import Failure, issue_notice
from shardstream.workers.worker import Job


class Pool:
    """Runs `job(task, allocate)`, which yields a task's results, in `workers` processes.

    The job may return its last result instead of yielding it, which saves a trip between the
    processes. `allocate(shape, dtype)` gives an array that is not copied if the next result holds
    it or a view of it. The job must not touch the array after that result. `timeout` is how many
    seconds one result may take, and `describe` names a task in errors.
    """

    def __init__(
        self,
        job: Job,
        workers: int,
        *,
        timeout: float | None = None,
        describe: Callable[[Any], str] = repr,
    ) -> None:
        """Pickles the job and starts the workers, without waiting until they are ready."""
        if workers < 1:
            raise UsageError(f"A pool needs at least one worker, not {workers}.")
        modules: set[str] = set()
        pickled = pickle_task(job, maps_files=True, modules=modules)
        self._describe = describe
        self._orders = itertools.count()
        self._warnings_seen: set[object] = set()
        self._dispatcher = Dispatcher(workers, timeout, shared_libraries(modules))
        weakref.finalize(self, self._dispatcher.close)
        try:
            self._dispatcher.start(pickled)
        except BaseException:
            self.close()
            raise

    def submit(self, task: Any, priority: int = 0) -> "TaskHandle":
        """Queues a task. Tasks of higher priority run first, and then those submitted earlier."""
        entry = Task(to_bytes(pickle_task(task)), priority, next(self._orders))
        handle = TaskHandle(self, entry, task)
        self._dispatcher.exchange(new=entry)
        return handle

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in list(self._dispatcher.workers.values())]

    @property
    def restarts(self) -> int:
        """How many dead or stuck workers have been replaced."""
        return self._dispatcher.restarts

    @property
    def closed(self) -> bool:
        """True after `close`, if workers cannot start, and in a forked child. Tasks then raise."""
        return self._dispatcher.failure is not None

    def close(self) -> None:
        self._dispatcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _issue_notices(self) -> None:
        """Issues in this process the warnings and log records that workers have sent."""
        notices = self._dispatcher.notices
        while notices:
            issue_notice(notices.popleft(), self._warnings_seen)


class TaskHandle:
    """Iterates over one task's results, and then raises the task's exception if it had one.

    Dropping the handle cancels the task.
    """

    def __init__(self, pool: Pool, task: Task, value: Any) -> None:
        self._pool = pool
        self._value = value
        self._task = task
        self._release = weakref.finalize(self, _release, pool._dispatcher, task)
        self._release.atexit = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        """Waits for the task's next result, serving all the pool's workers meanwhile."""
        if not self._release.alive:
            raise StopIteration
        pool, task = self._pool, self._task
        while not task.results and not task.ended:
            pool._dispatcher.exchange(wanted=task)
            pool._issue_notices()
        if task.results:
            pool._dispatcher.exchange(taken=task)
        pool._issue_notices()
        if task.results:
            result = task.results[0]()  # Removed only once loaded, so an interrupt loses nothing.
            del task.results[0]
            return result
        error = task.error
        self._release()
        if isinstance(error, Failure):
            raise error.chained()
        if isinstance(error, str):
            raise WorkerError(error.replace(TASK_NAME, pool._describe(self._value), 1).strip())
        raise copy.copy(error) if error else StopIteration

    def cancel(self) -> None:
        """Stops the task at its next result, and frees the results that were not read."""
        self._release()


def _release(dispatcher: Dispatcher, task: Task) -> None:
    """Forgets a finished task, or cancels one that is unfinished or has unread results."""
    if task.ended and not task.results:
        dispatcher.tasks.discard(task)
        return
    dispatcher.cancelled.append(task)
    if not dispatcher.lock.locked():  # The garbage collector may call this inside an exchange.
        dispatcher.exchange()
