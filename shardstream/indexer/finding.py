"""From what a user names to files, in corpus order. Whatever is passed over is named."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from shardstream import formats
from shardstream.errors import MissingFileError, UsageError
from shardstream.manifest.container import MAGIC
from shardstream.manifest.manifest import Manifest
from shardstream.manifest.paths import MANIFEST_NAME, name_of
from shardstream.manifest.public import unwrapped
from shardstream.storage.files import Storage
from shardstream.storage.store import File, is_url

_WILDCARD = re.compile(r"[*?[]")
_HIDDEN = re.compile(r"/(\.|__MACOSX/|__pycache__/)")
_COMPANION = re.compile(
    r"""(readme|licen[cs]e|copying|notice|changelog|citation|datasheet)(\.(md|txt|rst|cff|bib))?
    | _success | _(common_)?metadata | _(started|committed)_\d+ | thumbs\.db | desktop\.ini
    | (dataset_(infos?|dict)|features|state)\.json | (md5|sha\d+)sums?(\.txt)?
    | .*\.(manifest|crc|md5|sha\d+|gzi)""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass
class Found:
    names: list[str] = field(default_factory=list)
    """The parts of the source, each in its one spelling."""
    files: list[File] = field(default_factory=list)
    named: set[str] = field(default_factory=set)
    """The files that were named one by one, or by a manifest. None of these is passed over."""
    manifests: list[Manifest] = field(default_factory=list)
    """Those that were named."""
    beside: list[str] = field(default_factory=list)
    """The manifests that lie in the folders that were named."""
    folder: str | None = None
    """The source, if it is one folder."""
    searched: list[str] = field(default_factory=list)
    """The parts that are folders or patterns."""
    companions: list[str] = field(default_factory=list)


def find(source: Any, storage: Storage, chosen: bool = False) -> Found:
    """`chosen` says that the user named the format."""
    parts = _parts(source)
    if not parts:
        raise UsageError("The list of files is empty.")
    found = Found()
    paths = [part if isinstance(part, Manifest) else storage[part].resolve(part) for part in parts]
    for part, files in zip(paths, _look_up(paths, storage, chosen), strict=True):
        if isinstance(files, Manifest):
            found.names.append(files.path)
            found.manifests.append(files)
            found.searched += files.searched
            files = files.files if len(parts) > 1 else []
            found.named.update(file.path for file in files)
        elif isinstance(files, File):
            found.names.append(files.path)
            found.named.add(files.path)
            files = [files]
        else:
            assert isinstance(part, str)
            found.names.append(part)
            found.searched.append(part)
            found.folder = part if files is None and len(parts) == 1 else None
            files = _sift(part, files, storage, found)
        found.files += files
    return found


def _parts(source: Any) -> list[str | Manifest]:
    if isinstance(source := unwrapped(source), Manifest):
        return [source]
    if isinstance(source, str | bytes | os.PathLike):
        if not os.fspath(source):
            raise MissingFileError("The path is empty.")
        return [os.fsdecode(source)]
    if isinstance(source, set | frozenset):
        source = sorted(source)
    if isinstance(source, dict) or not hasattr(source, "__iter__"):
        raise UsageError(
            "A source is a file, folder, glob, URL or manifest, or a list of them, and not "
            f"{type(source).__name__}. For values in memory, use ss.from_items."
        )
    return [part for item in source for part in _parts(item)]


def _look_up(
    parts: list[str | Manifest], storage: Storage, chosen: bool
) -> list[Manifest | File | list[File] | None]:
    """What each part is: a manifest, a file, a pattern's matches, or None for a folder."""

    def look_up(part: str | Manifest) -> Manifest | File | list[File] | None:
        if isinstance(part, Manifest):
            return part
        store = storage[part]
        try:
            file = store.stat(part)
        except MissingFileError:
            if not _WILDCARD.search(part):
                raise
            folder = _fixed_part(part)
            return list(store.glob(folder, part.removeprefix(folder)))
        if file is None:
            return None
        if name_of(part).lower().endswith(".manifest"):  # Other tools give lists of text this name.
            ours = not chosen or formats.by_content(_head(file, storage)) != "text"
        else:  # Ours is known by its content too, where looking costs little.
            ours = (len(parts) == 1 or not is_url(part)) and is_manifest(file, storage)
        return Manifest(part, storage) if ours else file

    if len(parts) == 1 or not any(isinstance(part, str) and is_url(part) for part in parts):
        return list(map(look_up, parts))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(32) as threads:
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


def _sift(name: str, matches: list[File] | None, storage: Storage, found: Found) -> list[File]:
    """The files of a folder, or the matches of a pattern, less what is plainly not data."""
    folder = name.rstrip("/") + "/" if matches is None else _fixed_part(name)
    listed = sorted(storage[name].walk(name) if matches is None else set(matches))
    asks_for_hidden = "/." in name[len(folder) - 1 :]
    files = []
    for file in listed:
        hidden = not asks_for_hidden and _HIDDEN.search(file.path, len(folder) - 1)
        if matches is None and file.path == folder + MANIFEST_NAME:
            found.beside.append(file.path)
        if hidden or _COMPANION.fullmatch(name_of(file.path)):
            found.companions.append(file.path)
        else:
            files.append(file)
    if not files:
        what = f"The folder {name} has" if matches is None else f"The pattern {name} matches"
        if not listed:
            raise MissingFileError(f"{what} no files.")
        raise MissingFileError(
            f"{what} no data files, only {some([file.path for file in listed])}. To read one of "
            "those, name it."
        )
    return files


def some(paths: list[str]) -> str:
    """A few names, for a message."""
    more = f" and {len(paths) - 5:,} more" if len(paths) > 5 else ""
    return ", ".join(map(name_of, paths[:5])) + more
