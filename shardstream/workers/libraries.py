"""Finds the slow libraries that a job imports, so that `fork_server.py` can import them once.

Only libraries that are known to bear a fork are imported ahead. A user's module never is: a random
generator or a connection that it makes would be the same in every worker. A library that the search
misses is imported by each worker, which costs time and memory but changes no result.
"""

import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

_SHARED = frozenset({"torch", "torchaudio", "torchvision", "transformers"})
_NOT_SEARCHED = sys.stdlib_module_names | {"__main__", "__mp_main__", "numpy", "shardstream"}


def module_of(value: Any) -> str:
    """The name of a module, or of the module that defines a class or function. Otherwise ""."""
    kind = type(value)  # `isinstance` would wake a lazy proxy.
    if issubclass(kind, ModuleType):
        return str(_globals(value).get("__name__", ""))
    return str(getattr(value, "__module__", "")) if issubclass(kind, type | FunctionType) else ""


def shared_libraries(modules: Iterable[str]) -> list[str]:
    """The slow libraries' modules that importing `modules` brings in, judging by their globals."""
    if not any(name in sys.modules for name in _SHARED):
        return []
    found, seen, pending = [], set(), set(modules)
    while pending:
        seen.add(name := pending.pop())
        package = name.partition(".")[0]
        if package in _NOT_SEARCHED or not issubclass(type(sys.modules.get(name)), ModuleType):
            continue
        if package in _SHARED:
            found.append(name)
        else:
            pending |= set(_imported_by(name)) - seen
    return sorted(found)


def _imported_by(name: str) -> Iterator[str]:
    """The package of a loaded module, and the modules that its globals come from."""
    yield name.rpartition(".")[0]
    for key, value in list(_globals(sys.modules[name]).items()):
        # A package has each loaded submodule as a global, whoever imported that.
        if (source := module_of(value)) != f"{name}.{key}" or type(value) is not ModuleType:
            yield source


def _globals(module: ModuleType) -> dict[str, Any]:
    """Like `vars`, which would make a lazy module load."""
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace
