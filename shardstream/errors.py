"""The library's errors and its warning.

Every error derives from ShardstreamError, and from the built-in that a caller would expect.
"""

from collections.abc import Iterable
from typing import Any


class ShardstreamError(Exception):
    """The base of every error that shardstream raises.

    >>> try:
    ...     ss.open("absent.txt")
    ... except ss.ShardstreamError as error:
    ...     print(type(error).__name__)
    MissingFileError
    """


class ShardstreamWarning(UserWarning):
    """A warning that data was left out or cut, or that something is slow, perhaps by mistake.

    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=ss.ShardstreamWarning):
    ...     ss.from_items([[1, 2]]).pad(1)[0]
    array([1])
    """


class UsageError(ShardstreamError, ValueError):
    """An argument is wrong, or the call does not make sense on this dataset.

    >>> ss.from_items([1]).batch(0)
    Traceback (most recent call last):
    shardstream.errors.UsageError: size must be at least 1, not 0.
    """


class UnknownFieldError(UsageError, KeyError):
    """A field was named that the elements do not have.

    >>> ss.from_arrays({"a": [1]}).select("b")
    Traceback (most recent call last):
    shardstream.errors.UnknownFieldError: There is no field 'b'. The fields are 'a'.
    """

    __str__ = Exception.__str__  # KeyError would show the message in quotes.

    @classmethod
    def among(cls, name: object, known: Iterable[object]) -> "UnknownFieldError":
        """The error for the field `name`, with a list of the `known` fields."""
        names = [repr(field) for field in known]
        if not names:
            return cls(f"There is no field {name!r}: these elements have no named fields.")
        shown = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
        return cls(f"There is no field {name!r}. The fields are {shown}.")


class PositionError(ShardstreamError, IndexError):
    """A position past the end of a dataset.

    >>> ss.from_items([1])[5]
    Traceback (most recent call last):
    shardstream.errors.PositionError: There is no element 5 among 1.
    """


class UnknownLengthError(ShardstreamError, TypeError):
    """The number of elements was needed, and cannot be known without running the stages.

    >>> len(ss.from_items([1]).filter(bool))
    Traceback (most recent call last):
    shardstream.errors.UnknownLengthError: ...filter(bool)...
    """


class ElementError(ShardstreamError, ValueError):
    """A stage cannot work on an element, for example because of its type or shape.

    >>> ss.from_items([[1], [2, 3]]).batch(2)[0]
    Traceback (most recent call last):
    shardstream.errors.ElementError: Cannot stack ...
    """


class MissingFileError(ShardstreamError, FileNotFoundError):
    """A path, URL or pattern that matches no file.

    >>> ss.open("absent.txt")
    Traceback (most recent call last):
    shardstream.errors.MissingFileError: ...absent.txt...
    """


class MissingExtraError(ShardstreamError, ImportError):
    """An optional dependency is needed and is not installed.

    >>> issubclass(ss.MissingExtraError, ImportError)  # So `except ImportError` catches it.
    True
    """


class StorageError(ShardstreamError, OSError):
    """A disk or an object store refused or failed.

    >>> Path("file").touch()
    >>> ss.from_items([1]).write("file/folder")
    Traceback (most recent call last):
    shardstream.errors.StorageError: ...cannot be written...
    """


class BadFileError(ShardstreamError, ValueError):
    """A file that cannot be read as a whole: cut short, damaged, or not in its format.

    >>> _ = Path("cut.txt.gz").write_bytes(b"\\x1f\\x8b\\x08")
    >>> ss.open("cut.txt.gz")
    Traceback (most recent call last):
    shardstream.errors.BadFileError: ...cut.txt.gz: it is cut short...
    """


class BadRecordError(BadFileError):
    """A record that cannot be read: number `record` (from 0) of `path`, at byte `offset`.

    >>> _ = Path("a.jsonl").write_text("1\\noops\\n")
    >>> ss.open("a.jsonl")
    Traceback (most recent call last):
    shardstream.errors.BadRecordError: ...a.jsonl: record 1, at byte 2: ...
    """

    def __init__(self, path: str, record: int, offset: int, reason: str) -> None:
        super().__init__(f"{path}: record {record}, at byte {offset}: {reason}")
        self.path = path
        self.record = record
        self.offset = offset
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.record, self.offset, self.reason), self.__dict__


class StaleManifestError(ShardstreamError, RuntimeError):
    """The files have changed since they were indexed, or the stages since they were counted.

    >>> _ = Path("a.txt").write_text("one")
    >>> ds = ss.open("a.txt")
    >>> _ = Path("a.txt").write_text("three")
    >>> ds[0]
    Traceback (most recent call last):
    shardstream.errors.StaleManifestError: ...a.txt has changed in size...
    """


class WorkerError(ShardstreamError, RuntimeError):
    """A worker keeps dying, cannot start, or is stuck.

    >>> import os
    >>> with ss.Loader(ss.from_items([1]).map(os._exit), workers=1) as loader:
    ...     list(loader)
    Traceback (most recent call last):
    shardstream.errors.WorkerError: ...
    """
