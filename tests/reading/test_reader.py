import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from shardstream.blocks.destination import Destination
from shardstream.errors import ElementError, PositionError, StaleManifestError
from shardstream.formats.text import Text
from shardstream.indexer.build import open_manifest
from shardstream.reading.reader import Reader
from tests.support import corpora
from tests.support.corpora import counting_io, flipped, rewrite, text_of, write_corpus, write_jsonl
from tests.support.leaks import no_leaks

small_shards = corpora.small_shards
pytestmark = pytest.mark.usefixtures("small_shards")


def mappings(folder):
    return Path("/proc/self/maps").read_text().count(str(folder))


@pytest.mark.parametrize("suffix", [".txt", ".txt.zst"])
def test_any_positions_in_any_order_from_any_thread(tmp_path, suffix):
    rows = write_corpus(tmp_path, suffix=suffix)
    reader = pickle.loads(pickle.dumps(Reader(open_manifest(tmp_path))))
    assert reader.needs_fetching == (suffix != ".txt")
    draws = [np.random.default_rng(size).integers(0, 600, size) for size in (0, 1, 2, 50, 5000) * 4]
    with ThreadPoolExecutor(4) as threads:
        for positions, block in zip(draws, threads.map(reader.read, draws), strict=True):
            assert block.elements() == [rows[at] for at in positions]
    with counting_io() as moved:
        assert reader.raw([599, 0]) == [text_of([rows[599]]), text_of([rows[0]])]
    assert moved.read == len(text_of([rows[599], rows[0]]))
    for position in (-1, 600):
        with pytest.raises(PositionError):
            reader.read([position])


def test_mappings_are_bounded_hold_no_descriptor_and_end_with_the_reader(tmp_path, monkeypatch):
    for module in ("open_shards", "reader"):
        monkeypatch.setattr(f"shardstream.reading.{module}.MAX_MAPPINGS", 16)
    rows = write_corpus(tmp_path, files=100, count=2)
    reader = Reader(open_manifest(tmp_path))
    with no_leaks():
        assert reader.read(np.arange(200)[::-1]).elements() == rows[::-1]
    assert 0 < mappings(tmp_path) <= 16
    del reader
    assert mappings(tmp_path) == 0


def test_a_shard_is_prefetched_once_and_only_when_the_rest_is_likely_wanted(tmp_path, monkeypatch):
    prefetched = []
    monkeypatch.setattr("shardstream.reading.open_shards.read_ahead", prefetched.append)
    write_corpus(tmp_path, count=20)
    reader, counts = Reader(open_manifest(tmp_path)), []
    for positions in ([0, 20], [1], [2], [3], range(20, 60), range(60)):
        reader.read(positions)
        counts.append(len(prefetched))
    assert counts == [0, 0, 1, 1, 3, 3]
    Reader(open_manifest(tmp_path, format="files")).read([0])
    assert len(prefetched) == 4


def replace(path, data):
    rewrite(path.with_name("00000" + "".join(path.suffixes)), data)
    path.with_name("00000" + "".join(path.suffixes)).rename(path)
    os.utime(path, (1, 1))


CHANGES = {
    "appended to": lambda path, data: rewrite(path, data + b"more\n"),
    "cut": lambda path, data: rewrite(path, data[:10]),
    "edited": lambda path, data: rewrite(path, flipped(data, 40)),
    "replaced": lambda path, data: replace(path, flipped(data, 40)),
    "deleted": lambda path, data: path.unlink(),
}


@pytest.mark.parametrize("begun", [False, True])
@pytest.mark.parametrize("suffix", [".txt", ".txt.gz"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_file_is_stale(tmp_path, change, suffix, begun):
    rows = write_corpus(tmp_path, suffix=suffix)
    reader = Reader(open_manifest(tmp_path))
    if begun:
        reader.read(np.arange(600))
    path = tmp_path / f"00001{suffix}"
    CHANGES[change](path, path.read_bytes())
    for _ in range(2):
        with pytest.raises(StaleManifestError, match=path.name):
            reader.read([200, 500])
    assert reader.read([500]).elements() == [rows[500]]


@pytest.mark.parametrize("suffix", [".txt", ".txt.gz"])
def test_another_time_alone_is_no_change(tmp_path, suffix):
    rows = write_corpus(tmp_path, suffix=suffix)
    reader = Reader(open_manifest(tmp_path))
    for time in (1, 2):
        os.utime(tmp_path / f"00001{suffix}", (time, time))
        assert reader.read(np.arange(600)).elements() == rows


def test_a_change_in_the_middle_of_a_read_gives_no_wrong_record(tmp_path, monkeypatch):
    write_corpus(tmp_path, files=1)
    path, decode = tmp_path / "00000.txt", Text.decode

    def change_then_decode(*arguments):
        with path.open("r+b") as file:
            file.write(b"9")
        os.utime(path, (1, 1))
        return decode(*arguments)

    monkeypatch.setattr(Text, "decode", change_then_decode)
    with pytest.raises(StaleManifestError, match=r"00000.txt"):
        Reader(open_manifest(tmp_path)).read([0])


def test_bytes_that_a_decoder_refuses_are_traced_to_their_file(tmp_path):
    for name in "ab":
        path = write_jsonl(tmp_path / f"{name}.jsonl", [{"x": 123}])
    reader = Reader(open_manifest(tmp_path))
    corpora.overwrite_unnoticed(path, b'{"x": "a"}\n')
    with pytest.raises(StaleManifestError, match=r"b.jsonl"):
        reader.read([0, 1])


@pytest.mark.parametrize("bug", [TypeError, KeyError, ValueError])
def test_a_decoders_bug_names_the_record_and_not_the_manifest(tmp_path, monkeypatch, bug):
    rows, decode = write_corpus(tmp_path), Text.decode

    def faulty(*arguments):
        block = decode(*arguments)
        if rows[207] in block.elements():
            raise bug("oops")
        return block

    reader = Reader(open_manifest(tmp_path))
    monkeypatch.setattr(Text, "decode", faulty)
    with pytest.raises(ElementError, match=r"00001.txt: record 7 .*oops") as caught:
        reader.read(np.arange(600)[::-1])
    assert "The manifest" not in str(caught.value)
    assert isinstance(caught.value.__cause__, bug)


def test_a_bad_argument_is_not_blamed_on_the_manifest(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((4, 3)))
    reader = Reader(open_manifest(tmp_path))
    with pytest.raises(TypeError, match="not callable"):
        reader.read([0, 1], Destination(None))
    for position in -1, 4:
        with pytest.raises(PositionError):
            reader.locate(position)
