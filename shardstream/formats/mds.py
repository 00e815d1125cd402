"""The mds format: the shard files that Mosaic's `MDSWriter` makes.

A file has the number of its samples; the offset of each, and of the file's end; its settings, as
JSON; and the samples. A sample has the size of each value whose encoding does not fix it, and then
the values. All those numbers are uint32. So a file describes itself, and the `index.json` of its
folder is needed only to tell which files there are.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardstream.blocks.columns import ABSENT, Block, Indices, Nullable, Objects, Struct, offsets_of
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError
from shardstream.formats.indexed import (
    MAX_SECTION_RECORDS,
    IndexedFormat,
    SectionCutter,
    collected,
    read_array,
)
from shardstream.formats.interface import Context, Records, Survey, TableScan
from shardstream.formats.layout_groups import decode_by_layout
from shardstream.formats.mds_encodings import INVALID, Encoding, encoding_named
from shardstream.formats.widening import lengths_of, merge_length_stats

_NUMBER = np.dtype("<u4")
_MAX_SETTINGS_BYTES = 4 << 20
_PYTHON_TYPES = {"str": str, "bytes": bytes, "object": object}
_REMEDY = "Copy or write it again."


@dataclass(frozen=True)
class Mds(IndexedFormat):
    """Each record is a sample, as a dict by column.

    A context has the file's "settings" as they are stored. A survey has the number of "samples"
    and, for each of the "columns", a list of `[dtype, shape, length stats]` for each kind
    of value in it. It has under "present" how many samples have each column.
    """

    name = "mds"

    def scan(self, file: BinaryIO, size: int) -> TableScan:
        """Checks the offsets and every sample, a section at a time."""
        count, settings = _read_header(file, size)
        columns = _columns(settings)
        cutter, survey = SectionCutter(), self.merge([])
        for first in range(0, count, MAX_SECTION_RECORDS):
            bounds = self.bounds(file, None, first, min(MAX_SECTION_RECORDS, count - first))
            if (np.diff(bounds) < 0).any() or bounds[-1] > size:
                raise BadFileError(f"its table of offsets is damaged. {_REMEDY}")
            for part in cutter.add(bounds):
                file.seek(part[0])
                data = memoryview(file.read(part[-1] - part[0]))
                found = _survey(columns, data, part - part[0], survey["samples"])
                survey = self.merge([survey, found])
        context = {"settings": settings, "bounds": bytes(cutter.checksums)}
        return TableScan(cutter.sections, survey, context)

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        """Pools each column's kinds of value. A column that has several holds Python objects."""
        kinds: dict[str, dict[tuple[Any, ...], list[Any]]] = defaultdict(lambda: defaultdict(list))
        present: dict[str, int] = defaultdict(int)
        for survey in surveys:
            for name, found in survey["columns"].items():
                present[name] += survey["present"][name]
                for dtype, shape, stats in found:
                    kinds[name][dtype, tuple(shape)] += [stats] if stats else []
            for name, found in kinds.items():
                if len(found) > 1:  # It will hold objects, so its many kinds need not be kept.
                    kinds[name] = defaultdict(list, {("object", ()): []})
        columns = {
            name: [[*kind, stats and merge_length_stats(stats)] for kind, stats in found.items()]
            for name, found in kinds.items()
        }
        samples = sum(survey["samples"] for survey in surveys)
        return {"samples": samples, "columns": columns, "present": dict(present)}

    def spec(self, survey: Survey) -> Spec:
        return {
            name: _field(kinds, survey["present"][name] < survey["samples"])
            for name, kinds in survey["columns"].items()
        }

    def bounds(self, index: BinaryIO, context: Context, first: int, count: int) -> Indices:
        return read_array(index, (1 + first) * _NUMBER.itemsize, count + 1, _NUMBER)

    def decode_records(
        self, records: Records, spec: Spec, destination: Destination = ANYWHERE
    ) -> Block:
        """Decodes the columns in `spec`, each at once for all the samples of alike files."""

        def decode(samples: Records, context: Context) -> Block:
            assert isinstance(spec, dict)
            columns, count = _columns(context["settings"]), len(samples.starts)
            values = columns.split(samples)
            fields = {}
            for name, field in spec.items():
                assert isinstance(field, Field)
                found = name in values
                block = columns.encodings[name].decode(values[name], field) if found else None
                fields[name] = _fitted(block, field, count)
            return Struct(fields, count)

        return decode_by_layout(records, itemgetter("settings"), decode)


class _Columns(NamedTuple):
    """The columns of one file, in the order that a sample has their values."""

    encodings: dict[str, Encoding]
    sizes: Indices
    """The bytes in a value of each column, or 0 if each sample states that."""

    def split(self, samples: Records) -> dict[str, Records]:
        """The spans of each column's values. Raises `ValueError` unless they fill the samples."""
        varying = np.flatnonzero(self.sizes == 0)
        count, bodies = len(samples.starts), samples.starts + len(varying) * _NUMBER.itemsize
        ends = np.empty((len(self.sizes) + 1, count), np.int64)
        ends[0], ends[1:] = bodies, self.sizes[:, None]
        stated = collected(samples._replace(stops=bodies), (count, len(varying)), _NUMBER)
        ends[1 + varying] = stated.T
        np.add.accumulate(ends, out=ends)
        if (ends[-1] != samples.stops).any():
            raise ValueError("the sizes of its values do not add up")
        spans = zip(self.encodings, ends, ends[1:], strict=False)
        return {name: Records(*samples[:3], starts, stops) for name, starts, stops in spans}


