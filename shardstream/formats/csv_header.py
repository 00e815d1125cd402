"""Guessing a CSV file's delimiter and header row from its first rows.

Where a wrong guess could cost a record, the result carries a warning for the user.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from shardstream.errors import BadFileError
from shardstream.formats.csv_suspects import looks_like_record
from shardstream.formats.csv_title import Row, find_header
from shardstream.formats.lines import text_start

_DELIMITERS = "\t;,|"  # Ties go to the earlier one, which is less likely to be inside a cell.
_SAMPLE_ROWS = 60
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_SEP_LINE = re.compile(rb'"?sep=([\t -~])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
QUOTE_ADVICE = (
    r'Mend it, give escape="\\" if quotes in cells are written as \", or give quoting=False if '
    "quote marks are ordinary text in this file."
)


class CsvLayout(NamedTuple):
    """How one CSV file is laid out: where its records start, and how to split them."""

    start: int
    """The offset of the first record."""
    delimiter: str
    names: list[str]
    width: int
    """How many cells a row may have. Those past the named ones must be empty."""
    spaced: bool = False
    """Whether spaces after a delimiter belong to it."""
    skip_lines: int | None = None
    """How many lines come before the header, if there is one."""
    doubt: str | None = None
    """A warning for the user, if a guess made here could have cost a record."""


class Quoting(NamedTuple):
    """How a file's cells are quoted and escaped, as far as the options say."""

    quoted: bool
    escape: str
    escape_unquoted: bool

    def rows(self, lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[list[str]]:
        """Splits lines into rows of cells, with Python's reader."""
        if escape := self.escape:
            # That reader drops every escape, so those that are text here are doubled for it.
            special = '"' + escape + (delimiter + "\r\n") * self.escape_unquoted
            pair = re.compile(f"{re.escape(escape)}([{re.escape(special)}])?")
            lines = (pair.sub(lambda at: at[0] if at[1] else at[0] * 2, line) for line in lines)
        return csv.reader(
            lines,
            delimiter=delimiter,
            quotechar='"' if self.quoted else None,
            escapechar=escape or None,
            skipinitialspace=True,
            strict=strict,
        )


def find_layout(
    head: bytes,
    name: str,
    delimiter: str | None,
    quoting: Quoting,
    skip_lines: int | None,
    names: Sequence[str] | None,
) -> CsvLayout:
    """Works out a file's layout from its first bytes, its name and the user's options.

    Each possible delimiter is tried, and the one that gives the most regular table wins.
    """
    start = text_start(head)
    for line in islice(_LINE.finditer(head, start), skip_lines or 0):
        start = line.end()
    if skip_lines and start == len(head):
        raise BadFileError(f"no header follows skip_lines={skip_lines} within its first MiB.")
    if declared := _SEP_LINE.match(head, start):
        delimiter, start = delimiter or declared[1].decode(), declared.end()
    if delimiter == quoting.escape:
        raise BadFileError(f"its delimiter {delimiter!r} cannot also be escape=.")
    readings = []
    for candidate in delimiter or _DELIMITERS:
        rows = _first_rows(head, start, candidate, quoting)
        at, other = find_header(rows) if rows and skip_lines is None and not names else (0, None)
        if rows and (delimiter or len(rows[at].cells) > 1):
            fitting = sum(len(row.cells) == len(rows[at].cells) for row in rows[at:])
            plain = not at and fitting >= 0.9 * len(rows)
            readings.append(((plain, fitting), candidate, rows, at, other))
    if readings:
        _, delimiter, rows, at, other = max(readings, key=lambda reading: reading[0])
    else:
        delimiter = delimiter or ("\t" if re.search(r"\.(tsv|tab)\b", name.lower()) else ",")
        rows, at, other = _first_rows(head, start, delimiter, quoting), 0, None
    if names is not None:
        return CsvLayout(start, delimiter, list(names), len(names))
    if not rows:
        return CsvLayout(start, delimiter, [], 0)
    layout = _layout(head, delimiter, quoting, rows[at:])
    if other is None:
        return layout
    taken, rival = (delimiter.join(rows[number].cells)[:60] for number in (at, other))
    return layout._replace(
        doubt=f"it is not clear whether it has a title. {taken!r} was taken for the header. Give "
        f"skip_lines={layout.skip_lines} if that is right, or "
        f"skip_lines={_lines_before(head, rows[other])} if the header is {rival!r}."
    )


def _lines_before(head: bytes, row: Row) -> int:
    return len(head[text_start(head) : row.start].splitlines())


def _first_rows(head: bytes, start: int, delimiter: str, quoting: Quoting) -> list[Row]:
    """Parses up to `_SAMPLE_ROWS` rows from the offset `start`, leaving out empty ones."""
    stop = start

    def decoded(line: re.Match[bytes]) -> str:
        nonlocal stop
        stop = line.end()
        return line[0].decode(errors="replace")

    rows: list[Row] = []
    after_blank = False
    lines = map(decoded, _LINE.finditer(head, start))
    with suppress(csv.Error):  # A cell past the module's limit ends the sample early.
        for cells in quoting.rows(lines, delimiter, strict=False):
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                rows.append(Row(stripped, start, stop, after_blank))
            start, after_blank = stop, not any(stripped)
            if len(rows) == _SAMPLE_ROWS:
                break
    return rows


def _layout(head: bytes, delimiter: str, quoting: Quoting, rows: list[Row]) -> CsvLayout:
    """The layout of a file whose header is `rows[0]`."""
    header, *body = rows
    line = _decode_header(head[header.start : header.stop], delimiter, quoting)
    cells, width = list(header.cells), len(header.cells)
    filled = {column for row in body for column, cell in enumerate(row.cells) if cell}
    while not cells[-1] and len(cells) - 1 not in filled:
        cells.pop()
    if body and width not in filled and all(len(row.cells) == width + 1 for row in body):
        width += 1
    spaced = delimiter != " " and line.count(delimiter + " ") >= len(cells) - 1 > 0
    doubt = None
    if looks_like_record(cells, [row.cells for row in body]):
        doubt = (
            f"the header {line[:60]!r} looks like a record. If the file has no header, name its "
            "columns with names=."
        )
    names, skipped = _unique_names(cells), _lines_before(head, header)
    return CsvLayout(header.stop, delimiter, names, width, spaced, skipped, doubt)


def _decode_header(header: bytes, delimiter: str, quoting: Quoting) -> str:
    """The header line as text. Raises `BadFileError` if it is not UTF-8 or is badly quoted."""
    try:
        line = header.decode()
        if quoting.quoted and delimiter != "\t":
            next(quoting.rows([line], delimiter, strict=True))
    except UnicodeError:
        raise BadFileError(
            'its header is not UTF-8 text. Give its encoding, such as encoding="cp1252".'
        ) from None
    except csv.Error:
        raise BadFileError(
            f"a quote in its header is not closed at the end of its cell. {QUOTE_ADVICE}"
        ) from None
    return line.rstrip("\r\n")


def _unique_names(cells: list[str]) -> list[str]:
    """Makes column names unique: an unnamed third column is `column_3`, a second `x` is `x_2`."""
    names: dict[str, None] = {}
    written, copies = set(cells), Counter[str]()
    for number, cell in enumerate(cells, 1):
        name = stem = cell or f"column_{number}"
        while name in names or (name != cell and name in written):
            copies[stem] += 1
            name = f"{stem}_{copies[stem] + 1}"
        names[name] = None
    return list(names)
