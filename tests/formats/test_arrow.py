import gzip
import io
import os
import shutil
import struct
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather

import shardstream as ss
from shardstream.dataset import stage_of
from shardstream.errors import BadFileError, ShardstreamError, StaleManifestError
from shardstream.formats import arrow, arrow_arrays
from tests.support.arrow_types import LEAVES, nested
from tests.support.servers import s3  # noqa: F401
from tools.fuzzers.arrow import rows_of

pytestmark = pytest.mark.filterwarnings("ignore:.*defaults=")
WRITERS = pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])


def ipc(batches, new=pa.ipc.new_stream, **options):
    out = io.BytesIO()
    with new(out, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return out.getvalue()


def saved(path, data):
    path.write_bytes(data)
    return path


def documents(count):
    ids = range(count)
    texts, tokens = [f"{n}" * (n % 50) for n in ids], [[n] * (n % 7) for n in ids]
    return pa.table({"id": ids, "text": texts, "tokens": tokens})


def shuffled_by_id(ds):
    return sorted(ds.shuffle(), key=lambda row: row["id"])


def unpacked(cache):
    return [path for path in cache.glob("shards*/**/*") if len(path.name) > 20]


@settings(max_examples=100)
@given(st.lists(st.recursive(LEAVES, nested, max_leaves=3), min_size=1, max_size=3), st.data())
def test_rows_are_what_pyarrow_reads(columns, data):
    count = data.draw(st.integers(1, 9))
    arrays = [
        pa.array(data.draw(st.lists(values, min_size=count, max_size=count)), kind)
        for kind, values in columns
    ]
    table = pa.table(arrays, ["a", "a.k", "b"][: len(arrays)])
    stored = ipc(
        table.to_batches(data.draw(st.integers(1, 9))),
        data.draw(st.sampled_from([pa.ipc.new_file, pa.ipc.new_stream])),
        compression=data.draw(st.sampled_from([None, None, "lz4"])),
        use_legacy_format=data.draw(st.booleans()),
    )
    assert rows_of(stored, arrow.Arrow().scan(io.BytesIO(stored), len(stored))) == table.to_pylist()


@WRITERS
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_many_sections_and_only_plain_ones_in_place(tmp_path, cache, monkeypatch, new, compression):
    monkeypatch.setattr(arrow, "SHARD_BYTES", 50_000)
    table = documents(3000)
    ds = ss.open(
        saved(tmp_path / "a.arrow", ipc(table.to_batches(170), new, compression=compression))
    )
    assert shuffled_by_id(ds) == table.to_pylist()
    assert len(unpacked(cache)) > 1 if compression else not unpacked(cache)
    assert list(ds.select("tokens")) == table.select(["tokens"]).to_pylist()


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_huge_record_batch(tmp_path, monkeypatch, compression):
    monkeypatch.setattr(arrow_arrays, "BATCH_BYTES", 5000)
    table = documents(3000)
    path = saved(tmp_path / "a.ipc", ipc(table.to_batches(), compression=compression))
    assert shuffled_by_id(ss.open(path)) == table.to_pylist()


def test_batches_of_one_row_and_of_none(tmp_path):
    table = documents(300)
    batches = [part for batch in table.to_batches(1) for part in (batch, batch.slice(0, 0))]
    assert shuffled_by_id(ss.open(saved(tmp_path / "a.arrow", ipc(batches)))) == table.to_pylist()


@pytest.mark.parametrize(
    ("new", "deltas"),
    [(pa.ipc.new_file, True), (pa.ipc.new_stream, True), (pa.ipc.new_stream, False)],
)
def test_dictionaries_that_grow_or_are_replaced(tmp_path, monkeypatch, new, deltas):
    monkeypatch.setattr(arrow, "SHARD_BYTES", 2000)
    batches = []
    for n in range(12):
        words = [f"w{k}" for k in range(n // 3 + 1)] if deltas else [f"r{n // 3}"]
        column = pa.DictionaryArray.from_arrays([len(words) - 1, 0, None] * 30, words)
        lists = pa.ListArray.from_arrays(range(91), column)
        batches.append(pa.record_batch({"id": range(90 * n, 90 * n + 90), "w": column, "l": lists}))
    path = saved(tmp_path / "a.arrow", ipc(batches, new, emit_dictionary_deltas=deltas))
    assert shuffled_by_id(ss.open(path)) == [row for batch in batches for row in batch.to_pylist()]


def test_a_dictionary_that_changes_outside_the_section_is_noticed(tmp_path):
    batch = pa.record_batch({"w": pa.array(["needle"]).dictionary_encode()})
    path = saved(tmp_path / "a.arrow", ipc([batch], pa.ipc.new_file))
    ds, times = ss.open(path), path.stat()
    path.write_bytes(path.read_bytes().replace(b"needle", b"noodle"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(StaleManifestError):
        ds[0]


def test_views_runs_unions_and_maps(tmp_path):
    members = [pa.array([1, 2, 3]), pa.array([7, 8, 9], pa.timestamp("s"))]
    batch = pa.record_batch(
        {
            "id": range(3),
            "view": pa.array(["a" * 20, None, "c"], pa.string_view()),
            "views": pa.array(
                [[{"k": "a"}], [], None], pa.list_(pa.struct({"k": pa.string_view()}))
            ),
            "list_view": pa.array([[1], None, [2, 3]], pa.list_view(pa.date32())),
            "runs": pa.RunEndEncodedArray.from_arrays([2, 3], ["x", None]),
            "union": pa.UnionArray.from_sparse(pa.array([0, 1, 0], pa.int8()), members),
            "map": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.duration("s"))),
        }
    )
    assert shuffled_by_id(ss.open(saved(tmp_path / "a.arrow", ipc([batch])))) == batch.to_pylist()


def test_files_whose_types_differ(tmp_path):
    batches = [
        pa.record_batch({"n": pa.array([[1]], pa.list_(pa.int8())), "s": ["a"], "o": [1]}),
        pa.record_batch({"n": [[2**40, 3]], "s": pa.array(["b"], pa.large_string()), "o": ["x"]}),
        pa.record_batch({"n": [[]], "s": [None]}),
    ]
    for number, batch in enumerate(batches):
        saved(tmp_path / f"{number}.arrow", ipc([batch]))
    assert list(ss.open(tmp_path)) == [batch.to_pylist()[0] for batch in batches]


def test_feather_and_a_gzipped_file_on_ranks_with_workers(tmp_path):
    table = documents(400)
    feather.write_feather(table[:200], tmp_path / "0.feather")
    saved(tmp_path / "1.arrow.gz", gzip.compress(ipc(table[200:].to_batches())))
    rows = []
    for rank in range(2):
        with ss.Loader(ss.open(tmp_path).shuffle(), workers=2, rank=rank, world_size=2) as loader:
            rows += loader
    assert sorted(rows, key=lambda row: row["id"]) == table.to_pylist()


@WRITERS
def test_a_file_cut_anywhere_is_refused(new):
    data = ipc(documents(4).to_batches(2), new)
    for size in range(len(data)):
        with pytest.raises(BadFileError, match="cut short"):
            arrow.Arrow().scan(io.BytesIO(data[:size]), size)


def test_joined_streams_and_old_feather_are_refused(tmp_path):
    with pytest.raises(BadFileError, match=r"a\.arrow.*goes on after the end"):
        ss.open(saved(tmp_path / "a.arrow", ipc(documents(4).to_batches()) * 2))
    with pytest.raises(BadFileError, match="version 1"):
        ss.open(saved(tmp_path / "b.feather", b"FEA1" + bytes(40)))


def test_an_offset_that_goes_bad_after_indexing_is_not_followed(tmp_path):
    path = saved(tmp_path / "a.arrow", ipc([pa.record_batch({"s": ["a" * 77, "b", "c"]})]))
    ds, times = ss.open(path), path.stat()
    path.write_bytes(path.read_bytes().replace(struct.pack("<2i", 77, 78), b"\xff\xff\xff\x7f" * 2))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(ShardstreamError, match="changed"):
        ds[0]


CAPPED = """
import resource, sys
import pyarrow.compute, shardstream as ss
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in sys.argv[1:]:
    try:
        ss.open(path)
    except ss.BadFileError:
        print("refused")
"""


@pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""),
    reason="the sanitizer reserves its memory in advance",
)
def test_false_sizes_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    zeros = pa.record_batch({"n": np.zeros(7777, np.int8)})
    nulls = pa.record_batch({"n": pa.nulls(7777)})
    true, false = struct.pack("<q", 7777), struct.pack("<q", 1 << 40)
    files = [
        ipc([zeros], compression="zstd").replace(true + b"\x28\xb5", false + b"\x28\xb5"),
        ipc([zeros]).replace(true, false),
        ipc([nulls]).replace(true, false),
        b"\xff\xff\xff\xff\xff\xff\xff\x7f" + bytes(99),
    ]
    paths = [saved(tmp_path / f"{number}.arrow", data) for number, data in enumerate(files)]
    done = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True)
    assert done.stdout == "refused\n" * 4, done.stderr


