import os
import shutil
from pathlib import Path

import pytest

from shardstream.errors import (
    BadFileError,
    BadRecordError,
    ShardstreamWarning,
    StaleManifestError,
    StorageError,
    UsageError,
)
from shardstream.indexer.build import index, open_manifest
from tests.support.corpora import (
    flipped,
    overwrite_unnoticed,
    read_all,
    rewrite,
    scans,
    write,
    write_corpus,
    write_jsonl,
    write_lines,
)


def test_open_writes_only_in_the_cache_and_scans_once(tmp_path, cache):
    rows = write_corpus(tmp_path)
    before = sorted(tmp_path.iterdir())
    with scans() as scanned:
        first, second = open_manifest(tmp_path), open_manifest(f"{tmp_path}/")
    assert scanned == [3]
    assert first.path == second.path
    assert [path for path in cache.rglob("*") if path.is_file()] == [Path(first.path)]
    assert sorted(tmp_path.iterdir()) == before
    assert read_all(second) == rows


@pytest.mark.parametrize("name", ["", "*.txt", "00000.txt"])
def test_index_writes_where_open_looks(tmp_path, name):
    write_corpus(tmp_path)
    path = index(tmp_path / name).path
    assert (path == str(tmp_path / "shardstream.manifest")) == (not name)
    with scans() as scanned:
        assert open_manifest(tmp_path / name).path == index(tmp_path / name).path == path
    assert scanned == []


@pytest.mark.parametrize("update", [index, open_manifest])
def test_an_update_scans_only_what_changed_and_equals_a_fresh_index(tmp_path, update):
    folder = tmp_path / "corpus"
    for name, value in zip("abcd", [1, "text", 3, 4], strict=True):
        write_jsonl(folder / f"{name}.jsonl", [{"x": value}])
    index(folder)
    (folder / "b.jsonl").unlink()
    rewrite(folder / "c.jsonl", b'{"x": 7}\n')
    write_jsonl(folder / "e.jsonl", [{"x": 5}])
    with scans() as scanned:
        updated = update(folder)
    assert scanned == [2]
    fresh = index(folder / "*.jsonl", tmp_path / "fresh.manifest")
    assert (updated.digest, updated.spec) == (fresh.digest, fresh.spec)
    assert repr(updated.spec) == "{'x': int64}"
    assert read_all(updated) == [{"x": x} for x in (1, 7, 4, 5)]


def test_a_rescan_outweighs_an_older_manifest_in_the_cache(tmp_path):
    path = write_lines(tmp_path / "a.txt", ["a", "b"])
    open_manifest(tmp_path)
    overwrite_unnoticed(path, b"abc\n")
    assert len(index(tmp_path)) == 2
    assert len(index(tmp_path, rescan=True)) == 1
    write_lines(tmp_path / "b.txt", ["d"])
    assert read_all(open_manifest(tmp_path)) == read_all(index(tmp_path)) == ["abc", "d"]


def test_a_named_manifest_is_stale_until_it_is_indexed(tmp_path):
    path = index(write_lines(tmp_path / "a.txt", ["a"]), tmp_path / "a.manifest").path
    write_lines(tmp_path / "a.txt", ["a", "b"])
    with pytest.raises(StaleManifestError, match=r"a.txt"):
        read_all(open_manifest(path))
    assert index(path).path == path
    assert read_all(open_manifest(path)) == ["a", "b"]


def test_a_copied_corpus_opens_without_a_scan_and_is_checked_as_it_is_read(tmp_path):
    rows = write_corpus(tmp_path / "here")
    digest = index(tmp_path / "here").digest
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "here")
    for path in (tmp_path / "there").iterdir():
        os.utime(path, (1, 1))
    with scans() as scanned:
        assert read_all(copy := open_manifest(tmp_path / "there")) == rows
    assert (scanned, copy.digest) == ([], digest)
    write_lines(tmp_path / "there" / "new.txt", ["new"])
    with scans() as scanned:
        for _ in range(2):
            assert read_all(open_manifest(tmp_path / "there")) == [*rows, "new"]
    assert scanned == [1]


def test_an_edit_in_a_renamed_folder_is_not_taken_for_a_copy(tmp_path):
    for name in "ab":
        write_lines(tmp_path / "old" / f"{name}.txt", [name])
    index(tmp_path / "old")
    rewrite((tmp_path / "old").rename(tmp_path / "new") / "b.txt", b"c\n")
    assert read_all(open_manifest(tmp_path / "new")) == ["a", "c"]


