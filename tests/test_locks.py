"""A signal handler that raises never leaves a lock held, or frees another thread's."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardstream._locks import Lock, RLock

pytestmark = [
    pytest.mark.parametrize("kind", [Lock, RLock]),
    pytest.mark.timeout(method="thread"),  # The usual method needs the alarm for itself.
]


class Interrupt(BaseException):
    pass


@pytest.fixture(autouse=True)
def raising_alarm():
    def handler(*_):
        raise Interrupt

    before = signal.signal(signal.SIGALRM, handler)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def test_an_interrupt_anywhere_leaves_it_free(kind):
    """On Python 3.14, over half of these interrupts leave one of `threading`'s locks held."""

    def spin():
        signal.setitimer(signal.ITIMER_REAL, 0.0001)
        while True:
            with lock:
                pass

    lock = kind()
    for _ in range(300):
        with pytest.raises(Interrupt):
            spin()
        with pytest.raises(RuntimeError):
            lock.release()


def test_an_interrupted_wait_leaves_it_to_its_holder(kind):
    def wait():
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with lock:
            pytest.fail("two threads hold the lock")

    lock = kind()
    with ThreadPoolExecutor(1) as holder:
        holder.submit(lock.acquire).result()
        with pytest.raises(Interrupt):
            wait()
        assert not lock.acquire(blocking=False)
        holder.submit(lock.release).result()
    with lock:
        assert lock.acquire(blocking=False) == (kind is RLock)
