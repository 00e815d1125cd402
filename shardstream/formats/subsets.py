"""What makes a whole file of some of a file's records."""

import io
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib import format as npy

from shardstream.blocks.columns import Block, Dense, Lists
from shardstream.formats.base import Context, Format
from shardstream.formats.bin import Bin
from shardstream.formats.tar import END_MARKER


def records(format: Format, context: Context, runs: Iterable[list[bytes]]) -> Iterator[bytes]:
    """What follows the header."""
    if format.name == "jsonl" and context:  # Each item of an array ends in a comma or the bracket.
        for number, run in enumerate(runs):
            yield (b",\n" if number else b"") + b",\n".join(item.rstrip()[:-1] for item in run)
        yield b"]\n"
        return
    yield from map(b"".join, runs)
    if format.name == "tar":
        yield END_MARKER


def arrays(format: Format, count: int, blocks: Iterable[Block]) -> Iterator[bytes]:
    """A bin or .npy file of `count` rows."""
    for number, block in enumerate(blocks):
        values = block.items if isinstance(block, Lists) else block
        assert isinstance(values, Dense)
        if isinstance(format, Bin):
            yield values.array.astype(format.dtype).tobytes()
            continue
        if number == 0:
            yield _npy_header(
                values.array.dtype, (count, *np.shape(block.slice(0, 1).elements()[0]))
            )
        yield values.array.tobytes()


def _npy_header(dtype: "np.dtype[np.generic]", shape: tuple[int, ...]) -> bytes:
    out = io.BytesIO()
    fields = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_2_0(out, fields)
    return out.getvalue()
