"""The local file system, and `Storage`, which picks the file system for a path.

Nothing here changes a file of the corpus.
"""

import glob
import os
import stat
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from shardstream.errors import MissingFileError, StorageError, UsageError
from shardstream.storage.address_space import explanation
from shardstream.storage.filesystem import File, FileSystem, is_url
from shardstream.storage.waiting import RequestLimits

if TYPE_CHECKING:
    from shardstream.storage.hub import HubFileSystem
    from shardstream.storage.remote import RemoteFileSystem


class LocalFileSystem(FileSystem):
    """This machine's files. Symbolic links are followed."""

    def resolve(self, path: str) -> str:
        # A link to a file keeps its own name, which may be all that tells the format.
        folder, name = os.path.split(os.path.expanduser(path.removeprefix("file://")))
        path = os.path.join(os.path.realpath(folder), name)
        return os.path.realpath(path) if os.path.isdir(path) else path

    def stat(self, path: str) -> File | None:
        try:
            status = os.stat(path)
        except OSError as error:
            raise unreadable(path, error) from None
        if stat.S_ISREG(status.st_mode):
            return File(path, status.st_size, status.st_mtime_ns)
        if stat.S_ISDIR(status.st_mode):
            return None
        raise UsageError(f"{path} is a pipe or a device. Save its data in a file, and open that.")

    def walk(self, folder: str, ancestors: tuple[str, ...] = ()) -> Iterator[File]:
        """Yields a folder's files. `ancestors` are the real paths of the folders being listed."""
        real = os.path.realpath(folder)
        if real in ancestors:  # A link leads back to a folder that is being listed.
            return
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=attrgetter("name"))
        except OSError as error:
            raise unreadable(folder, error) from None
        # Paths that are made in order lie in order in memory, which speeds every later pass.
        prefix = os.path.join(folder, "")
        for entry in entries:
            path = prefix + entry.name
            if entry.name.startswith("."):
                yield File(path, 0, 0)
            elif entry.is_dir():
                yield from self.walk(path, (*ancestors, real))
            elif (entry.is_file() or entry.is_symlink()) and (file := self.stat(path)):
                yield file

    def glob(self, folder: str, pattern: str) -> Iterator[File]:
        for match in glob.iglob(pattern, root_dir=folder, recursive=True):
            path = os.path.normpath(os.path.join(folder, match))
            file = self.stat(path)
            yield from [file] if file else self.walk(path)

    def read(self, path: str, start: int, stop: int) -> bytes:
        try:
            with open(path, "rb", buffering=1 << 12) as file:
                file.seek(start)
                return file.read(stop - start)
        except OSError as error:
            raise unreadable(path, error) from None


LOCAL = LocalFileSystem()


class Storage:
    """`storage[path]` gives the file system, local or remote, that holds `path`.

    It holds the user's `storage_options`, which may include credentials, in memory only.
    """

    def __init__(
        self, options: Mapping[str, Any] | None = None, limits: RequestLimits | None = None
    ) -> None:
        if not isinstance(options, Mapping | None):  # The message must not show a secret.
            raise UsageError(f"storage_options must be a dict, not a {type(options).__name__}.")
        self._options, self._limits = dict(options or {}), limits or RequestLimits()
        self._remote: RemoteFileSystem | None = None
        self._hub: HubFileSystem | None = None

    def __getitem__(self, path: str) -> FileSystem:
        if path[:5].lower() == "hf://" and not path.startswith("buckets/", 5):
            return self._hub_system()
        return self._remote_system() if is_url(path) else LOCAL

    @property
    def content_encodings(self) -> Mapping[str, str]:
        """The compression, such as "gzip", that a store has declared for each path that has one.

        Other programs undo it as they download, but `read` gives the bytes as they are stored.
        """
        return self._remote.content_encodings if self._remote else {}

    def lacks_query(self, path: str) -> bool:
        """Whether `path` would be requested without the query that it had when it was indexed."""
        return is_url(path) and self._remote_system().credentials.lacks_query(path)

    def inherit(self, other: "Storage", options: bool) -> None:
        """Takes over the logins and signatures of `other`, and its `options` if it has none."""
        if options and not self._options:
            self._options.update(other._options)
        if other._hub:
            self._hub_system().inherit(other._hub)
        if other._remote:
            self._remote_system().credentials.update(other._remote.credentials)

    def _hub_system(self) -> "HubFileSystem":
        if self._hub is None:
            from shardstream.storage.hub import HubFileSystem  # It imports huggingface_hub.

            self._hub = HubFileSystem(self._options, self._limits)
        return self._hub

    def _remote_system(self) -> "RemoteFileSystem":
        if self._remote is None:
            from shardstream.storage.remote import RemoteFileSystem  # It imports fsspec.

            self._remote = RemoteFileSystem(self._options, self._limits)
        return self._remote


def unreadable(path: str, error: OSError) -> OSError:
    """The error to raise when the system refuses to read or list `path`."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MissingFileError(f"{path} does not exist.")
    return StorageError(f"{path} cannot be read: {error.strerror}.{explanation(error)}")
