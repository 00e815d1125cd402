import numpy as np
import pytest

import shardstream as ss
from shardstream.errors import BadFileError, UsageError


@pytest.mark.filterwarnings("ignore:.*too few for one element")
@pytest.mark.parametrize("dtype", [np.uint16, ">i4"])
@pytest.mark.parametrize(("length", "step"), [(4, None), (5, 4), (2, 7), (11, 1)])
def test_windows_never_span_files(tmp_path, dtype, length, step):
    files = [range(0), range(3), range(10, 21), range(30, 50)]
    for number, values in enumerate(files):
        np.array(values, dtype).tofile(tmp_path / f"{number}.bin")
    expected = [
        list(values[start : start + length])
        for values in files
        for start in range(0, len(values) - length + 1, step or length)
    ]
    ds = ss.open(tmp_path, dtype=dtype, length=length, step=step)
    assert [row.tolist() for row in ds] == expected
    assert ds[0].dtype == ds.spec.dtype == np.dtype(dtype).newbyteorder("=")


def test_files_too_short_for_an_element_are_reported(tmp_path):
    for name, count in zip("abcd", [3, 4, 0, 2], strict=True):
        np.arange(count, dtype="u2").tofile(tmp_path / f"{name}.bin")
    with pytest.warns(ss.ShardstreamWarning, match="A bin file has 3 values.*length=4"):
        assert len(ss.open(tmp_path / "a.bin", dtype="u2", length=4)) == 0
    with pytest.warns(ss.ShardstreamWarning, match="2 bin files have at most 3 values"):
        assert [row.tolist() for row in ss.open(tmp_path, dtype="u2", length=4)] == [[0, 1, 2, 3]]


def test_windows_overlap_across_sections(tmp_path):
    np.arange(3_000_000, dtype=np.int32).tofile(tmp_path / "a.bin")
    ds = ss.open(tmp_path, dtype="int32", length=1025, step=1024)
    (batch,) = ds.batch(len(ds))
    np.testing.assert_array_equal(batch, np.arange(2929)[:, None] * 1024 + np.arange(1025))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "uint16"},
        {"dtype": "word", "length": 2},
        {"dtype": "u2", "length": 0},
        {"dtype": "u2,(", "length": 2},
        {"dtype": "u2", "length": 2, "step": 2**62},
    ],
)
def test_options_are_needed(tmp_path, options):
    (tmp_path / "a.bin").write_bytes(bytes(8))
    with pytest.raises(UsageError, match="dtype="):
        ss.open(tmp_path, **options)


def test_a_wrong_size_or_a_header_is_refused(tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(7))
    np.save(tmp_path / "b.npy", np.arange(8))
    with pytest.raises(BadFileError, match="whole number of uint16"):
        ss.open(tmp_path / "a.bin", dtype="uint16", length=2)
    with pytest.raises(BadFileError, match="npy header"):
        ss.open(tmp_path / "b.npy", format="bin", dtype="uint16", length=2)
