import pickle
import subprocess
import sys
from functools import cached_property
from itertools import islice

import numpy as np
import pytest

import shardstream as ss
from tests.support.plain import epoch, plain


def test_indexing():
    ds = ss.from_items(range(10, 20))
    assert (ds[-1], ds[np.int32(2)], list(ds[7::-3]), list(ds[[2, 2, -1]])) == (
        19,
        12,
        [17, 14, 11],
        [12, 12, 19],
    )
    assert list(ds[np.arange(10) > 7]) == [18, 19]
    assert ds.repeat()[10**12 + 3] == 13
    for index in 10, -11, [0, 10], [True]:
        with pytest.raises(IndexError):
            ds[index]


def test_repr_shows_stages_and_length():
    ds = ss.from_items(range(2000)).shuffle(seed=1).map(abs)
    assert repr(ds) == "<Dataset from_items(range).shuffle(seed=1).map(abs): 2,000 elements>"
    assert repr(ds.filter(bool)).endswith("filter(bool): unknown length>")
    assert repr(ds.repeat()).endswith("repeat(): endless>")


def test_datasets_and_loaders_pickle(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\nc\n")
    ds = ss.open(tmp_path).map(lambda line: line * 2)
    assert ds[0] == "aa"
    assert list(pickle.loads(pickle.dumps(ds))) == ["aa", "bb", "cc"]
    with ss.Loader(ds, workers=0) as loader:
        list(loader)
        assert pickle.loads(pickle.dumps(loader)).epoch == 1


def test_ten_billion_items():
    train, _ = ss.from_items(range(10**10)).train_test_split(0.1)
    loader = ss.Loader(train.shuffle().batch(8), workers=0, rank=511, world_size=1024)
    loader.seek(len(loader) - 2)
    assert [len(batch) for batch in loader] == [8, 9 * 10**9 // 1024 % 8]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_is_yours(workers):
    source = np.zeros((40, 50_000), np.uint8)
    with ss.Loader(ss.from_arrays(source).batch(4), workers=workers) as loader:
        batches = [batch for _ in range(2) for batch in loader]
        for number, batch in enumerate(batches):
            batch += number
    assert [(batch == number).all() for number, batch in enumerate(batches)] == [True] * 20
    assert not source.any()


def test_a_function_that_sets_a_key_leaves_the_items_alone():
    def bump(element):
        element["n"] += 1
        return element

    ds = ss.from_items([{"n": 0}]).map(bump)
    assert list(ds) == list(ds) == [{"n": 1}]


@pytest.mark.parametrize("length", [None, 300])
def test_a_generator_runs_once_an_epoch_in_this_process(length):
    calls = []

    def generate():
        calls.append(1)
        yield from range(300)

    with ss.Loader(ss.from_generator(generate, length).shuffle().map(abs), workers=2) as loader:
        first, second = list(loader), list(loader)
    assert sorted(first) == sorted(second) == list(range(300)) != first != second
    assert len(calls) == 2


@pytest.mark.parametrize(("length", "found"), [(99, "more"), (101, "100"), (500, "100")])
def test_a_generators_wrong_length_raises(length, found):
    with pytest.raises(ValueError, match=f"length={length}, but gave {found} elements"):
        list(ss.from_generator(lambda: range(100), length))


def test_items_may_be_opened_at_first_use():
    class Letters:
        @cached_property
        def table(self):
            return "abcd"

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.table[index]

    assert epoch(ss.from_items(Letters()), workers=1) == list("abcd")


def test_partition_of_a_structure():
    ds = ss.partition({"x": np.arange(3), "name": ["a", "b", "c"]}, [2, 0, 2], count=4)
    empty = {"x": [], "name": []}
    assert plain(list(ds)) == [
        {"x": [1], "name": ["b"]},
        empty,
        {"x": [0, 2], "name": ["a", "c"]},
        empty,
    ]


def test_zip_refuses_what_would_not_be_pairs(tmp_path):
    numbers = ss.from_items(range(4))
    with pytest.raises(ValueError, match="'a': 4, 'b': 3"):
        ss.zip({"a": numbers, "b": numbers.take(3)})
    with pytest.raises(ValueError, match="'b' ended before"):
        list(ss.zip({"a": numbers, "b": numbers.filter(bool)}))
    (tmp_path / "a.jsonl").write_text("1\n{\n3\n")
    (tmp_path / "b.jsonl").write_text("1\n2\n{\n")
    with pytest.warns(ss.ShardstreamWarning):
        a, b = (ss.open(tmp_path / name, on_bad="skip") for name in ("a.jsonl", "b.jsonl"))
    with pytest.raises(ValueError, match="skipped different"):
        ss.zip((a, b.map(str)))


@pytest.mark.parametrize("known", [True, False])
def test_mix_holds_its_proportions_and_cycles_its_sources(known):
    small = ss.from_items(range(10))
    small = (small if known else small.filter(lambda n: True)).shuffle()
    mixed = list(islice(ss.mix([small, ss.from_items(range(100, 10_000))], [0.2, 0.8]), 500))
    drawn = np.cumsum([n < 100 for n in mixed])
    assert abs(drawn - 0.2 * np.arange(1, 501)).max() < 1
    assert [n for n in mixed if n >= 100] == list(range(100, 500))
    passes = np.reshape([n for n in mixed if n < 100], (10, 10))
    assert (np.sort(passes) == np.arange(10)).all()
    assert len(np.unique(passes, axis=0)) == 10


def test_nothing_repeated_for_ever_raises():
    with pytest.raises(ValueError, match="gives no elements"):
        next(iter(ss.from_items([0]).filter(bool).repeat()))


def test_a_shuffle_of_unknown_length_draws_from_all_over(monkeypatch):
    monkeypatch.setattr("shardstream.engine.streams.regrouping.SHUFFLE_BYTES", 8 * 2000)
    halves = [ss.from_items(range(n, n + 10_000)).filter(bool) for n in (0, 10_000)]
    first = epoch(ss.concat(halves).shuffle())[:500]
    assert len({n // 2000 for n in first}) >= 8


@pytest.mark.parametrize(
    "call",
    [
        lambda ds: ds.batch(0),
        lambda ds: ds.batch(2.0),
        lambda ds: ds.take(-1),
        lambda ds: ds.map("name"),
        lambda ds: ds.pad(3, side="top"),
        lambda ds: ds.shard(index=2, count=2),
        lambda ds: ds["name"],
        lambda ds: ds.repeat().shuffle(),
        lambda ds: ss.concat([ds.repeat(), ds]),
        lambda ds: ss.concat([ds, [1]]),
        lambda ds: ss.mix([ds, ds], [1]),
        lambda ds: ss.partition([1, 2], [0, -1]),
        lambda ds: ss.from_items({"a": 1}),
        lambda ds: ss.from_arrays({"a": [1], "b": [1, 2]}),
        lambda ds: ds.filter(bool).counted("s3://bucket/counts"),
        lambda ds: ss.Loader(ds, rank=1),
        lambda ds: ss.Loader(ds, remainder="keep"),
        lambda ds: ss.Loader(ds, workers=-1),
    ],
)
def test_a_wrong_call_raises_at_once(call):
    with pytest.raises(ss.ShardstreamError) as caught:
        call(ss.from_items([1, 2]))
    assert isinstance(caught.value, ValueError)


def test_names_load_at_their_first_use():
    script = """
import sys, shardstream as ss
assert "shardstream.loader" not in sys.modules and not hasattr(ss, "Stage")
assert all(getattr(ss, name).__module__.startswith("shardstream.") for name in ss.__all__)
assert set(ss.__all__) < set(dir(ss))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
