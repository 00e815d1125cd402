"""Carries exceptions, warnings and log records from a worker to the trainer.

Packing and rebuilding them never fails: whatever cannot be pickled is replaced by its text. The
traceback goes as text, as in `concurrent.futures`. tblib would not replace this module: of the 12
awkward exceptions in `test_reports.py`, version 3.2 cannot pickle 3 and changes the message of 1.
"""

import logging
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from shardstream.workers.pickling import from_bytes, pickle_result, to_bytes

LOGGER = logging.getLogger("shardstream")


class WorkerTraceback(Exception):
    """Chained to an exception from a worker, to show where it was raised."""


class Failure(NamedTuple):
    """An exception taken apart, so that it can be rebuilt even if some part cannot be pickled."""

    pickled: bytes
    """The exception's own pickle. Any pickle here is empty if the value has none."""
    classes: list[tuple[str, bytes]]
    """The name and pickle of the exception's class, and of each of its bases."""
    arguments: list[tuple[bytes, str]]
    """Each argument's pickle, and its repr to fall back on. Attributes are kept likewise."""
    attributes: dict[str, tuple[bytes, str]]
    members: list["Failure"]
    """The exceptions in it, if it is an exception group."""
    text: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        bases = [base for base in type(error).__mro__ if issubclass(base, BaseException)]
        return cls(
            _dump(error),
            [(base.__name__, _dump(base)) for base in bases],
            [(_dump(value), _safe_text(repr, value)) for value in error.args],
            {name: (_dump(value), _safe_text(repr, value)) for name, value in vars(error).items()},
            list(map(cls.of, error.exceptions)) if isinstance(error, BaseExceptionGroup) else [],
            _safe_text(str, error),
            "".join(traceback.format_exception(error)),
        )

    def exception(self) -> BaseException:
        """Rebuilds the exception, with its class, message and attributes."""
        kind = _nearest_class(self.classes)
        attributes = {name: _load(*value) for name, value in self.attributes.items()}
        error = _load(self.pickled, None)
        # Unpickling calls the constructor with `args`, which it may refuse or format again.
        if type(error) is not kind or _safe_text(str, error) != self.text:
            error = self._assemble(kind, attributes)
        vars(error).update(attributes | vars(error))
        return error

    def chained(self) -> BaseException:
        """The rebuilt exception, with the worker's traceback as its cause."""
        error = self.exception()
        error.__cause__ = WorkerTraceback(f"\n{self.traceback.rstrip()}")
        return error

    def _assemble(self, kind: type[BaseException], attributes: dict[str, Any]) -> BaseException:
        """Builds an exception without calling its own constructor.

        If the arguments do not suffice for that, it makes a subclass with a fixed message, and as a
        last resort a `RuntimeError`.
        """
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
            subclass: Any = type(kind.__name__, (kind,), {"__str__": lambda _: text})
            return subclass.__new__(subclass, text)  # type: ignore[no-any-return]
        return RuntimeError(f"{kind.__name__}: {text}")


Notice: TypeAlias = tuple[Failure, str, int, str] | dict[str, Any]
"""A warning with the file, line and module that it points at, or a log record's attributes."""


def issue_notice(notice: Notice, warnings_seen: set[object]) -> None:
    """Issues a worker's log record in this process, or its warning unless that is a repeat."""
    if isinstance(notice, dict):
        record = logging.makeLogRecord(notice)
        logger = logging.getLogger(record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)
        return
    packed, path, line, module = notice
    if (key := (packed.text, packed.classes[0][0], path, line)) not in warnings_seen:
        warnings_seen.add(key)
        warning: Any = packed.exception()
        warnings.warn_explicit(warning, type(warning), path, line, module)


def forward_notices(send: Callable[[Notice], None], level: int) -> None:
    """Makes this worker pass its warnings and shardstream's log records to `send`.

    The trainer's filters and handlers then decide what becomes of them.
    """

    def show(warning: Warning, kind: type[Warning], path: str, line: int, *_: Any) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        namespace = next((f.f_globals for f in frames if f.f_code.co_filename == path), {})
        send((Failure.of(warning), path, line, namespace.get("__name__", path)))

    class Forwarder(logging.Handler):
        """Sends each log record to the trainer."""

        def emit(self, record: logging.LogRecord) -> None:
            plain = {k: v for k, v in vars(record).items() if type(v) in (str, int, float)}
            send(plain | {"msg": self.format(record), "exc_text": None, "stack_info": None})

    warnings.resetwarnings()
    warnings.showwarning = show  # type: ignore[assignment]
    LOGGER.addHandler(Forwarder())
    LOGGER.setLevel(level)
    LOGGER.propagate = False


def _dump(value: Any) -> bytes:
    try:
        return to_bytes(pickle_result(value))
    except Exception:
        return b""


def _load(data: bytes, fallback: Any) -> Any:
    try:
        return from_bytes(data)
    except Exception:
        return fallback


def _safe_text(show: Callable[[Any], str], value: Any) -> str:
    try:
        return show(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _nearest_class(classes: list[tuple[str, bytes]]) -> type[BaseException]:
    """The exception's class or, if that cannot be loaded, a new one with its name and base."""
    (name, data), *bases = classes
    kind: type[BaseException] = _load(data, None) or type(name, (_nearest_class(bases),), {})
    return kind
