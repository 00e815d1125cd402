"""Shards are loaded outside the trainer, with the same batches, counts and errors."""

import shutil
from itertools import islice

import psutil
import pytest

import shardstream as ss
from shardstream.engine import fetch_workers, prefetch
from shardstream.engine.backends import backend_for
from shardstream.engine.runner import Runner
from shardstream.reading.shard_loader import ShardLoader
from tests.support import corpora
from tests.support.corpora import flipped, rewrite, text_of, write_corpus

small_shards = corpora.small_shards


@pytest.fixture(autouse=True)
def nothing_loads_in_the_trainer(monkeypatch, small_shards):
    monkeypatch.setattr(prefetch, "FETCH_WORKER_BYTES", 0)
    monkeypatch.delattr(ShardLoader, "load")


def test_each_shard_is_decoded_once_and_a_full_cache_needs_no_process(tmp_path, monkeypatch):
    monkeypatch.setattr(fetch_workers, "THREADS_EACH", 1)
    rows = write_corpus(tmp_path, 4, 1000, ".txt.zst")
    for decoded in len(text_of(rows)), 0:
        with ss.Loader(ss.open(tmp_path).shuffle().batch(100), workers=2) as loader:
            assert sorted(line for batch in loader for line in batch) == sorted(rows)
            assert loader.stats().bytes_decoded == decoded
            assert len(loader._runner.prefetcher._fetch_workers._pools) == (2 if decoded else 0)


@pytest.mark.parametrize(
    ("limits", "shuffled", "workers", "used"),
    [
        (0.5, False, 2, False),
        (2, False, 2, True),
        (2, False, 0, False),
        (2, True, 2, False),
        (2, True, 5, True),
        (20, True, 2, True),
    ],
)
def test_they_are_used_only_where_they_spare_the_trainer(
    tmp_path, monkeypatch, limits, shuffled, workers, used
):
    size = len(text_of(write_corpus(tmp_path, suffix=".txt.gz")))
    monkeypatch.setattr(prefetch, "FETCH_WORKER_BYTES", size // limits)
    ds = ss.open(tmp_path).shuffle() if shuffled else ss.open(tmp_path)
    runner = Runner(ds._stage, backend_for(ds._stage, workers, 1))
    assert (runner.prefetcher._fetch_workers is not None) == used


def test_killed_processes_and_a_removed_cache_cost_only_time(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("SHARDSTREAM_CACHE_SIZE", "200KB")
    rows = write_corpus(tmp_path / "corpus", 4, 2000, ".txt.gz")
    ss.index(tmp_path / "corpus", tmp_path / "all.manifest")
    with ss.Loader(ss.open(tmp_path / "all.manifest"), workers=1) as loader:
        elements = iter(loader)
        found = list(islice(elements, 1000))
        for child in psutil.Process().children(recursive=True):
            child.kill()
        shutil.rmtree(cache, ignore_errors=True)
        assert [*found, *elements] == rows


def test_a_changed_file_is_named(tmp_path):
    write_corpus(tmp_path, suffix=".txt.gz")
    ds, path = ss.open(tmp_path), tmp_path / "00001.txt.gz"
    rewrite(path, flipped(path.read_bytes(), 99))
    with ss.Loader(ds, workers=1) as loader, pytest.raises(ss.StaleManifestError, match=path.name):
        list(loader)
