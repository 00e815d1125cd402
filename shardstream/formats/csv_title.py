"""Telling a title above a CSV file's header from the table itself.

The header is the first row that is as wide as the table, so no such row is ever left out. Narrower
rows above it are a title if they are comments, or if two of three signs agree.
"""

import re
from collections import Counter
from typing import NamedTuple

from shardstream.formats.csv_suspects import is_number, looks_like_numbers

_is_word = re.compile(r"(?!(#?n/?a|nan|null|none|-?inf)$).*[^\W\d]", re.IGNORECASE).match


class Row(NamedTuple):
    """One of a file's first rows that is not empty, with its byte range."""

    cells: list[str]
    """The cells, stripped of spaces."""
    start: int
    stop: int
    after_blank: bool
    """Whether an empty row comes just before this one."""

    @property
    def width(self) -> int:
        """The number of cells, less the empty ones with which a spreadsheet pads a row."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell)


def find_header(rows: list[Row]) -> tuple[int, int | None]:
    """The index of the header among `rows`, and of another row that may be it, if there is one."""
    sizes = Counter(len(row.cells) for row in rows if row.cells[0][:1] != "#" for _ in row.cells)
    size = max(sizes, key=sizes.__getitem__, default=len(rows[-1].cells))
    width = max(row.width for row in rows if len(row.cells) == size)
    at = [row.width == width and not _is_comment(row, size) for row in rows].index(True)
    title = [row for row in rows[:at] if not _is_comment(row, size)]
    if not title:
        return at, _second_header(rows, at)
    header, *body = rows[at:]
    padded = [row for row in title if len(row.cells) == size]
    lone_cells = all(row.width == 1 for row in title)

    # The signs: an empty row ends the title, the header has a word above a column of numbers, and
    # the title could not be this table's header.
    set_off, typed = _is_set_off(header, body), _heads_numbers(header, body)
    unlike = all(row.width == 1 for row in padded) and (
        not padded or width > 2 or (set_off and len(padded) == 1)
    )
    if padded and looks_like_numbers(header.cells):
        return 0, None
    if set_off + typed + unlike >= 2:
        return at, _second_header(rows, at)
    if lone_cells and not padded and body and not is_number(header.cells[0]):
        return at, 0  # The file may also be one column of text that holds delimiters.
    return 0, at if padded and body and (lone_cells or set_off or typed) else None


def _second_header(rows: list[Row], at: int) -> int | None:
    """The index of a row that would be the header if the rows from `at` to it were a title."""
    for number, row in enumerate(rows[at + 1 : -1], at + 1):
        body = rows[number + 1 :]
        if row.after_blank:
            words = all(map(_is_word, row.cells[: row.width])) and row.width > 1
            named = _heads_numbers(row, body) or (number == at + 1 and words)
            fits = _is_set_off(row, body) and not any(map(is_number, row.cells))
            return number if named and fits and row.cells != rows[at].cells else None
    return None


def _is_comment(row: Row, size: int) -> bool:
    """Whether a row begins with "#", and cannot be one of a table whose rows have `size` cells."""
    return row.cells[0][:1] == "#" and len(row.cells) != size


def _is_set_off(header: Row, body: list[Row]) -> bool:
    """Whether an empty row comes before the header, in a file that is not double-spaced."""
    return header.after_blank and not (body and all(row.after_blank for row in body))


def _heads_numbers(header: Row, body: list[Row]) -> bool:
    """Whether one of the header's cells is a word, with only numbers below it."""
    for column, name in enumerate(header.cells):
        cells = [cell for row in body for cell in row.cells[column : column + 1] if cell]
        if cells and all(map(is_number, cells)) and _is_word(name) and not is_number(name):
            return True
    return False
