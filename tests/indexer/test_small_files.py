import gzip
import os

import pytest

import shardstream as ss
from shardstream.indexer.read_options import ReadOptions
from shardstream.indexer.scan import Scanner
from shardstream.indexer.small_files import scan_group
from shardstream.storage.local import LOCAL, Storage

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
def test_a_group_is_indexed_as_its_files_are_alone(tmp_path, format):
    contents = [*CONTENTS[format], gzip.compress(CONTENTS[format][0])]
    files = [written(tmp_path / str(number), data) for number, data in enumerate(contents)]
    scanner = scanner_of(format)
    for found, alone in zip(scan_group(scanner, files), map(scanner.scan_file, files), strict=True):
        assert found.offsets.tobytes() == alone.offsets.tobytes()
        assert found._replace(offsets=None) == alone._replace(offsets=None)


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
