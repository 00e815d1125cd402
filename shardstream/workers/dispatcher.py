"""The trainer's end of a pool: it hands out tasks, collects results and replaces dead workers.

It has no thread: everything happens inside `Dispatcher.exchange`. There is one way to recover, be
it from a worker's death or from an exception such as KeyboardInterrupt in the middle of an
exchange: start new workers, and run the open tasks again from the first result not yet received.
"""

import os
import select
import signal
import sys
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from weakref import WeakSet

from shardstream._locks import Lock
from shardstream._platform import memory_file
from shardstream.errors import UsageError, WorkerError
from shardstream.workers.backlog import TASK_NAME, Backlog, Task
from shardstream.workers.channel import Message
from shardstream.workers.pickling import Pickled, flatten, write_all
from shardstream.workers.process import Launcher, WorkerProcess, cause_of_death
from shardstream.workers.reports import LOGGER, Notice

_QUEUED_PER_WORKER = 4
# A task fails once this many workers in a row have crashed on it, or been killed while running it.
# A kill comes from outside, so it says less about the task than a crash does. It counts only while
# the trainer waits for that task: until then, the job is still going forward.
_MAX_CRASHES = 3
_MAX_KILLS = 10
_START_SECONDS = 60
_EXIT_SECONDS = 1.0

_dispatchers: WeakSet["Dispatcher"] = WeakSet()


def _disown_all() -> None:
    for dispatcher in _dispatchers:
        dispatcher.disown()


os.register_at_fork(after_in_child=_disown_all)


