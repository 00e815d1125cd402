"""What a place that keeps files can do. Its errors are ours, and name the file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from shardstream.errors import StaleManifestError


class File(NamedTuple):
    path: str
    """Absolute, or a URL that holds no credentials."""
    size: int
    stamp: int
    """Changes when the file is written: its time, or a hash of its version in an object store."""


class Store(ABC):
    @abstractmethod
    def resolve(self, path: str) -> str:
        """The one spelling of a user's path that the other methods take and give."""

    @abstractmethod
    def stat(self, path: str) -> File | None:
        """None for a folder."""

    @abstractmethod
    def walk(self, folder: str) -> Iterator[File]:
        """The files at any depth, in any order. What is hidden may be given by its name alone."""

    @abstractmethod
    def glob(self, folder: str, pattern: str) -> Iterator[File]:
        """The files that match, and those in the folders that match. Some may come twice."""

    @abstractmethod
    def read(self, path: str, start: int, stop: int) -> bytes:
        """Fewer bytes only where the file ends."""

    def upload(self, local_path: str, path: str) -> None:
        """Copies a file of this machine into a remote store."""
        raise NotImplementedError


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith(("/", "file://"))


def stale(path: str, change: str, unnoticed: bool = False) -> StaleManifestError:
    """An `unnoticed` change has kept the file's size and time."""
    how = "ss.index(..., rescan=True)" if unnoticed else "ss.index"
    return StaleManifestError(
        f"{path} {change} since it was indexed. Put it back as it was, or index the corpus again "
        f"with {how} or `shardstream index{' --rescan' * unnoticed}`."
    )
