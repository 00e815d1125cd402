"""The layout of Megatron's `.idx` file, with what is needed to read and to write one.

A `.bin` file holds the tokens of its sequences end to end, and a document is any number of
consecutive sequences. The `.idx` file has a header and then these tables:

- each sequence's length in tokens;
- each sequence's offset in the `.bin` file, in bytes;
- the number of each document's first sequence, and then the number of sequences;
- in a multimodal index only, each sequence's mode.
"""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardstream.blocks.columns import Indices, offsets_of
from shardstream.errors import BadFileError
from shardstream.formats.indexed import read_array

MAGIC, VERSION = b"MMIDIDX\0\0", 1
HEADER = struct.Struct("<9sQBQQ")
"""The magic, the version, the dtype's code, and the numbers of sequences and of document bounds."""
DTYPES = dict(enumerate(["|u1", "|i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], start=1))
"""The dtype of the tokens for each code."""
LENGTH, OFFSET, BOUND, MODE = map(np.dtype, ("<i4", "<i8", "<i8", "i1"))

_AT_ONCE = 1 << 19
_REMEDY = "Copy or build the .bin and .idx files again."


class Layout(NamedTuple):
    """What an index's header says, from which the offsets of its tables follow."""

    dtype: str
    sequences: int
    documents: int
    multimodal: bool

    @classmethod
    def read(cls, index: BinaryIO, size: int) -> "Layout":
        """Reads the header of an index of `size` bytes, and checks that the size agrees with it."""
        head = index.read(HEADER.size)
        if not MAGIC.startswith(head[: len(MAGIC)]):
            raise BadFileError(
                "its .idx file is not an index of Megatron's mmap kind. To read the .bin file as "
                'bare values, give format="bin", dtype= and length=.'
            )
        if len(head) < HEADER.size:
            raise BadFileError(f"its .idx file is cut short. {_REMEDY}")
        _, version, code, sequences, bounds = HEADER.unpack(head)
        if version != VERSION or code not in DTYPES or not bounds:
            raise BadFileError(
                f"the header of its .idx file is damaged or of an unknown kind (version {version}, "
                f"dtype code {code}, {bounds:,} document bounds). {_REMEDY}"
            )
        layout = cls(DTYPES[code], sequences, bounds - 1, False)
        if size not in (layout.modes_start, layout.modes_start + sequences):
            raise BadFileError(
                f"its .idx file is cut short or damaged: the header calls for "
                f"{layout.modes_start:,} bytes, and it has {size:,}. {_REMEDY}"
            )
        return layout._replace(multimodal=size > layout.modes_start)

    @property
    def offsets_start(self) -> int:
        return HEADER.size + self.sequences * LENGTH.itemsize

    @property
    def bounds_start(self) -> int:
        return self.offsets_start + self.sequences * OFFSET.itemsize

    @property
    def modes_start(self) -> int:
        return self.bounds_start + (self.documents + 1) * BOUND.itemsize

    def check_sequences(self, index: BinaryIO, size: int) -> None:
        """Checks that the sequences lie end to end, and fill a .bin file of `size` bytes."""
        end = 0
        for first in range(0, self.sequences, _AT_ONCE):
            count = min(_AT_ONCE, self.sequences - first)
            lengths = read_array(index, HEADER.size + first * LENGTH.itemsize, count, LENGTH)
            offsets = read_array(index, self.offsets_start + first * OFFSET.itemsize, count, OFFSET)
            expected = end + offsets_of(lengths) * np.dtype(self.dtype).itemsize
            if (wrong := (lengths < 0) | (offsets != expected[:-1])).any():
                raise BadFileError(
                    f"its .idx file is damaged: the length or the offset of sequence "
                    f"{first + int(wrong.argmax()):,} does not follow from those before. {_REMEDY}"
                )
            end = int(expected[-1])
        if end != size:
            cause = "it is cut short, or its" if size < end else "its"
            raise BadFileError(
                f"{cause} .idx file is that of another file: the index calls for {end:,} bytes of "
                f"tokens, and there are {size:,}. {_REMEDY}"
            )

    def first_sequences(self, index: BinaryIO, first: int, count: int) -> Indices:
        """The first sequence of `count` documents from number `first`, and of the next one."""
        bounds = read_array(index, self.bounds_start + first * BOUND.itemsize, count + 1, BOUND)
        ordered = bounds.min() >= 0 and (bounds[:-1] <= bounds[1:]).all()
        begins = first > 0 or bounds[0] == 0
        ends = first + count < self.documents or bounds[-1] == self.sequences
        if not (ordered and begins and ends and bounds[-1] <= self.sequences):
            raise BadFileError(
                f"the documents in its .idx file do not run through its {self.sequences:,} "
                "sequences in order, as when a builder's end_document() was not called. Build it "
                "again, or give length= for windows, which need no documents."
            )
        return bounds

    def offsets_at(self, index: BinaryIO, sequences: Indices, size: int) -> Indices:
        """The offsets of ascending `sequences`. One past the last has `size`, that of the file."""
        offsets = np.full(len(sequences), size)
        done, stop = 0, int(sequences.searchsorted(self.sequences))
        while done < stop:
            first = int(sequences[done])
            near = sequences[done : min(sequences.searchsorted(first + _AT_ONCE), stop)] - first
            start = self.offsets_start + first * OFFSET.itemsize
            offsets[done : done + len(near)] = read_array(index, start, near[-1] + 1, OFFSET)[near]
            done += len(near)
        return offsets


def encode(
    dtype: "np.dtype[Any]", lengths: Indices, bounds: Indices, modes: Indices | None = None
) -> Iterator[bytes]:
    """Yields an index of sequences of these `lengths`, with these document `bounds`."""
    [code] = (code for code, name in DTYPES.items() if dtype == name)
    yield HEADER.pack(MAGIC, VERSION, code, len(lengths), len(bounds))
    yield lengths.astype(LENGTH).tobytes()
    yield (offsets_of(lengths)[:-1] * dtype.itemsize).astype(OFFSET).tobytes()
    yield bounds.astype(BOUND).tobytes()
    if modes is not None:
        yield modes.astype(MODE).tobytes()
