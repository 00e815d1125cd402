import base64
import logging
import pickle
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, islice
from threading import Thread

import numpy as np
import pytest

import shardstream as ss
from shardstream.errors import (
    MissingFileError,
    StaleManifestError,
    StorageError,
)
from shardstream.indexer.build import index, open_manifest
from shardstream.indexer.find import find
from shardstream.indexer.verify import verify
from shardstream.reading.reader import Reader
from shardstream.storage import remote
from shardstream.storage.cache import Cache
from shardstream.storage.local import Storage
from tests.support import corpora, servers
from tests.support.corpora import (
    bgzf,
    counting_io,
    flipped,
    lines,
    read_all,
    rewrite,
    scans,
    shuffled_equals,
    text_of,
    write,
    write_corpus,
    write_lines,
)

s3, web, small_shards = servers.s3, servers.web, corpora.small_shards
pytestmark = pytest.mark.usefixtures("small_shards")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.001)


@pytest.fixture(params=["web", "s3"])
def site(request):
    return request.getfixturevalue(request.param)


def opened(site, *names, **options):
    source = [f"{site.url}/{name}" for name in names] or site.url
    return open_manifest(source, storage_options=site.storage_options, **options)


def fetch_all(reader):
    fetcher = reader.fetcher(2)
    try:
        fetcher.request(np.arange(reader.manifest.records)).wait()
    finally:
        fetcher.close()


@pytest.mark.parametrize("trouble", [0, 0.05])
def test_a_remote_corpus_is_the_local_one(site, trouble):
    rows = [lines(count, seed) for seed, count in enumerate([1500, 0, 300, 300, 300])]
    for name, part in zip(["a.txt", "b.txt", "c d+é.txt.gz", "e.txt.zst"], rows, strict=False):
        write_lines(site.folder / name, part)
    write(site.folder / "f.txt.gz", bgzf(text_of(rows[-1])))
    site.failing = site.cutting = trouble
    manifest = opened(site)
    assert manifest.digest == open_manifest(site.folder).digest
    fetch_all(Reader(manifest))
    with counting_io() as moved:
        assert shuffled_equals(pickle.loads(pickle.dumps(manifest)), [*chain(*rows)])
    assert moved.fetched == 0
    assert verify(manifest).differences == []
    assert bool(site.faults) == bool(trouble)


def test_a_shuffled_split_resumes_on_workers_as_it_does_locally(site):
    write_corpus(site.folder, files=8, suffix=".txt.zst")
    site.failing = site.cutting = 0.05
    local, distant = (
        ss.open(source, **options).train_test_split(0.2)[0].shuffle(seed=1).batch(32)
        for source, options in [
            (site.folder, {}),
            (site.url, {"storage_options": site.storage_options}),
        ]
    )
    with ss.Loader(local, workers=0) as loader:
        expected = list(islice(loader, 5))
        state = loader.state_dict()
    with ss.Loader(distant, workers=2) as loader:
        loader.load_state_dict(state)
        assert expected + list(loader) == list(local)


def test_tables_are_read_remotely(site):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"a": range(100)}), site.folder / "x.parquet", row_group_size=30)
    with pa.ipc.new_stream(site.folder / "z.arrow", pa.schema({"a": pa.int64()})) as writer:
        writer.write_table(pa.table({"a": range(100)}), 30)
    assert shuffled_equals(opened(site, "z.arrow"), [{"a": a} for a in range(100)])
    np.save(site.folder / "y.npy", np.arange(50))
    assert shuffled_equals(opened(site, "x.parquet"), [{"a": a} for a in range(100)])
    assert shuffled_equals(opened(site, "y.npy"), list(range(50)))


def test_one_record_costs_one_shard(site):
    rows = write_corpus(site.folder, files=1, count=3000)
    reader = Reader(opened(site))
    with counting_io() as moved:
        assert reader.read([1500]).elements() == [rows[1500]]
    assert 0 < moved.fetched <= 1.5 * corpora.SHARD


def test_listings_of_more_than_one_page(s3):
    write_corpus(s3.folder / "deep" / "er", files=1010, count=1)
    write(s3.folder / "deep" / "README.md", b"about")
    for name in ("deep/", "deep/*/0*.txt", "deep/e*"):
        found = find(f"{s3.url}/{name}", Storage(s3.storage_options))
        assert [file.path for file in found.files] == [
            f"{s3.url}/deep/er/{number:05}.txt" for number in range(1010)
        ]


def test_a_manifest_uploaded_with_its_corpus_is_fetched_as_needed(site, tmp_path):
    rows = [str(number) for number in range(400_000)]
    write_lines(tmp_path / "local" / "a.txt", rows)
    size = (tmp_path / "local" / index(tmp_path / "local").path).stat().st_size
    shutil.copytree(tmp_path / "local", site.folder / "copy")
    with scans() as scanned, counting_io() as moved:
        manifest = opened(site, "copy")
        assert Reader(manifest).read([7]).elements() == ["7"]
    assert scanned == []
    assert moved.fetched < size / 2


