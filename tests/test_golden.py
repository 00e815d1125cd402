"""Orders, split members, states and counts that every later release must give and accept.

A failure here is a broken promise to users' checkpoints and splits. Do not make the file again.
"""

import hashlib
import json
import shutil
from itertools import islice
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


def test_counts_of_version_1(tmp_path):
    calls = []
    ds = corpus(tmp_path).filter(lambda element: calls.append(1) or odd(element))
    assert len(ds.counted(shutil.copy(GOLDEN / "version-1.counts", tmp_path), workers=0)) == 666
    assert len(calls) < 100