class Dispatcher:
    """Owns a pool's workers and tasks.

    It is separate from `Pool` so that a dropped pool can be finalized. For that it must refer to
    nothing of the caller's, which could keep the pool alive.
    """

    def __init__(self, count: int, timeout: float | None, libraries: Sequence[str]) -> None:
        """Prepares for `count` workers that share `libraries`, without starting any."""
        self.workers: dict[int, WorkerProcess] = {}
        """The live workers, by the descriptor of their channel."""
        self.tasks: set[Task] = set()
        """The tasks whose handles are still open."""
        self.cancelled: deque[Task] = deque()
        self.notices: deque[Notice] = deque()
        self.restarts = 0
        self.failure: Exception | None = None
        """Set once the pool is closed or broken, to the error that unfinished tasks raise."""
        self.lock = Lock()
        self._timeout = timeout
        self._count = count
        self._start_message = "start", count, LOGGER.getEffectiveLevel(), sys.argv
        start_timeout = None if timeout is None else timeout + _START_SECONDS
        self._launcher = Launcher(count, libraries, start_timeout)
        self._job = memory_file()
        self._backlog = Backlog(_QUEUED_PER_WORKER * count)
        self._running: dict[int | None, Task] = {}
        self._awaited: Task | None = None
        self._poll = select.poll()
        self._inconsistent = False
        """True while the state is being changed, so still true after an exception in that."""
        self._failed_start_seconds = 0.0
        _dispatchers.add(self)

    def start(self, job: Pickled) -> None:
        """Starts the workers and gives them the job. It waits for shared libraries only."""
        self._start_workers()
        write_all(self._job, flatten(job))  # The interpreters start meanwhile.
        self._send()

    def exchange(
        self, *, new: Task | None = None, wanted: Task | None = None, taken: Task | None = None
    ) -> None:
        """Handles the workers' messages, and sends them what is pending.

        `new` is a task to add. `taken` is a task whose first unread result the caller is taking. If
        `wanted` has no result yet, this blocks until any worker sends something, so call it in a
        loop. A failure of the whole pool is not raised here: it ends every task.
        """
        with self.lock:
            try:
                self._awaited = wanted
                if not self.failure:
                    self._exchange(new, wanted, taken)
            except WorkerError as error:
                # A fresh copy has no traceback, which would keep the caller's frames alive.
                self.failure = self.failure or WorkerError(*error.args)
            finally:
                if self.failure:
                    self._shut_down()
                    if new:
                        new.end(self.failure)

    def close(self) -> None:
        """Shuts the workers down. It is safe from another thread or a signal handler."""
        self.failure = self.failure or UsageError("The workers have been shut down.")
        if self.lock.locked():  # An exchange is under way. The workers' deaths will wake it.
            for worker in list(self.workers.values()):
                worker.kill()
        else:
            self.exchange()

    def disown(self) -> None:
        """Closes a forked child's copy of the pool, and leaves the parent's workers running."""
        self.failure = UsageError("The workers belong to the process that this one forked from.")
        self.lock = Lock()
        while self.workers:
            self.workers.popitem()[1].disown()
        self._launcher.disown()
        self._shut_down()

    def _exchange(self, new: Task | None, wanted: Task | None, taken: Task | None) -> None:
        """The body of `exchange`, run under the lock.

        An interrupt during the wait is harmless. One at any other point restarts the workers next
        time.
        """
        interrupted, self._inconsistent = self._inconsistent, True
        if interrupted:
            self._restart_all()
        self._receive(self._poll.poll(0))
        if new:
            self.tasks.add(new)
            self._backlog.add(new)
        while self.cancelled:
            self._cancel(self.cancelled.popleft())
        if taken and taken.worker:
            count = taken.received - len(taken.results) + 1
            taken.worker.channel.post("taken", taken.number, count)
        if wanted and not wanted.results and not wanted.ended:
            self._prioritize(wanted)
            self._send()
            timeout_ms = self._poll_timeout_ms()
            self._inconsistent = False
            events = self._poll.poll(timeout_ms)
            self._inconsistent = True
            self._receive(events)
            self._end_stuck_worker()
        self._send()
        self._inconsistent = False

    def _send(self) -> None:
        """Returns freed slots to the workers, flushes their channels and tops up the queue."""
        for fd, worker in self.workers.items():
            for serial, reusable in worker.inbox.released():
                worker.channel.post("return", serial, reusable)
            unsent = 0 if worker.channel.flush() else select.POLLOUT
            self._poll.modify(fd, select.POLLIN | unsent)
        self._backlog.fill_queue()

    def _prioritize(self, task: Task) -> None:
        """Puts the task that the trainer waits for ahead of all others."""
        if task.wanted or (task.worker and task.worker.attempt == task.number):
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
        task.results.clear()
        self.tasks.discard(task)

    def _abandon(self, task: Task) -> None:
        """Gives up the task's current attempt, and tells any worker that may have it."""
        self._running.pop(task.number, None)
        self._backlog.queued.pop(task.number, None)
        for worker in [task.worker] if task.worker else self.workers.values():
            worker.channel.post("cancel", task.number)

    def _receive(self, events: list[tuple[int, int]]) -> None:
        """Handles the messages of the workers in `events`, and then any deaths among them."""
        dead = []
        for fd, _ in events:
            worker = self.workers[fd]
            for message in worker.channel.receive():
                self._handle(worker, message)
            if worker.channel.ended:
                dead.append(self._remove(fd))
        for worker in dead:
            self._handle_death(worker)

    def _handle(self, worker: WorkerProcess, message: Message) -> None:
        """Acts on one message from a worker. `channel.py` lists the messages."""
        match message:
            case "result", number, shared:
                result = worker.inbox.accept(shared)  # If nobody wants it, its slots go back.
                if task := self._note_progress(worker, number):
                    task.receive(result)
            case "working", number:
                worker.attempt, worker.last_progress = number, time.monotonic()
                if task := self._backlog.queued.pop(number, None):
                    task.worker = worker
                    self._running[number] = task
            case "end", number, failure:
                worker.attempt = None
                if self._note_progress(worker, number):
                    self._running.pop(number).end(failure)
            case "spilled", number, start, stop:
                if (task := self._note_progress(worker, number)) and task.spill:
                    task.receive(partial(task.spill.load, start, stop))
            case "skipped", number:
                self._note_progress(worker, number)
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
                self._failed_start_seconds = 0.0

    def _note_progress(self, worker: WorkerProcess, number: int) -> Task | None:
        """Resets the worker's timeout. Returns the attempt's task, unless that was abandoned."""
        worker.last_progress = time.monotonic()
        return self._running.get(number)

    def _deadline(self, worker: WorkerProcess) -> float:
        """When the worker counts as stuck, unless it makes progress before then."""
        if self._timeout is None or (worker.ready and worker.attempt is None):
            return float("inf")
        return worker.last_progress + self._timeout + (0 if worker.ready else _START_SECONDS)

    def _poll_timeout_ms(self) -> float | None:
        """How long to wait for messages. None is for ever."""
        if self._backlog.waiting and not self._backlog.queued:
            return 10  # The system has no room for a task, and no event tells when it has.
        if self._timeout is None:
            return None
        deadline = min(map(self._deadline, self.workers.values()))
        return 1000 * min(max(deadline - time.monotonic(), 0), 3600)

    def _end_stuck_worker(self) -> None:
        """Replaces one worker that is past its deadline, and fails its task with its stack."""
        if self._timeout is None:
            return
        now = time.monotonic()
        self._receive(self._poll.poll(0))  # The trainer itself may have been the one that stalled.
        for fd, worker in self.workers.items():
            if self._deadline(worker) <= now:
                self._remove(fd).dump_stack()
                _, stack = worker.stop(_EXIT_SECONDS)
                if not worker.ready:
                    raise WorkerError(f"A worker is stuck while starting.\n{stack}")
                if task := self._running.pop(worker.attempt, None):
                    silence = f"A worker gave nothing within timeout={self._timeout} s"
                    task.end(f"{silence} for {TASK_NAME}. It was here:\n{stack}")
                self._replace(worker)
                return

    def _handle_death(self, worker: WorkerProcess) -> None:
        """Replaces a dead worker, and fails its task if that has cost too many workers.

        Raises `WorkerError` if workers cannot start at all.
        """
        code, output = worker.stop(_EXIT_SECONDS)
        if self.failure:
            return
        cause = cause_of_death(code)
        report = f"{cause}.\n{output}"
        killed = -code in (signal.SIGKILL, signal.SIGTERM)
        if not worker.ready:
            self._failed_start_seconds += time.monotonic() - worker.last_progress
            if not killed or self._failed_start_seconds > _START_SECONDS:
                raise WorkerError(f"A worker cannot start: it ended with {report}".strip())
        task = self._running.get(worker.attempt)
        if task and (not killed or task is self._awaited):
            task.deaths += 1
        if task and task.deaths >= (_MAX_KILLS if killed else _MAX_CRASHES):
            message = f"{task.deaths} workers in turn died on {TASK_NAME}, the last with {report}"
            self._running.pop(task.number).end(message)
        else:
            LOGGER.warning("Worker %d ended with %s. Its work is done again.", worker.pid, cause)
        self._replace(worker)

    def _replace(self, dead: WorkerProcess) -> None:
        """Puts a dead worker's tasks back in the backlog, and starts another worker."""
        self.restarts += 1
        self._backlog.empty_queue()
        self._receive(self._poll.poll(0))
        # A task that left the queue with no word of who took it may have died with this worker.
        lost = [task for task in self._running.values() if task.worker is dead]
        for task in (*lost, *self._backlog.queued.values()):
            self._abandon(task)
            self._backlog.add(task)
        self._start_workers()

    def _remove(self, fd: int) -> WorkerProcess:
        self._poll.unregister(fd)
        return self.workers.pop(fd)

    def _start_workers(self) -> None:
        while len(self.workers) < self._count and not self.failure:
            worker = WorkerProcess(self._launcher, self._backlog.queue, self._job)
            self.workers[worker.channel.socket.fileno()] = worker
            self._poll.register(worker.channel.socket, select.POLLIN)
            worker.channel.post(*self._start_message)

    def _restart_all(self) -> None:
        """Replaces all workers and queues every unfinished task again."""
        while self.workers:
            self.workers.popitem()[1].stop()
        self._poll = select.poll()
        self._running.clear()
        self._backlog.clear()
        for task in list(self.tasks):
            if not task.ended:
                self._backlog.add(task)
        self._start_workers()

    def _shut_down(self) -> None:
        """Ends the workers, and fails every open task with `self.failure`.

        An idle worker gets a moment to run its exit handlers and flush its files.
        """
        for worker in self.workers.values():
            worker.channel.close()
            if not worker.ready or worker.attempt is not None:
                worker.kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.workers:
            self.workers.popitem()[1].stop(max(deadline - time.monotonic(), 0))
        self._launcher.close()
        self._backlog.close()
        self._job.close()
        self._running.clear()
        while self.tasks:
            task = self.tasks.pop()
            task.results.clear()
            task.end(self.failure)
