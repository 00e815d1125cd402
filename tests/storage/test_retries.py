"""Requests that stall, fail or are throttled are tried again, and no wait lasts for ever."""

import logging
import math
import pickle
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import count, islice
from multiprocessing import get_context

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import shardstream as ss
from shardstream.engine import prefetch
from shardstream.storage import remote, waiting
from shardstream.storage.local import Storage
from shardstream.storage.waiting import RequestLimits
from tests.support import servers
from tests.support.corpora import write_corpus, write_lines

s3, web = servers.s3, servers.web


@pytest.fixture(params=["web", "s3"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between tries in this process, which are noted and not waited for."""
    monkeypatch.setattr(waiting, "pause", (noted := []).append)
    return noted


def refusing(times, status=503, headers=(), only=""):
    """A `meddle` that refuses the first requests whose target has `only` in it."""
    seen = count()
    return lambda r: only in r.path and next(seen) < times and (status, dict(headers), b"")


def test_a_bad_store_gives_the_batches_of_a_good_one(site, monkeypatch, caplog):
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.01)
    write_corpus(site.folder, files=30, count=20)
    expected = list(ss.open(site.folder).shuffle(seed=1).batch(32))
    site.failing = site.cutting = site.stalling = site.throttling = 0.03
    ds = ss.open(site.url, storage_options=site.storage_options, retries=20, stall_timeout=1)
    site.down_until = time.monotonic() + 1
    with ss.Loader(ds.shuffle(seed=1).batch(32), workers=1) as loader:
        assert list(loader) == expected
    assert "no byte came for 1 s" in caplog.text


def test_the_defaults_leave_several_tries_for_after_a_minute(web, pauses, caplog):
    web.failing = 1
    with pytest.raises(ss.StorageError, match=r"a.txt failed 9 times: HTTP 503.*retries="):
        ss.open(f"{web.url}/a.txt")
    assert len(web.requests) == 9
    assert sum(pauses[:5]) > 60
    assert re.findall(r"a.txt failed: HTTP 503. Retry (\d) of 8", caplog.text) == list("12345678")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "17"}, 17),
        ({"Date": "Sun, 06 Nov 1994 08:49:37 GMT", "Retry-After": "Sun Nov  6 08:50:07 1994"}, 30),
        ({"Retry-After": "Fri, 31 Dec 9999 23:59:59 GMT"}, 600),
        ({"Retry-After": "soon"}, 0.25),
    ],
)
def test_retry_after_is_obeyed(web, pauses, headers, seconds):
    rows = write_corpus(web.folder, files=1)
    web.meddle = refusing(1, 429, headers)
    assert len(ss.open(f"{web.url}/00000.txt")) == len(rows)
    assert pauses == [pytest.approx(seconds, abs=0.07)]


def test_each_kind_of_request_to_a_bucket_is_retried(s3, pauses, tmp_path):
    store, path = Storage(s3.storage_options)[s3.url], f"{s3.url}/a/b"
    (tmp_path / "local").write_bytes(b"abc")
    calls = [
        (lambda: store.write(path, b"xyz"), None),
        (lambda: store.read_whole(path), b"xyz"),
        (lambda: store.upload(str(tmp_path / "local"), path), None),
        (lambda: store.stat(path).size, 3),
        (lambda: store.copy(path, f"{path}2"), None),
        (lambda: store.read(f"{path}2", 1, 3), b"bc"),
        (lambda: store.delete([path]), None),
        (lambda: [file.path for file in store.walk(s3.url)], [f"{path}2"]),
    ]
    for call, expected in calls:
        s3.meddle = refusing(1, 503, {"Retry-After": 7})
        assert call() == expected
    assert pauses == [7] * len(calls)


def test_a_folder_whose_listing_fails_is_not_left_out(s3, pauses):
    rows = write_corpus(s3.folder / "a", files=1) + write_corpus(s3.folder / "b", files=1)
    for pattern in "*/*.txt", "*", "[ab]/00000.txt", "?/**/0*":
        s3.meddle = refusing(1, 500, only="prefix=b%2F")
        assert list(ss.open(f"{s3.url}/{pattern}", storage_options=s3.storage_options)) == rows
    assert len(pauses) == 4


def test_a_slow_response_is_not_a_stall(pauses):
    pytest.importorskip("aiohttp")

    def trickle():
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 50\r\n\r\n")
            for _ in range(50):
                time.sleep(0.05)
                connection.sendall(b"x")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
        assert Storage(None, RequestLimits(0, 1.5))[url].read(url, 0, 50) == b"x" * 50


def test_an_upload_that_the_store_stops_reading_fails(monkeypatch):
    pytest.importorskip("s3fs")
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        options = {"anon": True, "endpoint_url": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        store = Storage(options, RequestLimits(0, 0.05))["s3://bucket"]
        with pytest.raises(ss.StorageError, match="failed once"):
            store.write("s3://bucket/a", bytes(16 << 20))


def test_a_store_of_any_kind_that_hangs_or_fails_is_tried_again(pauses, caplog):
    released, reads, listings = threading.Event(), count(), count()

    class Moody(MemoryFileSystem):
        protocol, store, pseudo_dirs = "moody", {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.replace("moody://", "/"))

        def cat_file(self, *args, **kwargs):
            if next(reads) == 0:
                released.wait()
            return super().cat_file(*args, **kwargs)

        def ls(self, path, *args, **kwargs):
            if path.endswith("/b") and next(listings) == 0:
                raise ConnectionResetError
            return super().ls(path, *args, **kwargs)

    fsspec.register_implementation("moody", Moody, clobber=True)
    Moody().pipe({"/data/a/x.txt": b"1\n", "/data/b/y.txt": b"2\n"})
    try:
        assert list(ss.open("moody://data", stall_timeout=0.3)) == ["1", "2"]
    finally:
        released.set()
    assert "did not finish in 0.3 s" in caplog.text
    assert "ConnectionResetError" in caplog.text


def test_a_wrong_address_fails_at_once_but_a_host_that_has_answered_is_waited_for(
    web, pauses, monkeypatch, tmp_path
):
    write_corpus(web.folder, files=1)
    with pytest.raises(ss.MissingFileError):
        ss.open(f"{web.url}/absent.txt")
    assert pauses == []
    look_ups, known = [], socket.getaddrinfo

    def look_up(host, port, *args, **kwargs):
        if host == "store.invalid" and look_ups and look_ups.pop():
            return known("127.0.0.1", port, *args, **kwargs)
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    url = web.url.replace("127.0.0.1", "store.invalid") + "/00000.txt"
    with pytest.raises(ss.StorageError, match=r"host for .*00000.txt is not known"):
        ss.open(url)
    assert len(pauses) == 1
    look_ups += [True]
    path = ss.index(url, tmp_path / "a.manifest").path
    look_ups[:] = [True, *[False] * 5]
    assert ss.open(path, stall_timeout=59)[0] == ss.open(web.folder)[0]  # It has a new session.
    assert len(pauses) == 1 + 5


@pytest.fixture
def closed_port(monkeypatch):
    """A port that is ours and refuses connections, in a process that has reached no host."""
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(remote, "_reached", set())
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_port_where_nothing_listens_is_given_up_in_seconds(closed_port, pauses, scheme):
    url, options = f"{closed_port}/a.txt", {}
    if scheme == "s3":
        pytest.importorskip("s3fs")
        url, options = "s3://bucket/a.txt", {"anon": True, "endpoint_url": closed_port}
    with pytest.raises(ss.StorageError, match=r"No server was found for .*a.txt in 5 tries"):
        ss.open(url, storage_options=options)
    assert 13 < sum(pauses) < 17
    with pytest.raises(ss.StorageError, match="failed 10 times"):
        ss.open(url, storage_options=options, retries=9)


def test_https_to_a_plain_server_is_given_up_in_seconds(web, pauses, monkeypatch):
    monkeypatch.setattr(remote, "_reached", set())

    def refuse():
        for _ in range(5):
            with listener.accept()[0] as connection:
                connection.recv(1 << 16)
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse, daemon=True).start()
        with pytest.raises(ss.StorageError, match=r"in 5 tries .*SSL"):
            ss.open(f"https://127.0.0.1:{listener.getsockname()[1]}/a.txt")


def test_a_server_that_has_gone_is_waited_for_by_every_dataset(closed_port, pauses, tmp_path):
    write_lines(tmp_path / "a.txt", ["a"])
    with servers.web_site(tmp_path) as web:
        path = ss.index(f"{web.url}/a.txt", tmp_path / "a.manifest").path
        web.down_until = math.inf  # For the connections that are still open.
    with socket.socket() as bound:  # No one else may take the port meanwhile.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(("127.0.0.1", int(web.url.rpartition(":")[2])))
        with pytest.raises(ss.StorageError, match="failed 9 times"):
            ss.open(f"{web.url}/a.txt", stall_timeout=58)
        remote._reached.clear()
        with pytest.raises(ss.StorageError, match="failed 9 times"):
            ss.open(path, stall_timeout=57)[0]


def test_a_new_worker_takes_no_address_for_a_typo(closed_port):
    def count_records(url):
        waiting.pause = lambda seconds: None
        return len(ss.open(url))

    with (
        ss.Loader(ss.from_items([f"{closed_port}/a.txt"]).map(count_records), workers=1) as loader,
        pytest.raises(ss.StorageError, match="failed 9 times"),
    ):
        list(loader)


def test_a_name_server_that_fails_for_a_moment(web, pauses, monkeypatch):
    write_lines(web.folder / "a.txt", ["a"])
    look_ups, known = count(), socket.getaddrinfo

    def look_up(host, port, *args, **kwargs):
        if next(look_ups) < 3:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return known("127.0.0.1", port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert list(ss.open(web.url.replace("127.0.0.1", "busy.invalid") + "/a.txt")) == ["a"]
    assert len(pauses) == 3


@pytest.mark.parametrize("fetch_workers", [False, True])
def test_the_loaders_timeout_ends_a_stalled_download(web, monkeypatch, fetch_workers):
    if fetch_workers:
        monkeypatch.setattr(prefetch, "FETCH_WORKER_BYTES", 0)
    write_corpus(web.folder, files=1)
    ds = ss.open(web.url, stall_timeout=1000)
    web.stalling = 1
    with (
        ss.Loader(ds, workers=1, timeout=1) as loader,
        pytest.raises(ss.WorkerError, match="timeout=1 s"),
    ):
        list(loader)


def test_the_loaders_timeout_ends_a_request_of_the_trainer(web):
    write_corpus(web.folder, files=1)
    web.stalling = 1
    ds = ss.from_generator(lambda: ss.open(f"{web.url}/00000.txt", stall_timeout=1000))
    with (
        ss.Loader(ds, workers=1, timeout=1) as loader,
        pytest.raises(ss.WorkerError, match=r"00000.txt within timeout=1 s"),
    ):
        list(loader)


def test_a_fetch_worker_has_the_limits_and_its_retries_are_logged(web, monkeypatch, caplog):
    monkeypatch.setattr(prefetch, "FETCH_WORKER_BYTES", 0)
    write_corpus(web.folder, files=1)
    ds = ss.open(ss.index(f"{web.url}/00000.txt?token=hunter2"), retries=1, stall_timeout=0.75)
    web.stalling = 1
    with (
        ss.Loader(ds, workers=1) as loader,
        pytest.raises(ss.StorageError, match=r"2 times: no byte came for 0.75 s"),
    ):
        list(loader)
    logged = [record for record in caplog.records if "Retry 1 of 1" in record.getMessage()]
    assert {(r.name, r.levelno) for r in logged} == {("shardstream", logging.WARNING)}
    assert logged[-1].process != logging.makeLogRecord({}).process
    assert "hunter2" not in caplog.text


def test_the_limits_reach_an_executor_and_are_no_part_of_a_state(web, tmp_path):
    rows = write_corpus(web.folder, files=1)
    with ss.Loader(ss.open(web.url, retries=3, stall_timeout=9), workers=0) as loader:
        found, state = list(islice(loader, 5)), loader.state_dict()
    with ss.Loader(ss.open(web.url), workers=0) as loader:
        loader.load_state_dict(state)
        assert found + list(loader) == rows

    class Failing(ProcessPoolExecutor):
        def submit(self, *args):
            web.failing = 1
            return super().submit(*args)

    with (
        Failing(1, get_context("fork")) as executor,
        pytest.raises(ss.StorageError, match="failed once"),
    ):
        ss.index(web.url, executor=executor, rescan=True, retries=0)


def test_threads_stop_retrying_when_their_caller_gives_up(web):
    web.meddle = lambda r: "busy" in r.path and (503, {"Retry-After": 600}, b"")
    with pytest.raises(ss.MissingFileError):  # Or the test runs out of time.
        ss.open([f"{web.url}/absent.txt", f"{web.url}/busy.txt"])


def test_the_commands_take_the_limits(web):
    write_lines(web.folder / "a.txt", ["a", "b"])
    web.stalling = 1
    command = [sys.executable, "-m", "shardstream", "index", f"{web.url}/a.txt?token=hunter2"]
    done = subprocess.run(
        [*command, "--retries", "1", "--stall-timeout", "0.2"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "hunter2" not in done.stderr
    assert "Retry 1 of 1" in done.stderr
    assert "retries= is --retries" in done.stderr


@pytest.mark.parametrize("wrong", [{"retries": -1}, {"stall_timeout": 0}, {"stall_timeout": "1"}])
def test_wrong_limits_are_refused(tmp_path, wrong):
    write_lines(tmp_path / "a.txt", ["a"])
    with pytest.raises(ss.UsageError, match=next(iter(wrong))):
        ss.open(tmp_path, **wrong)


def test_an_error_holds_none_of_the_clients(web):
    """Dask pickles an error with its context, and aiohttp's errors cannot be pickled."""
    web.failing = 1
    with pytest.raises(ss.StorageError) as raised:
        ss.open(f"{web.url}/a.txt", retries=0)
    error = raised.value
    while error:
        assert pickle.loads(pickle.dumps(error)).args == error.args
        error = error.__context__
