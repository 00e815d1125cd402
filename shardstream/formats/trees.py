"""Formats whose records the core parses into trees of values.

The survey says what was seen at each path, and the spec follows from the survey. A field that no
column can hold without loss is of dtype `object`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.spec import Field, Lengths, Spec
from shardstream.errors import BadFileError
from shardstream.formats.base import Bad, RecordFormat, Scan, Survey

DTYPES: dict[str, "np.dtype[Any] | type"] = {
    "BOOL": np.dtype(np.bool_),
    "INT64": np.dtype(np.int64),
    "FLOAT64": np.dtype(np.float64),
    "FLOAT32": np.dtype(np.float32),
    "TEXT": str,
    "BYTES": bytes,
    "OTHER": object,
}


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
