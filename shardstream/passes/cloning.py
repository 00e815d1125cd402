"""Copying a pipeline's functions with all that they remember, so a trial run leaves no trace.

`copy.deepcopy` does not copy functions at all. cloudpickle refers to importable ones by name, so
they keep their module's globals, and it overwrites the methods of a class that it loads here.
"""

import sys
import weakref
from abc import ABCMeta
from dataclasses import is_dataclass
from functools import lru_cache
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, Generic

import numpy as np

from shardstream.passes.digests import functions_of
from shardstream.stages.base import Stage, walk
from shardstream.stages.failures import Catching
from shardstream.stages.in_memory import Items
from shardstream.workers.annotations import annotations_of
from shardstream.workers.introspection import (
    ATOMS,
    CACHE_WRAPPER,
    cell_contents,
    class_members,
    is_inert,
    is_users,
    module_variables,
    named_globals,
    package_of,
    reduced,
)

_IMMUTABLE = (CodeType, MappingProxyType, weakref.ref, np.dtype, np.generic, range)
_LINKS_TO_OTHER_THREADS = ("threading", "queue", "multiprocessing", "concurrent", "asyncio")


def cloned(root: Stage) -> tuple[Stage, list[str]]:
    """Returns the same pipeline on copies of its functions, and what could not be copied.

    The second value names the types of the objects that the copy shares with the original, and so
    could disturb. Corpora and lists of items are never copied.
    """
    cloner, stages = _Cloner(), walk(root)
    for stage in stages:
        if isinstance(stage, Items) and isinstance(stage.items, list | tuple):
            cloner.keep(stage.items)
    copies: dict[Stage, Stage] = {}
    for stage in stages:
        copy = stage.with_inputs([copies[earlier] for earlier in stage.inputs])
        functions = {name: cloner.copy(function) for name, function in functions_of(stage).items()}
        copies[stage] = copy.replace(**functions) if functions else copy
    return copies[root], cloner.uncopied


