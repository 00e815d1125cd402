"""Values as a pickle, and beside it the arrays that are too large to copy through one.

An array arrives writable, unless it is a job's view of a file. A class that had to travel to a
worker by value, such as one from the user's `__main__`, comes back as a token for the original:
cloudpickle would overwrite the original's methods with the worker's copies of them.
"""

import io
import itertools
import mmap
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from shardstream.workers.mapped import MappedFiles

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]

ALIGNMENT = 64
_IN_BAND_BYTES = 4096
_STAND_IN = pickle.PickleBuffer(bytearray(1))  # Pickle would mark a read-only array's own buffer.

_originals: WeakValueDictionary[int, type] = WeakValueDictionary()
_tokens: WeakKeyDictionary[type, int] = WeakKeyDictionary()


class Pickled(NamedTuple):
    data: bytes
    arrays: list[Array]
    """`pickle.loads` needs the bytes of each, in C order, as its `buffers`."""


def pickle_job(job: Any) -> Pickled:
    return _pickle(_JobPickler, job)


def pickle_task(task: Any) -> Pickled:
    return _pickle(_TaskPickler, task)


def pickle_result(result: Any) -> Pickled:
    try:
        return _pickle(_ResultPickler, result)
    except Exception:  # cloudpickle takes more kinds of value, and several times as long.
        return _pickle(_ResultCloudPickler, result)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def flatten(pickled: Pickled) -> Iterator[bytes | memoryview]:
    """Pieces to put end to end for `unflatten`: a table of sizes, the pickle, the arrays."""
    sizes = [len(pickled.data), *(array.nbytes for array in pickled.arrays)]
    table = struct.pack(f"{len(sizes) + 1}q", len(sizes), *sizes)
    arrays = (array.ravel().view(np.uint8).data for array in pickled.arrays)
    for piece in itertools.chain[bytes | memoryview]((table, pickled.data), arrays):
        yield piece
        yield bytes(-len(piece) % ALIGNMENT)


def unflatten(view: memoryview) -> Any:
    """The value, whose arrays are views of these bytes."""
    (count,) = struct.unpack_from("q", view)
    start, parts = aligned(8 + 8 * count), []
    for size in struct.unpack_from(f"{count}q", view, 8):
        parts.append(view[start : start + size])
        start += aligned(size)
    return pickle.loads(parts[0], buffers=parts[1:])


def write_all(file: io.FileIO, pieces: Iterable[bytes | memoryview]) -> None:
    for piece in pieces:
        view = memoryview(piece)
        while view:
            view = view[file.write(view) :]


def map_privately(file: io.FileIO) -> memoryview:
    """Closes the file. Its pages stay shared with other processes until they are written to."""
    with file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def _pickle(kind: type["_ArrayPickler"], value: Any) -> Pickled:
    file = io.BytesIO()
    pickler = kind(file, 5, buffer_callback=_in_band)
    pickler.arrays = []
    pickler.dump(value)
    return Pickled(file.getvalue(), pickler.arrays)


def _in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _STAND_IN


class _ArrayPickler(pickle.Pickler):
    arrays: list[Array]

    def reduce_array(self, array: Array) -> Any:
        dtype = array.dtype
        if dtype.hasobject:
            return array.__reduce__()
        kind = dtype.char if dtype.isbuiltin == 1 else dtype
        if array.nbytes <= _IN_BAND_BYTES:
            return np.ndarray, (array.shape, kind, bytearray(array.tobytes()))
        if array.flags.fnc:
            self.arrays.append(array.T)
            return np.ndarray, (array.shape, kind, _STAND_IN, 0, None, "F")
        self.arrays.append(array)
        return np.ndarray, (array.shape, kind, _STAND_IN)


class _TaskPickler(_ArrayPickler, cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return self.reduce_array(value)
        if isinstance(value, type) and value.__module__.startswith("shardstream."):
            return NotImplemented  # By name. Finding that out is most of the cost of a small task.
        if type(value) is cached_property:  # Before Python 3.12 it holds a lock.
            return cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is CodeType:  # cloudpickle drops the file's name, which tracebacks need.
            return _code_from, (value.co_filename, *self.dispatch_table[CodeType](value))
        reduced = cloudpickle.Pickler.reducer_override(self, value)
        if isinstance(value, type) and reduced is not NotImplemented:
            _originals[id(value)] = value
            return _adopt, (id(value), *reduced[:2]), *reduced[2:]
        return reduced


class _JobPickler(_TaskPickler):
    @cached_property
    def files(self) -> MappedFiles:
        return MappedFiles()

    def reducer_override(self, value: Any) -> Any:
        if type(value) not in (np.ndarray, np.memmap):
            return super().reducer_override(value)
        borrowed = value.base is not None and value.nbytes > _IN_BAND_BYTES
        return (borrowed and self.files.reduce(value)) or self.reduce_array(np.asarray(value))


class _ResultPickler(_ArrayPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return self.reduce_array(value)
        if isinstance(value, type) and value in _tokens:
            return _original, (_tokens[value],)
        return NotImplemented


class _ResultCloudPickler(_ResultPickler, cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return cloudpickle.Pickler.reducer_override(self, value)
        return reduced


def _code_from(path: str, make: Callable[..., CodeType], arguments: tuple[Any, ...]) -> CodeType:
    return make(*arguments).replace(co_filename=path)


def _adopt(token: int, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    copy = make(*arguments)
    _tokens[copy] = token
    return copy


def _original(token: int) -> type:
    return _originals[token]
