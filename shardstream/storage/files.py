"""Local and remote files behind one interface. Nothing here changes a file of the corpus."""

import glob
import os
import stat
from collections.abc import Iterator, Mapping
from typing import Any

from shardstream.errors import MissingFileError, StorageError, UsageError
from shardstream.storage.store import File, Store, is_url


class Local(Store):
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

    def walk(self, folder: str, above: tuple[str, ...] = ()) -> Iterator[File]:
        real = os.path.realpath(folder)
        if real in above:  # A link leads back to a folder that is being listed.
            return
        try:
            with os.scandir(folder) as listing:
                entries = list(listing)
        except OSError as error:
            raise unreadable(folder, error) from None
        for entry in entries:
            if entry.name.startswith("."):
                yield File(entry.path, 0, 0)
            elif entry.is_dir():
                yield from self.walk(entry.path, (*above, real))
            elif (entry.is_file() or entry.is_symlink()) and (file := self.stat(entry.path)):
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


LOCAL = Local()


class Storage:
    """Every store that a corpus may be in. It holds the user's credentials, in memory only."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(options, Mapping | None):  # The message must not show a secret.
            raise UsageError(f"storage_options must be a dict, not a {type(options).__name__}.")
        self._options = dict(options or {})
        self._remote: Store | None = None

    def __getitem__(self, path: str) -> Store:
        if not is_url(path):
            return LOCAL
        if self._remote is None:
            from shardstream.storage.remote import Remote  # It imports fsspec.

            self._remote = Remote(self._options)
        return self._remote


def unreadable(path: str, error: OSError) -> OSError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MissingFileError(f"{path} does not exist.")
    return StorageError(f"{path} cannot be read: {error.strerror}.")
