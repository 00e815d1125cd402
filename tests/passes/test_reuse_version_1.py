"""Counts and folders that the first release stored. Do not make the golden files again."""

import json
import shutil
from pathlib import Path

import pytest

import shardstream as ss

GOLDEN = Path(__file__).parent / "golden"
KEPT = [n for n in range(1000) if n % 3]


def corpus(folder):
    rows = ({"id": n, "user": f"u{n * n % 41}", "ids": [n] * (n % 7 + 1)} for n in range(1000))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ss.open(folder / "rows.jsonl")


def kept(folder, divisor=3):
    return corpus(folder).filter(lambda row: row["id"] % divisor).map(lambda row: row["id"])


def identity(path):
    return path.stat().st_ino, path.stat().st_mtime_ns


def test_counts_of_version_1(tmp_path, caplog):
    """Those without a key are counted again, and then stored as version 2."""
    path = Path(shutil.copy(GOLDEN.parents[1] / "golden" / "version-1.counts", tmp_path))
    ds = corpus(tmp_path).filter(lambda row: row["id"] % 3)
    assert len(ds.counted(path, workers=0)) == 666
    assert "an earlier shardstream stored it" in caplog.text
    assert path.read_bytes().startswith(b"shardstream counts\n\x02\0\0\0")


@pytest.mark.parametrize(
    ("key", "divisor", "reused"), [("v1", 3, True), ("v2", 3, False), ("v1", 2, False)]
)
def test_counts_with_a_key(tmp_path, key, divisor, reused):
    path = Path(shutil.copy(GOLDEN / "keyed-1.counts", tmp_path))
    before = identity(path)
    ds = kept(tmp_path, divisor).counted(path, key=key, workers=0)
    assert list(ds) == [n for n in range(1000) if n % divisor]
    assert (identity(path) == before) == reused


@pytest.mark.parametrize(
    ("name", "key", "divisor", "reused"),
    [
        ("keyed", "v1", 3, True),
        ("keyed", "v2", 3, False),
        ("keyed", "v1", 2, False),
        ("keyed", None, 3, False),
        ("keyless", None, 3, False),
    ],
)
def test_a_written_folder(tmp_path, caplog, name, key, divisor, reused):
    out = shutil.copytree(GOLDEN / f"written-1-{name}", tmp_path / "out")
    assert list(ss.open(out)) == KEPT
    ds = kept(tmp_path, divisor).write(out, key=key, workers=0)
    assert list(ds) == [n for n in range(1000) if n % divisor]
    version = json.loads((out / ".shardstream-receipt.json").read_text())["version"]
    assert (version, "made again" in caplog.text) == ((1, False) if reused else (2, True))


def test_several_ranks_share_a_folder_without_a_key(tmp_path, monkeypatch):
    out = shutil.copytree(GOLDEN / "written-1-keyless", tmp_path / "out")
    before = identity(out)
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        with pytest.warns(ss.ShardstreamWarning, match="key="):
            assert list(kept(tmp_path).write(out, workers=0)) == KEPT
    assert identity(out) == before
