"""Workers that die, hang or cannot start. After each fault, nothing is left behind."""

import ctypes
import os
import random
import re
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from shardstream.errors import UsageError, WorkerError
from shardstream.workers.dispatcher import Dispatcher
from shardstream.workers.pool import Pool
from tests.support.tasks import call, counting, counts
from tests.support.waiting import is_gone, wait_until

pytestmark = pytest.mark.usefixtures("leak_check")


@pytest.mark.parametrize("moment", ["start", "idle", "task", "write", "spill", "forked"])
@pytest.mark.usefixtures("both_starts")
def test_a_killed_worker_changes_nothing(moment, tmp_path, caplog):
    def die_once(now):
        if now == moment and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            if now == "forked" and not os.fork():
                signal.pause()
            os.kill(os.getpid(), signal.SIGKILL)

    def task(allocate):
        for index in range(100):
            if index == 10:
                die_once("task")
                die_once("forked")
            array = allocate(1 << 18, np.int32)
            array[:1000] = index
            if index in (20, 90):
                die_once("write" if index == 20 else "spill")
            array[1000:] = index
            yield array

    with Pool(call, 1) as pool:
        if moment == "idle":
            list(pool.submit(counting(1)))
        if moment in ("start", "idle"):
            os.kill(pool.pids[0], signal.SIGKILL)
        handles = [pool.submit(task), pool.submit(counting(5))]
        wait_until(lambda: pool.submit(counting(0)) and pool.restarts)
        assert [counts(list(handle)) for handle in handles] == [list(range(100)), list(range(5))]
        assert pool.restarts == 1
    [message] = caplog.messages
    assert "SIGKILL" in message


@pytest.mark.usefixtures("both_starts")
def test_a_hundred_random_kills():
    rng = random.Random(0)
    with Pool(call, 2) as pool:
        handles = []
        while pool.restarts < 100:
            while len(handles) < 8:
                count = rng.choice([1, 1, 30])
                handles.append((count, pool.submit(counting(count, rng.choice([1, 100_000])))))
            count, handle = handles.pop(0)
            arrays = []
            for array in handle:
                arrays.append(array)
                if rng.random() < 0.4:
                    os.kill(rng.choice(pool.pids), signal.SIGKILL)
            assert counts(arrays) == list(range(count))


def test_kills_are_not_held_against_a_task_that_nobody_waits_for(tmp_path):
    def slow(_):
        (tmp_path / str(os.getpid())).touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.005)
        yield "done"

    with Pool(call, 1) as pool:
        handle = pool.submit(slow)
        for _ in range(12):
            wait_until(lambda: pool.submit(counting(0)) and (tmp_path / str(*pool.pids)).exists())
            os.kill(*pool.pids, signal.SIGKILL)
            os.unlink(tmp_path / str(*pool.pids))
        (tmp_path / "go").touch()
        assert list(handle) == ["done"]
        assert pool.restarts == 12


