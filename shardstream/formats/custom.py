"""Custom formats: a user's `ss.Format`, made into a `RecordFormat` that checks what it returns.

The user's code is only ever given copies of bytes, so nothing that it keeps can refer to a mapping.
"""

import re
import reprlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from shardstream import plugins
from shardstream.blocks.columns import Block, Indices, Objects, Struct
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.ownership import copy_value
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError, UnknownFieldError, UsageError
from shardstream.formats.attributes import attributes_of, restore
from shardstream.formats.interface import (
    HEAD_BYTES,
    BadRecord,
    Context,
    Header,
    RecordFormat,
    Records,
    Scan,
    Survey,
)
from shardstream.plugins import Format

ATTRIBUTES = "__attributes__"
"""The option under which a manifest stores the instance's attributes."""


@dataclass(frozen=True, kw_only=True)
class Custom(RecordFormat):
    """The records that a user's `starts` finds, each given as what the user's `decode` makes of it.

    The user's class is looked for only when it is needed, so a manifest loads without it. A survey
    says whether the scan decoded every record.
    """

    surveyed = False
    exact_stops = True

    name: str  # type: ignore[misc]
    attributes: Mapping[str, str]
    given: type[Format] | None = None
    """The class that `format=` gave. Without one, it is the installed format of this name."""
    decodes_all: bool = False
    """Whether a scan decodes every record, as skipping the bad ones needs, or each file's last."""

    @cached_property
    def instance(self) -> Format:
        """The user's format. It is our own copy, so later changes to theirs do not reach it."""
        if self.given is None and self.name not in plugins.installed_names():
            raise UsageError(
                f"The corpus was indexed with the format {self.name!r}, which is not installed. "
                "Install its package, or give format= an instance of its class."
            )
        return restore(self.given or plugins.load(self.name), self.attributes)

    @property
    def plugin(self) -> type[Format]:
        return type(self.instance)

    @property
    def version(self) -> int:  # type: ignore[override]
        return self.instance.version

    @property
    def stored_options(self) -> dict[str, Any]:
        return {"max_record_bytes": self.max_record_bytes, ATTRIBUTES: dict(self.attributes)}

    def for_skipping(self) -> "Custom":
        return replace(self, decodes_all=True)

    def checked_all(self, survey: Survey) -> bool:
        return bool(survey)

    def read_header(self, read: Callable[[int, int], memoryview], name: str) -> Header:
        """The header ends at the first start, so more is read until there is one."""
        size = HEAD_BYTES
        while not len(starts := self._starts(head := bytes(read(0, size)))) and len(head) == size:
            if size > self.max_record_bytes:
                raise BadFileError(
                    f"{self._method('starts')} finds no record in its first {size:,} bytes. Check "
                    "format=. If its header is that long, raise max_record_bytes=."
                )
            size = min(4 * size, self.max_record_bytes + 1)
        return Header(int(starts[0]) if len(starts) else 0)

    def scan(self, data: memoryview, context: Context, final: bool) -> Scan:
        """Takes the records up to the last start. That one is whole only at the end of the file."""
        text = bytes(data)
        starts = self._starts(text)
        if not len(starts):
            reason = f"{self._method('starts')} finds no record from here to the end of the file"
            bad = [BadRecord(0, reason)] if final and text else []
            return Scan(starts, len(text) * final, self.decodes_all, bad)
        if starts[0]:
            raise BadFileError(
                f"{self._method('starts')} was given data that begins at one of its own starts, "
                f"and put the first at {starts[0]:,} and not 0. It is called on parts of a file, "
                "so it must know a header by its content, and not by its place."
            )
        bounds = np.append(starts, len(text)) if final else starts
        count, refused = len(bounds) - 1, {}
        for number in range(0 if self.decodes_all else count - final, count):
            start, stop = bounds[number : number + 2].tolist()
            try:
                self.instance.decode(text[start:stop])
            except Exception as error:
                refused[number] = BadRecord(start, self._raised("decode", error))
        good = np.delete(bounds[:-1], list(refused))
        return Scan(good, int(bounds[-1]), self.decodes_all, list(refused.values()))

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        return all(surveys)

    def spec(self, survey: Survey) -> Spec:
        return Field(object)

    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        """Calls the user's `decode` on each record. The reader finds which one a failure is in."""
        decode, buffers = self.instance.decode, records.buffers
        spans = zip(*(column.tolist() for column in records[2:]), strict=True)
        try:
            # Each is copied at once, as the next call may fill the same list or array again.
            elements = [copy_value(decode(bytes(buffers[i][a:b]))) for i, a, b in spans]
        except Exception as error:
            advice = 'on_bad="skip" (--on-bad skip in a command) leaves bad records out.'
            raise ValueError(f"{self._raised('decode', error)}. {advice}") from error
        if not isinstance(spec, dict):
            return Objects(elements)
        columns = {name: _column(elements, name, leaf) for name, leaf in spec.items()}
        return Struct(columns, len(elements))

    def _starts(self, data: bytes) -> Indices:
        """What the user's `starts` finds, once it is known to be ascending offsets in `data`."""
        method = self.instance.starts
        try:
            found = method(data) if data else ()
            starts = np.asarray(list(found) if hasattr(found, "__next__") else found)
        except Exception as error:
            raise BadFileError(
                f"{self._raised('starts', error)}. Its data may end anywhere, even inside a record."
            ) from error
        if starts.ndim != 1 or (starts.size and starts.dtype.kind not in "iu"):
            problem = reprlib.repr(found)
        elif len(outside := starts[(starts < 0) | (starts > len(data))]):
            problem = f"{outside[0]:,} for {len(data):,} bytes"
        elif len(falls := np.flatnonzero(starts[1:] <= starts[:-1])):
            problem = f"{starts[falls[0] + 1]:,} after {starts[falls[0]]:,}"
        else:  # A start at the very end, as after a last line feed, begins nothing yet.
            return starts[starts < len(data)].astype(np.int64)
        raise BadFileError(
            f"{self._method('starts')} must give ascending offsets within its data, as whole "
            f"numbers, and gave {problem}."
        )

    def _method(self, name: str) -> str:
        return f"{self.plugin.__name__}.{name}"

    def _raised(self, method: str, error: Exception) -> str:
        """Describes an error of the user's code, with the line of their method that raised it."""
        code = getattr(getattr(self.instance, method), "__code__", None)
        frames = traceback.walk_tb(error.__traceback__)
        line = next((f", at line {line}," for frame, line in frames if frame.f_code is code), "")
        return f"{self._method(method)}{line} raised {type(error).__name__}: {error}".rstrip(".: ")


