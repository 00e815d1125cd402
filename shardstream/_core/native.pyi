# Arrays are C-contiguous. A span or an index that is out of bounds raises ValueError.

from collections.abc import Callable, Iterable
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
    """Chooses between the processor's vector kernels (the default) and their portable ones."""

def find_deflate_block(data: _Bytes, /) -> int | None:
    """The first bit after bit 0 that looks like the start of a stored or dynamic deflate block."""

def deflate_header_bits(data: _Bytes, /) -> int | None:
    """The length of the header that `data` begins with, if its block has Huffman codes."""

def gather(values: _Bytes, width: int, starts: _Indices, stops: _Indices, out: _Out, /) -> None:
    """Fills `out` with the spans `values[starts[i]:stops[i]]` of rows of `width` bytes."""

def collect(
    buffers: tuple[_Bytes, ...], which: _Indices, starts: _Indices, stops: _Indices, out: _Out, /
) -> None:
    """Fills `out` with the bytes `buffers[which[i]][starts[i]:stops[i]]`."""

_ArrowSpans = tuple[_Indices, int, _Indices, _Indices]
"""An `ArrowSpans` of `kernels/arrow_buffers.h`. Its addresses must be those of live memory."""

def arrow_states(spans: _ArrowSpans, out: _Out, /) -> None:
    """Fills `out` with each row's state, and empties the spans of those that are not present."""

def arrow_descend(spans: _ArrowSpans, out: _Indices, /) -> None:
    """Turns spans of lists into spans of their items. `out`, unless empty, gets their offsets."""

def arrow_values(spans: _ArrowSpans, width: int, scalars: bool, out: _Out, /) -> None:
    """Fills `out` with the spans' values, in `width` bytes each. With 0, a bit becomes a byte."""

def arrow_padded(spans: _ArrowSpans, width: int, filler: _Bytes, left: bool, out: _Out, /) -> None:
    """Fills `out` with a padded row for each span. `filler` is a row of padding alone."""

def arrow_addresses(batch: object, indices: _Indices, out: _Indices, /) -> None:
    """Fills `out` with where these columns of a record batch's capsule have their numbers."""

def interleave_numbers(columns: tuple[_Bytes, ...], rows: int, out: _Out, /) -> None:
    """Fills `out` with the columns' numbers, row by row."""

def gather_numbers(batches: _Indices, rows: _Indices, columns: tuple[_Out, ...], /) -> None:
    """Fills `columns` with these rows. `batches` has the address of each one's `BatchNumbers`."""

def parquet_lookup(codes: _Bytes, bits: int, values: _Bytes, width: int, out: _Out, /) -> None:
    """Fills `out` with the `values`, of `width` bytes, that run-length or packed codes pick."""

def parquet_spans(page: _Bytes, starts: _Indices, stops: _Indices, /) -> None:
    """Fills `starts` and `stops` with the spans of the strings in a plain Parquet page."""

def thrift_struct(data: _Bytes, start: int, levels: int, /) -> tuple[dict[int, Any], int]:
    """Reads a struct in Thrift's compact protocol: its fields by number, and where it stops.

    Structs and lists below `levels` of them are given as their offsets. Values other than integers
    and flags are None.
    """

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

def are_adjacent(arrays: tuple[_Bytes, ...], /) -> bool:
    """Whether each array is C-contiguous, and begins where the one before it ends."""

def call_and_own(
    array_type: type,
    copy: Callable[[Any], Any],
    inputs: set[int],
    fn: Callable[[Any], Any],
    argument: Any,
    /,
) -> Any:
    """`fn(argument)`, passed through `copy` if anything else refers to its containers or arrays.

    A view of an array whose id is in `inputs` needs no copy.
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

def read_files(files: Iterable[tuple[str, int, int]], /) -> list[bytes | None]:
    """Reads local files whole, given each one's path, size and modification time in nanoseconds.

    A file gives None if it cannot be read, or has another size or time.
    """

MOST_FIELDS: int
MOST_PATHS: int

# A path's parent (an index), its name, its values' kinds and count, and the parts of `Lengths`.
_PathStats: TypeAlias = tuple[int, str | None, list[str], int, int, int, int, list[int]]

# The length to pad or cut to, eight bytes of padding, and whether to pad and to cut on the left.
_PadTarget: TypeAlias = tuple[int, int, bool, bool]

# A column to decode: its name, its kind, whether it is nullable, its lists' length or -1, how many
# children follow, how to pad its lists, and memory that its values go into for as long as they fit.
_Column: TypeAlias = tuple[str | None, str, bool, int, int, _PadTarget | None, _Out | None]

def scan(
    dialect: str, data: _Bytes, final: bool, max_record_bytes: int, max_depth: int, /
) -> tuple[_Memory, int, list[_PathStats], list[tuple[int, str, int]], str | None, int | None]:
    """Finds and checks the records in `data`, which ends the file if `final`.

    Returns their int64 starts, the bytes consumed, each path's statistics, the bad records, the
    reason why no more records can be found if there is one, and the `crc32c` of the bytes consumed
    if it was taken. A bad record is given as its offset, the reason, and its byte at fault or -1.
    """

def skip_json(data: _Bytes, depth: int, quoted: bool, /) -> tuple[int, int, bool]:
    """Passes over a JSON value by its quotes and brackets, up to the `,`, `]` or `}` after it.

    Returns how many bytes it passed. If `data` ends first, it also gives the `depth` and `quoted`
    with which to go on from there.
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
    """Parses the records `buffers[which[i]][starts[i]:stops[i]]` into the columns of `plan`.

    Returns each column's values, int64 offsets and states. A record that does not fit the plan
    raises ValueError.
    """

# The members of `Csv` in kernels/csv_parser.h, from `delimiter` to `nulls`.
_CsvSettings: TypeAlias = tuple[int, int, bool, bool, bool, bool, int, int, tuple[bytes, ...]]

def csv_scan(
    csv: _CsvSettings, data: _Bytes, final: bool, max_record_bytes: int, /
) -> tuple[_Memory, int, _Memory, _Memory]:
    """Finds rows. Returns the starts, bytes consumed, tallies and bad rows of `CsvScan`."""

def csv_decode(
    csv: _CsvSettings,
    buffers: tuple[_Bytes, ...],
    which: _Indices,
    starts: _Indices,
    stops: _Indices,
    wanted: _Indices,
    /,
) -> list[tuple[_Memory, _Memory, _Memory]]:
    """Parses rows into a `CsvColumn`'s words, text and nulls for each (column, type) wanted."""

def find_header(data: _Bytes, /) -> int | None:
    """The first offset at which a TFRecord's length is followed by its checksum."""

@final
class Mapping:
    """A shared map of a file, as a buffer. It holds no descriptor, and ends with its last view."""

    def __new__(cls, fd: int, offset: int, length: int, writable: bool) -> Self: ...
    @type_check_only
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __len__(self) -> int: ...
    def advise(self, advice: int, start: int, length: int, /) -> None:
        """`madvise` for every page that these bytes touch."""
