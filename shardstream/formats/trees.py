"""Formats whose records the core parses into trees of values, and gathers into columns.

The survey says what was seen at each path, the spec follows from the survey, and the columns from
the spec. A field that no column can hold without loss is of dtype `object`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Block, Dense, Lists, Nullable, Objects, Strings, Struct
from shardstream.blocks.spec import Field, Lengths, Spec
from shardstream.errors import BadFileError
from shardstream.formats.base import Bad, RecordFormat, Records, Scan, Survey

DTYPES: dict[str, "np.dtype[Any] | type"] = {
    "BOOL": np.dtype(np.bool_),
    "INT64": np.dtype(np.int64),
    "FLOAT64": np.dtype(np.float64),
    "FLOAT32": np.dtype(np.float32),
    "TEXT": str,
    "BYTES": bytes,
    "OTHER": object,
}
_KINDS = {dtype: kind for kind, dtype in DTYPES.items()}

Load: TypeAlias = Callable[[Strings], list[Any]]
"""Makes the values of an `object` field from their bytes."""


@dataclass
class Seen:
    """What the records held at one path. The items of its lists are its child `None`."""

    kinds: set[str] = field(default_factory=set)
    count: int = 0
    lengths: Lengths | None = None
    children: dict[str | None, "Seen"] = field(default_factory=dict)

    @classmethod
    def of(cls, surveys: Iterable[Survey]) -> "Seen":
        root = cls()
        for survey in surveys:
            nodes: list[Seen] = []
            for parent, name, kinds, count, shortest, longest, total, histogram in survey:
                node = nodes[parent].children.setdefault(name, cls()) if nodes else root
                nodes.append(node)
                node.kinds.update(kinds)
                node.count += count
                if histogram:
                    node._measure(shortest, longest, total, histogram)
        # The core's limits, for the whole. Once passed they stay so, however surveys are grouped.
        for child in root.children.values():
            child._limit(child._paths_below() > _core.MOST_PATHS)
        root._limit(len(root.children) > _core.MOST_FIELDS)
        return root

    def _measure(self, shortest: int, longest: int, total: int, histogram: Iterable[int]) -> None:
        if old := self.lengths:
            shortest, longest = min(shortest, old.shortest), max(longest, old.longest)
            total += old.total
            histogram = map(sum, zip_longest(histogram, old.histogram, fillvalue=0))
        self.lengths = Lengths(shortest, longest, total, tuple(histogram))

    def _paths_below(self) -> int:
        return sum(1 + child._paths_below() for child in self.children.values())

    def _limit(self, passed: bool) -> None:
        if passed or "OTHER" in self.kinds:
            self.kinds.add("OTHER")
            self.children.clear()

    def survey(self) -> Survey:
        """A row for each path, as the core gives them."""
        nodes: list[tuple[int, str | None, Seen]] = [(0, None, self)]
        rows = []
        for index, (parent, name, node) in enumerate(nodes):
            nodes += ((index, *child) for child in node.children.items())
            lengths = node.lengths or Lengths(0, 0, 0, ())
            spread = lengths.shortest, lengths.longest, lengths.total, list(lengths.histogram)
            rows.append([parent, name, sorted(node.kinds), node.count, *spread])
        return rows

    @property
    def kind(self) -> str:
        """The one kind that holds every value but null. It is "NULL" if there are no others."""
        kinds = self.kinds - {"NULL"}
        if kinds == {"INT64", "FLOAT64"}:
            return "FLOAT64"
        kinds.discard("INEXACT")
        return "OTHER" if len(kinds) > 1 else next(iter(kinds), "NULL")

    @property
    def length(self) -> int | None:
        """The length of every list, if they have one."""
        assert self.lengths
        return self.lengths.longest if self.lengths.shortest == self.lengths.longest else None

    def axes(self) -> tuple[list["Seen"], "Seen"]:
        """The lists within lists that begin here, and their innermost items."""
        if self.kind != "LIST":
            return [], self
        items = self.children.get(None, Seen())
        if "NULL" in items.kinds:
            return [self], Seen({"OTHER"})
        inner, leaf = items.axes()
        return [self, *inner], leaf

    def fields(self) -> Iterator[tuple[str, "Seen", bool]]:
        """Each name in these maps, what it held, and whether it is null or absent anywhere."""
        for name, child in self.children.items():
            if name is not None:
                yield name, child, child.count < self.count or "NULL" in child.kinds


def shape_of(axes: list[Seen], nullable: bool) -> tuple[int | None, ...]:
    """Where a field is missing, a first axis of fixed length would have to be filled."""
    return tuple(None if nullable and axis is axes[0] else axis.length for axis in axes)


def spec_of(seen: Seen, nullable: bool) -> Spec:
    if seen.kind == "MAP" and not nullable:
        return {name: spec_of(child, missing) for name, child, missing in seen.fields()}
    axes, leaf = seen.axes()
    dtype = DTYPES.get(leaf.kind, object)
    if dtype is object:
        return Field(object, nullable=nullable)
    return Field(dtype, shape_of(axes, nullable), nullable, seen.lengths)


@dataclass(frozen=True)
class TreeFormat(RecordFormat):
    def merge(self, surveys: Sequence[Survey]) -> Survey:
        return Seen.of(surveys).survey()

    def spec(self, survey: Survey) -> Spec:
        seen = Seen.of([survey])
        return spec_of(seen, "NULL" in seen.kinds) if seen.count else {}

    def _scan(self, dialect: str, data: memoryview, final: bool, max_depth: int = 0) -> Scan:
        starts, consumed, rows, refused, fault = _core.scan(
            dialect, data, final, self.max_record_bytes, max_depth
        )
        if fault:
            raise BadFileError(f"{fault}.")
        bad = [
            Bad(offset, f"{reason}." if within < 0 else f"{reason}, at byte {within} of it.")
            for offset, reason, within in refused
        ]
        return Scan(np.frombuffer(starts, np.int64), consumed, self.merge([rows]), bad)


def decode(
    dialect: str, records: Records, spec: Spec, *, native: bool, load: Load = Strings.elements
) -> Block:
    """`native` numbers are Python's."""
    places = records.which, records.starts, records.stops
    try:
        filled = iter(_core.decode(dialect, tuple(records.buffers), *places, tuple(_plan(spec))))
    except ValueError as error:
        raise BadFileError(f"a record is not as it was when it was indexed: {error}.") from None
    return _Assembler(filled, native, load).block(spec, len(records.starts))


