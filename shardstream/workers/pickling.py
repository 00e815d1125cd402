"""Pickles jobs, tasks and results, keeping large arrays out of the pickle so as not to copy them.

An array arrives writable, unless it is a job's view of a file. A class that had to go to a worker
by value, such as one from the user's `__main__`, comes back as a token that stands for the
original: cloudpickle would overwrite the original's methods with the worker's copies of them.
"""

import io
import itertools
import mmap
import os
import pickle
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from shardstream import _core
from shardstream._platform import MappedRange, shared_mappings
from shardstream.errors import UsageError
from shardstream.workers.by_value import ScriptPickler
from shardstream.workers.libraries import module_of

Array: TypeAlias = NDArray[Any]
Pickled: TypeAlias = tuple[bytes, list[Array]]
"""A pickle and its large arrays. `pickle.loads` takes their bytes, in C order, as `buffers`."""

ALIGNMENT = 64
_IN_BAND_BYTES = 4096
_PLACEHOLDER = pickle.PickleBuffer(bytearray(1))
"""Stands for each large array in a pickle. An array's own buffer could be marked as read-only."""

_originals: WeakValueDictionary[int, type] = WeakValueDictionary()
"""The classes that were sent by value, by their tokens. In a worker, its copies of them."""
_tokens: WeakKeyDictionary[type, int] = WeakKeyDictionary()
"""In a worker: the token of each class that came by value."""


def pickle_task(task: Any, maps_files: bool = False, modules: set[str] | None = None) -> Pickled:
    """Pickles a job or a task for a worker. It may hold lambdas, and classes of the user's script.

    With `maps_files`, a large view of a mapped file goes as the file's name. `modules` gains the
    names of the modules that loading the pickle imports.
    """
    try:
        return _pickle(_TaskPickler, task, maps_files, modules)
    except Exception as error:
        raise UsageError(f"It cannot be pickled for the workers: {error}") from error


def pickle_result(result: Any) -> Pickled:
    """Pickles a value that a worker sends back to the trainer."""
    try:
        return _pickle(_ResultPickler, result)
    except Exception:  # cloudpickle takes more kinds of value, and several times as long.
        return _pickle(_ResultCloudPickler, result)


def has_adopted_classes() -> bool:
    """Whether classes have come by value, whose instances only `pickle_result` can send back."""
    return bool(_tokens)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def flatten(pickled: Pickled) -> Iterator[bytes | memoryview]:
    """The bytes to write end to end for `unflatten`: a table of sizes, the pickle, the arrays."""
    data, arrays = pickled
    sizes = [len(data), *(array.nbytes for array in arrays)]
    table = struct.pack(f"{len(sizes) + 1}q", len(sizes), *sizes)
    buffers = (array.ravel().view(np.uint8).data for array in arrays)
    for part in itertools.chain[bytes | memoryview]((table, data), buffers):
        yield part
        yield bytes(-len(part) % ALIGNMENT)


def unflatten(view: memoryview) -> Any:
    """Loads what `flatten` wrote. The value's large arrays are views of `view`."""
    (count,) = struct.unpack_from("q", view)
    start, parts = aligned(8 + 8 * count), []
    for size in struct.unpack_from(f"{count}q", view, 8):
        parts.append(view[start : start + size])
        start += aligned(size)
    return pickle.loads(parts[0], buffers=parts[1:])


def to_bytes(pickled: Pickled) -> bytes:
    """What `flatten` gives, in one piece."""
    return b"".join(flatten(pickled))


def from_bytes(data: bytes) -> Any:
    """Loads what `to_bytes` made, from a copy, so that the value's arrays are writable."""
    return unflatten(memoryview(bytearray(data)))


def write_all(file: io.FileIO, parts: Iterable[bytes | memoryview]) -> None:
    for part in parts:
        view = memoryview(part)
        while view:
            view = view[file.write(view) :]


def map_privately(file: io.FileIO) -> memoryview:
    """Maps a file copy-on-write, and closes it. Its pages stay shared until they are written to."""
    with file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def _pickle(
    kind: type[Any], value: Any, maps_files: bool = False, modules: set[str] | None = None
) -> Pickled:
    file = io.BytesIO()
    pickler = kind(file, 5, buffer_callback=_in_band)
    pickler.arrays, pickler.maps_files, pickler.modules = [], maps_files, modules
    pickler.dump(value)
    return file.getvalue(), pickler.arrays


def _in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _PLACEHOLDER


