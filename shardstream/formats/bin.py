"""Token files with no header: a record is a window of values, and never spans two files."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from shardstream.blocks.columns import Block, Dense, Indices
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError, ShardstreamWarning, UsageError
from shardstream.formats.base import SHARD_BYTES, Context, Part, Section, Survey, Table, TableFormat
from shardstream.formats.npy import Npy

_LONGEST = 1 << 48  # So that a window's size in bytes is far from overflowing.


@dataclass(frozen=True)
class Bin(TableFormat):
    """The survey is None, or how many files are too short for a record, and their most values."""

    name = "bin"

    dtype: Any = None
    length: int = 0
    step: int | None = None

    def __post_init__(self) -> None:
        try:
            dtype = np.dtype(object if self.dtype is None else self.dtype)
        except (TypeError, ValueError, SyntaxError):
            dtype = np.dtype(object)
        step = self.length if self.step is None else self.step
        if dtype.kind not in "biufc" or not all(0 < n < _LONGEST for n in (self.length, step)):
            raise UsageError(
                "A bin file does not say what it holds. Give a numeric dtype, a positive length "
                'and, if you like, a positive step: dtype="uint16", length=1025, step=1024.'
            )
        # Options are stored, so equal ones must be spelled alike and be plain values.
        vars(self).update(dtype=dtype.str, step=step)

    def scan(self, file: BinaryIO, size: int) -> Table:
        dtype = np.dtype(self.dtype)
        if Npy.recognises(file.read(8)):
            raise BadFileError(
                'it has a .npy header, which would be read as values. Open it with format="npy".'
            )
        if size % dtype.itemsize:
            raise BadFileError(
                f"its {size:,} bytes are not a whole number of {dtype} values. Either it is cut "
                "short or dtype= is wrong."
            )
        width, stride = self._window()
        if 0 < size < width:
            return Table([], [1, size // dtype.itemsize])
        count = (size - width) // stride + 1
        rows = max(SHARD_BYTES // stride, width // stride, 1)
        bounds = [(first, min(first + rows, count)) for first in range(0, count, rows)]
        return Table(
            [Section(a * stride, (b - 1) * stride + width, b - a) for a, b in bounds], None
        )

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        short = list(filter(None, surveys))
        return [sum(n for n, _ in short), max(most for _, most in short)] if short else None

    def spec(self, survey: Survey) -> Spec:
        if survey:
            count, most = survey
            files = "A bin file has" if count == 1 else f"{count:,} bin files have at most"
            warnings.warn(
                f"{files} {most:,} values, too few for one element of length={self.length}, and "
                "an element never spans two files. Lower length=, check dtype=, or join the files.",
                ShardstreamWarning,
                stacklevel=2,
            )
        return Field(np.dtype(self.dtype).newbyteorder("="), (self.length,))

    def decode(self, part: Part, rows: Indices, spec: Spec) -> Block:
        dtype = np.dtype(self.dtype)
        _, stride = self._window()
        shape = (part.section.rows, self.length)
        windows = np.ndarray(shape, dtype, part.data, strides=(stride, dtype.itemsize))
        return Dense(np.ascontiguousarray(windows[rows], dtype.newbyteorder("=")))

    def stride(self, context: Context, spec: Spec) -> int | None:
        return self._window()[1] if np.dtype(self.dtype).isnative else None

    def _window(self) -> tuple[int, int]:
        """The bytes in a record, and from one record to the next."""
        itemsize = np.dtype(self.dtype).itemsize
        return self.length * itemsize, (self.step or self.length) * itemsize
