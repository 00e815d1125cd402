"""Values as a pickle, and beside it the arrays that are too large to copy through one.

Every array arrives writable. A class that had to travel to a worker by value, such as one from the
user's `__main__`, comes back as a token for the original: cloudpickle would overwrite the
original's methods with the worker's copies of them.
"""

import io
import mmap
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]
Memory: TypeAlias = memoryview | mmap.mmap

ALIGNMENT = 64
_IN_BAND_BYTES = 4096
_STAND_IN = pickle.PickleBuffer(bytearray(1))  # Pickle would mark a read-only array's own buffer.

_originals: WeakValueDictionary[int, type] = WeakValueDictionary()
_tokens: WeakKeyDictionary[type, int] = WeakKeyDictionary()


class Pickled(NamedTuple):
    data: bytes
    arrays: list[Array]
    """`pickle.loads` needs the bytes of each, in C order, as its `buffers`."""


def for_worker(value: Any) -> Pickled:
    return _pickle(_ForWorker, value)


def for_trainer(value: Any) -> Pickled:
    try:
        return _pickle(_ForTrainer, value)
    except Exception:
        return _pickle(_ForTrainerByValue, value)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def flatten(pickled: Pickled) -> Iterator[bytes | Bytes]:
    """Pieces to put end to end for `unflatten`: a table of sizes, the pickle, the arrays."""
    sizes = [len(pickled.data), *(array.nbytes for array in pickled.arrays)]
    table = struct.pack(f"{len(sizes) + 1}q", len(sizes), *sizes)
    for part in (table, pickled.data, *pickled.arrays):
        piece = part if isinstance(part, bytes) else part.ravel().view(np.uint8)
        yield piece
        yield bytes(-len(piece) % ALIGNMENT)


def unflatten(memory: Memory) -> Any:
    """The value, whose arrays are views of `memory`."""
    view = memoryview(memory)
    (count,) = struct.unpack_from("q", view)
    start, parts = aligned(8 + 8 * count), []
    for size in struct.unpack_from(f"{count}q", view, 8):
        parts.append(view[start : start + size])
        start += aligned(size)
    return pickle.loads(parts[0], buffers=parts[1:])


def write_all(file: io.FileIO, pieces: Iterable[bytes | Bytes]) -> None:
    for piece in pieces:
        view = memoryview(piece if isinstance(piece, bytes) else piece.data)
        while view:
            view = view[file.write(view) :]


def map_privately(file: io.FileIO) -> mmap.mmap:
    """Closes the file. Its pages stay shared with other processes until they are written to."""
    with file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _pickle(kind: type["_Arrays"], value: Any) -> Pickled:
    file = io.BytesIO()
    pickler = kind(file, 5, buffer_callback=_in_band)
    pickler.arrays = []
    pickler.dump(value)
    return Pickled(file.getvalue(), pickler.arrays)


def _in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _STAND_IN


class _Arrays(pickle.Pickler):
    arrays: list[Array]

    def reduce_array(self, array: Array) -> Any:
        dtype = array.dtype
        if dtype.hasobject or not array.nbytes:
            return array.__reduce__()
        kind = dtype.char if dtype.isbuiltin == 1 else dtype
        if array.nbytes <= _IN_BAND_BYTES:
            return np.ndarray, (array.shape, kind, bytearray(array.tobytes()))
        if array.flags.fnc:
            self.arrays.append(array.T)
            return np.ndarray, (array.shape, kind, _STAND_IN, 0, None, "F")
        self.arrays.append(array)
        return np.ndarray, (array.shape, kind, _STAND_IN)


class _ForWorker(_Arrays, cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return self.reduce_array(value)
        reduced = cloudpickle.Pickler.reducer_override(self, value)
        if isinstance(value, type) and reduced is not NotImplemented:
            _originals[id(value)] = value
            return _adopt, (id(value), *reduced[:2]), *reduced[2:]
        return reduced


class _ForTrainer(_Arrays):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return self.reduce_array(value)
        if isinstance(value, type) and value in _tokens:
            return _original, (_tokens[value],)
        return NotImplemented


class _ForTrainerByValue(_ForTrainer, cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return cloudpickle.Pickler.reducer_override(self, value)
        return reduced


def _adopt(token: int, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    copy = make(*arguments)
    _tokens[copy] = token
    return copy


def _original(token: int) -> type:
    return _originals[token]