def _reduce_array(array: Array, large_arrays: list[Array]) -> Any:
    """What pickle should store for an array. A large one is added to `large_arrays` instead."""
    dtype = array.dtype
    if dtype.hasobject:
        return array.__reduce__()
    kind = dtype.char if dtype.isbuiltin == 1 else dtype
    if array.nbytes <= _IN_BAND_BYTES:
        return np.ndarray, (array.shape, kind, bytearray(array.tobytes()))
    if array.flags.fnc:  # Fortran order, whose transpose is in C order.
        large_arrays.append(array.T)
        return np.ndarray, (array.shape, kind, _PLACEHOLDER, 0, None, "F")
    large_arrays.append(array)
    return np.ndarray, (array.shape, kind, _PLACEHOLDER)


def _reduce_mapped(array: Array, mappings: list[MappedRange]) -> tuple[Any, ...] | None:
    """What pickle needs to map a view of a file (a memmap) again, read-only, in a worker.

    Returns None unless the array lies in one of `mappings` and that file still has its name. The
    kernel's list of mappings is used because `np.memmap.filename` may by now be the name of another
    file, whose bytes the workers would read without any error, and because plain views of a memmap
    have no such attribute.
    """
    extents = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    first = array.ctypes.data
    low = first + sum(extent for extent in extents if extent < 0)
    high = first + sum(extent for extent in extents if extent > 0) + array.itemsize
    index = bisect_right(mappings, low, key=lambda mapping: mapping.start) - 1
    if index < 0 or high > (mapping := mappings[index]).stop:
        return None
    if not os.path.isfile(mapping.path) or os.stat(mapping.path).st_ino != mapping.inode:
        return None
    where = mapping.path, mapping.inode, mapping.offset + low - mapping.start, high - low
    return _map_again, (*where, array.shape, array.dtype, first - low, array.strides)


def _map_again(path: bytes, inode: int, offset: int, length: int, *layout: Any) -> Array:
    """Rebuilds the array in a worker, provided that `path` is still the same file."""
    shape, dtype, first, strides = layout
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise FileNotFoundError(f"{os.fsdecode(path)} was replaced while it was mapped.")
        memory = memoryview(_core.Mapping(file.fileno(), offset, length, False))
    return np.ndarray(shape, dtype, np.frombuffer(memory, np.uint8), first, strides)


class _TaskPickler(ScriptPickler):
    """Pickles what goes to a worker, and gives a token to each class that goes by value."""

    arrays: list[Array]
    maps_files: bool
    """Whether a view of a mapped file goes as the file's name."""
    modules: set[str] | None
    """If given, collects the modules of what goes by name."""

    @cached_property
    def mappings(self) -> list[MappedRange]:
        return shared_mappings()

    def reducer_override(self, value: Any) -> Any:
        """Handles arrays and classes, and leaves other values to `ScriptPickler`."""
        if self.maps_files and type(value) in (np.ndarray, np.memmap):
            large_view = value.base is not None and value.nbytes > _IN_BAND_BYTES
            if large_view and (by_name := _reduce_mapped(value, self.mappings)):
                return by_name
            return _reduce_array(np.asarray(value), self.arrays)
        if type(value) is np.ndarray:
            return _reduce_array(value, self.arrays)
        if isinstance(value, type) and value.__module__.startswith("shardstream."):
            return NotImplemented  # By name. Finding that out is most of the cost of a small task.
        reduced = super().reducer_override(value)
        if self.modules is not None and reduced is NotImplemented:
            self.modules.add(module_of(value))
        if isinstance(value, type) and reduced is not NotImplemented:
            _originals[id(value)] = value
            return _adopt, (id(value), *reduced[:2]), *reduced[2:]
        return reduced


class _ResultPickler(pickle.Pickler):
    """Pickles what a worker sends back. A class that came by value goes as its token."""

    arrays: list[Array]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return _reduce_array(value, self.arrays)
        if isinstance(value, type) and value in _tokens:
            return _original, (_tokens[value],)
        return NotImplemented


class _ResultCloudPickler(_ResultPickler, ScriptPickler):
    """The slower fallback for a result that plain pickle refuses, such as a lambda."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return ScriptPickler.reducer_override(self, value)
        return reduced


def _adopt(token: int, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    """Builds a worker's copy of a class that came by value, and notes its token."""
    copy = make(*arguments)
    _tokens[copy] = token
    _originals.setdefault(token, copy)  # Workers also load one another's results.
    return copy


def _original(token: int) -> type:
    return _originals[token]
