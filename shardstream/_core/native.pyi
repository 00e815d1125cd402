# Arrays are C-contiguous. A span or an index that is out of bounds raises ValueError.

from typing import Any, Self, TypeAlias, final

import numpy as np
from _typeshed import ReadableBuffer, WriteableBuffer
from numpy.typing import NDArray

# NumPy declares the buffer protocol only from Python 3.12 on.
_Bytes: TypeAlias = ReadableBuffer | NDArray[Any]
_Out: TypeAlias = WriteableBuffer | NDArray[Any]
_Indices: TypeAlias = NDArray[np.int64]

def use_vectors(wanted: bool, /) -> None:
    """Chooses between the processor's vector kernels (the default) and their portable twins."""

def gather(values: _Bytes, width: int, starts: _Indices, stops: _Indices, out: _Out, /) -> None:
    """Fills `out` with the spans `values[starts[i]:stops[i]]` of rows of `width` bytes."""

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

def scale(values: _Indices, multiplier: int, addend: int, divisor: int, out: _Indices, /) -> None:
    """`(values * multiplier + addend) // divisor` without overflow. Nothing is negative."""

def crc32c(data: _Bytes, crc: int = 0) -> int:
    """The Castagnoli checksum of `data`, going on from the `crc` of the bytes before."""

@final
class Mapping:
    """A shared map of a file, as a buffer. It holds no descriptor, and ends with its last view."""

    def __new__(cls, fd: int, offset: int, length: int, writable: bool) -> Self: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __len__(self) -> int: ...
    def advise(self, advice: int, start: int, length: int, /) -> None:
        """`madvise` for every page that these bytes touch."""
