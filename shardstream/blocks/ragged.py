"""`Ragged`, the public type for a batch of sequences of unequal length."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardstream.blocks.columns import Array, Dense, Indices, Lists
from shardstream.errors import PositionError, UsageError


class Ragged:
    """Rows of unequal length in one array: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    >>> rows = ss.Ragged([1, 2, 3], [0, 1, 3])
    >>> rows.lengths
    array([1, 2])
    >>> rows[1]
    array([2, 3])
    """

    __slots__ = ("offsets", "values")

    def __init__(self, values: Any, offsets: Any) -> None:
        # A framework's tensors are kept as they are.
        self.values: Array = values if hasattr(values, "shape") else np.asarray(values)
        self.offsets: Indices = offsets if hasattr(offsets, "shape") else np.asarray(offsets)
        ends = len(self.offsets) and self.offsets[0] == 0 and self.offsets[-1] == len(self.values)
        if not ends or (self.lengths < 0).any():
            raise UsageError(f"Ragged's offsets must rise from 0 to {len(values)}, its length.")

    @property
    def lengths(self) -> Indices:
        """The length of each row.

        >>> ss.Ragged([1, 2, 3], [0, 1, 3]).lengths
        array([1, 2])
        """
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def nbytes(self) -> int:
        """The memory that the values and the offsets take.

        >>> ss.Ragged(np.uint8([1, 2, 3]), [0, 3]).nbytes
        19
        """
        return self.values.nbytes + self.offsets.nbytes

    def tolist(self) -> list[Any]:
        """The rows as Python lists.

        >>> ss.Ragged([1, 2, 3], [0, 1, 3]).tolist()
        [[1], [2, 3]]
        """
        return [row.tolist() for row in self]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Array]:
        return iter(Lists(Dense(self.values), self.offsets).elements())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) or np.ndim(index):
            rows = as_lists(self).take(np.arange(len(self))[index])
            assert isinstance(rows.items, Dense)
            return Ragged(rows.items.array, rows.offsets)
        if not -len(self) <= operator.index(index) < len(self):
            raise PositionError(f"There is no row {index} among {len(self)}.")
        row = index % len(self)
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __repr__(self) -> str:
        shown = ", ".join(str(self[row]) for row in range(min(len(self), 4)))
        return f"Ragged([{shown}{', ...' if len(self) > 4 else ''}], dtype={self.values.dtype})"


def as_lists(rows: Ragged) -> Lists:
    """The same rows as a block, without a copy."""
    return Lists(Dense(np.asarray(rows.values)), np.asarray(rows.offsets, np.int64))
