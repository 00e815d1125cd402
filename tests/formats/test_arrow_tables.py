"""What Parquet and Arrow share: tensors, times, pandas' index, empty files and exports."""

import shutil
import struct
import subprocess
import sys
import uuid
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import shardstream as ss
from shardstream.errors import BadFileError, ShardstreamWarning
from tests.support.versions import needs

GOLDEN = Path(__file__).parents[1] / "golden" / "tables"
pytestmark = pytest.mark.filterwarnings("error:.*pandas", "ignore:.*defaults=")


@pytest.fixture(params=["parquet", "arrow"])
def write(request, tmp_path):
    def write(name="a", **columns):
        path = tmp_path / f"{name}.{request.param}"
        if request.param == "parquet":
            pq.write_table(pa.table(columns), path)
        else:
            feather.write_feather(pa.table(columns), path, "uncompressed")
        return path

    return write


@pytest.fixture
def golden(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "golden")


def exported(path):
    """The two files that `split --export` makes of a file."""
    out = path.parent / "parts"
    command = "split", path, "a=0.5", "b=rest", "--no-shuffle", "--export", "-o", out
    subprocess.run([sys.executable, "-m", "shardstream", *command], check=True)
    return [out / part / path.name for part in "ab"]


@pytest.mark.parametrize("axes", [(1, 2, 3), (2, 1, 3), (3, 1, 2)])
def test_a_tensor_keeps_its_shape(write, axes):
    stored = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=[axis - 1 for axis in axes])
    column = pa.ExtensionArray.from_storage(
        kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    )
    lists = pa.ListArray.from_arrays([0, 0, 2], column)
    chat = pa.ListArray.from_arrays([0, 1, 2], pa.StructArray.from_arrays([column], ["t"]))
    ds, values = ss.open(write(x=column, lists=lists, chat=chat)), stored.transpose(0, *axes)
    np.testing.assert_array_equal(ds.select("x").batch(2)[0]["x"], values, strict=True)
    assert ds[1]["lists"] == values.tolist()
    assert ds[1]["chat"] == [{"t": values[1].tolist()}]


def test_a_null_tensor(tmp_path):
    storage = pa.array([None, [1, 2, 3, 4]], pa.list_(pa.int8(), 4))
    column = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int8(), (2, 2)), storage)
    feather.write_feather(pa.table({"x": column}), tmp_path / "a.arrow")
    assert list(ss.open(tmp_path)) == [{"x": None}, {"x": [[1, 2], [3, 4]]}]


def test_an_exported_tensor_is_still_one(write):
    values = np.arange(16).reshape(4, 2, 2)
    path = write(x=pa.FixedShapeTensorArray.from_numpy_ndarray(values))
    read = pq.read_table if path.suffix == ".parquet" else feather.read_table
    parts = [read(part)["x"].chunk(0).to_numpy_ndarray() for part in exported(path)]
    np.testing.assert_array_equal(parts, values.reshape(2, 2, 2, 2))


def test_uuids_and_booleans_of_a_byte(write):
    key = uuid.UUID(int=5)
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([2], pa.int8()))
    (row,) = ss.open(write(key=pa.array([key.bytes], pa.uuid()), flag=flags))
    assert repr(row) == repr({"key": key, "flag": True})


@pytest.mark.parametrize("name", ["saved/data-00000-of-00001.arrow", "datasets.parquet"])
def test_arrays_of_datasets_never_reach_a_registered_class(golden, name):
    built = []

    class Registered(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, serialized):
            built.append(serialized)
            return cls(storage, kind)

    kind = "datasets.features.features.Array2DExtensionType"
    pa.register_extension_type(Registered(pa.null(), kind))
    try:
        ds = ss.open(golden / name)
        assert (repr(ds.spec["grid"]), repr(ds.spec["frames"])) == (
            "int16[2, 3]",
            "float32[?, 1, 2]",
        )
        assert ds[1] == {
            "grid": [[1, 1, 2], [3, 4, 5]],
            "frames": [[[0.5, 1]]] * 2,
            "label": 1,
            "chat": [{"role": "user"}],
        }
    finally:
        pa.unregister_extension_type(kind)
    assert not built


def test_a_folder_of_save_to_disk(golden):
    assert [row["label"] for row in ss.open(golden / "saved")] == [0, 1, 0]


