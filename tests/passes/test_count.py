import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

import numpy as np
import pytest

import shardstream as ss
from tests.support.plain import epoch


class Calls:
    """Counts the calls of a function, in whichever process they are made."""

    def __init__(self, path, fn):
        self.path, self.fn = path, fn
        path.touch()

    def __call__(self, element):
        with open(self.path, "ab") as file:
            file.write(b".")
        return self.fn(element)

    def taken(self):
        count = self.path.stat().st_size
        os.truncate(self.path, 0)
        return count


@pytest.fixture
def keep(tmp_path):
    return Calls(tmp_path / "calls", lambda n: n % 3)


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (1, 2), (2, 2), (8, 0)])
def test_filter_pack_counted_shuffle_batch(keep, world, workers):
    count = 12_000
    documents = ss.from_items(range(count)).filter(keep).map(lambda n: [n] * (n % 11 + 1))
    ds = documents.pack(32, chunk=64).counted(workers=workers).shuffle().batch(4)
    assert keep.taken() == count
    tokens, lengths = [], set()
    for rank in range(world):
        with ss.Loader(ds, workers=workers, rank=rank, world_size=world, remainder="pad") as loader:
            batches = list(loader)
            lengths |= {len(loader), len(batches)}
        tokens += [b["tokens"][b["__valid__"][:, None] & (b["segment_ids"] > 0)] for b in batches]
    assert len(lengths) == 1
    expected = [(n % 11 + 1) * bool(n % 3) for n in range(count)]
    assert np.bincount(np.concatenate(tokens)).tolist() == expected
    assert count <= keep.taken() <= count * (1.0 if world == 1 else 1.4)


def test_a_sized_stage_runs_once_for_each_input(tmp_path):
    fn = Calls(tmp_path / "calls", lambda n: [n] * 50)
    assert (
        len(epoch(ss.from_items(range(1000)).flat_map(fn, 50).shuffle().map(abs), 0, 2)) == 50_000
    )
    assert 1000 <= fn.taken() <= 1010


def test_stored_counts_are_reused_until_something_changes(tmp_path, keep):
    def counted(count=5000, fn=keep, **options):
        ds = ss.from_items(range(count)).filter(fn)
        return len(ds.counted(tmp_path / "new" / "counts", workers=0, **options))

    assert (counted(), keep.taken()) == (3333, 5000)
    assert counted() == 3333
    assert 0 < keep.taken() < 500
    assert (counted(key="v2"), keep.taken()) == (3333, 5000)
    assert (counted(5003, key="v2"), keep.taken()) == (3335, 5003)
    assert counted(5003, lambda n: n % 2, key="v2") == 2501
    assert os.listdir(tmp_path / "new") == ["counts"]


def test_a_mismatch_met_while_reading_raises(tmp_path):
    ss.from_items(range(5000)).filter(bool).counted(tmp_path / "counts", key=1, workers=0)
    changed = ss.from_items(range(5000)).filter(lambda n: n not in (0, 4990))
    with pytest.raises(ss.StaleManifestError, match=r"39 elements where 40 were counted.*key="):
        list(changed.counted(tmp_path / "counts", key=1, workers=0))


def test_of_several_ranks_one_counts(tmp_path):
    script = (
        "import shardstream as ss\n"
        "def keep(n):\n"
        "    with open('calls', 'ab') as file: file.write(b'.')\n"
        "    return n % 3\n"
        "assert len(ss.from_items(range(30000)).filter(keep).counted('counts', workers=0)) == 20000"
    )
    ranks = [subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert (tmp_path / "calls").stat().st_size < 1.2 * 30000


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:21], "damaged"),
        (lambda data: data[:-9] + b"\xff" + data[-8:], "damaged"),
        (lambda data: data[:19] + b"\x09" + data[20:], "newer shardstream"),
        (lambda data: b"my notes", "left as it is"),
    ],
)
def test_damaged_counts_get_a_message(tmp_path, damage, message):
    ds, path = ss.from_items(range(99)).filter(bool), tmp_path / "counts"
    ds.counted(path, workers=0)
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(ss.BadFileError, match=message):
        ds.counted(path, workers=0)
    assert path.read_bytes() == damaged


@pytest.mark.parametrize(
    "stages",
    [
        lambda ds: ds.shuffle().filter(bool),
        lambda ds: ds.filter(bool).shuffle(),
        lambda ds: ds.random_map(lambda n, rng: rng.integers(2)).filter(bool),
    ],
)
def test_counts_that_change_with_the_epoch_are_refused(stages):
    with pytest.raises(ValueError, match="open → map → filter → pack → counted → shuffle"):
        stages(ss.from_items(range(9))).counted()


@contextmanager
def dask():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    options |= {"protocol": "tcp://", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client.get_executor()


def processes():
    return ProcessPoolExecutor(2, get_context("fork"))


@pytest.mark.parametrize("make", [ThreadPoolExecutor, processes, dask])
def test_an_executor_gives_the_local_result(tmp_path, make):
    (tmp_path / "a.txt").write_text("".join(f"{n}\n" for n in range(3000)))
    ds = ss.open(tmp_path / "a.txt").filter(lambda line: "7" not in line)

    def passes(name, **how):
        counted = ds.counted(**how)
        _, test = counted.train_test_split(0.2, by=lambda line: line[-2:], **how)
        written = ds.write(tmp_path / name, **how)
        files = [file.read_bytes() for file in (tmp_path / name).glob("part-*")]
        return len(counted), list(test), list(written), files

    with make() as executor:
        assert passes("there", executor=executor) == passes("here", workers=0)
