"""DataFrames and Arrow tables give the rows that their own libraries do."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pytest

import shardstream as ss

pa = pytest.importorskip("pyarrow")

COLUMNS = {
    "n": [1, 2**60 + 1, 3],
    "gap": [1, None, 2**60 + 1],
    "flag": [True, False, True],
    "text": ["é", None, ""],
    "kind": ["a", "b", None],
    "at": [datetime(2025, 1, 1, 3), None, datetime(1960, 5, 6)],
    "zoned": [datetime(2025, 1, day, tzinfo=UTC) for day in (1, 2, 3)],
    "day": [date(2025, 1, day) for day in (1, 2, 3)],
    "span": [timedelta(hours=n) for n in range(3)],
    "price": [Decimal("1.50")] * 3,
    "ids": [[1, 2], [], None],
    "words": [["a"], ["b", "c"], []],
    "meta": [{"x": 1}, {"x": 2}, {"x": 3}],
}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.fixture(params=["arrow", "pandas", "polars"])
def frame(request):
    if request.param == "arrow":
        table = pa.table(COLUMNS | {"kind": pa.array(COLUMNS["kind"]).dictionary_encode()})
        return pa.concat_tables([table[:1], table[1:1], table[1:]])
    library = pytest.importorskip(request.param)
    if request.param == "polars":
        return library.DataFrame(COLUMNS, schema_overrides={"kind": library.Categorical})
    gap = library.array(COLUMNS["gap"], "Int64")
    return library.DataFrame(COLUMNS | {"gap": gap}).astype({"kind": "category"})


def test_rows_have_their_values(frame):
    ds = ss.from_arrays(frame)
    assert list(ds) == ROWS
    assert list(ds[[2, 0, 2]].select("ids")) == [{"ids": ROWS[k]["ids"]} for k in (2, 0, 2)]
    assert (repr(ds.spec["n"]), repr(ds.spec["kind"])) == ("int64", "str | None")
    assert list(ss.from_arrays(frame[1:])) == ROWS[1:]
    assert list(ss.from_arrays(frame[:0]).select("n")) == []
    assert list(ss.from_arrays((frame, np.arange(3)))) == list(zip(ROWS, range(3), strict=True))


def test_workers_give_the_same_rows():
    with ss.Loader(ss.from_arrays(pa.table(COLUMNS)), workers=1) as loader:
        assert list(loader) == ROWS


def test_an_index_is_a_field_unless_it_only_numbers_the_rows(pd):
    def first(frame):
        return ss.from_arrays(frame)[0]

    frame = pd.DataFrame({"a": [5, 6], "b": ["x", "y"], 0: [1, 2]})
    row = {"a": 5, "b": "x", "0": 1}
    assert first(frame) == first(frame.iloc[[0, 0]]) == row
    assert first(frame.set_index(["a", "b"])) == first(frame.set_index("a", drop=False)) == row
    assert first(frame.rename_axis("id")) == row | {"id": 0}
    assert first(pa.table(frame[["a"]].rename_axis("id"))) == {"id": 0, "a": 5}
    dated = frame.set_axis(pd.date_range("2025-01-01", periods=2))
    assert first(dated) == row | {"index": datetime(2025, 1, 1)}


def test_floats_keep_nan_and_are_copied(pd):
    frame = pd.DataFrame({"x": np.float32([1, np.nan])})
    ds = ss.from_arrays(frame)
    frame.loc[0, "x"] = 9
    np.testing.assert_array_equal(ds.batch(2)[0]["x"], np.float32([1, np.nan]), strict=True)


def test_periods_and_intervals_keep_their_meaning(pd):
    frame = pd.DataFrame({"month": pd.period_range("2025-03", periods=2, freq="M")})
    frame["coded"] = frame["month"].astype("category")
    frame["band"] = pd.cut([1, 7], [0, 5, 10])
    assert ss.from_arrays(frame)[0] == {
        "month": datetime(2025, 3, 1),
        "coded": datetime(2025, 3, 1),
        "band": {"left": 0, "right": 5},
    }


def test_nan_within_a_list_is_a_number_and_in_place_of_one_is_null(pd):
    ds = ss.from_arrays(pd.DataFrame({"x": [[np.nan, 1.0], np.nan, pd.NA]}))
    np.testing.assert_equal(list(ds), [{"x": [np.nan, 1.0]}, {"x": None}, {"x": None}])


def test_a_tensor_keeps_its_shape():
    values = np.arange(12).reshape(2, 3, 2)
    table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)})
    assert ss.from_arrays(table[1:]).column("x").tolist() == values[1:].tolist()


def test_the_objects_of_polars_are_refused():
    polars = pytest.importorskip("polars")
    with pytest.raises(ss.UsageError, match="'a' holds Python objects"):
        ss.from_arrays(polars.DataFrame({"a": polars.Series([object()], dtype=polars.Object)}))


def test_unclear_columns_are_named(pd):
    with pytest.raises(ss.UsageError, match="column 'mixed'"):
        ss.from_arrays(pd.DataFrame({"mixed": [1, "a"]}))
    with pytest.raises(ss.UsageError, match="same name"):
        ss.from_arrays(pd.DataFrame([[1, 2]], columns=["a", "a"]))
