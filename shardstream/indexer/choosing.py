"""Telling a file's compression and format, and which files of a folder make the corpus."""

import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from shardstream import formats
from shardstream.errors import BadFileError, UsageError
from shardstream.indexer.finding import Found, some
from shardstream.manifest.paths import name_of
from shardstream.storage.compression import COMPRESSIONS, by_signature, split_suffix
from shardstream.storage.files import Storage
from shardstream.storage.plain import Forward, Layers
from shardstream.storage.store import File, is_url
from shardstream.storage.stored import Stored

_HEAD = 4096
_LOOKS_LIKE_TEXT, _EMPTY, _UNKNOWN = "?text", "?empty", "?"
_TEXTUAL = ("text", "jsonl", "csv", _LOOKS_LIKE_TEXT)
_ZIP = b"PK\3\4"
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\s+oid \S+\s+size \d+\s*")


def compression_of(stored: Stored, format: str | None) -> str | None:
    """`format` is None while it is yet to be told."""
    _, named = split_suffix(name_of(stored.file.path))
    if format == "files":
        return None
    head = bytes(stored.read(0, _HEAD))
    if _LFS_POINTER.fullmatch(head):
        raise BadFileError(
            "it is a Git LFS pointer, and not the data that it stands for. Run `git lfs pull`."
        )
    if format == "bin" and not named:  # Any bytes may begin it.
        return None
    seen = by_signature(head)
    named = "zip" if head.startswith(_ZIP) else named
    if (seen or named) and formats.by_content(head) == "tfrecord":  # Its length may look like any.
        return None
    if seen == "zlib" and named != "zlib":
        inner = b""
        with suppress(BadFileError):
            inner = bytes(Forward(stored, Layers("zlib")).read(0, 12))
        seen = "zlib" if format == "tfrecord" or formats.by_content(inner) == "tfrecord" else None
    if seen or not named:
        return seen
    if named == "zip":
        raise BadFileError(
            "it is a ZIP archive, which cannot be read in place. Unpack it: an .npz file then "
            "gives .npy files. Save a spreadsheet as CSV."
        )
    if named not in COMPRESSIONS:
        raise BadFileError(
            f"it is a {named} file, which cannot be read in place. Unpack it, or compress it again "
            "with zstd or gzip."
        )
    raise BadFileError(
        f"its name says {named}, but it does not begin as {named} does. If it was decompressed on "
        "its way here, take the suffix off its name. If not, download or copy it again."
    )


def choose(found: Found, asked: str | None, storage: Storage) -> tuple[str, list[File], list[str]]:
    """The corpus's format, its files, and the paths of the others."""
    if asked == "files" or (asked and len(found.named) == len(found.files)):
        return asked, found.files, []
    kinds = _kinds(found.files, storage)
    by_kind = defaultdict(list)
    for file in found.files:
        by_kind[kinds[file.path]].append(file)
    format = asked or _only_format(by_kind, storage)
    if format in by_kind:
        wanted = {format, _LOOKS_LIKE_TEXT} if asked == "text" else {format}
    else:  # No file is known to be of it, so those of its sort are taken: text, or not text.
        alike = {kind for kind in by_kind if (kind in _TEXTUAL) == (format in _TEXTUAL)} - {_EMPTY}
        wanted = (alike or set(by_kind)) | {_EMPTY}
    others = {path for path, kind in kinds.items() if kind not in wanted} - found.named
    if others:
        # One of a numbered series belongs to it, even if it is empty or its start is damaged.
        series = {_series(path) for path in kinds if path not in others}
        others = {path for path in others if _series(path) not in series}
    files = [file for file in found.files if file.path not in others]
    loose = [file for file in by_kind[_LOOKS_LIKE_TEXT] if file.path in others]
    if not asked and sum(file.size for file in loose) > sum(file.size for file in files):
        raise _mixed({format: files, "larger files of text with no known extension": loose})
    return format, files, sorted(others)


def twins(files: list[File]) -> list[str]:
    """The paths that differ from another in their compression suffix alone."""
    by_stem = defaultdict(list)
    for file in files:
        by_stem[split_suffix(file.path)[0]].append(file.path)
    return [path for paths in by_stem.values() if len(set(paths)) > 1 for path in paths]


def _only_format(by_kind: dict[str, list[File]], storage: Storage) -> str:
    certain = {kind: files for kind, files in by_kind.items() if kind in formats.NAMES}
    if len(certain) > 1:
        raise _mixed(certain)
    if not certain and _UNKNOWN in by_kind and _LOOKS_LIKE_TEXT not in by_kind:
        file = by_kind[_UNKNOWN][0]
        try:
            compression_of(Stored(storage[file.path], file), None)
        except BadFileError as error:  # No format= would help.
            raise BadFileError(f"{file.path}: {error}") from None
        raise UsageError(
            f"The format of {file.path} cannot be told from its name or its content. Give format= "
            f"(--format in a command): one of {', '.join(formats.NAMES)}."
        )
    return next(iter(certain), "text")


def _mixed(by_kind: dict[str, list[File]]) -> UsageError:
    kinds = [f"{kind} ({some([file.path for file in files])})" for kind, files in by_kind.items()]
    return UsageError(
        f"The files are of several kinds: {'; '.join(kinds)}. Choose with format= (--format in a "
        "command), or with a pattern that matches one kind."
    )


def _series(path: str) -> str:
    return re.sub(r"\d+", "0", name_of(path))


def _kinds(files: list[File], storage: Storage) -> dict[str, str]:
    """Names that tell a format are believed, once the first such file has borne them out."""
    groups: dict[str | None, list[File]] = defaultdict(list)
    for file in files:
        groups[formats.by_name(split_suffix(name_of(file.path))[0])].append(file)
    kinds: dict[str, str] = {}
    for kind, group in groups.items():
        first = next((file for file in group if file.size), group[0])
        if kind and _kind(first, storage) == kind:
            seen = [kind] * len(group)
        elif is_url(first.path):
            with ThreadPoolExecutor(32) as threads:
                seen = list(threads.map(_kind, group, [storage] * len(group)))
        else:
            seen = [_kind(file, storage) for file in group]
        kinds.update(zip((file.path for file in group), seen, strict=True))
    return kinds


def _kind(file: File, storage: Storage) -> str:
    name, _ = split_suffix(name_of(file.path))
    stored = Stored(storage[file.path], file)
    stored.needed = 256 << 10
    try:
        compression = compression_of(stored, None)
        head = (Forward(stored, Layers(compression)) if compression else stored).read(0, _HEAD)
    except BadFileError:  # If it is chosen, its scan says what is wrong.
        return formats.by_name(name) or _UNKNOWN
    kind = formats.detect(name, bytes(head))
    if kind == "text" and not formats.by_name(name):
        return _LOOKS_LIKE_TEXT
    return kind or (_UNKNOWN if head else _EMPTY)
