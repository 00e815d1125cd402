"""Parquet and Megatron's format, as their own libraries read what `write` made."""

import datetime
import decimal
import importlib.util
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardstream as ss
from shardstream.export import parquet_files
from shardstream.passes import part_plans, part_tasks
from tests.support.plain import plain
from tests.support.scripts import run

pytestmark = pytest.mark.filterwarnings("ignore:.*null or absent in some records")


@pytest.fixture(autouse=True)
def few_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(part_plans, "_FUNCTION_PARTS", 3)


def in_parts(elements, format, **options):
    return (
        ss.from_items(elements).map(lambda e: e).write("out", format=format, workers=0, **options)
    )


def row(n):
    return {
        "id": n,
        "text": "é" * n,
        "raw": bytes([n]),
        "ids": np.arange(n, dtype=np.uint16),
        "grid": np.full((2, n % 3), n, np.float32),
        "weight": np.float32(n) / 2,
        "meta": {"tags": ["a"] * (n % 2), "late": n if n > 7 else None},
        "day": datetime.date(2020, 1, n + 1),
        "price": decimal.Decimal(n * n) / 4,
    }


def as_lists(element):
    return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in element.items()}


@pytest.mark.parametrize(
    ("compression", "codec"), [("auto", "ZSTD"), ("gzip", "GZIP"), (None, "UNCOMPRESSED")]
)
def test_pyarrow_reads_the_values_and_their_types(tmp_path, compression, codec):
    rows = list(map(row, range(12)))
    written = in_parts(rows, "parquet", compression=compression)
    files = sorted(tmp_path.glob("out/*.parquet"))
    table = pq.read_table("out")
    assert table.to_pylist() == list(map(as_lists, rows)) == list(map(as_lists, written))
    assert table["ids"].type.value_type == pa.uint16()
    assert table["weight"].type == table["grid"].type.value_type.value_type == pa.float32()
    assert [pq.read_schema(file) for file in files] == [table.schema] * 3
    assert pq.read_metadata(files[0]).row_group(0).column(0).compression == codec


def test_pyarrow_opens_the_folder_itself(cache):
    in_parts([{"n": n} for n in range(12)], "parquet")
    assert pq.read_table("out")["n"].to_pylist() == [*range(12)]
    assert len(ss.open("out")) == 12
    assert not list(cache.rglob("*.manifest"))


@pytest.mark.parametrize("parts", [1, 4])
def test_types_widen_within_a_file_and_between_files(tmp_path, monkeypatch, parts):
    monkeypatch.setattr(part_plans, "_FUNCTION_PARTS", parts)
    monkeypatch.setattr(part_tasks, "CHUNK_BYTES", 1)
    monkeypatch.setattr(parquet_files, "_ROW_GROUP_BYTES", 1)
    in_parts(
        [
            {"x": None, "items": []},
            {"x": 1, "items": [{"a": 1}, None]},
            {"x": 2.5, "items": None},
            {"items": [{"b": "b"}], "more": True},
        ],
        "parquet",
    )
    files = sorted(tmp_path.glob("out/*.parquet"))
    assert len(files) == parts
    assert [row for file in files for row in pq.read_table(file).to_pylist()] == [
        {"x": None, "items": [], "more": None},
        {"x": 1, "items": [{"a": 1, "b": None}, None], "more": None},
        {"x": 2.5, "items": None, "more": None},
        {"x": None, "items": [{"a": None, "b": "b"}], "more": True},
    ]


