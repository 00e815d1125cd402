"""Which task runs when, and how far ahead."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from shardstream.errors import UsageError
from shardstream.workers.pool import Pool
from shardstream.workers.worker import BUDGET_BYTES
from tests.support.leaks import descriptors, shared_memory
from tests.support.tasks import call, counting, counts
from tests.support.waiting import wait_until

MIB = 1 << 18  # int32 values


def logged(task, path):
    """The task, writing a dot to `path` before each result and an exclamation mark at its end."""
    path.touch()

    def run(allocate):
        with open(path, "ab", buffering=0) as log:
            try:
                for result in task(allocate):
                    log.write(b".")
                    yield result
            finally:
                log.write(b"!")

    return run


def blocked(path):
    """A task that ends once `path` exists."""

    def run(_):
        yield os.getpid()
        wait_until(path.exists)

    return run


def settle(pool):
    """Returns when a lone worker has gone as far as it may with the tasks submitted so far."""
    handle = pool.submit(counting(1), priority=-1)
    wait_until(lambda: pool._dispatcher.exchange() or handle._task.ended)


def spill_files(pid="self"):
    return {name for _, name in descriptors(pid) if "(deleted)" in name and "memfd" not in name}


@pytest.mark.parametrize("workers", [1, 3])
def test_any_order_of_reading_and_cancelling(workers, leak_check):
    rng = random.Random(workers)
    with Pool(call, workers) as pool:
        handles = []
        for _ in range(1500):
            if len(handles) < 12:
                count, size = rng.choice([(0, 1), (1, 1), (1, MIB), (400, 3), (40, 4 * MIB)])
                handle = pool.submit(counting(count, size), priority=rng.randrange(3))
                handles.append((handle, iter(range(count))))
            handle, expected = entry = rng.choice(handles)
            if rng.random() < 0.05:
                handle.cancel()
                assert list(handle) == []
                handles.remove(entry)
            elif (index := next(expected, None)) is None:
                assert list(handle) == []
                handles.remove(entry)
            else:
                assert counts([next(handle)]) == [index]
        assert pool.restarts == 0


def test_a_task_may_return_its_last_result(pool):
    def task(allocate):
        yield from counting(2)(allocate)
        return np.full(MIB, 2, np.int32)

    assert counts(pool.submit(task)) == [0, 1, 2]


def test_many_handles_read_backwards(pool):
    handles = [pool.submit(lambda _, n=n: [n]) for n in range(1000)]
    assert [next(handle) for handle in reversed(handles)] == list(range(1000))[::-1]


def test_threads_share_a_pool(pool):
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda n: counts(pool.submit(counting(n, 50_000))), range(60))
        assert list(results) == [list(range(n)) for n in range(60)]


def test_no_task_waits_behind_a_busy_worker(tmp_path, leak_check):
    with Pool(call, 2) as pool:
        busy = pool.submit(blocked(tmp_path / "go"))
        pid = next(busy)
        handles = [pool.submit(lambda _: [os.getpid()]) for _ in range(20)]
        assert {next(handle) for handle in handles} == set(pool.pids) - {pid}


def test_higher_priority_runs_first_while_the_trainer_is_away(pool, tmp_path):
    def note(name):
        def task(_):
            with open(tmp_path / "log", "a") as log:
                log.write(name)
            return []

        return task

    (tmp_path / "log").touch()
    gate = pool.submit(blocked(tmp_path / "go"), priority=9)
    next(gate)
    handles = [pool.submit(note(name), priority=int(name in "eg")) for name in "abcdefg"]
    (tmp_path / "go").touch()
    wait_until(lambda: len((tmp_path / "log").read_text()) >= 3)
    assert (tmp_path / "log").read_text()[:3] == "ega"
    assert [list(handle) for handle in handles] == [[]] * 7


def test_a_task_being_read_stops_at_its_budget(pool, tmp_path):
    def task(allocate):
        yield from counting(1)(allocate)
        wait_until((tmp_path / "go").exists)
        yield from counting(1000, MIB)(allocate)

    handle = pool.submit(logged(task, tmp_path / "log"))
    next(handle)
    (tmp_path / "go").touch()
    settle(pool)
    assert (tmp_path / "log").read_text() == "." * (1 + (BUDGET_BYTES >> 20))
    assert counts(handle) == list(range(1000))


def test_a_task_not_yet_read_spills_in_bounded_memory(tmp_path, leak_check):
    before = spill_files()
    with Pool(call, 1) as pool:
        handle = pool.submit(logged(counting(200, MIB), tmp_path / "log"))
        settle(pool)
        assert (tmp_path / "log").read_text() == "." * 200 + "!"
        assert sum(shared_memory(pool.pids[0]).values()) <= 1.1 * BUDGET_BYTES
        assert len(spill_files()) == len(before) + 1
        arrays = list(handle)
        assert spill_files() == before
    assert counts(arrays) == list(range(200))
    assert all(array.flags.writeable for array in arrays)


def test_a_full_disk_only_stops_the_running_ahead(tmp_path, leak_check):
    with Pool(call, 1) as pool:
        list(pool.submit(counting(0)))
        limit = 10 << 20
        psutil.Process(pool.pids[0]).rlimit(psutil.RLIMIT_FSIZE, (limit, limit))
        handle = pool.submit(logged(counting(200, MIB), tmp_path / "log"))
        settle(pool)
        assert len((tmp_path / "log").read_text()) == (BUDGET_BYTES + limit) >> 20
        assert counts(handle) == list(range(200))


def test_an_endless_task_does_not_starve_the_one_that_is_waited_for(pool):
    def slow(_):
        while True:
            yield np.sort(np.random.default_rng(0).random(100_000))[0]

    endless = pool.submit(slow, priority=5)
    assert counts(pool.submit(counting(3))) == [0, 1, 2]
    endless.cancel()


@pytest.mark.parametrize("stop", [lambda handles: handles[0].cancel(), list.clear])
def test_cancelling_or_dropping_stops_a_task_and_frees_its_results(pool, tmp_path, stop):
    before = spill_files(), spill_files(pool.pids[0])
    handles = [pool.submit(logged(counting(10**9, MIB), tmp_path / "log"))]
    wait_until(lambda: pool.submit(counting(0)) and spill_files() != before[0])
    stop(handles)
    wait_until(lambda: (tmp_path / "log").read_text().endswith("!"))
    assert (spill_files(), spill_files(pool.pids[0])) == before


def test_a_task_cancelled_in_the_queue_never_runs(pool, tmp_path):
    gate = pool.submit(blocked(tmp_path / "go"))
    next(gate)
    pool.submit(logged(counting(1), tmp_path / "log")).cancel()
    (tmp_path / "go").touch()
    settle(pool)
    assert (tmp_path / "log").read_text() == ""


def test_a_closed_pool_s_handles_raise(leak_check):
    with Pool(call, 1) as pool:
        handle = pool.submit(counting(1000, MIB))
        next(handle)
    assert pool.closed
    for late in (handle, pool.submit(counting(1))):
        with pytest.raises(UsageError, match="shut down"):
            next(late)
