"""The CSV and TSV format. Each row that is not empty is a dict, keyed by the header's names.

Cells are split as Python's strict `csv.reader` splits them. A column has one type for the whole
corpus, and is text unless every cell is a value that the type holds.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import ABSENT, Block, Dense, Nullable, Strings, Struct
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError, UnknownFieldError, UsageError
from shardstream.formats.csv_header import QUOTE_ADVICE, Quoting, find_layout
from shardstream.formats.csv_quoting import (
    CLUES,
    escapes_unquoted_cells,
    guess_tsv_quoting,
    quoting_warnings,
)
from shardstream.formats.csv_suspects import SUSPECT_KINDS, suspect_rows
from shardstream.formats.interface import (
    BadRecord,
    Context,
    Header,
    RecordFormat,
    Records,
    Scan,
    Survey,
    later_option,
    warn,
)
from shardstream.formats.layout_groups import decode_by_layout

# _TYPES, _KINDS and _FAULTS are in the order of CellType, CellKind and RowFault in csv_parser.h.
_TYPES = (str, np.dtype(np.int64), np.dtype(np.float64), np.dtype(np.bool_))
_KINDS = ("null", "int", "wide", "float", "point", "grouped", "comma", "special", "bool", "text")
_FAULTS = (
    "the header has {width} cells and the row {row!r} has {cells}. Quote cells that hold a "
    "delimiter; if the header was mistaken, give delimiter= or skip_lines=.{escapes}",
    f"a quote is never closed, or the file is cut short. {QUOTE_ADVICE}",
    f"a quote is not closed at the end of its cell. {QUOTE_ADVICE}",
    'the row is not UTF-8. Give the file\'s encoding, such as encoding="cp1252".',
    "it is larger than max_record_bytes. Raise that option if this is meant.",
)
# How two kinds of cell are counted where a comma is not expected as the decimal mark. "1.500" is
# then an ordinary number, and "1,5" is not a number. These names are stored in surveys.
_WITHOUT_DECIMAL_COMMA = {"grouped": "point", "comma": "stray"}
_LINE_ENDS = re.compile(rb"[\r\n]+")
_PROBE_BYTES = 1 << 19
_ESCAPES = "\\!\"#$%&'*/:<=>?@^_`~"  # None is part of a number, or a delimiter that is guessed.


@dataclass(frozen=True)
class Csv(RecordFormat):
    """Rows of delimited text, parsed by the C core. `docs/csv.md` describes the options.

    A file's context is its `CsvLayout` as a dict, without `start` and with the fields of `Quoting`
    and `lenient` (see `guess_tsv_quoting`). Version 1 has only `quoted` of those. The survey has:

    - `records`: the number of rows.
    - `columns`: for each column, a tally for each kind of cell in it. A tally is `[count, the first
      such record, its text]`, so that a warning can show an example.
    - `doubt`: the first warning about a guessed header or quoting, or None.
    - A tally for each of `SUSPECT_KINDS` and `CLUES` that occurred.
    """

    name = "csv"
    version = 2
    textual = True

    delimiter: str | None = None
    null_values: Sequence[str] = ("",)
    as_text: Sequence[str] = ()
    quoting: bool | None = None
    decimal: str | None = None
    skip_lines: int | None = None
    names: Sequence[str] | None = None
    escape: str | None = later_option(None)
    escape_unquoted: bool | None = later_option(None)
    booleans: bool = later_option(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delimiter is not None and not re.fullmatch(r"[\0-\t\x1f-!#-~]", self.delimiter):
            raise UsageError(f"delimiter= is one ASCII character, not {self.delimiter!r}.")
        if self.decimal not in (None, ".", ","):
            raise UsageError(f'decimal= is "." or ",", not {self.decimal!r}.')
        if self.names is not None and not 0 < len(self.names) == len(set(self.names)):
            raise UsageError("names= needs a different name for each column.")
        if self.escape and self.escape not in set(_ESCAPES) - {self.delimiter}:
            raise UsageError(
                f"escape= is one of {_ESCAPES} that is not the delimiter, not {self.escape!r}."
            )
        if self.escape_unquoted and self.escape in (None, "", '"'):
            raise UsageError(r'escape_unquoted= needs an escape, such as escape="\\".')

    def header(self, head: bytes, name: str) -> Header:
        """Works out the file's delimiter, column names and quoting, where options do not say."""
        quoted = self.quoting is not False
        escape = (self.escape or "").strip('"')  # Doubled quotes are always understood.
        unquoted = not quoted if self.escape_unquoted is None else self.escape_unquoted
        quoting = Quoting(quoted, escape, unquoted)
        layout = find_layout(head, name, self.delimiter, quoting, self.skip_lines, self.names)
        context = layout._asdict() | quoting._asdict() | {"lenient": False}
        start = context.pop("start")
        whole = len(head) - start < _PROBE_BYTES

        def probe(**changes: Any) -> Scan:
            return self.scan(memoryview(head)[start:][:_PROBE_BYTES], context | changes, whole)

        if escape and quoted and self.escape_unquoted is None:
            context["escape_unquoted"] = escapes_unquoted_cells(probe)
        quoted_header = not self.names and b'"' in b"".join(head[:start].splitlines()[-1:])
        if self.quoting is None and layout.delimiter == "\t" and not quoted_header:
            if head.find(b'"', start) < 0:
                context["lenient"] = True
            else:
                context |= guess_tsv_quoting(probe, whole, self.escape is not None)
        if context["doubt"]:
            context["doubt"] = f"{name}: {context['doubt']}"
        return Header(start, context)

    def resync(self, data: memoryview, context: Context) -> int | None:
        """Finds a line end after which rows parse cleanly: others may be inside quoted cells."""
        for line_end in islice(_LINE_ENDS.finditer(data), 256):
            at = line_end.end()
            if not self.scan(data[at : at + _PROBE_BYTES // 16], context, final=False).bad:
                return at
        return None

    def scan(self, data: memoryview, context: Context, final: bool) -> Scan:
        """Finds the rows, and tallies the kinds of cell in each column."""
        found, consumed, tallies, faults = _core.csv_scan(
            self._dialect(context), data, final, self.max_record_bytes
        )
        starts, names = np.frombuffer(found, np.int64), context["names"]
        clues, tally = np.split(np.frombuffer(tallies, np.int64).reshape(-1, 4), [len(CLUES)])
        tally = tally.reshape(len(names), len(_KINDS), 4)
        # Unless decimal= is given, decimal commas are expected only if the delimiter is ";".
        aliases = {} if self.decimal or context["delimiter"] == ";" else _WITHOUT_DECIMAL_COMMA
        aliases = aliases if self.booleans else aliases | {"bool": "text"}
        columns: dict[str, dict[str, Any]] = {name: {} for name in names}
        for column, index in np.argwhere(tally[:, :, 0]).tolist():
            count, record, start, stop = tally[column, index].tolist()
            kind = aliases.get(_KINDS[index], _KINDS[index])
            _add_tally(columns[names[column]], kind, [count, record, _excerpt(data[start:stop])])
        bad = []
        for offset, fault, cells in np.frombuffer(faults, np.int64).reshape(-1, 3).tolist():
            row = _excerpt(data[offset:])
            escapes = " If backslashes are escapes, see escape= and escape_unquoted=."
            escapes *= b"\\" in bytes(data[offset : offset + 4096])
            reason = _FAULTS[fault].format(row=row, cells=cells, width=len(names), escapes=escapes)
            bad.append(BadRecord(offset, reason))
        survey = {"records": len(starts), "columns": columns, "doubt": context["doubt"]}
        for kind, rows in suspect_rows(data, starts, names, context["delimiter"], final):
            survey[kind] = [len(rows), rows[0], _excerpt(data[starts[rows[0]] :])]
        for clue, (count, record, start, stop) in zip(CLUES, clues.tolist(), strict=True):
            if count:
                survey[clue] = [count, record, _excerpt(data[start:stop])]
        return Scan(starts, consumed, survey, bad)

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        """Adds up the tallies, and renumbers their example records to count from the first."""
        records = 0
        columns: dict[str, dict[str, Any]] = {}
        suspects: dict[str, Any] = {}
        for survey in surveys:
            for kind in filter(survey.__contains__, (*SUSPECT_KINDS, *CLUES)):
                count, record, row = survey[kind]
                _add_tally(suspects, kind, [count, records + record, row])
            for name, kinds in survey["columns"].items():
                merged = columns.setdefault(name, {})
                for kind, (count, record, cell) in kinds.items():
                    _add_tally(merged, kind, [count, records + record, cell])
            records += survey["records"]
        doubt = next((survey["doubt"] for survey in surveys if survey["doubt"]), None)
        return {"records": records, "columns": columns, "doubt": doubt, **suspects}

    def spec(self, survey: Survey) -> Spec:
        """Chooses each column's type, and warns of anything that suggests a misread file."""
        if unknown := set(self.as_text) - survey["columns"].keys():
            raise UnknownFieldError.among(min(unknown), survey["columns"])
        if survey["doubt"]:
            warn(survey["doubt"])
        for warning in quoting_warnings(survey, self.quoting, self.escape, self.escape_unquoted):
            warn(warning)
        for kind in filter(survey.__contains__, SUSPECT_KINDS):
            count, record, row = survey[kind]
            warn(
                f"Record {record:,}, {row!r}, {SUSPECT_KINDS[kind]}"
                f"{f' (in all, {count:,} do)' * (count > 1)}. It is read as a record "
                "like any other. If it is none, delete it from the file, or filter it out."
            )
        columns, records = survey["columns"], survey["records"]
        if in_some := [name for name, kinds in columns.items() if _cell_count(kinds) < records]:
            warn(
                f"Only some files have the columns {', '.join(map(repr, in_some[:8]))}. Check that "
                "every file has a header, and spells it alike."
            )
        textual = self._text_kinds(set().union(*columns.values()))
        return {name: self._field(name, kinds, textual, records) for name, kinds in columns.items()}

    def _text_kinds(self, seen: set[str]) -> set[str]:
        """The kinds of cell that make a column text, given the kinds `seen` in all columns."""
        if self.decimal:
            return {"text", "comma"} if self.decimal == "." else {"text", "point", "grouped"}
        points = "point" in seen and "comma" not in seen
        return {"text", "stray"} if points else {"text", "stray", "grouped"}

    def _field(self, name: str, tallies: dict[str, Any], textual: set[str], records: int) -> Field:
        """Chooses int64, float64, bool or str for a column, from the tallies of its cells.

        Warns if a few cells make a column of numbers or booleans text.
        """
        kinds = {kind: tally for kind, tally in tallies.items() if kind != "null"}
        nullable = _cell_count(kinds) < records
        if "bool" in kinds and name not in self.as_text:
            if len(kinds) == 1:
                return Field(np.dtype(np.bool_), (), nullable)
            booleans = kinds.pop("bool")
            if booleans[0] >= _cell_count(kinds):
                record, cell = min(tally[1:] for tally in kinds.values())
                warn(
                    f"Column {name!r} is mostly true and false, but is read as text because record "
                    f"{record:,} has {cell!r}. If that stands for no value, add it to "
                    f"null_values=. If text is right, say so with as_text=[{name!r}]."
                )
            _add_tally(kinds, "text", booleans)
        numbers = sum(tally[0] for kind, tally in kinds.items() if kind not in ("text", "special"))
        if name in self.as_text or not numbers:
            return Field(str, (), nullable)
        if kinds.keys() <= {"int", "wide"}:
            return Field(np.dtype(np.int64), (), nullable)
        faults = kinds.keys() & (textual | ({"wide"} if "text" not in kinds else set()))
        if not faults:
            return Field(np.dtype(np.float64), (), nullable)
        if numbers > kinds.get("text", [0])[0]:
            record, cell, kind = min((*kinds[kind][1:], kind) for kind in faults)
            remedy = _remedy(cell, kind, self.decimal)
            if kind == "text" and record == 0:
                remedy += " If the header has several rows, give skip_lines= and names=."
            warn(
                f"Column {name!r} is mostly numbers, but is read as text because record {record:,} "
                f"has {cell!r}. {remedy} If text is right, say so with as_text=[{name!r}]."
            )
        return Field(str, (), nullable)

    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        """Decodes rows, in one group for each distinct layout among their files."""
        assert isinstance(spec, dict)
        return decode_by_layout(records, repr, partial(self._decode_with, spec=spec))

    def _decode_with(self, records: Records, context: Context, spec: dict[str, Any]) -> Block:
        """Decodes rows whose files all have this context. Columns that they lack are absent."""
        count = len(records.which)
        present = {name: at for at, name in enumerate(context["names"]) if name in spec}
        wanted = np.array([(at, _TYPES.index(spec[name].dtype)) for name, at in present.items()])
        spans = tuple(records.buffers), records.which, records.starts, records.stops
        try:
            decoded = _core.csv_decode(self._dialect(context), *spans, wanted.astype(np.int64))
        except ValueError as error:
            raise BadFileError(f"a row is not as it was when it was indexed: {error}.") from None
        columns = dict(zip(present, decoded, strict=True))
        blank = (bytearray(8 * count + 8), bytearray(), bytearray([ABSENT]) * count)
        fields = {name: _column(field, *columns.get(name, blank)) for name, field in spec.items()}
        return Struct(fields, count)

    def _dialect(self, context: Context) -> Any:
        """The settings for parsing one file, as the tuple that the core takes."""
        nulls = tuple(value.encode() for value in self.null_values)
        shape = len(context["names"]), context["width"]
        marks = ord(context["delimiter"]), ord(context.get("escape") or "\0")
        flags = [
            bool(context.get(key)) for key in ("quoted", "spaced", "escape_unquoted", "lenient")
        ]
        return *marks, *flags, *shape, nulls

    def guessed_options(self, contexts: Sequence[Context], survey: Survey) -> dict[str, Any]:
        """The guesses on which these files agree, as options for reading a part of their rows."""
        keys = {"delimiter": "delimiter", "skip_lines": "skip_lines"}
        if "literal_quote" not in survey:
            keys["quoting"] = "quoted"
        if contexts[0].get("escape"):
            keys["escape_unquoted"] = "escape_unquoted"
        found = {option: {one.get(key) for one in contexts} for option, key in keys.items()}
        return {name: one.pop() for name, one in found.items() if len(one) == 1 and None not in one}


def _excerpt(text: memoryview) -> str:
    """The start of the first line of `text`, to show in a message."""
    return str(_LINE_ENDS.split(bytes(text[:60]))[0], "utf-8", "ignore")


def _cell_count(kinds: dict[str, Any]) -> int:
    return sum(count for count, _, _ in kinds.values())


def _add_tally(kinds: dict[str, Any], kind: str, tally: list[Any]) -> None:
    """Adds a tally to `kinds[kind]`, keeping the earlier of the two examples."""
    count, *first = kinds.get(kind, [0, *tally[1:]])
    kinds[kind] = [count + tally[0], *min(first, tally[1:])]


def _remedy(cell: str, kind: str, decimal: str | None) -> str:
    """Advice for the user about a cell that kept its column from being numbers."""
    if kind == "wide":
        return "A float would round it."
    if kind != "text" and not decimal:
        return 'Give decimal="." or "," to say which is the decimal mark.'
    if re.search(r"[1-9]", cell):
        return "Only plain numbers are converted, with no thousands marks, units or leading zeros."
    return "If that stands for no value, add it to null_values=."


def _column(field: Field, buffer: Any, text: Any, nulls: Any) -> Block:
    """Wraps a column that the core filled. `buffer` holds numbers, or offsets into `text`."""
    states = np.frombuffer(nulls, np.uint8)
    values: Block
    if field.dtype is str:
        values = Strings(np.frombuffer(text, np.uint8), np.frombuffer(buffer, np.int64), text=True)
    else:
        values = Dense(np.frombuffer(buffer, field.dtype, len(states)), native=True)
    if states.any() and not field.nullable:
        raise BadFileError("a cell has become null since it was indexed.")
    return Nullable(values, states) if field.nullable else values
