"""One folder or pattern of a source, with the files that it found and what became of them."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from urllib.parse import unquote

from shardstream.errors import MissingFileError, StorageError
from shardstream.manifest.labels import Doubt
from shardstream.manifest.paths import folder_of, name_of
from shardstream.storage.filesystem import File, UnavailableError
from shardstream.storage.local import Storage


class Search:
    """The files below the folder `root`: all of them, or those that match `pattern`.

    Only what follows `root` in a path says anything about a file, so a corpus reads the same
    wherever it is kept. `root` ends in a slash. A `pattern` of "" stands for files that were named.
    """

    def __init__(
        self, root: str, pattern: str | None, files: Iterable[File], storage: Storage
    ) -> None:
        """Every file counts as data until it is passed over."""
        self.root, self.pattern, self.storage = root, pattern, storage
        self.name = root + pattern if pattern else root.removesuffix("/")
        self.files = list(files)
        """The data files, in corpus order."""
        self.passed_over: dict[str, str] = {}
        """Why each of the other paths is not data."""
        self.doubts: list[Doubt] = []
        self.text_partitions: set[str] = set()
        """The partition columns that a table's schema declares as text."""
        self.numbers_shards = True
        """Whether a name such as `a-1-of-3` is a shard's. It is not if each file is a record."""
        self._listed = {file.path: file for file in self.files}

    def below(self, path: str) -> str:
        return path.removeprefix(self.root)

    def pass_over(self, reason: str, applies: Callable[[str], object]) -> None:
        """Leaves out the files to whose paths a reason `applies`."""
        if paths := [file.path for file in self.files if applies(file.path)]:
            self.passed_over.update(dict.fromkeys(paths, reason))
            self.files = [file for file in self.files if file.path not in self.passed_over]

    def has_file(self, path: str) -> bool:
        """Whether there is a file at `path`, even one that the pattern does not match."""
        if path in self._listed or self._covers(path):
            return path in self._listed
        return self._probe(path) == "file"

    def has_folder(self, path: str) -> bool:
        """Whether there is a folder at `path`, which may lie above the root."""
        # A disk lists a hidden folder as if it were a file, and a web server's is not listed.
        if self._covers(path) and not (path.startswith("http") and name_of(path).startswith(".")):
            return f"{path}/" in self._folders or path in self._listed
        return self._probe(path) == "folder"

    def read(self, path: str, limit: int = 1 << 40) -> bytes:
        """The bytes of a file, up to `limit`."""
        store = self.storage[path]
        file = self._listed.get(path) or store.stat(path)
        return store.read(path, 0, min(file.size, limit)) if file and file.size else b""

    def _probe(self, path: str) -> str | None:
        """Whether `path` is a "file" or a "folder". What may not be read counts as absent."""
        try:
            return "file" if self.storage[path].stat(path) else "folder"
        except UnavailableError:
            raise
        except (MissingFileError, StorageError):
            return None

    def _covers(self, path: str) -> bool:
        """Whether the listing would have `path` if it were there, which saves a request."""
        return self.pattern is None and path.startswith(self.root)

    @cached_property
    def _folders(self) -> set[str]:
        return folders_above(self._listed)


def folders_above(paths: Iterable[str]) -> set[str]:
    """Every folder that holds one of the paths at any depth, each with a slash at its end."""
    folders: set[str] = set()
    for path in paths:
        while (path := folder_of(path.removesuffix("/"))) and not path.endswith("://"):
            if path in folders:
                break
            folders.add(path)
    return folders


def series_of(path: str) -> str:
    """A file's name with its numbers masked, which is the same for all of a numbered series."""
    return re.sub(r"\d+", "0", name_of(path))


def as_on_disk(path: str) -> str:
    """A path with the names that its folders and file really have, which a web address escapes."""
    on_web = path.startswith(("http://", "https://"))
    return unquote(path, errors="surrogateescape") if on_web else path


def name_some(paths: Sequence[str], shorten: Callable[[str], str] = name_of) -> str:
    """The names of the first few paths, and a count of the rest, for a message."""
    more = f" and {len(paths) - 5:,} more" if len(paths) > 5 else ""
    return ", ".join(map(shorten, paths[:5])) + more
