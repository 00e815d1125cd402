"""Chunks and rows that workers pass to one another give what one process gives."""

import os
import signal
from collections import Counter, deque
from dataclasses import dataclass
from itertools import islice

import numpy as np
import psutil
import pytest

import shardstream as ss
from shardstream.blocks.columns import Dense
from shardstream.engine import arena
from shardstream.engine.shared_chunks import SharedChunks
from shardstream.engine.tasks import BatchTask
from shardstream.errors import WorkerError
from shardstream.workers.pool import Pool
from tests.support.leaks import no_leaks
from tests.support.plain import plain

pytestmark = pytest.mark.skipif(not arena.AVAILABLE, reason="needs memfd_create and /proc")


@pytest.fixture(autouse=True)
def submitted(monkeypatch):
    """Shares blocks however small they are, and counts the tasks that read from an arena."""
    monkeypatch.setattr(arena, "LEAST_BYTES", 0)
    counts, submit = Counter(), Pool.submit

    def counting(pool, task, priority=0):
        counts["chunks"] += any(isinstance(one, SharedChunks) for one in task.prefetched.values())
        counts["batches"] += isinstance(task, BatchTask)
        return submit(pool, task, priority)

    monkeypatch.setattr(Pool, "submit", counting)
    return counts


def steps(ds, workers):
    with ss.Loader(ds, workers=workers) as loader:
        return [(plain(batch), loader.state_dict()) for _ in range(2) for batch in loader]


def kill_children():
    for child in psutil.Process().children(recursive=True):
        child.send_signal(signal.SIGKILL)


def test_every_kind_of_chunk(submitted):
    @dataclass
    class Local:
        n: int

    numbers = ss.from_arrays({"n": np.arange(40), "row": np.arange(24_000).reshape(40, -1)})
    odd = numbers.filter(lambda x: x["n"] % 2)
    parts = [
        odd,
        odd.map(lambda x: {"n": x["n"], "row": x["row"][: x["n"]]}),
        odd.map(lambda x: Local(int(x["n"]))),
        ss.concat([numbers.select("n"), ss.from_items("abcde")]).shuffle().take(30).filter(len),
    ]
    ds = ss.concat([part.counted(workers=0) for part in parts]).shuffle()
    assert steps(ds, 2) == steps(ds, 0)
    assert submitted["chunks"]


def test_a_function_runs_once_for_each_input_though_workers_are_killed(tmp_path, submitted):
    def noted(n):
        with open(tmp_path / "calls", "a") as file:
            file.write(f"{n}\n")
        return [np.full(500, n)] * (n % 3)

    ds = ss.from_items(range(3000)).flat_map(noted).counted(workers=0).shuffle().batch(10)
    expected = plain(list(ds))
    (tmp_path / "calls").unlink()
    with ss.Loader(ds, workers=2) as loader:
        batches = iter(loader)
        found = list(islice(batches, 100))
        kill_children()
        found += batches
    assert plain(found) == expected
    assert all(batch.flags.writeable for batch in found)
    assert len((tmp_path / "calls").read_text().split()) < 3100
    assert submitted["chunks"]


def test_a_function_may_change_rows_that_are_read_again():
    def doubled(row):
        row *= 2
        return row

    rows = ss.from_arrays(np.ones((50, 2000))).filter(np.any).counted(workers=0)
    with ss.Loader(rows[np.arange(400) % 50].map(doubled).batch(8), workers=2) as loader:
        assert {value for batch in loader for value in np.unique(batch)} == {2}


def test_an_epoch_that_is_left_early_spoils_neither_kept_batches_nor_the_next():
    ds = ss.from_arrays(np.arange(10**6).reshape(500, -1)).filter(np.any).counted(workers=0)
    expected = plain(list(ds.shuffle().batch(20)))
    with no_leaks(), ss.Loader(ds.shuffle().batch(20), workers=2) as loader:
        kept = list(islice(loader, 3))
        assert plain(list(loader)) == expected
        loader.close()
        assert plain(kept) == expected[:3]
        del kept


@pytest.mark.parametrize(
    "batched",
    [
        lambda ds: ds.padded_batch(3),
        lambda ds: ds.repeat(2).batch(50, ragged=True, drop_last=True),
    ],
)
def test_workers_batch_a_stream_with_the_same_states(submitted, batched):
    ds = batched(ss.from_items(range(600)).filter(lambda n: n % 5).map(lambda n: np.arange(n % 9)))
    assert steps(ds, 2) == steps(ds, 0)
    assert submitted["batches"]


def test_a_stream_that_workers_batch_resumes_on_other_ranks(submitted):
    ds = ss.from_items(range(1200)).filter(lambda n: n % 5).map(lambda n: [n]).padded_batch(3)
    options, found, states = {"workers": 1, "remainder": "uneven"}, [], None
    for world, count in (1, 30), (2, None):
        loaders = [ss.Loader(ds, rank=rank, world_size=world, **options) for rank in range(world)]
        for loader in loaders:
            with loader:
                if states:
                    loader.load_state_dict(states)
                found += islice(loader, count)
        states = [loader.state_dict() for loader in loaders]
    assert sorted(np.concatenate(found)[:, 0]) == [n for n in range(1200) if n % 5]
    assert submitted["batches"]


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: np.zeros(2)])
def test_an_error_in_a_stream_comes_after_the_batches_before_it(submitted, fault):
    ds = ss.from_items(range(1, 5000)).filter(bool)
    ds, found = ds.map(lambda n: fault() if n == 1005 else np.full(3, n)).batch(10), []
    errors = ZeroDivisionError, ss.ElementError
    with ss.Loader(ds, workers=2) as loader, pytest.raises(errors):
        found.extend(loader)
    assert np.concatenate(found)[:, 0].tolist() == list(range(1, 1001))
    assert submitted["batches"]


def test_where_workers_cannot_open_the_arena_the_trainer_keeps_the_chunks(monkeypatch, submitted):
    link = arena.KeptFile.link.fget
    nowhere = property(lambda file: link(file)._replace(path="/nowhere"))
    monkeypatch.setattr(arena.KeptFile, "link", nowhere)
    ds = ss.from_items(range(900)).filter(lambda n: n % 2).counted(workers=0).shuffle().batch(9)
    assert steps(ds, 1) == steps(ds, 0)
    assert not submitted["chunks"]


def test_a_huge_chunk_goes_to_the_trainer_among_shared_ones():
    def rows(n):
        return [np.full(arena.MOST_BYTES // 2 if n == 5 else 9, n, np.uint8) for _ in range(3)]

    ds = ss.from_items(range(9)).flat_map(rows).counted(workers=0).shuffle().map(np.max)
    assert sorted(row for row, _ in steps(ds, 1)) == sorted([*range(9)] * 6)


def test_a_block_has_memory_until_its_last_slice_is_dropped():
    shared = arena.Arena(1, freed := deque())
    stored = shared.receive(arena.store(Dense(np.arange(10**5)), shared.files, 1))
    place, part = stored.place, stored.slice(10, 20).slice(1, 3)
    del stored
    assert (part.elements(), list(freed)) == ([11, 12], [])
    del part
    arena.free(freed)
    assert os.stat(place.link.path).st_blocks == 0
    with pytest.raises(WorkerError, match="no longer"):
        arena.Stored(place, 0, 1, 1).load(copy=False)
