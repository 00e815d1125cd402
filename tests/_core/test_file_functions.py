import os

import pytest

from shardstream import _core


def listed(path):
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns


def test_only_files_that_are_as_they_were_listed_are_read(tmp_path):
    paths = [tmp_path / name for name in ("kept \udcff", "grown", "cut", "touched", "gone", "pipe")]
    for path in paths:
        path.write_bytes(b"abc")
        os.utime(path, ns=(0, 1_234_567_890_000))
    files = list(map(listed, paths))
    _, grown, cut, touched, gone, pipe = paths
    for path, data in (grown, b"abcd"), (cut, b"ab"):
        path.write_bytes(data)
        os.utime(path, ns=(0, 1_234_567_890_000))
    os.utime(touched, (1, 1))
    gone.unlink()
    pipe.unlink()
    os.mkfifo(pipe)
    assert _core.read_files(iter(files)) == [b"abc", *[None] * 5]
    assert _core.read_files([]) == []


@pytest.mark.parametrize("file", [("a", -1, 0), ("a\0", 1, 0), ("a", 1), ["a", 1, 0], (1, 1, 0)])
def test_bad_arguments_are_refused(tmp_path, file):
    with pytest.raises((ValueError, TypeError)):
        _core.read_files([listed(tmp_path), file])
