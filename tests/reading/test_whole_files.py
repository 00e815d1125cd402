import json
import os
import random

import pytest

import shardstream as ss
from shardstream.reading import whole_files
from shardstream.reading.data_file import DataFile
from tests.support.corpora import write_lines


@pytest.fixture(params=[3, 1024])
def rows(tmp_path, monkeypatch, request):
    """The records of 20 small files, some of them empty."""
    monkeypatch.setattr(whole_files, "MANY_FILES", 2)
    monkeypatch.setattr(whole_files, "_FILES_AT_ONCE", request.param)
    files = [[{"id": 9 * n + k, "ids": [n] * (k + 1)} for k in range(n % 4)] for n in range(20)]
    for number, records in enumerate(files):
        write_lines(tmp_path / f"{number:02}.jsonl", list(map(json.dumps, records)))
    return [record for records in files for record in records]


def test_small_files_are_read_without_being_mapped(tmp_path, rows, monkeypatch):
    monkeypatch.delattr(DataFile, "map")
    order = random.Random(0).choices(range(len(rows)), k=100)
    picked = ss.open(tmp_path)[order]
    assert list(picked) == [rows[at] for at in order]
    padded = [ids for batch in picked.pad(3).batch(7) for ids in batch["ids"].tolist()]
    assert padded == [[*rows[at]["ids"], 0, 0][:3] for at in order]


def test_large_and_touched_files_keep_their_places(tmp_path, rows):
    rows.append({"id": -1, "ids": [1] * 30_000})
    write_lines(tmp_path / "20.jsonl", [json.dumps(rows[-1])])
    records, order = ss.open(tmp_path), random.Random(0).choices(range(len(rows)), k=200)
    os.utime(tmp_path / "03.jsonl", (1, 1))
    assert list(records[order]) == [rows[at] for at in order]


def test_each_file_is_decoded_in_its_own_context(tmp_path, monkeypatch):
    monkeypatch.setattr(whole_files, "MANY_FILES", 2)
    write_lines(tmp_path / "0.csv", ["a,b", "1,2"])
    write_lines(tmp_path / "1.csv", ["b,a", "3,4"])
    assert list(ss.open(tmp_path)) == [{"a": 1, "b": 2}, {"a": 4, "b": 3}]


def test_a_changed_file_is_named(tmp_path, rows):
    records, path = ss.open(tmp_path), tmp_path / "03.jsonl"
    path.write_text(path.read_text().replace("3", "4"))
    os.utime(path, (1, 1))
    with pytest.raises(ss.StaleManifestError, match=r"03\.jsonl has changed"):
        list(records)
