"""Orders, split members, states and counts that every later release must give and accept.

A failure here is a broken promise to users' checkpoints and splits. Do not make the file again.
"""

import hashlib
import json
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import pytest

import shardstream as ss
from shardstream.order.lanes import WINDOW_BYTES, Lanes, Layout
from tests.support.plain import epoch, plain

GOLDEN = Path(__file__).parent / "golden"


def corpus(folder):
    rows = ({"id": n, "user": f"u{n * n % 41}", "ids": [n] * (n % 7 + 1)} for n in range(1000))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ss.open(folder / "rows.jsonl")


def odd(element):
    return element["id"] % 3


def ids(ds, number=0):
    return [element["id"] for element in epoch(ds, number)]


def rows(ds):
    return [element["ids"] for element in epoch(ds)]


def members(ds, **options):
    return ids(ds.split({"train": 0.7, "val": 0.2, "test": 0.1}, seed=3, **options)["val"])


def windowed(_):
    lanes = Lanes.over(Layout(np.arange(101) * 500, 5 * WINDOW_BYTES))
    return lanes(np.arange(50_000), key=9).tolist()


ORDERS = {
    "shuffle": lambda ds: ids(ds.shuffle(seed=1)),
    "shuffle, epoch 5": lambda ds: ids(ds.shuffle(seed=1), 5),
    "shuffle, repeated": lambda ds: ids(ds.shuffle().repeat(2), 1),
    "shuffle, windowed": windowed,
    "shuffle, unknown length": lambda ds: ids(ds.filter(odd).shuffle(seed=1)),
    "shuffle, counted": lambda ds: ids(ds.filter(odd).counted(workers=0).shuffle(seed=1)),
    "mix": lambda ds: ids(ss.mix([ds[:50], ds[50:99], ds[99:]], [0.5, 0.2, 0.3], length=500)),
    "pack to fit": lambda ds: rows(ds.pack(16, strategy="fit", chunk=300)),
    "bucket_batch": lambda ds: ids(ds.bucket_batch("ids", max_tokens=30, chunk=300)),
    "split": members,
    "split, by": lambda ds: members(ds, by="user"),
    "split, by several": lambda ds: members(ds, by=["user", "id", "ids"]),
    "split, group": lambda ds: members(ds, group="user"),
    "split, a few groups": lambda ds: members(ds, group=lambda e: e["id"] ** 2 % 13, workers=0),
    "split, stratify": lambda ds: members(ds, stratify="user"),
    "split, group and stratify": lambda ds: members(ds, group="user", stratify=odd, workers=0),
    "split of a part": lambda ds: members(ds.train_test_split(0.5)[0], by="id"),
    "folds": lambda ds: ids(ds.folds(7, seed=2)[3][1]),
}

RESUMED = {
    "known": lambda ds: ds.shuffle(seed=1).padded_batch(8),
    "counted": lambda ds: ds.filter(odd).pack(16).counted(workers=0).shuffle().batch(2),
    "unknown": lambda ds: ds.filter(odd).shuffle().padded_batch(8).map(dict),
    "endless": lambda ds: ss.mix([ds.filter(odd), ds.shuffle()], [1, 2]).padded_batch(8),
}


def halves(ds):
    return [ds[:700].shuffle(seed=1), ds[700:].shuffle(seed=2)]


