"""`sliding` gives the windows that NumPy and pandas do."""

import json

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import shardstream as ss

STORES = np.repeat(list("dacbe"), [9, 2, 4, 1, 14])


@pytest.mark.parametrize(("size", "step"), [(1, 1), (4, 1), (4, 3), (2, 5), (11, 2)])
def test_windows_are_those_of_numpy(size, step):
    values = np.arange(22, dtype=np.float32).reshape(11, 2)
    expected = sliding_window_view(values, size, axis=0)[::step].swapaxes(1, 2)
    ds = ss.from_arrays(values).sliding(size, step)
    assert (len(ds), ds.spec.shape) == (len(expected), (size, 2))
    np.testing.assert_array_equal(ds.batch(99, ragged=True)[0], expected, strict=True)
    np.testing.assert_array_equal(list(ds[[-1, 0, -1]]), expected[[-1, 0, -1]])


@pytest.mark.parametrize("by", ["store", ["store"], lambda row: row["store"]])
@pytest.mark.parametrize("step", [1, 3])
def test_windows_by_key_are_those_of_pandas(by, step):
    frame = pytest.importorskip("pandas").DataFrame({"store": STORES, "sold": np.arange(30)})
    expected = [
        ([store] * 4, window.tolist())
        for store, rows in frame.groupby("store", sort=False)
        for window in list(rows["sold"].rolling(4))[3::step]
    ]
    ds = ss.from_arrays(frame).sliding(4, step, by=by, workers=0)
    assert [(window["store"], window["sold"].tolist()) for window in ds] == expected


def test_a_shuffle_in_lanes_gives_every_window_once(tmp_path):
    for part in range(10):
        rows = ({"store": n // 37, "n": n} for n in range(40 * part, 40 * part + 40))
        (tmp_path / f"{part}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ds = ss.open(tmp_path).sliding(5, 2, by="store", workers=0).shuffle(locality=2000)
    assert ds._stage.lanes
    with ss.Loader(ds, workers=2) as loader:
        got = sorted(window["n"].tolist() for window in loader)
    series = np.split(np.arange(400), range(37, 400, 37))
    assert got == [w for one in series for w in sliding_window_view(one, 5)[::2].tolist()]


def test_overlapping_windows_read_an_element_once_and_share_nothing():
    calls = []
    ds = ss.from_items(range(12)).map(lambda n: calls.append(n) or {"n": n, "tags": ["x"]})
    batch = ds.sliding(4)[[5, 0, 1, 5]].batch(4)[0]
    assert calls == list(range(9))
    assert len({id(tags) for window in batch["tags"] for tags in window}) == 16


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("by", [None, "n"])
def test_too_few_elements_give_no_window(count, by):
    ds = ss.from_arrays({"n": np.zeros(count)}).sliding(3, by=by, workers=0)
    assert (len(ds), list(ds.shuffle())) == (0, [])


def test_what_would_give_wrong_windows_is_refused():
    ds = ss.from_arrays({"store": list("aabba")})
    with pytest.raises(ss.UsageError, match="element 4 has the key of element 0"):
        ds.sliding(2, by="store", workers=0)
    with pytest.raises(ss.UsageError, match="out of place"):
        ds.map(dict, on_error="replace").sliding(2)
    with pytest.raises(ss.UnknownLengthError, match="counted"):
        ds.filter(bool).sliding(2)
    with pytest.raises(ss.ElementError, match="Cannot stack"):
        ss.from_items([[1], [2, 2]]).sliding(2)[0]


@pytest.mark.filterwarnings("error")
def test_a_split_that_leaks_is_refused_or_warns():
    rows = ss.from_arrays({"store": STORES})
    windows = rows.sliding(3, by="store", workers=0)
    with pytest.raises(ss.UsageError, match="leak"):
        windows.train_test_split(0.5)
    with pytest.warns(ss.ShardstreamWarning, match="overlap by 2"):
        windows.shuffle(reshuffle=False).train_test_split(0.5, shuffle=False)
    train, test = windows.train_test_split(0.5, group="store", workers=0)
    assert {w["store"][0] for w in train}.isdisjoint(w["store"][0] for w in test)
    assert [len(part) for part in rows.sliding(3, 3).train_test_split(0.5)] == [5, 5]


def test_a_state_notices_other_series():
    def loader(by):
        return ss.Loader(ss.from_items(range(10)).sliding(2, by=by, workers=0), workers=0)

    with pytest.raises(ss.ShardstreamError):
        loader(lambda n: n < 4).load_state_dict(loader(lambda n: n < 5).state_dict())


@pytest.mark.filterwarnings("error")
def test_rows_that_chance_has_thinned_or_reordered_warn():
    rows = ss.from_arrays({"store": STORES, "day": np.arange(30)})
    for broken, cause in [
        (rows.train_test_split(0.2)[0].select("day"), "a random split"),
        (rows.folds(3)[0][0], "a random split"),
        (rows.shuffle().take(20), "shuffle"),
        (rows.sample(np.ones(30)), "sample"),
    ]:
        with pytest.warns(ss.ShardstreamWarning, match=f"sliding follows {cause}"):
            broken.sliding(3)
    shuffled = rows.shuffle()
    for whole in [
        rows.train_test_split(0.2, shuffle=False)[0],
        rows.train_test_split(0.5, group="store", workers=0)[0],
        shuffled[np.argsort(shuffled.column("day", workers=0))],
    ]:
        assert (
            np.diff(whole.sliding(3, by="store", workers=0).column("day", workers=0)) == 1
        ).all()