def test_columns_are_written_without_a_function(tmp_path):
    rows = [{"ids": [n] * n, "pair": [n, 0.5], "s": str(n) if n else None} for n in range(9)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ss.open("a.jsonl").write("out", format="parquet")
    assert pq.read_table("out/part-000000.parquet").to_pylist() == rows


NOON = datetime.datetime(2020, 1, 1, 12)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(
    "values",
    [
        ("a", b"a"),
        (1, "1"),
        (True, 2),
        (NOON.date(), NOON),
        (NOON, NOON.replace(tzinfo=datetime.UTC)),
        (NOON.time(), NOON.time().replace(tzinfo=datetime.UTC)),
        (np.timedelta64(1, "ns"), 5),
        (2**53 + 1, 0.5),
        (np.array(2**53 + 1), np.array(0.5)),
        ([1], 1),
        (1, 2**70),
        ([1], {1}),
        ({"a": 1}, {1: 1}),
        (np.ones(1), np.ones(1, complex)),
    ],
    ids=repr,
)
def test_parquet_refuses_what_it_would_change(tmp_path, monkeypatch, values, parts):
    monkeypatch.setattr(part_plans, "_FUNCTION_PARTS", parts)
    with pytest.raises(ss.ElementError, match="cannot be written as parquet"):
        in_parts([{"x": value} for value in values], "parquet")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("parts", [1, 3])
def test_parquet_keeps_the_nanoseconds_of_pandas_times(monkeypatch, parts):
    pd = pytest.importorskip("pandas")
    monkeypatch.setattr(part_plans, "_FUNCTION_PARTS", parts)
    ticks = [1000, 1001, 2000]
    rows = [
        {"at": pd.Timestamp(n), "zoned": pd.Timestamp(n, tz="Asia/Tokyo"), "took": pd.Timedelta(n)}
        for n in ticks
    ]
    in_parts(rows, "parquet")
    table = pq.read_table("out")
    assert table.schema.types == [
        pa.timestamp("ns"),
        pa.timestamp("ns", "Asia/Tokyo"),
        pa.duration("ns"),
    ]
    assert [column.cast(pa.int64()).to_pylist() for column in table.columns] == [ticks] * 3
    with pytest.raises(ss.ElementError, match="cannot be written as parquet"):
        in_parts([{"at": rows[0]["at"]}, {"at": rows[0]["zoned"]}], "parquet")


@pytest.mark.filterwarnings("ignore:.*defaults=")
def test_parquet_takes_the_missing_values_and_dates_of_pandas_and_numpy():
    pd = pytest.importorskip("pandas")
    noon = datetime.datetime(2020, 1, 2, 12, 30)
    rows = [
        {"at": pd.Timestamp(noon), "n": pd.NA, "day": np.datetime64(noon, "D")},
        {
            "at": pd.NaT,
            "n": 1,
            "day": np.datetime64("NaT", "D"),
            "minute": np.datetime64(noon, "m"),
        },
    ]
    ss.from_items(rows).write("out", format="parquet")
    assert pq.read_table("out").to_pydict() == {
        "at": [noon, None],
        "n": [None, 1],
        "day": [noon.date(), None],
        "minute": [None, noon],
    }


@pytest.mark.filterwarnings("ignore:.*defaults=")
@pytest.mark.parametrize("unit", ["W", "2D", "D", "h", "15m", "10s", "100ms", "us"])
def test_parquet_keeps_numpys_times_of_any_unit(unit):
    at, took = np.datetime64(1000, unit), np.timedelta64(3, unit)
    rows = [{"at": at, "took": took, "all": np.array([at])}, {"at": np.datetime64("NaT")}]
    ss.from_items(rows).write("out", format="parquet")
    assert pq.read_table("out").to_pydict() == {
        "at": [at.item(), None],
        "took": [took.item(), None],
        "all": [[at.item()], None],
    }


def test_parquet_needs_dicts():
    with pytest.raises(ss.ElementError, match="not a dict") as caught:
        in_parts([{"a": 1}] * 7 + [5], "parquet")
    assert "7" in caught.value.__notes__[0]


def documents(index):
    """Reads a pair of files as Megatron's documentation lays them out."""
    data = index.read_bytes()
    magic, version, code, count, bounds = struct.unpack_from("<9sQBQQ", data)
    assert (magic, version, bounds) == (b"MMIDIDX\0\0", 1, count + 1)
    dtype = {4: np.int32, 5: np.int64, 8: np.uint16}[code]
    tables = struct.unpack(f"<{count}i{count}q{bounds}q", data[34:])
    assert tables[2 * count :] == tuple(range(bounds))
    tokens = index.with_suffix(".bin").read_bytes()
    return [np.frombuffer(tokens, dtype, tables[n], tables[count + n]) for n in range(count)]


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        (lambda ids: np.uint16(ids), np.uint16),
        (lambda ids: {"ids": np.int32(ids)}, np.int32),
        (lambda ids: np.uint16(ids) if ids else [], np.uint16),
        (lambda ids: {"ids": ids}, np.int64),
    ],
)
def test_megatron_keeps_the_tokens_and_their_dtype(tmp_path, element, dtype):
    ids = [[]] * 3 + [list(range(60_000, 60_000 + n % 4)) for n in range(6)]
    written = in_parts(list(map(element, ids)), "megatron")
    read = [one for index in sorted(tmp_path.glob("out/*.idx")) for one in documents(index)]
    expected = [np.array(one, dtype) for one in ids]
    assert plain(read) == plain(expected) == plain(list(written)) == plain(list(ss.open("out")))


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        ([{"a": [1], "b": [1]}], "2 fields"),
        ([np.uint32([1])], "uint32"),
        ([[0.5]], "float64"),
        (["text"], "not a flat sequence"),
        ([np.int32([[1]])], "not a flat sequence"),
        ([{"a": [1]}, {"a": None}], "not a flat sequence"),
        ([np.uint16([1]), np.int32([1])], "some tokens are uint16 and some int32"),
    ],
)
def test_megatron_refuses_anything_else(elements, message):
    with pytest.raises(ss.ElementError, match=message):
        in_parts(elements, "megatron")