ON_RANKS = {
    "known": lambda ds: ds.shuffle(seed=1).padded_batch(8),
    "mix": lambda ds: ss.mix([ds[:50], ds[50:]], [1, 2]).padded_batch(4),
    "stream": lambda ds: ds.shuffle(seed=1).filter(odd).padded_batch(8),
    "shuffled stream": lambda ds: ds.filter(odd).shuffle().repeat().padded_batch(8).map(dict),
    "packed stream": lambda ds: ds.shuffle().repeat().pack(16, chunk=100).batch(2),
    "packed, one chunk": lambda ds: ds.repeat().pack(16, strategy="fit").batch(9),
    "mix of streams": lambda ds: ss.mix([ds.filter(odd), ds[:9]], [2, 1]).pack(9, chunk=50),
    "concat": lambda ds: ss.concat([ds[:100].filter(odd), ds[100:200], ds.filter(odd).take(99)]),
    "zip": lambda ds: ss.zip((ds.filter(odd),) * 2).map(max_id).padded_batch(5),
    "generator": lambda ds: ss.from_generator(lambda: iter(ds)).padded_batch(5),
    "random": lambda ds: ds.filter(odd).repeat().random_map(lambda _, r: {"ids": r.bytes(2).hex()}),
    "laned mix": lambda ds: ss.mix(halves(ds), [7, 3]).padded_batch(4),
    "laned mix, corrected": lambda ds: ss.mix(halves(ds), [7, 3], length=1000).padded_batch(4),
    "buckets": lambda ds: ds.shuffle().bucket_batch("ids", size=8, chunk=100).repeat(),
    "buckets, corrected": lambda ds: ds[:99].repeat().bucket_batch("ids", size=8, chunk=250),
    "counted, corrected": lambda ds: ds[:99].repeat(9).bucket_batch(size=8).counted(workers=0),
}


def max_id(pair):
    return max(pair, key=lambda element: element["id"])


def on_ranks(name, folder, monkeypatch):
    if "laned" in name:
        monkeypatch.setattr("shardstream.order.lanes.WINDOW_BYTES", 5000)
    return ON_RANKS[name](corpus(folder))


def rank_of_3(ds, rank):
    return ss.Loader(ds, workers=0, rank=rank, world_size=3, remainder="uneven")


def following(loader, steps):
    """The next steps, over as many epochs as it takes."""
    return [plain(batch["ids"]) for batch in islice(chain.from_iterable(repeat(loader)), steps)]


def summary(values):
    return {"begins": values[:4], "sha256": hashlib.sha256(json.dumps(values).encode()).hexdigest()}


def golden(name):
    return json.loads((GOLDEN / name).read_text())


@pytest.mark.parametrize("name", ORDERS)
def test_orders_and_members(tmp_path, name):
    assert summary(ORDERS[name](corpus(tmp_path))) == golden("orders.json")[name]


@pytest.mark.parametrize("name", RESUMED)
def test_states_of_version_1(tmp_path, name):
    stored = golden("states-1.json")[name]
    loader = ss.Loader(RESUMED[name](corpus(tmp_path)), workers=0)
    loader.load_state_dict(stored["state"])
    assert summary([plain(b["ids"]) for b in islice(loader, 20)])["sha256"] == stored["then"]


@pytest.mark.parametrize("name", ON_RANKS)
def test_states_of_version_1_on_3_ranks(tmp_path, monkeypatch, name):
    """Also through a state of today, which must stay in the old order."""
    ds, stored = on_ranks(name, tmp_path, monkeypatch), golden("states-1-on-3-ranks.json")[name]
    for rank, (state, then) in enumerate(stored):
        first, second = (rank_of_3(ds, rank) for _ in range(2))
        first.load_state_dict([state for state, _ in stored] if rank else state)
        steps = following(first, 7)
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert summary(steps + following(second, 143))["sha256"] == then


def test_a_stream_of_version_1_stays_on_its_own_ranks(tmp_path, monkeypatch):
    loader = ss.Loader(on_ranks("stream", tmp_path, monkeypatch), rank=0, world_size=1)
    with pytest.raises(ss.UsageError, match="only on its own 3 ranks"):
        loader.load_state_dict([s for s, _ in golden("states-1-on-3-ranks.json")["stream"]])


@pytest.mark.parametrize("name", [name for name in ON_RANKS if "corrected" not in name])
def test_new_runs_on_one_rank(tmp_path, monkeypatch, name):
    loader = ss.Loader(on_ranks(name, tmp_path, monkeypatch), workers=0)
    assert summary(following(loader, 150))["sha256"] == golden("orders-on-1-rank.json")[name]


def test_new_runs_of_a_known_length_on_3_ranks(tmp_path, monkeypatch):
    loader = rank_of_3(on_ranks("known", tmp_path, monkeypatch), 1)
    then = golden("states-1-on-3-ranks.json")["known"][1][1]
    assert summary(following(loader, 161)[11:])["sha256"] == then
