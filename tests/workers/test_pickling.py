"""What goes to a worker and what comes back."""

import os
import threading
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np
import psutil
import pytest

from shardstream.errors import UsageError, WorkerError
from shardstream.workers.pool import Pool
from tests.support.leaks import descriptors, shared_memory
from tests.support.tasks import counting, counts


def read_only(array):
    array.flags.writeable = False
    return array


ARRAYS = {
    "plain": lambda n: np.arange(n),
    "read-only": lambda n: read_only(np.arange(n)),
    "strided": lambda n: np.arange(3 * n)[::-3],
    "fortran": lambda n: np.arange(6 * n).reshape(n, 2, 3).T,
    "broadcast": lambda n: np.broadcast_to(np.arange(3), (n, 3)),
    "big-endian": lambda n: np.arange(n, dtype=">i4"),
    "dates": lambda n: np.arange(n).astype("datetime64[s]"),
    "text": lambda n: np.arange(n).astype("U7"),
    "records": lambda n: np.arange(n).astype([("a", "u4"), ("b", "f8")]),
    "objects": lambda n: read_only(np.arange(n).astype(object)),
    "masked": lambda n: np.ma.masked_less(np.arange(n), 2),
    "scalar": lambda n: np.array(n, np.float32),
}


@pytest.mark.parametrize("size", [0, 5, 3000, 100_000])
@pytest.mark.parametrize("make", ARRAYS.values(), ids=ARRAYS)
def test_an_array_arrives_equal_and_writable_both_ways(pool, make, size):
    array = make(size)
    [(echoed, writable)] = pool.submit(lambda _: [(array, array.flags.writeable)])
    assert (type(echoed), echoed.dtype, echoed.shape) == (type(array), array.dtype, array.shape)
    assert echoed.tolist() == array.tolist()
    assert writable
    assert echoed.flags.writeable


def test_a_read_only_result_arrives_writable(pool):
    [array] = pool.submit(lambda _: [np.frombuffer(b"\7" * 1_000_000, np.uint8)])
    array += 1
    assert (array == 8).all()


def test_allocated_arrays_are_aligned_and_not_copied(pool):
    def task(allocate):
        whole, scratch = allocate((1000, 333), np.uint8), allocate(5_000_001, np.uint8)
        other = allocate([200_001], np.uint8)
        whole[:], scratch[:], other[:] = 1, 2, 3
        yield whole, whole[500:], other, whole[:, ::2], np.full(200_001, 4, np.uint8)

    [(whole, half, other, strided, copied)] = pool.submit(task)
    assert counts([whole.ravel(), half.ravel(), other, strided.ravel(), copied]) == [1, 1, 3, 1, 4]
    assert np.shares_memory(whole, half)
    assert [array.ctypes.data % 64 for array in (whole, other, strided, copied)] == [0] * 4


def test_a_result_of_many_allocations(pool):
    def task(allocate):
        arrays = [allocate(40_000, np.int32) for _ in range(1000)]
        for index, array in enumerate(arrays):
            array[:] = index
        yield arrays

    assert counts(next(pool.submit(task))) == list(range(1000))


def test_megabytes_of_objects_both_ways_at_once(pool):
    words = [str(number) for number in range(200_000)]
    handles = [pool.submit(lambda _: [words, words[::-1]]) for _ in range(6)]
    assert all(list(handle) == [words, words[::-1]] for handle in handles)


def test_a_task_is_what_it_was_when_submitted(pool):
    array, handles = np.zeros(10_000), []
    for value in range(20):
        array[:] = value
        handles.append(pool.submit(lambda _: [array]))
    assert counts(next(handle) for handle in handles) == list(range(20))


def test_local_classes_come_back_as_themselves_and_untouched(pool):
    @dataclass
    class Box:
        value: object

        def method(self): ...

    class Pair(NamedTuple):
        left: object
        right: object

    Colour = Enum("Colour", "RED")
    method = Box.method
    [plain, with_function] = pool.submit(lambda _: [Box(Pair(1, Colour.RED)), Box(lambda: 7)])
    assert plain == Box(Pair(1, Colour.RED))
    assert type(plain.value) is Pair
    assert type(with_function) is Box
    assert with_function.value() == 7
    assert Box.method is method


