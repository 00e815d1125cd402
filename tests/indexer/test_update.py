import os
import shutil

import pytest

from shardstream.formats.text import Text
from shardstream.indexer.build import index, open_manifest
from tests.support.corpora import read_all, scans, write_lines


@pytest.fixture
def old(tmp_path, monkeypatch):
    """The path of a manifest of two files, made before the format's version was raised to 2."""
    paths = [write_lines(tmp_path / name, [name]) for name in ("a.txt", "b.txt")]
    path = index(paths, tmp_path / "old.manifest").path
    monkeypatch.setattr(Text, "version", 2)
    return path


def test_a_manifest_has_the_version_of_its_oldest_scan(tmp_path, old):
    write_lines(tmp_path / "a.txt", ["longer", "than before"])
    assert index(old).settings.version == 1
    assert index(old, rescan=True).settings.version == 2


def test_the_version_is_raised_once_every_file_has_changed(tmp_path, old):
    for name in "a.txt", "b.txt":
        write_lines(tmp_path / name, ["longer", "than before"])
    assert index(old).settings.version == 2


def test_old_scans_do_not_pass_for_current_in_a_joined_manifest(tmp_path, old):
    source = [old, write_lines(tmp_path / "c.txt", ["c"])]
    assert index(source, tmp_path / "shardstream.manifest").settings.version == 1
    with scans() as scanned:
        assert index(tmp_path).settings.version == 2
    assert scanned == [3]


@pytest.mark.filterwarnings("ignore:Left out")
def test_a_copied_folder_keeps_the_scan_of_an_earlier_version(tmp_path, monkeypatch):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/a.txt").write_bytes(b"a\n\xff\nb\n")
    index(tmp_path / "first", on_bad="skip")
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    os.utime(copy / "a.txt", (1, 1))
    monkeypatch.setattr(Text, "version", 2)
    with scans() as scanned:
        assert read_all(open_manifest(copy)) == read_all(open_manifest(copy)) == ["a", "b"]
    assert scanned == []
    (copy / "b.txt").write_bytes(b"c\n")
    assert read_all(open_manifest(copy, on_bad="skip")) == ["a", "b", "c"]
