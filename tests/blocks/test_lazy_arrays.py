"""h5py and Zarr arrays give the rows that NumPy's do, and only those are read."""

import pickle

import numpy as np
import pytest

import shardstream as ss

VALUES = np.arange(3000 * 2, dtype=np.float32).reshape(-1, 2)


@pytest.fixture(params=["h5py", "zarr"])
def create(request, tmp_path):
    """A function that makes an array on disk. An HDF5 file stays open for writing."""
    library = pytest.importorskip(request.param)
    if request.param == "zarr":
        yield library.open_group(tmp_path / "a.zarr", mode="w").create_array
        return
    with library.File(tmp_path / "a.h5", "w") as file:
        yield file.create_dataset


def test_any_positions_in_any_process(create):
    ds = ss.from_arrays({"x": create("x", data=VALUES, chunks=(500, 2)), "n": np.arange(3000)})
    same = ss.from_arrays({"x": VALUES, "n": np.arange(3000)})
    assert ds.spec == same.spec
    for positions in [7], [5, 3, 4, 3], np.random.default_rng(0).integers(0, 3000, 2000):
        batch = ds[positions].batch(2000)[0]
        np.testing.assert_array_equal(batch["x"], VALUES[positions], strict=True)
    with ss.Loader(ds.shuffle().batch(1000), workers=1) as loader:
        loader.load_state_dict(ss.Loader(same.shuffle().batch(1000), workers=0).state_dict())
        for got, expected in zip(loader, same.shuffle().batch(1000), strict=True):
            np.testing.assert_array_equal(got["x"], expected["x"])


def test_an_array_larger_than_memory_is_never_loaded(create):
    huge = create("x", shape=(10**6, 500, 500), dtype="f8", chunks=(1, 500, 500))
    huge[123_456] = 7
    ds = ss.from_arrays({"x": huge, "label": np.zeros(10**6, np.int8)})
    assert (ds[123_456]["x"] == 7).all()
    assert len(ds.column("label", workers=0)) == 10**6
    assert len(pickle.dumps(ss.from_arrays(huge))) < 10_000


def test_a_stored_result_is_made_again_when_any_row_changes(create, tmp_path):
    array = create("x", data=np.arange(100))
    assert ss.from_arrays({"x": array}).write(tmp_path / "out", workers=0)[1] == {"x": 1}
    array[98] = -1
    assert ss.from_arrays({"x": array}).write(tmp_path / "out", workers=0)[98] == {"x": -1}
    assert len(ss.from_arrays(array).filter(lambda n: n < 0).counted(workers=0)) == 1


def test_a_closed_hdf5_file_is_opened_again_unless_it_has_changed(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["name"] = ["a", "bb", "c"]
        file.create_dataset("ids", (3,), h5py.vlen_dtype("i4"))
        for row in range(3):
            file["ids"][row] = range(row + 1)
        ds, stale = ss.from_arrays(file), ss.from_arrays(file)
    assert repr(ds.spec) == "{'ids': int32[?], 'name': bytes}"
    rows = [(row["name"], row["ids"].tolist()) for row in ds[[2, 0]]]
    assert rows == [(b"c", [0, 1, 2]), (b"a", [0])]
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["name"], file["ids"] = ["x", "y", "z"], [1, 2, 3]
    (tmp_path / "b.h5").replace(tmp_path / "a.h5")
    with pytest.raises(ss.UsageError, match="has changed"):
        stale[0]
