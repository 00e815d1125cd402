"""The trainer's end of a pool. It has no thread: everything happens inside `exchange`.

There is one way to recover, from a worker's death or from an exception such as KeyboardInterrupt
that tore an exchange apart: start new workers, and run the open tasks again from the first result
that has not been received.
"""

import os
import select
import signal
import sys
import threading
import time
from collections import deque
from functools import partial
from weakref import WeakSet

from shardstream.errors import UsageError, WorkerError
from shardstream.workers.backlog import Backlog, Blame, Task
from shardstream.workers.channel import Message, Settings, nameless_file
from shardstream.workers.pickling import Pickled, flatten, write_all
from shardstream.workers.process import Process, Surroundings, cause_of_death
from shardstream.workers.reports import LOGGER, Notice

_OFFERS_PER_WORKER = 4
_CRASHES = 3
# A kill comes from outside, so it says less about the task than a crash does. It counts only while
# the trainer waits for that task: until then, the job is still going forward.
_KILLS = 10
_START_SECONDS = 60
_EXIT_SECONDS = 1.0

_dispatchers: WeakSet["Dispatcher"] = WeakSet()


def _disown_all() -> None:
    for dispatcher in _dispatchers:
        dispatcher.disown()


os.register_at_fork(after_in_child=_disown_all)


