"""Noticing shards that are missing and files that come twice, and warning of every doubt.

A doubt never changes which files are read, since stored splits and states depend on those.
"""

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from shardstream.errors import ShardstreamWarning, UsageError
from shardstream.indexer.search import name_some
from shardstream.manifest.labels import UNLIKE_FIELDS, Doubt
from shardstream.manifest.paths import common_folder, folder_of, name_of
from shardstream.storage.compression import split_suffix
from shardstream.storage.filesystem import File, is_url

ALLOWABLE = ("configs", "dead_rows", "descriptions", "missing_shards", "repeats", "unlike_fields")
"""The kinds of doubt that `allow=` settles. One more, "splits", is settled by `split=`."""

# The hub puts a hash of each shard after its number.
_SHARD = re.compile(r"(?<!\d)(\d{1,9})([-_]of[-_])(\d{1,9})(?!\d)(?:-[0-9a-f]{16})?")


def allowed_kinds(allow: Any) -> set[str]:
    """Checks the argument `allow=`."""
    kinds = list(allow) if isinstance(allow, list | tuple | set | frozenset) else [allow]
    if wrong := [kind for kind in kinds if kind not in ALLOWABLE]:
        raise UsageError(f"allow= takes any of {', '.join(ALLOWABLE)}, and not {wrong[0]!r}.")
    return set(kinds)


def of_paths(doubts: Iterable[Doubt]) -> list[Doubt]:
    """The doubts that come from listing the files, and not from scanning them."""
    return [doubt for doubt in doubts if doubt.kind != UNLIKE_FIELDS]


def warn_of(doubts: Iterable[Doubt], stacklevel: int) -> None:
    """Gives a warning for each doubt, which ends with the option that settles it."""
    for kind, message in doubts:
        option = 'split="all"' if kind == "splits" else f'allow="{kind}"'
        text = f"{message}, or give {option} if this is what you want."
        warnings.warn(text, ShardstreamWarning, stacklevel=stacklevel + 1)


def repeat_doubts(files: Sequence[File]) -> list[Doubt]:
    """Finds files that come twice: listed twice, through a link, or both compressed and plain."""
    files = [file for file in files if file.size]
    by_stem = _sharing(files, [split_suffix(file.path)[0] for file in files])
    # Only files with the same size and stamp can be one file, so only those need a `stat`.
    by_version = _sharing(files, [hash(file[1:]) for file in files])
    by_inode = defaultdict(list)
    for path in (path for paths in by_version for path in paths):
        with suppress(OSError):
            if not is_url(path) and (status := os.stat(path)).st_ino:
                by_inode[status.st_dev, status.st_ino].append(path)
    groups = {tuple(paths): 0 for paths in (*by_stem, *by_inode.values()) if paths[1:]}
    if not groups:
        return []
    first = next(iter(groups))
    folder = common_folder(first)
    names = list(dict.fromkeys(path.removeprefix(folder) for path in first))
    cause = "are one file, or copies of one" if names[1:] else "is found twice"
    others = f", like those of {len(groups) - 1:,} more" * (len(groups) > 1)
    message = (
        f"{name_some(names, str)} {cause}, so its records come more than once{others}. Open a "
        "pattern or a list that has each file once"
    )
    return [Doubt("repeats", message)]


def _sharing(files: Sequence[File], keys: Sequence[Hashable]) -> list[list[str]]:
    """The groups of two or more paths whose files have the same key."""
    groups: dict[Hashable, list[str]] = {key: [] for key, n in Counter(keys).items() if n > 1}
    for file, key in zip(files, keys, strict=True):
        if key in groups:
            groups[key].append(file.path)
    return list(groups.values())


def shard_doubts(paths: Sequence[str], pattern: str | None) -> Iterator[Doubt]:
    """Yields a doubt for each series of `-of-N` shards that has gaps or was written twice.

    A `pattern` that picks shards by their numbers leaves its gaps on purpose.
    """
    exports: dict[tuple[str, ...], dict[int, str]] = defaultdict(dict)
    series: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for path in paths:
        if "of" not in path or not (match := _SHARD.search(name := name_of(path))):
            continue
        before, after, folder = name[: match.start()], name[match.end() :], folder_of(path)
        plain, after = split_suffix(path)[0], split_suffix(after)[0]
        first = next(iter(exports[folder, before, after].items()), None)
        exports[folder, before, after].setdefault(total := int(match[3]), path)
        numbers = series[f"{before}/{match[2]}{match[3]}/{after}"][folder]
        twin = numbers.setdefault(int(match[1]), path)
        if first and first[0] != total:
            yield _written_twice(first[1], path)
        elif split_suffix(twin)[0] != plain:
            yield _written_twice(twin, path)
    for folders in series.values():
        merged = {number: path for numbers in folders.values() for number, path in numbers.items()}
        # A series may be spread over folders, and then each number is there equally often.
        spread = len(set(Counter(n for numbers in folders.values() for n in numbers).values())) == 1
        for numbers in [merged] if spread else folders.values():
            yield from _gaps(numbers, name_of(pattern or "*"))


def _written_twice(one: str, other: str) -> Doubt:
    message = (
        f"{one} and {other} are shards of two exports, which may hold the same records. Delete the "
        "older export or leave it out with a pattern"
    )
    return Doubt("repeats", message)


def _gaps(numbers: dict[int, str], pattern: str) -> Iterator[Doubt]:
    """Yields a doubt if one series lacks a number. It may count from 0 or from 1."""
    path = next(iter(numbers.values()))
    match = _SHARD.search(name := name_of(path))
    assert match
    width, total = len(match[1]), int(match[3])
    any_number = name[: match.start()] + "#" * width + name[match.end(1) :]
    if fnmatchcase(name, pattern) and not fnmatchcase(any_number, pattern):
        return
    expected = range(1, total + 1) if total in numbers and 0 not in numbers else range(total)
    if count := len(expected) - sum(number in expected for number in numbers):
        missing = islice((f"{n:0{width}}" for n in expected if n not in numbers), 5)
        message = (
            f"The series of {path} lacks {count:,} of its {total:,} shards: {', '.join(missing)}"
            f"{', ...' * (count > 5)}. Copy the rest"
        )
        yield Doubt("missing_shards", message)
