"""Exceptions, warnings and log records, taken apart in a worker and put together in the trainer.

Taking apart and putting together never fail: whatever cannot travel is replaced by its text.
"""

import logging
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from shardstream.workers.pickling import flatten, pickle_result, unflatten

LOGGER = logging.getLogger("shardstream")


class WorkerTraceback(Exception):
    """Chained to an exception from a worker, to show where it was raised."""


class Failure(NamedTuple):
    whole: bytes
    lineage: list[tuple[str, bytes]]
    """The exception's class and its bases, by name."""
    arguments: list[tuple[bytes, str]]
    attributes: dict[str, tuple[bytes, str]]
    members: list["Failure"]
    """Of an exception group."""
    text: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        bases = [base for base in type(error).__mro__ if issubclass(base, BaseException)]
        return cls(
            _dump(error),
            [(base.__name__, _dump(base)) for base in bases],
            [(_dump(value), _show(repr, value)) for value in error.args],
            {name: (_dump(value), _show(repr, value)) for name, value in vars(error).items()},
            list(map(cls.of, error.exceptions)) if isinstance(error, BaseExceptionGroup) else [],
            _show(str, error),
            "".join(traceback.format_exception(error)),
        )

    def exception(self) -> BaseException:
        kind = _nearest_class(self.lineage)
        attributes = {name: _load(*value) for name, value in self.attributes.items()}
        error = _load(self.whole, None)
        # Unpickling calls the constructor with `args`, which it may refuse or format again.
        if type(error) is not kind or _show(str, error) != self.text:
            error = self._assemble(kind, attributes)
        vars(error).update(attributes | vars(error))
        return error

    def chained(self) -> BaseException:
        error = self.exception()
        error.__cause__ = WorkerTraceback(f"\n{self.traceback.rstrip()}")
        return error

    def _assemble(self, kind: type[BaseException], attributes: dict[str, Any]) -> BaseException:
        arguments = [_load(*value) for value in self.arguments]
        if self.members:
            arguments[1:] = [[member.exception() for member in self.members]]
        with suppress(Exception):
            built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
            error: BaseException = built_in.__new__(kind, *arguments)
            built_in.__init__(error, *arguments)
            vars(error).update(attributes)
            str(error)
            return error
        text = self.text
        with suppress(Exception):
            heir: Any = type(kind.__name__, (kind,), {"__str__": lambda _: text})
            return heir.__new__(heir, text)  # type: ignore[no-any-return]
        return RuntimeError(f"{kind.__name__}: {text}")


class Warned(NamedTuple):
    warning: Failure
    path: str
    line: int
    module: str

    def issue(self, seen: set[object]) -> None:
        key = self.warning.text, self.warning.lineage[0][0], self.path, self.line
        if key not in seen:
            seen.add(key)
            warning: Any = self.warning.exception()
            warnings.warn_explicit(warning, type(warning), self.path, self.line, self.module)


class Logged(NamedTuple):
    record: dict[str, Any]

    def issue(self, seen: set[object]) -> None:
        record = logging.makeLogRecord(self.record)
        logger = logging.getLogger(record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)


Notice: TypeAlias = Warned | Logged


def forward_notices(send: Callable[[Notice], None], level: int) -> None:
    """Leaves it to the trainer's filters and handlers what becomes of warnings and log records."""

    def show(warning: Warning, kind: type[Warning], path: str, line: int, *_: Any) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        scope = next((frame.f_globals for frame in frames if frame.f_code.co_filename == path), {})
        send(Warned(Failure.of(warning), path, line, scope.get("__name__", path)))

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            plain = {k: v for k, v in vars(record).items() if type(v) in (str, int, float)}
            send(Logged(plain | {"msg": self.format(record), "exc_text": None, "stack_info": None}))

    warnings.resetwarnings()
    warnings.showwarning = show  # type: ignore[assignment]
    LOGGER.addHandler(Forwarder())
    LOGGER.setLevel(level)
    LOGGER.propagate = False


def _dump(value: Any) -> bytes:
    try:
        return b"".join(flatten(pickle_result(value)))
    except Exception:
        return b""


def _load(data: bytes, otherwise: Any) -> Any:
    try:
        return unflatten(memoryview(bytearray(data)))
    except Exception:
        return otherwise


def _show(show: Callable[[Any], str], value: Any) -> str:
    try:
        return show(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _nearest_class(lineage: list[tuple[str, bytes]]) -> type[BaseException]:
    """The class itself if it can be had here, and else a namesake with the nearest base."""
    (name, data), *bases = lineage
    kind: type[BaseException] = _load(data, None) or type(name, (_nearest_class(bases),), {})
    return kind
