"""Where the manifests of a source are kept: in its folders, in the cache, or at a given output."""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import suppress

from shardstream.errors import BadFileError, MissingFileError, UsageError
from shardstream.indexer.find import Listing, is_manifest
from shardstream.indexer.read_options import ReadOptions
from shardstream.indexer.split_names import spellings
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.paths import MANIFEST_NAME, manifest_name, name_of
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.filesystem import is_url
from shardstream.storage.local import Storage

log = logging.getLogger("shardstream")


def is_indexed_as_files(found: Listing, storage: Storage, split: str | None) -> bool:
    """Whether a folder's owner chose `format="files"`, which changes what counts as data."""
    for path in _in_folders(found, split)[:1] if found.folder else ():
        with suppress(MissingFileError, BadFileError):
            return StoredManifest(path, storage).settings.format == "files"
    return False


def _in_folders(found: Listing, split: str | None) -> list[str]:
    own, paths = manifest_name(split), found.folder_manifests
    return sorted(paths, key=lambda path: (name_of(path) != own, name_of(path) != MANIFEST_NAME))


class Places:
    """The paths of one source's manifests, which depend on the options as the caller gave them."""

    def __init__(
        self,
        found: Listing,
        storage: Storage,
        asked: ReadOptions,
        split: str | None,
        partitions: bool,
    ) -> None:
        self._found, self._storage = found, storage
        self._asked = asked.format, sorted(asked.options.items()), asked.encoding
        self._split, self._partitions = split, partitions

    def default(self) -> str:
        """Where `ss.index` writes if it is given no output: in the folder, or else in the cache."""
        folder = self._found.folder
        if folder and not is_url(folder) and os.access(folder, os.W_OK):
            return os.path.join(folder, manifest_name(self._split))
        return self.in_cache(self._split)

    def in_folders(self) -> list[str]:
        """The manifests in the source's folders: this split's, the whole corpus's, then others."""
        return _in_folders(self._found, self._split)

    def in_cache(self, split: str | None) -> str:
        """Where the cache keeps the manifest of one split of this source, with these options."""
        names, (format, options, encoding) = self._found.names, self._asked
        narrowed = [split, self._partitions]
        extra = [] if narrowed == [None, True] else narrowed
        key = hashed_name(names, format, options, encoding, *extra)
        return Cache.configured().path("manifests", f"{key}.manifest")

    def of_other_splits(self, splits: Collection[str]) -> list[str]:
        """The cache's paths for the whole source and for its `splits`, but for this one's."""
        return [self.in_cache(split) for split in {None, *spellings(splits)} - {self._split}]

    def for_output(self, output: str) -> str:
        """The manifest's path for an `output`, which may be a folder. Refuses to overwrite data."""
        store = self._storage[output]
        path = store.resolve(output)
        try:
            there = store.stat(path)
        except MissingFileError:
            return (
                f"{path.rstrip('/')}/{manifest_name(self._split)}" if output.endswith("/") else path
            )
        if there is None:
            return f"{path}/{manifest_name(self._split)}"
        self._found.files = [file for file in self._found.files if file != there]
        if there in self._found.named.files or (
            there.size and not is_manifest(there, self._storage)
        ):
            raise UsageError(f"{path} is not a manifest, and will not be overwritten.")
        return path

    def load(
        self, *paths: str, whole: bool = False, quiet: bool = False
    ) -> Iterator[StoredManifest]:
        """Opens the usable manifests at `paths`. They only save a scan, so bad ones are skipped.

        `whole` checks every byte of each, and `quiet` leaves out the warning about a damaged one.
        """
        for path in dict.fromkeys(paths):
            try:
                manifest = StoredManifest(path, self._storage)
                if whole:
                    manifest.container.check()
                _ = manifest.files
            except MissingFileError:
                continue
            except BadFileError as error:
                if not quiet:
                    log.warning("The corpus is being indexed again. %s", error)
                continue
            if not manifest.selection:
                yield manifest