def test_a_result_that_cannot_be_pickled_raises_in_its_turn(pool):
    handle = pool.submit(lambda _: [1, threading.Lock()])
    assert next(handle) == 1
    with pytest.raises(UsageError, match=r"cannot be sent from a worker.*lock"):
        next(handle)


def test_a_job_that_cannot_be_pickled_starts_no_worker(monkeypatch):
    lock = threading.Lock()
    monkeypatch.delattr("subprocess.Popen")
    with pytest.raises(UsageError, match="lock") as caught:
        Pool(lambda task, allocate: [lock], 1)
    assert isinstance(caught.value.__cause__, TypeError)


def test_slots_are_reused(pool):
    addresses = {next(pool.submit(counting(1, 3_000_000))).ctypes.data for _ in range(30)}
    assert len(addresses) <= 2


def test_a_view_keeps_its_slot(pool):
    views = [memoryview(array[10:][::2]) for array in pool.submit(counting(20, 100_000))]
    assert counts(pool.submit(counting(100, 100_000))) == list(range(100))
    assert counts(map(np.asarray, views)) == list(range(20))


def test_ten_thousand_kept_results_outlive_the_pool(leak_check):
    with Pool(lambda task, allocate: task(allocate), 1) as pool:
        before = descriptors()
        kept = list(pool.submit(counting(10_000, 33_000)))
        assert descriptors() <= before
        assert len(shared_memory()) < 1000
    assert counts(kept) == list(range(10_000))


def test_a_result_of_a_gigabyte(leak_check):
    with Pool(lambda task, allocate: task(allocate), 1) as pool:
        [array] = pool.submit(lambda _: [np.broadcast_to(np.arange(1 << 17), (1 << 10, 1 << 17))])
    assert array.nbytes == 1 << 30
    assert (array[::100] == np.arange(1 << 17)).all()
    assert array[-1, -1] == (1 << 17) - 1


def test_a_job_s_arrays_are_shared_until_written_to(leak_check):
    table = np.ones(100 << 20, np.uint8)

    def job(task, allocate):
        table[0] = 5
        yield int(table.sum()), os.getpid()

    with Pool(job, 1) as pool:
        [(total, pid)] = pool.submit(None)
        memory = psutil.Process(pid).memory_info()
    assert total == len(table) + 4
    assert memory.rss - memory.shared < table.nbytes
    assert table[0] == 1


def test_a_job_s_mapped_files_are_mapped_again(tmp_path, leak_check):
    values = np.arange(600_000).reshape(-1, 6)
    for name in ("kept", "changed", "replaced"):
        np.save(tmp_path / name, values)
    kept = np.load(tmp_path / "kept.npy", mmap_mode="r")
    changed = np.load(tmp_path / "changed.npy", mmap_mode="c")
    changed += 1
    replaced = np.load(tmp_path / "replaced.npy", mmap_mode="r")
    (tmp_path / "replaced.npy").unlink()
    np.save(tmp_path / "replaced", -values)
    arrays = [kept, np.asarray(kept)[70_000:1000:-3, 1::2], changed, replaced]

    with Pool(lambda task, allocate: arrays, 1) as pool:
        for echoed, array in zip(pool.submit(None), arrays, strict=True):
            np.testing.assert_array_equal(echoed, array)
        mapped = {region.path for region in psutil.Process(pool.pids[0]).memory_maps()}
        assert {path for path in mapped if ".npy" in path} == {str(tmp_path / "kept.npy")}

        os.replace(tmp_path / "replaced.npy", tmp_path / "kept.npy")
        psutil.Process(pool.pids[0]).kill()
        with pytest.raises(WorkerError, match=r"kept\.npy was replaced"):
            list(pool.submit(None))
