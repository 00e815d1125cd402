"""`axis=` for `pad`, `padded_batch` and `bucket_batch`, against `np.pad`."""

import json
from itertools import product

import numpy as np
import pytest

import shardstream as ss

AXES = [1, -1, -3, (0, 1), (2, 0), (-2, -1)]


def oracle(array, lengths, side="right", truncate="right", value=0):
    """The array and its mask, padded or cut to `lengths`, a dict by axis."""
    mask = np.ones([size if k in lengths else 1 for k, size in enumerate(array.shape)], bool)
    for axis, length in lengths.items():
        kept = np.arange(array.shape[axis])
        kept = kept[:length] if truncate == "right" else kept[-length:]
        widths = [(0, 0)] * array.ndim
        widths[axis] = (0, length - len(kept)) if side == "right" else (length - len(kept), 0)
        array = np.pad(array.take(kept, axis), widths, constant_values=value)
        mask = np.pad(mask.take(kept, axis), widths)
    return array, mask.squeeze(tuple(k for k in range(array.ndim) if k not in lengths))


def arrays_for(axis, count=9):
    rng, axes = np.random.default_rng(0), [int(k) % 3 for k in np.atleast_1d(axis)]
    shapes = [[rng.integers(0, 7) if k in axes else 2 for k in range(3)] for _ in range(count)]
    return axes, [rng.random(shape, np.float32) for shape in shapes]


def assert_same(got, due):
    np.testing.assert_array_equal(got, due, strict=True)


@pytest.mark.parametrize("axis", AXES)
def test_pad(axis):
    axes, arrays = arrays_for(axis)
    length = (3, 5) if len(axes) > 1 else 3
    for side, truncate in product(["left", "right"], repeat=2):
        options = {"side": side, "truncate": truncate, "value": -1}
        ds = ss.from_items([{"x": x} for x in arrays]).pad(length, axis=axis, mask=True, **options)
        for got, array in zip(ds, arrays, strict=True):
            padded, mask = oracle(array, dict(zip(axes, (3, 5), strict=False)), **options)
            assert_same(got["x"], padded)
            assert_same(got["x_mask"], mask)


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("bucket", [False, True])
def test_batches(axis, bucket):
    (axes, arrays), seen = arrays_for(axis, 30), []
    ds = ss.from_items([{"id": k, "x": x} for k, x in enumerate(arrays)])
    options = {"axis": {"x": axis}, "mask": True, "multiple_of": 2, "max_length": 5}
    options["truncate"] = "left"
    ds = ds.bucket_batch("x", max_tokens=40, **options) if bucket else ds.padded_batch(4, **options)
    for batch in ds:
        members = [arrays[k] for k in batch["id"]]
        longest = {k: max(x.shape[k] for x in members) for k in axes}
        lengths = {k: min(size + size % 2, 5) for k, size in longest.items()}
        padded, masks = zip(*(oracle(x, lengths, truncate="left") for x in members), strict=True)
        assert_same(batch["x"], np.stack(padded))
        assert_same(batch["x_mask"], np.stack(masks))
        assert not bucket or batch["x_mask"].size <= 40
        seen += batch["id"].tolist()
    assert sorted(seen) == list(range(30))


@pytest.mark.parametrize("kind", ["items", "jsonl", "parquet"])
def test_lists_of_lists(kind, tmp_path):
    rows = [{"x": x, "y": [1]} for x in ([[1], [2, 3, 4]], [], [[], [5], [6, 7]], [[8, 9]])]
    ds, path = ss.from_items(rows), tmp_path / f"rows.{kind}"
    if kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif kind == "parquet":
        parquet = pytest.importorskip("pyarrow.parquet")
        parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist(rows), path)
    ds = ds if kind == "items" else ss.open(path)
    due = np.zeros((4, 3, 3), np.int64)
    for k, row in enumerate(rows):
        for j, inner in enumerate(row["x"]):
            due[k, j, : len(inner)] = inner
    batch = ds.padded_batch(4, axis={"x": (0, 1)}, mask=True)[0]
    assert_same(batch["x"], due)
    assert_same(batch["x_mask"], due > 0)
    cut = ds.pad({"x": (2, 2)}, axis=(0, 1), truncate="left", side="left").batch(4)[0]["x"]
    assert cut.tolist() == [[[0, 1], [3, 4]], [[0, 0]] * 2, [[0, 5], [6, 7]], [[0, 0], [8, 9]]]
    assert ds.pad({"y": 2}, axis=-1)[0]["y"].tolist() == [1, 0]


def test_an_empty_list_takes_the_dtype_of_its_batch():
    ds = ss.from_items([[], [np.float32([1]), np.float32([2, 3])]]).padded_batch(2, axis=(0, 1))
    assert_same(ds[0], np.float32([[[0, 0], [0, 0]], [[1, 0], [2, 3]]]))


def test_the_spec():
    ds = ss.from_arrays({"x": np.zeros((4, 2, 3, 5), np.float32)})
    for padded in (
        ds.pad((7, 4), axis=(-1, 0), mask=True).batch(2),
        ds.padded_batch(2, axis=(-1, 0), multiple_of=4, max_length=(7, 9), mask=True),
    ):
        shapes = {"x": (2, 4, 3, 7), "x_mask": (2, 4, 7)}
        assert {name: field.shape for name, field in padded.spec.items()} == shapes
        assert {name: array.shape for name, array in padded[0].items()} == shapes


def test_a_stored_mask_keeps_its_zeros():
    ds = ss.from_items([{"x": np.ones((3, 2)), "m": [0, 1]}]).pad(3, axis=1, mask={"x": "m"})
    assert ds[0]["m"].tolist() == [False, True, False]
    ds = ss.from_items([{"x": [[1], [2, 3]], "m": [[1], [0, 1]]}])
    assert ds.pad(2, axis=(0, 1), mask={"x": "m"})[0]["m"].tolist() == [[1, 0], [0, 1]]


def test_cutting_any_axis_is_never_silent():
    ds = ss.from_items([[[1], [2, 3, 4]]])
    with pytest.warns(ss.ShardstreamWarning, match="cutting"):
        ds.pad(2, axis=(0, 1))[0]
    with pytest.raises(ss.ElementError, match=r"length \(2, 3\) does not fit in \(5, 2\)"):
        ds.padded_batch(1, axis=(0, 1), max_length=(5, 2), truncate=False)[0]


@pytest.mark.parametrize(
    ("value", "length", "options", "message"),
    [
        ([1], 3, {"axis": 1}, "axis=1 does not suit field 'x', which has 1 axis"),
        ([[1]], 3, {"axis": (1, -1)}, "does not suit"),
        ([[1]], 3, {"axis": (0, 0)}, "twice"),
        ([[1]], 3, {"axis": {"y": 1}}, "no field 'y'"),
        ([[1]], (3, 3), {}, "one for each"),
        ([[1], [2, 3]], 3, {"axis": 1, "mask": True}, "mask needs axis 0"),
        ([[1], [2, 3]], 3, {"axis": -2}, "axis 1, which is not padded"),
        ([[1], [[2]]], 3, {"axis": (0, 1)}, "equally deep"),
        ([["a"]], {"x": 3}, {"axis": (0, 1)}, "sequence of numbers"),
    ],
)
def test_mistakes(value, length, options, message):
    with pytest.raises(ss.ShardstreamError, match=message):
        ss.from_items([{"x": value}]).pad(length, **options)[0]
