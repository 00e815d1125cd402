"""Hashing any Python value, a function included, by what it holds.

A digest is the same in every process. It does not depend on addresses, on the hash seed, on which
equal values are one object, or on the file and line where a function is written.
"""

import hashlib
import marshal
import sys
import weakref
from array import array
from collections import deque
from collections.abc import Iterable, MappingView
from dataclasses import fields, is_dataclass
from functools import cached_property
from itertools import chain
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from shardstream.blocks.lazy_arrays import LazyArray
from shardstream.manifest.manifest import StoredManifest
from shardstream.reading.reader import Reader
from shardstream.stages.base import Stage
from shardstream.stages.corpus import Corpus, Indexed
from shardstream.stages.in_memory import Items
from shardstream.workers.introspection import (
    ATOMS,
    CACHE_WRAPPER,
    cell_contents,
    class_members,
    imported_modules,
    is_inert,
    is_users,
    module_variables,
    named_environment,
    named_globals,
    package_of,
    reduced,
)

_PLAIN_SEQUENCES = (list, tuple, range, str, bytes, bytearray, deque, array)
_ARRAY_SLICE_BYTES = 16 << 20
_ITEMS_PER_SLICE = 1 << 10
_MAX_NESTED_VALUES = 1 << 20


class Digester:
    """Hashes values. It caches each object's digest, so objects must not change while it is used.

    With `settings_only`, the functions of stages are left out. `opaque` collects the names of the
    types whose contents could not be seen, such as a database connection. If there are any, equal
    digests prove nothing.
    """

    def __init__(self, *, settings_only: bool = False) -> None:
        self.opaque: list[str] = []
        self._settings_only = settings_only
        self._done: dict[int, tuple[Any, bytes]] = {}
        self._depths: dict[int, int] = {}

    def digest(self, value: Any) -> bytes:
        """The value's 16-byte hash. A reference to an enclosing object counts as its distance."""
        if type(value) in ATOMS:
            return _hash([marshal.dumps(value, 2)])  # Versions above 2 mark shared objects.
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._depths:
            return self.digest(f"cycle of {len(self._depths) - self._depths[id(value)]}")
        self._depths[id(value)] = len(self._depths)
        try:
            digest = _hash(self._serialized(value))
        except Exception:  # An object may refuse to be pickled with any error.
            self.opaque.append(type(value).__name__)
            digest = self.digest(type(value).__name__)
        finally:
            del self._depths[id(value)]
        if type(value) not in (list, tuple, dict) or len(value) > 64:
            self._done[id(value)] = value, digest
        return digest

    def _serialized(self, value: Any) -> Iterable[bytes]:
        """Yields the bytes to hash for a value: its type, and then its contents."""
        cls = type(value)
        yield b"stage:" if isinstance(value, Stage) else cls.__name__.encode() + b":"
        if cls in (list, tuple):
            yield from self._sequence(value)
        elif cls is dict:
            yield from self._sequence([*value, *value.values()])
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.digest, value))
            if cls not in (set, frozenset):
                yield self.digest((cls, getattr(value, "__dict__", None)))
        elif cls in (np.ndarray, np.memmap):
            yield f"{value.dtype!r}{value.shape}".encode()
            rows = np.atleast_1d(value)
            step = max(1, _ARRAY_SLICE_BYTES // max(rows[:1].nbytes, 1))
            for part in (rows[start : start + step] for start in range(0, len(rows), step)):
                plain = not part.dtype.hasobject
                yield part.tobytes() if plain else self.digest(part.tolist())
        elif isinstance(value, LazyArray):  # By its rows, since the file may have been rewritten.
            step = max(1, _ARRAY_SLICE_BYTES * len(value) // max(value.nbytes, 1))
            for start in range(0, len(value), step):
                yield Digester().digest(value.array[start : start + step])
        elif isinstance(value, Stage):
            yield from self._sequence(_stage_parts(value, self._settings_only))
        else:
            yield from self._sequence(_parts(value))

    def _sequence(self, values: list[Any] | tuple[Any, ...]) -> Iterable[bytes]:
        """Yields the bytes to hash for a list's items, by marshal where that is possible."""
        for start in range(0, len(values), _ITEMS_PER_SLICE):
            items = values[start : start + _ITEMS_PER_SLICE]
            if _is_plain(items):
                yield marshal.dumps(items, 2)
            else:
                yield b"".join(map(self.digest, items))


def _is_plain(values: list[Any] | tuple[Any, ...]) -> bool:
    """Whether the values are only numbers and text in lists, tuples and dicts.

    marshal serialises those quickly. The limits on depth and size rule out cycles, and large values
    that many items share, which are hashed one object at a time.
    """
    for _ in range(8):
        kinds = set(map(type, values)) - ATOMS
        if not kinds or not kinds <= {list, tuple, dict}:
            return not kinds
        containers = [value for value in values if type(value) in kinds]
        if sum(map(len, containers)) > _MAX_NESTED_VALUES:
            return False
        dicts = [value.values() for value in containers if type(value) is dict]
        values = list(chain.from_iterable(containers + dicts))
    return False


def _hash(parts: Iterable[bytes]) -> bytes:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.digest()[:16]


def _parts(value: Any) -> tuple[Any, ...]:
    """The values that decide how an object behaves. Raises if they cannot be seen."""
    match value:
        case FunctionType():
            return _function_parts(value)
        case CodeType():
            counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
            flags = value.co_flags & ~0x10  # CO_NESTED does not affect behaviour.
            code = value.co_code, value.co_exceptiontable, value.co_consts
            return *code, *counts, flags, value.co_names, value.co_varnames, value.co_freevars
        case type() if is_users(value):
            return value.__name__, value.__bases__, sorted(class_members(value).items())
        case type() if package_of(value) == "shardstream":  # It may move to another module.
            return (value.__name__,)
        case type():
            return value.__module__, value.__qualname__
        case ModuleType() if is_users(value):
            return value.__name__, sorted(module_variables(value).items())
        case ModuleType():
            return (value.__name__,)
        case MethodType():
            return value.__func__, value.__self__
        case staticmethod() | classmethod():
            return (value.__func__,)
        case property():
            return value.fget, value.fset
        case cached_property():
            return (value.func,)
        case MappingProxyType():
            return (dict(value),)
        case MappingView():
            return tuple(value)  # type: ignore[arg-type]
        case np.dtype():
            return (repr(value),)
        case weakref.ref():
            return (value(),)
    return _object_parts(value)


def _function_parts(function: FunctionType) -> tuple[Any, ...]:
    """A function's code, and the values that it can reach: defaults, closure, globals and imports.

    A library's function is known by its name, code and closure. Its globals are not followed.
    """
    closure = [cell_contents(cell) for cell in function.__closure__ or ()]
    if not is_users(function):
        bound = function.__defaults__ if "<locals>" in function.__qualname__ else None
        return function.__module__, function.__qualname__, function.__code__, closure, bound
    named = [namespace[name] for namespace, name, whole in named_globals(function) if whole]
    defaults = function.__defaults__, function.__kwdefaults__
    environment = named_environment(function, chain(named, *closure, function.__defaults__ or ()))
    imported = list(imported_modules(function))
    return function.__code__, defaults, closure, named, imported, environment, vars(function)


def _object_parts(value: Any) -> tuple[Any, ...]:
    """The state of an instance: what pickle would store, less what varies between runs."""
    cls = type(value)
    if cls is CACHE_WRAPPER:  # What it has cached so far plays no part.
        return (value.__wrapped__,)
    if isinstance(value, StoredManifest):
        return value.digest, value.selection
    if isinstance(value, Reader):
        return value.projection, value.spec
    if package_of(cls) == "shardstream" and hasattr(value, "__dict__"):
        cached = {n for n in vars(value) if isinstance(getattr(cls, n, None), cached_property)}
        cached |= {f.name for f in fields(value) if not f.compare} if is_dataclass(value) else set()
        items = tuple(value) if isinstance(value, tuple | list) else ()
        return items, [field for name, field in vars(value).items() if name not in cached]
    if is_inert(value):
        return ()
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        flat = value.detach().cpu().contiguous().reshape(-1)
        return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()
    parts = reduced(value)
    return (getattr(value, "__module__", None), parts) if isinstance(parts, str) else parts


def functions_of(stage: Stage) -> dict[str, Any]:
    """The stage's fields that hold a user's code, by name.

    That is the field `fn`, or the sequence of `from_items` if it has a `__getitem__` of its own.
    """
    if isinstance(stage, Items):
        return {} if type(stage.items) in _PLAIN_SEQUENCES else {"items": stage.items}
    return {name: field for name, field in stage.settings().items() if name == "fn"}


def _stage_parts(stage: Stage, settings_only: bool) -> tuple[Any, ...]:
    """A stage is known by the public method that made it, and by its fields' numbers and values.

    The names of its class and fields play no part, and a field at its default is left out. So
    neither a renaming nor a new option at the end has users' results made again.
    """
    functions = functions_of(stage) if settings_only else {}
    given = {
        number: "a function" if name in functions else field
        for number, (name, field) in enumerate(stage.settings().items())
        if field is not getattr(type(stage), name, ...)
    }
    if isinstance(stage, Corpus) and (plugin := stage.manifest.format.plugin):
        given[-1] = stage.manifest.settings.version, None if settings_only else plugin
    method = stage.call.partition("(")[0]
    return method, given, None if stage.inputs else stage.length, _paths_in_elements(stage)


def _paths_in_elements(stage: Stage) -> list[str]:
    """The paths of a corpus's files if its elements contain them, and else none.

    The paths are otherwise left out of the digest, so that a corpus may be moved. Of a
    partitioned corpus, the values that its folders' names give are kept.
    """
    if not isinstance(stage, Indexed):
        return []
    if isinstance(stage, Corpus) and not (
        isinstance(stage.reader.spec, dict) and "__file__" in stage.reader.spec
    ):
        return [repr(stage.manifest.labels.partitions)] if stage.reader.partitioned else []
    return [stage.manifest.file_path(number) for number in range(stage.manifest.file_count)]
