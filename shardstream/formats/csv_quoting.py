"""Guessing what a CSV file's quotes and escapes mean, where the options do not say.

A guess is made by scanning the file's first rows in several ways. The scan of the whole file then
tallies the clues that speak against it, and those become warnings.
"""

from collections.abc import Callable, Iterator
from typing import Any

from shardstream.formats.interface import Context, Scan, Survey

# In the order of Clue in csv_parser.h. These names are stored in surveys.
CLUES = ("literal_quote", "joined_rows", "escaped_quote", "doubled_escape", "lone_escape")


def guess_tsv_quoting(probe: Callable[..., Scan], whole: bool, has_escape: bool) -> Context:
    """Guesses whether the quote marks in a TSV file are text. Gives changes to its context.

    Many TSV files have no quoting, and heeding their quote marks would join lines together. If the
    first rows do not tell, the file is `lenient`: that is then decided for each later row.

    `probe(**changes)` scans the first rows with those changes to the context. `whole` says that
    these are all the file's rows.
    """
    literal, quoted = probe(quoted=False), probe(quoted=True)
    if quoted.bad and not has_escape and not probe(escape="\\").bad:
        return {}  # The quotes are escaped, and the scan will ask for escape=.
    if len(literal.bad) < len(quoted.bad) and len(literal.bad) * 10 <= len(literal.starts):
        return {"quoted": False}
    if literal.bad or len(literal.starts) <= len(quoted.starts) + (not whole):
        return {"lenient": len(literal.bad) <= len(quoted.bad)}
    doubt = (
        "each line has as many cells as the header, so quote marks were taken for text. Give "
        "quoting=True if they enclose cells of several lines, or else quoting=False."
    )
    return {"quoted": False, "doubt": doubt}


def escapes_unquoted_cells(probe: Callable[..., Scan]) -> bool:
    """Guesses whether escapes count outside quotes, as in Python's files and not in Spark's."""
    spark = probe(escape_unquoted=False)
    if spark.bad:
        return not probe(escape_unquoted=True).bad
    return "escaped_quote" in spark.survey and "lone_escape" not in spark.survey


def quoting_warnings(
    survey: Survey, quoting: bool | None, escape: str | None, unquoted: bool | None
) -> Iterator[str]:
    """Yields a warning for each clue in `survey` that the options given do not settle."""

    def example(tally: list[Any]) -> str:
        return f"Record {tally[1]:,}, {tally[2]!r},"

    if tally := survey.get("literal_quote"):
        yield (
            f"{example(tally)} has a quote that would spoil it or swallow the rows below. Quote "
            f"marks were taken for text in such rows ({tally[0]:,} in all), and in no others. Give "
            "quoting=False if they are always text. If they enclose cells, give quoting=True, and "
            "escape= if quotes within cells are escaped."
        )
    if quoting is None and (tally := survey.get("joined_rows")):
        yield (
            f"{example(tally)} has a quoted cell of several lines, each of which could be a row. "
            "Give quoting=True if it is one cell, or quoting=False if quote marks are text."
        )
    tally = survey.get("escaped_quote")
    if escape is None and tally:
        yield (
            f"{example(tally)} has a backslash before a quote, which was read as text. Give "
            r'escape="\\" if it escapes the quote, or else escape="".'
        )
    if not tally and "lone_escape" not in survey:
        tally = survey.get("doubled_escape")
    if escape not in (None, "", '"') and unquoted is None and tally:
        yield (
            f"{example(tally)} has {escape!r} in a cell without quotes, which was read as text, as "
            "Spark writes it. Give escape_unquoted=False if that is right, or escape_unquoted=True "
            "if it is an escape there too, as Python's csv module writes it."
        )
