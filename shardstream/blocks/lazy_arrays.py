"""Blocks whose rows stay in an HDF5 or Zarr array until they are taken."""

import os
import sys
from functools import cached_property
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, Indices, row_bytes
from shardstream.blocks.hashing import content_key
from shardstream.blocks.structure import from_batch
from shardstream.errors import UsageError

_ROWS_PER_READ = 512
"""HDF5's time for a list of scattered rows grows faster than their number."""


def sample_positions(length: int) -> Indices:
    """Eight evenly spaced positions, whose elements stand for a dataset in its fingerprint."""
    return np.array([k * (length - 1) // 7 for k in range(8 if length else 0)], np.int64)


class LazyArray(Block):
    """The rows of an array that is on disk, and that can be pickled without them, as Zarr's can."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __len__(self) -> int:
        return int(self.array.shape[0])

    def elements(self) -> list[Any]:
        return self.slice(0, len(self)).elements()

    def take(self, indices: Indices) -> Block:
        """Reads each row once and in ascending order, which is the only order that h5py takes."""
        rows, order = np.unique(indices, return_inverse=True)
        if not len(rows):
            return self.slice(0, 0)
        if rows[-1] - rows[0] < len(rows):
            return self.slice(int(rows[0]), int(rows[-1]) + 1).take(order)
        by_rows = getattr(self.array, "oindex", self.array)
        parts = np.array_split(rows, -(-len(rows) // _ROWS_PER_READ))
        read = np.concatenate([by_rows[part] for part in parts], dtype=self.array.dtype)
        return from_batch(read).take(order)

    def slice(self, start: int, stop: int) -> Block:
        return from_batch(self.array[start:stop])

    @cached_property
    def nbytes(self) -> int:
        return len(self) * row_bytes(self.array[0:0])


class Hdf5Array(LazyArray):
    """An h5py dataset. It opens the file again in a worker, or once the user has closed it."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._path, self._name = os.path.abspath(dataset.file.filename), dataset.name
        self._length, self._identity = len(dataset), _identity(dataset)

    def __len__(self) -> int:
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        if self._dataset and self._dataset.file.mode != "r":
            self._dataset.file.flush()
        return vars(self) | {"_dataset": None}

    @property
    def array(self) -> Any:
        if not self._dataset:  # h5py's objects are false once their file is closed.
            self._dataset = self._opened()
        return self._dataset

    def _opened(self) -> Any:
        """Opens the file again and finds the dataset. Raises if its `_identity` has changed."""
        import h5py

        try:
            file = h5py.File(self._path, "r")
        except BlockingIOError:  # The trainer has it open for writing.
            file = h5py.File(self._path, "r", locking=False)
        dataset = file.get(self._name)
        if dataset is None or _identity(dataset) != self._identity:
            raise UsageError(
                f"{self._name} in {self._path} has changed since from_arrays was given it. Finish "
                "writing the file first."
            )
        return dataset


def _identity(dataset: Any) -> tuple[Any, ...]:
    """The shape, the dtype and a hash of a few rows: enough to notice a rewritten dataset."""
    sample = LazyArray(dataset).take(sample_positions(len(dataset)))
    return dataset.shape, dataset.dtype, content_key(sample.elements())


def lazy_array(value: Any) -> LazyArray | None:
    """The block for an h5py or Zarr array that has rows, and None for any other value.

    An HDF5 file that is in memory or behind a file object has no name to be opened by again.
    """
    h5py, zarr = sys.modules.get("h5py"), sys.modules.get("zarr")
    if zarr and isinstance(value, zarr.Array) and value.ndim:
        return LazyArray(value)
    if h5py and isinstance(value, h5py.Dataset) and value.ndim and value.name:
        return None if value.file.driver in ("core", "fileobj") else Hdf5Array(value)
    return None
