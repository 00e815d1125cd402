"""A job goes on with the records that it opened, whatever becomes of its manifest or the cache."""

import gzip
import os
import pickle
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import shardstream as ss
from shardstream.storage.cache import Cache
from shardstream.storage.descriptors import Link
from tests.support.corpora import small_shards  # noqa: F401
from tests.support.servers import web  # noqa: F401
from tests.support.waiting import wait_until


def numbers(path, count, first=0):
    path.parent.mkdir(exist_ok=True)
    text = "".join(f"{n}\n" for n in range(first, first + count)).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


def grow(folder, source=None):
    """Adds a file before the others, so that the new manifest gives other records everywhere."""
    numbers(folder / "a.txt", 700, first=-700)
    ss.index(folder), ss.open(source or folder)


UPSETS = {
    "new index": lambda folder, cache: grow(folder),
    "cleared": lambda folder, cache: Cache.configured().clear(),
    "removed": lambda folder, cache: shutil.rmtree(cache, ignore_errors=True),
}


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("upset", "indexed"), [*((u, False) for u in UPSETS), ("new index", True)])
def test_late_and_replaced_workers_read_what_was_opened(tmp_path, cache, upset, indexed, late):
    numbers(tmp_path / "b.txt.gz", 3000)
    if indexed:
        ss.index(tmp_path)
    whole = ss.open(tmp_path)
    part = whole.split({"a": 600, "b": None}, shuffle=False)["a"].map(int)
    captured = ss.chunks(tmp_path, 5).map(lambda chunk: (os.getpid(), int(whole[chunk["start"]])))
    if late:
        UPSETS[upset](tmp_path, cache)
    with ss.Loader(ss.zip((part, captured)), workers=1) as loader:
        rows = iter(loader)
        seen = [next(rows)]
        if not late:
            UPSETS[upset](tmp_path, cache)
            os.kill(seen[0][1][0], signal.SIGKILL)
        seen += rows
    assert [(n, start) for n, (_, start) in seen] == [(n, 5 * n) for n in range(600)]
    assert len({pid for _, (pid, _) in seen}) == 2 - late


@pytest.mark.usefixtures("small_shards")
@pytest.mark.filterwarnings("ignore:.*decoded from its start")
def test_a_cache_that_is_removed_again_and_again_costs_only_time(tmp_path, cache):
    numbers(tmp_path / "b.txt.gz", 30_000)
    ds, done = ss.open(tmp_path).map(int), threading.Event()

    def remove():
        while not done.wait(0.001):
            shutil.rmtree(cache, ignore_errors=True)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(remove)
        try:
            assert list(ds) == list(range(30_000))
        finally:
            done.set()


def test_an_executor_on_other_machines_outlives_a_new_index(tmp_path, monkeypatch):
    numbers(tmp_path / "data" / "b.txt", 40)
    ss.index(tmp_path / "data")
    opens = Link.open
    monkeypatch.setattr(  # Another machine cannot see this process's descriptors.
        Link, "open", lambda link, *how: None if "/proc/" in link.path else opens(link, *how)
    )

    class Reindexing(ThreadPoolExecutor):
        def submit(self, *task):
            if not (tmp_path / "data" / "a.txt").exists():
                grow(tmp_path / "data")
            return super().submit(*task)

    with Reindexing(1) as executor:
        written = ss.open(tmp_path / "data").map(int).write(tmp_path / "out", executor=executor)
    assert list(written) == list(range(40))


def test_many_corpora_take_few_descriptors(tmp_path):
    for n in range(150):
        numbers(tmp_path / f"{n}.txt", 1, n)
    ds = ss.concat([ss.open(tmp_path / f"{n}.txt") for n in range(150)]).map(int)
    before = psutil.Process().num_fds()
    pickled = pickle.dumps(ds)
    assert psutil.Process().num_fds() - before <= 64
    Cache.configured().clear()
    assert list(pickle.loads(pickled)) == list(range(150))


@pytest.mark.parametrize("count", [1000, 600_000])
def test_a_job_outlives_a_new_remote_manifest_and_its_local_copy(web, cache, count):  # noqa: F811
    numbers(web.folder / "b.txt", count)
    ss.index(web.folder)
    ds = ss.open(f"{web.url}/shardstream.manifest").batch(100)
    if count > 1000:
        with ss.Loader(ds, workers=0) as loader:
            for _ in zip(range(50), loader, strict=False):
                pass
            (copy,) = cache.glob("*/*.mirror")
            body = (web.folder / "shardstream.manifest").read_bytes()[32:]
            wait_until(lambda: body.startswith(copy.read_bytes()))
    grow(web.folder)
    shutil.rmtree(cache)
    with ss.Loader(ds, workers=1) as loader:
        assert [int(n) for batch in loader for n in batch] == list(range(count))


def test_a_remote_manifest_that_was_replaced_too_soon_is_not_called_damaged(web):  # noqa: F811
    numbers(web.folder / "b.txt", 600_000)
    ss.index(web.folder)
    ds = ss.open(f"{web.url}/shardstream.manifest")
    grow(web.folder)
    with pytest.raises(ss.StaleManifestError, match="made again"):
        ds[0]
    Path(web.folder / "shardstream.manifest").unlink()
    with pytest.raises(ss.StaleManifestError, match="has gone"):
        ds[0]
