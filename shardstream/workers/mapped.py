"""An array that is a view of a file travels to workers as the file's name, however large it is.

The kernel's list of mappings is the witness, because `np.memmap.filename` may by now be the name
of another file, and plain views of a memmap have no such attribute.
"""

import os
from bisect import bisect_right
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardstream import _core


class _Region(NamedTuple):
    start: int
    stop: int
    offset: int
    inode: int
    path: bytes


class MappedFiles:
    """The files that this process has mapped and shared, as of now."""

    def __init__(self) -> None:
        self._regions = []
        with suppress(FileNotFoundError), open("/proc/self/maps", "rb") as maps:
            for line in maps:
                span, access, offset, _, inode, *path = line.rstrip(b"\n").split(maxsplit=5)
                if path and access.endswith(b"s"):
                    start, stop = (int(bound, 16) for bound in span.split(b"-"))
                    self._regions.append(_Region(start, stop, int(offset, 16), int(inode), *path))

    def reduce(self, array: NDArray[Any]) -> tuple[Any, ...] | None:
        """What pickle needs to map the array again, read-only, if a named file holds it."""
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        first = array.ctypes.data
        low = first + sum(reach for reach in reaches if reach < 0)
        high = first + sum(reach for reach in reaches if reach > 0) + array.itemsize
        index = bisect_right(self._regions, low, key=lambda region: region.start) - 1
        if index < 0 or high > (region := self._regions[index]).stop:
            return None
        if not os.path.isfile(region.path) or os.stat(region.path).st_ino != region.inode:
            return None
        where = region.path, region.inode, region.offset + low - region.start, high - low
        return _map_again, (*where, array.shape, array.dtype, first - low, array.strides)


def _map_again(path: bytes, inode: int, offset: int, length: int, *layout: Any) -> NDArray[Any]:
    shape, dtype, first, strides = layout
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise FileNotFoundError(f"{os.fsdecode(path)} was replaced while it was mapped.")
        memory = memoryview(_core.Mapping(file.fileno(), offset, length, False))
    return np.ndarray(shape, dtype, np.frombuffer(memory, np.uint8), first, strides)
