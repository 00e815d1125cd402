"""`ss.Format`, the base of custom formats, and the search for those that packages have installed.

`formats/custom.py` makes one of these into what the indexer and the reader work with.
"""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardstream.errors import UsageError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "shardstream.formats"


class Format(ABC):
    """A file format of your own. Give it a `name`, and write `starts` and `decode`.

    A manifest stores the name, the `version` and the instance's attributes, which must be plain
    values. If any of them differs, the corpus is indexed again.

    >>> class Pairs(ss.Format):
    ...     name, extensions = "pairs", (".pairs",)
    ...     def starts(self, data):
    ...         return range(0, len(data), 2)
    ...     def decode(self, record):
    ...         return record.decode()
    >>> _ = Path("a.pairs").write_text("aabbcc")
    >>> list(ss.open("a.pairs", format=Pairs()))
    ['aa', 'bb', 'cc']
    """

    name: str
    """What manifests call it, and what `format=` takes once it is installed."""
    extensions: Sequence[str] = ()
    """The endings of its files' names, before any compression suffix."""
    version: int = 1
    """Raise it when the same file would give other records or elements."""

    @abstractmethod
    def starts(self, data: bytes) -> Iterable[int]:
        """The offsets in `data` at which records begin, in ascending order.

        `data` begins at a record or at the start of a file, and may end anywhere. Bytes before a
        file's first start are its header. Several threads may call this at once.

        >>> def starts(self, data):  # Each record is 16 bytes.
        ...     return range(0, len(data), 16)
        """

    @abstractmethod
    def decode(self, record: bytes) -> Any:
        """The element for a record, which is the bytes from one start to the next.

        Raise any exception to refuse it. Indexing decodes each file's last record, so a file that
        is cut short can be refused.

        >>> def decode(self, record):  # A record that is cut short raises a ValueError.
        ...     return np.frombuffer(record, "<f4", count=4)
        """


def installed_names() -> list[str]:
    """The names of the installed formats. None of them is imported."""
    return sorted(_entry_points(tuple(sys.path)))


def load(name: str) -> type[Format]:
    """Imports the installed format `name`, or raises a `UsageError` that says why it cannot."""
    entry, *others = _entry_points(tuple(sys.path))[name]
    if rivals := [other.value for other in others if other.value != entry.value]:
        raise UsageError(
            f"Both {entry.value} and {rivals[0]} are installed as the format {name!r}. Uninstall "
            "one, or give format= an instance."
        )
    where = f"The format {name!r} is installed as {entry.value}"
    try:
        found = entry.load()
    except Exception as error:
        raise UsageError(
            f"{where}, which cannot be imported: {type(error).__name__}: {error}. Mend or "
            "uninstall its package."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Format)):
        raise UsageError(f"{where}, which is not a subclass of ss.Format.")
    if str(getattr(found, "name", None)).lower() != name:
        raise UsageError(f"{where}, whose `name` must then be {name!r} too.")
    return found


@cache
def _entry_points(folders: tuple[str, ...]) -> "dict[str, list[EntryPoint]]":
    """The group's entry points by name, while `sys.path` is `folders`."""
    found: dict[str, list[EntryPoint]] = {}
    if any(map(_may_declare_formats, folders)):
        from importlib.metadata import entry_points

        for entry in entry_points(group=GROUP):
            found.setdefault(entry.name.lower(), []).append(entry)
    return found


def _may_declare_formats(folder: str) -> bool:
    """A quick look that usually spares `importlib.metadata`, which parses every package's list."""
    for listing in Path(folder).glob("*-info/entry_points.txt"):
        with suppress(OSError):
            if GROUP.encode() in listing.read_bytes():
                return True
    return os.path.isfile(folder)  # Packages may also lie in a zip file.
