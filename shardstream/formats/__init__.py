"""The registry of file formats: creating one by name, and detecting which one a file is in.

A format's module is imported when it is first used. `interface.py` explains how to add a format.
Installed formats are looked for only when a name or an extension is not a built-in one.
"""

import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from importlib import import_module
from types import NoneType, UnionType
from typing import Any, get_args

import numpy as np

from shardstream import plugins
from shardstream.errors import MissingExtraError, ShardstreamWarning, UsageError
from shardstream.formats.interface import BaseFormat
from shardstream.plugins import Format

# For each format: its class, which is in the module of the format's name, and its file extensions.
_FORMATS = {
    "text": ("Text", "txt text"),
    "jsonl": ("JsonLines", "jsonl json ndjson jsonlines ldjson jl"),
    "tfrecord": ("TFRecord", "tfrecord tfrecords tfrec record records"),
    "npy": ("Npy", "npy"),
    "bin": ("Bin", "bin"),
    "megatron": ("Megatron", ""),
    "mds": ("Mds", "mds"),
    "csv": ("Csv", "csv tsv tab"),
    "msgpack": ("MessagePack", "msgpack mpk mp msg"),
    "parquet": ("Parquet", "parquet parq pq"),
    "arrow": ("Arrow", "arrow arrows feather ipc"),
    "tar": ("Tar", "tar tgz tzst"),
    "files": ("Files", ""),
}
NAMES = tuple(_FORMATS)
TEXTUAL = ("text", "jsonl", "csv")
"""The formats whose class is `textual`, so that choosing files need not import every format."""

_BY_EXTENSION = {ending: name for name, (_, known) in _FORMATS.items() for ending in known.split()}
_EXTENSION = re.compile(r"(?:\.|_(?=tfrec))([a-z]+)(?:[-_.]\d+(?:-of-\d+)?)?$")
_WITH_SIGNATURE = ("npy", "tfrecord", "tar")
_PARQUET_SIGNATURE = b"PAR1\x15"  # Kept here, so that detection does not need pyarrow.
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_CONTROLS = bytes(set(range(32)) - set(b"\b\t\n\v\f\r\x1b"))

# The annotations that an option may have, and how an error message describes each.
_OPTION_TYPES: dict[Any, str] = {
    bool: "True or False",
    int: "a whole number from 0 to 2**63 - 1",
    str: "a string",
    Sequence[str]: "a string or a list of strings",
}


def names() -> list[str]:
    """The names of the built-in formats, and then of the installed ones."""
    return list(dict.fromkeys([*NAMES, *plugins.installed_names()]))


def option_names() -> set[str]:
    """The options of all the built-in formats. This imports every one that it can."""
    options: set[str] = set()
    for name in NAMES:
        with suppress(MissingExtraError):
            options.update(option.name for option in fields(_class_of(name)))
    return options


def parse(format: Any, options: dict[str, Any]) -> tuple[str, dict[str, Any], type[Format] | None]:
    """The arguments of `create` that a user's `format=` and options stand for."""
    if isinstance(format, type) and issubclass(format, Format):
        raise UsageError(f"format= takes an instance, as in format={format.__name__}().")
    if not isinstance(format, Format):
        if hasattr(format, "starts"):
            raise UsageError(f"format= takes a name, or an instance of ss.Format, not {format!r}.")
        return str(format).lower(), options, None
    from shardstream.formats import attributes, custom

    cls, name = type(format), custom.checked_name(format)
    if name in _FORMATS:
        raise UsageError(f"{name!r} is a built-in format. Give {cls.__name__} another name.")
    if extra := sorted(options.keys() - {"max_record_bytes"}):
        raise UsageError(f"{extra[0]}= is no option here. Give it to {cls.__name__}(...) itself.")
    return name, options | {custom.ATTRIBUTES: attributes.attributes_of(format)}, cls


def create(name: str, options: Mapping[str, Any], plugin: type[Format] | None = None) -> BaseFormat:
    """The format called `name`, with these options. Raises `UsageError` if any is wrong.

    `plugin` is the class of a custom format. An installed one needs none.
    """
    if name not in _FORMATS:
        return _create_custom(name, options, plugin)
    cls = _class_of(name)
    known = {option.name: option.type for option in fields(cls)}
    if unknown := sorted(options.keys() - known.keys()):
        offered = f"Its options are {', '.join(known)}." if known else "It has none."
        raise UsageError(f"The {name} format has no option {unknown[0]!r}. {offered}")
    return cls(**{key: _check_option(key, value, known[key]) for key, value in options.items()})


