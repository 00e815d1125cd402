"""`bucket_batch(lengths=)`: a known number of batches, with new members in each epoch."""

import gzip
import json
from itertools import chain, islice

import numpy as np
import pytest

import shardstream as ss
from shardstream.dataset import stage_of
from shardstream.order.bands import Bands
from shardstream.stages.base import FIRST, Request, sources_of

LENGTHS = np.random.default_rng(0).permutation(120)


def sequences(lengths=LENGTHS):
    return ss.from_items([{"id": k, "x": [k + 1] * n} for k, n in enumerate(lengths.tolist())])


def planned(**options):
    return sequences().bucket_batch("x", **{"max_tokens": 500, "lengths": LENGTHS} | options)


def members(batches):
    return [batch["id"].tolist() for batch in batches]


@pytest.mark.parametrize(
    "options",
    [{}, {"size": 5, "max_tokens": None}, {"size": 6, "multiple_of": 16}]
    + [{"max_length": limit, "truncate": "right", "max_tokens": 100} for limit in (20, {"x": 20})],
)
def test_every_epoch_has_each_element_once_in_other_company(options):
    ds, epochs = planned(**options), []
    loader = ss.Loader(ds, workers=0)
    for _ in range(3):
        batches = list(loader)
        assert len(batches) == len(ds)
        assert sorted(chain(*members(batches))) == list(range(120))
        for batch in batches:
            assert batch["x"].size <= (options.get("max_tokens", 500) or np.inf)
            assert len(batch["id"]) <= options.get("size", 120)
            kept = np.minimum(LENGTHS[batch["id"]], 20 if "max_length" in options else 120)
            assert (batch["x"].sum(axis=1) == kept * (batch["id"] + 1)).all()
        epochs.append(set(map(frozenset, members(batches))))
    assert len(epochs[0] & epochs[1]) < len(ds) / 4 > len(epochs[1] & epochs[2])


def test_planning_runs_no_function_and_wastes_little():
    lengths = np.random.default_rng(0).lognormal(5, 1, 50_000).astype(int).clip(1, 4000)
    ds = ss.from_items(range(50_000)).map(lambda _: 1 / 0)
    ds = ds.bucket_batch(max_tokens=8000, lengths=lengths)
    assert 1 <= len(ds) * 8000 / lengths.sum() < 1.1


def test_workers_ranks_and_resuming():
    ds = planned(seed=3)
    whole = members(ds)
    assert whole != members(planned(seed=4))
    shares = [members(ss.Loader(ds, workers=0, rank=r, world_size=3)) for r in range(3)]
    assert shares == [whole[r : len(whole) // 3 * 3 : 3] for r in range(3)]
    with ss.Loader(ds, workers=2, rank=1, world_size=3) as loader:
        assert members(islice(loader, 2)) == shares[1][:2]
        state = loader.state_dict()
    resumed = ss.Loader(planned(seed=3), workers=0)
    resumed.load_state_dict(state)
    assert members(resumed) == whole[6:]
    other = sequences(LENGTHS[::-1]).bucket_batch(
        "x", max_tokens=500, lengths=LENGTHS[::-1], seed=3
    )
    with pytest.raises(ss.UsageError):
        ss.Loader(other, workers=0).load_state_dict(state)


def test_padding_the_last_step_keeps_every_element():
    loaders = [
        ss.Loader(planned(), workers=0, rank=r, world_size=7, remainder="pad") for r in range(7)
    ]
    real = [batch["id"][batch["__valid__"]] for batch in chain(*loaders)]
    assert len(real) % 7 == 0
    assert sorted(chain(*real)) == list(range(120))


def test_along_the_last_axis_and_when_empty():
    ds = ss.from_items([np.ones((3, n)) for n in (4, 5)])
    assert ds.bucket_batch(max_tokens=10, axis=-1, lengths=[4, 5])[0].shape == (2, 3, 5)
    with pytest.raises(ss.ElementError, match="only one axis"):
        ds.bucket_batch(max_tokens=10, axis=(0, 1), lengths=[4, 5])[0]
    assert list(ss.from_items([]).bucket_batch(size=2, lengths=[])) == []


@pytest.mark.parametrize("error", [-1, 1])
def test_a_wrong_length_names_its_record(error, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": [1, 2]}\n' * 5)
    ds = ss.open(tmp_path).bucket_batch("x", max_tokens=9, lengths=[2, 2, 2, 2 + error, 2])
    with pytest.raises(ss.ElementError, match=rf"(?s)lengths\[3\] is {2 + error}.*record 3 of"):
        list(ds)


@pytest.mark.parametrize(
    ("ds", "lengths", "message"),
    [
        (sequences(), LENGTHS[1:], "each of the 120 elements"),
        (sequences(), LENGTHS / 16, "whole numbers"),
        (sequences(), -LENGTHS, "whole numbers"),
        (sequences(), LENGTHS * 5, "past max_tokens=500"),
        (sequences().shuffle(), LENGTHS, "Leave out the shuffle"),
        (sequences().filter(bool), LENGTHS, "needs a length"),
        (sequences(), None, "seed= needs lengths="),
    ],
)
def test_mistakes_are_refused_at_once(ds, lengths, message):
    with pytest.raises(ss.ShardstreamError, match=message):
        ds.bucket_batch("x", max_tokens=500, lengths=lengths, seed=1)


def test_rare_lengths_are_not_gathered_from_far_apart():
    lengths = np.random.default_rng(0).lognormal(5, 1, 50_000).astype(np.int64).clip(1, 4000)
    bands = Bands.of(lengths, None, 8000, windows=20)
    batches = np.split(bands.members(np.arange(50_000)), np.cumsum(bands.batch_sizes)[:-1])
    assert sum((batch.max() - batch > 50_000 / 20).sum() for batch in batches) < 100
    assert max(lengths[batch].max() * len(batch) for batch in batches) <= 8000


def test_a_large_compressed_corpus_is_read_a_part_at_a_time(tmp_path, monkeypatch):
    lengths = np.random.default_rng(0).integers(1, 9, 6400)
    for number, part in enumerate(lengths.reshape(256, 25).tolist()):
        text = "".join(json.dumps({"x": [1] * n}) + "\n" for n in part)
        (tmp_path / f"{number:03}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    monkeypatch.setattr("shardstream.order.lanes.WINDOW_BYTES", 10_000)
    ds = ss.open(tmp_path).bucket_batch("x", size=8, lengths=lengths)
    for batches in np.array_split(np.arange(len(ds)), 8):
        (read,) = sources_of(Request(stage_of(ds, "test"), batches, FIRST))
        assert len(set(read.positions // 25)) < 160  # At random, they would be from nearly all.
    assert sum(batch["x"].sum() for batch in ds) == lengths.sum()