class Dispatcher:
    """It refers to nothing of the caller's, which could keep a dropped pool alive."""

    def __init__(self, count: int, timeout: float | None) -> None:
        self.workers: dict[int, Process] = {}
        """By the descriptor of their channel."""
        self.tasks: set[Task] = set()
        """Those whose tickets are open."""
        self.cancelled: deque[Task] = deque()
        self.notices: deque[Notice] = deque()
        self.restarts = 0
        self.failure: Exception | None = None
        """Why there will be no more results."""
        self.lock = threading.Lock()
        self._timeout = timeout
        self._settings = Settings(count, LOGGER.getEffectiveLevel(), sys.argv)
        self._surroundings = Surroundings.here(count)
        self._job = nameless_file()
        self._backlog = Backlog(_OFFERS_PER_WORKER * count)
        self._running: dict[int | None, Task] = {}
        self._awaited: Task | None = None
        self._poll = select.poll()
        self._torn = False
        self._false_start_seconds = 0.0
        _dispatchers.add(self)

    def start(self, job: Pickled) -> None:
        self._start_workers()
        write_all(self._job, flatten(job))  # The interpreters start meanwhile.
        self._tell_workers()

    def exchange(
        self, *, new: Task | None = None, wanted: Task | None = None, taken: Task | None = None
    ) -> None:
        """Hears the workers and answers them. Waits for news if `wanted` has nothing to give.

        `taken` is a task whose first parcel is being handed over.
        """
        with self.lock:
            try:
                self._awaited = wanted
                if not self.failure:
                    self._exchange(new, wanted, taken)
            except WorkerError as error:
                self.failure = self.failure or WorkerError(*error.args)  # Less the caller's frames.
            finally:
                if self.failure:
                    self._shut()
                    if new:
                        new.end(self.failure)

    def close(self) -> None:
        self.failure = self.failure or UsageError("The workers have been shut down.")
        if self.lock.locked():  # By another thread, or under a signal handler. This wakes it.
            for worker in list(self.workers.values()):
                worker.kill()
        else:
            self.exchange()

    def disown(self) -> None:
        self.failure = UsageError("The workers belong to the process that this one forked from.")
        self.lock = threading.Lock()
        while self.workers:
            self.workers.popitem()[1].disown()
        self._shut()

    def _exchange(self, new: Task | None, wanted: Task | None, taken: Task | None) -> None:
        torn, self._torn = self._torn, True
        if torn:
            self._start_afresh()
        self._hear(self._poll.poll(0))
        if new:
            self.tasks.add(new)
            self._backlog.add(new)
        while self.cancelled:
            self._cancel(self.cancelled.popleft())
        if taken and taken.worker:
            count = taken.received - len(taken.parcels) + 1
            taken.worker.channel.post("taken", taken.number, count)
        if wanted and not wanted.parcels and not wanted.ended:
            self._urge(wanted)
            self._tell_workers()
            patience = self._patience()
            self._torn = False
            events = self._poll.poll(patience)
            self._torn = True
            self._hear(events)
            self._end_stuck_worker()
        self._tell_workers()
        self._torn = False

    def _tell_workers(self) -> None:
        for fd, worker in self.workers.items():
            for serial, reusable in worker.inbox.returns():
                worker.channel.post("return", serial, reusable)
            unsent = 0 if worker.channel.flush() else select.POLLOUT
            self._poll.modify(fd, select.POLLIN | unsent)
        self._backlog.offer()

    def _urge(self, task: Task) -> None:
        if task.wanted or (task.worker and task.worker.turn == task.number):
            return
        if task.worker:
            task.wanted = True
            task.worker.channel.post("want", task.number)
        elif self._backlog.withdraw(task):
            task.wanted = True
            self._backlog.add(task)

    def _cancel(self, task: Task) -> None:
        if not task.ended and (task.worker or not self._backlog.withdraw(task)):
            self._abandon(task)
        task.end()
        task.parcels.clear()
        self.tasks.discard(task)

    def _abandon(self, task: Task) -> None:
        self._running.pop(task.number, None)
        self._backlog.offered.pop(task.number, None)
        for worker in [task.worker] if task.worker else self.workers.values():
            worker.channel.post("cancel", task.number)

    def _hear(self, events: list[tuple[int, int]]) -> None:
        dead = []
        for fd, _ in events:
            worker = self.workers[fd]
            for message in worker.channel.receive():
                self._handle(worker, message)
            if worker.channel.ended:
                dead.append(self._remove(fd))
        for worker in dead:
            self._mourn(worker)

    def _handle(self, worker: Process, message: Message) -> None:
        match message:
            case "result", number, label:
                parcel = worker.inbox.accept(label)  # If nobody wants it, its slots go back.
                if task := self._progress(worker, number):
                    task.receive(parcel)
            case "turn", number:
                worker.turn, worker.since = number, time.monotonic()
                if task := self._backlog.offered.pop(number, None):
                    task.worker = worker
                    self._running[number] = task
            case "end", number, failure:
                worker.turn = None
                if self._progress(worker, number):
                    self._running.pop(number).end(failure)
            case "spilled", number, start, stop:
                if (task := self._progress(worker, number)) and task.spill:
                    task.receive(partial(task.spill.load, start, stop))
            case "skipped", number:
                self._progress(worker, number)
            case "spill", serial, number:
                spill = worker.inbox.open_spill(serial, worker.channel.files.popleft())
                if task := self._running.get(number):
                    task.spill = spill
            case "slot", serial, capacity:
                worker.inbox.open_slot(serial, capacity, worker.channel.files.popleft())
            case "close", serial:
                worker.inbox.close_slot(serial)
            case "notice", notice:
                self.notices.append(notice)
            case ("ready",):
                worker.ready = True
                self._false_start_seconds = 0.0

    def _progress(self, worker: Process, number: int) -> Task | None:
        """The task that the worker has advanced, unless that attempt was abandoned."""
        worker.since = time.monotonic()
        return self._running.get(number)

    def _deadline(self, worker: Process) -> float:
        if self._timeout is None or (worker.ready and worker.turn is None):
            return float("inf")
        return worker.since + self._timeout + (0 if worker.ready else _START_SECONDS)

    def _patience(self) -> float | None:
        """In milliseconds."""
        if self._backlog.waiting and not self._backlog.offered:
            return 10  # No event tells when descriptors under way have arrived.
        if self._timeout is None:
            return None
        deadline = min(map(self._deadline, self.workers.values()))
        return 1000 * min(max(deadline - time.monotonic(), 0), 3600)

    def _end_stuck_worker(self) -> None:
        if self._timeout is None:
            return
        now = time.monotonic()
        self._hear(self._poll.poll(0))  # This process may have been the one that stood still.
        for fd, worker in self.workers.items():
            if self._deadline(worker) <= now:
                self._remove(fd).dump_stack()
                _, stack = worker.end(_EXIT_SECONDS)
                if not worker.ready:
                    raise WorkerError(f"A worker is stuck while starting.\n{stack}")
                if task := self._running.pop(worker.turn, None):
                    silence = f"A worker gave nothing within timeout={self._timeout} s for "
                    task.end(Blame(silence, f". It was here:\n{stack}"))
                self._replace(worker)
                return

    def _mourn(self, worker: Process) -> None:
        code, words = worker.end(_EXIT_SECONDS)
        if self.failure:
            return
        cause = cause_of_death(code)
        killed = -code in (signal.SIGKILL, signal.SIGTERM)
        if not worker.ready:
            self._false_start_seconds += time.monotonic() - worker.since
            if not killed or self._false_start_seconds > _START_SECONDS:
                raise WorkerError(f"A worker cannot start: it ended with {cause}.\n{words}".strip())
        task = self._running.get(worker.turn)
        if task and (not killed or task is self._awaited):
            task.deaths += 1
        if task and task.deaths >= (_KILLS if killed else _CRASHES):
            deaths = f"{task.deaths} workers in turn died on "
            self._running.pop(task.number).end(Blame(deaths, f", the last with {cause}.\n{words}"))
        else:
            LOGGER.warning("Worker %d ended with %s. Its work is done again.", worker.pid, cause)
        self._replace(worker)

    def _replace(self, dead: Process) -> None:
        self.restarts += 1
        self._backlog.recall()
        self._hear(self._poll.poll(0))
        # An offer that has left the queue with no word of who took it may have died with this one.
        lost = [task for task in self._running.values() if task.worker is dead]
        for task in (*lost, *self._backlog.offered.values()):
            self._abandon(task)
            self._backlog.add(task)
        self._start_workers()

    def _remove(self, fd: int) -> Process:
        self._poll.unregister(fd)
        return self.workers.pop(fd)

    def _start_workers(self) -> None:
        while len(self.workers) < self._settings.workers and not self.failure:
            worker = Process(self._surroundings, self._backlog.queue, self._job)
            self.workers[worker.channel.socket.fileno()] = worker
            self._poll.register(worker.channel.socket, select.POLLIN)
            worker.channel.post("start", self._settings)

    def _start_afresh(self) -> None:
        while self.workers:
            self.workers.popitem()[1].end()
        self._poll = select.poll()
        self._running.clear()
        self._backlog.clear()
        for task in list(self.tasks):
            if not task.ended:
                self._backlog.add(task)
        self._start_workers()

    def _shut(self) -> None:
        """An idle worker gets a moment to run its exit handlers and flush its files."""
        for worker in self.workers.values():
            worker.channel.close()
            if not worker.ready or worker.turn is not None:
                worker.kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.workers:
            self.workers.popitem()[1].end(max(deadline - time.monotonic(), 0))
        self._backlog.close()
        self._job.close()
        self._running.clear()
        while self.tasks:
            task = self.tasks.pop()
            task.parcels.clear()
            task.end(self.failure)
