"""Where a new corpus may go: never over an input, nor where its source would be found with it."""

import os
import warnings
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import TypeAlias

from shardstream.errors import ShardstreamWarning, UsageError
from shardstream.manifest.manifest import Manifest
from shardstream.manifest.paths import MANIFEST_NAME, folder_of
from shardstream.storage.store import is_url

Folder: TypeAlias = str | os.PathLike[str]


def local_folder(folder: Folder) -> Path:
    """It need not exist."""
    text = os.fspath(folder)
    if is_url(text):
        raise UsageError("Only local folders can be written. Write one, then upload it whole.")
    if not text:
        raise UsageError("The path of the folder is empty.")
    path = Path(os.path.realpath(os.path.expanduser(text.removeprefix("file://"))))
    if os.path.exists(path) and not path.is_dir():
        raise UsageError(f"{path} is a file. Name a folder.")
    return path


def check_apart(folder: Path, names: Iterable[str], source: Manifest) -> None:
    """Refuses a folder that holds an input, or whose files of these `names` would join `source`."""
    inputs = _local_files(source)
    for path in (*inputs, source.path) if os.path.exists(folder) else ():
        if not is_url(path) and Path(path).resolve().is_relative_to(folder):
            raise UsageError(f"{folder} holds the input {path}. Choose another folder.")
    homes = set(map(Path, set(map(folder_of, inputs))))
    homes = homes.union(*(home.parents for home in homes))
    spellings = [folder]
    for link in filter(Path.is_symlink, homes):
        if folder.is_relative_to(target := link.resolve()):
            spellings.append(link / folder.relative_to(target))
    # A folder with a manifest of its own is a corpus, however its files were named this time.
    above = homes.intersection(parent for spelling in spellings for parent in spelling.parents)
    indexed = [str(home) for home in sorted(above) if os.path.exists(home / MANIFEST_NAME)]
    searches = [search for search in (*source.searched, *indexed) if not is_url(search)]
    for name, spelling, search in product(("", *names), spellings, searches):
        if _finds(Path(search).parts, (spelling / name).parts):
            raise UsageError(
                f"What is written in {folder} would be found by {search}, whose corpus would then "
                "hold its records twice. Choose a folder outside it."
            )


def warn_if_among(folder: Path, source: Manifest) -> None:
    """A manifest or a list does not tell which folder or pattern its files were found by."""
    inputs = [] if source.searched else _local_files(source)
    if len(inputs) > 1:
        home = os.path.commonpath(inputs)
        if folder.is_relative_to(home) and not Path.cwd().is_relative_to(home):
            warnings.warn(
                f"{folder} is within {home}, which holds the input files. Opening that folder, or "
                "a pattern that reaches into it, may now give their records twice.",
                ShardstreamWarning,
                stacklevel=1,
            )


def _local_files(source: Manifest) -> list[str]:
    return [file.path for file in source.files if not is_url(file.path)]


def _finds(search: Sequence[str], path: Sequence[str]) -> bool:
    """Whether a folder or a pattern leads to a path, or to a folder that it is in."""
    if not search:
        return True
    if search[0] == "**":
        return any(_finds(search[1:], path[depth:]) for depth in range(len(path) + 1))
    alike = bool(path) and (path[0] == search[0] or fnmatchcase(path[0], search[0]))
    return alike and _finds(search[1:], path[1:])
