"""What their paths say about a corpus's files: each one's split and its Hive partition values.

Labels are not part of a corpus's digest, since they change neither its records' number nor their
order. A manifest stores each column of labels as its distinct values, and a code for each file.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

UNLIKE_FIELDS = "unlike_fields"
"""The one kind of doubt that comes from the files' contents."""
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_DECIMAL = re.compile(r"-?0*[0-9]{1,10}")
_HEXADECIMAL = re.compile(r"0[xX][0-9a-fA-F]{1,8}")


class Doubt(NamedTuple):
    """A sign that the files are not the corpus that the user means. It becomes a warning."""

    kind: str
    """The name by which the user settles it."""
    message: str
    """The cause and a remedy, with no full stop: the option that settles it is added."""


class Labels(NamedTuple):
    """The labels of every file of a corpus, in corpus order, and the doubts about those files."""

    splits: Sequence[str | None]
    partitions: dict[str, list[Any]]
    """Each partition column, with a value for each file. Its values are all int or all str, or
    None.
    """
    doubts: Sequence[Doubt] = ()

    def take(self, numbers: Sequence[int]) -> "Labels":
        """The labels of the files with these numbers."""
        partitions = {name: [its[n] for n in numbers] for name, its in self.partitions.items()}
        return Labels([self.splits[n] for n in numbers], partitions, self.doubts)


def partition_of(path: str) -> dict[str, str | None]:
    """The keys and values of the `key=value` folders in a relative path."""
    values: dict[str, str | None] = {}
    for folder in path.split("/")[:-1] if "=" in path else ():
        key, equals, value = folder.partition("=")
        if key and equals:
            value = unquote(value, errors="surrogateescape")
            values.setdefault(unquote(key), None if value == NULL_PARTITION else value)
    return values


def partition_folders(partitions: dict[str, list[Any]]) -> list[str]:
    """For each file, the `key=value/` folders that give it its values in these columns."""

    def folder(name: str, value: Any) -> str:
        text = NULL_PARTITION if value is None else quote(str(value), "", errors="surrogateescape")
        return f"{quote(name, '')}={text}/"

    return ["".join(map(folder, partitions, row)) for row in zip(*partitions.values(), strict=True)]


def typed_partitions(
    files: Sequence[dict[str, str | None]], as_text: Collection[str]
) -> dict[str, list[Any]]:
    """Turns each file's `partition_of` into columns, which are of integers where pyarrow's are."""
    columns: dict[str, list[Any]] = {}
    for name in dict.fromkeys(name for values in files for name in values):
        texts = [values.get(name) for values in files]
        numbers = {text: _int32(text) for text in set(texts) if text is not None}
        textual = name in as_text or None in numbers.values()
        columns[name] = texts if textual else [numbers.get(text or "") for text in texts]
    return columns


def _int32(text: str) -> int | None:
    """The int32 that pyarrow reads in `text`, or None. It takes hexadecimal as the 32 bits."""
    if _HEXADECIMAL.fullmatch(text):
        return (int(text, 16) + 2**31) % 2**32 - 2**31
    return int(text) if _DECIMAL.fullmatch(text) and -(2**31) <= int(text) < 2**31 else None
