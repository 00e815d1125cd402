"""The TFRecord format, read without TensorFlow and without a schema."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import ABSENT, NULL, PRESENT, Block, Nullable, Objects, Struct
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError
from shardstream.formats import trees
from shardstream.formats.interface import Context, Records, Scan, Survey
from shardstream.formats.tree_columns import decode_trees

_HEADER_BYTES = 12


@dataclass(frozen=True)
class TFRecord(trees.TreeFormat):
    """Each record is an Example or SequenceExample, given as a dict of its features.

    Both checksums of a record are verified when it is indexed, and the payload's checksum again
    whenever it is read.
    """

    name = "tfrecord"

    raw: bool = False
    """Whether to give each record's payload as bytes, and not parse it as an Example."""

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
        node = trees.SurveyNode.merged([survey])
        if node.kind == "OTHER":
            raise BadFileError(
                f"The records have more than {_core.MOST_FIELDS:,} different features. "
                "Use raw=True to get their bytes."
            )
        # A map's order in one record says nothing of its order in the next.
        return {name: _field(child, nullable) for name, child, nullable in sorted(node.fields())}

    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        """Decodes features as columns, except those whose type differs from record to record."""
        if not isinstance(spec, dict):
            return decode_trees("payloads", records, spec, destination, native=False)
        mixed = [name for name, f in spec.items() if isinstance(f, Field) and f.dtype is object]
        typed = {name: spec[name] for name in spec if name not in mixed}
        block = _decode_features(records, typed, destination)
        if not mixed:
            return block
        elements = [self._decode_mixed(records, i, mixed) for i in range(len(block))]
        columns = block.fields | {name: _mixed_column(elements, name, spec[name]) for name in mixed}
        return Struct({name: columns[name] for name in spec}, len(block))

    def _decode_mixed(self, records: Records, i: int, names: list[str]) -> Any:
        """Decodes the features `names` of record `i` alone, with the types that it gives them."""
        one = Records(*records[:2], *(column[i : i + 1] for column in records[2:]))
        data = records.buffers[records.which[i]][records.starts[i] : records.stops[i]]
        whole = _HEADER_BYTES + int.from_bytes(data[:8], "little") + 4
        node = trees.SurveyNode.merged([self.scan(data[:whole], None, True).survey])
        spec: Spec = {
            name: _field(child, True, False) for name, child, _ in node.fields() if name in names
        }
        return _decode_features(one, spec).elements()[0]


def _decode_features(records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Struct:
    """Decodes features that each have one type, padding them on the way if that is possible."""
    try:
        block = decode_trees("examples", records, spec, destination, native=False)
    except BadFileError:
        if not destination.pad_targets:
            raise
        # The core pads a feature's values as it decodes, but refuses to pad a feature list's
        # steps, and the spec does not tell the two apart. `pad` takes unpadded fields too.
        unpadded = Destination(destination.allocate)
        block = decode_trees("examples", records, spec, unpadded, native=False)
    assert isinstance(block, Struct)
    return block


def _field(node: trees.SurveyNode, nullable: bool, scalars: bool = True) -> Field:
    """The field for one feature. With `scalars`, one that always has one value is a scalar."""
    axes, leaf = node.axes()
    dtype = trees.DTYPES.get(leaf.kind, np.dtype(np.int64))  # int64, if no record has a value.
    if dtype is object:
        return Field(object, nullable=nullable)
    if scalars and axes and leaf.count and axes[-1].length == 1:
        axes.pop()
    lengths = (axes[0] if axes else leaf).lengths
    return Field(dtype, trees.shape_of(axes, nullable), nullable, lengths)


def _mixed_column(elements: list[dict[str, Any]], name: str, field: Spec) -> Block:
    """Gathers a feature of mixed type from decoded elements into a column of objects."""
    values = Objects([element.get(name) for element in elements], opaque=True)
    if not (isinstance(field, Field) and field.nullable):
        return values
    states = [
        ABSENT if name not in element else NULL if element[name] is None else PRESENT
        for element in elements
    ]
    return Nullable(values, np.array(states, np.uint8))
