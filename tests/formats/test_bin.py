import shutil

import numpy as np
import pytest

import shardstream as ss
from shardstream.errors import BadFileError, UsageError
from tests.support.token_files import GOLDEN, llmc_file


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


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("options", [{}, {"offset": 1024}])
def test_an_llmc_header_gives_the_dtype_and_is_not_data(tmp_path, dtype, options):
    (tmp_path / "a.bin").write_bytes(llmc_file(np.arange(9, dtype=dtype)))
    for given in (None, dtype):
        ds = ss.open(tmp_path, dtype=given, length=5, step=4, **options)
        assert [row.tolist() for row in ds] == [[0, 1, 2, 3, 4], [4, 5, 6, 7, 8]]
        assert ds[0].dtype == ds.spec.dtype == dtype
    with pytest.raises(BadFileError, match=rf"a\.bin: .* says {dtype}, but dtype= says int16"):
        ss.open(tmp_path, dtype="int16", length=4, **options)


def test_llmc_files_of_two_dtypes_are_widened(tmp_path):
    (tmp_path / "a.bin").write_bytes(llmc_file(np.uint16([1, 2])))
    (tmp_path / "b.bin").write_bytes(llmc_file(np.uint32([3, 100_000])))
    [batch] = ss.open(tmp_path, length=2).batch(2)
    assert (batch.dtype, batch.tolist()) == ("uint32", [[1, 2], [3, 100_000]])


def test_an_llmc_file_must_agree_with_its_header(tmp_path):
    whole = llmc_file(np.arange(8, dtype="u2"))
    faults = [("cut short", whole[:-2]), ("cut short", whole[:500]), ("too long", whole + whole)]
    for problem, data in [*faults, ("unknown version 2", whole[:4] + b"\2" + whole[5:])]:
        (tmp_path / "a.bin").write_bytes(data)
        with pytest.raises(BadFileError, match=problem):
            ss.open(tmp_path, length=4)
    assert ss.open(tmp_path, length=4, dtype="u2", offset=1024)[1].tolist() == [4, 5, 6, 7]


def test_an_offset_skips_a_header_of_any_size(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"abc" + np.arange(4, dtype="i4").tobytes())
    assert ss.open(tmp_path, dtype="i4", length=2, offset=3)[1].tolist() == [2, 3]
    for offset in (2, 20):
        with pytest.raises(BadFileError, match="offset="):
            ss.open(tmp_path, dtype="i4", length=2, offset=offset)
    with pytest.raises(UsageError, match="dtype="):
        ss.open(tmp_path, length=2)


@pytest.mark.filterwarnings("ignore:A bin file has 3 values")
def test_a_released_manifest_keeps_its_records(tmp_path):
    folder = shutil.copytree(GOLDEN / "released", tmp_path / "released")
    with pytest.warns(ss.ShardstreamWarning, match="A bin file has 3 values"):
        ds = ss.open(folder / "bin.manifest")
    with_header = np.fromfile(folder / "llmc.bin", "u2").reshape(2, 260).tolist()
    assert [row.tolist() for row in ds] == with_header
    as_data = ss.open(folder / "llmc.bin", dtype="uint16", length=260, offset=0)
    assert [row.tolist() for row in as_data] == with_header