def _create_custom(
    name: str, options: Mapping[str, Any], plugin: type[Format] | None
) -> BaseFormat:
    from shardstream.formats import custom

    if not (plugin or custom.ATTRIBUTES in options or name in names()):
        hint = f" A .{name} file is {_BY_EXTENSION[name]!r}." if name in _BY_EXTENSION else ""
        raise UsageError(
            f"There is no format {name!r}. The formats are {', '.join(names())}.{hint}"
        )
    _check_option("max_record_bytes", options.get("max_record_bytes", 1), int)
    return custom.create(name, options, plugin)


def _check_option(name: str, value: Any, annotation: Any) -> Any:
    """Returns an option's value as a plain Python value, or raises `UsageError` for a wrong type.

    `annotation` is a key of `_OPTION_TYPES`, perhaps with `| None`. It may also be `Any`, for an
    option that the format checks by itself.
    """
    kind, *others = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    if kind is Any or (value is None and NoneType in others):
        return value
    plain = value.item() if isinstance(value, np.generic) else value
    if kind == Sequence[str]:
        items = [plain] if isinstance(plain, str) else plain
        if isinstance(items, list | tuple | set) and all(isinstance(item, str) for item in items):
            return tuple(sorted(items) if isinstance(items, set) else items)
    elif type(plain) is kind and (kind is not int or 0 <= plain < 1 << 63):
        return plain
    raise UsageError(f"{name}= must be {_OPTION_TYPES[kind]}, not {value!r}.")


def detect(file_name: str, head: bytes) -> str | None:
    """The name of a file's format, from its name and its first plain bytes, or None if unknown.

    A signature outweighs the file's name, and the name outweighs merely looking like text. An empty
    file with no known extension also gives None: it has no records, so it suits any corpus.
    """
    found = by_content(head)
    return (by_name(file_name) or found) if found in ("text", None) else found


def by_name(file_name: str) -> str | None:
    """The format that a file's extension stands for, or None.

    `file_name` has no compression suffix. A shard number may follow the extension, as in
    "train.tfrecord-00001-of-00010".
    """
    match = _EXTENSION.search(file_name.lower())
    return (_BY_EXTENSION.get(match[1]) if match else None) or _installed_by_name(file_name)


def _installed_by_name(file_name: str) -> str | None:
    """The installed format that declares a file's extension, or None. Raises if several do."""
    if "." not in file_name or not (installed := plugins.installed_names()):
        return None
    from shardstream.formats.custom import has_extension

    found = [name for name in installed if has_extension(file_name, _installed_extensions(name))]
    if len(found) > 1:
        raise UsageError(
            f"{file_name} has an extension of the formats {' and '.join(found)}. Choose with "
            "format= (--format in a command)."
        )
    return found[0] if found else None


def _installed_extensions(name: str) -> list[str]:
    """An installed format's extensions. A faulty one has none, so that the others still work."""
    from shardstream.formats.custom import extensions_of

    try:
        if name in _FORMATS:
            raise UsageError(f"An installed format has the built-in name {name!r}. Rename it.")
        extensions = extensions_of(plugins.load(name))
    except UsageError as error:
        warnings.warn(f"{error} Its files are not recognised.", ShardstreamWarning, stacklevel=1)
        return []
    for taken in sorted(_BY_EXTENSION.keys() & extensions):
        warnings.warn(
            f"The format {name!r} declares .{taken}, which stays with the built-in format "
            f"{_BY_EXTENSION[taken]!r}. Take it out of `extensions`, and open such files with "
            f"format={name!r}.",
            ShardstreamWarning,
            stacklevel=1,
        )
    return extensions


def by_content(head: bytes) -> str | None:
    """The format whose signature begins `head`; else "text" if it looks like text; else None."""
    if not head:
        return None
    if head.startswith(_PARQUET_SIGNATURE):
        return "parquet"
    if head.startswith(b"ARROW1\0\0"):
        return "arrow"
    sample = head[:4096]
    controls = len(sample) - len(sample.translate(None, _CONTROLS))
    if controls:  # Every signature has control bytes, so ordinary text imports no other format.
        for name in _WITH_SIGNATURE:
            if _class_of(name).recognises(head):
                return name
    plain = b"\0" not in sample and controls <= len(sample) // 32
    return "text" if plain or sample.startswith(_UTF16_MARKS) else None


def _class_of(name: str) -> type[BaseFormat]:
    cls: type[BaseFormat] = getattr(import_module(f"{__name__}.{name}"), _FORMATS[name][0])
    return cls
