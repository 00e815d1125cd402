import datetime
import decimal
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardstream as ss
from shardstream.errors import BadFileError
from shardstream.formats.interface import SectionData
from shardstream.formats.parquet import Parquet
from tests.support.arrow_types import LEAVES, nested

pytestmark = pytest.mark.filterwarnings("ignore:.*defaults=")


@settings(max_examples=200)
@given(st.lists(st.recursive(LEAVES, nested, max_leaves=3), min_size=1, max_size=3), st.data())
def test_rows_are_what_pyarrow_reads(columns, data):
    count = data.draw(st.integers(1, 6))
    arrays = [
        pa.array(data.draw(st.lists(values, min_size=count, max_size=count)), kind)
        for kind, values in columns
    ]
    table, sink = pa.table(arrays, ["a", "a.k", "b"][: len(arrays)]), pa.BufferOutputStream()
    pq.write_table(table, sink)
    file, format = pa.BufferReader(sink.getvalue()), Parquet()
    (section,), survey, context = format.scan(file, file.size())
    spec = format.spec(survey)
    part = SectionData(
        memoryview(b"".join(format.unpack(file, section, spec))), section, context, ""
    )
    rows = data.draw(st.lists(st.integers(0, count - 1), max_size=5))
    block = format.decode(part, np.array(rows, np.int64), spec)
    assert block.elements() == [table.to_pylist()[row] for row in rows]


def test_the_spec_follows_the_values_and_not_the_declared_schema(tmp_path):
    columns = {
        "id": pa.array([1, 2], pa.int32()),
        "score": [0.5, None],
        "tokens": [[1], [2, 3, 4]],
        "embedding": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32())),
        "words": [["a"], ["b"]],
        "meta": [{"url": "u"}, {"url": "v"}],
        "turns": [[{"role": "user"}], []],
        "price": [decimal.Decimal("1.10"), decimal.Decimal("2.20")],
        "seen": [datetime.datetime(2024, 1, 2), datetime.datetime(2024, 3, 4)],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    ds = ss.open(tmp_path)
    assert {name: repr(field) for name, field in ds.spec.items()} == {
        "id": "int32",
        "score": "float64 | None",
        "tokens": "int64[?]",
        "embedding": "float32[2]",
        "words": "str[1]",
        "meta": "{'url': str}",
        "turns": "object",
        "price": "object",
        "seen": "object",
    }
    assert ds.spec["tokens"].lengths.total == 4
    assert list(ds) == pa.table(columns).to_pylist()
    (batch,) = ds.select("embedding", "tokens").padded_batch(2)
    assert batch["tokens"].tolist() == [[1, 0, 0], [2, 3, 4]]
    assert batch["embedding"].dtype == np.float32
    assert batch["embedding"].flags.writeable


def test_files_whose_schemas_differ(tmp_path):
    tables = [
        pa.table({"n": pa.array([1], pa.int8()), "s": pa.nulls(1, pa.float64()), "mixed": [1]}),
        pa.table({"mixed": ["x"], "s": [["t"]], "n": [2**40], "new": [True]}),
    ]
    for number, table in enumerate(tables):
        pq.write_table(table, tmp_path / f"{number}.parquet")
    ds = ss.open(tmp_path)
    assert repr(ds.spec) == "{'n': int64, 's': str[?] | None, 'mixed': object, 'new': bool | None}"
    assert list(ds) == [table.to_pylist()[0] for table in tables]
    assert list(ss.open(tmp_path, fields=["new"])) == [{}, {"new": True}]


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_lists_of_integers_keep_their_values_however_few_bytes_those_need(tmp_path, dtype):
    limits, draws = np.iinfo(dtype), random.Random(0)
    edges = [2**bits + step for bits in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0)]
    edges = [edge for edge in (0, -1, limits.min, *edges) if limits.min <= edge <= limits.max]
    item = pa.from_numpy_dtype(np.dtype(dtype))
    types = {"flat": pa.list_(item), "fixed": pa.list_(item, 2), "gaps": pa.large_list(item)}
    types["nested"], rows = pa.list_(types["flat"]), []
    for number, edge in enumerate(edges):
        lists = [[edge, *draws.choices(range(100), k=size)] for size in (0, 1, 37, 70)]
        part = [
            {"flat": row, "fixed": [5, edge], "gaps": row[1:] or None, "nested": [[], row]}
            for row in lists
        ]
        pq.write_table(
            pa.Table.from_pylist(part, pa.schema(types)), tmp_path / f"{number:02}.parquet"
        )
        rows += part
    order = draws.sample(range(len(rows)), len(rows))
    assert list(ss.open(tmp_path)[order]) == [rows[at] for at in order]
    flat = ss.open(tmp_path, fields=["flat"])[order]
    (batch,) = flat.pad(40, value=9, side="left", truncate="left").batch(len(rows))
    assert batch["flat"].dtype == dtype
    assert batch["flat"].tolist() == [([9] * 40 + rows[at]["flat"])[-40:] for at in order]


def test_token_ids_take_two_bytes_each_in_the_cache(tmp_path, cache):
    ids = np.random.default_rng(0).integers(50_257, size=(1000, 100))
    pq.write_table(pa.table({"ids": list(ids)}), tmp_path / "a.parquet")
    assert [row["ids"] for row in ss.open(tmp_path / "a.parquet")] == ids.tolist()
    cached = sum(path.stat().st_size for path in cache.glob("shards-*/*"))
    assert 2 * ids.size < cached < 2.1 * ids.size


@pytest.mark.parametrize("group", [500, 1_000_000])
def test_shuffled_rows_of_many_sections_and_of_one_huge_group(tmp_path, group):
    values = np.random.default_rng(0).integers(2**60, size=(12_000, 128))
    lists = pa.FixedSizeListArray.from_arrays(values.ravel(), 128)
    table = pa.table({"id": np.arange(len(values)), "values": lists})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=group)
    (batch,) = ss.open(tmp_path).shuffle().batch(len(values))
    assert sorted(batch["id"]) == list(range(len(values)))
    np.testing.assert_array_equal(batch["values"], values[batch["id"]])


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-20], lambda data: data.replace(b"needle", b"noodle", 1)]
)
def test_damage_is_found_at_indexing(tmp_path, damage):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"s": ["needle"]}), path, compression=None, write_page_checksum=True)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BadFileError, match=r"a\.parquet.*cut short, damaged"):
        ss.open(path)


def test_a_footer_with_a_wrong_column_type_does_not_end_the_process(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"s": [b"text"]}), path, store_schema=False)
    # In the footer's schema, BYTE_ARRAY becomes BOOLEAN.
    path.write_bytes(path.read_bytes().replace(b"\x15\x0c\x25\x02\x18", b"\x15\x00\x25\x02\x18"))
    with pytest.raises(BadFileError, match="damaged"):
        ss.open(path)
