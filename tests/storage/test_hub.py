"""`hf://` against a mock of the hub, which `huggingface_hub`'s own client is shown to accept."""

import json
import logging
import pickle
import threading
from types import SimpleNamespace

import pytest

import shardstream as ss
from shardstream.engine import prefetch
from shardstream.storage import remote
from tests.support import scripts
from tests.support.hub import REPO, TOKEN, URL, mock_hub
from tests.support.versions import needs

pytest.importorskip("aiohttp")
pytest.importorskip("huggingface_hub")
pytest.importorskip("pyarrow")

from shardstream.storage import hub_client
from tests.support.parquet_files import documents, needed_bytes, rows_of

KEEPS_LINKS = needs("huggingface_hub", "1.0", "its client re-quotes the mock's awkward links")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_TOKEN", "hf_unknown_token")  # Else the user's own could be read.
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.endpoint)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield hub


def corpus(count, name="data/{:05}.parquet", rows=20, first=0):
    return {name.format(n): documents(first + n, rows, -(-rows // 2)) for n in range(count)}


def epoch(ds, workers=0):
    with ss.Loader(ds.shuffle(seed=0), workers=workers) as loader:
        return sorted(loader, key=lambda row: row["id"])


@KEEPS_LINKS
def test_the_mock_suits_the_hubs_own_client(hub, tmp_path):
    files = corpus(5, "data/a b#{}.parquet") | {"README.md": b"# Card"}
    commit, hub.page = hub.commit(files), 2
    hub.commit({"default/0.parquet": b"converted"}, "refs/convert/parquet")
    hub.gated = True
    script = f"""
        import json, pytest
        from huggingface_hub import HfApi, HfFileSystem, errors, hf_hub_download

        assert HfApi().endpoint == {hub.endpoint!r}
        api, system = HfApi(token={TOKEN!r}), HfFileSystem(token={TOKEN!r})
        repo = dict(repo_id={REPO!r}, repo_type="dataset")
        assert api.repo_info(**repo).sha == {commit!r}
        found = {{
            path: open(api.hf_hub_download(filename=path, **repo), "rb").read()
            for path in api.list_repo_files(**repo)
        }}
        for path, data in found.items():
            assert system.cat_file("{URL}/" + path, 1, 5) == data[1:5]
        assert system.cat_file("{URL}@refs/convert/parquet/default/0.parquet") == b"converted"
        with pytest.raises(errors.GatedRepoError):
            hf_hub_download(filename="README.md", token=False, cache_dir="other", **repo)
        with pytest.raises(errors.RevisionNotFoundError):
            api.repo_info(revision="other", **repo)
        with pytest.raises(errors.HfHubHTTPError, match="429"):
            for _ in range(40):
                api.repo_info(**repo)
        print(json.dumps({{path: data.hex() for path, data in found.items()}}))
    """
    hub.quota["api"] = 40
    found = json.loads(scripts.output(tmp_path, script)[0])
    assert found == {path: data.hex() for path, data in files.items()}
    assert hub.requests["cdn"] >= 10
    assert not hub.tokens_at_cdn


@pytest.mark.parametrize("fields", [None, ["id", "tokens"]])
def test_indexing_and_an_epoch_keep_to_the_quota(hub, monkeypatch, fields):
    """A twentieth of `benchmarks/checks/hub.py`: of its files, its quotas and its pages."""
    monkeypatch.setattr(prefetch, "FETCH_WORKER_BYTES", 0)
    files = corpus(100)
    hub.commit(files | {"README.md": b"# Card", ".gitattributes": b"*.parquet filter=lfs"})
    hub.quota, hub.page = {"api": 25, "resolvers": 150}, 50
    ds = ss.open(URL, fields=fields)
    assert hub.sent <= 1.01 * sum(map(len, files.values()))
    hub.sent = 0
    assert epoch(ds, workers=2) == rows_of(files.values(), fields)
    assert 1 <= hub.sent / needed_bytes(files.values(), fields) <= 1.2
    assert hub.requests["resolvers"] == 100
    assert not hub.requests["refused"]
    assert not hub.tokens_at_cdn


@pytest.mark.parametrize("name", ["{:03}.parquet", "data/part={:03}/0.parquet"])
def test_a_warm_cache_and_named_files_cost_no_request_for_each(hub, tmp_path, name):
    hub.commit(files := corpus(60, name, rows=1))
    manifest = ss.index([f"{URL}/{path}" for path in files], tmp_path / "m.manifest")
    assert hub.requests["api"] < 45
    expected = epoch(ss.open(manifest.path, fields=["id"]))
    hub.requests.clear()
    assert epoch(ss.open(manifest.path, fields=["id"])) == expected
    assert hub.requests["api"] < 45
    assert hub.requests["resolvers"] == hub.requests["cdn"] == 0


@pytest.mark.parametrize(
    ("source", "numbers"),
    [
        ("", [0, 1, 2]),
        ("@main/data/", [0, 1]),
        ("/data/*.parquet", [0]),
        ("/data/de*", [1]),
        ("/**/*%?#.parquet", [1]),
        ("/data/deep/b %?#.parquet", [1]),
        ("/*/a.parquet", [0, 2]),
        ("@refs/convert/parquet", [3]),
        ("@refs/convert/parquet/default/**/*.parquet", [3]),
        ("@refs%2Fconvert%2Fparquet/default", [3]),
        ("@v1.0/data", [4]),
    ],
)
def test_revisions_folders_and_patterns(hub, source, numbers):
    data = [documents(number, 2, 2) for number in range(5)]
    paths = "data/a.parquet", "data/deep/b %?#.parquet", "more/a.parquet"
    hub.commit(dict(zip(paths, data, strict=False)))
    hub.commit({"default/train/0000.parquet": data[3]}, "refs/convert/parquet")
    hub.commit({"data/a.parquet": data[4]}, "v1.0")
    assert list(ss.open(URL + source)) == rows_of(data[number] for number in numbers)


def test_small_files_come_from_the_hub_itself_with_the_token(hub):
    hub.commit({"a.jsonl": b'{"n": 1}\n{"n": 2}\n'})
    hub.gated = True
    assert list(ss.open(URL, storage_options={"token": TOKEN})) == [{"n": 1}, {"n": 2}]


def test_a_branch_that_moves_changes_no_run(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(prefetch, "FETCH_WORKER_BYTES", 0)
    first = hub.commit(old := corpus(4))
    manifest = ss.index(URL, tmp_path / "m.manifest")
    pinned = ss.index(f"{URL}@{first}", tmp_path / "pinned.manifest")
    ds = ss.open(manifest.path)
    assert epoch(ds.select("id"), workers=1) == rows_of(old.values(), ["id"])
    hub.commit(new := corpus(1, first=9))
    assert epoch(ds, workers=1) == rows_of(old.values())  # Its workers are new processes.
    with pytest.raises(ss.StaleManifestError, match=r"00000\.parquet has changed"):
        epoch(ss.open(manifest.path))
    assert epoch(ss.open(pinned.path)) == rows_of(old.values())
    hub.sent = 0
    again = ss.index(manifest)
    assert hub.sent == sum(map(len, new.values()))
    assert list(ss.open(again)) == rows_of((old | new).values())


def test_an_expired_link_is_renewed_quietly(hub, caplog):
    hub.commit(files := corpus(3))
    ds = ss.open(URL, fields=["id", "note"])
    hub.signatures.clear()
    with caplog.at_level(logging.WARNING):
        assert epoch(ds) == rows_of(files.values(), ["id", "note"])
    assert hub.requests["resolvers"] == 6
    assert not caplog.records


def test_requests_that_fail_or_stall_are_made_again(hub, monkeypatch, caplog):
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.001)
    hub.commit(files := corpus(1))
    hub.faults = [503, released := threading.Event(), 429]
    try:
        assert list(ss.open(URL, stall_timeout=1)) == rows_of(files.values())
    finally:
        released.set()
    assert "no byte came for 1 s" in caplog.text
    assert "Signature" not in caplog.text


@pytest.fixture
def waits(hub, monkeypatch):
    """The seconds of each wait for a quota. Each takes no time, and ends the window."""
    waits = []

    def pause(seconds):
        waits.append(seconds)
        hub.new_window()

    monkeypatch.setattr(hub_client, "pause", pause)
    monkeypatch.setattr(hub_client, "time", SimpleNamespace(monotonic=lambda: sum(waits)))
    return waits


def test_requests_wait_for_the_next_window_rather_than_pass_the_quota(hub, waits):
    hub.commit(files := corpus(1))
    ds = ss.open(URL)
    hub.signatures.clear()
    hub.new_window()
    hub.spend("resolvers", 2999)  # As another job would.
    assert list(ds) == rows_of(files.values())
    hub.signatures.clear()
    assert list(ds.select("id")) == rows_of(files.values(), ["id"])
    assert not hub.requests["refused"]
    assert len(waits) == 1


def test_a_refused_request_is_made_once_more_when_the_window_ends(hub, waits, caplog):
    hub.commit(files := corpus(1))
    hub.spend("api", 500)
    assert list(ss.open(URL)) == rows_of(files.values())
    assert hub.requests["refused"] == len(waits) == 1
    assert "'api' quota is used up" in caplog.text


@pytest.mark.parametrize(
    ("kind", "prefix"), [("models", ""), ("models", "models/"), ("spaces", "spaces/")]
)
def test_other_kinds_of_repository(hub, kind, prefix):
    hub.commit(files := corpus(1) | {"a.jsonl": b'{"n": 1}\n'})
    hub.kind = kind
    assert list(ss.open(f"hf://{prefix}{REPO}@main/a.jsonl")) == [{"n": 1}]
    assert list(ss.open(f"hf://{prefix}{REPO}/data")) == rows_of([files["data/00000.parquet"]])


@KEEPS_LINKS
def test_writing_sees_its_own_commits_and_those_of_others(hub, tmp_path):
    """It runs in a new process, since `huggingface_hub` reads HF_ENDPOINT when it is imported."""
    hub.commit(corpus(1) | {f"out/.shardstream-lock/{'0' * 32}": b"another writer's claim"})
    script = f"""
        from huggingface_hub import HfApi
        import shardstream as ss
        from shardstream.export import lease

        assert HfApi().endpoint == {hub.endpoint!r}
        claims = ["out/.shardstream-lock/{"0" * 32}"]

        class Clock:  # No claim lapses. The other writer ends during the first wait for it.
            monotonic = staticmethod(lambda: 0)

            def sleep(seconds):
                HfApi().delete_file(claims.pop(), {REPO!r}, repo_type="dataset")

        lease.time = Clock
        ds = ss.open(ss.index("{URL}/data", "{URL}/m.manifest"), fields=["id"])
        print(list(ds[7:8].write("{URL}/out", format="jsonl", compression=None)))
    """
    assert scripts.output(tmp_path, script)[0].strip() == "[{'id': 7}]"
    (part,) = (data for path, data in hub.files().items() if path.startswith("out/part-"))
    assert json.loads(part) == {"id": 7}
    assert len(ss.open(f"{URL}/m.manifest")) == 20


def test_refusals_say_what_to_do(hub, monkeypatch):
    hub.commit(corpus(1))
    hub.gated = True
    with pytest.raises(ss.StorageError, match=r"00000\.parquet .*gated.*HF_TOKEN"):
        ss.open(URL)
    with pytest.raises(ss.StorageError, match="does not exist, or is private"):
        ss.open("hf://datasets/owner/other")
    for missing in f"{URL}@other", f"{URL}/other/a.parquet", "hf://datasets/owner":
        with pytest.raises(ss.MissingFileError, match=missing):
            ss.open(missing)
    with pytest.raises(ss.UsageError, match="must stand alone"):
        ss.open(f"{URL}/data/0**.parquet")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert len(ss.open(URL)) == 20


@needs("aiohttp", "3.10", "an ftp link is no error")
def test_no_token_or_signature_is_stored_or_shown(hub, cache, monkeypatch):
    hub.commit(corpus(2))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    ds = ss.open(URL, retries=0)
    list(ds)
    assert TOKEN.encode() not in pickle.dumps(ds)
    for path in filter(lambda path: path.is_file(), cache.rglob("*")):
        assert TOKEN.encode() not in path.read_bytes()
        assert b"Signature" not in path.read_bytes()
    hub.signatures.clear()
    hub.cdn = hub.cdn.replace("http:", "ftp:")  # The client's error about this quotes the link.
    with pytest.raises(ss.StorageError, match="/xet/") as raised:
        list(ds.select("id"))
    assert "Signature" not in str(raised.value)
