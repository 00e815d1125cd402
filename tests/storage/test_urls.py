"""URLs reach their servers as they were given, also through redirects and proxies."""

import base64
from itertools import islice
from urllib.parse import urlsplit

import pytest

import shardstream as ss
from shardstream.engine import prefetch
from shardstream.storage.local import Storage
from tests.support import servers
from tests.support.corpora import scans, write_corpus, write_lines
from tests.support.versions import needs

s3, web = servers.s3, servers.web
TARGET = "/k%3D1/a%2Cb%7e.txt?Credential=key%2F1%2fs3&Signature=a%2Bb%3D&type=x%3B%20y+[z]"


def test_a_url_is_sent_as_given_by_every_process(web, monkeypatch):
    monkeypatch.setattr(prefetch, "FETCH_WORKER_BYTES", 0)
    write_lines(web.folder / "k=1" / "a,b~.txt", ["a", "b"])
    web.meddle = lambda r: r.path.startswith("/moved") and (302, {"Location": TARGET}, b"")
    ds = ss.concat([ss.open(web.url + target) for target in (TARGET, "/moved.txt?to=%2F")])
    with ss.Loader(ds, workers=1) as loader:
        assert list(loader) == ["a", "b"] * 2
    assert {path for _, path, _ in web.requests} == {TARGET, "/moved.txt?to=%2F"}


def test_only_what_cannot_be_sent_is_escaped(web):
    write_lines(web.folder / "é 5%.txt", ["a"])
    assert list(ss.open(f"{web.url}/é 5%.txt?q=a b")) == ["a"]
    assert {path for _, path, _ in web.requests} == {"/%C3%A9%205%25.txt?q=a%20b"}


def test_dots_are_resolved_in_a_url_that_has_no_query(web):
    write_lines(web.folder / "a b.txt", ["a"])
    assert list(ss.open(f"{web.url}/absent/.././a b.txt")) == ["a"]


def test_a_wrong_pattern_is_named(web):
    with pytest.raises(ss.UsageError, match="must stand alone"):
        ss.open(f"{web.url}/a**.txt")


def presigned(site, names, seconds):
    from botocore.config import Config
    from botocore.session import Session

    client = Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=site.storage_options["endpoint_url"],
        aws_access_key_id=servers.KEY,
        aws_secret_access_key=servers.SECRET,
        config=Config(signature_version="s3v4"),
    )
    asked = {"Bucket": site.folder.name, "ResponseContentDisposition": 'inline; filename="x.csv"'}
    return [client.generate_presigned_url("get_object", asked | {"Key": n}, seconds) for n in names]


def test_presigned_urls_may_be_signed_again(s3, cache, tmp_path, monkeypatch):
    names = ["a b+c,d.txt.gz", "é~(1).txt.zst"]
    for name in names:
        write_lines(s3.folder / name, [f"{name} {n}" for n in range(20)])
    expected = list(ss.open(s3.folder).shuffle(seed=1))
    urls, output = presigned(s3, names, 600), tmp_path / "a.manifest"
    with pytest.raises(ss.StorageError, match="denied"):
        ss.open(urls[0].replace("Expires=600", "Expires=601"))
    ss.index(urls, output)
    with ss.Loader(ss.open(urls).shuffle(seed=1), workers=0) as loader:
        found, state = list(islice(loader, 5)), loader.state_dict()
    with scans() as scanned:
        ss.open(presigned(s3, names, 700))
        monkeypatch.setenv("SHARDSTREAM_CACHE", str(tmp_path / "another machine"))
        again = ss.open(ss.index(presigned(s3, names, 800), output))
    with ss.Loader(again.shuffle(seed=1), workers=1) as loader:
        loader.load_state_dict(state)
        assert (scanned, found + list(loader)) == ([], expected)
    stored = b"".join(path.read_bytes() for path in [output, *cache.rglob("*.manifest")])
    assert urls[0].rpartition("Signature=")[2].encode() not in stored
    assert servers.KEY.encode() not in stored


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("sv=1&sr=b&se=1&sp=r&sig=a", "sv=2&sr=b&se=2&sp=r&sig=b", True),
        ("Expires=1&Signature=a&Key-Pair-Id=k", "Expires=2&Signature=b&Key-Pair-Id=k", True),
        ("X-Goog-Credential=a&X-Goog-Signature=a", "X-Goog-Credential=b&X-Goog-Signature=b", True),
        ("sv=1&sig=a&snapshot=1", "sv=1&sig=a&snapshot=2", False),
        ("AWSAccessKeyId=k&Signature=a&versionId=1", "AWSAccessKeyId=k&Signature=a", False),
        ("token=a", "token=b", False),
        ("sig=a", "sig=b", False),
    ],
)
def test_only_a_known_signature_does_not_tell_files_apart(one, other, same):
    store = Storage()["http://127.0.0.1"]
    paths = {store.resolve(f"http://127.0.0.1/a.txt?{query}") for query in (one, other)}
    assert (len(paths) == 1) == same