def test_a_manifest_beside_its_corpus_moves_with_it(tmp_path):
    rows = write_corpus(tmp_path / "old" / "data")
    index(tmp_path / "old" / "data", tmp_path / "old" / "indexes" / "all.manifest")
    (tmp_path / "old").rename(tmp_path / "new")
    (tmp_path / "link").symlink_to(tmp_path / "new" / "indexes")
    assert read_all(open_manifest(tmp_path / "link" / "all.manifest")) == rows


def test_a_folder_is_read_as_its_owner_indexed_it(tmp_path):
    write_lines(tmp_path / "a.data", ["1", "oops", "2"])
    with pytest.warns(ShardstreamWarning, match="Left out 1 bad record"):
        index(tmp_path, format="jsonl", on_bad="skip")
    with pytest.warns(ShardstreamWarning, match=r"a.data: record 1, at byte 2"):
        assert read_all(open_manifest(tmp_path)) == [1, 2]
    assert read_all(open_manifest(tmp_path, format="text")) == ["1", "oops", "2"]
    with pytest.raises(BadRecordError):
        index(tmp_path)


def test_an_earlier_skip_does_not_hide_a_bad_record(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", ["1", "oops"])
    with pytest.warns(ShardstreamWarning):
        assert len(open_manifest(path, on_bad="skip")) == 1
    with pytest.raises(BadRecordError, match='on_bad="skip"'):
        open_manifest(path)


def test_only_a_manifest_is_overwritten(tmp_path):
    write_corpus(tmp_path)
    before = (tmp_path / "00001.txt").read_bytes()
    for source in (tmp_path, tmp_path / "00000.txt", tmp_path / "00001.txt"):
        with pytest.raises(UsageError, match="will not be overwritten"):
            index(source, tmp_path / "00001.txt")
    assert (tmp_path / "00001.txt").read_bytes() == before
    with pytest.raises(StorageError, match="Not a directory"):
        index(tmp_path, tmp_path / "00001.txt" / "index")
    for _ in range(2):
        assert index(tmp_path, tmp_path / "index").file_count == 3


def test_another_tools_manifest_is_data(tmp_path):
    write_corpus(tmp_path / "corpus")
    foreign = write_lines(tmp_path / "train.manifest", ['{"audio": "a.wav"}'])
    with pytest.raises(UsageError, match="will not be overwritten"):
        index(tmp_path / "corpus", foreign)
    with pytest.raises(BadFileError, match="format="):
        open_manifest(foreign)
    ours = index(foreign, tmp_path / "ours.manifest", format="jsonl").path
    assert read_all(index(ours, format="jsonl")) == [{"audio": "a.wav"}]
    for damaged in (b"", flipped(Path(ours).read_bytes(), 0)):
        with pytest.raises(BadFileError, match="damaged"):
            open_manifest(write(tmp_path / "damaged.manifest", damaged), format="text")


@pytest.mark.parametrize("at", [0, 40, -1])
@pytest.mark.parametrize("update", [index, open_manifest])
def test_a_damaged_manifest_of_named_files_is_made_again(tmp_path, caplog, update, at):
    rows = write_corpus(tmp_path)
    path = Path(update(tmp_path).path)
    data = path.read_bytes()
    path.unlink()
    write(path, flipped(data, at % len(data)))
    assert read_all(update(tmp_path)) == rows
    assert "damaged" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"on_bad": "ignore"}, "on_bad"),
        ({"encoding": "klingon"}, "klingon"),
        ({"encoding": "hex"}, "hex"),
        ({"encoding": "latin-1", "format": "npy"}, "encoding="),
        ({"format": "xml"}, "xml"),
        ({"colour": 1}, "colour"),
        ({"max_record_bytes": "1GB"}, "max_record_bytes"),
        ({"storage_options": "x"}, "storage_options"),
        ({"workers": -1}, "workers"),
        ({"max_window_bytes": 0}, "max_window_bytes"),
    ],
)
def test_wrong_calls_are_named(tmp_path, options, words):
    write_corpus(tmp_path, files=1)
    with pytest.raises(UsageError, match=words):
        index(tmp_path, **options)
