"""Expanding a source (files, folders, patterns, URLs or manifests) into its files, in corpus order.

`data_files` decides which files of a folder or pattern are data.
"""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from shardstream import formats
from shardstream.errors import MissingFileError, UsageError
from shardstream.indexer import braces, data_files, descriptions, lake_tables
from shardstream.indexer.public_manifest import unwrapped
from shardstream.indexer.search import Search
from shardstream.indexer.sidecar_checks import megatron_data_file
from shardstream.manifest.container import MAGIC
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.paths import FOLDER_MANIFEST, common_folder, name_of
from shardstream.storage.filesystem import File, is_url
from shardstream.storage.local import Storage
from shardstream.storage.waiting import RequestThreads

_WILDCARD = re.compile(r"[*?[]")


@dataclass
class Listing:
    """The files that a source expands to, and how each part of the source was understood."""

    named: Search
    """The files that were named one by one, or by a manifest. They are all read."""
    searches: list[Search] = field(default_factory=list)
    """The parts that are folders or patterns."""
    names: list[str] = field(default_factory=list)
    """The parts of the source, each resolved to its canonical path."""
    files: list[File] = field(default_factory=list)
    manifests: list[StoredManifest] = field(default_factory=list)
    """The manifests that are themselves parts of the source."""
    folder_manifests: list[str] = field(default_factory=list)
    """The paths of the manifests that lie in the source's folders."""
    folder: str | None = None
    """The source, if it is one folder."""
    searched: list[str] = field(default_factory=list)
    """The names of `searches`, and of those that found the files of `manifests`."""


def find(source: Any, storage: Storage, format: str | None = None) -> Listing:
    """Lists a source's data files. `format` is the one that the user named, if any.

    A source that is a single manifest gets an empty `files`, so that opening it stays cheap.
    """
    parts = _parts(source)
    if not parts:
        raise UsageError("The list of files is empty.")
    found, named = Listing(Search("", "", [], storage)), []
    for number, given in enumerate(parts):
        if isinstance(given, StoredManifest):
            # Its options may hold credentials, which must not go to the other parts' hosts.
            storage.inherit(given.storage, options=len(parts) == 1)
            parts[number] = _with_storage(given, storage)
    paths = [storage[part].resolve(part) if isinstance(part, str) else part for part in parts]
    for part, files in zip(paths, _look_up(paths, storage, format is not None), strict=True):
        if isinstance(files, StoredManifest):
            found.names.append(files.path)
            found.manifests.append(files)
            found.searched += files.searched
            files = files.files if len(parts) > 1 else []
            named += files
        elif isinstance(files, File):
            found.names.append(files.path)
            files = [files]
            named += files
        else:
            assert isinstance(part, str)
            found.names.append(part)
            found.searched.append(part)
            found.folder = part if files is None and len(parts) == 1 else None
            files = _search(part, files, storage, format, found).files
        found.files += files
    if format != "files" and (indexes := data_files.named_indexes(named)):
        named = [file for file in named if file not in indexes]
        found.files = [file for file in found.files if file not in indexes]
    found.named = Search(common_folder([file.path for file in named]), "", named, storage)
    named_paths = {file.path for file in named}
    for search in found.searches:
        descriptions.doubt_descriptions(search, named_paths)
    if format != "files" and not any(is_url(file.path) for file in named):
        lake_tables.doubt_named_files(found.named)
    return found


def _parts(source: Any) -> list[str | StoredManifest]:
    """Flattens a source into a list of paths and manifests."""
    if isinstance(source := unwrapped(source), StoredManifest):
        return [source]
    if isinstance(source, str | bytes | os.PathLike):
        if not os.fspath(source):
            raise MissingFileError("The path is empty.")
        return [*braces.expand(os.fsdecode(source))]
    if isinstance(source, set | frozenset):
        source = sorted(source)
    if isinstance(source, dict) or not hasattr(source, "__iter__"):
        raise UsageError(
            "A source is a file, folder, glob, URL or manifest, or a list of them, and not "
            f"{type(source).__name__}. For values in memory, use ss.from_items."
        )
    return [part for item in source for part in _parts(item)]


def _with_storage(manifest: StoredManifest, storage: Storage) -> StoredManifest:
    """The manifest as it is, except that its files are read through `storage`."""
    rebound = object.__new__(StoredManifest)  # `copy.copy` would open the file again.
    vars(rebound).update(vars(manifest), storage=storage)
    return rebound


def _look_up(
    parts: list[str | StoredManifest], storage: Storage, chosen: bool
) -> list[StoredManifest | File | list[File] | None]:
    """Finds what each part is: a manifest, a file, a pattern's matches, or None for a folder."""

    def look_up(part: str | StoredManifest) -> StoredManifest | File | list[File] | None:
        """Looks up one part. A path is a pattern only if nothing has that exact name."""
        if isinstance(part, StoredManifest):
            return part
        store = storage[part]
        try:
            file = store.stat(part)
        except MissingFileError:
            if not _WILDCARD.search(part):
                if data := megatron_data_file(part, storage):
                    return data
                raise
            folder = _fixed_part(part)
            return list(store.glob(folder, part.removeprefix(folder)))
        if file is None:
            return None
        alone = part.endswith(".idx") and f"{part.removesuffix('idx')}bin" not in parts
        if alone and (data := megatron_data_file(part, storage)):
            return data
        if name_of(part).lower().endswith(".manifest"):  # Other tools use this ending for text.
            ours = not chosen or formats.by_content(_head(file, storage)) != "text"
        else:  # A manifest under another name is recognised by its content, where that is cheap.
            ours = (len(parts) == 1 or not is_url(part)) and is_manifest(file, storage)
        return StoredManifest(part, storage) if ours else file

    if len(parts) == 1 or not any(isinstance(part, str) and is_url(part) for part in parts):
        return list(map(look_up, parts))
    with RequestThreads() as threads:
        return list(threads.map(look_up, parts))


def is_manifest(file: File, storage: Storage) -> bool:
    return _head(file, storage).startswith(MAGIC)


def _head(file: File, storage: Storage) -> bytes:
    return storage[file.path].read(file.path, 0, 64) if file.size else b""


def _fixed_part(pattern: str) -> str:
    """The folder before the first wildcard, with a slash at its end."""
    for wildcard in _WILDCARD.finditer(pattern):
        end = pattern.find("/", wildcard.start())
        if end < 0 or not os.path.isdir(pattern[:end]):  # A folder's name may have brackets.
            break
    return pattern[: pattern.rfind("/", 0, wildcard.start()) + 1]


def _search(
    name: str, matches: list[File] | None, storage: Storage, format: str | None, found: Listing
) -> Search:
    """Finds the data files of a folder, or among a pattern's `matches`, and adds to `found`."""
    if matches is None:
        search = Search(name.rstrip("/") + "/", None, sorted(storage[name].walk(name)), storage)
        paths = (file.path for file in search.files if file.path.endswith(".manifest"))
        found.folder_manifests += (p for p in paths if FOLDER_MANIFEST.fullmatch(search.below(p)))
    else:
        root = _fixed_part(name)
        search = Search(root, name.removeprefix(root), sorted(set(matches)), storage)
    data_files.sift(search, format)
    data_files.require_data(search)
    found.searches.append(search)
    return search
