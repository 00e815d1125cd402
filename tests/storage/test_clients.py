"""What is particular to GCS and Azure, and to web servers that encode or shorten ranges."""

import gzip
import json
import os
import socket
from urllib.parse import unquote, urlsplit

import fsspec
import pytest
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import shardstream as ss
from shardstream.storage import clients, waiting
from tests.support import servers
from tests.support.corpora import lines, text_of, write_corpus

web = servers.web
# Otherwise gcsfs asks Google's control API, by gRPC, what kind of bucket it has.
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"


def as_google(site):
    """A `meddle` that answers as the JSON API does for objects with `Content-Encoding: gzip`.

    See https://cloud.google.com/storage/docs/transcoding.
    """

    def answer(request):
        name = unquote(urlsplit(request.path).path).partition("/o/")[2]
        if not (path := site.folder / name).is_file():
            return (404, {}, b"") if name else (200, {}, b"{}")
        if "alt=media" not in request.path:
            facts = {"name": name, "size": str(path.stat().st_size), "contentEncoding": "gzip"}
            return 200, {}, json.dumps({"kind": "storage#object", **facts}).encode()
        if "gzip" not in request.headers.get("Accept-Encoding", "") or not site.ranges:
            return 200, {}, gzip.decompress(path.read_bytes())
        request.path = f"/{name}"
        status, headers, body = servers.file_answer(request, site)
        return status, headers | {"Content-Encoding": "gzip"}, body

    return answer


def test_a_gcs_object_with_a_content_encoding(web, monkeypatch, caplog):
    pytest.importorskip("gcsfs")
    monkeypatch.setattr(waiting, "pause", (pauses := []).append)
    rows = lines(3000, 0)
    for name in ("a.txt", "b.txt.gz", "c.bin"):
        (web.folder / name).write_bytes(gzip.compress(text_of(rows)))
    web.meddle = as_google(web)
    options = {"storage_options": {"token": "anon", "endpoint_url": web.url}}
    assert list(ss.open(["gs://bucket/a.txt", "gs://bucket/b.txt.gz"], **options)) == rows * 2
    with pytest.raises(ss.BadFileError, match=r"c.bin is stored with Content-Encoding: gzip"):
        ss.open("gs://bucket/c.bin", dtype="uint8", length=1, **options)

    answers = [(429, {"Retry-After": 7}, b"")]
    web.meddle = lambda r: answers.pop() if answers and "media" in r.path else as_google(web)(r)
    assert len(ss.open("gs://bucket/a.txt", **options)) == len(rows)
    assert pauses == [7]
    assert "gs://bucket/a.txt failed: HTTP 429" in caplog.text

    web.ranges = False
    with pytest.raises(ss.StorageError, match=r"more of gs://bucket/b.txt.gz than the range"):
        ss.open("gs://bucket/b.txt.gz", **options)


def test_gcs_goes_through_the_proxy(web, monkeypatch):
    pytest.importorskip("gcsfs")
    (web.folder / "a.txt").write_bytes(gzip.compress(b"a\n"))
    web.meddle, proxy = as_google(web), servers.Site(web.folder)
    with servers.serving(proxy, urlsplit(web.url).port) as port:
        monkeypatch.setenv("http_proxy", f"127.0.0.1:{port}")
        monkeypatch.setenv("no_proxy", "other.invalid")
        options = {"token": "anon", "endpoint_url": web.url}
        assert list(ss.open("gs://bucket/a.txt", storage_options=options)) == ["a"]
    assert len(proxy.requests) == len(web.requests)


def test_a_gcs_emulator(tmp_path):
    gcsfs = pytest.importorskip("gcsfs")
    emulator = pytest.importorskip("gcp_storage_emulator.server")
    rows = write_corpus(tmp_path / "data" / "a", suffix=".txt.zst")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}"}
    with emulator.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        for path in (tmp_path / "data" / "a").iterdir():
            gcsfs.GCSFileSystem(**options).pipe(f"bucket/data/a/{path.name}", path.read_bytes())
        assert list(ss.open("gs://bucket/data/*/0*.zst", storage_options=options)) == rows
        path = ss.index("gs://bucket/data", "gs://bucket/a.manifest", storage_options=options).path
        with ss.Loader(ss.open(path, storage_options=options), workers=1) as loader:
            assert list(loader) == rows


def test_an_azure_url_names_its_account():
    pytest.importorskip("adlfs")
    origin = "abfss://container@account.dfs.core.windows.net"
    system = clients.create(origin, {"anon": True}, 60, "request")  # This makes no request.
    assert system.account_url == "https://account.blob.core.windows.net"
    with pytest.raises(ValueError, match="different accounts"):
        clients.create(origin, {"anon": True, "account_name": "other"}, 60, "request")


def test_the_host_and_login_in_a_url_reach_its_file_system():
    class ByHost(MemoryFileSystem):
        protocol = "byhost"
        _get_kwargs_from_urls = staticmethod(FTPFileSystem._get_kwargs_from_urls)

        def info(self, path, **_):
            return {"type": "file", "size": len(self.cat_file(path))}

        def cat_file(self, path, start=0, end=None):
            return "{username} {password} {host}\n".format(**self.storage_options).encode()[
                start:end
            ]

    fsspec.register_implementation("byhost", ByHost, clobber=True)
    ds = ss.open(["byhost://me:a@one/x.txt", "byhost://you:b@two/x.txt"])
    assert list(ds) == ["me a one", "you b two"]


@pytest.mark.parametrize("whole", [True, False])
def test_a_web_server_that_encodes_though_it_is_asked_not_to(web, whole):
    rows = lines(3000, 0)
    for name in ("a.txt", "a.bin"):
        (web.folder / name).write_bytes(gzip.compress(text_of(rows)) if whole else text_of(rows))

    def encoded(request):
        status, headers, body = servers.file_answer(request, web)
        return (
            status,
            headers | {"Content-Encoding": "gzip"},
            body if whole else gzip.compress(body),
        )

    web.meddle = encoded
    if whole:
        assert list(ss.open(f"{web.url}/a.txt")) == rows
        with pytest.raises(ss.BadFileError, match="Content-Encoding: gzip"):
            ss.open(f"{web.url}/a.bin", dtype="uint8", length=1)
    else:
        with pytest.raises(ss.StorageError, match="compresses each range"):
            ss.open(f"{web.url}/a.txt")


def test_a_web_server_that_sends_less_than_the_range(web):
    rows = write_corpus(web.folder, files=1)

    def shorten(request):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        request.headers.replace_header("Range", f"bytes={first}-{min(last, first + 999)}")

    web.meddle = shorten
    assert list(ss.open(f"{web.url}/00000.txt")) == rows