def test_megatron_has_no_compression():
    with pytest.raises(ss.UsageError, match="compressed"):
        in_parts([[1]], "megatron", compression="zstd")


@pytest.mark.parametrize("format", ["parquet", "megatron", "msgpack"])
@pytest.mark.parametrize("kept", [0, 1])
def test_a_part_with_no_elements_has_no_file(tmp_path, caplog, format, kept):
    ds = ss.from_items([{"a": [n]} for n in range(9)]).filter(lambda e: e["a"][0] > 8 - kept)
    for _ in range(2):
        assert len(ds.write("out", format=format, workers=0)) == kept
    assert {path.name[:11] for path in tmp_path.glob("out/part-*")} == {"part-000000"}
    assert not caplog.text


PEERS = {
    "datasets": """
        import datasets
        rows = datasets.load_dataset("out", split="train", cache_dir="hf")
        assert rows.features["ids"].feature.dtype == "uint16"
        print([row["ids"] for row in rows])
        """,
    "megatron": """
        import glob
        from megatron.core.datasets.indexed_dataset import IndexedDataset
        pairs = [IndexedDataset(path[:-4]) for path in sorted(glob.glob("out/*.idx"))]
        assert all(pair[0].dtype == np.uint16 for pair in pairs)
        assert all(list(pair.document_indices) == [*range(len(pair) + 1)] for pair in pairs)
        print([pair[n].tolist() for pair in pairs for n in range(len(pair))])
        """,
}


@pytest.mark.parametrize(("peer", "format"), [("datasets", "parquet"), ("megatron", "megatron")])
def test_other_readers_give_the_same_values(tmp_path, monkeypatch, peer, format):
    if not importlib.util.find_spec(peer):
        pytest.skip(f"{peer} is not installed")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    ids = [list(range(65_000, 65_000 + n % 5)) for n in range(30)]
    in_parts([{"ids": np.uint16(one)} for one in ids], format)
    done = run(tmp_path, PEERS[peer])
    assert done.stdout == f"{ids}\n", done.stderr
