"""The formats, by name, and how a file's format is told. Each is imported when first used."""

import re
from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from typing import Any

from shardstream.errors import UsageError
from shardstream.formats.base import Format
from shardstream.formats.options import checked

# Each format's class, in the module of its name, and the extensions that it goes by.
_FORMATS = {
    "text": ("Text", "txt text"),
    "jsonl": ("JsonLines", "jsonl json ndjson jsonlines ldjson jl"),
    "tfrecord": ("TFRecord", "tfrecord tfrecords tfrec record records"),
    "npy": ("Npy", "npy"),
    "bin": ("Bin", "bin"),
    "csv": ("Csv", "csv tsv tab"),
    "msgpack": ("MessagePack", "msgpack mpk mp msg"),
    "parquet": ("Parquet", "parquet parq pq"),
    "tar": ("Tar", "tar tgz tzst"),
    "files": ("Files", ""),
}
NAMES = tuple(_FORMATS)

_BY_EXTENSION = {ending: name for name, (_, known) in _FORMATS.items() for ending in known.split()}
_EXTENSION = re.compile(r"(?:\.|_(?=tfrec))([a-z]+)(?:[-_.]\d+(?:-of-\d+)?)?$")
_SIGNED = ("npy", "tfrecord", "tar")
_PARQUET = b"PAR1\x15"  # Known here, so that telling a file's format does not need pyarrow.
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_CONTROLS = bytes(set(range(32)) - set(b"\b\t\n\v\f\r\x1b"))


def create(name: str, options: Mapping[str, Any]) -> Format:
    if name not in _FORMATS:
        hint = f" A .{name} file is {_BY_EXTENSION[name]!r}." if name in _BY_EXTENSION else ""
        raise UsageError(f"There is no format {name!r}. The formats are {', '.join(NAMES)}.{hint}")
    kind = _class_of(name)
    known = {option.name: option.type for option in fields(kind)}
    if unknown := sorted(options.keys() - known.keys()):
        offered = f"Its options are {', '.join(known)}." if known else "It has none."
        raise UsageError(f"The {name} format has no option {unknown[0]!r}. {offered}")
    return kind(**{key: checked(key, value, known[key]) for key, value in options.items()})


def detect(file_name: str, head: bytes) -> str | None:
    """The format of a file that begins with the plain bytes `head`.

    A signature outweighs the name, and the name outweighs merely looking like text. An empty file
    whose name says nothing gives None: it has no records, so it suits any corpus.
    """
    seen = by_content(head)
    return (by_name(file_name) or seen) if seen in ("text", None) else seen


def by_name(file_name: str) -> str | None:
    """What a name, less its compression suffix, says. A shard number may follow the extension."""
    match = _EXTENSION.search(file_name.lower())
    return _BY_EXTENSION.get(match[1]) if match else None


def by_content(head: bytes) -> str | None:
    """The format whose signature this is; else "text" for text in any encoding; else None."""
    if not head:
        return None
    if head.startswith(_PARQUET):
        return "parquet"
    sample = head[:4096]
    controls = len(sample) - len(sample.translate(None, _CONTROLS))
    if controls:  # Every signature has some, so ordinary text imports no other format.
        for name in _SIGNED:
            if _class_of(name).recognises(head):
                return name
    plain = b"\0" not in sample and controls <= len(sample) // 32
    return "text" if plain or sample.startswith(_UTF16_MARKS) else None


def _class_of(name: str) -> type[Format]:
    kind: type[Format] = getattr(import_module(f"{__name__}.{name}"), _FORMATS[name][0])
    return kind
