"""Tasks are sized by the clock, so no result may depend on their size."""

import numpy as np
import pytest

import shardstream as ss
from tests.support.corpora import write_jsonl
from tests.support.plain import plain


def by_task_size(monkeypatch, result):
    found = []
    for most in 1, 7, 1 << 16:
        monkeypatch.setattr("shardstream.engine.runner._LARGEST_TASK", most)
        found.append(result())
    return found


def unlike_arrays():
    first = ss.from_arrays({"n": np.arange(700)})
    return first, ss.from_arrays({"n": np.arange(700, 2000), "more": np.zeros(1300)})


@pytest.mark.parametrize(
    "make",
    [
        lambda: ss.concat(unlike_arrays()).filter(bool).skip(1),
        lambda: ss.concat(unlike_arrays()).map(dict).filter(bool).rename({"n": "m"}).repeat(2),
        lambda: ss.concat([ss.concat(unlike_arrays()), ss.from_items([{"n": 0}]).filter(bool)]),
    ],
)
def test_the_windows_of_a_shuffle(monkeypatch, make):
    monkeypatch.setattr("shardstream.engine.streams.regrouping.SHUFFLE_BYTES", 20_000)
    first, *others = by_task_size(monkeypatch, lambda: plain(list(make().shuffle())))
    assert others == [first, first]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("between", [lambda ds: ds, lambda ds: ds.filter(bool)])
def test_the_types_of_unlike_files(monkeypatch, tmp_path, between):
    gappy = write_jsonl(tmp_path / "a.jsonl", [{"y": None}] + [{"y": 1}] * 999)
    wider = write_jsonl(tmp_path / "b.jsonl", [{"y": 1, "z": 2}] * 1000)
    ds = between(ss.concat([ss.open(gappy), ss.open(wider)])).batch(8)
    first, *others = by_task_size(monkeypatch, lambda: [type(batch["y"]) for batch in ds])
    assert others == [first, first]


def test_the_states_of_an_unknown_length(monkeypatch):
    def states():
        loader = ss.Loader(ss.from_items(range(3000)).filter(lambda n: n % 3).batch(50), workers=0)
        return [loader.state_dict() for _ in loader]

    first, *others = by_task_size(monkeypatch, states)
    assert others == [first, first]


def test_changing_a_row_of_a_chunk_does_not_change_it_for_a_later_reader(monkeypatch):
    values = np.arange(3000).reshape(250, 4, 3)
    rows = ss.from_arrays(values).unbatch()
    picked = [*range(1000), *range(500, 700), *range(3, 9), *range(1000)]

    def read_and_spoil():
        seen = []
        for row in ss.Loader(rows[picked], workers=0):
            seen.append(row.tolist())
            row[:] = -1
        return seen

    expected = np.arange(3000).reshape(-1, 3)[picked].tolist()
    assert by_task_size(monkeypatch, read_and_spoil) == [expected] * 3


@pytest.mark.parametrize(
    "views",
    [
        lambda rows: {"x": rows[..., :-1], "y": rows[..., 1:]},
        lambda rows: {"x": rows, "y": rows[:]},
    ],
)
def test_fields_that_a_function_made_of_one_array_leave_a_chunk_apart(views):
    values = np.arange(4096).reshape(512, 2, 4)
    ds = ss.from_arrays(values).filter(np.any).map_batches(views).counted(workers=0)
    seen = []
    for element in ss.Loader(ds, workers=0):
        element["x"][...] = -1
        seen.append(element["y"].tolist())
    assert seen == views(values)["y"].tolist()
