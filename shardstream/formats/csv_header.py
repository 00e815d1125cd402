"""Finding a CSV file's delimiter and its header, from its first rows.

Where a guess could cost a record, it comes with a doubt, which becomes a warning.
"""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, pairwise
from typing import NamedTuple

from shardstream.errors import BadFileError
from shardstream.formats.lines import text_start

_DELIMITERS = "\t;,|"  # Of two that fit equally, the first is less likely to stand in a cell.
_SAMPLE_ROWS = 60
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_SEP_LINE = re.compile(rb'"?sep=([\t -~])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_ADDRESS_OR_SUFFIX = re.compile(r"://|(?<=\w)@(?=\w)|\.[A-Za-z]\w{1,4}$")
_is_number = re.compile(r"-?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?").fullmatch


class Layout(NamedTuple):
    start: int
    """Where the records begin."""
    delimiter: str
    names: list[str]
    width: int
    """How many cells a row may have. Those past the named ones must be empty."""
    spaced: bool = False
    """Whether spaces after a delimiter belong to it."""
    doubt: str | None = None


class _Row(NamedTuple):
    cells: list[str]
    """Stripped of spaces."""
    start: int
    stop: int
    set_off: bool
    """Whether an empty row comes before it."""


def find_layout(
    head: bytes,
    name: str,
    delimiter: str | None,
    quoted: bool,
    skip_lines: int | None,
    names: Sequence[str] | None,
) -> Layout:
    start = text_start(head)
    for line in islice(_LINE.finditer(head, start), skip_lines or 0):
        start = line.end()
    if skip_lines and start == len(head):
        raise BadFileError(f"no header follows skip_lines={skip_lines} within its first MiB.")
    if declared := _SEP_LINE.match(head, start):
        delimiter, start = delimiter or declared[1].decode(), declared.end()
    readings = []
    for candidate in delimiter or _DELIMITERS:
        rows = _sample(head, start, candidate, quoted)
        at = _header_row(rows) if skip_lines is None and names is None else 0
        if rows and (delimiter or len(rows[at].cells) > 1):
            fitting = sum(len(row.cells) == len(rows[at].cells) for row in rows[at:])
            plain = not at and fitting >= 0.9 * len(rows)
            readings.append(((plain, fitting), candidate, rows, at))
    lone = delimiter or ("\t" if re.search(r"\.(tsv|tab)\b", name.lower()) else ",")
    fallback = readings or [((False, 0), lone, _sample(head, start, lone, quoted), 0)]
    _, delimiter, rows, at = max(fallback, key=lambda reading: reading[0])
    if names is not None:
        return Layout(start, delimiter, list(names), len(names))
    if not rows:
        return Layout(start, delimiter, [], 0)
    return _layout(head, delimiter, quoted, rows[at:], titled=at > 0)


def _sample(head: bytes, start: int, delimiter: str, quoted: bool) -> list[_Row]:
    """The first rows that are not empty."""
    stop = start

    def decoded(line: re.Match[bytes]) -> str:
        nonlocal stop
        stop = line.end()
        return line[0].decode(errors="replace")

    rows: list[_Row] = []
    set_off = False
    lines = map(decoded, _LINE.finditer(head, start))
    quote = '"' if quoted else None
    with suppress(csv.Error):  # A cell past the module's limit ends the sample early.
        for cells in csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True):
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                rows.append(_Row(stripped, start, stop, set_off))
            start, set_off = stop, not any(stripped)
            if len(rows) == _SAMPLE_ROWS:
                break
    return rows


def _header_row(rows: list[_Row]) -> int:
    """Which row is the header: the first, unless that is plainly no part of the table."""
    if len(rows) < 2:
        return 0
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    return _after_details(rows, width) or _after_titles(rows, width)


def _after_details(rows: list[_Row], width: int) -> int:
    """A row of names that follows an empty row and leads others, if none above it is like those."""
    for at, row in enumerate(rows[:-1]):
        if not at or not row.set_off or rows[at + 1].set_off or len(row.cells) != width:
            continue
        above, below = (
            [other.cells for other in part if len(other.cells) == width]
            for part in (rows[:at], rows[at + 1 :])
        )
        used = [column for column in range(width) if any(cells[column] for cells in below)]
        if any(map(_is_number, row.cells)) or not all(row.cells[n] for n in used if n):
            continue
        if numeric := [n for n in used if all(_is_number(cells[n] or "0") for cells in below)]:
            alike = any(all(_is_number(cells[n]) for n in numeric) for cells in above)
            return 0 if alike else at
        return at if all(cells[0] and not any(cells[min(2, width - 1) :]) for cells in above) else 0
    return 0


