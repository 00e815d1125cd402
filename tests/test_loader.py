import gc
import json
import os
import time
import warnings
from itertools import count, islice

import numpy as np
import psutil
import pytest

import shardstream as ss
from shardstream.blocks.columns import Block
from tests.support.plain import epoch, plain


@pytest.fixture(params=["known", "unknown"])
def numbers(request):
    ds = ss.from_items(range(100))
    return (ds if request.param == "known" else ds.filter(lambda n: True)).shuffle()


def loader_of(ds, **options):
    return ss.Loader(ds, workers=0, **options)


def test_the_same_batches_with_any_workers(tmp_path):
    rows = ({"id": n, "tokens": [n] * (n % 9), "text": "é" * (n % 4)} for n in range(5000))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ds = ss.open(tmp_path).shuffle().random_map(lambda e, rng: {**e, "r": rng.random()})
    runs = []
    for workers in 0, 1, 3:
        with ss.Loader(ds.padded_batch(32), workers=workers) as loader:
            runs.append([plain(list(loader)) for _ in range(3)])
    assert runs[0] == runs[1] == runs[2]
    assert runs[0][0] != runs[0][1]


def test_the_epoch_advances_with_its_last_batch(numbers):
    loader = loader_of(numbers.batch(30))
    assert len(list(islice(loader, 4))) == 4
    assert (loader.epoch, loader.step) == (1, 0)
    assert plain(list(loader)) == epoch(numbers.batch(30), 1)


def test_a_peek_changes_nothing_and_many_warn(numbers):
    loader = loader_of(numbers)
    loader.seek(10)
    with warnings.catch_warnings(action="error"):
        first = next(iter(loader))
        assert loader.state_dict()["position"] == 11
        assert list(loader) == [first, *epoch(numbers)[11:]]
    with pytest.warns(ss.ShardstreamWarning, match="left early") as caught:
        assert len({next(iter(loader)) for _ in range(5)}) == 1
    assert len(caught) == 1


def test_an_iterator_that_was_overtaken_raises(numbers):
    loader = loader_of(numbers)
    old = iter(loader)
    next(old)
    next(iter(loader))
    with pytest.raises(ValueError, match="iterated again"):
        next(old)


def test_set_epoch_keeps_a_position_loaded_for_it(numbers):
    loader, resumed = loader_of(numbers), loader_of(numbers)
    loader.set_epoch(3)
    list(islice(loader, 40))
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(3)
    assert list(resumed) == epoch(numbers, 3)[40:]
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(4)
    assert list(resumed) == epoch(numbers, 4)


def test_steps_end_a_finite_epoch_early(numbers):
    loader = loader_of(numbers.batch(7), steps=3)
    assert [plain(list(loader)) for _ in range(2)] == [
        epoch(numbers.batch(7), n)[:3] for n in (0, 1)
    ]


@pytest.mark.parametrize("world", [1, 3])
def test_with_steps_an_endless_dataset_goes_on(numbers, world):
    ds, ranks = numbers.repeat().batch(8), {"rank": world - 1, "world_size": world}
    whole = plain(list(islice(loader_of(ds, **ranks), 20)))
    loader = loader_of(ds, steps=5, **ranks)
    assert len(loader) == 5
    assert plain([*loader, *loader, *islice(loader, 2)]) == whole[:12]
    resumed = loader_of(ds, steps=5, **ranks)
    resumed.load_state_dict(loader.state_dict())
    assert plain([*resumed, *resumed]) == whole[12:]
    assert epoch(ds, 2, steps=5, **ranks) == whole[10:15]
    with pytest.raises(TypeError, match="endless"):
        len(loader_of(ds))


def test_resuming_does_not_replay(numbers):
    seen = []
    ds = ss.from_items(range(20_000)).map(lambda n: seen.append(n) or n)
    ds = ds.filter(bool) if "unknown" in repr(numbers) else ds
    loader, resumed = loader_of(ds.batch(10)), loader_of(ds.batch(10))
    list(islice(loader, 1800))
    resumed.load_state_dict(loader.state_dict())
    seen.clear()
    next(iter(resumed))
    assert min(seen) > 17_000


