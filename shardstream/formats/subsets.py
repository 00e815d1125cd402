"""Building a valid file out of some of another file's records, for `shardstream split --export`."""

import io
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib import format as npy

from shardstream.blocks.columns import Block, Dense, Lists
from shardstream.formats.bin import Bin
from shardstream.formats.interface import BaseFormat, Context
from shardstream.formats.jsonl import JsonLines
from shardstream.formats.tar import END_MARKER


def records(format: BaseFormat, context: Context, groups: Iterable[list[bytes]]) -> Iterator[bytes]:
    """Yields what follows the header in a `RecordFormat` file, from groups of records' bytes."""
    if isinstance(format, JsonLines):
        yield from format.subset(context, groups)
        return
    yield from map(b"".join, groups)
    if format.name == "tar":
        yield END_MARKER


def arrays(
    format: BaseFormat, context: Context, count: int, blocks: Iterable[Block]
) -> Iterator[bytes]:
    """Yields the bytes of a file of arrays or windows that holds the `count` rows of `blocks`."""
    for number, block in enumerate(blocks):
        values = block.items if isinstance(block, Lists) else block
        assert isinstance(values, Dense)
        if format.name != "npy":
            stored = format.dtype if isinstance(format, Bin) else context["dtype"]
            yield values.array.astype(stored or values.array.dtype).tobytes()
            continue
        if number == 0:
            row_shape = np.shape(block.slice(0, 1).elements()[0])
            shape = (count * row_shape[0],) if format.length_and_step else (count, *row_shape)
            yield _npy_header(values.array.dtype, shape)
        yield values.array.tobytes()


def _npy_header(dtype: "np.dtype[np.generic]", shape: tuple[int, ...]) -> bytes:
    out = io.BytesIO()
    fields = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_2_0(out, fields)
    return out.getvalue()
