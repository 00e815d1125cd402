"""Ranks on one machine load each shard once between them, and none depends on another's life."""

import gzip
import json
import os
import signal
import threading
from contextlib import ExitStack, closing

import numpy as np
import pytest

import shardstream as ss
from shardstream.indexer.build import open_manifest
from shardstream.reading.reader import Reader
from shardstream.storage.cache import Cache
from tests.support import corpora, scripts, servers
from tests.support.corpora import counting_io, lines, read_all, text_of, write, write_corpus
from tests.support.waiting import wait_until

web, small_shards = servers.web, corpora.small_shards
pytestmark = pytest.mark.usefixtures("small_shards")

RANK = """
import json, aiohttp, fsspec.implementations.http
import shardstream.engine.prefetch
shardstream.engine.prefetch.FETCH_WORKER_BYTES = 0
ds = ss.open("all.manifest").shuffle().batch(50)
loader = ss.Loader(ds, workers={workers}, rank={rank}, world_size={world})
print("ready", flush=True)
while not os.path.exists("go"):
    threading.Event().wait(0.01)
print(json.dumps([line for batch in loader for line in batch]), flush=True)
signal.pause()
"""


def start_ranks(stack, folder, ranks, world, workers):
    """Ranks that begin together. Like those of a job, none leaves before the others have ended."""
    programs = []
    for rank in ranks:
        script = RANK.format(workers=workers, rank=rank, world=world)
        programs.append(stack.enter_context(scripts.start(folder, script)))
        stack.callback(programs[-1].kill)
    assert [program.stdout.readline() for program in programs] == ["ready\n"] * len(ranks)
    return programs


def served_corpus(web, folder, suffix):
    """Indexes files on the server. Gives their lines, and their size."""
    rows = write_corpus(web.folder, files=3, count=400, suffix=suffix)
    ss.index(web.url, folder / "all.manifest")
    web.sent, web.delay, web.requests = 0, 0.05, []
    return rows, sum(path.stat().st_size for path in web.folder.iterdir())


@pytest.mark.parametrize(("suffix", "workers"), [(".txt", 0), (".txt.gz", 0), (".txt.zst", 1)])
def test_ranks_download_the_corpus_once(web, tmp_path, suffix, workers):
    rows, size = served_corpus(web, tmp_path, suffix)
    with ExitStack() as stack:
        programs = start_ranks(stack, tmp_path, range(3), 3, workers)
        (tmp_path / "go").touch()
        shares = [json.loads(program.stdout.readline()) for program in programs]
    assert sorted(line for share in shares for line in share) == sorted(rows)
    assert size <= web.sent < 1.1 * size


def test_a_rank_dies_while_it_holds_shards(web, tmp_path, cache):
    served_corpus(web, tmp_path, ".txt.gz")
    expected = list(ss.open(web.folder).shuffle())[1::2]
    Cache.configured().clear()
    with ExitStack() as stack:
        holder, waiter = start_ranks(stack, tmp_path, range(2), 2, workers=0)
        waiter.send_signal(signal.SIGSTOP)
        web.delay, web.requests = 600, []
        (tmp_path / "go").touch()
        wait_until(lambda: len(web.requests) == 3)
        web.delay = 0
        waiter.send_signal(signal.SIGCONT)
        wait_until(lambda: all(any(path.read_bytes()[16:]) for path in cache.glob("claims-*/*")))
        assert len(web.requests) == 3  # It has asked the holder, and not the server.
        holder.kill()
        assert json.loads(waiter.stdout.readline()) == expected


@pytest.fixture
def reader(tmp_path):
    return Reader(open_manifest(write(tmp_path / "a.txt.gz", gzip.compress(text_of(lines(3000))))))


def test_the_holder_decodes_for_others_what_it_does_not_need_itself(reader, cache):
    with closing(reader.fetcher(1)) as first, closing(reader.fetcher(1)) as second:
        with counting_io() as moved:
            for number, positions in enumerate(np.split(np.arange(3000), 10)):
                (second if number % 2 else first).request(positions).wait()
            assert reader.read(np.arange(3000)).elements() == lines(3000)
        assert moved.decoded == reader.manifest.nbytes
    assert not list(cache.glob("claims-*/*"))


def test_a_stopped_holder_is_given_up_on(reader, tmp_path, monkeypatch):
    monkeypatch.setattr("shardstream.storage.claims.PATIENCE_SECONDS", 0.2)
    script = f"""
    fetcher = Reader(open_manifest({reader.manifest.path!r})).fetcher(1)
    fetcher.request(np.arange(10)).wait()
    os.kill(os.getpid(), signal.SIGSTOP)
    """
    with scripts.start(tmp_path, script) as holder, ExitStack() as stack:
        stack.callback(holder.kill)
        assert os.WIFSTOPPED(os.waitpid(holder.pid, os.WUNTRACED)[1])
        with closing(reader.fetcher(1)) as fetcher:
            fetcher.request(np.arange(3000)).wait()
        with counting_io() as moved:
            assert read_all(reader.manifest) == lines(3000)
        assert not moved.decoded


def test_nobody_waits_for_a_cache_that_keeps_nothing(reader, monkeypatch):
    monkeypatch.setenv("SHARDSTREAM_CACHE_SIZE", "0")
    monkeypatch.setattr("shardstream.storage.claims.PATIENCE_SECONDS", 10**6)
    with closing(reader.fetcher(1)) as first, closing(reader.fetcher(1)) as second:
        for number, positions in enumerate(np.split(np.arange(600), 6)):
            (second if number % 2 else first).request(positions).wait()
    assert read_all(reader.manifest) == lines(3000)


def test_an_idle_fetcher_has_no_threads(reader):
    before = set(threading.enumerate())
    with closing(reader.fetcher(2)) as fetcher:
        fetcher.request(np.arange(3000)).wait()
        wait_until(lambda: set(threading.enumerate()) <= before)
        Cache.configured().clear()
        wait_until(lambda: fetcher.missing([0]))
        fetcher.request(np.arange(3000)).wait()
        assert not fetcher.missing(fetcher.shards_at(np.arange(3000)))
