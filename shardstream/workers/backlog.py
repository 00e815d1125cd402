"""The tasks that no worker has begun, and which attempt each number stands for.

Only the best few are on offer at a time. Each offer has a new number, so whatever an abandoned
attempt still sends is told from what its successor does.
"""

import itertools
import socket
from bisect import insort
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from shardstream.workers import offers
from shardstream.workers.inbox import Parcel, SpillFile
from shardstream.workers.process import Process
from shardstream.workers.reports import Failure


class Blame(NamedTuple):
    """What a task did to its workers, in words to put before and after the task's name."""

    before: str
    after: str


Error: TypeAlias = Failure | Blame | Exception


@dataclass(eq=False, slots=True)
class Task:
    pickled: bytes
    priority: int
    order: int
    number: int = -1
    worker: Process | None = None
    spill: SpillFile | None = None
    parcels: deque[Parcel] = field(default_factory=deque)
    received: int = 0
    wanted: bool = False
    """Whether the workers have been told that the trainer waits for the next result."""
    deaths: int = 0
    """How many workers it has cost since its last result."""
    ended: bool = False
    error: Error | None = None

    def rank(self) -> tuple[bool, int, int]:
        return not self.wanted, -self.priority, self.order

    def receive(self, parcel: Parcel) -> None:
        self.wanted, self.deaths = False, 0
        self.received += 1  # No signal is handled between this line and the next.
        self.parcels.append(parcel)

    def end(self, error: Error | None = None) -> None:
        self.error = error
        self.ended = True
        self.worker = self.spill = None


class Backlog:
    def __init__(self, depth: int) -> None:
        self._front, self.queue = socket.socketpair(type=socket.SOCK_DGRAM)
        self._front.setblocking(False)
        self.queue.setblocking(False)
        self.waiting: list[Task] = []
        self.offered: dict[int, Task] = {}
        """In the queue, or taken by a worker that has not yet been heard to say so."""
        self._depth = depth
        self._numbers = itertools.count()

    def add(self, task: Task) -> None:
        task.worker = task.spill = None
        insort(self.waiting, task, key=Task.rank)

    def offer(self) -> None:
        waiting, offered = self.waiting, self.offered
        if waiting and offered and waiting[0].rank() < next(reversed(offered.values())).rank():
            self.recall()
        while waiting and len(offered) < self._depth + waiting[0].wanted:
            task, number = waiting[0], next(self._numbers)
            offer = offers.Offer(number, task.order, task.priority, task.wanted, task.received)
            if not offers.put(self._front, offer, task.pickled):
                break
            task.number = number
            offered[number] = waiting.pop(0)

    def recall(self) -> None:
        while taken := offers.take(self.queue):
            if task := self.offered.pop(taken[0].number, None):
                self.add(task)

    def withdraw(self, task: Task) -> bool:
        """Takes a task out, unless a worker has got to it first."""
        if task.number in self.offered:
            self.recall()
        if task not in self.waiting:
            return False
        self.waiting.remove(task)
        return True

    def clear(self) -> None:
        self.recall()
        self.waiting.clear()
        self.offered.clear()

    def close(self) -> None:
        self._front.close()
        self.queue.close()
