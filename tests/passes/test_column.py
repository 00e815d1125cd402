"""`column` gives one array, in the order that a mask goes by."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardstream as ss

pytestmark = pytest.mark.filterwarnings("ignore:.gap.. null or absent")

ROWS = [
    {"n": n, "name": f"é{n}", "pair": [n, 0.5], "ids": [1] * (n % 3), "meta": {"odd": n % 2 == 1}}
    | {"gap": n if n % 7 else None}
    for n in range(60)
]


@pytest.fixture(params=["files", "items"])
def ds(request, tmp_path):
    for part in range(3):
        lines = map(json.dumps, ROWS[20 * part : 20 * part + 20])
        (tmp_path / f"{part}.jsonl").write_text("\n".join(lines))
    return ss.open(tmp_path) if request.param == "files" else ss.from_items(ROWS)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("n", int), ("pair", float), ("name", object), ("ids", object), ("gap", object)],
)
def test_a_field_is_one_array(ds, name, dtype):
    column = ds.column(name, workers=0)
    assert (column.dtype, column.tolist()) == (dtype, [row[name] for row in ROWS])


def test_functions_nested_fields_and_streams(ds):
    odd = ds.column("meta.odd", workers=0)
    assert (odd.dtype, odd.tolist()) == (bool, [False, True] * 30)
    assert ds.filter(lambda e: e["n"] > 57).column("n", workers=0).tolist() == [58, 59]
    assert ds.column(lambda e: -e["n"], workers=2).tolist() == list(range(0, -60, -1))
    assert ds.take(0).column("n", workers=0).shape == (0,)
    with ThreadPoolExecutor(2) as executor:
        assert ds.column("n", executor=executor).tolist() == list(range(60))


@pytest.mark.filterwarnings("error")
def test_the_order_is_that_of_a_mask_even_where_pinning_changes_it(tmp_path, monkeypatch):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    for part in range(20):
        table = pa.table({"n": range(20 * part, 20 * part + 20), "text": ["x" * 2000] * 20})
        parquet.write_table(table, tmp_path / f"{part:02}.parquet")
    monkeypatch.setattr("shardstream.order.lanes.WINDOW_BYTES", 200_000)
    ds = ss.open(tmp_path).shuffle()
    with pytest.warns(ss.ShardstreamWarning, match="Work them out with column"):
        ds.sample([row["n"] < 3 for row in ds])
    column = ds.column("n", workers=0)
    assert column.tolist() != [row["n"] for row in ds]
    assert sorted(row["n"] for row in ds[column < 9]) == list(range(9))
    assert {row["n"] for row in ds.sample(column < 3)} == {0, 1, 2}


def test_a_shuffled_stream_has_the_order_that_iterating_gives(ds, monkeypatch):
    monkeypatch.setattr("shardstream.engine.streams.regrouping.SHUFFLE_BYTES", 300)
    stream = ds.filter(lambda row: row["n"] % 5).select("n", "name", "pair").shuffle()
    for part in stream, stream.take(9):
        assert part.column("n", workers=0).tolist() == [row["n"] for row in part]


def test_mistakes_are_named(ds):
    with pytest.raises(ss.UnknownFieldError, match="nmae"):
        ds.column("nmae", workers=0)
    with pytest.raises(ss.UsageError, match="one field"):
        ds.column(["n", "name"])
    with pytest.raises(ss.UnknownLengthError, match="endless"):
        ds.repeat().column("n")


def test_a_function_may_fill_one_buffer_again_and_again():
    buffer = np.zeros(1)
    column = ss.from_items(range(3)).column(lambda n: buffer.fill(n) or buffer, workers=0)
    assert column.tolist() == [[0], [1], [2]]