def _read_header(file: BinaryIO, size: int) -> tuple[int, bytes]:
    """The number of a file's samples and its settings, after checking its size."""
    count = int.from_bytes(file.read(_NUMBER.itemsize), "little")
    table_end = (count + 2) * _NUMBER.itemsize
    if table_end > size:
        raise BadFileError(f"it is cut short, or is not an MDS shard. {_REMEDY}")
    [start] = read_array(file, _NUMBER.itemsize, 1, _NUMBER)
    [end] = read_array(file, table_end - _NUMBER.itemsize, 1, _NUMBER)
    if not table_end < start <= min(end, table_end + _MAX_SETTINGS_BYTES):
        raise BadFileError(f"its header is damaged, or it is not an MDS shard. {_REMEDY}")
    if end != size:
        raise BadFileError(
            f"it is {'cut short' if size < end else 'too long'}: its header calls for {end:,} "
            f"bytes, and it has {size:,}. {_REMEDY}"
        )
    return count, file.read(start - table_end)


@lru_cache(256)
def _columns(settings: bytes) -> _Columns:
    """Parses a file's settings, and checks that they agree with what is known of the encodings."""
    try:
        stated = json.loads(settings)
        if (stated["format"], stated["version"]) != ("mds", 2):
            raise ValueError(f"they say {stated['format']!r}, version {stated['version']!r}")
        names, sizes = stated["column_names"], stated["column_sizes"]
        encodings = dict(zip(names, map(encoding_named, stated["column_encodings"]), strict=True))
        fixed = [encoding.size for encoding in encodings.values()]
        if sizes != fixed or 0 in fixed or not all(isinstance(name, str) for name in names):
            raise ValueError("the columns' names, encodings and sizes disagree")
        return _Columns(encodings, np.array([size or 0 for size in fixed], _NUMBER).astype(int))
    except BadFileError:
        raise
    except (*INVALID, TypeError) as error:
        raise BadFileError(
            f"its settings are damaged, or are not those of MDS version 2 ({error}). {_REMEDY}"
        ) from None


def _survey(columns: _Columns, data: memoryview, bounds: Indices, first: int) -> Survey:
    """Checks and surveys the samples in `data`, of which the first has the number `first`."""
    count = len(bounds) - 1
    samples = Records([data], [None], np.zeros(count, np.int64), bounds[:-1], bounds[1:])
    found, where = {}, ""
    try:
        for name, values in columns.split(samples).items():
            where = f"in column {name!r}, "
            kinds = columns.encodings[name].survey(values)
            found[name] = [[*kind, stats] for kind, stats in kinds.items()]
    except INVALID as error:
        if count > 1:  # One of the halves fails too, and so on down to the first bad sample.
            _survey(columns, data, bounds[: count // 2 + 1], first)
            _survey(columns, data, bounds[count // 2 :], first + count // 2)
        raise BadFileError(f"its sample {first:,} is damaged: {where}{error}. {_REMEDY}") from None
    return {"samples": count, "columns": found, "present": dict.fromkeys(found, count)}


def _field(kinds: list[Any], sometimes_absent: bool) -> Field:
    """The field of a column. It holds Python objects unless all samples have one kind of value."""
    if len(kinds) > 1 or sometimes_absent:
        return Field(object, nullable=sometimes_absent)
    [(name, shape, stats)] = kinds
    dtype = _PYTHON_TYPES.get(name) or np.dtype(name)
    if not stats:
        return Field(dtype, tuple(shape))
    lengths = lengths_of(stats)
    if lengths.shortest == lengths.longest and dtype is not bytes:
        return Field(dtype, (lengths.longest, *shape[1:]))
    return Field(dtype, tuple(shape), lengths=lengths)


def _fitted(block: Block | None, field: Field, count: int) -> Block:
    """A decoded column in the form that `field` calls for. `block` is None if a file lacks it."""
    if block is None:
        return Nullable(Objects([None] * count, opaque=True), np.full(count, ABSENT, np.uint8))
    if field.dtype is object:
        block = Objects(block.elements(), opaque=True)
    return Nullable(block, np.zeros(count, np.uint8)) if field.nullable else block


def subset(context: Context, sizes: Indices, samples: Iterable[bytes]) -> Iterator[bytes]:
    """Yields a file with the settings of the one of `context`, and these samples of these sizes."""
    start = (len(sizes) + 2) * _NUMBER.itemsize + len(context["settings"])
    yield np.array([len(sizes), *(start + offsets_of(sizes))], _NUMBER).tobytes()
    yield context["settings"]
    yield from samples