def test_a_manifest_keeps_its_queries_however_it_is_opened_again(web):
    rows = write_corpus(web.folder, files=2)
    web.password = "hunter2"
    first, second = (ss.index(f"{web.url}/0000{n}.txt?token=hunter2") for n in range(2))
    assert list(ss.open([first, second])) == rows
    assert len(ss.index(first, rescan=True, storage_options={})) == len(first)


def test_a_containers_signature_covers_the_files_of_a_manifest(web):
    rows = write_corpus(web.folder / "container" / "data")
    ss.index(web.folder / "container", web.folder / "container" / "a.manifest")
    web.password = "sig=hunter2"
    assert list(ss.open(f"{web.url}/container/a.manifest?sv=1&sr=c&sig=hunter2")) == rows


@pytest.mark.parametrize("character", "/?#")
def test_a_password_that_breaks_its_url_is_not_shown(web, character):
    write_lines(web.folder / "a@b.txt", ["a"])
    url = f"{web.url}/a@b.txt"
    with pytest.raises(ss.UsageError, match="%2F") as failure:
        ss.open(url.replace("//", f"//me:hunter{character}hunter@"))
    assert "hunter" not in str(failure.value)
    assert list(ss.open(url)) == ["a"]


@needs("aiohttp", "3.10", "its error does not quote the link")
def test_the_signature_of_a_redirect_is_not_shown(web):
    web.meddle = lambda r: (302, {"Location": "ftp://127.0.0.1/a?sig=hunter2"}, b"")
    with pytest.raises(ss.StorageError, match=r"ftp://127.0.0.1/a") as failure:
        ss.open(f"{web.url}/a.txt")
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize("store", ["web", "s3"])
@pytest.mark.parametrize("exempt", [False, True])
def test_the_proxy_variables(request, monkeypatch, store, exempt):
    site = request.getfixturevalue(store)
    rows = write_corpus(site.folder, files=1)
    proxy, logins = servers.Site(site.folder), set()
    proxy.meddle = lambda r: logins.add(r.headers["Proxy-Authorization"])
    upstream = urlsplit(site.storage_options.get("endpoint_url", site.url)).port
    with servers.serving(proxy, upstream) as port:
        monkeypatch.setenv("http_proxy", f"http://me:word@127.0.0.1:{port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1" if exempt else "other.invalid")
        assert list(ss.open(site.url, storage_options=site.storage_options)) == rows
    assert len(proxy.requests) == (0 if exempt else len(site.requests))
    assert logins <= {f"Basic {base64.b64encode(b'me:word').decode()}"}


def test_https_goes_through_its_proxy(web, monkeypatch):
    web.meddle = lambda r: (403, {}, b"")
    monkeypatch.setenv("https_proxy", web.url)
    monkeypatch.setenv("no_proxy", "other.invalid")
    host = web.url.removeprefix("http://")
    with pytest.raises(ss.StorageError, match="denied"):
        ss.open(f"https://{host}/a.txt")
    assert web.requests == [("CONNECT", host, None)]
