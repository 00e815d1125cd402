"""CSV and TSV: a record is a row that is not empty, as a dict by the header's names.

Cells are split as Python's strict `csv.reader` splits them. A column has one type for the whole
corpus, and is text unless every cell is a number that the type holds.
"""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import ABSENT, Block, Dense, Nullable, Strings, Struct
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.joining import scatter
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError, ShardstreamWarning, UnknownFieldError, UsageError
from shardstream.formats.base import Bad, Context, Header, RecordFormat, Records, Scan, Survey
from shardstream.formats.csv_header import find_layout
from shardstream.formats.csv_strays import STRAYS, strays

# In the order of CellType, CellKind and RowFault in csv.h.
_TYPES = (str, np.dtype(np.int64), np.dtype(np.float64))
_KINDS = ("null", "int", "wide", "float", "point", "grouped", "comma", "special", "text")
_QUOTING = "Mend it, or give quoting=False if quote marks are ordinary text in this file."
_FAULTS = (
    "the header has {width} cells and the row {row!r} has {cells}. Quote cells that hold a "
    "delimiter; if the header was mistaken, give delimiter= or skip_lines=.",
    f"a quote is never closed, or the file is cut short. {_QUOTING}",
    f"a quote is not closed at the end of its cell. {_QUOTING}",
    'the row is not UTF-8. Give the file\'s encoding, such as encoding="cp1252".',
    "it is larger than max_record_bytes. Raise that option if this is meant.",
)
_UNSETTLED = {"grouped": "point", "comma": "stray"}
_LINE_ENDS = re.compile(rb"[\r\n]+")
_PROBE_BYTES = 1 << 19


