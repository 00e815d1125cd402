import os

import numpy as np
import pytest

from shardstream.errors import MissingFileError
from shardstream.indexer.build import index
from shardstream.indexer.verify import verify
from tests.support import corpora
from tests.support.corpora import flipped, lines, overwrite_unnoticed, write_corpus, write_lines

small_shards = corpora.small_shards


def flip_unnoticed(path, at):
    overwrite_unnoticed(path, flipped(path.read_bytes(), at % path.stat().st_size))


def test_every_difference_is_listed(tmp_path, small_shards):
    write_corpus(tmp_path, files=5, count=2000)
    manifest = index(tmp_path)
    assert verify(tmp_path).differences == []
    flip_unnoticed(tmp_path / "00000.txt", -1)
    (tmp_path / "00001.txt").unlink()
    write_lines(tmp_path / "00002.txt", ["short"])
    os.utime(tmp_path / "00003.txt", (1, 1))
    write_lines(tmp_path / "new.txt", ["new"])
    found = [(os.path.basename(path), problem) for path, problem in verify(tmp_path).differences]
    assert [name for name, _ in found] == ["00000.txt", "00001.txt", "00002.txt", "new.txt"]
    for (_, problem), words in zip(
        found, ["to 1,999", "missing", "6 bytes", "not in"], strict=True
    ):
        assert words in problem
    assert len(verify(manifest.path).differences) == 3


@pytest.mark.parametrize(("name", "at"), [("a.txt.gz", 500), ("a.txt.gz", -6), ("a.npy", 20)])
def test_a_flip_in_an_archive_its_checksum_or_a_header_is_found(tmp_path, name, at):
    path = tmp_path / name
    if name == "a.npy":
        np.save(path, np.arange(9))
    else:
        write_lines(path, lines(100))
    index(path)
    flip_unnoticed(path, at)
    assert {difference.path for difference in verify(path).differences} == {str(path)}


def test_without_a_manifest_there_is_nothing_to_compare(tmp_path):
    write_corpus(tmp_path)
    with pytest.raises(MissingFileError, match="shardstream index"):
        verify(tmp_path)
