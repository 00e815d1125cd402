# Arrays are C-contiguous. A span or an index that is out of bounds raises ValueError.

from collections.abc import Callable
from typing import Any, Self, TypeAlias, final, type_check_only

import numpy as np
from _typeshed import ReadableBuffer, WriteableBuffer
from numpy.typing import NDArray

# NumPy declares the buffer protocol only from Python 3.12 on.
_Bytes: TypeAlias = ReadableBuffer | NDArray[Any]
_Out: TypeAlias = WriteableBuffer | NDArray[Any]
_Indices: TypeAlias = NDArray[np.int64]
_Memory: TypeAlias = Any  # A writable buffer, for np.frombuffer.

def use_vectors(wanted: bool, /) -> None:
    """Chooses between the processor's vector kernels (the default) and their portable twins."""

def gather(values: _Bytes, width: int, starts: _Indices, stops: _Indices, out: _Out, /) -> None:
    """Fills `out` with the spans `values[starts[i]:stops[i]]` of rows of `width` bytes."""

def collect(
    buffers: tuple[_Bytes, ...], which: _Indices, starts: _Indices, stops: _Indices, out: _Out, /
) -> None:
    """Fills `out` with the bytes `buffers[which[i]][starts[i]:stops[i]]`."""

def pad(
    values: _Bytes,
    width: int,
    starts: _Indices,
    stops: _Indices,
    fill: _Bytes,
    length: int,
    left: bool,
    out: _Out,
    /,
) -> None:
    """As `gather`, but the row `fill` brings each span up to `length` rows."""

def strings(data: _Bytes, offsets: _Indices, text: bool, /) -> list[Any]:
    """`data[offsets[i]:offsets[i + 1]]` as `bytes` or, if `text`, as `str` (surrogatepass)."""

def adjoin(arrays: tuple[_Bytes, ...], /) -> bool:
    """Whether each is C-contiguous, and begins where the one before it ends."""

def kept(array: type, copy: Callable[[Any], Any], inputs: set[int], value: Any, /) -> Any:
    """`value` or, if anything else refers to one of its containers or arrays, `copy(value)`.

    Views of the arrays whose ids are in `inputs` count as its own.
    """

def flatten(rows: list[Any], /) -> tuple[str, bytearray, bytearray] | None:
    """A dtype, values and int64 offsets, if `rows` are lists of only int64s, floats or bools.

    Only lists of integers may be empty.
    """

def permute(
    positions: _Indices, sizes: _Indices, keys: NDArray[np.uint64], out: _Indices, /
) -> None:
    """`out[i]` is where the shuffle of `range(sizes[i])` by `keys[i]` sends `positions[i]`.

    `sizes` and `keys` may each hold a single entry for all. No size is over 2**62.
    """

def runs_at(bounds: _Indices, values: _Indices, out: _Indices, /) -> None:
    """`out[i]` is the `k` for which `bounds[k] <= values[i] < bounds[k + 1]`."""

def scale(values: _Indices, multiplier: int, addend: int, divisor: int, out: _Indices, /) -> None:
    """`(values * multiplier + addend) // divisor` without overflow. Nothing is negative."""

def crc32c(data: _Bytes, crc: int = 0) -> int:
    """The Castagnoli checksum of `data`, going on from the `crc` of the bytes before."""

MOST_FIELDS: int
MOST_PATHS: int

# Its parent's row, its name, the kinds and the count of its values, and four parts of `Lengths`.
_Seen: TypeAlias = tuple[int, str | None, list[str], int, int, int, int, list[int]]

# The length to pad or cut to, eight bytes of padding, and whether to pad and to cut on the left.
_Room: TypeAlias = tuple[int, int, bool, bool]

# Its name, its kind, whether it is nullable, its lists' length or -1, how many children follow, the
# room for its lists, and bytes that its values go into for as long as they fit.
_Column: TypeAlias = tuple[str | None, str, bool, int, int, _Room | None, _Out | None]

def scan(
    dialect: str, data: _Bytes, final: bool, max_record_bytes: int, max_depth: int, /
) -> tuple[_Memory, int, list[_Seen], list[tuple[int, str, int]], str | None]:
    """Gives the int64 starts, the bytes consumed, a row for each path, the bad records and a fault.

    A bad record is its offset, the reason, and its byte at fault or -1. The fault is the reason why
    no more records can be found, if that is so.
    """

def decode(
    dialect: str,
    buffers: tuple[_Bytes, ...],
    which: _Indices,
    starts: _Indices,
    stops: _Indices,
    plan: tuple[_Column, ...],
    /,
) -> list[tuple[_Memory, _Memory, _Memory]]:
    """Each column's values, int64 offsets and states. A record that does not fit: ValueError."""

# Its delimiter, whether it is quoted, whether it is spaced, its columns and width, and its nulls.
_Csv: TypeAlias = tuple[int, bool, bool, int, int, tuple[bytes, ...]]

def csv_scan(
    csv: _Csv, data: _Bytes, final: bool, max_record_bytes: int, /
) -> tuple[_Memory, int, _Memory, _Memory]:
    """Gives the starts, the bytes consumed, the tallies and the bad rows of csv.h, as int64."""

def csv_decode(
    csv: _Csv,
    buffers: tuple[_Bytes, ...],
    which: _Indices,
    starts: _Indices,
    stops: _Indices,
    wanted: _Indices,
    /,
) -> list[tuple[_Memory, _Memory, _Memory]]:
    """For each pair of a column and a type in `wanted`, its words, text and nulls."""

def find_header(data: _Bytes, /) -> int | None:
    """The first place where a TFRecord's length is followed by its checksum."""

@final
class Mapping:
    """A shared map of a file, as a buffer. It holds no descriptor, and ends with its last view."""

    def __new__(cls, fd: int, offset: int, length: int, writable: bool) -> Self: ...
    @type_check_only
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __len__(self) -> int: ...
    def advise(self, advice: int, start: int, length: int, /) -> None:
        """`madvise` for every page that these bytes touch."""
