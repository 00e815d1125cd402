"""Creating a folder atomically: other processes, even after a crash, see all of it or none.

The process that holds the folder's lock fills a hidden folder beside it, and then renames that.
`remote_folder` does the same job where nothing can be renamed.
"""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any, TypeAlias

from shardstream.errors import BadFileError, MissingFileError, StaleManifestError, UsageError
from shardstream.export.lease import hold_shared_lock
from shardstream.export.output_folder import Folder, check_apart, local_folder, warn_if_among
from shardstream.export.receipt import Receipt, refuse_foreign
from shardstream.export.staging import Files, Part, Staging, flush, new_id
from shardstream.indexer.build import open_manifest
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.paths import MANIFEST_NAME, RECEIPT_NAME
from shardstream.storage.atomic import writing
from shardstream.storage.local import Storage

Indexer: TypeAlias = Callable[[Any, str], StoredManifest]
"""Indexes a source, and updates the manifest at a path."""
_REMOVED_ON_NFS = re.compile(r"\.nfs[0-9a-fA-F.]+")
"""What NFS calls a file that has been removed or replaced, until the last process closes it."""


class Target(Files, ABC):
    """A folder that a result is published in. Use it only while it is `locked`."""

    staging: Staging

    @abstractmethod
    def locked(self) -> AbstractContextManager[None]:
        """Waits until no other process is writing the folder, and keeps the others waiting."""

    @abstractmethod
    def name_for(self, number: int, part: Part) -> str:
        """The name under which the part with this number is published."""

    @abstractmethod
    def publish(self, files: Mapping[str, str], index: Indexer, stamp: Any, manifest: str) -> None:
        """Replaces the result, with one whose manifest has the name `manifest`.

        `files` maps each name in the new result to where that file is now.
        """

    @abstractmethod
    def result_sizes(self, receipt: Receipt | None) -> dict[str, int]:
        """The sizes of the files, other than those that an unfinished write has left."""

    def receipt(self) -> Receipt | None:
        """The receipt of the result that is there. Raises if the folder holds anything else."""
        receipt = Receipt.parse(self.read(RECEIPT_NAME), self.path)
        refuse_foreign(self.path, self.result_sizes(receipt), receipt)
        return receipt

    def open_if_intact(self, receipt: Receipt) -> StoredManifest | None:
        """The manifest of the result, or None if a file is missing or damaged."""
        if receipt.files.keys() <= self.sizes().keys():
            with suppress(BadFileError, MissingFileError, StaleManifestError):
                manifest = self.open(receipt.manifest)
                return manifest if receipt.digest in (None, manifest.digest) else None
        return None

    def open(self, manifest: str) -> StoredManifest:
        return open_manifest(StoredManifest(f"{self.path}/{manifest}", self.storage))

    def tidy(self) -> None:
        """Deletes all that is not of the published result."""
        self.staging.clear()


class LocalFolder(Target):
    """A folder on this machine. The staging folder and the lock are hidden beside it."""

    def __init__(self, folder: Folder) -> None:
        self._final = final = local_folder(folder)
        if os.path.ismount(final) or final == Path.cwd():
            raise UsageError(f"{final} cannot be renamed into place. Name a new folder inside it.")
        super().__init__(str(final), Storage())
        staging, self._old, self._lock = (
            final.with_name(f".{final.name}.{end}") for end in ("partial", "old", "lock")
        )
        self.staging = Staging(str(staging), self.storage, self.path)
        self._confirm_lock: Callable[[], None]

    @contextmanager
    def locked(self) -> Iterator[None]:
        remedy = "Free some space, or choose another folder."
        with writing(self.path, remedy), hold_shared_lock(self._lock) as self._confirm_lock:
            self._settle_old()
            yield

    def sizes(self) -> dict[str, int]:
        return _file_sizes(self._final)

    def result_sizes(self, receipt: Receipt | None) -> dict[str, int]:
        if receipt or not self._final.exists():
            return self.sizes()
        names = filterfalse(_REMOVED_ON_NFS.fullmatch, os.listdir(self._final))
        return dict.fromkeys(names, 0)  # Even an empty folder is in the way.

    def name_for(self, number: int, part: Part) -> str:
        return f"part-{number:06}"

    def publish(self, files: Mapping[str, str], index: Indexer, stamp: Any, manifest: str) -> None:
        def fill(temp: Path) -> None:
            for name, path in files.items():
                _link(path, temp / name)
            # Files that the earlier manifest describes need no second scan.
            if any(Path(path).parent == self._final for path in files.values()):
                with suppress(FileNotFoundError):
                    shutil.copy(self._final / manifest, temp)
            index(temp, str(temp / manifest))

        self.replace(fill, stamp, manifest)

    def replace(self, fill: Callable[[Path], None], stamp: Any, manifest: str) -> None:
        """Replaces the folder with one that has the files and the manifest that `fill` writes."""
        for earlier in Path(self.staging.path).glob(".result*"):
            shutil.rmtree(earlier, ignore_errors=True)
        temp = Path(self.staging.path, f".result-{new_id()}")
        temp.mkdir(parents=True)
        fill(temp)
        sizes = _file_sizes(temp)
        (temp / RECEIPT_NAME).write_bytes(Receipt(stamp, sizes, manifest).encoded())
        for name in (*sizes, RECEIPT_NAME):
            flush(temp / name)
        self._confirm_lock()
        self.receipt()  # The folder is checked again, since writing may take hours.
        try:
            if self._final.exists():
                self._final.rename(self._old)
            temp.rename(self._final)
        finally:
            self._settle_old()

    def _settle_old(self) -> None:
        """Deletes the earlier result if the new one has taken its place, and else puts it back."""
        if self._old.exists() and self._final.exists():
            # NFS keeps the files that are open. In the staging folder, a later `tidy` finds them.
            discarded = Path(self.staging.path, f".old-{new_id()}")
            discarded.parent.mkdir(exist_ok=True)
            shutil.rmtree(self._old.rename(discarded), ignore_errors=True)
        elif self._old.exists():
            self._old.rename(self._final)


def publish_copy(
    folder: Folder,
    fill: Callable[[Path], None],
    stamp: str,
    source: StoredManifest,
    names: Sequence[str],
) -> StoredManifest:
    """Creates `folder` with the files and manifest that `fill` writes, and opens the manifest.

    An earlier result with this stamp is kept, and one with another is an error. `names` are the new
    files' names, which the patterns of `source`, the corpus being read, must not match.
    """
    target = LocalFolder(folder)
    check_apart(target.path, names, source)
    with target.locked():
        try:
            if (receipt := target.receipt()) and receipt.stamp != stamp:
                raise UsageError(
                    f"{target.path} holds another corpus. Delete it, or choose another folder."
                )
            if not (receipt and target.open_if_intact(receipt)):
                warn_if_among(target.path, source)
                target.replace(fill, stamp, MANIFEST_NAME)
        finally:
            if not target.staging.read_plan():  # What a `write` has left is its own to resume.
                target.tidy()
        return target.open(MANIFEST_NAME)


def _file_sizes(folder: Path) -> dict[str, int]:
    present = (path for path in folder.rglob("*") if not _REMOVED_ON_NFS.fullmatch(path.name))
    paths = (path for path in present if path.is_symlink() or not path.is_dir())
    return {str(path.relative_to(folder)): path.lstat().st_size for path in paths}


def _link(path: str, link: Path) -> None:
    """Gives a file a second name or, on a file system that cannot, copies it."""
    try:
        os.link(path, link)
    except OSError:
        shutil.copy2(path, link)
