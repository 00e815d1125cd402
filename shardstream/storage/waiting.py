"""How long a request to a store is waited for, and how a thread's waiting is ended from outside."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from shardstream.errors import WorkerError

T = TypeVar("T")

RETRIES = 8
STALL_TIMEOUT = 60

loader_timeout: ContextVar[float | None] = ContextVar("loader_timeout", default=None)
"""The `timeout=` of the Loader for which this thread is making a batch."""
stop_signal: ContextVar[threading.Event | None] = ContextVar("stop_signal", default=None)
"""Once it is set, this thread's failed requests are not tried again."""
in_worker = threading.Event()
"""Set in a Loader's worker. It cannot know which hosts have answered the job, so all may have."""


class RequestLimits(NamedTuple):
    """How often a request is tried again, and after how many silent seconds it has failed."""

    retries: int = RETRIES
    stall_timeout: float = STALL_TIMEOUT


class RequestThreads(ThreadPoolExecutor):
    """Threads that stop retrying once their `with` block ends, as it does on Ctrl-C or an error."""

    def __init__(self, count: int = 32, name: str = "") -> None:
        self.stopped = threading.Event()
        super().__init__(count, name, stop_signal.set, (self.stopped,))

    def __exit__(self, *_: object) -> None:
        self.stopped.set()
        self.shutdown(cancel_futures=True)


def pause(seconds: float) -> None:
    """Sleeps between two tries, or raises `CancelledError` as soon as this thread is stopped."""
    if (stopped := stop_signal.get()) is None:
        time.sleep(seconds)
    elif stopped.wait(seconds):
        raise CancelledError


def run_within(seconds: float, call: Callable[[], T], late: Exception) -> T:
    """Returns `call()`, or raises `late` after `seconds`.

    A call that hangs cannot be interrupted, so it runs on a thread, which is then left behind.
    """
    outcome, stopped = Future[T](), threading.Event()

    def run() -> None:
        stop_signal.set(stopped)
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="shardstream-request", daemon=True).start()
    try:
        if not wait([outcome], min(seconds, threading.TIMEOUT_MAX)).done:
            raise late
    finally:
        stopped.set()
    return outcome.result()


def with_loader_timeout(steps: Iterator[T], seconds: float) -> Generator[T, None, None]:
    """Yields `steps`. While each is being made, no wait for a store lasts over `seconds`."""
    while True:
        token = loader_timeout.set(seconds)
        try:
            step = next(steps)
        except StopIteration:
            return
        finally:
            loader_timeout.reset(token)
        yield step
        del step  # A batch's memory is reused only once nothing refers to it.


def timed_out(what: str, seconds: float) -> WorkerError:
    return WorkerError(
        f"Nothing came of {what} within timeout={seconds} s. If the store is slow or down, raise "
        "timeout= above the time that stall_timeout= and retries= allow it."
    )
