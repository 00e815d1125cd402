"""Our own reader of Parquet's pages, against pyarrow. `tools/fuzzers/parquet.py` has more."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardstream as ss
from shardstream.formats import parquet, parquet_pages

pytestmark = pytest.mark.filterwarnings("ignore:.*defaults=")


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(parquet_pages, "MIN_CHUNK_BYTES", 0)


def usual(rows):
    rng = np.random.default_rng(0)
    tokens = [rng.integers(0, 60_000, n % 90).tolist() for n in range(rows)]
    return pa.table(
        {
            "id": range(rows),
            "text": [f"{n}é" * (n % 40) for n in range(rows)],
            "tokens": pa.array(tokens, pa.list_(pa.uint16())),
            "score": rng.random(rows, np.float32),
            "words": [["a", "bc"][: n % 3] for n in range(rows)],
        }
    )


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_usual_columns_never_reach_pyarrow(tmp_path, monkeypatch, compression, version):
    monkeypatch.delattr(parquet, "_batches")
    table, path = usual(2500), tmp_path / "a.parquet"
    options = {"data_page_size": 999, "dictionary_pagesize_limit": 9999, "write_batch_size": 100}
    pq.write_table(table, path, 1000, compression=compression, data_page_version=version, **options)
    assert sorted(ss.open(path).shuffle(), key=lambda row: row["id"]) == table.to_pylist()


@pytest.mark.parametrize(
    "values", [[1, 2, 3, None], [[1], [], [2], None], [[1], [], [2], [None]], ["a", "", "b", None]]
)
def test_a_null_in_a_later_row_group_is_found_without_statistics(tmp_path, values):
    pq.write_table(pa.table({"x": values}), tmp_path / "a.parquet", 2, write_statistics=False)
    assert [row["x"] for row in ss.open(tmp_path)] == values


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lz4"},
        {"use_dictionary": False, "column_encoding": {"id": "DELTA_BINARY_PACKED"}},
        {"use_dictionary": False, "column_encoding": {"score": "BYTE_STREAM_SPLIT"}},
        {"use_dictionary": False, "column_encoding": {"text": "DELTA_LENGTH_BYTE_ARRAY"}},
    ],
)
def test_other_encodings_are_left_to_pyarrow(tmp_path, options):
    pq.write_table(usual(50), tmp_path / "a.parquet", **options)
    assert list(ss.open(tmp_path)) == usual(50).to_pylist()


def test_a_row_group_that_decodes_past_the_limit_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_pages, "MAX_GROUP_BYTES", 50_000)
    table = pa.table({"text": ["a" * 1000] * 100})
    pq.write_table(table, tmp_path / "a.parquet")
    assert list(ss.open(tmp_path)) == table.to_pylist()


def damaged(path, column, old, new, **options):
    pq.write_table(pa.table({"x": column}), path, compression=None, **options)
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new, 1))
    return path


def test_a_code_outside_the_dictionary_is_named_when_it_is_read(tmp_path):
    # The codes 0, 1, 2, 0 have two bits each. The last becomes 3.
    path = damaged(tmp_path / "a.parquet", [5, 6, 7, 5], b"\x02\x03\x24", b"\x02\x03\xe4")
    ds = ss.open(path)
    with pytest.raises(ss.ShardstreamError, match=r"a\.parquet.*damaged"):
        ds[0]


def test_bad_text_and_a_bad_checksum_are_named_at_indexing(tmp_path):
    with pytest.raises(ss.BadFileError, match=r"a\.parquet.*damaged"):
        ss.open(damaged(tmp_path / "a.parquet", ["needle"], b"needle", b"n\xffedle"))
    with pytest.raises(ss.BadFileError, match=r"b\.parquet.*damaged"):
        ss.open(
            damaged(tmp_path / "b.parquet", [0x414141], b"AAA", b"ABA", write_page_checksum=True)
        )