@pytest.mark.parametrize(
    ("die", "cause"),
    [
        (lambda: os._exit(7), "exit status 7"),
        (lambda: os._exit(0), "exit status 0"),
        (lambda: ctypes.string_at(0), r"SIGSEGV(?s:.*)test_dispatcher\.py.*in deadly"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
    ],
)
@pytest.mark.usefixtures("both_starts")
def test_a_task_that_keeps_killing_raises_in_its_turn(die, cause):
    def deadly(_):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        yield 1
        die()

    with Pool(call, 1, describe=lambda task: f"the {task.__name__} records") as pool:
        before, handle, after = map(pool.submit, [counting(300), deadly, counting(3)])
        assert counts(before) == list(range(300))
        assert next(handle) == 1
        with pytest.raises(WorkerError, match=f"the deadly records.*{cause}"):
            next(handle)
        assert counts(after) == [0, 1, 2]


@pytest.mark.parametrize("hang", [lambda: time.sleep(999), lambda: re.match("(a*)*b", "a" * 99)])
@pytest.mark.usefixtures("both_starts")
def test_a_stuck_task_raises_with_its_stack(hang, monkeypatch):
    monkeypatch.setattr("shardstream.workers.dispatcher._EXIT_SECONDS", 30)

    def stuck(_):
        yield 1
        hang()

    with Pool(call, 1, timeout=4, describe=lambda task: task.__name__) as pool:
        handle, after = pool.submit(stuck), pool.submit(counting(2))
        assert next(handle) == 1
        with pytest.raises(
            WorkerError, match=r"timeout=4 s for stuck(?s:.*)dispatcher\.py.*in stuck"
        ):
            next(handle)
        assert counts(after) == [0, 1]


def test_a_slow_trainer_is_no_timeout():
    with Pool(call, 1, timeout=3) as pool:
        handle = pool.submit(counting(1000))
        next(handle)
        time.sleep(4)
        assert counts(handle) == list(range(1, 1000))
        assert pool.restarts == 0


def test_a_trainer_that_stalls_while_it_waits_blames_no_worker(tmp_path, monkeypatch):
    def task(_):
        wait_until((tmp_path / "go").exists)
        return "done"
        yield

    def stall_then_judge(self, judge=Dispatcher._end_stuck_worker):
        if any(worker.attempt is not None for worker in self.workers.values()):
            (tmp_path / "go").touch()
            select.select(self.workers, [], [])
            time.sleep(0.2)
        judge(self)

    monkeypatch.setattr(Dispatcher, "_end_stuck_worker", stall_then_judge)
    with Pool(call, 1, timeout=0.1) as pool:
        assert list(pool.submit(task)) == ["done"]


def test_a_job_that_cannot_be_loaded_says_why():
    class Job:
        def __reduce__(self):
            return __import__, ("only_in_the_trainer",)

    with Pool(Job(), 2) as pool:
        for _ in range(2):
            with pytest.raises(WorkerError, match=r"(?s)cannot start.*No module named 'only_in"):
                next(pool.submit(None))
        assert pool.closed


@pytest.mark.usefixtures("both_starts")
def test_a_broken_installation_says_why(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError('this NumPy is broken')")
    monkeypatch.syspath_prepend(tmp_path)
    with Pool(call, 1) as pool, pytest.raises(WorkerError, match="this NumPy is broken"):
        next(pool.submit(None))


@pytest.mark.usefixtures("both_starts")
def test_a_missing_interpreter_says_why(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(WorkerError, match="/no/such/python"):
        Pool(call, 1)


@pytest.mark.usefixtures("both_starts")
def test_a_dropped_pool_is_closed_though_its_owner_is_in_a_cycle():
    class Owner:
        def describe(self, task): ...

    owner = Owner()
    owner.pool = Pool(call, 2, describe=owner.describe)
    owner.handle = owner.pool.submit(counting(1000, 100_000))
    assert counts([next(owner.handle)]) == [0]


def test_pools_in_turn_and_at_once():
    with Pool(call, 1) as lasting:
        handle = lasting.submit(counting(200))
        for index in range(200):
            with Pool(call, 1) as brief:
                brief.submit(counting(1))
                assert counts([next(handle)]) == [index]


@pytest.mark.usefixtures("both_starts")
def test_a_pool_outlives_the_thread_that_made_it():
    made = []

    def make():
        made.append(Pool(call, 1))
        list(made[0].submit(counting(1)))

    thread = threading.Thread(target=make)
    thread.start()
    thread.join()
    with made[0] as pool:
        assert counts(pool.submit(counting(3))) == [0, 1, 2]
        assert pool.restarts == 0


@pytest.mark.usefixtures("both_starts")
def test_closing_wakes_a_waiting_thread_and_kills_what_the_job_started():
    def task(_):
        with subprocess.Popen(["sleep", "999"]) as child:
            yield child.pid

    pool = Pool(call, 1)
    handle = pool.submit(task)
    grandchild = next(handle)
    closer = threading.Thread(
        target=lambda: wait_until(pool._dispatcher.lock.locked) or pool.close()
    )
    closer.start()
    with pytest.raises(UsageError, match="shut down"):
        next(handle)
    closer.join()
    wait_until(lambda: is_gone(grandchild))


@contextmanager
def profiled_by(function):
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.usefixtures("both_starts")
def test_an_interrupt_anywhere_leaves_the_pool_exact():
    """KeyboardInterrupt is raised after the nth call, as a signal's handler would raise it."""

    def interrupt(frame, event, function):
        nonlocal countdown
        if event == "c_return" and function.__name__ == "recvmsg":
            return  # A descriptor that has just come is still a bare number, and would leak.
        if event == "c_return" and "shardstream/workers" in frame.f_code.co_filename:
            countdown -= 1
            if not countdown:
                raise KeyboardInterrupt

    with Pool(call, 1) as pool:
        for calls in range(1, 80, 5):
            handles = [pool.submit(counting(50, 50_000)) for _ in range(2)]
            countdown, arrays = calls, [next(handles[0])]
            with pytest.raises(KeyboardInterrupt), profiled_by(interrupt):
                arrays += handles[0]
            assert counts([*arrays, *handles[0], *handles[1]]) == [*range(50), *range(50)]
