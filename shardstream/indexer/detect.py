"""Detecting a file's compression and format, and choosing which files of a folder form the corpus.

A file's "kind" is its format's name, or a marker that begins with "?" if that is uncertain.
"""

from collections import defaultdict

from shardstream import formats, plugins
from shardstream.errors import BadFileError, UsageError
from shardstream.indexer.compression_check import compression_of
from shardstream.indexer.find import Listing
from shardstream.indexer.search import name_some, series_of
from shardstream.manifest.paths import name_of
from shardstream.plugins import Format
from shardstream.storage.compression import split_suffix
from shardstream.storage.decoded_reader import DecodedReader, Layers
from shardstream.storage.filesystem import File, is_url
from shardstream.storage.local import Storage
from shardstream.storage.raw_reader import RawReader
from shardstream.storage.waiting import RequestThreads

_HEAD = 4096
_LOOKS_LIKE_TEXT, _EMPTY, _UNKNOWN = "?text", "?empty", "?"
_TEXTUAL = (*formats.TEXTUAL, _LOOKS_LIKE_TEXT)


def choose_files(
    found: Listing, asked: str | None, storage: Storage, plugin: type[Format] | None = None
) -> tuple[str, list[File], list[str]]:
    """Decides the corpus's format, unless one was `asked` for, and keeps the files of that format.

    Returns the format, those files, and the paths of the rest. Files named one by one are always
    kept. `plugin` is the class of a custom format that was given as an instance.
    """
    if asked == "files" or (asked and not found.searches):
        return asked, found.files, []
    if asked and asked not in formats.NAMES and (plugin or asked in formats.names()):
        return asked, *_by_extensions(found, plugin or plugins.load(asked))
    kinds = _kinds(found.files, storage)
    by_kind = defaultdict(list)
    for file in found.files:
        by_kind[kinds[file.path]].append(file)
    format = asked or _only_format(by_kind, storage)
    if format in by_kind:
        wanted = {format, _LOOKS_LIKE_TEXT} if asked == "text" else {format}
    else:  # No file looks like this format. Take the text files if it is textual, else the rest.
        alike = {kind for kind in by_kind if (kind in _TEXTUAL) == (format in _TEXTUAL)} - {_EMPTY}
        wanted = (alike or set(by_kind)) | {_EMPTY}
    others = {path for path, kind in kinds.items() if kind not in wanted}
    others -= {file.path for file in found.named.files}
    if others:
        # A file of a numbered series is kept, even if it is empty or its start is damaged.
        series = {series_of(path) for path in kinds if path not in others}
        others = {path for path in others if series_of(path) not in series}
    files = [file for file in found.files if file.path not in others]
    loose = [file for file in by_kind[_LOOKS_LIKE_TEXT] if file.path in others]
    if not asked and sum(file.size for file in loose) > sum(file.size for file in files):
        raise _mixed({format: files, "larger files of text with no known extension": loose})
    return format, files, sorted(others)


def _by_extensions(found: Listing, plugin: type[Format]) -> tuple[list[File], list[str]]:
    """The files with a custom format's extensions (all, if none has one), and the others' paths."""
    from shardstream.formats.custom import extensions_of, has_extension

    extensions, paths = extensions_of(plugin), {file.path for file in found.files}
    ours = {path for path in paths if has_extension(split_suffix(name_of(path))[0], extensions)}
    others = paths - ours - {file.path for file in found.named.files} if ours else set()
    return [file for file in found.files if file.path not in others], sorted(others)


def _only_format(by_kind: dict[str, list[File]], storage: Storage) -> str:
    """The files' one format, or "text" if none is certain. Raises if that is unclear."""
    certain = {kind: files for kind, files in by_kind.items() if not kind.startswith("?")}
    if len(certain) > 1:
        raise _mixed(certain)
    if not certain and _UNKNOWN in by_kind and _LOOKS_LIKE_TEXT not in by_kind:
        file = by_kind[_UNKNOWN][0]
        try:
            compression_of(RawReader(storage[file.path], file), None)
        except BadFileError as error:  # No format= would help.
            raise BadFileError(f"{file.path}: {error}") from None
        raise UsageError(
            f"The format of {file.path} cannot be told from its name or its content. Give format= "
            f"(--format in a command): one of {', '.join(formats.names())}."
        )
    return next(iter(certain), "text")


def _mixed(by_kind: dict[str, list[File]]) -> UsageError:
    kinds = [f"{kind} ({name_some([f.path for f in files])})" for kind, files in by_kind.items()]
    return UsageError(
        f"The files are of several kinds: {'; '.join(kinds)}. Choose with format= (--format in a "
        "command), or with a pattern that matches one kind."
    )


def _kinds(files: list[File], storage: Storage) -> dict[str, str]:
    """Each path's kind. To save reads, an extension is trusted once its first file matches it."""
    groups: dict[str | None, list[File]] = defaultdict(list)
    for file in files:
        groups[formats.by_name(split_suffix(name_of(file.path))[0])].append(file)
    kinds: dict[str, str] = {}
    for kind, group in groups.items():
        first = next((file for file in group if file.size), group[0])
        if kind and _kind(first, storage) == kind:
            seen = [kind] * len(group)
        elif is_url(first.path):
            with RequestThreads(32) as threads:
                seen = list(threads.map(_kind, group, [storage] * len(group)))
        else:
            seen = [_kind(file, storage) for file in group]
        kinds.update(zip((file.path for file in group), seen, strict=True))
    return kinds


def _kind(file: File, storage: Storage) -> str:
    """One file's kind, judged by its name and its first plain bytes."""
    name, _ = split_suffix(name_of(file.path))
    stored = RawReader(storage[file.path], file)
    stored.needed = 256 << 10
    try:
        compression = compression_of(stored, None)
        plain = DecodedReader(stored, Layers(compression)) if compression else stored
        head = plain.read(0, _HEAD)
    except BadFileError:  # If the file is chosen, scanning it will report what is wrong.
        return formats.by_name(name) or _UNKNOWN
    kind = formats.detect(name, bytes(head))
    if kind == "text" and not formats.by_name(name):
        return _LOOKS_LIKE_TEXT
    return kind or (_UNKNOWN if head else _EMPTY)
