"""Finds the random generators that a user's function holds, so that the Loader can warn of them.

Every worker gets its own copy of such a generator, and so draws the same numbers. The search looks
at code and objects without running any, and gives up after a fixed amount of work, so it may miss a
generator. The caller checks with `state_of` whether one is really drawn from.
"""

import pickle
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from shardstream.workers.by_value import global_generator
from shardstream.workers.introspection import (
    ATOMS,
    bytecode_of,
    cell_contents,
    is_installed,
    names_in,
)

_MAX_OBJECTS = 5000
_MAX_ITEMS = 64
"""How many items of one list or dict are looked at. It may be as large as a vocabulary."""
_IMPLICIT_METHODS = frozenset({"__call__", "__getitem__", "forward"})
"""The methods that may run when an object is used as a function, though no code names them."""
_RESEEDING = frozenset({"seed", "manual_seed", "setstate", "set_state"})


class Reference(NamedTuple):
    """A value that a function can reach."""

    value: Any
    names: frozenset[str]
    """The attribute names in the code that refers to the value: the methods that it may call."""
    imported: bool
    """Whether the value is in a module that each process imports, and so is not pickled."""


def captured_generators(function: Any) -> list[Reference]:
    """The generators that `function` can reach, apart from the libraries' global ones.

    The list is empty if the function seeds a generator itself, as it may do from each element.
    """
    found, pending = [], deque([Reference(function, _IMPLICIT_METHODS, False)])
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MAX_OBJECTS:
        reference = pending.popleft()
        value = reference.value
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if state_of(value) is not None:
            if not global_generator(value) and not (reference.imported and _unseeded(value)):
                found.append(reference)
        else:
            others = _references(reference)
            pending.extend(other for other in others if type(other.value) not in ATOMS)
    functions = (value for value in seen.values() if type(value) is FunctionType)
    return [] if found and any(map(_reseeds, functions)) else found


def state_of(value: Any) -> bytes | None:
    """The state of a Python, NumPy or torch generator, or None if `value` is no generator."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return pickle.dumps(value.getstate())
    if numpy and issubclass(kind, numpy.Generator):
        return pickle.dumps(value.bit_generator.state)
    if numpy and issubclass(kind, numpy.RandomState):
        return pickle.dumps(value.get_state(legacy=False))
    if kind is getattr(sys.modules.get("torch"), "Generator", None):
        return bytes(value.get_state().numpy())
    return None


def _unseeded(generator: Any) -> bool:
    """Whether NumPy seeded the generator from the system, and so differently in each worker."""
    bits = getattr(generator, "_bit_generator", None)
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and entropy.bit_length() > 96


def _references(reference: Reference) -> Iterator[Reference]:
    """The values that one value refers to: its items, attributes, methods and so on."""
    value, names, imported = reference
    kind = type(value)
    parts: Iterable[Any]
    if kind is FunctionType:
        yield from _function_references(value, imported)
        return
    if issubclass(kind, ModuleType):
        symbols, imported = vars(value), True
        users_own = symbols.get("__file__") and not is_installed(symbols["__file__"])
        parts = [symbols[name] for name in names if users_own and name in symbols]
    elif kind is MethodType:
        if type(value.__func__) is FunctionType:
            names |= names_in(value.__func__.__code__)
        parts = value.__func__, value.__self__
    elif kind is BuiltinMethodType:
        parts = [value.__self__]
    elif kind in (staticmethod, classmethod, property):
        parts = [value.fget if kind is property else value.__func__]
    elif issubclass(kind, partial):
        parts = value.func, *value.args, *value.keywords.values()
    elif issubclass(kind, dict):
        parts = list(islice(dict.values(value), _MAX_ITEMS))
    elif kind in (list, set, frozenset, deque) or issubclass(kind, tuple):
        parts = list(islice(value, _MAX_ITEMS))
    elif issubclass(kind, type):
        parts = _members(value, names)
    else:
        parts = chain(_attributes(value), _members(kind, names))
    yield from (Reference(part, names, imported) for part in parts)


def _function_references(function: FunctionType, imported: bool) -> Iterator[Reference]:
    """A function's defaults, closure and, unless it is a library's, the globals it names."""
    code, symbols = function.__code__, function.__globals__
    names = names_in(code) | _IMPLICIT_METHODS
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    held += chain.from_iterable(map(cell_contents, function.__closure__ or ()))
    yield from (Reference(value, names, imported) for value in held)
    if not is_installed(code.co_filename):  # A library's generators only name files and the like.
        module = sys.modules.get(function.__module__)
        by_name = function.__module__ not in ("__main__", "__mp_main__")
        by_name &= getattr(module, "__dict__", None) is symbols and "<" not in code.co_qualname
        for name in sorted(names & symbols.keys()):
            yield Reference(symbols[name], names, by_name)


def _attributes(value: Any) -> Iterator[Any]:
    """The values in an object's `__dict__` and `__slots__`."""
    with suppress(Exception):  # It has no `__dict__`, or is a proxy that may raise anything.
        yield from list(islice(object.__getattribute__(value, "__dict__").values(), 256))
    for base in type(value).__mro__:
        for member in vars(base).values() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    yield member.__get__(value)


def _members(kind: type, names: frozenset[str]) -> Iterator[Any]:
    """The class's members of these names, and those that its methods name in turn."""
    wanted, done = set(names), {"__init__"}
    while wanted := wanted - done:
        done.add(name := wanted.pop())
        for member in (vars(base)[name] for base in kind.__mro__ if name in vars(base)):
            yield member
            if type(member) is FunctionType:
                wanted |= names_in(member.__code__)


def _reseeds(function: FunctionType) -> bool:
    """Whether it calls `x.seed(...)` or the like, where x is not `random` or `torch`."""
    for instructions in bytecode_of(function):
        owner: list[Any] = [None, None]
        for step in instructions:
            # From Python 3.12, LOAD_ATTR with its lowest bit set stands for LOAD_METHOD.
            method = step.opname == "LOAD_METHOD" or (
                step.opname == "LOAD_ATTR" and sys.version_info >= (3, 12) and (step.arg or 0) & 1
            )
            library = owner[1] in ("random", "torch") and owner[0] != "self"
            if method and step.argval in _RESEEDING and not library:
                return True
            if (step.opname, owner[1], step.argval) == ("STORE_ATTR", "bit_generator", "state"):
                return True
            owner = [owner[1], step.argval]
    return False