def _after_titles(rows: list[_Row], width: int) -> int:
    """The row that follows comments and rows of one cell, if it can be the header."""
    for at, (cells, _, _, set_off) in enumerate(rows):
        comment = cells[0].startswith("#") and len(cells) != width
        if any(cells[1:]) and not comment:
            fits = len(cells) == width and not _is_number(cells[0])
            return at if fits and (set_off or at + 1 < len(rows)) else 0
    return 0


def _layout(head: bytes, delimiter: str, quoted: bool, rows: list[_Row], titled: bool) -> Layout:
    header, *body = rows
    line = _checked(head[header.start : header.stop], delimiter, quoted)
    cells, width = list(header.cells), len(header.cells)
    filled = {column for row in body for column, cell in enumerate(row.cells) if cell}
    while not cells[-1] and len(cells) - 1 not in filled:
        cells.pop()
    if body and width not in filled and all(len(row.cells) == width + 1 for row in body):
        width += 1
    spaced = delimiter != " " and line.count(delimiter + " ") >= len(cells) - 1 > 0
    doubt = None
    if titled and not header.set_off:
        doubt = (
            f"the lines above {line[:60]!r} were taken for a title and left out. Give skip_lines= "
            "to say how many lines come before the header."
        )
    elif _looks_like_numbers(cells) or _looks_like_sentences(cells) or _is_like(header, body):
        doubt = (
            f"the header {line[:60]!r} looks like a record. If the file has no header, name its "
            "columns with names=."
        )
    return Layout(header.stop, delimiter, _distinct(cells), width, spaced, doubt)


def _checked(header: bytes, delimiter: str, quoted: bool) -> str:
    try:
        line = header.decode()
        if quoted and delimiter != "\t":
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except UnicodeError:
        raise BadFileError(
            'its header is not UTF-8 text. Give its encoding, such as encoding="cp1252".'
        ) from None
    except csv.Error:
        raise BadFileError(
            "a quote in its header is not closed at the end of its cell. Close it, or give "
            "quoting=False if quote marks are ordinary text in this file."
        ) from None
    return line.rstrip("\r\n")


def _looks_like_numbers(cells: list[str]) -> bool:
    """Years and column numbers do serve as names, but they come in a run."""
    numbers = [cell for cell in cells if _is_number(cell)]
    if not all(number.isdecimal() and len(number) < 19 for number in numbers):
        return True
    steps = {int(after) - int(before) for before, after in pairwise(numbers)}
    if steps:
        return len(steps) > 1 or min(steps) <= 0
    return bool(numbers) and len(numbers[0]) != 4 and cells not in (["0"], ["", "0"])


def _looks_like_sentences(cells: list[str]) -> bool:
    """As in a file of translations. Questions do serve as names, and so does "No."."""
    ended = [cell for cell in cells if cell.endswith((".", "!", "。"))]
    return 2 * len(ended) > len(cells) and any(" " in cell for cell in ended)


def _is_like(header: _Row, body: list[_Row]) -> bool:
    """Whether a name keeps coming in its column, as a label does, or has that column's pattern."""
    rows = [row.cells for row in body if [c.lstrip("\ufeff") for c in row.cells] != header.cells]
    alike = False
    for name, *cells in zip(header.cells, *rows, strict=False):
        column = list(filter(None, cells))
        if not name or not column or _is_number(name):
            continue
        if all(map(_is_number, column)):  # A word above numbers is no record's.
            return False
        pattern = _pattern(name)
        alike |= column.count(name) > max(1, len(cells) // 10)
        alike |= bool(pattern) and all(_pattern(cell) == pattern for cell in column)
    return alike


def _pattern(cell: str) -> str | None:
    """What addresses, files of one type, dates or codes have in common. Words have none."""
    if mark := _ADDRESS_OR_SUFFIX.search(cell):
        return mark[0]
    masked, runs = re.subn(r"\d+", "0", cell)
    return masked if runs else None


def _distinct(cells: list[str]) -> list[str]:
    """An unnamed third column is `column_3`, and a second `x` is `x_2`."""
    names: dict[str, None] = {}
    written, copies = set(cells), Counter[str]()
    for number, cell in enumerate(cells, 1):
        name = stem = cell or f"column_{number}"
        while name in names or (name != cell and name in written):
            copies[stem] += 1
            name = f"{stem}_{copies[stem] + 1}"
        names[name] = None
    return list(names)
