"""`sample` draws in proportion to its weights, by seed, epoch and position alone."""

import gzip
import json
from itertools import islice

import numpy as np
import pytest

import shardstream as ss


def epochs(ds, count=2, **options):
    with ss.Loader(ds, **{"workers": 0, **options}) as loader:
        return [list(loader) for _ in range(count)]


@pytest.mark.parametrize("scale", [1, 1e-320, 2e307])
def test_draws_and_pairs_of_draws_follow_the_weights(scale):
    weights, n = np.array([0, 1, 8, 0, 3, 4, 0]), 40_000
    drawn = np.array(list(ss.from_items(range(7)).sample(weights * scale, length=n)))
    chances = np.outer(weights, weights).ravel() / weights.sum() ** 2
    pairs = np.bincount(7 * drawn[::2] + drawn[1::2], minlength=49)
    assert (abs(pairs - chances * n / 2) <= 4 * np.sqrt(chances * n / 2)).all()


def test_draws_differ_by_epoch_and_seed_but_not_by_workers_or_ranks():
    source, weights = ss.from_items(range(50)), np.arange(50)
    first, second = epochs(ds := source.sample(weights))
    assert len(first) == 50
    assert first != second
    assert first != list(source.sample(weights, seed=1))
    assert epochs(ds, workers=2, rank=1, world_size=2) == [first[1::2], second[1::2]]


def test_weights_stay_with_their_elements_after_a_shuffle():
    ds = ss.from_arrays({"n": np.arange(40)}).shuffle(seed=3)
    for epoch in epochs(ds.sample(ds.column("n") < 5, length=200), 3):
        assert {row["n"] for row in epoch} == set(range(5))


def test_a_state_resumes_only_with_the_same_weights():
    def loader(weights):
        return ss.Loader(ss.from_items(range(3)).sample(weights, length=20), workers=0)

    first, second = loader([1, 2, 3]), loader([1.0, 2.0, 3.0])
    head = list(islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert head + list(second) == list(loader([1, 2, 3]))
    with pytest.raises(ss.ShardstreamError):
        loader([1, 2, 4]).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], r"each of the 3 elements, but got the shape \(2,\)"),
        ({0: 1}, "got a dict"),
        ([1, [2], 3], "unevenly"),
        (["1", "2", "3"], "must be numbers"),
        ([1, None, 1], "no None"),
        ([1, -1, 1], "element 1 has -1"),
        ([1, 1, np.nan], "element 2 has nan"),
        ([np.inf, 1, 1], "element 0 has inf"),
        ([0, 0, 0], "nothing to draw"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ss.UsageError, match=message):
        ss.from_items("abc").sample(weights)


def test_it_needs_a_length_and_cannot_be_split():
    with pytest.raises(ss.UnknownLengthError, match="counted"):
        ss.from_items("abc").filter(bool).sample([1, 1, 1])
    with pytest.raises(ss.UsageError, match=r"after sample.*Split first"):
        ss.from_items("abcd").sample([1] * 4).take(4).train_test_split(0.5)


@pytest.mark.parametrize("kind", ["items", "arrays", "file", "counted", "mix"])
def test_repeated_elements_share_nothing(kind, tmp_path):
    row = {"seen": ["a", 1]}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    ds = {
        "arrays": ss.from_arrays({"seen": [row["seen"]]}),
        "file": ss.open(tmp_path / "a.jsonl"),
        "counted": ss.from_items([row]).filter(bool).counted(workers=0),
    }.get(kind, ss.from_items([row]))
    ds = ds.sample([1], length=6)
    ds = ss.mix([ds, ds], [1, 1], length=6) if kind == "mix" else ds
    assert list(ds.map(lambda e: e["seen"].append(2) or len(e["seen"]))) == [3] * 6


def test_a_corpus_beyond_the_cache_warns(tmp_path, monkeypatch):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"line\n" * 1000))
    ds = ss.open(tmp_path / "a.txt.gz")
    monkeypatch.setenv("SHARDSTREAM_CACHE_SIZE", "1KiB")
    with pytest.warns(ss.ShardstreamWarning, match="SHARDSTREAM_CACHE_SIZE"):
        ds.sample(np.ones(1000))