class _Cloner:
    """A deep copy that also goes into the user's functions, classes and modules."""

    def __init__(self) -> None:
        self.uncopied: list[str] = []
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._modules: dict[int, ModuleType] = {}

    def keep(self, items: Any, depth: int = 3) -> None:
        """Marks the objects in `items`, and their classes, as not to be copied.

        A copied function can then still recognise the items with `isinstance`.
        """
        for item in () if ATOMS.issuperset(map(type, items)) else items:
            if type(item) in (list, tuple, dict):
                if depth:
                    self.keep(item.values() if type(item) is dict else item, depth - 1)
            elif type(item) not in ATOMS and type(item) is not np.ndarray:
                for kept in item, *type(item).__mro__:
                    self._remember(kept, kept)

    def copy(self, value: Any) -> Any:
        """The value's copy, or the value itself if it cannot change or cannot be copied."""
        if type(value) in ATOMS:
            return value
        if id(value) not in self._copies:
            try:
                self._remember(value, self._new_copy(value))
            except Exception:  # An object may refuse to be pickled with any error.
                self._remember(value, self._leave_shared(value))
        return self._copies[id(value)][1]

    def _remember(self, value: Any, copy: Any) -> Any:
        """Records a value's copy. Call it before filling a container, which may contain itself."""
        self._copies[id(value)] = value, copy
        return copy

    def _leave_shared(self, value: Any) -> Any:
        self.uncopied.append(type(value).__name__)
        return value

    def _new_copy(self, value: Any) -> Any:
        """Copies a value that has not been met before, in the way that suits its type."""
        cls = type(value)
        if cls in (tuple, frozenset):
            return cls(map(self.copy, value))
        if cls in (list, set):
            made = self._remember(value, cls())
            (made.extend if cls is list else made.update)(map(self.copy, value))
            return made
        if cls is dict:
            made = self._remember(value, {})
            made.update((self.copy(key), self.copy(item)) for key, item in value.items())
            return made
        if cls is FunctionType:
            return self._function(value)
        if cls is MethodType:
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if cls in (staticmethod, classmethod):
            return cls(self.copy(value.__func__))
        if cls is Catching:
            return Catching(self.copy(value.fn), value.raises)
        if cls is property:
            return property(self.copy(value.fget), self.copy(value.fset), self.copy(value.fdel))
        if cls is CACHE_WRAPPER and isinstance(inner := value.__wrapped__, FunctionType):
            own = is_users(inner)
            return lru_cache(**value.cache_parameters())(self.copy(inner)) if own else value
        if isinstance(value, ModuleType):
            return self._whole_module(value) if is_users(value) else value
        if isinstance(value, type):
            return self._class(value) if _is_plain_class(value) else value
        return self._instance(value)

    def _module(self, namespace: dict[str, Any]) -> Any:
        """The copy of the module with this namespace. It is shallow at first.

        `_function` then replaces the variables that a function names by deep copies.
        """
        if id(namespace) not in self._modules:
            module = self._modules[id(namespace)] = ModuleType(str(namespace.get("__name__")))
            vars(module).update(namespace)
        return self._modules[id(namespace)]

    def _whole_module(self, module: ModuleType) -> Any:
        """Copies every variable of a module that is passed around, as any of them may be used."""
        made = self._remember(module, self._module(vars(module)))
        vars(made).update(self.copy(module_variables(module)))
        return made

    def _function(self, function: FunctionType) -> FunctionType:
        """Copies a function with its closure, its defaults and the globals that it names.

        A library's function keeps its globals. Its closure is still copied, since that may hold a
        function of the user's, as a decorator's does.
        """
        own, cells = is_users(function), function.__closure__ or ()
        if not own and not cells:
            return function
        fresh = [cell for cell in cells if id(cell) not in self._copies]
        for cell in fresh:
            self._remember(cell, CellType())
        namespace = vars(self._module(function.__globals__)) if own else function.__globals__
        closure = tuple(map(self.copy, cells))
        made = FunctionType(function.__code__, namespace, function.__name__, None, closure)
        self._remember(function, made)
        for cell in fresh:
            for contents in cell_contents(cell):
                self.copy(cell).cell_contents = self.copy(contents)
        for name in "__defaults__", "__kwdefaults__", "__dict__":
            setattr(made, name, self.copy(getattr(function, name)))
        made.__annotations__ = annotations_of(function)
        for source, name, whole in named_globals(function) if own else ():
            copy = self.copy(source[name]) if whole else self._module(vars(source[name]))
            vars(self._module(source))[name] = copy
        return made

    def _class(self, cls: Any) -> Any:
        """A class of the same name, whose methods and attributes are copies."""
        members = {k: v for k, v in vars(cls).items() if k not in ("__dict__", "__weakref__")}
        bases = self.copy(cls.__bases__)
        if id(cls) in self._copies:  # A base's method refers to it, so it was copied with the base.
            return self.copy(cls)
        made = self._remember(cls, type(cls)(cls.__name__, bases, members))
        for name, member in class_members(cls).items():
            setattr(made, name, self.copy(member))
        return made

    def _instance(self, value: Any) -> Any:
        """Rebuilds an object as unpickling would, from copies of its parts."""
        cls, torch = type(value), sys.modules.get("torch")
        if cls is object or isinstance(value, _IMMUTABLE) or is_inert(value):
            return value
        if package_of(cls) in ("shardstream", "typing") or (torch and torch.is_tensor(value)):
            return value  # A second copy of a model's weights might not fit on its device.
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            return value
        if cls is np.ndarray and not value.dtype.hasobject:
            return value.copy("K")
        # A copy's __del__ would close what the original still uses.
        if (
            cls is np.memmap
            or hasattr(cls, "__del__")
            or package_of(cls) in _LINKS_TO_OTHER_THREADS
        ):
            return self._leave_shared(value)
        if isinstance(parts := reduced(value), str):
            return value
        make, arguments, state, items, pairs = parts
        make, arguments = self.copy(make), self.copy(arguments)
        if id(value) in self._copies:  # Its class refers to it, so it was copied with the class.
            return self.copy(value)
        made = self._remember(value, make(*arguments))
        if state is not None:
            _set_state(made, self.copy(state))
        for item in items:
            made.append(self.copy(item))
        for key, item in pairs:
            made[self.copy(key)] = self.copy(item)
        return made


def _set_state(instance: Any, state: Any) -> None:
    """Gives an instance its pickled state, as unpickling does."""
    if hasattr(type(instance), "__setstate__"):
        instance.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(instance).update(attributes)
    for name, value in slots.items():
        object.__setattr__(instance, name, value)


def _is_plain_class(cls: type) -> bool:
    """Whether to copy a class: it is the user's, may keep state, and is safe to define again."""
    hooked = any(
        "__init_subclass__" in vars(base) for base in cls.__mro__ if base not in (object, Generic)
    )
    data = issubclass(cls, BaseException) or (is_dataclass(cls) and "__call__" not in vars(cls))
    usual = type(cls) in (type, ABCMeta) and "__slots__" not in vars(cls)
    return usual and is_users(cls) and not hooked and not data
