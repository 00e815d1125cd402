"""What the Parquet and Arrow formats share: everything that comes after reading a record batch.

pandas stores an index of evenly spaced numbers as a note in the schema, and not as a column. If
such an index is to be a field, the file's context has it as "index": its name, its start, its step,
and the offset and first row of each section.
"""

import io
import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from shardstream.blocks.columns import Block, Indices, offsets_of
from shardstream.blocks.destination import Destination
from shardstream.blocks.spec import Spec
from shardstream.errors import BadFileError, ShardstreamError
from shardstream.formats import arrow_survey
from shardstream.formats.arrow_arrays import int64_array, take
from shardstream.formats.arrow_gather import Gather, OpenSection
from shardstream.formats.arrow_leaves import Leaves, MappedBatch, deserialised, serialised
from shardstream.formats.arrow_numbers import FieldGroups
from shardstream.formats.columnar import ColumnarFormat
from shardstream.formats.interface import (
    Context,
    Section,
    SectionData,
    Survey,
    TableScan,
    later_option,
    warn,
)

UNNAMED_INDEX = "__index_level_0__"


@dataclass(frozen=True)
class ArrowTable(ColumnarFormat):
    """A format that pyarrow reads as record batches. Each row is a record."""

    pandas_index: bool | None = later_option(None)
    """Whether an index that pandas stored as a range is a field. By default, if it has a name."""

    @abstractmethod
    def scan_batches(self, file: BinaryIO, size: int) -> tuple[TableScan, Any]:
        """As `scan`, but pays no heed to a pandas index. It also returns the file's schema."""

    @abstractmethod
    def read_leaves(
        self, file: BinaryIO, section: Section, spec: dict[str, Spec], context: Context
    ) -> Iterator[Leaves]:
        """Reads the leaves of `spec` from a section, a few MiB at a time."""

    @contextmanager
    def naming_damage(self) -> Iterator[None]:
        """Turns pyarrow's errors about damage into `BadFileError`."""
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            # pyarrow reports damage as a bare OSError too, and passes on those of the file.
            if isinstance(error, ShardstreamError | MemoryError) or getattr(error, "errno", None):
                raise
            raise BadFileError(
                f"it is cut short, damaged or not {self.name.title()}. Copy it again. "
                f"pyarrow says: {error}"
            ) from error

    def scan(self, file: BinaryIO, size: int) -> TableScan:
        """Scans the record batches, and notes a pandas index in the survey and the context."""
        with self.naming_damage():
            (sections, survey, context), schema = self.scan_batches(file, size)
        rows = survey["count"]
        if rows != sum(section.rows for section in sections):
            raise BadFileError("it does not hold the rows that it lists. Copy it again.")
        if self.pandas_index is not False and (index := range_index(schema, rows)):
            name, start, step = index
            if self.pandas_index or name != UNNAMED_INDEX:
                firsts = offsets_of([section.rows for section in sections]).tolist()
                starts = [[one.start, row] for one, row in zip(sections, firsts, strict=False)]
                context = (context or {}) | {"index": [*index, starts]}
                survey["fields"][name] = {"count": rows, "kinds": {"int64": rows}}
            elif (start, step) != (0, 1):
                survey["lost_index"] = True
        return TableScan(sections, survey, context)

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        """Merges the surveys. Those of files with no rows count only if all files are empty."""
        merged = arrow_survey.merge([one for one in surveys if one["count"]] or surveys)
        lost = any("lost_index" in one for one in surveys)
        return merged | {"lost_index": True} if lost else merged

    def decoded_bytes(self, survey: Survey) -> int:
        return int(survey.get("bytes", 0))

    def spec(self, survey: Survey) -> Spec:
        if "lost_index" in survey:
            warn(
                "pandas stored an index with no name, and no column holds it. Give "
                f"pandas_index=True to have it as the field {UNNAMED_INDEX!r}, or "
                "pandas_index=False to leave it out."
            )
        return arrow_survey.spec(survey)

    def unpack(
        self, file: BinaryIO, section: Section, spec: Spec, context: Context = None
    ) -> Iterator[memoryview]:
        """Yields the section in the unpacked form that `arrow_leaves.py` describes."""
        assert isinstance(spec, dict)
        rows = 0
        with self.naming_damage():
            for leaves in self.read_leaves(file, section, spec, context):
                rows += leaves.rows
                yield from serialised(leaves, spec) if leaves.rows else ()
        if rows != section.rows:
            raise BadFileError("its rows are not the ones that were indexed.")

    def open(self, part: SectionData, spec: Spec) -> OpenSection:
        fields = FieldGroups.of(spec)
        with self.naming_damage():
            opened = OpenSection(self.mapped_batches(part, spec, fields), fields)
        if opened.rows != part.section.rows:
            raise BadFileError("its rows are not the ones that were indexed.")
        return opened

    def mapped_batches(
        self, part: SectionData, spec: Spec, fields: FieldGroups
    ) -> Iterator[MappedBatch]:
        """The record batches in a section's bytes, which are not copied."""
        return deserialised(part.data, fields)

    def gather(
        self,
        opened: Sequence[Any],
        which: Indices,
        rows: Indices,
        spec: Spec,
        destination: Destination,
    ) -> Block:
        return Gather(opened, which, rows, destination).block(spec)


def range_index(schema: Any, rows: int) -> tuple[str, int, int] | None:
    """The name, start and step of an index that pandas stored in the schema alone, if any.

    Tools carry pandas' note along when they cut or join tables, so it counts only if it fits.
    """
    try:
        (index,) = json.loads(schema.metadata[b"pandas"])["index_columns"]
        values = range(index["start"], index["stop"], index["step"])
        name = UNNAMED_INDEX if index["name"] is None else str(index["name"])
        fits = (
            0 < len(values) == rows and max(map(abs, (values[0], values[-1], values.step))) < 2**63
        )
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    return (name, values.start, values.step) if fits and name not in schema.names else None


def with_index(batches: Iterable[Any], context: Context, section: Section | None) -> Iterator[Any]:
    """Adds the context's index, if it has one, to the batches of a section or of a whole file."""
    if "index" not in (context or {}):
        yield from batches
        return
    name, start, step, sections = context["index"]
    first = dict(sections)[section.start] if section else 0
    for batch in batches:
        values = start + step * np.arange(first, first + len(batch))
        yield batch.append_column(name, int64_array(values))
        first += len(batch)


def written_subset(
    batches: Iterable[Any], rows: Indices, new_writer: Callable[[BinaryIO, Any], Any]
) -> Iterator[bytes]:
    """Yields what `new_writer(file, schema)` writes for one or more ascending rows of `batches`.

    Each part has a record batch. The last is what the writer adds when it is closed.
    """
    out, first, writer = io.BytesIO(), 0, None
    for batch in batches:
        start, stop = rows.searchsorted([first, first + len(batch)])
        if start < stop:
            indices = int64_array(rows[start:stop] - first)
            writer = writer or new_writer(out, batch.schema)
            columns = [take(column, indices) for column in batch.columns]
            writer.write_batch(pa.record_batch(columns, schema=batch.schema))
            yield out.getvalue()
            out.seek(0)
            out.truncate()
        first += len(batch)
    assert writer
    writer.close()
    yield out.getvalue()
