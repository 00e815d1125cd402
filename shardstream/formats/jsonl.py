"""The JSON format: JSON Lines, objects end to end, one array, or an array within an object."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Block, Strings
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Spec
from shardstream.errors import BadFileError, UsageError
from shardstream.formats import lines, trees
from shardstream.formats.interface import (
    HEAD_BYTES,
    BadRecord,
    Context,
    Header,
    Records,
    Scan,
    Survey,
    later_option,
    warn,
)
from shardstream.formats.json_wrapper import TOP_ARRAY, Walk, WalkState, brackets
from shardstream.formats.tree_columns import decode_trees

# A file's layout, which is stored as its context, and the core's dialect for it.
_LINES, _ARRAY, _END_TO_END, _WRAPPED = False, True, "end to end", "wrapped"
_DIALECTS = {_LINES: "json lines", _ARRAY: "json array", _END_TO_END: "json values"}

_WHOLE = "."
_SAMPLE_BYTES = 8 << 10
_SPACE = b" \t\r\n"
_NAMED_JSON = re.compile(r"\.json([-_.]\d+(-of-\d+)?)?$", re.IGNORECASE)
_MULTILINE_VALUE = re.compile(rb'[^\n]*[{\[,][ \t\r]*\n[ \t"]')
_INDENTED_OBJECT = re.compile(rb'\n\{\r?\n[ \t]*"')
_BETWEEN_OBJECTS = re.compile(rb"\}[ \t\r\n]*+\{")
_LINE_BREAK = re.compile(rb"[\r\n][ \t\r\n]*|(?:\xef\xbb\xbf\s*)++\Z")


@dataclass(frozen=True)
class JsonLines(trees.TreeFormat):
    """Each top-level value, or each item of the array, is a record: what `json.loads` gives."""

    name = "jsonl"
    version = 2
    textual = True
    long_record_advice = (
        f'If it wraps the records, give the key of their array as record_path=, or "{TOP_ARRAY}" '
        "if it is that array."
    )

    max_depth: int = 256
    """How many lists and objects may lie within one another."""
    record_path: str | None = later_option(None)
    """The dotted keys that lead to the array of records. "[]" is a top-level array, and "." makes
    each top-level value a record. By default those two are told apart by the file's start.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_depth < 1:
            raise UsageError(f"max_depth must be a positive integer, not {self.max_depth!r}.")
        if self.record_path == "":
            raise UsageError('record_path= must be keys such as "result.items", or "[]" or ".".')

    def header(self, head: bytes, name: str) -> Header:
        """Tells the file's layout, and where its first record may begin."""
        start = lines.text_start(head)
        if self.record_path not in (None, _WHOLE):
            return Header(start, _WRAPPED)
        text = head[start:].lstrip(_SPACE)
        end_to_end = self._is_end_to_end(text, whole=len(head) < HEAD_BYTES)
        may_be_array = text.startswith(b"[") and not self.record_path
        if may_be_array and (end_to_end or self._is_one_array(text, name)):
            items = text[1:].lstrip(_SPACE)
            if not items:
                raise BadFileError("its array is never closed: the file is cut short.")
            empty = items.rstrip(_SPACE) == b"]"
            return Header(len(head) if empty else len(head) - len(items), _ARRAY)
        if end_to_end:
            return Header(start, _END_TO_END)
        lines.check_line_ends(head)
        return Header(start, _LINES)

    def _is_end_to_end(self, text: bytes, whole: bool) -> bool:
        """Whether a file's values ignore its lines: its start is bad as lines, and good as values.

        Lines are preferred, since a bad line costs only itself. `whole` says that `text` is all.
        """
        if not text.startswith((b"{", b"[")):
            return False
        stop = text.find(b"\n", _SAMPLE_BYTES) + 1 or (not whole and text.rfind(b"\n") + 1)
        sample = text[: stop or None]
        if not self._try(_LINES, sample, True)[1]:
            return False
        if _MULTILINE_VALUE.match(sample) or _INDENTED_OBJECT.search(sample):
            return True  # Even if it is damaged: its inner lines must not pass for records.
        good, bad = self._try(_END_TO_END, text, whole)
        if b"\n" in sample.rstrip():
            return not bad
        return good and bool(_BETWEEN_OBJECTS.search(sample))  # They all share one line.

    def _try(self, layout: Context, text: bytes, final: bool) -> tuple[bool, bool]:
        """Whether `text` has any good records in this layout, and any bad ones."""
        starts, _, _, bad, *_ = _core.scan(
            _DIALECTS[layout], text, final, len(text), self.max_depth
        )
        return bool(np.frombuffer(starts, np.int64).size), bool(bad)

    def _is_one_array(self, text: bytes, name: str) -> bool:
        """Whether a file that begins with "[" is one array, and not lines that are each an array.

        The name cannot settle this alone, since JSON Lines files are often named .json.
        """
        first, _, rest = text.partition(b"\n")
        if not _NAMED_JSON.search(name):
            return first.rstrip(_SPACE) == b"[" or bool(_MULTILINE_VALUE.match(text))
        return not rest.strip(_SPACE) or self._try(_LINES, first, True)[1]

    def resync(self, data: memoryview, context: Context) -> int | None:
        if context == _END_TO_END and (found := _BETWEEN_OBJECTS.search(data)):
            return found.end() - 1
        return lines.next_line(data) if context == _LINES else None

    def scan(self, data: memoryview, context: Context, final: bool) -> Scan:
        if context == _WRAPPED:
            context = WalkState()
        if isinstance(context, WalkState):
            return self._scan_wrapped(data, context, final)
        return self._scan(_DIALECTS[context or _LINES], data, final, self.max_depth)

    def _scan_wrapped(self, data: memoryview, state: WalkState, final: bool) -> Scan:
        """Scans the parts of `data` that are items of an array at `record_path`."""

        def scan_items(items: memoryview) -> Scan:
            return self._scan("json items", items, final, self.max_depth)

        assert self.record_path
        walk = Walk(self.record_path, data, state, scan_items)
        walk.run(final)
        starts = np.concatenate([np.empty(0, np.int64), *(s.starts + at for at, s in walk.scans)])
        bad = [BadRecord(at + offset, why) for at, scan in walk.scans for offset, why in scan.bad]
        survey = self.merge([scan.survey for _, scan in walk.scans])
        return Scan(starts, walk.at, survey, bad, resume=walk.state)

    def conclude(self, survey: Survey, context: Context) -> Survey:
        """Marks the arrays of objects in a file's only record, which may be the real records."""
        _, _, _, records, *_ = survey[0]
        if records != 1 or self.record_path or context == _ARRAY:
            return survey
        root = trees.SurveyNode.merged([survey])
        for _, array in _arrays(root):
            # The items of an array with too many different keys are not surveyed.
            if None not in array.children or "MAP" in array.children[None].kinds:
                array.kinds.add(trees.WRAPPED)
        return root.survey()

    def spec(self, survey: Survey) -> Spec:
        """The fields. Warns if a file's only record holds as many objects as there are records.

        That spares a corpus with a document in each file, or with one line in its last file.
        """
        root = trees.SurveyNode.merged([survey])
        sizes = {
            path: array.lengths.longest
            for path, array in _arrays(root)
            if trees.WRAPPED in array.kinds and array.lengths
        }
        odd_one_out = TOP_ARRAY in sizes and "MAP" in root.kinds
        if sizes and (odd_one_out or max(sizes.values()) >= max(root.count, 2)):
            largest = sorted(sizes, key=lambda path: -sizes[path])[:3]
            choices = [f"record_path={json.dumps(p)} ({sizes[p]:,} objects)" for p in largest]
            warn(
                "A file holds just one JSON value, which is read as one record, though it has an "
                f"array of objects. If those are the records, give {' or '.join(choices)}. To keep "
                f'each such file as one record, give record_path="{_WHOLE}".'
            )
        return super().spec(survey)

    def subset(self, context: Context, groups: Iterable[list[bytes]]) -> Iterator[bytes]:
        """Yields what follows the header in a file with only these groups of records' bytes."""
        if context == _LINES:
            yield from map(b"".join, groups)
        elif context == _END_TO_END:  # Only as lines are they sure to be told apart again.
            for group in groups:
                yield b"".join(_LINE_BREAK.sub(b"", value) + b"\n" for value in group)
        else:
            before, after = brackets(self.record_path) if self.record_path else (b"", b"]")
            for number, group in enumerate(groups):
                items = (item[: _core.skip_json(item, 0, False)[0]] for item in group)
                yield (b",\n" if number else before) + b",\n".join(items)
            yield after + b"\n"

    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        return decode_trees("json lines", records, spec, destination, native=True, load=_load)


def _arrays(node: trees.SurveyNode, *keys: str) -> Iterator[tuple[str, trees.SurveyNode]]:
    """Yields the `record_path` and the node of each array that has items and lies in no other."""
    if "LIST" in node.kinds and node.lengths and node.lengths.longest:
        yield ".".join(keys) if keys else TOP_ARRAY, node
    for key, child, _ in node.fields():
        yield from _arrays(child, *keys, key)


def _load(values: Strings) -> list[Any]:
    """Parses the JSON texts of an `object` field at once. The core put a comma after each."""
    try:
        loaded: list[Any] = json.loads(f"[{str(values.data[:-1].data, 'utf-8')}]")
    except RecursionError:
        raise BadFileError(
            "a record is nested deeper than Python allows. Raise sys.setrecursionlimit, or leave "
            "the field out with fields=."
        ) from None
    return loaded