TIMES = [
    (pa.timestamp("ns"), 1_000, datetime(1970, 1, 1, 0, 0, 0, 1)),
    (pa.timestamp("ns"), -1, np.datetime64("1969-12-31T23:59:59.999999999")),
    (pa.timestamp("ns", "Asia/Tokyo"), 1, np.datetime64("1970-01-01T00:00:00.000000001")),
    (pa.timestamp("ms"), 253402300800_000, np.datetime64("10000-01-01T00:00:00.000")),
    (pa.timestamp("ms", "+09:00"), 253402300799_000, np.datetime64("9999-12-31T23:59:59.000")),
    (pa.date32(), 1, date(1970, 1, 2)),
    (pa.date32(), 2932897, np.datetime64("10000-01-01")),
    (pa.time64("ns"), 2_000, time(0, 0, 0, 2)),
    (pa.time64("ns"), 2_001, np.timedelta64(2001, "ns")),
    (pa.duration("ns"), -3_000, timedelta(microseconds=-3)),
    (pa.duration("ns"), 5, np.timedelta64(5, "ns")),
    (pa.duration("s"), 2**60, np.timedelta64(2**60, "s")),
]


@needs("pyarrow", "24", "it reads a duration in a Parquet map as an integer")
def test_times_are_exact_however_they_are_nested(write):
    columns, expected = {}, {}
    for n, (kind, number, value) in enumerate(TIMES):
        inner = pa.struct({"at": pa.list_(kind), "by": pa.map_(pa.string(), kind)})
        columns[f"flat{n}"] = pa.array([number], kind)
        columns[f"deep{n}"] = pa.array(
            [[{"at": [number, None], "by": [("k", number)]}]], pa.list_(inner)
        )
        expected |= {f"flat{n}": value, f"deep{n}": [{"at": [value, None], "by": [("k", value)]}]}
    assert repr(ss.open(write(**columns))[0]) == repr(expected)


def test_a_time_keeps_its_zone(write):
    at = ss.open(write(at=pa.array([0], pa.timestamp("ns", "Asia/Tokyo"))))[0]["at"]
    assert (at, at.hour) == (datetime(1970, 1, 1, tzinfo=UTC), 9)


def int96(path, **columns):
    options = {"store_schema": False, "compression": None, "use_dictionary": False}
    pq.write_table(pa.table(columns), path, use_deprecated_int96_timestamps=True, **options)
    return path


def with_nanoseconds(path):
    """Adds 7 ns to each INT96 timestamp that is a second past midnight."""
    path.write_bytes(path.read_bytes().replace(*(struct.pack("<q", 10**9 + n) for n in (0, 7))))
    return path


@needs("pyarrow", "24", "it writes an INT96 time before 1970 wrongly")
def test_int96_has_every_year_and_every_digit(tmp_path):
    far = [datetime(9999, 12, 31), datetime(1, 1, 1)]
    at = [*far, datetime(1960, 1, 1, 0, 0, 1)]
    path = int96(tmp_path / "a.parquet", at=at, s=[{"n": 1, "all": at}] * 3)
    exact = [*far, np.datetime64("1960-01-01T00:00:01.000000007")]
    rows = [{"at": one, "s": {"n": 1, "all": exact}} for one in exact]
    assert repr(list(ss.open(with_nanoseconds(path)))) == repr(rows)


def test_int96_beside_a_dictionary_in_several_row_groups(tmp_path):
    """pyarrow ends a batch with each row group only if it reads the dictionary."""
    at = [datetime(2000 + row, 1, 1) for row in range(7)]
    kinds = pa.array(list("abcabca")).dictionary_encode()
    table = pa.table({"kind": kinds, "at": at, "all": [[one, one] for one in at]})
    path = tmp_path / "a.parquet"
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, row_group_size=3)
    assert list(ss.open(path)) == table.to_pylist()


def test_int96_that_nothing_can_hold_is_named(tmp_path):
    path = with_nanoseconds(
        int96(tmp_path / "a.parquet", at=[datetime(9999, 1, 1, 0, 0, 1)], n=[1])
    )
    with pytest.raises(BadFileError, match=r"'at'.*nanoseconds.*fields="):
        ss.open(path)[0]
    assert list(ss.open(path, fields=["n"])) == [{"n": 1}]


