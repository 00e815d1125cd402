"""Spotting CSV rows that may not be what they are read as. The user only gets a warning.

A record may be a row of totals or a repeated header, and a header may be a record.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from shardstream.blocks.columns import Array, Indices

# The keys are stored in surveys. The values are the wording of the warnings.
SUSPECT_KINDS = {
    "totals": "ends its file and looks like a row of totals",
    "headers": "repeats the header, as where files were joined end to end",
}
_TOTAL = re.compile(
    r"(grand |sub-?)?(total[es]?|totaal|sum|summe|gesamt(summe)?|итого|合计|总计|合計)"
    r" ?(:|\(.*\))?",
    re.IGNORECASE,
)
_ADDRESS_OR_SUFFIX = re.compile(r"://|(?<=\w)@(?=\w)|\.[A-Za-z]\w{1,4}$")
is_number = re.compile(r"-?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?").fullmatch


def suspect_rows(
    data: memoryview, starts: Indices, names: Sequence[str], delimiter: str, final: bool
) -> Iterator[tuple[str, Sequence[int]]]:
    """Yields each of `SUSPECT_KINDS` that occurs in scanned `data`, with its rows' numbers."""
    if final and len(starts) and _is_totals(data[starts[-1] :], delimiter):
        yield "totals", [len(starts) - 1]
    if len(names) > 1:  # In a list of single words, the column's name may well be one of them.
        spellings = [
            mark + delimiter.join(quote + name + quote for name in names).encode()
            for quote in ("", '"')
            for mark in (b"", codecs.BOM_UTF8)
        ]
        text = np.frombuffer(data, np.uint8)
        firsts = text.take(starts)
        found = [at for line in spellings for at in _lines(text, starts[firsts == line[0]], line)]
        if rows := starts.searchsorted(sorted(found)).tolist():
            yield "headers", rows


def _is_totals(row: memoryview, delimiter: str) -> bool:
    """Whether a row's first filled cell is a word such as "Total", and a number follows it."""
    line = str(re.split(rb"[\r\n]", row[:4096], maxsplit=1)[0], "utf-8", "ignore")
    first, *rest = [cell for part in line.split(delimiter) if (cell := part.strip('" '))] or [""]
    return bool(_TOTAL.fullmatch(first) and re.search(r"\d", "".join(rest)))


def _lines(text: Array, starts: Indices, line: bytes) -> list[int]:
    """Those of the offsets `starts` at which `text` has exactly the line `line`."""
    found = starts[: starts.searchsorted(len(text) - len(line), "right")]
    for offset, byte in enumerate(line):
        if not len(found := found[text[offset:][found] == byte]):
            return []
    return [at for at in found.tolist() if text[at + len(line) :][:1].tobytes() in b"\r\n"]


def looks_like_record(header: list[str], body: list[list[str]]) -> bool:
    """Whether the row that was taken for the header looks like data, given the rows below it."""
    return (
        looks_like_numbers(header) or _looks_like_sentences(header) or _resembles_body(header, body)
    )


def looks_like_numbers(cells: list[str]) -> bool:
    """Whether a header holds numbers that look like data.

    Years and column numbers are accepted as names, since they rise in even steps.
    """
    numbers = [cell for cell in cells if is_number(cell)]
    if not all(number.isdecimal() and len(number) < 19 for number in numbers):
        return True
    steps = {int(after) - int(before) for before, after in pairwise(numbers)}
    if steps:
        return len(steps) > 1 or min(steps) <= 0
    return bool(numbers) and len(numbers[0]) != 4 and cells not in (["0"], ["", "0"])


def _looks_like_sentences(cells: list[str]) -> bool:
    """Whether a header is mostly sentences, as the first row of a file of translations is.

    Questions are accepted as names, and so is "No.".
    """
    ended = [cell for cell in cells if cell.endswith((".", "!", "。"))]
    return 2 * len(ended) > len(cells) and any(" " in cell for cell in ended)


def _resembles_body(header: list[str], body: list[list[str]]) -> bool:
    """Whether the header looks like the rows below it, and so may be a record.

    It does if a name recurs in its own column, as a class label would, or has its cells' pattern.
    """
    rows = [row for row in body if [cell.lstrip("\ufeff") for cell in row] != header]
    alike = False
    for name, *cells in zip(header, *rows, strict=False):
        column = list(filter(None, cells))
        if not name or not column or is_number(name):
            continue
        if all(map(is_number, column)):  # A word above a column of numbers is surely a name.
            return False
        pattern = _pattern(name)
        alike |= column.count(name) > max(1, len(cells) // 10)
        alike |= bool(pattern) and all(_pattern(cell) == pattern for cell in column)
    return alike


def _pattern(cell: str) -> str | None:
    """What a cell shares with others of its sort: URLs, e-mails, file names, dates or codes.

    Plain words give None.
    """
    if mark := _ADDRESS_OR_SUFFIX.search(cell):
        return mark[0]
    masked, runs = re.subn(r"\d+", "0", cell)
    return masked if runs else None
