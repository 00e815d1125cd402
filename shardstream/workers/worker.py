"""A worker's main loop. It advances one task at a time, by one result.

A task that is too far ahead of the trainer is set aside, never waited on, and the task that the
trainer waits for comes first. So no order in which tickets are read can deadlock.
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
from shardstream.workers import offers
from shardstream.workers.channel import STACK_SIGNAL, Channel, Message, Settings
from shardstream.workers.offers import Offer
from shardstream.workers.outbox import Outbox
from shardstream.workers.pickling import Array, map_privately, pickle_result, unflatten
from shardstream.workers.reports import Failure, Notice, forward_notices

Allocate: TypeAlias = Callable[[int | Sequence[int], DTypeLike], Array]
Job: TypeAlias = Callable[[Any, Allocate], Iterable[Any]]

BUDGET_BYTES = 64 << 20
"""How far a task runs ahead in memory; but always by two results, and never by more than 256."""


class _Run:
    """One attempt at a task."""

    def __init__(self, offer: Offer, results: Generator[Any, None, Any]) -> None:
        self.offer = offer
        self.results = results
        self.wanted = bool(offer.wanted)
        self.count = 0
        self.being_read = False
        self.ahead: deque[tuple[int, int]] = deque()  # Each unread result's index and cost.
        self.cost = 0

    @property
    def full(self) -> bool:
        return self.cost >= BUDGET_BYTES

    def rank(self) -> tuple[bool, bool, int, int]:
        return not self.wanted, self.full, -self.offer.priority, self.offer.order

    def yields_to(self, offer: Offer) -> bool:
        return (not offer.wanted, self.full, -offer.priority, offer.order) < self.rank()

    def charge(self, size: int) -> None:
        cost = min(max(size, BUDGET_BYTES // 256), BUDGET_BYTES // 2)
        self.ahead.append((self.count, cost))
        self.cost += cost

    def credit(self, taken: int) -> None:
        self.being_read = True
        while self.ahead and self.ahead[0][0] < taken:
            self.cost -= self.ahead.popleft()[1]


class _Worker:
    def __init__(self, channel: Channel, queue: socket.socket, job: Job, workers: int) -> None:
        self.channel = channel
        self.queue = queue
        self.job = job
        self.outbox = Outbox(channel, workers)
        self.runs: dict[int, _Run] = {}
        self.turn: int | None = None

    def serve(self) -> None:
        arrivals = select.poll()
        arrivals.register(self.channel.socket, select.POLLIN)
        arrivals.register(self.queue, select.POLLIN)
        channel_fd, queue_fd = self.channel.socket.fileno(), self.queue.fileno()
        patience: int | None = 0
        while not self.channel.ended:
            readable = dict(arrivals.poll(patience))
            if channel_fd in readable:
                self.listen()
            run = self.choose(offered=queue_fd in readable)
            number = run.offer.number if run else None
            if number != self.turn:
                self.turn = number
                self.channel.post("turn", number)
            self.channel.flush()
            if run:
                self.advance(run)
            patience = 0 if run else None

    def listen(self) -> None:
        for message in self.channel.receive():
            match message:
                case "return", serial, reusable:
                    self.outbox.take_back(serial, reusable)
                case "taken", number, count if number in self.runs:
                    self.runs[number].credit(count)
                case "want", number if number in self.runs:
                    self.runs[number].wanted = True
                case "cancel", number if number in self.runs:
                    self.drop(number)

    def drop(self, number: int) -> None:
        self.outbox.close_spill(number)
        with suppress(Exception):  # Nobody is left to tell.
            self.runs.pop(number).results.close()

    def choose(self, offered: bool) -> _Run | None:
        best = min(filter(self.has_room, self.runs.values()), key=_Run.rank, default=None)
        if offered and best:
            head = offers.peek(self.queue)
            offered = head is not None and best.yields_to(head)
        if offered and (taken := offers.take(self.queue)):
            offer, task = taken
            best = self.runs[offer.number] = _Run(offer, self.results_of(task))
        return best

    def has_room(self, run: _Run) -> bool:
        return not run.full or (not run.being_read and self.outbox.can_spill)

    def results_of(self, task: memoryview) -> Generator[Any, None, Any]:
        return (yield from self.job(unflatten(task), self.outbox.allocate))

    def advance(self, run: _Run) -> None:
        number = run.offer.number
        messages: list[Message] = []
        try:
            try:
                messages.append(self.hand_over(run, next(run.results)))
            except StopIteration as end:
                messages += [] if end.value is None else [self.hand_over(run, end.value)]
                messages.append(("end", None))
        except BaseException as error:
            messages.append(("end", Failure.of(error)))
        self.outbox.reset()
        _flush_prints()
        for kind, *details in messages:
            self.channel.post(kind, number, *details)
        run.count += 1
        if kind == "end":
            self.turn = None
            self.drop(number)

    def hand_over(self, run: _Run, result: Any) -> Message:
        if run.count < run.offer.skip:
            return ("skipped",)
        try:
            pickled = pickle_result(result)
        except Exception as error:
            raise UsageError(
                f"A result cannot be sent from a worker: {error}. "
                "Return values that can be pickled, or use workers=0."
            ) from error
        run.wanted = False
        if run.full and (span := self.outbox.spill(pickled, run.offer.number)):
            return "spilled", *span
        run.charge(len(pickled.data) + sum([array.nbytes for array in pickled.arrays]))
        return "result", self.outbox.share(pickled)


def _flush_prints() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 - this runs for every result
            stream.flush()
        except (AttributeError, OSError, ValueError):  # There is none, or it is closed.
            pass


def main(lifeline: int, channel_fd: int, queue_fd: int, job_fd: int) -> None:
    gc.freeze()  # No collection, nor the one at exit, need visit the modules loaded so far.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(STACK_SIGNAL, signal.SIG_DFL)
    faulthandler.enable(lifeline)
    faulthandler.register(STACK_SIGNAL, lifeline, chain=True)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)

    # If a process that the job starts kept the channel open, this one's death would go unseen.
    for fd in (lifeline, channel_fd, queue_fd, job_fd):
        os.set_inheritable(fd, False)
    channel = Channel(socket.socket(fileno=channel_fd))
    os.register_at_fork(after_in_child=channel.close)
    queue = socket.socket(fileno=queue_fd)
    channel.socket.setblocking(True)  # Either may have come by a default timeout.
    queue.setblocking(False)

    def notify(notice: Notice) -> None:
        if channel.socket.fileno() >= 0:
            channel.post("notice", notice)
            if not channel.sending.locked():  # A finalizer may warn in the middle of a flush.
                channel.flush()

    with channel.socket, queue, FileIO(job_fd, "r+") as job_file:
        if settings := _await_start(channel):
            sys.argv[:] = settings.argv
            forward_notices(notify, settings.log_level)
            job = unflatten(map_privately(job_file))
            gc.freeze()
            channel.post("ready")
            _Worker(channel, queue, job, settings.workers).serve()


def _await_start(channel: Channel) -> Settings | None:
    while not channel.ended:
        channel.socket.recv(1, socket.MSG_PEEK)
        for message in list(channel.receive()):  # Any others cancel what other workers took.
            settings: Settings = message[1]
            return settings
    return None
