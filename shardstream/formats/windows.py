"""Sequence windows over a file's run of values, as the bin, npy and megatron formats give them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardstream.blocks.columns import Dense, Indices
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError, UsageError
from shardstream.formats.interface import (
    SHARD_BYTES,
    SectionData,
    Survey,
    TableFormat,
    TableScan,
    even_sections,
    later_option,
    warn,
)
from shardstream.formats.widening import lossless_dtype

_MAX_LENGTH = 1 << 48  # So that a window's size in bytes is far from overflowing.


class Windows(NamedTuple):
    """Each record is `length` values, and one begins every `step` values. None spans two files.

    A file's context is `{"dtype": its dtype}`. A survey has the files' "dtypes" and, under "short",
    `[how many files are too short for one record, the most values in one of them]`.
    """

    length: int
    step: int

    @classmethod
    def from_options(cls, length: int | None, step: int | None) -> "Windows | None":
        """Checks `length=` and `step=`. The result is None if neither is given."""
        if length is None and step is None:
            return None
        windows = cls(length or 0, (length or 0) if step is None else step)
        if not windows.valid:
            raise UsageError(
                "Windows need a positive length= and, if you like, a positive step=, as in "
                "length=1025, step=1024."
            )
        return windows

    @property
    def valid(self) -> bool:
        return all(0 < number < _MAX_LENGTH for number in self)

    def scan(self, start: int, values: int, dtype: "np.dtype[Any]") -> TableScan:
        """Divides the `values` from the offset `start` on into sections, which may overlap."""
        width, stride = self.length * dtype.itemsize, self.step * dtype.itemsize
        count = max((values - self.length) // self.step + 1, 0)
        rows = max(SHARD_BYTES // stride, width // stride, 1)
        short = [1, values] if 0 < values < self.length else [0, 0]
        survey = {"dtypes": [dtype.newbyteorder("<").str], "short": short}
        sections = even_sections(start, count, rows, width, stride)
        return TableScan(sections, survey, {"dtype": dtype.str})

    @staticmethod
    def merge(surveys: Sequence[Survey]) -> Survey:
        counts, most = zip([0, 0], *(survey["short"] for survey in surveys), strict=True)
        dtypes = {dtype for survey in surveys for dtype in survey["dtypes"]}
        return {"dtypes": sorted(dtypes), "short": [sum(counts), max(most)]}

    def spec(self, survey: Survey, format: str) -> Field:
        """The field of a window. It warns of the files of `format` that are too short for one."""
        count, most = survey["short"]
        if count:
            files = (
                f"A {format} file has" if count == 1 else f"{count:,} {format} files have at most"
            )
            warn(
                f"{files} {most:,} values, too few for one element of length={self.length}, and "
                "an element never spans two files. Lower length=, or join the files."
            )
        return Field(shared_dtype(survey["dtypes"]), (self.length,))

    def decode(self, part: SectionData, rows: Indices, spec: Spec) -> Dense:
        assert isinstance(spec, Field)
        dtype = np.dtype(part.context["dtype"])
        shape, strides = (part.section.rows, self.length), (self.step, 1)
        windows = np.ndarray(shape, dtype, part.data, 0, [n * dtype.itemsize for n in strides])
        return Dense(np.ascontiguousarray(windows[rows], spec.dtype))

    def stride(self, context: dict[str, Any], spec: Spec) -> int | None:
        assert isinstance(spec, Field)
        dtype = np.dtype(context["dtype"])
        return self.step * dtype.itemsize if dtype == spec.dtype else None


@dataclass(frozen=True)
class WindowedFormat(TableFormat):
    """A format that gives windows in place of its usual records if it is given a `length`."""

    length: int | None = later_option(None)
    step: int | None = later_option(None)

    def __post_init__(self) -> None:
        if windows := self.length_and_step:  # Options are stored, so equal ones must look alike.
            vars(self).update(step=windows.step)

    @cached_property
    def length_and_step(self) -> Windows | None:
        return Windows.from_options(self.length, self.step)


def shared_dtype(names: Sequence[str]) -> "np.dtype[Any]":
    """The dtype, in this machine's byte order, that holds the values of all the named ones."""
    names = names or ["u2"]  # A corpus may be empty.
    dtypes = [np.dtype(name).newbyteorder("=") for name in names]
    if (dtype := lossless_dtype(dtypes)) is None:
        raise BadFileError(
            f"The files hold unlike values: {', '.join(map(str, dtypes))}. Open each kind by "
            "itself, and join them with ss.concat."
        )
    return dtype