@pytest.mark.parametrize("at", [datetime(9999, 12, 31), datetime(2000, 1, 1, 0, 0, 1)])
def test_int96_is_exported_exactly(tmp_path, at):
    path = with_nanoseconds(int96(tmp_path / "a.parquet", at=[at, at]))
    assert [row for part in exported(path) for row in ss.open(part)] == list(ss.open(path))


@pytest.mark.parametrize("name", ["named.parquet", "named.feather"])
def test_a_named_range_index_is_a_field(golden, name):
    rows = [{"x": 5, "id": 10}, {"x": 6, "id": 12}, {"x": 7, "id": 14}]
    assert list(ss.open(golden / name)) == rows
    assert [row for part in exported(golden / name) for row in ss.open(part)] == rows
    assert ss.open(golden / name, pandas_index=False)[0] == {"x": 5}


def test_an_index_goes_on_from_section_to_section(tmp_path, monkeypatch):
    monkeypatch.setattr("shardstream.formats.arrow.SHARD_BYTES", 1000)
    note = (
        '{"index_columns": [{"kind": "range", "name": "id", "start": 0, "stop": 900, "step": 1}]}'
    )
    table = pa.table({"x": range(900)}, metadata={"pandas": note})
    feather.write_feather(table, tmp_path / "a.arrow", "uncompressed", chunksize=100)
    assert list(ss.open(tmp_path / "a.arrow")) == [{"x": n, "id": n} for n in range(900)]
    feather.write_feather(table[5:], tmp_path / "cut.arrow")
    assert ss.open(tmp_path / "cut.arrow")[0] == {"x": 5}


def test_an_unnamed_range_index_warns_until_it_is_settled(golden):
    for _ in range(2):
        with pytest.warns(ShardstreamWarning, match="pandas_index="):
            assert ss.open(golden / "unnamed.parquet")[0] == {"x": 6}
    assert ss.open(golden / "unnamed.parquet", pandas_index=False)[0] == {"x": 6}
    assert ss.open(golden / "unnamed.parquet", pandas_index=True)[2]["__index_level_0__"] == 8


def test_a_file_of_no_rows_adds_no_field(write, tmp_path):
    assert list(ss.open(write("0", other=pa.array([], pa.int8()))).spec) == ["other"]
    write("1", id=[1])
    assert list(ss.open(tmp_path).spec) == ["id"]


def test_a_released_manifest_keeps_its_fields(golden):
    ds = ss.open(golden / "released.manifest")
    assert repr(ds.spec) == "{'id': int64, 'x': object, 'extra': int8 | None}"
    assert list(ds) == [{"id": 0, "x": [[0, 1], [2, 3]]}, {"id": 1, "x": [[4, 5], [6, 7]]}]


def test_rows_of_an_odd_size_in_several_parts_and_batches(tmp_path):
    """The row groups compress into one section, and each is too large to be joined to the next."""
    numbers = np.arange(3 * 70_001) // 1000
    table = pa.table({"a": numbers.astype("u1"), "b": -numbers, "c": numbers.astype("S").tolist()})
    pq.write_table(table, tmp_path / "odd.parquet", row_group_size=70_001)
    (batch,) = ss.open(tmp_path / "odd.parquet").batch(len(table))
    assert {name: list(column) for name, column in batch.items()} == table.to_pydict()


def test_number_columns_of_every_width(write):
    rng = np.random.default_rng(0)
    columns = {f"n{k}": rng.integers(100, size=999).astype(t) for k, t in enumerate("bdeHfQ?i" * 3)}
    (batch,) = ss.open(write(**columns, id=np.arange(999))).shuffle().batch(999)
    assert list(batch) == [*columns, "id"]
    for name, column in columns.items():
        np.testing.assert_array_equal(batch[name], column[batch["id"]], strict=True)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("truncate", ["left", "right"])
def test_lists_are_padded_as_those_in_memory_are(write, side, truncate):
    tokens = [list(range(n, 2 * n)) for n in range(9)]
    datasets = ss.open(write(x=tokens)), ss.from_items([{"x": row} for row in tokens])
    options = {"value": -1, "side": side, "truncate": truncate, "mask": True}
    np.testing.assert_equal(*(ds.shuffle().pad(4, **options).batch(9)[0] for ds in datasets))