@pytest.mark.parametrize("count", [3, 100, 140])
def test_pad_counts_every_element_once_on_seven_ranks(count):
    ds = ss.from_arrays({"n": np.arange(count)}).batch(4).map(lambda b: {"m": b["n"] + 1})
    ranks = [epoch(ds, rank=rank, world_size=7, remainder="pad") for rank in range(7)]
    assert set(map(len, ranks)) == {-(-count // 28)}
    batches = [batch for batches in ranks for batch in batches]
    assert {len(batch["m"]) for batch in batches} == {4}
    valid = [m for b in batches for m, real in zip(b["m"], b["__valid__"], strict=True) if real]
    assert sorted(valid) == list(range(1, count + 1))


def test_pad_marks_the_rows_of_batches_dealt_whole():
    ds = ss.from_arrays({"n": np.arange(6)}).batch(2).take(3)
    assert epoch(ds, rank=1, world_size=2, remainder="pad") == [
        {"n": [2, 3], "__valid__": [True, True]},
        {"n": [4, 5], "__valid__": [False, False]},
    ]


def test_a_dropped_remainder_is_logged(caplog):
    assert epoch(ss.from_items(range(8)), rank=0, world_size=3) == [0, 3]
    assert "last 2 of" in caplog.text


def test_ranks_are_looked_up_each_time(monkeypatch):
    loader = loader_of(ss.from_items(range(12)).batch(2))
    loader.seek(1)
    assert len(loader) == 6
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert len(loader) == 2
    with pytest.raises(ValueError, match="RANK="):
        iter(loader)
    monkeypatch.setenv("RANK", "1")
    assert plain(list(loader)) == [[7, 10]]


def test_promises_that_cannot_be_kept_are_refused_at_once():
    unknown = ss.from_items(range(9)).filter(bool)
    with pytest.raises(ss.UnknownLengthError, match=r"hang.*filter\(bool\).*counted"):
        loader_of(unknown, rank=0, world_size=2)
    with pytest.raises(ss.UnknownLengthError, match="counted"):
        loader_of(unknown, remainder="pad")
    with pytest.raises(ValueError, match="must be a dict"):
        next(iter(loader_of(ss.from_items(range(9)).batch(2), remainder="pad")))


def test_a_state_from_elsewhere_is_refused(tmp_path):
    for name, text in ("a", "1\n2\n3\n"), ("copy", "1\n2\n3\n"), ("b", "1\n2\n4\n"):
        (tmp_path / f"{name}.txt").write_text(text)
    a, copy, b = (ss.open(tmp_path / f"{name}.txt") for name in ("a", "copy", "b"))
    state = loader_of(a.shuffle().batch(2)).state_dict()
    loader_of(copy.map(int).shuffle().batch(3)).load_state_dict(state)
    for other in b.shuffle(), a.shuffle(seed=1), a, a.skip(1).shuffle():
        with pytest.raises(ValueError, match="another corpus, seed or order"):
            loader_of(other.batch(2)).load_state_dict(state)
    for change, message in [
        ({"position": 1}, "damaged"),
        ({"cursor": None}, "damaged"),
        ({"version": 3}, "newer"),
        ({"version": None}, "not a state"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader_of(a.shuffle().batch(2)).load_state_dict(state | change)


def test_with_an_unknown_length_a_state_is_one_ranks():
    ds = ss.from_items(range(9)).filter(bool).repeat()
    state = loader_of(ds, rank=0, world_size=2).state_dict()
    for rank, world in (1, 2), (0, 3):
        with pytest.raises(ValueError, match="rank 0 of 2"):
            loader_of(ds, rank=rank, world_size=world).load_state_dict(state)


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_name_the_slowest_stage(tmp_path, workers):
    (tmp_path / "a.txt").write_text("abc\n" * 400)

    def heavy(line):
        return time.sleep(0.01) or 1

    with ss.Loader(ss.open(tmp_path).map(heavy).map(abs).batch(10), workers=workers) as loader:
        list(loader)
        stats = loader.stats()
    assert (stats.steps, stats.workers, stats.restarts) == (40, workers, 0)
    assert 1600 <= stats.bytes_read <= 1800
    assert list(stats.stages) == ["open('a.txt')", "map(heavy)", "map(abs)", "batch(10)"]
    assert max(stats.stages, key=stats.stages.get) == "map(heavy)"
    assert str(stats).splitlines()[-1].startswith("Bottleneck: ")


@pytest.mark.parametrize(
    "stages",
    [
        lambda ds: ds.shuffle().pad(4, mask=True).batch(8),
        lambda ds: ds.map(dict).window(1).map_batches(dict).padded_batch(8).unbatch(),
        lambda ds: ds.filter(bool).pack(8, strategy="fit").counted(workers=0).shuffle(),
        lambda ds: ds.bucket_batch(size=4).shuffle().take(5).repeat(2),
    ],
)
def test_no_block_waits_for_the_garbage_collector(tmp_path, stages):
    (tmp_path / "a.jsonl").write_text('{"a": {"b": [1]}}\n{"a": {"b": [1, 2]}}\n' * 50)
    loader = loader_of(stages(ss.open(tmp_path)))

    def blocks():
        return {found for found in gc.get_objects() if Block in type(found).__mro__}

    before = blocks()
    gc.disable()
    try:
        assert list(loader)
        assert not blocks() - before
    finally:
        gc.enable()


@pytest.mark.parametrize(("tick", "moves"), [(1000, True), (0, False)])
def test_auto_goes_on_here_if_waiting_for_workers_takes_longer_than_the_work(
    monkeypatch, tick, moves
):
    monkeypatch.setattr("shardstream.engine.backends.perf_counter", count(0, tick).__next__)
    ds = ss.from_generator(lambda: range(20_000)).map(lambda n: (n, os.getpid())).batch(100)
    with ss.Loader(ds) as loader:
        numbers, pids = map(np.concatenate, zip(*loader, strict=True))
        assert (loader.stats().workers == 0) == (not psutil.Process().children()) == moves
    assert numbers.tolist() == list(range(20_000))
    assert (pids[0] == os.getpid(), pids[-1] == os.getpid()) == (False, moves)
