"""Of a remote Parquet file, only the wanted columns are downloaded, and each is checked."""

import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardstream as ss
from shardstream.reading.checked_parts import joined_ranges
from tests.support import servers
from tests.support.corpora import flipped, overwrite_unnoticed, write

pa = pytest.importorskip("pyarrow")

import pyarrow.parquet as pq  # noqa: E402

from tests.support.parquet_files import documents, needed_bytes, rows_of, stored  # noqa: E402

s3, web = servers.s3, servers.web


@pytest.fixture(scope="module")
def large():
    """A file of three shards."""
    return documents(0, 18_000, 1500, write_page_index=True)


def downloading(site, manifest, fields):
    """The records, and the bytes that reading them downloads."""
    ds = ss.open(manifest, fields=fields, storage_options=site.storage_options)
    before = site.sent
    with ss.Loader(ds, workers=0) as loader:
        return list(loader), site.sent - before


@pytest.mark.parametrize("store", ["web", "s3"])
def test_indexing_and_each_selection_download_only_what_they_need(request, tmp_path, large, store):
    site, files = request.getfixturevalue(store), [large, documents(1, 2000, 2000)]
    for number, data in enumerate(files):
        write(site.folder / f"{number}.parquet", data)
    manifest = ss.index(site.url, tmp_path / "m.manifest", storage_options=site.storage_options)
    assert 1 <= site.sent / sum(map(len, files)) < 1.01
    for fields in ["id"], ["tokens", "id"], ["source", "note"], None:
        found, sent = downloading(site, manifest.path, fields)  # They all share one cache.
        assert found == rows_of(files, fields)
        assert sent <= 1.1 * needed_bytes(files, fields)
    assert downloading(site, manifest.path, ["id"])[1] < 100  # It asks only for the versions.


def test_a_file_that_the_cache_has_no_room_for_is_still_indexed(web, tmp_path, large, monkeypatch):
    write(web.folder / "a.parquet", large)
    monkeypatch.setenv("SHARDSTREAM_CACHE_SIZE", "1MB")
    remote = ss.index(f"{web.url}/a.parquet", tmp_path / "remote.manifest")
    assert web.sent > len(large)  # It could not be copied, so it was read more than once.
    assert downloading(web, remote.path, ["id"])[0] == rows_of([large], ["id"])


def test_a_changed_column_is_stale_and_the_others_still_read(web, tmp_path):
    data = documents(0, 200, 100, compression="none", use_dictionary=False)
    path = write(web.folder / "a.parquet", data)
    manifest = ss.index(web.url, tmp_path / "m.manifest")
    chunk = pq.read_metadata(path).row_group(1).column(0)
    changed = flipped(data, chunk.data_page_offset + chunk.total_compressed_size - 1)
    assert rows_of([changed], ["id"]) != rows_of([data], ["id"])  # It is still good Parquet.
    overwrite_unnoticed(path, changed)
    with pytest.raises(ss.StaleManifestError, match=r"a\.parquet has changed"):
        downloading(web, manifest.path, ["id"])
    assert downloading(web, manifest.path, ["tokens"])[0] == rows_of([data], ["tokens"])


@pytest.mark.parametrize("fields", [["a"], None])
def test_columns_that_have_swapped_names_are_stale(web, tmp_path, fields):
    """Only the footer differs, and it lies outside the first shard."""
    columns = [pa.array(range(600_000)), pa.array(range(600_000, 0, -1))]
    options = {"compression": "none", "use_dictionary": False, "row_group_size": 300_000}
    path = write(web.folder / "a.parquet", stored(pa.table(columns, ["a", "b"]), **options))
    ds = ss.open(ss.index(web.url, tmp_path / "m.manifest"), fields=fields)
    overwrite_unnoticed(path, stored(pa.table(columns, ["b", "a"]), **options))
    with pytest.raises(ss.StaleManifestError, match=r"a\.parquet has changed"):
        ds[5]


def test_a_rescan_does_not_reuse_what_was_cached_under_another_footer(web, tmp_path):
    columns = [pa.array(range(600_000)), pa.array(range(600_000, 0, -1))]
    options = {"compression": "none", "use_dictionary": False, "row_group_size": 300_000}
    path = write(web.folder / "a.parquet", stored(pa.table(columns, ["a", "b"]), **options))
    assert ss.open(ss.index(web.url, tmp_path / "m.manifest"), fields=["a"])[5] == {"a": 5}
    overwrite_unnoticed(path, stored(pa.table(columns, ["b", "a"]), **options))
    manifest = ss.index(web.url, tmp_path / "m.manifest", rescan=True)
    assert ss.open(manifest, fields=["a"])[5] == {"a": 599_995}


