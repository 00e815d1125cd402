"""The survey and spec of the formats that the C core parses: text, JSON, MessagePack, TFRecord.

The core sees each record as a tree of maps, lists and scalars. The survey says which kinds of value
were found at each path in those trees, and the spec follows from that. A field that no typed column
can hold without loss gets the dtype `object`. Decoding is in `tree_columns.py`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.spec import Field, Lengths, Spec
from shardstream.errors import BadFileError
from shardstream.formats.interface import BadRecord, RecordFormat, Scan, Survey
from shardstream.formats.widening import lengths_of, merge_length_stats

# The dtype for each kind of value that the core reports, other than "MAP", "LIST" and "NULL".
DTYPES: dict[str, "np.dtype[Any] | type"] = {
    "BOOL": np.dtype(np.bool_),
    "INT64": np.dtype(np.int64),
    "FLOAT64": np.dtype(np.float64),
    "FLOAT32": np.dtype(np.float32),
    "TEXT": str,
    "BYTES": bytes,
    "OTHER": object,
}
WRAPPED = "WRAPPED"
"""Among a path's kinds, it marks a list of maps that lay in the only record of some file."""


@dataclass
class SurveyNode:
    """What the records held at one path: which kinds of value, how many, and how long.

    The children of a map are under their keys. The items of a list are the child `None`.
    """

    kinds: set[str] = field(default_factory=set)
    count: int = 0
    stats: list[list[Any]] = field(default_factory=list)
    """The length stats (see `widening.py`) from each survey that measured any."""
    children: dict[str | None, "SurveyNode"] = field(default_factory=dict)

    @classmethod
    def merged(cls, surveys: Iterable[Survey]) -> "SurveyNode":
        """Builds one tree from any number of stored surveys, and returns its root."""
        root = cls()
        for survey in surveys:
            nodes: list[SurveyNode] = []
            for parent, name, kinds, count, *stats in survey:
                node = nodes[parent].children.get(name) if nodes else root
                if node is None:
                    node = nodes[parent].children[name] = cls()
                nodes.append(node)
                node.kinds.update(kinds)
                node.count += count
                if stats[-1]:  # The histogram is empty if nothing here had a length.
                    node.stats.append(stats)
        # Apply the core's limits to the merged tree too. A node that has passed a limit stays
        # collapsed, so the result is the same however the surveys are grouped.
        for child in root.children.values():
            child._collapse_if(child._paths_below() > _core.MOST_PATHS)
        root._collapse_if(len(root.children) > _core.MOST_FIELDS)
        return root

    @cached_property
    def lengths(self) -> Lengths | None:
        """The lengths of the lists or strings at this path, if there were any."""
        return lengths_of(merge_length_stats(self.stats)) if self.stats else None

    def _paths_below(self) -> int:
        return sum(1 + child._paths_below() for child in self.children.values())

    def _collapse_if(self, too_large: bool) -> None:
        """Makes this path one `object` field, if it is `too_large` or already holds such values."""
        if too_large or "OTHER" in self.kinds:
            self.kinds.add("OTHER")
            self.children.clear()

    def survey(self) -> Survey:
        """The tree in the stored form that the core also gives: a row for each path.

        A row is `[parent's row, name, kinds, count, *length stats]`, and follows its parent's.
        """
        nodes: list[tuple[int, str | None, SurveyNode]] = [(0, None, self)]
        rows = []
        for index, (parent, name, node) in enumerate(nodes):
            nodes += ((index, *child) for child in node.children.items())
            stats = merge_length_stats(node.stats)
            rows.append([parent, name, sorted(node.kinds), node.count, *stats])
        return rows

    @property
    def kind(self) -> str:
        """The kind that holds every value but null: "OTHER" if none does, "NULL" if all are."""
        kinds = self.kinds - {"NULL", WRAPPED}
        if kinds == {"INT64", "FLOAT64"}:
            return "FLOAT64"
        kinds.discard("INEXACT")
        return "OTHER" if len(kinds) > 1 else next(iter(kinds), "NULL")

    @property
    def length(self) -> int | None:
        """The length that all the lists at this path have, or None if they differ."""
        assert self.lengths
        return self.lengths.longest if self.lengths.shortest == self.lengths.longest else None

    def axes(self) -> tuple[list["SurveyNode"], "SurveyNode"]:
        """The nested lists that begin at this path, outermost first, and their innermost items."""
        if self.kind != "LIST":
            return [], self
        items = self.children.get(None, SurveyNode())
        if "NULL" in items.kinds:
            return [self], SurveyNode({"OTHER"})
        inner, leaf = items.axes()
        return [self, *inner], leaf

    def fields(self) -> Iterator[tuple[str, "SurveyNode", bool]]:
        """Yields each key of the maps here, its node, and whether it is ever null or absent."""
        for name, child in self.children.items():
            if name is not None:
                yield name, child, child.count < self.count or "NULL" in child.kinds


def shape_of(axes: list[SurveyNode], nullable: bool) -> tuple[int | None, ...]:
    """The shape of nested lists, with None for an axis whose length varies.

    A nullable field's first axis always varies, or else missing values would have to be filled in.
    """
    return tuple(None if nullable and axis is axes[0] else axis.length for axis in axes)


def spec_of(node: SurveyNode, nullable: bool) -> Spec:
    """The spec of the values at one path. `nullable` says that some records have none there."""
    if node.kind == "MAP" and not nullable:
        return {name: spec_of(child, missing) for name, child, missing in node.fields()}
    axes, leaf = node.axes()
    dtype = DTYPES.get(leaf.kind, object)
    if dtype is object:
        return Field(object, nullable=nullable)
    return Field(dtype, shape_of(axes, nullable), nullable, node.lengths)


@dataclass(frozen=True)
class TreeFormat(RecordFormat):
    """The base of the formats that the core parses. They share `merge`, `spec` and scanning."""

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        return SurveyNode.merged(surveys).survey()

    def spec(self, survey: Survey) -> Spec:
        node = SurveyNode.merged([survey])
        return spec_of(node, "NULL" in node.kinds) if node.count else {}

    def _scan(self, dialect: str, data: memoryview, final: bool, max_depth: int = 0) -> Scan:
        """Scans `data` with the core's parser called `dialect`, such as "json lines"."""
        starts, consumed, rows, refused, fault, checksum = _core.scan(
            dialect, data, final, self.max_record_bytes, max_depth
        )
        if fault:
            raise BadFileError(f"{fault}.")
        bad = [
            BadRecord(offset, f"{reason}." if within < 0 else f"{reason}, at byte {within} of it.")
            for offset, reason, within in refused
        ]
        return Scan(np.frombuffer(starts, np.int64), consumed, rows, bad, checksum=checksum)
