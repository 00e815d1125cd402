"""A corpus in a bucket or on a web server gives the batches that its local files give."""

import json
import shutil
from itertools import islice

import pytest

import shardstream as ss
from shardstream.storage import remote
from tests.support import servers
from tests.support.corpora import flipped, rewrite, write_corpus

s3, web = servers.s3, servers.web


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.001)


@pytest.fixture
def unchanging_s3(tmp_path):
    """A bucket whose server keeps its listings, and so does not list a folder for each request."""
    pytest.importorskip("s3fs")
    if not shutil.which("rclone"):
        pytest.skip("rclone is not on PATH")
    (folder := tmp_path / "buckets" / "bucket").mkdir(parents=True)
    with servers.s3_site(folder, listings_last="1h") as site:
        yield site


def batches_of(source, **options):
    train, _ = ss.open(source, **options).train_test_split(0.2, seed=1)
    return train.shuffle(seed=2).batch(32)


@pytest.mark.parametrize(
    ("store", "files", "trouble"),
    [("unchanging_s3", 1010, 0), ("s3", 40, 0.05), ("web", 40, 0), ("web", 40, 0.05)],
)
def test_index_split_shuffle_and_resume(request, tmp_path, monkeypatch, store, files, trouble):
    site = request.getfixturevalue(store)
    write_corpus(site.folder / "plain", files=files - 10, count=3)
    write_corpus(site.folder / "packed", files=10, count=50, suffix=".txt.zst")
    expected = list(batches_of(site.folder))
    site.failing = site.cutting = trouble
    options = {"storage_options": site.storage_options}
    manifest = ss.index(site.url, tmp_path / "all.manifest", **options)
    with ss.Loader(batches_of(manifest.path, **options), workers=0) as loader:
        found = list(islice(loader, 5))
        state = json.dumps(loader.state_dict())
    if trouble:  # As on another machine, which has to fetch everything again.
        monkeypatch.setenv("SHARDSTREAM_CACHE", str(tmp_path / "cache"))
    with ss.Loader(batches_of(manifest.path, **options), workers=1) as loader:
        loader.load_state_dict(json.loads(state))
        assert found + list(loader) == expected
    assert bool(site.faults) == bool(trouble)


@pytest.mark.parametrize("store", ["s3", "web"])
def test_an_object_that_changed_is_stale(request, store):
    site = request.getfixturevalue(store)
    write_corpus(site.folder)
    ds = batches_of(site.url, storage_options=site.storage_options)
    path = site.folder / "00001.txt"
    rewrite(path, flipped(path.read_bytes(), 9))
    with ss.Loader(ds, workers=1) as loader, pytest.raises(ss.StaleManifestError, match=path.name):
        list(loader)
