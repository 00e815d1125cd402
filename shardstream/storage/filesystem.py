"""The interface that local and remote file systems share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from shardstream.errors import StaleManifestError, StorageError


class UnavailableError(StorageError):
    """A store gave no usable answer, so it is not even known whether the file exists."""


class File(NamedTuple):
    """A file as it was when it was listed, which is enough to notice that it has changed."""

    path: str
    """Absolute, or a URL that holds no credentials."""
    size: int
    stamp: int
    """Changes when the file is written: its modification time, or a hash of a remote version."""


class FileSystem(ABC):
    """Lists and reads files. Its errors are shardstream's own, and name the file."""

    @abstractmethod
    def resolve(self, path: str) -> str:
        """Turns a user's path into the canonical form that the other methods take and return."""

    @abstractmethod
    def stat(self, path: str) -> File | None:
        """Describes the file at `path`, or returns None for a folder."""

    @abstractmethod
    def walk(self, folder: str) -> Iterator[File]:
        """Yields the files in a folder at any depth, in any order.

        A hidden file or folder may be given as a `File` of which only the path is right.
        """

    @abstractmethod
    def glob(self, folder: str, pattern: str) -> Iterator[File]:
        """Yields the files that match, and those in folders that match. Some may come twice."""

    @abstractmethod
    def read(self, path: str, start: int, stop: int) -> bytes:
        """Reads a range of a file. It returns fewer bytes only where the file ends."""

    def pin(self, path: str) -> None:  # noqa: B027
        """If `path` names a branch, reads it from now on as it is now, here and in workers."""

    def upload(self, local_path: str, path: str) -> None:
        """Copies a local file to `path`. Only remote file systems have this and what follows."""
        raise NotImplementedError

    def read_whole(self, path: str) -> bytes:
        """Reads a file in one request, so that it may be replaced meanwhile."""
        raise NotImplementedError

    def write(self, path: str, data: bytes) -> None:
        raise NotImplementedError

    def copy(self, path: str, new_path: str) -> None:
        """Has the store copy a file, whose bytes do not pass through this process."""
        raise NotImplementedError

    def delete(self, paths: list[str]) -> None:
        raise NotImplementedError


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith(("/", "file://"))


def stale(path: str, change: str, unnoticed: bool = False) -> StaleManifestError:
    """The error for a file that has changed since it was indexed. `change` says how.

    An `unnoticed` change has kept the file's size and time, so only a rescan would find it.
    """
    how = "ss.index(..., rescan=True)" if unnoticed else "ss.index"
    return StaleManifestError(
        f"{path} {change} since it was indexed. Put it back as it was, or index the corpus again "
        f"with {how} or `shardstream index{' --rescan' * unnoticed}`."
    )