def test_clearing_the_cache_frees_a_remote_manifest_and_harms_no_reader(site, cache):
    rows = [str(number) for number in range(1_500_000)]
    write_lines(site.folder / "corpus" / "a.txt", rows)
    index(site.folder / "corpus")
    manifest = opened(site, "corpus")
    assert list(cache.rglob("*.mirror"))
    Cache.configured().clear()
    assert not list(cache.rglob("*.mirror"))
    assert Reader(manifest).read([0, 1_000_000]).elements() == ["0", "1000000"]


def test_a_manifest_can_be_written_to_a_bucket(s3):
    rows = write_corpus(s3.folder / "data")
    output = f"{s3.url}/indexes/all.manifest"
    assert index(f"{s3.url}/data", output, storage_options=s3.storage_options).path == output
    assert read_all(open_manifest(s3.folder / "indexes" / "all.manifest")) == rows


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("change", ["flip", "append", "cut", "delete"])
def test_a_changed_object_is_stale(site, change, warm):
    write_corpus(site.folder)
    manifest = opened(site)
    if warm:
        fetch_all(Reader(manifest))
    path = site.folder / "00001.txt"
    data = path.read_bytes()
    if change == "delete":
        path.unlink()
    else:
        rewrite(path, {"flip": flipped(data, 9), "append": data + b"x\n", "cut": data[:9]}[change])
    for use in (fetch_all, lambda reader: reader.read(np.arange(600))):
        with pytest.raises(StaleManifestError, match=r"00001.txt"):
            use(Reader(manifest))


def test_a_server_that_ignores_ranges(web):
    rows = write_corpus(web.folder)
    web.ranges = False
    assert shuffled_equals(opened(web), rows)


def test_what_is_missing_denied_or_down_is_named(site):
    write_corpus(site.folder, files=1)
    with pytest.raises(MissingFileError, match=r"nothing.txt"):
        opened(site, "nothing.txt")
    site.password = "x"
    if site.storage_options:
        site.storage_options = {**site.storage_options, "secret": "wrong"}
    with pytest.raises(StorageError, match=r"00000.txt is denied.*storage_options"):
        opened(site, "00000.txt")


def test_a_server_that_keeps_failing_is_not_taken_for_a_missing_file(web):
    web.failing = 1
    with pytest.raises(StorageError, match=r"a.txt failed 9 times: HTTP 503"):
        opened(web, "a.txt")


def test_the_pages_of_pythons_own_web_server_list_a_folder(tmp_path):
    pytest.importorskip("aiohttp")
    names = ["a 100%.txt", "b&c#.txt", "sub/d.txt", "é.txt"]
    for name in [*names, ".git/e.txt", "README.md"]:
        write_lines(tmp_path / "data" / name, [name])
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/data"
        try:
            for ending in ("", "/", "/*", "/**/*.txt"):
                assert read_all(open_manifest(url + ending)) == names
            assert read_all(open_manifest(f"{url}/[ab]*.txt")) == names[:2]
        finally:
            server.shutdown()


def assert_nowhere(secrets, folder, *texts):
    stored = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    names = [str(path) for path in folder.rglob("*")]
    assert stored
    for secret in secrets:
        assert not any(secret.encode() in data for data in stored)
        assert not any(secret in text for text in (*names, *texts))


@pytest.mark.parametrize(
    "form", ["http://{host}/00000.txt?sig=hunter2", "http://me:hunter2@{host}/00000.txt"]
)
def test_credentials_in_a_url_are_used_and_never_kept(web, cache, caplog, form):
    caplog.set_level(logging.DEBUG, "shardstream")
    rows = write_corpus(web.folder, files=1)
    web.password = "hunter2" if "?" in form else base64.b64encode(b"me:hunter2").decode()
    manifest = open_manifest(form.format(host=web.url.removeprefix("http://")))
    assert read_all(pickle.loads(pickle.dumps(manifest)))[:3] == rows[:3]
    web.failing = 1
    with pytest.raises(StorageError) as failure:
        read_all(manifest)
    texts = caplog.text, str(failure.value), manifest.path, manifest.file_path(0)
    assert_nowhere(["hunter2"], cache, *texts)


def test_storage_options_are_never_kept(s3, cache, caplog):
    caplog.set_level(logging.DEBUG, "shardstream")
    rows = write_corpus(s3.folder)
    assert read_all(opened(s3)) == rows
    assert_nowhere([servers.KEY, servers.SECRET], cache, caplog.text)
