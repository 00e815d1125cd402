"""JSON Lines, or a file that holds one JSON array. An element equals what `json.loads` gives.

A file's context is whether it is an array.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from shardstream.blocks.columns import Block, Strings
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Spec
from shardstream.errors import BadFileError, UsageError
from shardstream.formats import lines, trees
from shardstream.formats.base import Context, Header, Records, Scan
from shardstream.formats.tree_columns import decode_trees

_SPACE = b" \t\r\n"
_NAMED_JSON = re.compile(r"\.json([-_.]\d+(-of-\d+)?)?$", re.IGNORECASE)
_GOES_ON = re.compile(rb'[^\n]*[{\[,][ \t\r]*\n[ \t"]')


@dataclass(frozen=True)
class JsonLines(trees.TreeFormat):
    name: ClassVar[str] = "jsonl"
    textual: ClassVar[bool] = True

    max_depth: int = 256
    """How many lists and objects may lie within one another."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_depth < 1:
            raise UsageError(f"max_depth must be a positive integer, not {self.max_depth!r}.")

    def header(self, head: bytes, name: str) -> Header:
        start = lines.text_start(head)
        text = head[start:].lstrip(_SPACE)
        if text.startswith(b"[") and self._is_one_array(text, name):
            items = text[1:].lstrip(_SPACE)
            if not items:
                raise BadFileError("its array is never closed: the file is cut short.")
            empty = items.rstrip(_SPACE) == b"]"
            return Header(len(head) if empty else len(head) - len(items), True)
        lines.check_line_ends(head)
        if text.startswith(b"{") and _GOES_ON.match(text):
            raise BadFileError(
                "it holds a JSON object that is spread over several lines. Save it with one record "
                "on each line (jq -c does that), or as one array of records."
            )
        return Header(start, False)

    def _is_one_array(self, text: bytes, name: str) -> bool:
        """Lines may be arrays too, and JSON Lines may be named .json."""
        first, _, rest = text.partition(b"\n")
        if not _NAMED_JSON.search(name):
            return first.rstrip(_SPACE) == b"[" or bool(_GOES_ON.match(text))
        return not rest.strip(_SPACE) or bool(self.scan(memoryview(first), False, True).bad)

    def resync(self, data: memoryview, context: Context) -> int | None:
        return None if context else lines.next_line(data)

    def scan(self, data: memoryview, context: Context, final: bool) -> Scan:
        return self._scan("json array" if context else "json lines", data, final, self.max_depth)

    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        return decode_trees("json lines", records, spec, destination, native=True, load=_load)


def _load(values: Strings) -> list[Any]:
    """Each of the values is followed by a comma."""
    try:
        loaded: list[Any] = json.loads(f"[{str(values.data[:-1].data, 'utf-8')}]")
    except RecursionError:
        raise BadFileError(
            "a record is nested deeper than Python allows. Raise sys.setrecursionlimit, or leave "
            "the field out with fields=."
        ) from None
    return loaded
