"""Checking the folder that a new corpus is to be written to.

It must not hold an input file. Nor may it lie where opening the source corpus again would find the
new files too, which would give every record twice.
"""

import os
import warnings
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import NamedTuple, TypeAlias

from shardstream.errors import ShardstreamWarning, UsageError
from shardstream.export.receipt import MANIFEST_NAMES
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.paths import folder_of, name_of
from shardstream.storage.filesystem import is_url

Folder: TypeAlias = str | os.PathLike[str]


class _Ties(NamedTuple):
    """What an output folder has to do with a corpus."""

    held: list[str]
    """The corpus's files that are in the folder."""
    aliases: Sequence[Folder]
    """The paths by which the folder can be reached."""
    searches: list[str]
    """The folders and patterns by which the corpus is found."""


def local_folder(folder: Folder) -> Path:
    """The real, absolute path of an output folder, which need not exist. A URL is refused."""
    text = os.fspath(folder)
    if is_url(text):
        raise UsageError("Only local folders can be written. Write one, then upload it whole.")
    if not text:
        raise UsageError("The path of the folder is empty.")
    path = Path(os.path.realpath(os.path.expanduser(text.removeprefix("file://"))))
    if os.path.exists(path) and not path.is_dir():
        raise UsageError(f"{path} is a file. Name a folder.")
    return path


def check_apart(output: Folder, names: Iterable[str], source: StoredManifest) -> None:
    """Refuses a folder that holds a file of `source`, or whose new files would join `source`.

    `names` are the files to be written. They would join it if a folder or pattern that it was
    opened by finds them, directly or through a symbolic link.
    """
    folder = os.fspath(output)
    held, aliases, searches = (_remote_ties if is_url(folder) else _local_ties)(folder, source)
    if held:
        raise UsageError(f"{folder} holds the input {held[0]}. Choose another folder.")
    for name, alias, search in product(("", *names), aliases, searches):
        if _matches(Path(search).parts, Path(alias, name).parts):
            raise UsageError(
                f"What is written in {folder} would be found by {search}, whose corpus would then "
                "hold its records twice. Choose a folder outside it."
            )


def _local_ties(output: str, source: StoredManifest) -> _Ties:
    """How a local folder is tied to `source`, also through symbolic links."""
    folder, inputs = Path(output), _local_files(source)
    paths = (*inputs, source.path) if os.path.exists(folder) else ()
    held = [p for p in paths if not is_url(p) and Path(p).resolve().is_relative_to(folder)]
    input_folders = set(map(Path, set(map(folder_of, inputs))))
    input_folders = input_folders.union(*(parent.parents for parent in input_folders))
    aliases = [folder]
    for link in filter(Path.is_symlink, input_folders):
        if folder.is_relative_to(target := link.resolve()):
            aliases.append(link / folder.relative_to(target))
    # A folder with a manifest of its own is a corpus, however its files were named this time.
    above = input_folders.intersection(parent for alias in aliases for parent in alias.parents)
    indexed = [str(p) for p in sorted(above) if any(os.path.exists(p / n) for n in MANIFEST_NAMES)]
    searches = [search for search in (*source.searched, *indexed) if not is_url(search)]
    return _Ties(held, aliases, searches)


def _remote_ties(folder: str, source: StoredManifest) -> _Ties:
    paths = [*(file.path for file in source.files), source.path]
    held = [path for path in paths if path.startswith(f"{folder}/")]
    home = folder_of(source.path)
    indexed = [home] if name_of(source.path) in MANIFEST_NAMES and paths[0].startswith(home) else []
    return _Ties(held, [folder], list(filter(is_url, (*source.searched, *indexed))))


def warn_if_among(folder: str, source: StoredManifest) -> None:
    """Warns if the folder lies among the input files of a corpus that was not opened by a search.

    A manifest or a list of files does not say which folder or pattern the files were found by, so
    `check_apart` cannot tell for sure.
    """
    inputs = [] if source.searched else _local_files(source)
    if len(inputs) > 1:
        parent = os.path.commonpath(inputs)
        if Path(folder).is_relative_to(parent) and not Path.cwd().is_relative_to(parent):
            warnings.warn(
                f"{folder} is within {parent}, which holds the input files. Opening that folder, "
                "or a pattern that reaches into it, may now give their records twice.",
                ShardstreamWarning,
                stacklevel=1,
            )


def _local_files(source: StoredManifest) -> list[str]:
    return [file.path for file in source.files if not is_url(file.path)]


def _matches(search: Sequence[str], path: Sequence[str]) -> bool:
    """Whether a folder or glob pattern matches a path, or a folder above that path."""
    if not search:
        return True
    if search[0] == "**":
        return any(_matches(search[1:], path[depth:]) for depth in range(len(path) + 1))
    alike = bool(path) and (path[0] == search[0] or fnmatchcase(path[0], search[0]))
    return alike and _matches(search[1:], path[1:])
