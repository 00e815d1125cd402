"""Finding the code and values that a user's function depends on.

`captured` uses this to find its random generators, `passes.digests` to compare functions, and
`passes.cloning` to copy them.
"""

import ast
import copyreg
import dis
import io
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partialmethod, singledispatchmethod
from importlib.util import find_spec
from types import CodeType, FunctionType, ModuleType
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
CACHE_WRAPPER: type = type(cache(abs))
"""The type of a function under `functools.cache` or `lru_cache`."""

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep, "<frozen"
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_GLOBAL_ACCESS = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")
_ANNOTATION_FUNCTIONS = ("__annotate__", "__annotate_func__")  # See `annotations.py`.
_METHOD_DESCRIPTORS = (classmethod, property, partialmethod, singledispatchmethod)


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def is_users(value: FunctionType | ModuleType | type) -> bool:
    """Whether a function, module or class is the user's own, and not Python's or a library's."""
    if isinstance(value, FunctionType):
        namespace = value.__globals__
    elif isinstance(value, ModuleType):
        namespace = vars(value)
    elif value.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) != _HEAP_TYPE:  # It is written in C.
        return False
    elif (module := sys.modules.get(value.__module__)) is not None:
        namespace = vars(module)
    else:
        return any(isinstance(v, FunctionType) and is_users(v) for v in vars(value).values())
    package = str(namespace.get("__name__")).partition(".")[0]
    file = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
    if package == "__main__":
        return True
    if not isinstance(file, str):
        return isinstance(value, FunctionType) or not (
            package in sys.stdlib_module_names or package in sys.modules
        )
    return package != "shardstream" and not is_installed(file)


def is_installed(path: str) -> bool:
    """Whether a source file is Python's or a library's."""
    return "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD_LIBRARY)


def is_inert(value: Any) -> bool:
    """Whether a value is a lock, a logger or an output file, whose state affects no result."""
    cls = type(value)
    if isinstance(value, io.IOBase):
        return not isinstance(value, io.BytesIO | io.StringIO) and (
            value.closed or not value.readable() or value in (sys.stdout, sys.stderr)
        )
    locking = package_of(cls) in ("_thread", "threading", "multiprocessing")
    return package_of(cls) == "logging" or (
        locking and cls.__name__.lower().endswith(("lock", "semaphore"))
    )


def named_globals(function: FunctionType) -> Iterator[tuple[dict[str, Any], str, bool]]:
    """Yields (namespace, name, used whole) for each module-level variable that a function names.

    For `config.LIMIT`, where `config` is a module of the user's, that is `config` and then `LIMIT`,
    and only `LIMIT` is used whole. In `helper(config)` the module itself is used whole, since there
    is no telling which of its variables the helper reads. A variable may be yielded several times.
    """
    for instructions in bytecode_of(function):
        for index, instruction in enumerate(instructions):
            namespace, name = function.__globals__, instruction.argval
            if instruction.opname not in _GLOBAL_ACCESS or name not in namespace:
                continue
            for following in instructions[index + 1 :]:
                value = namespace[name]
                if not (
                    following.opname in ("LOAD_ATTR", "LOAD_METHOD")
                    and isinstance(value, ModuleType)
                    and is_users(value)
                    and following.argval in vars(value)
                ):
                    break
                yield namespace, name, False
                namespace, name = vars(value), following.argval
            yield namespace, name, True


def imported_modules(function: FunctionType) -> Iterator[ModuleType]:
    """Yields the user's modules that `import` statements inside the function would load.

    They are imported here, so that the answer is the same before and after the function's first
    call. Installed packages are not imported. A failed import is ignored.
    """
    for instructions in bytecode_of(function):
        for level, names, load in zip(
            instructions, instructions[1:], instructions[2:], strict=False
        ):
            if load.opname == "IMPORT_NAME":
                with suppress(Exception):
                    if level.argval or _is_users_package(load.argval.partition(".")[0]):
                        yield __import__(
                            load.argval, function.__globals__, None, names.argval, level.argval
                        )


def _is_users_package(name: str) -> bool:
    """Like `is_users`, for a top-level module or package that may not have been imported yet."""
    if name in sys.modules:
        return is_users(sys.modules[name])
    if (spec := find_spec(name)) is None:
        return False
    paths = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(not is_installed(str(path)) for path in paths)


def named_environment(function: FunctionType, values: Iterable[Any]) -> list[tuple[str, str]]:
    """The environment variables that a function may read, with their values.

    If it mentions `environ` or `getenv`, each string among its constants and `values` is taken for
    a name. RANK, LOCAL_RANK and the like are left out, so that all ranks find the same.
    """
    if names_in(function.__code__).isdisjoint(("environ", "getenv")):
        return []
    constants = [each for code in _nested(function.__code__) for each in code.co_consts]
    names = {value for value in (*constants, *values) if type(value) is str}
    return sorted(
        (name, value)
        for name, value in os.environ.items()
        if name in names and name.rpartition("_")[2] != "RANK"
    )


def module_variables(module: ModuleType) -> dict[str, Any]:
    """A module's variables, without Python's bookkeeping, such as `__file__`."""
    return {
        name: value
        for name, value in vars(module).items()
        if not (name.startswith("__") and name.endswith("__")) or name == "__getattr__"
    }


def bytecode_of(function: FunctionType) -> Iterator[list[dis.Instruction]]:
    """Yields the bytecode of the function, and of each function or class defined inside it."""
    for code in _nested(function.__code__):
        yield [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _nested(code: CodeType) -> Iterator[CodeType]:
    """Yields a code object, and those of all functions and classes defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def names_in(code: CodeType) -> frozenset[str]:
    """The names of all the globals and attributes that the code mentions."""
    return frozenset(name for inner in _nested(code) for name in inner.co_names)


def cell_contents(cell: Any) -> tuple[Any, ...]:
    """The value of a closure's variable in a tuple, which is empty if it is unassigned."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def class_members(cls: type) -> dict[str, Any]:
    """The methods and attributes that a class defines, without Python's bookkeeping."""
    return {
        name: member
        for name, member in vars(cls).items()
        if not name.startswith(("__", "_abc_"))
        or (callable(member) and name not in _ANNOTATION_FUNCTIONS)
        or isinstance(member, _METHOD_DESCRIPTORS)
    }


def _reduce_counter(counter: Iterator[Any]) -> tuple[Any, ...]:
    """Only its text shows its state without moving it on, as in `count(5, 2)`."""
    arguments = repr(counter).removeprefix("count(").removesuffix(")")
    return itertools.count, ast.literal_eval(f"({arguments},)")


NO_LONGER_PICKLED: dict[type, Callable[[Any], tuple[Any, ...]]] = {}
"""Reducers for types that users' functions often hold, and that Python 3.14 cannot pickle."""
if sys.version_info >= (3, 14):
    NO_LONGER_PICKLED[itertools.count] = _reduce_counter
    NO_LONGER_PICKLED[partialmethod] = lambda method: (partialmethod, (method.func,), vars(method))


def reduced(value: Any) -> str | tuple[Any, ...]:
    """What pickle would store: a global's name, or (maker, arguments, state, items, pairs)."""
    reducer = copyreg.dispatch_table.get(type(value)) or NO_LONGER_PICKLED.get(type(value))
    parts = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(parts, str):
        return parts
    make, arguments, state, items, pairs = (*parts, None, None, None)[:5]
    return make, arguments, state, list(items or ()), list(pairs or ())
