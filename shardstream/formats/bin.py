"""The bin format: files of bare numbers, as token corpora often are, perhaps after a header."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from shardstream.blocks.columns import Block, Indices
from shardstream.blocks.spec import Spec
from shardstream.errors import BadFileError, UsageError
from shardstream.formats.interface import (
    Context,
    SectionData,
    Survey,
    TableFormat,
    TableScan,
    later_option,
)
from shardstream.formats.npy import Npy
from shardstream.formats.windows import Windows

_LLMC_HEADER_BYTES = 1024
_LLMC_FIELDS = struct.Struct("<3I")  # The magic number, the version and the number of tokens.
_LLMC_LAYOUTS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
"""For each magic number of llm.c's token files, their version and their dtype."""

_OPTIONS_NEEDED = (
    "A bin file does not say what it holds. Give a numeric dtype, a positive length and, if you "
    'like, a positive step: dtype="uint16", length=1025, step=1024. A file with an llm.c header '
    "needs no dtype."
)


@dataclass(frozen=True)
class Bin(TableFormat):
    """Each record is a sequence window over a file's values, which `Windows` explains.

    The values follow `offset` bytes or, by default, any llm.c header. Version 1 of this
    format knew no headers. It stored no context, and as its survey only what is under "short".
    """

    name = "bin"
    version = 2

    dtype: Any = None
    length: int = 0
    step: int | None = None
    offset: int | None = later_option(None)

    def __post_init__(self) -> None:
        try:
            dtype = None if self.dtype is None else np.dtype(self.dtype)
        except (TypeError, ValueError, SyntaxError):
            dtype = np.dtype(object)
        step = self.length if self.step is None else self.step
        numeric = dtype is None or dtype.kind in "biufc"
        if not (numeric and Windows(self.length, step).valid):
            raise UsageError(_OPTIONS_NEEDED)
        # Options are stored, so equal ones must be spelled alike and be plain values.
        vars(self).update(dtype=None if dtype is None else dtype.str, step=step)

    @property
    def length_and_step(self) -> Windows:
        return Windows(self.length, self.step or self.length)

    def scan(self, file: BinaryIO, size: int) -> TableScan:
        """Finds where the values begin and what they are, and divides them into sections."""
        head = file.read(_LLMC_FIELDS.size)
        if self.offset is None and Npy.recognises(head):
            raise BadFileError(
                'it has a .npy header, which would be read as values. Open it with format="npy".'
            )
        stated = self._llmc_dtype(head, size) if self.offset in (None, _LLMC_HEADER_BYTES) else None
        if stated is not None:
            start, dtype = _LLMC_HEADER_BYTES, stated
        elif self.dtype is None:
            raise UsageError(_OPTIONS_NEEDED)
        else:
            start, dtype = self.offset or 0, np.dtype(self.dtype)
        if size < start:
            raise BadFileError(f"it has {size:,} bytes, fewer than offset={start}.")
        values, surplus = divmod(size - start, dtype.itemsize)
        if surplus:
            raise BadFileError(
                f"its {size - start:,} bytes{' after the offset' * bool(start)} are not a whole "
                f"number of {dtype} values. Either it is cut short, or dtype= or offset= is wrong."
            )
        return self.length_and_step.scan(start, values, dtype)

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        return Windows.merge(list(map(self._current_survey, surveys))) if surveys else None

    def spec(self, survey: Survey) -> Spec:
        return self.length_and_step.spec(self._current_survey(survey), self.name)

    def decode(self, part: SectionData, rows: Indices, spec: Spec) -> Block:
        part = part._replace(context=part.context or {"dtype": self.dtype})
        return self.length_and_step.decode(part, rows, spec)

    def stride(self, context: Context, spec: Spec) -> int | None:
        return self.length_and_step.stride(context or {"dtype": self.dtype}, spec)

    def _current_survey(self, survey: Survey) -> Survey:
        """A survey of either version, in the form that `Windows` takes."""
        if isinstance(survey, dict):
            return survey
        return {"dtypes": [self.dtype] if self.dtype else [], "short": survey or [0, 0]}

    def _llmc_dtype(self, head: bytes, size: int) -> "np.dtype[Any] | None":
        """The dtype in an llm.c header, if any, after checking it against the file and `dtype=`."""
        magic, version, tokens = _LLMC_FIELDS.unpack(head.ljust(_LLMC_FIELDS.size, b"\0"))
        if magic not in _LLMC_LAYOUTS:
            return None
        known_version, name = _LLMC_LAYOUTS[magic]
        dtype = np.dtype(name)
        if version != known_version:
            if self.offset:
                return None
            raise BadFileError(
                f"its llm.c header is of the unknown version {version}. If you know its layout, "
                f"give dtype= and offset={_LLMC_HEADER_BYTES}."
            )
        if self.dtype not in (None, dtype.str):
            raise BadFileError(
                f"its llm.c header says {dtype}, but dtype= says {np.dtype(self.dtype)}. Leave "
                "dtype= out."
            )
        if size != (expected := _LLMC_HEADER_BYTES + tokens * dtype.itemsize):
            raise BadFileError(
                f"it is {'cut short' if size < expected else 'too long'}: its llm.c header calls "
                f"for {expected:,} bytes, and it has {size:,}. Copy or write it again."
            )
        return dtype
