import gzip
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardstream as ss
from shardstream.engine.chunk_cache import ChunkCache
from shardstream.order.lanes import Lanes, Layout
from tests.support.corpora import counting_io, small_shards  # noqa: F401


@pytest.fixture
def threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(6) as pool:
        yield pool
    sys.setswitchinterval(interval)


@pytest.fixture
def lines(tmp_path, small_shards):  # noqa: F811
    path = tmp_path / "a.txt.gz"
    path.write_bytes(gzip.compress("".join(f"{n}\n" for n in range(3000)).encode()))
    return ss.open(path)


KINDS = {
    "files": (lambda ds: ds.map(int), range(3000)),
    "counted": (
        lambda ds: ds.map(int).filter(lambda n: n % 2).counted(workers=0),
        range(1, 3000, 2),
    ),
    "sized": (lambda ds: ds.flat_map(lambda n: [2 * int(n), 2 * int(n) + 1], 2), range(6000)),
    "generator": (lambda _: ss.from_generator(lambda: range(900), 900), range(900)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_threads_index_and_iterate_at_once(lines, threads, kind):
    build, expected = KINDS[kind]
    ds = build(lines)
    passes = [threads.submit(list, ds) for _ in range(2)]
    positions = [n for n in range(0, len(expected), 11) for _ in range(3)]
    assert list(threads.map(ds.__getitem__, positions)) == [expected[n] for n in positions]
    assert [done.result() for done in passes] == [list(expected)] * 2


def test_threads_decode_an_archive_once(lines, threads):
    with counting_io() as moved:
        assert list(threads.map(lines.__getitem__, range(0, 3000, 20))) == [
            str(n) for n in range(0, 3000, 20)
        ]
    assert moved.decoded <= sum(len(f"{n}\n") for n in range(3000))


def test_functions_run_side_by_side(threads):
    meeting = threading.Barrier(3, timeout=30)
    ds = ss.from_items(range(3)).flat_map(lambda _: [meeting.wait()], size=1)
    assert sorted(threads.map(ds.__getitem__, range(3))) == [0, 1, 2]


def test_threads_shuffle_different_epochs(threads):
    lanes = Lanes(Layout(np.arange(0, 1001, 10), 1 << 31), 4, 20)
    keys = list(range(5)) * 300
    expected = [lanes(np.arange(1000), key).tolist() for key in range(5)] * 300
    assert list(threads.map(lambda key: lanes(np.arange(1000), key).tolist(), keys)) == expected


def test_threads_that_meet_at_one_counted_chunk_each_get_their_element(threads, monkeypatch):
    meeting, expect = threading.Barrier(2, timeout=30), ChunkCache.prefetch

    def expect_together(*arguments):
        expect(*arguments)
        meeting.wait()

    ds = ss.from_items(range(10)).filter(lambda n: n % 2).counted(workers=0)
    monkeypatch.setattr(ChunkCache, "prefetch", expect_together)
    assert list(threads.map(ds.__getitem__, [3, 3])) == [7, 7]
