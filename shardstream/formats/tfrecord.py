"""TFRecord files of Examples or SequenceExamples, read with no schema, or of any payloads.

Both checksums of a record are verified when it is indexed, and its data's whenever it is read.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import ABSENT, NULL, PRESENT, Block, Nullable, Objects, Struct
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError
from shardstream.formats import trees
from shardstream.formats.base import Context, Records, Scan, Survey
from shardstream.formats.tree_columns import decode_trees

_HEADER_BYTES = 12


@dataclass(frozen=True)
class TFRecord(trees.TreeFormat):
    name: ClassVar[str] = "tfrecord"

    raw: bool = False
    """Gives each record's payload as bytes."""

    @staticmethod
    def recognises(head: bytes) -> bool:
        return _core.find_header(head[:_HEADER_BYTES]) == 0

    def resync(self, data: memoryview, context: Context) -> int | None:
        found = _core.find_header(data[1:])
        return None if found is None else found + 1

    def scan(self, data: memoryview, context: Context, final: bool) -> Scan:
        return self._scan("payloads" if self.raw else "examples", data, final)

    def spec(self, survey: Survey) -> Spec:
        if self.raw:
            return super().spec(survey) or Field(bytes)
        seen = trees.Seen.of([survey])
        if seen.kind == "OTHER":
            raise BadFileError(
                f"The records have more than {_core.MOST_FIELDS:,} different features. "
                "Use raw=True to get their bytes."
            )
        # A map's order in one record says nothing of its order in the next.
        return {name: _field(child, nullable) for name, child, nullable in sorted(seen.fields())}

    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        if not isinstance(spec, dict):
            return decode_trees("payloads", records, spec, destination, native=False)
        mixed = [
            name for name, part in spec.items() if isinstance(part, Field) and part.dtype is object
        ]
        block = _features(
            records, {name: spec[name] for name in spec if name not in mixed}, destination
        )
        if not mixed:
            return block
        alone = [self._alone(records, i, mixed) for i in range(len(block))]
        columns = block.fields | {name: _mixed_column(alone, name, spec[name]) for name in mixed}
        return Struct({name: columns[name] for name in spec}, len(block))

    def _alone(self, records: Records, i: int, names: list[str]) -> Any:
        """Features whose kind differs from record to record, as record `i` has them."""
        one = Records(*records[:2], *(places[i : i + 1] for places in records[2:]))
        data = records.buffers[records.which[i]][records.starts[i] : records.stops[i]]
        whole = _HEADER_BYTES + int.from_bytes(data[:8], "little") + 4
        seen = trees.Seen.of([self.scan(data[:whole], None, True).survey])
        spec: Spec = {
            name: _field(child, True, False) for name, child, _ in seen.fields() if name in names
        }
        return _features(one, spec).elements()[0]


def _features(records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Struct:
    block = decode_trees("examples", records, spec, destination, native=False)
    assert isinstance(block, Struct)
    return block


def _field(seen: trees.Seen, nullable: bool, scalars: bool = True) -> Field:
    """With `scalars`, a feature that always has one value has no axis for its values."""
    axes, leaf = seen.axes()
    dtype = trees.DTYPES.get(leaf.kind, np.dtype(np.int64))  # No record has said.
    if dtype is object:
        return Field(object, nullable=nullable)
    if scalars and axes and leaf.count and axes[-1].length == 1:
        axes.pop()
    return Field(
        dtype, trees.shape_of(axes, nullable), nullable, (axes[0] if axes else leaf).lengths
    )


def _mixed_column(elements: list[dict[str, Any]], name: str, field: Spec) -> Block:
    values = Objects([element.get(name) for element in elements], opaque=True)
    if not (isinstance(field, Field) and field.nullable):
        return values
    states = [
        ABSENT if name not in element else NULL if element[name] is None else PRESENT
        for element in elements
    ]
    return Nullable(values, np.array(states, np.uint8))
