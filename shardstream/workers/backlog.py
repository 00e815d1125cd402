"""The trainer's record of each task, and of the tasks that no worker has begun.

Only the few most urgent tasks are in the workers' queue at a time. A task gets a new attempt number
each time it enters the queue, so late messages from an abandoned attempt can be told from those of
the attempt that replaced it.
"""

import itertools
import socket
from bisect import insort
from collections import deque
from dataclasses import dataclass, field
from typing import TypeAlias

from shardstream.workers import task_queue
from shardstream.workers.inbox import LazyResult, SpillFile
from shardstream.workers.process import WorkerProcess
from shardstream.workers.reports import Failure
from shardstream.workers.task_queue import TaskHeader

TASK_NAME = "<task>"

Error: TypeAlias = Failure | str | Exception
"""Why a task ended early: it raised, it crashed or hung its workers, or the whole pool failed.

The second is the message for a `WorkerError`, with `TASK_NAME` where the task is to be named.
"""


@dataclass(eq=False, slots=True)
class Task:
    """The trainer's state for one submitted task, across all attempts at it."""

    pickled: bytes
    priority: int
    order: int
    """Lower for a task that was submitted earlier."""
    number: int = -1
    """Identifies the current attempt at the task."""
    worker: WorkerProcess | None = None
    spill: SpillFile | None = None
    results: deque[LazyResult] = field(default_factory=deque)
    """The results that have arrived and that the caller has not read."""
    received: int = 0
    wanted: bool = False
    """Whether the workers have been told that the trainer waits for the next result."""
    deaths: int = 0
    """How many workers have died on this task since its last result."""
    ended: bool = False
    error: Error | None = None

    def sort_key(self) -> tuple[bool, int, int]:
        """Lowest for the task that should run first."""
        return not self.wanted, -self.priority, self.order

    def receive(self, result: LazyResult) -> None:
        self.wanted, self.deaths = False, 0
        self.received += 1  # No signal is handled between this line and the next.
        self.results.append(result)

    def end(self, error: Error | None = None) -> None:
        self.error = error
        self.ended = True
        self.worker = self.spill = None


class Backlog:
    """The tasks that no worker has begun. It keeps the first `depth` in the workers' queue."""

    def __init__(self, depth: int) -> None:
        self._sending_end, self.queue = socket.socketpair(type=socket.SOCK_DGRAM)
        self._sending_end.setblocking(False)
        self.queue.setblocking(False)
        self.waiting: list[Task] = []
        """The tasks that are not in the queue yet, most urgent first."""
        self.queued: dict[int, Task] = {}
        """By attempt number: tasks in the queue, or taken by a worker that has not said so yet."""
        self._depth = depth
        self._numbers = itertools.count()

    def add(self, task: Task) -> None:
        task.worker = task.spill = None
        insort(self.waiting, task, key=Task.sort_key)

    def fill_queue(self) -> None:
        """Tops up the queue, emptying it first if a waiting task should overtake one in it."""
        waiting, queued = self.waiting, self.queued
        last = next(reversed(queued.values()), None)
        if waiting and last and waiting[0].sort_key() < last.sort_key():
            self.empty_queue()
        while waiting and len(queued) < self._depth + waiting[0].wanted:
            task, number = waiting[0], next(self._numbers)
            header = TaskHeader(number, task.order, task.priority, task.wanted, task.received)
            if not task_queue.put(self._sending_end, header, task.pickled):
                break
            task.number = number
            queued[number] = waiting.pop(0)

    def empty_queue(self) -> None:
        """Moves the tasks that are still in the queue back to `waiting`."""
        while taken := task_queue.take(self.queue):
            if task := self.queued.pop(taken[0].number, None):
                self.add(task)

    def withdraw(self, task: Task) -> bool:
        """Removes a task and returns True, unless a worker has taken it already."""
        if task.number in self.queued:
            self.empty_queue()
        if task not in self.waiting:
            return False
        self.waiting.remove(task)
        return True

    def clear(self) -> None:
        self.empty_queue()
        self.waiting.clear()
        self.queued.clear()

    def close(self) -> None:
        self._sending_end.close()
        self.queue.close()
