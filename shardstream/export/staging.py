"""The hidden folder in which finished parts wait until the whole result can be published.

A part counts as finished once its note is there, which is written after its files. Any process that
can reach the folder may add one. No name is used twice for different data, so a worker that has
outlived its caller cannot spoil a later write.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from shardstream.errors import MissingFileError
from shardstream.storage.atomic import TempFile, writing
from shardstream.storage.filesystem import is_url
from shardstream.storage.local import Storage
from shardstream.storage.waiting import RequestThreads

_VERSION = 1
_PLAN = "plan.json"
_READ_BYTES = 16 << 20
REQUESTS_AT_ONCE = 16


class Part(NamedTuple):
    """The elements that were made from the positions `start` to `stop`, and their files."""

    start: int
    stop: int
    records: int
    name: str
    """The files' name without a suffix. It begins with "part-" once they are published."""
    id: str
    """Random, and new whenever the files are written."""
    sizes: dict[str, int]
    """The size of each file, by its suffix."""
    schema: str | None
    """The types in the files, for a format whose files must all have the same."""
    sampled: int
    sample: str
    """The digest of the first `sampled` elements."""
    source: Any
    """What the part was made from, beyond its positions: see `passes.part_plans`."""

    @property
    def published(self) -> bool:
        return self.name.startswith("part-")

    def is_among(self, sizes: dict[str, int]) -> bool:
        """Whether a folder with files of these `sizes` has all of the part's."""
        return all(sizes.get(self.name + suffix) == size for suffix, size in self.sizes.items())


def new_id() -> str:
    return os.urandom(4).hex()


@dataclass
class Files:
    """Small operations on the files of one folder, which is local or has a URL."""

    path: str
    storage: Storage

    def sizes(self) -> dict[str, int]:
        """The size of each file, by its path below the folder. A missing folder has none."""
        with suppress(MissingFileError):
            files = self.storage[self.path].walk(self.path)
            return {file.path.removeprefix(f"{self.path}/"): file.size for file in files}
        return {}

    def read(self, name: str) -> bytes | None:
        """A whole file, or None if there is none."""
        path, store = f"{self.path}/{name}", self.storage[self.path]
        with suppress(MissingFileError):
            if is_url(path):
                return store.read_whole(path)
            return store.read(path, 0, file.size) if (file := store.stat(path)) else None
        return None

    def write(self, name: str, data: bytes) -> None:
        """Creates or replaces a file in one step."""
        path = f"{self.path}/{name}"
        if is_url(path):
            self.storage[path].write(path, data)
            return
        with TempFile(path) as temporary:
            temporary.file.write(data)
            temporary.publish()

    def delete(self, names: Sequence[str]) -> None:
        """Deletes files of a folder that has a URL."""
        if names:
            self.storage[self.path].delete([f"{self.path}/{name}" for name in names])


@dataclass
class Staging(Files):
    """The staging folder of the output folder `output`. It can be sent to other processes.

    The plan in it says what its parts are made by, and has a random token. Their names begin with
    that, which keeps them apart from any that an earlier plan's workers still add.
    """

    output: str

    def read_plan(self) -> tuple[str, Any] | None:
        """The token and the recipe that an unfinished write has left, if any."""
        with suppress(ValueError, KeyError, TypeError):
            plan = json.loads(self.read(_PLAN) or b"")
            if plan["version"] == _VERSION:
                return str(plan["token"]), plan["recipe"]
        return None

    def write_plan(self, token: str, recipe: Any) -> None:
        if not is_url(self.path):
            os.makedirs(self.path, exist_ok=True)
        plan = {"version": _VERSION, "token": token, "recipe": recipe}
        self.write(_PLAN, json.dumps(plan).encode())

    def has_parts(self, token: str) -> bool:
        return bool(_notes(self.sizes(), token))

    def parts(self, token: str) -> list[Part]:
        """The finished parts of the plan with this token."""
        sizes, parts = self.sizes(), []
        with RequestThreads(REQUESTS_AT_ONCE) as threads:
            for note in threads.map(self.read, _notes(sizes, token)):
                with suppress(ValueError, TypeError):  # A power cut may have left a note empty.
                    parts.append(Part(**json.loads(note or b"")))
        return [part for part in parts if part.is_among(sizes)]

    @contextmanager
    def workspace(self) -> Iterator[str]:
        """A local folder in which to write a part's files, before they are `add`ed."""
        local = None if is_url(self.path) else self.path
        with (
            self._writing(),  # NFS keeps a folder for as long as a file that was in it is open.
            TemporaryDirectory(None, ".shardstream-", local, ignore_cleanup_errors=True) as folder,
        ):
            yield folder

    def add(self, token: str, part: Part, stem: str) -> Part:
        """Moves in the part's files, whose paths are `stem` and a suffix, and writes its note."""
        name = f"{token}-{part.start}-{part.id}"
        sizes = {suffix: os.path.getsize(stem + suffix) for suffix in part.sizes}
        for suffix in sizes:
            target = f"{self.path}/{name}{suffix}"
            if is_url(target):
                self.storage[target].upload(stem + suffix, target)
            else:
                flush(stem + suffix)
                os.rename(stem + suffix, target)
        part = part._replace(name=name, sizes=sizes)
        self.write(f"{token}-{part.start}.json", json.dumps(part._asdict()).encode())
        return part

    def path_of(self, part: Part) -> str:
        """Where a part's files are, without their suffixes."""
        return f"{self.output if part.published else self.path}/{part.name}"

    def fetch(self, part: Part, stem: str) -> None:
        """Copies a part's files to the local paths that begin with `stem`."""
        for suffix, size in part.sizes.items():
            path = self.path_of(part) + suffix
            with open(stem + suffix, "xb") as file:
                for start in range(0, size, _READ_BYTES):
                    file.write(self.storage[path].read(path, start, min(start + _READ_BYTES, size)))

    def clear(self) -> None:
        if is_url(self.path):
            self.delete(list(self.sizes()))
        else:  # A cluster's tasks cannot be stopped, and may be adding files.
            shutil.rmtree(self.path, ignore_errors=True)

    def _writing(self) -> AbstractContextManager[None]:
        remedy = "Free some space, or choose another folder. Every worker must be able to reach it."
        return writing(self.output, remedy)


def _notes(names: Iterable[str], token: str) -> list[str]:
    return [name for name in names if name.startswith(token) and name.endswith(".json")]


def flush(path: str | os.PathLike[str]) -> None:
    """Puts a file's bytes on disk. Else a power cut could keep a later rename, and lose them."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