def two_files(folder, table):
    """One that is read in place, and one that is unpacked."""
    saved(folder / "0.arrow", ipc(table[:300].to_batches(100)))
    saved(folder / "1.arrow", ipc(table[300:].to_batches(100), pa.ipc.new_file, compression="lz4"))


def test_a_bucket(s3):  # noqa: F811
    two_files(s3.folder, table := documents(600))
    ds = ss.open(s3.url, storage_options=s3.storage_options)
    with ss.Loader(ds.shuffle(), workers=1) as loader:
        assert sorted(loader, key=lambda row: row["id"]) == table.to_pylist()


def test_resuming_on_more_ranks(tmp_path):
    two_files(tmp_path, table := documents(600))
    with ss.Loader(ss.open(tmp_path).shuffle(), workers=0) as loader:
        rows, state = list(islice(loader, 250)), loader.state_dict()
    for rank in range(2):
        with ss.Loader(ss.open(tmp_path).shuffle(), workers=0, rank=rank, world_size=2) as loader:
            loader.load_state_dict(state)
            rows += loader
    assert sorted(rows, key=lambda row: row["id"]) == table.to_pylist()


def test_a_saved_dataset_dict_is_read_in_place_with_no_fetcher(tmp_path):
    folder = Path(__file__).parents[1] / "golden" / "folders" / "saved"
    folder = shutil.copytree(folder, tmp_path / "saved")
    for split in ("train", "held_out"):
        files = sorted((folder / split).glob("*.arrow"))
        table = pa.concat_tables(pa.ipc.open_stream(path.read_bytes()).read_all() for path in files)
        ds = ss.open(folder, split=split)
        assert list(ds) == table.to_pylist()
        assert not stage_of(ds, "test").reader.needs_fetching


@pytest.mark.parametrize(("dtype", "compression"), [("i4", None), ("i8", "lz4")])
def test_one_file_that_must_be_unpacked_needs_a_fetcher(tmp_path, dtype, compression):
    saved(tmp_path / "0.arrow", ipc([pa.record_batch({"n": [1]})]))
    batch = pa.record_batch({"n": np.array([2], dtype)})
    saved(tmp_path / "1.arrow", ipc([batch], compression=compression))
    assert stage_of(ds := ss.open(tmp_path), "test").reader.needs_fetching
    assert ds.batch(2)[0]["n"].tolist() == [1, 2]
