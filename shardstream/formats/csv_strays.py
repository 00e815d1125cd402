"""Rows of a CSV file that are probably not records. They are read all the same, with a warning."""

import codecs
import re
from collections.abc import Iterator, Sequence

import numpy as np

from shardstream.blocks.columns import Indices

STRAYS = {
    "totals": "ends its file and looks like a row of totals",
    "headers": "repeats the header, as where files were joined end to end",
}
_TOTAL = re.compile(
    r"(grand |sub-?)?(total[es]?|totaal|sum|summe|gesamt(summe)?|итого|合计|总计|合計)"
    r" ?(:|\(.*\))?",
    re.IGNORECASE,
)


def strays(
    data: memoryview, starts: Indices, names: Sequence[str], delimiter: str, final: bool
) -> Iterator[tuple[str, Sequence[int]]]:
    """Each kind that is met, with the numbers of its rows."""
    if final and len(starts) and _is_totals(data[starts[-1] :], delimiter):
        yield "totals", [len(starts) - 1]
    if len(names) > 1:  # A list of words may well hold the word at its head.
        spellings = (
            mark + delimiter.join(quote + name + quote for name in names).encode()
            for quote in ("", '"')
            for mark in (b"", codecs.BOM_UTF8)
        )
        if rows := sorted(row for line in spellings for row in _spelled(data, starts, line)):
            yield "headers", rows


def _is_totals(row: memoryview, delimiter: str) -> bool:
    """Whether its first filled cell says so, and a figure follows."""
    line = str(re.split(rb"[\r\n]", row[:4096], maxsplit=1)[0], "utf-8", "ignore")
    label, *rest = [cell for part in line.split(delimiter) if (cell := part.strip('" '))] or [""]
    return bool(_TOTAL.fullmatch(label) and re.search(r"\d", "".join(rest)))


def _spelled(data: memoryview, starts: Indices, line: bytes) -> list[int]:
    """The numbers of the rows that are exactly `line`."""
    text = np.frombuffer(data, np.uint8)
    found = starts[: starts.searchsorted(len(data) - len(line), "right")]
    for offset, byte in enumerate(line):
        if not len(found := found[text[offset:][found] == byte]):
            return []
    ended = [at for at in found.tolist() if bytes(data[at + len(line) :][:1]) in b"\r\n"]
    numbers: list[int] = starts.searchsorted(ended).tolist()
    return numbers
