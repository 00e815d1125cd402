import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import shardstream as ss
from tests.support.plain import plain


@pytest.mark.parametrize(("size", "step"), [(4, 1), (4, 3), (2, 5), (10, 1)])
def test_windows_equal_numpys(size, step):
    signals = np.arange(60).reshape(3, 10, 2)
    ds = ss.from_arrays({"x": signals, "name": ["a", "b", "c"]}).window(size, step)
    expected = sliding_window_view(signals, size, axis=1)[:, ::step].swapaxes(2, 3)
    assert len(ds) == 3 * expected.shape[1]
    assert plain(list(ds)) == [
        {"x": x, "name": name}
        for name, xs in zip("abc", expected.tolist(), strict=True)
        for x in xs
    ]


def test_a_short_tail_is_padded_and_short_elements_are_reported():
    ds = ss.from_items([[1, 2, 3, 4], [5], []])
    assert plain(list(ds.window(3, last="pad", value=-1))) == [[1, 2, 3], [4, -1, -1], [5, -1, -1]]
    assert plain(list(ds.window(3, 1, last="pad"))) == [[1, 2, 3], [2, 3, 4], [5, 0, 0]]
    with pytest.warns(ss.ShardstreamWarning, match="shorter than 3"):
        assert plain(list(ds.window(3))) == [[1, 2, 3]]


def test_window_repeats_the_fields_that_it_does_not_cut():
    ds = ss.from_items([{"words": ["a", "b", "c"], "tags": [1]}])
    assert list(ds.window(2, 1, fields="words"))[1] == {"words": ["b", "c"], "tags": [1]}
    with pytest.raises(ValueError, match="fields="):
        list(ds.window(2))


def test_unbatch_knows_its_length_from_shapes_or_size():
    assert len(ss.from_arrays({"x": np.zeros((4, 3, 2)), "y": np.zeros((4, 3))}).unbatch()) == 12
    rows = ss.from_items([[1, 2], [3, 4], [5]])
    assert len(rows.unbatch(size=2)) == 6
    with pytest.raises(ValueError, match="size=2, but the first axis has length 1"):
        list(rows.unbatch(size=2))
    with pytest.raises(TypeError, match=r"unbatch\(\).*counted"):
        len(rows.unbatch())


def test_unbatch_undoes_batch():
    items = [{"s": "a" * n, "pair": (n, [n] * n), "o": {n}} for n in range(1, 6)]
    assert plain(list(ss.from_items(items).batch(2, ragged=True).unbatch())) == items


@pytest.mark.parametrize(
    ("element", "message"),
    [
        ({"a": [1, 2], "b": "xy"}, "'b' is of type str"),
        ({"a": [1, 2], "b": [1]}, "same first axis"),
    ],
)
def test_unbatch_refuses(element, message):
    with pytest.raises(ValueError, match=message):
        list(ss.from_items([element]).unbatch())


@pytest.mark.parametrize(
    "change",
    [
        lambda row: row.reshape(3, 4),
        lambda row: row.reshape(3, 4).T,
        lambda row: row[:6].reshape(3, 2),
        lambda row: row[::-1],
        lambda row: row.view(np.uint8).reshape(6, -1),
        lambda row: row[: 12 * (row[0] % 24 == 0)],
    ],
)
def test_unbatch_of_views_of_the_input(change):
    table = np.arange(12_000).reshape(1000, 12)
    expected = np.concatenate([change(row) for row in table])
    got = np.concatenate(list(ss.from_arrays(table).map(change).unbatch().batch(50)))
    assert got.tolist() == expected.tolist()


def test_a_batch_is_never_a_view_of_the_users_own_array():
    table = np.zeros((1000, 2, 3))
    for batch in ss.from_arrays(np.arange(1000)).map(table.__getitem__).unbatch().batch(4):
        batch += 1
    assert not table.any()
