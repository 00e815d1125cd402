import mmap
import os

import numpy as np
import psutil
import pytest

from shardstream import _core

DATA = bytes(range(251)) * 400


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path / "data"


def mapped(path, offset, length, writable=False):
    with path.open("r+b" if writable else "rb") as file:
        return _core.Mapping(file.fileno(), offset, length, writable)


@pytest.mark.parametrize(("offset", "length"), [(0, len(DATA)), (70_001, 9), (5, 0), (0, 0)])
def test_any_range_is_read_without_a_descriptor(path, offset, length):
    mapping = mapped(path, offset, length)
    assert str(path) not in [file.path for file in psutil.Process().open_files()]
    mapping.advise(mmap.MADV_WILLNEED, length // 2, length - length // 2)
    assert len(mapping) == length
    assert bytes(mapping) == DATA[offset : offset + length]
    assert memoryview(mapping).readonly


def test_writes_reach_the_file(path):
    memoryview(mapped(path, 4097, 2, writable=True))[:] = b"hi"
    assert path.read_bytes() == DATA[:4097] + b"hi" + DATA[4099:]


@pytest.mark.skipif(not psutil.LINUX, reason="needs the list of a process's maps")
def test_it_lasts_as_long_as_its_last_view(path):
    def is_mapped():
        return str(path) in [region.path for region in psutil.Process().memory_maps()]

    view = np.frombuffer(mapped(path, 0, len(DATA)), np.uint8)[10:]
    assert is_mapped()
    assert view[0] == 10
    del view
    assert not is_mapped()


def test_refusals(path):
    with pytest.raises(OSError, match=os.strerror(9)):
        _core.Mapping(-1, 0, 1, False)
    with pytest.raises(ValueError, match="negative"):
        mapped(path, -1, 1)
    for start, length in (-1, 1), (0, 11), (11, 0):
        with pytest.raises(ValueError, match="not all in"):
            mapped(path, 0, 10).advise(mmap.MADV_WILLNEED, start, length)
