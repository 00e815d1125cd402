"""Every error derives from ShardstreamError and from the built-in that a caller would catch."""

from collections.abc import Iterable
from typing import Any


class ShardstreamError(Exception):
    """The base of every error that shardstream raises."""


class ShardstreamWarning(UserWarning):
    """Something was left out, cut or is slow, and the caller may not have meant it."""


class UsageError(ShardstreamError, ValueError):
    """A call that cannot be honoured as written."""


class UnknownFieldError(UsageError, KeyError):
    """A field was named that the elements do not have."""

    __str__ = Exception.__str__  # KeyError would show the message in quotes.

    @classmethod
    def among(cls, name: object, known: Iterable[object]) -> "UnknownFieldError":
        names = [repr(field) for field in known]
        if not names:
            return cls(f"There is no field {name!r}: these elements have no named fields.")
        shown = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
        return cls(f"There is no field {name!r}. The fields are {shown}.")


class PositionError(ShardstreamError, IndexError):
    """A position past the end of a dataset."""


class UnknownLengthError(ShardstreamError, TypeError):
    """The number of elements was needed, and cannot be known without running the stages."""


class ElementError(ShardstreamError, ValueError):
    """An element does not suit the stage that it was given to."""


class MissingFileError(ShardstreamError, FileNotFoundError):
    """A path, URL or pattern that matches no file."""


class MissingExtraError(ShardstreamError, ImportError):
    """An optional dependency is needed and is not installed."""


class StorageError(ShardstreamError, OSError):
    """A disk or an object store refused or failed."""


class BadFileError(ShardstreamError, ValueError):
    """A file that cannot be read as a whole: cut short, damaged, or not in its format."""


class BadRecordError(BadFileError):
    """A record that cannot be read: number `record` (from 0) of `path`, at byte `offset`."""

    def __init__(self, path: str, record: int, offset: int, reason: str) -> None:
        super().__init__(f"{path}: record {record}, at byte {offset}: {reason}")
        self.path = path
        self.record = record
        self.offset = offset
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.record, self.offset, self.reason), self.__dict__


class StaleManifestError(ShardstreamError, RuntimeError):
    """The files, or the stages, no longer give what was counted."""


class WorkerError(ShardstreamError, RuntimeError):
    """A worker keeps dying, cannot start, or is stuck."""
