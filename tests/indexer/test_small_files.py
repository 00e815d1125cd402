import gzip
import os
import random

import pytest

import shardstream as ss
from shardstream.indexer.read_options import ReadOptions
from shardstream.indexer.scan import Scanner
from shardstream.indexer.small_files import scan_group
from shardstream.storage.local import LOCAL, Storage
from tests.support.corpora import scans

CONTENTS = {
    "text": [b"a\r\n\nb", b"\xef\xbb\xbfa\n", b"\xef\xbb\xbf", b"", b"x^y\n", b"a\n\xff\nb\n"],
    "jsonl": [
        b'{"a": 1}\n\n{"b": [2]}',
        b'[\n{"a": 1},\n{"a": 2}]',
        b'{"a": [{"b": 1}]}',
        b"1\n{\n",
    ],
    "csv": [b"a,b\n1,2\n", b"a,b\n", b"Title\n\na;b\n1;x\n2;y\n"],
}


def scanner_of(format, skip=True):
    return Scanner(ReadOptions(format).to_settings(format), Storage(), skip)


def written(path, data):
    path.write_bytes(data)
    return LOCAL.stat(str(path))


@pytest.mark.parametrize("format", CONTENTS)
@pytest.mark.filterwarnings("ignore::shardstream.ShardstreamWarning")
def test_a_group_is_indexed_as_its_files_are_alone(tmp_path, monkeypatch, format):
    contents = [*CONTENTS[format], gzip.compress(CONTENTS[format][0])] * 20
    paths = [written(tmp_path / str(number), data).path for number, data in enumerate(contents)]
    paths += paths[5::-1]
    ss.index(paths, tmp_path / "groups", format=format, on_bad="skip", workers=1)
    monkeypatch.setattr("shardstream.indexer.small_files.is_small", lambda file: False)
    ss.index(paths, tmp_path / "alone", format=format, on_bad="skip", workers=1)
    assert (tmp_path / "groups").read_bytes() == (tmp_path / "alone").read_bytes()


def test_the_scans_of_a_failed_run_serve_other_files_in_another_order(tmp_path):
    rows = {tmp_path / f"{n}.txt": [f"{n} {'x' * k}" for k in range(n % 4 + 1)] for n in range(200)}
    for path, lines in rows.items():
        path.write_text("\n".join(lines))
    bad = written(tmp_path / "bad.txt", b"\xff").path
    with pytest.raises(ss.ShardstreamError, match="UTF-8"):
        ss.index([*rows, bad], tmp_path / "manifest", workers=1)
    for paths in random.Random(0).sample(list(rows), 150), list(rows):
        with scans() as scanned:
            manifest = ss.index(paths, tmp_path / "manifest")
        assert list(ss.open(manifest)) == [line for path in paths for line in rows[path]]
        assert scanned[0] < 60
        longest = max(len(line) for path in paths for line in rows[path])
        assert ss.open(manifest).spec.lengths.longest == longest


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [("a", b"a\rb\rc", "carriage"), ("a.gz", b"a\n", "name says gzip"), ("a", b"\xff", "UTF-8")],
)
def test_a_bad_file_is_named(tmp_path, name, data, message):
    with pytest.raises(ss.ShardstreamError, match=f"{name}.*{message}"):
        scan_group(scanner_of("text", skip=False), [written(tmp_path / name, data)])


def test_a_file_that_changed_after_it_was_listed_is_named(tmp_path):
    file = written(tmp_path / "a", b"a\n")
    os.utime(file.path, (1, 1))
    with pytest.raises(ss.StaleManifestError, match="while it was being indexed"):
        scan_group(scanner_of("text"), [file])
