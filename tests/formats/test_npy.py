import numpy as np
import pytest

import shardstream as ss
from shardstream.errors import BadFileError

CUBE = np.arange(60).reshape(5, 3, 4)
PADDED = np.dtype({"names": ["a", "b"], "formats": [">i2", "<f8"], "offsets": [0, 8]})


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize(
    "array",
    [
        CUBE,
        np.asfortranarray(CUBE),
        np.asfortranarray(CUBE.astype(">f4")),
        CUBE.astype("U2"),
        CUBE[:, 0, 0].astype("datetime64[s]"),
        np.zeros((5, 0)),
        np.array([(n, n / 2) for n in range(5)], PADDED),
        np.array([(n, [n, 1]) for n in range(5)], [("数", "i4"), ("v", "f4", 2)]),
    ],
    ids=lambda array: f"{array.dtype.str}{array.shape}",
)
def test_rows_are_numpys_in_native_byte_order(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    rows = np.array(list(ss.open(tmp_path / "a.npy")[[4, 0, 4, 2]]))
    assert rows.dtype.isnative
    np.testing.assert_array_equal(rows, array[[4, 0, 4, 2]])


def test_rows_of_several_sections(tmp_path):
    array = np.arange(3_000_000, dtype=np.int32).reshape(-1, 1000)
    np.save(tmp_path / "a.npy", array)
    order = np.random.default_rng(0).permutation(len(array))
    (batch,) = ss.open(tmp_path / "a.npy")[order].batch(len(array))
    np.testing.assert_array_equal(batch, array[order])


def test_files_may_differ_in_row_length_and_width_of_dtype(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1, 2], [3, 4]], np.uint8))
    np.save(tmp_path / "b.npy", np.empty((0, 7, 7)))
    np.save(tmp_path / "c.npy", np.array([[-5, 6, 7]], np.int8))
    ds = ss.open(tmp_path)
    assert repr(ds.spec) == "int16[?]"
    assert [row.tolist() for row in ds] == [[1, 2], [3, 4], [-5, 6, 7]]


@pytest.mark.parametrize(
    "other", [np.zeros((1, 2)), np.zeros((1, 2), np.uint64), np.zeros((1, 2, 2), np.int64)]
)
def test_unlike_files_are_refused(tmp_path, other):
    np.save(tmp_path / "a.npy", np.zeros((1, 2), np.int64))
    np.save(tmp_path / "b.npy", other)
    with pytest.raises(BadFileError, match=r"unlike rows: int64\[2\], .*ss\.zip"):
        ss.open(tmp_path)


@pytest.mark.parametrize(
    ("array", "change", "message"),
    [
        (np.array([{}]), bytes, "pickled"),
        (np.zeros(1, [("a", "O")]), bytes, "pickled"),
        (np.int32(3), bytes, "scalar"),
        (CUBE, lambda data: data[:-1], "cut short"),
        (CUBE, lambda data: data[:40], "header is damaged"),
        (CUBE, lambda data: data.replace(b"(5,", b"(-5,"), "header is damaged"),
        (CUBE, lambda data: data * 2, "called twice"),
        (CUBE, lambda data: data[128:], 'format="bin"'),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, array, change, message):
    path = tmp_path / "a.npy"
    np.save(path, array)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(BadFileError, match=rf"a\.npy.*{message}"):
        ss.open(path)