class _Assembler(NamedTuple):
    """Makes blocks of the columns that the core filled, taking them in the plan's order."""

    filled: Iterator[Any]
    native: bool
    load: Load

    def block(self, spec: Spec, count: int) -> Block:
        column = next(self.filled)
        if isinstance(spec, dict):
            return Struct({name: self.block(child, count) for name, child in spec.items()}, count)
        assert isinstance(spec, Field)
        values = self._array(spec.dtype, spec.shape, column, count)
        return Nullable(values, np.frombuffer(column[2], np.uint8)) if spec.nullable else values

    def _array(self, dtype: Any, shape: tuple[int | None, ...], column: Any, count: int) -> Block:
        if not shape and isinstance(dtype, np.dtype):
            return Dense(np.frombuffer(column[0], dtype), self.native)
        offsets = np.frombuffer(column[1], np.int64)
        if not shape:
            strings = Strings(np.frombuffer(column[0], np.uint8), offsets, dtype is str)
            return Objects(self.load(strings), opaque=True) if dtype is object else strings
        if (length := shape[0]) is None:
            items = self._array(dtype, shape[1:], next(self.filled), int(offsets[-1]))
            return Lists(items, offsets)
        items = self._array(dtype, shape[1:], next(self.filled), count * length)
        if isinstance(items, Dense):
            return Dense(items.array.reshape(count, length, *items.array.shape[1:]), self.native)
        return Lists(items, np.arange(count + 1) * length)


def _plan(spec: Spec, name: str | None = None) -> Iterator[tuple[str | None, str, bool, int, int]]:
    """The columns that the core is to fill, each before its children."""
    if isinstance(spec, dict):
        yield name, "MAP", False, -1, len(spec)
        for key, child in spec.items():
            yield from _plan(child, key)
        return
    assert isinstance(spec, Field)
    nullable = spec.nullable
    for length in spec.shape:
        yield name, "LIST", nullable, -1 if length is None else length, 1
        name, nullable = None, False
    yield name, _KINDS[spec.dtype], nullable, -1, 0
