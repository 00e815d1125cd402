import copy
import gzip
import threading
from collections import deque
from contextlib import closing

import numpy as np
import pytest

from shardstream.errors import ShardstreamWarning, StaleManifestError
from shardstream.indexer.build import open_manifest
from shardstream.reading.reader import Reader
from shardstream.storage.cache import Cache
from tests.support import corpora
from tests.support.corpora import (
    SHARD,
    counting_io,
    lines,
    read_all,
    rewrite,
    slices_of,
    text_of,
    write,
    write_corpus,
)

small_shards = corpora.small_shards
pytestmark = pytest.mark.usefixtures("small_shards")


def windowed(manifest, windows, rng):
    """Each window takes the next part of every run, and mixes them."""
    runs = np.split(np.arange(len(manifest)), manifest.runs[1:-1])
    parts = zip(*(np.array_split(run, windows) for run in runs), strict=True)
    return np.concatenate([rng.permutation(np.concatenate(window)) for window in parts])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("files", "suffix"), [(1, ".txt.zst"), (4, ".txt.gz")])
def test_a_corpus_larger_than_the_cache_is_decoded_once_an_epoch(
    tmp_path, monkeypatch, files, suffix
):
    monkeypatch.setattr("shardstream.indexer.scan.SHARD_BYTES", 4 * SHARD - 4)
    rows = write_corpus(tmp_path, files, 40_000 // files, suffix)
    manifest = open_manifest(tmp_path)
    monkeypatch.setenv("SHARDSTREAM_CACHE_SIZE", str(manifest.nbytes * 5 // 8))
    reader, rng = Reader(manifest), np.random.default_rng(0)
    workers = [copy.copy(reader), copy.copy(reader)]
    order = np.concatenate([windowed(manifest, 4, rng) for _ in range(2)])
    stretches = np.array_split(order, 128)
    with closing(reader.fetcher(2)) as fetcher, counting_io() as moved:
        ahead = fetcher.max_ahead_bytes * 64 // manifest.nbytes
        handles = deque(map(fetcher.request, stretches[:ahead]))
        for number, positions in enumerate(stretches):
            handles.popleft().wait()
            assert workers[number % 2].read(positions).elements() == [rows[at] for at in positions]
            handles.extend(map(fetcher.request, stretches[number + ahead :][:1]))
            assert Cache.configured().contents().shard_bytes <= Cache.configured().limit
    assert manifest.nbytes < moved.decoded <= 2.05 * manifest.nbytes


def test_each_run_of_a_file_has_a_decoder_of_its_own(tmp_path):
    rows = lines(3000)
    members = [gzip.compress(text_of(part)) for part in slices_of(rows, 1000)]
    manifest = open_manifest(write(tmp_path / "a.txt.gz", b"".join(members)))
    reader, order = Reader(manifest), np.arange(3000).reshape(3, 1000).T
    with counting_io() as moved:
        for positions in order[::10]:
            assert reader.read(positions).elements() == [rows[at] for at in positions]
    assert moved.decoded <= manifest.nbytes


def test_shards_on_the_way_are_kept_and_going_back_is_said_once(tmp_path, monkeypatch):
    rows = write_corpus(tmp_path, 1, 3000, ".txt.gz")
    manifest = open_manifest(tmp_path)
    with counting_io() as moved:
        for position in (2999, 0, 1500):
            assert Reader(manifest).read([position]).elements() == [rows[position]]
    assert moved.decoded == manifest.nbytes
    Cache.configured().clear()
    monkeypatch.setenv("SHARDSTREAM_CACHE_SIZE", "0")
    monkeypatch.setattr("shardstream.reading.shard_loader._SLOW_BYTES", SHARD)
    reader = Reader(manifest)
    with pytest.warns(ShardstreamWarning, match="shardstream convert") as warnings:
        found = [reader.read([position]).elements()[0] for position in (2999, 2000, 1000)]
    assert (found, len(warnings)) == ([rows[2999], rows[2000], rows[1000]], 1)


def test_a_failure_reaches_those_who_wait_for_it_alone(tmp_path):
    write_corpus(tmp_path, suffix=".txt.gz")
    with closing(Reader(open_manifest(tmp_path)).fetcher(2)) as fetcher:
        rewrite(tmp_path / "00001.txt.gz", b"gone")
        bad, good = fetcher.request(np.arange(150, 250)), fetcher.request(np.arange(400, 600))
        good.wait()
        with pytest.raises(StaleManifestError, match=r"00001.txt.gz"):
            bad.wait()


def test_closing_with_work_in_hand_leaves_no_thread(tmp_path):
    rows = write_corpus(tmp_path, 8, 1000, ".txt.gz")
    manifest = open_manifest(tmp_path)
    before = set(threading.enumerate())
    with closing(Reader(manifest).fetcher(3)) as fetcher:
        handle = fetcher.request(np.arange(8000))
    assert all(future.done() for future in handle)
    assert set(threading.enumerate()) <= before
    assert read_all(manifest) == rows


def test_parquet_is_unpacked_once_for_each_choice_of_fields(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pa.table({"a": range(90), "b": range(1, 91)})
    pq.write_table(table, tmp_path / "x.parquet", row_group_size=90)
    reader = Reader(open_manifest(tmp_path))
    for count, name in enumerate("ab", 1):
        narrow = reader.with_fields([name])
        with closing(narrow.fetcher(2)) as fetcher:
            fetcher.request(np.arange(90)).wait()
        assert narrow.read(np.arange(90)).elements() == table.select([name]).to_pylist()
        assert Cache.configured().contents().shards == count
