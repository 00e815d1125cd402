"""The format of NumPy's .npy files."""

import ast
import io
import math
import tokenize
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from shardstream.blocks.columns import Block, Dense, Indices, Lists
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError
from shardstream.formats.interface import (
    SHARD_BYTES,
    Context,
    SectionData,
    Survey,
    TableScan,
    even_sections,
)
from shardstream.formats.widening import length_stats, lengths_of, lossless_dtype
from shardstream.formats.windows import WindowedFormat, Windows

_MAX_HEADER_BYTES = 1 << 20


@dataclass(frozen=True)
class Npy(WindowedFormat):
    """Each row along an array's first axis is a record, given in this machine's byte order.

    Files may differ in the length of a row, and in dtype where a common one changes no value. The
    survey lists `[dtype, row shape, number of rows]` for each kind of row. A file's context is
    `[dtype, row shape, whether it is in Fortran order]`.

    With `length`, the arrays have one axis, and `Windows` makes the records, surveys and contexts.
    """

    name = "npy"

    @staticmethod
    def recognises(head: bytes) -> bool:
        return head.startswith(npy.MAGIC_PREFIX)

    def scan(self, file: BinaryIO, size: int) -> TableScan:
        """Reads the header, checks the file's size, and divides the rows into sections."""
        shape, fortran, dtype = _read_header(file)
        if dtype.hasobject:
            raise BadFileError(
                "it holds pickled Python objects, and loading a pickle can run any code. If you "
                "trust it, store its rows with ss.from_items(np.load(path, allow_pickle=True))"
                ".write(folder)."
            )
        if not shape:
            raise BadFileError("it holds one scalar, not rows. Save np.atleast_1d(value) instead.")
        start, count, width = file.tell(), shape[0], math.prod(shape[1:]) * dtype.itemsize
        _check_size(size, start + count * width)
        if windows := self.length_and_step:
            if len(shape) > 1 or dtype.kind not in "biufc":
                raise BadFileError(
                    f"it holds {Field(dtype, shape)}, and length= cuts only one axis of numbers "
                    "into windows. Leave length= out to get its rows."
                )
            return windows.scan(start, count, dtype)
        # In Fortran order every row is spread over the whole file.
        rows = max(count if fortran or not width else SHARD_BYTES // width, 1)
        sections = even_sections(start, count, rows, width, width)
        layout = [repr(npy.dtype_to_descr(dtype)), list(shape[1:])]
        return TableScan(sections, [[*layout, count]], [*layout, fortran])

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        if self.length:
            return Windows.merge(surveys)
        counts: Counter[tuple[str, tuple[int, ...]]] = Counter()
        for survey in surveys:
            for descr, shape, rows in survey:
                counts[descr, tuple(shape)] += rows
        return [[descr, list(shape), rows] for (descr, shape), rows in counts.items()]

    def spec(self, survey: Survey) -> Spec:
        """One field that holds the rows of every file. Raises `BadFileError` if none can."""
        if windows := self.length_and_step:
            return windows.spec(survey, self.name)
        layouts = [layout for layout in survey if layout[2]] or survey[:1]
        kinds = [(_dtype(descr).newbyteorder("="), tuple(shape)) for descr, shape, _ in layouts]
        dtype = lossless_dtype([dtype for dtype, _ in kinds])
        shapes = [shape for _, shape in kinds]
        if dtype is None or len({(len(shape), shape[1:]) for shape in shapes}) > 1:
            found = ", ".join(repr(Field(*kind)) for kind in kinds[:8])
            raise BadFileError(
                f"The .npy files hold unlike rows: {found}. Open each kind by itself, and put "
                "them side by side with ss.zip or end to end with ss.concat."
            )
        if len(set(shapes)) == 1:
            return Field(dtype, shapes[0])
        lengths = lengths_of(length_stats((shape[0], rows) for _, shape, rows in layouts))
        return Field(dtype, (None, *shapes[0][1:]), lengths=lengths)

    def decode(self, part: SectionData, rows: Indices, spec: Spec) -> Block:
        if windows := self.length_and_step:
            return windows.decode(part, rows, spec)
        assert isinstance(spec, Field)
        descr, shape, fortran = part.context
        stored: Any = np.ndarray(
            (part.section.rows, *shape), _dtype(descr), part.data, order="F" if fortran else "C"
        )
        picked = stored[rows] if fortran else stored.take(rows, axis=0)
        array = np.ascontiguousarray(picked, spec.dtype)
        if None not in spec.shape:
            return Dense(array)
        items = array.reshape(len(rows) * shape[0], *shape[1:])
        return Lists(Dense(items), np.arange(len(rows) + 1) * shape[0])

    def stride(self, context: Context, spec: Spec) -> int | None:
        if windows := self.length_and_step:
            return windows.stride(context, spec)
        assert isinstance(spec, Field)
        descr, shape, fortran = context
        as_stored = not fortran and (_dtype(descr), tuple(shape)) == (spec.dtype, spec.shape)
        return math.prod(shape) * _dtype(descr).itemsize if as_stored else None


@cache
def _dtype(descr: str) -> "np.dtype[Any]":
    dtype: np.dtype[Any] = npy.descr_to_dtype(ast.literal_eval(descr))
    return dtype


def _read_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, "np.dtype[Any]"]:
    """Reads a .npy header: the shape, whether it is in Fortran order, and the dtype."""
    magic = file.read(npy.MAGIC_LEN)
    if not Npy.recognises(magic):
        raise BadFileError(
            "it has no .npy header. If it is a bare array of tokens, as np.memmap writes, open it "
            'with format="bin", dtype= and length=.'
        )
    version = magic[6:7]
    if version not in (b"\1", b"\2", b"\3"):
        raise BadFileError("its .npy version is unknown. Save it again with np.save.")
    length = int.from_bytes(file.read(2 if version == b"\1" else 4), "little")
    try:
        encoding = "utf-8" if version == b"\3" else "latin-1"
        text = file.read(min(length, _MAX_HEADER_BYTES)).decode(encoding)
        # NumPy's public readers stop at version 2, which differs from 3 in its encoding alone.
        header = text.encode("latin-1", "backslashreplace")
        framed = io.BytesIO(len(header).to_bytes(4, "little") + header)
        shape, fortran, dtype = npy.read_array_header_2_0(framed, len(header))
        if length > _MAX_HEADER_BYTES or min(shape, default=0) < 0:
            raise ValueError("a size is out of range")
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise BadFileError("its .npy header is damaged or cut short. Copy it again.") from error
    return shape, fortran, dtype


def _check_size(size: int, expected: int) -> None:
    """Refuses a file that is shorter or longer than its header says."""
    if size < expected:
        raise BadFileError(
            f"it is cut short: its header calls for {expected:,} bytes, and it has {size:,}. "
            "Copy or save it again."
        )
    if size > expected:
        raise BadFileError(
            f"{size - expected:,} bytes follow its array, as when np.save is called twice on one "
            "open file. Save each array in a file of its own."
        )