def by_column(rows):
    """A file of two row groups, which has both chunks of column "a" before those of "b"."""
    table = pa.table({"a": np.arange(2 * rows), "b": -np.arange(2 * rows)})
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    data = stored(table, row_group_size=rows, **plain)
    metadata = pq.read_metadata(pa.BufferReader(data))
    one, other = (metadata.row_group(n).column(1 - n).data_page_offset for n in (0, 1))
    end, footer = 2 * other - one, len(data) - 8 - metadata.serialized_size
    # In Thrift, these offsets are varints of twice their values.
    x, y = (
        bytes(2 * at >> s & 127 | 128 * (s < 21) for s in (0, 7, 14, 21)) for at in (one, other)
    )
    swapped = y.join(piece.replace(y, x) for piece in data[footer:].split(x))
    # The length of a chunk could pass for the first offset.
    assert metadata.row_group(0).column(0).total_compressed_size != one
    moved = data[:one] + data[other:end] + data[one:other] + data[end:footer] + swapped
    assert pq.read_table(pa.BufferReader(moved)).equals(table)
    return moved, end - 1


@pytest.mark.parametrize("fields", [["b"], None])
def test_a_chunk_that_lies_in_another_shard_is_checked_too(web, tmp_path, fields):
    data, last_byte = by_column(rows := 540_000)
    path = write(web.folder / "a.parquet", data)
    manifest = ss.index(web.url, tmp_path / "m.manifest")
    assert ss.open(manifest, fields=fields)[rows + 1]["b"] == -rows - 1
    overwrite_unnoticed(path, flipped(data, last_byte))
    with pytest.raises(ss.StaleManifestError, match=r"a\.parquet has changed"):
        ss.open(manifest, fields=fields)[rows - 1]


def test_awkward_selections(web, tmp_path):
    """pyarrow reads both "a.k" and the k of "a" for that name, and one file lacks a column."""
    first = pa.table(
        {"a": [{"k": 1}, {"k": 2}], "pad": ["x" * 999] * 2, "a.k": [3, 4], "b": [5, 6]}
    )
    write(web.folder / "day=1" / "0.parquet", stored(first))
    write(web.folder / "day=2" / "1.parquet", stored(first.drop_columns("b")))
    manifest = ss.index(web.url, tmp_path / "m.manifest", allow="unlike_fields")
    for name, values in {"a.k": [3, 4, 3, 4], "b": [5, 6, 0, 0], "day": [1, 1, 2, 2]}.items():
        ds = ss.open(manifest, fields=[name], defaults={"b": 0}, allow="unlike_fields")
        assert [row[name] for row in ds] == values


def test_a_released_manifest_has_no_checksums_of_columns_and_still_reads(web):
    golden = Path(__file__).parents[1] / "golden" / "tables"
    for path in golden.glob("released*"):
        shutil.copy(path, web.folder)
    name = pq.read_schema(golden / "released-0.parquet").names[0]
    expected = list(ss.open(golden / "released.manifest", fields=[name]))
    assert expected
    assert list(ss.open(f"{web.url}/released.manifest", fields=[name])) == expected


@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 300)), max_size=40))
def test_joined_ranges_cover_the_ranges_and_little_more(spans):
    joined = joined_ranges((start, start + size) for start, size in spans)
    wanted = {at for start, size in spans for at in range(start, start + size)}
    covered = {at for start, stop in joined for at in range(start, stop)}
    assert wanted <= covered
    assert len(covered) <= 1.1 * len(wanted)
    assert all(before[1] < after[0] for before, after in pairwise(joined))


def test_tiny_row_groups_do_not_cost_a_request_each(web, tmp_path):
    data = documents(0, 2000, 5)
    write(web.folder / "a.parquet", data)
    manifest = ss.index(web.url, tmp_path / "m.manifest")
    web.requests.clear()
    assert downloading(web, manifest.path, ["id"])[0] == rows_of([data], ["id"])
    assert len(web.requests) <= 65


def test_an_export_holds_only_bytes_that_were_checked(web, tmp_path):
    """The file is replaced after each number of requests in turn."""
    old, new = (
        stored(pa.table({"n": range(first, first + 4)}), compression="none") for first in (0, 10)
    )
    assert len(old) == len(new)
    path = write(web.folder / "a.parquet", old)
    manifest = ss.index(web.url, tmp_path / "m.manifest").path
    statuses = set()
    for honest in range(6):
        overwrite_unnoticed(path, old)
        web.requests.clear()
        web.meddle = lambda _, honest=honest: (
            len(web.requests) > honest and overwrite_unnoticed(path, new) and None
        )
        out = tmp_path / str(honest)
        command = "split", manifest, "a=2", "b=2", "--no-shuffle", "--export", "-o", out
        status = subprocess.run([sys.executable, "-m", "shardstream", *command]).returncode
        statuses.add(status)
        if status == 0:
            parts = [pq.read_table(out / part / "a.parquet")["n"].to_pylist() for part in "ab"]
            assert parts == [[0, 1], [2, 3]]
    assert statuses == {0, 1}
