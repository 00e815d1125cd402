"""A worker's main loop, which advances one task at a time, by one result.

A task that is too far ahead of the trainer is set aside, never waited on, and the task that the
trainer waits for comes first. So no order in which the trainer reads tasks can deadlock.
"""

import faulthandler
import gc
import os
import select
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from io import FileIO, TextIOWrapper
from typing import Any, TypeAlias

from numpy.typing import DTypeLike

from shardstream.errors import UsageError
from shardstream.storage.waiting import in_worker
from shardstream.workers import task_queue
from shardstream.workers.channel import STACK_SIGNAL, Channel, Message
from shardstream.workers.outbox import Outbox
from shardstream.workers.pickling import Array, map_privately, pickle_result, unflatten
from shardstream.workers.reports import Failure, Notice, forward_notices
from shardstream.workers.task_queue import TaskHeader

Allocate: TypeAlias = Callable[[int | Sequence[int], DTypeLike], Array]
Job: TypeAlias = Callable[[Any, Allocate], Iterable[Any]]

BUDGET_BYTES = 64 << 20
"""How much shared memory a task's unread results may take. It allows from 2 to 256 results."""


class _Attempt:
    """One attempt at a task: its generator, and how far that is ahead of the trainer."""

    def __init__(self, header: TaskHeader, results: Generator[Any, None, Any]) -> None:
        self.header = header
        self.results = results
        self.wanted = bool(header.wanted)
        self.count = 0
        self.being_read = False
        self.unread: deque[tuple[int, int]] = deque()  # Each one's index and cost in bytes.
        self.cost = 0

    @property
    def over_budget(self) -> bool:
        return self.cost >= BUDGET_BYTES

    def sort_key(self) -> tuple[bool, bool, int, int]:
        """Lowest for the attempt that should advance first."""
        return not self.wanted, self.over_budget, -self.header.priority, self.header.order

    def yields_to(self, header: TaskHeader) -> bool:
        """Whether a task from the queue should run before this attempt."""
        key = not header.wanted, self.over_budget, -header.priority, header.order
        return key < self.sort_key()

    def charge(self, size: int) -> None:
        """Counts a result of `size` bytes against the budget."""
        cost = min(max(size, BUDGET_BYTES // 256), BUDGET_BYTES // 2)
        self.unread.append((self.count, cost))
        self.cost += cost

    def credit(self, taken: int) -> None:
        """Gives back the budget of the first `taken` results, which the trainer has read."""
        self.being_read = True
        while self.unread and self.unread[0][0] < taken:
            self.cost -= self.unread.popleft()[1]


class _Worker:
    """Schedules the tasks that this process has begun, and takes new ones from the queue."""

    def __init__(self, channel: Channel, queue: socket.socket, job: Job, workers: int) -> None:
        self.channel = channel
        self.queue = queue
        self.job = job
        self.outbox = Outbox(channel, workers)
        self.attempts: dict[int, _Attempt] = {}
        self.current: int | None = None

    def serve(self) -> None:
        """Runs tasks until the trainer closes the channel, and sleeps while none can advance."""
        arrivals = select.poll()
        arrivals.register(self.channel.socket, select.POLLIN)
        arrivals.register(self.queue, select.POLLIN)
        channel_fd, queue_fd = self.channel.socket.fileno(), self.queue.fileno()
        timeout_ms: int | None = 0
        while not self.channel.ended:
            readable = dict(arrivals.poll(timeout_ms))
            if channel_fd in readable:
                self.handle_messages()
            attempt = self.choose(queued=queue_fd in readable)
            number = attempt.header.number if attempt else None
            if number != self.current:
                self.current = number
                self.channel.post("working", number)
            self.channel.flush()
            if attempt:
                self.advance(attempt)
            timeout_ms = 0 if attempt else None

    def handle_messages(self) -> None:
        for message in self.channel.receive():
            match message:
                case "return", serial, reusable:
                    self.outbox.take_back(serial, reusable)
                case "taken", number, count if number in self.attempts:
                    self.attempts[number].credit(count)
                case "want", number if number in self.attempts:
                    self.attempts[number].wanted = True
                case "cancel", number if number in self.attempts:
                    self.drop(number)

    def drop(self, number: int) -> None:
        self.outbox.close_spill(number)
        with suppress(Exception):  # The task is over, so there is nobody to report to.
            self.attempts.pop(number).results.close()

    def choose(self, queued: bool) -> _Attempt | None:
        """The attempt to advance next, if any. `queued` says that the queue may hold a task."""
        ready = filter(self.can_advance, self.attempts.values())
        best = min(ready, key=_Attempt.sort_key, default=None)
        if queued and best:
            first = task_queue.peek(self.queue)
            queued = first is not None and best.yields_to(first)
        if queued and (taken := task_queue.take(self.queue)):
            header, task = taken
            best = self.attempts[header.number] = _Attempt(header, self.results_of(task))
        return best

    def can_advance(self, attempt: _Attempt) -> bool:
        """Over its budget, a task goes on only by spilling, until the trainer starts to read it."""
        return not attempt.over_budget or (not attempt.being_read and self.outbox.can_spill)

    def results_of(self, task: memoryview) -> Generator[Any, None, Any]:
        """The job's results. A generator, so that any error surfaces inside `advance`."""
        return (yield from self.job(unflatten(task), self.outbox.allocate))

    def advance(self, attempt: _Attempt) -> None:
        """Runs a task up to its next result, its end or an exception, and posts the outcome."""
        number = attempt.header.number
        messages: list[Message] = []
        try:
            try:
                messages.append(self.store_result(attempt, next(attempt.results)))
            except StopIteration as end:
                messages += [] if end.value is None else [self.store_result(attempt, end.value)]
                messages.append(("end", None))
        except BaseException as error:
            messages.append(("end", Failure.of(error)))
        self.outbox.reset()
        _flush_prints()
        for kind, *details in messages:
            self.channel.post(kind, number, *details)
        attempt.count += 1
        if kind == "end":
            self.current = None
            self.drop(number)

    def store_result(self, attempt: _Attempt, result: Any) -> Message:
        """Puts a result in shared memory or on disk, and returns the message that tells of it.

        The message lacks the attempt's number, which `advance` adds.
        """
        if attempt.count < attempt.header.skip:
            return ("skipped",)
        try:
            pickled = pickle_result(result)
        except Exception as error:
            raise UsageError(
                f"A result cannot be sent from a worker: {error}. "
                "Return values that can be pickled, or use workers=0."
            ) from error
        attempt.wanted = False
        if attempt.over_budget and (span := self.outbox.spill(pickled, attempt.header.number)):
            return "spilled", *span
        data, arrays = pickled
        attempt.charge(len(data) + sum([array.nbytes for array in arrays]))
        return "result", self.outbox.share(pickled)


def _flush_prints() -> None:
    """Makes what the job printed appear before its result does."""
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 - this runs for every result
            stream.flush()
        except (AttributeError, OSError, ValueError):  # There is none, or it is closed.
            pass


def main(crash_pipe: int, channel_fd: int, queue_fd: int, job_fd: int) -> None:
    """Sets up a worker's process, loads the job, and serves tasks.

    The arguments are the descriptors that it inherits from `WorkerProcess`.
    """
    gc.freeze()  # Spares every collection, and the one at exit, the modules loaded so far.
    in_worker.set()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(STACK_SIGNAL, signal.SIG_DFL)
    faulthandler.enable(crash_pipe)
    faulthandler.register(STACK_SIGNAL, crash_pipe, chain=True)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)

    # If a process that the job starts kept the channel open, this one's death would go unseen.
    for fd in (crash_pipe, channel_fd, queue_fd, job_fd):
        os.set_inheritable(fd, False)
    channel = Channel(socket.socket(fileno=channel_fd))
    os.register_at_fork(after_in_child=channel.close)
    queue = socket.socket(fileno=queue_fd)
    channel.socket.setblocking(True)  # A default socket timeout may have changed either mode.
    queue.setblocking(False)

    def notify(notice: Notice) -> None:
        if channel.socket.fileno() >= 0:
            channel.post("notice", notice)
            if not channel.sending.locked():  # A finalizer may warn in the middle of a flush.
                channel.flush()

    with channel.socket, queue, FileIO(job_fd, "r+") as job_file:
        if start := _await_start(channel):
            _, workers, log_level, sys.argv[:] = start
            forward_notices(notify, log_level)
            job = unflatten(map_privately(job_file))
            gc.freeze()
            channel.post("ready")
            _Worker(channel, queue, job, workers).serve()


def _await_start(channel: Channel) -> Message | None:
    """Waits for the trainer's "start" message. Returns None if the trainer has gone."""
    while not channel.ended:
        channel.socket.recv(1, socket.MSG_PEEK)
        for message in list(channel.receive()):  # Later ones only cancel other workers' tasks.
            return message
    return None