def create(name: str, options: Mapping[str, Any], given: type[Format] | None) -> Custom:
    """The custom format `name`, from stored attributes or else from its constructor's arguments."""
    arguments = dict(options)
    limit = arguments.pop("max_record_bytes", Custom.max_record_bytes)
    attributes = arguments.pop(ATTRIBUTES, None)
    if arguments or attributes is None:
        given = given or plugins.load(name)
        try:
            instance = given(**arguments)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The {name} format cannot be made with {arguments}: {error}"
            ) from error
        checked_name(instance)
        attributes = attributes_of(instance)
    return Custom(name=name, attributes=attributes, given=given, max_record_bytes=limit)


def checked_name(instance: Format) -> str:
    """The format's name in lower case, after checking all that its class declares."""
    cls, name = type(instance).__name__, getattr(instance, "name", None)
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.+-]*", name)):
        raise UsageError(f'{cls} needs a name of one word, as in name = "{cls.lower()}".')
    if type(instance.version) is not int or not 0 <= instance.version < 1 << 63:
        raise UsageError(f"{cls}.version must be a whole number, not {instance.version!r}.")
    if extensions_of(instance) != extensions_of(type(instance)):
        raise UsageError(f"{cls}.extensions must be set on the class, and not on an instance.")
    return name.lower()


def extensions_of(format: Format | type[Format]) -> list[str]:
    """The format's extensions, in lower case and without their first dot."""
    declared: Any = format.extensions
    listed = [declared] if isinstance(declared, str) else declared
    if not (isinstance(listed, list | tuple | set) and all(isinstance(e, str) for e in listed)):
        raise UsageError(f"The extensions of {format.name} must be strings, not {declared!r}.")
    return [extension.lower().removeprefix(".") for extension in listed]


def has_extension(file_name: str, extensions: Sequence[str]) -> bool:
    """Whether a name without its compression suffix ends in one. A shard number may follow."""
    pattern = rf"\.({'|'.join(map(re.escape, extensions))})([-_.]\d+(-of-\d+)?)?$"
    return bool(extensions and re.search(pattern, file_name.lower()))


def _column(elements: list[Any], name: Any, leaf: Spec) -> Block:
    """One field of each element. Only a nullable field may be absent."""
    optional = isinstance(leaf, Field) and leaf.nullable
    for element in elements:
        if not isinstance(element, Mapping):
            raise ValueError(f"fields= needs dicts, and this is a {type(element).__name__}.")
        if name not in element and not optional:
            lacking = UnknownFieldError.among(name, element)
            raise ValueError(f"{lacking} If only some records have it, give it in defaults=.")
    return Objects([element.get(name) for element in elements])
