"""A pool runs one job on many tasks, and gives each task's results in order, once each.

Tickets may be read in any order. A task may be run again after a worker's death, so the job must
give the same results each time. An array in a result is writable, and valid as long as anything
refers to it.
"""

import copy
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Self

from shardstream.errors import UsageError, WorkerError
from shardstream.workers.backlog import Blame, Task
from shardstream.workers.dispatcher import Dispatcher
from shardstream.workers.pickling import Pickled, flatten, pickle_job, pickle_task
from shardstream.workers.reports import Failure
from shardstream.workers.worker import Allocate, Job

__all__ = ["Allocate", "Job", "Pool", "Ticket"]


class Pool:
    """`job(task, allocate)` yields a task's results, in one of `workers` processes.

    It may return its last result instead, which then travels with the news of its end.
    `allocate(shape, dtype)` gives an array that is not copied if the next result holds it or a
    view of it. The job must not touch it after that result. `timeout` is how many seconds one
    result may take, and `describe` names a task in errors.
    """

    def __init__(
        self,
        job: Job,
        workers: int,
        *,
        timeout: float | None = None,
        describe: Callable[[Any], str] = repr,
    ) -> None:
        if workers < 1:
            raise UsageError(f"A pool needs at least one worker, not {workers}.")
        pickled = _pickle(pickle_job, job)
        self._describe = describe
        self._orders = itertools.count()
        self._warnings_seen: set[object] = set()
        self._dispatcher = Dispatcher(workers, timeout)
        weakref.finalize(self, self._dispatcher.close)
        try:
            self._dispatcher.start(pickled)
        except BaseException:
            self.close()
            raise

    def submit(self, task: Any, priority: int = 0) -> "Ticket":
        """Tasks of higher priority run first, and then those submitted earlier."""
        pickled = b"".join(flatten(_pickle(pickle_task, task)))
        entry = Task(pickled, priority, next(self._orders))
        ticket = Ticket(self, entry, task)
        self._dispatcher.exchange(new=entry)
        return ticket

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in list(self._dispatcher.workers.values())]

    @property
    def restarts(self) -> int:
        return self._dispatcher.restarts

    @property
    def closed(self) -> bool:
        """Also true if workers cannot start, and in a forked child. Tickets then raise."""
        return self._dispatcher.failure is not None

    def close(self) -> None:
        self._dispatcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _issue_notices(self) -> None:
        notices = self._dispatcher.notices
        while notices:
            notices.popleft().issue(self._warnings_seen)


class Ticket:
    """Gives one task's results, then raises its exception if it had one. Dropping it cancels."""

    def __init__(self, pool: Pool, task: Task, value: Any) -> None:
        self._pool = pool
        self._value = value
        self._task = task
        self._release = weakref.finalize(self, _release, pool._dispatcher, task)
        self._release.atexit = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._release.alive:
            raise StopIteration
        pool, task = self._pool, self._task
        while not task.parcels and not task.ended:
            pool._dispatcher.exchange(wanted=task)
            pool._issue_notices()
        if task.parcels:
            pool._dispatcher.exchange(taken=task)
        pool._issue_notices()
        if task.parcels:
            result = task.parcels[0]()  # It stays in place until nothing can interrupt any more.
            del task.parcels[0]
            return result
        error = task.error
        self._release()
        if isinstance(error, Failure):
            raise error.chained()
        if isinstance(error, Blame):
            raise WorkerError(f"{error.before}{pool._describe(self._value)}{error.after}".strip())
        raise copy.copy(error) if error else StopIteration

    def cancel(self) -> None:
        """Stops the task at its next result, and frees the results that were not read."""
        self._release()


def _release(dispatcher: Dispatcher, task: Task) -> None:
    if task.ended and not task.parcels:
        dispatcher.tasks.discard(task)
        return
    dispatcher.cancelled.append(task)
    if not dispatcher.lock.locked():  # The garbage collector may call this inside an exchange.
        dispatcher.exchange()


def _pickle(pickle: Callable[[Any], Pickled], value: Any) -> Pickled:
    try:
        return pickle(value)
    except Exception as error:
        raise UsageError(f"It cannot be pickled for the workers: {error}") from error
