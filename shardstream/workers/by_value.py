"""Pickles the functions and classes of a user's script, which a worker cannot import.

cloudpickle does most of that, by sending their code ("by value") instead of their names. This
module adds the things that scripts commonly hold and that cloudpickle gets wrong or refuses.
"""

import functools
import io
import sys
from collections.abc import Callable
from operator import attrgetter
from pkgutil import resolve_name
from types import CodeType, FunctionType, NoneType
from typing import Any, ForwardRef
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle

from shardstream.workers.annotations import DEFERRED, annotations_of, with_computed_annotations
from shardstream.workers.introspection import NO_LONGER_PICKLED

_LRU_CACHE_WRAPPER = type(functools.cache(len))
_GLOBAL_GENERATORS = {
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "Generator": ("torch", "default_generator"),
}
"""Where each library keeps its global random generator, by the name of its class."""

if getattr(sys.modules.get("__main__"), "__name__", None) == "__mp_main__":
    # The script's name in a process that multiprocessing spawned, as for one rank of several.
    cloudpickle.register_pickle_by_value(sys.modules["__main__"])


class ScriptPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, extended to cached functions, weak dicts, annotations and random generators.

    A cached function arrives with an empty cache. A library's global generator is not copied: it
    arrives as the receiving process's own.
    """

    def reducer_override(self, value: Any) -> Any:
        """Handles the values that cloudpickle cannot, and leaves the rest to it."""
        kind = type(value)
        if kind is _LRU_CACHE_WRAPPER and not _importable(value):
            state = {name: item for name, item in vars(value).items() if name != "cache_parameters"}
            return _cached, (value.__wrapped__, value.cache_parameters()), state
        if kind is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return kind, (value.func,), {"attrname": value.attrname}
        if kind in NO_LONGER_PICKLED:
            return NO_LONGER_PICKLED[kind](value)
        if kind is WeakKeyDictionary or kind is WeakValueDictionary:  # singledispatch has one.
            return kind, (), None, None, iter(list(value.items()))
        if kind is CodeType:  # cloudpickle drops the file's name, which tracebacks need.
            return _code_from, (value.co_filename, *self.dispatch_table[CodeType](value))
        # `from random import choice` gives a method of the generator. Nothing would seed a copy.
        if location := global_generator(value):
            return resolve_name, (":".join(location),)
        if DEFERRED:
            return self._reduce_with_annotations(value)
        return cloudpickle.Pickler.reducer_override(self, value)

    def _reduce_with_annotations(self, value: Any) -> Any:
        """Sends annotations as values or text, and never the means to compute them later.

        cloudpickle drops a class's annotations, and raises if a function's cannot be computed.
        """
        kind, reduce = type(value), functools.partial(cloudpickle.Pickler.reducer_override, self)
        if kind is ForwardRef:  # A dataclass has one for an undefined name. It holds all globals.
            return ForwardRef, (value.__forward_arg__,)
        if kind is FunctionType and value.__name__ == "__annotate__":  # A decorator has copied it.
            return NoneType, ()
        if kind is FunctionType:
            try:
                return reduce(value)
            except Exception:
                return reduce(with_computed_annotations(value))
        reduced = reduce(value)
        match reduced:
            case _, _, (dict(members), _), *_ if isinstance(value, type):
                members["__annotations__"] = annotations_of(value)
        return reduced


def dumps(value: Any) -> bytes:
    """A pickle that `pickle.loads` reads in any process that has shardstream."""
    file = io.BytesIO()
    ScriptPickler(file).dump(value)
    return file.getvalue()


def global_generator(value: Any) -> tuple[str, str] | None:
    """The module and name of `value`, if it is Python's, NumPy's or torch's global generator."""
    where = _GLOBAL_GENERATORS.get(type(value).__name__)
    return where if where and getattr(sys.modules.get(where[0]), where[1], None) is value else None


def _importable(function: Any) -> bool:
    """Whether another process finds the same function under its name."""
    module = getattr(function, "__module__", None) or "__main__"
    by_value = ("__main__", *cloudpickle.list_registry_pickle_by_value())
    if any(f"{module}.".startswith(f"{name}.") for name in by_value):
        return False
    try:
        return attrgetter(function.__qualname__)(sys.modules[module]) is function
    except (AttributeError, KeyError):
        return False


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _code_from(path: str, make: Callable[..., CodeType], arguments: tuple[Any, ...]) -> CodeType:
    return make(*arguments).replace(co_filename=path)
