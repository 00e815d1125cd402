"""Every format that takes `length=` gives the same windows, also after a copy."""

import numpy as np
import pytest

import shardstream as ss
from shardstream.export import copies
from shardstream.indexer.build import open_manifest
from tests.support.token_files import llmc_file, write_megatron

WRITERS = {
    "llm.c": lambda at, n: at.with_suffix(".bin").write_bytes(llmc_file(np.arange(n, dtype="u4"))),
    "npy": lambda at, n: np.save(at, np.arange(n, dtype="i4")),
    "big-endian npy": lambda at, n: np.save(at, np.arange(n, dtype=">i4")),
    "megatron": lambda at, n: write_megatron(at, [[n // 2], [], [0, n - n // 2]], "int32"),
}


@pytest.fixture(params=WRITERS)
def write(request):
    return WRITERS[request.param]


@pytest.mark.parametrize(("length", "step"), [(4, None), (5, 4), (2, 7), (1025, 1024)])
def test_windows_are_slices_of_each_file(tmp_path, write, length, step):
    counts = [1100, 0, 1_200_000 if length > 5 else 23]
    for number, count in enumerate(counts):
        write(tmp_path / str(number), count)
    starts = np.concatenate([np.arange(0, n - length + 1, step or length) for n in counts])
    [batch] = ss.open(tmp_path, length=length, step=step).batch(len(starts) + 1)
    np.testing.assert_array_equal(batch, starts[:, None] + np.arange(length))
    assert batch.dtype.isnative


def test_short_files_and_overlapping_splits_warn(tmp_path, write):
    write(tmp_path / "a", 100)
    with pytest.warns(ss.ShardstreamWarning, match="has 100 values.*length=101"):
        assert len(ss.open(tmp_path, length=101)) == 0
    with pytest.warns(ss.ShardstreamWarning, match="overlap|share"):
        ss.open(tmp_path, length=10, step=2).train_test_split(0.5)


def test_copies_have_the_same_windows(tmp_path, write):
    (tmp_path / "in").mkdir()
    write(tmp_path / "in" / "a", 9)
    manifest = open_manifest(tmp_path / "in", length=3, step=2)
    part = copies.export(manifest, np.array([0, 1, 3]), tmp_path / "part")
    assert [row.tolist() for row in ss.open(part.path)] == [[0, 1, 2], [2, 3, 4], [6, 7, 8]]
    assert ss.open(copies.convert(manifest, tmp_path / "whole").path)[2].tolist() == [4, 5, 6]


def test_windows_need_a_length_and_one_axis_of_numbers(tmp_path):
    for array in (np.zeros((4, 4)), np.array(["a", "b"])):
        np.save(tmp_path / "a.npy", array)
        with pytest.raises(ss.BadFileError, match=r"a\.npy: .* one axis of numbers"):
            ss.open(tmp_path, length=2)
    with pytest.raises(ss.UsageError, match="length="):
        ss.open(tmp_path, step=2)


def test_npy_without_windows_stores_no_options(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    assert open_manifest(tmp_path).settings.options == {}  # Or saved states would not fit.