@dataclass(frozen=True)
class Csv(RecordFormat):
    """For each column and kind of cell, the survey has `[count, first record, its cell]`.

    It has the same for each of `STRAYS` that was met.
    """

    name = "csv"
    textual = True

    delimiter: str | None = None
    null_values: Sequence[str] = ("",)
    as_text: Sequence[str] = ()
    quoting: bool | None = None
    decimal: str | None = None
    skip_lines: int | None = None
    names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delimiter is not None and not re.fullmatch(r"[\0-\t\x1f-!#-~]", self.delimiter):
            raise UsageError(f"delimiter= is one ASCII character, not {self.delimiter!r}.")
        if self.decimal not in (None, ".", ","):
            raise UsageError(f'decimal= is "." or ",", not {self.decimal!r}.')
        if self.names is not None and not 0 < len(self.names) == len(set(self.names)):
            raise UsageError("names= needs a different name for each column.")

    def header(self, head: bytes, name: str) -> Header:
        quoted = self.quoting is not False
        layout = find_layout(head, name, self.delimiter, quoted, self.skip_lines, self.names)
        context = layout._asdict() | {"quoted": quoted}
        start = context.pop("start")
        if self.quoting is None and layout.delimiter == "\t" and head.find(b'"') >= start:
            context |= self._quoting_of_tsv(memoryview(head)[start:], context)
        if context["doubt"]:
            context["doubt"] = f"{name}: {context['doubt']}"
        return Header(start, context)

    def _quoting_of_tsv(self, data: memoryview, context: Context) -> Context:
        """Much TSV has no quoting. Then each line is a row, and heeding quotes makes nonsense."""
        whole, sample = len(data) < _PROBE_BYTES, data[:_PROBE_BYTES]
        literal, quoted = (self.scan(sample, context | {"quoted": q}, whole) for q in (False, True))
        if len(literal.bad) < len(quoted.bad) and len(literal.bad) * 10 <= len(literal.starts):
            return {"quoted": False}
        if literal.bad or len(literal.starts) <= len(quoted.starts) + (not whole):
            return {}
        doubt = (
            "each line has as many cells as the header, so quote marks were taken for text. Give "
            "quoting=True if they enclose cells of several lines, or else quoting=False."
        )
        return {"quoted": False, "doubt": doubt}

    def resync(self, data: memoryview, context: Context) -> int | None:
        for line_end in islice(_LINE_ENDS.finditer(data), 256):
            at = line_end.end()
            if not self.scan(data[at : at + _PROBE_BYTES // 16], context, final=False).bad:
                return at
        return None

    def scan(self, data: memoryview, context: Context, final: bool) -> Scan:
        found, consumed, tallies, faults = _core.csv_scan(
            self._dialect(context), data, final, self.max_record_bytes
        )
        starts, names = np.frombuffer(found, np.int64), context["names"]
        tally = np.frombuffer(tallies, np.int64).reshape(len(names), len(_KINDS), 4)
        # Only among semicolons is 1,5 a number, and 1.500 perhaps a whole one, unless we are told.
        settled = self.decimal or context["delimiter"] == ";"
        columns: dict[str, dict[str, Any]] = {name: {} for name in names}
        for column, index in np.argwhere(tally[:, :, 0]).tolist():
            count, record, start, stop = tally[column, index].tolist()
            kind = _KINDS[index] if settled else _UNSETTLED.get(_KINDS[index], _KINDS[index])
            _add(columns[names[column]], kind, [count, record, _shown(data[start:stop])])
        bad = [
            Bad(
                offset,
                _FAULTS[fault].format(row=_shown(data[offset:]), cells=cells, width=len(names)),
            )
            for offset, fault, cells in np.frombuffer(faults, np.int64).reshape(-1, 3).tolist()
        ]
        survey = {"records": len(starts), "columns": columns, "doubt": context["doubt"]}
        for kind, rows in strays(data, starts, names, context["delimiter"], final):
            survey[kind] = [len(rows), rows[0], _shown(data[starts[rows[0]] :])]
        return Scan(starts, consumed, survey, bad)

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        records = 0
        columns: dict[str, dict[str, Any]] = {}
        odd: dict[str, Any] = {}
        for survey in surveys:
            for kind in filter(survey.__contains__, STRAYS):
                count, record, row = survey[kind]
                _add(odd, kind, [count, records + record, row])
            for name, kinds in survey["columns"].items():
                merged = columns.setdefault(name, {})
                for kind, (count, record, cell) in kinds.items():
                    _add(merged, kind, [count, records + record, cell])
            records += survey["records"]
        doubt = next((survey["doubt"] for survey in surveys if survey["doubt"]), None)
        return {"records": records, "columns": columns, "doubt": doubt, **odd}

    def spec(self, survey: Survey) -> Spec:
        if unknown := set(self.as_text) - survey["columns"].keys():
            raise UnknownFieldError.among(min(unknown), survey["columns"])
        if survey["doubt"]:
            _warn(survey["doubt"])
        for kind in filter(survey.__contains__, STRAYS):
            count, record, row = survey[kind]
            _warn(
                f"Record {record:,}, {row!r}, {STRAYS[kind]}"
                f"{f' (in all, {count:,} do)' * (count > 1)}. It is read as a record "
                "like any other. If it is none, delete it from the file, or filter it out."
            )
        counts = {name: _total(kinds) for name, kinds in survey["columns"].items()}
        if partial := [name for name, count in counts.items() if count < survey["records"]]:
            _warn(
                f"Only some files have the columns {', '.join(map(repr, partial[:8]))}. Check that "
                "every file has a header, and spells it alike."
            )
        odd = self._not_numbers({kind for kinds in survey["columns"].values() for kind in kinds})
        fields: dict[str, Spec] = {}
        for name, kinds in survey["columns"].items():
            filled = {kind: tally for kind, tally in kinds.items() if kind != "null"}
            nullable = _total(filled) < survey["records"]
            dtype = str if name in self.as_text else _column_type(name, filled, odd, self.decimal)
            fields[name] = Field(dtype, (), nullable)
        return fields

    def _not_numbers(self, seen: set[str]) -> set[str]:
        if self.decimal:
            return {"text", "comma"} if self.decimal == "." else {"text", "point", "grouped"}
        points = "point" in seen and "comma" not in seen
        return {"text", "stray"} if points else {"text", "stray", "grouped"}

    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        assert isinstance(spec, dict)
        contexts = records.contexts
        if contexts.count(contexts[0]) == len(contexts):
            return self._decode_alike(records, contexts[0], spec)
        firsts: dict[str, int] = {}
        groups = np.array([firsts.setdefault(repr(one), at) for at, one in enumerate(contexts)])
        blocks, places = [], []
        for first in firsts.values():
            place = np.flatnonzero(groups[records.which] == first)
            part = Records(records.buffers, contexts, *(column[place] for column in records[2:]))
            blocks.append(self._decode_alike(part, contexts[first], spec))
            places.append(place)
        return scatter(blocks, places)

    def _decode_alike(self, records: Records, context: Context, spec: dict[str, Any]) -> Block:
        count = len(records.which)
        present = {name: at for at, name in enumerate(context["names"]) if name in spec}
        wanted = np.array([(at, _TYPES.index(spec[name].dtype)) for name, at in present.items()])
        places = tuple(records.buffers), records.which, records.starts, records.stops
        try:
            decoded = _core.csv_decode(self._dialect(context), *places, wanted.astype(np.int64))
        except ValueError as error:
            raise BadFileError(f"a row is not as it was when it was indexed: {error}.") from None
        columns = dict(zip(present, decoded, strict=True))
        blank = (bytearray(8 * count + 8), bytearray(), bytearray([ABSENT]) * count)
        fields = {name: _column(field, *columns.get(name, blank)) for name, field in spec.items()}
        return Struct(fields, count)

    def _dialect(self, context: Context) -> Any:
        nulls = tuple(value.encode() for value in self.null_values)
        shape = len(context["names"]), context["width"]
        return ord(context["delimiter"]), context["quoted"], context["spaced"], *shape, nulls


def _shown(text: memoryview) -> str:
    return str(_LINE_ENDS.split(bytes(text[:60]))[0], "utf-8", "ignore")


def _warn(message: str) -> None:
    warnings.warn(message, ShardstreamWarning, stacklevel=3)


def _total(kinds: dict[str, Any]) -> int:
    return sum(count for count, _, _ in kinds.values())


def _add(kinds: dict[str, Any], kind: str, tally: list[Any]) -> None:
    count, *first = kinds.get(kind, [0, *tally[1:]])
    kinds[kind] = [count + tally[0], *min(first, tally[1:])]


def _column_type(
    name: str, kinds: dict[str, Any], odd: set[str], decimal: str | None
) -> "np.dtype[Any] | type":
    numbers = sum(tally[0] for kind, tally in kinds.items() if kind not in ("text", "special"))
    if not numbers:
        return str
    if kinds.keys() <= {"int", "wide"}:
        return np.dtype(np.int64)
    faults = kinds.keys() & (odd | ({"wide"} if "text" not in kinds else set()))
    if not faults:
        return np.dtype(np.float64)
    if numbers > kinds.get("text", [0])[0]:
        record, cell, kind = min((*kinds[kind][1:], kind) for kind in faults)
        remedy = _remedy(cell, kind, decimal)
        if kind == "text" and record == 0:
            remedy += " If the header has several rows, give skip_lines= and names=."
        _warn(
            f"Column {name!r} is mostly numbers, but is read as text because record {record:,} "
            f"has {cell!r}. {remedy} If text is right, say so with as_text=[{name!r}]."
        )
    return str


def _remedy(cell: str, kind: str, decimal: str | None) -> str:
    if kind == "wide":
        return "A float would round it."
    if kind != "text" and not decimal:
        return 'Give decimal="." or "," to say which is the decimal mark.'
    if re.search(r"[1-9]", cell):
        return "Only plain numbers are converted, with no thousands marks, units or leading zeros."
    return "If that stands for no value, add it to null_values=."


def _column(field: Field, words: Any, text: Any, nulls: Any) -> Block:
    """`words` holds numbers, or else offsets into `text`."""
    states = np.frombuffer(nulls, np.uint8)
    values: Block
    if field.dtype is str:
        values = Strings(np.frombuffer(text, np.uint8), np.frombuffer(words, np.int64), text=True)
    else:
        values = Dense(np.frombuffer(words, field.dtype, len(states)), native=True)
    if states.any() and not field.nullable:
        raise BadFileError("a cell has become null since it was indexed.")
    return Nullable(values, states) if field.nullable else values
