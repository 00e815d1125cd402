"""Printing results on standard output, as tables or as JSON.

Everything is escaped, so that nothing in data or in a file's name can control the terminal.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import click

from shardstream.manifest.manifest import StoredManifest

# Control characters, line separators, the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(r"[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape(text: str) -> str:
    """Escapes the characters that a terminal would act on, as JSON does, so JSON stays valid."""
    return _UNSAFE.sub(lambda match: json.dumps(match[0], ensure_ascii=True)[1:-1], text)


def print_json(value: Any) -> None:
    click.echo(escape(json.dumps(value, ensure_ascii=False)).encode())


def print_table(rows: Iterable[Sequence[str]], align: str = "ll") -> None:
    """Prints rows in columns, never wrapped or cut. `align` has "l" or "r" for each column."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(justify="right" if side == "r" else "left") for side in align)
    table = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(escape(cell)) for cell in row))
    console = Console(width=1 << 30)
    for segments in console.render_lines(table, pad=False):
        line = "".join(segment.text for segment in segments).rstrip()
        click.echo(line.encode(console.encoding, "backslashreplace"))


def print_facts(facts: dict[str, Any], as_json: bool) -> None:
    """Prints named values as a table of two columns, or as one JSON object."""
    if as_json:
        print_json(facts)
    else:
        print_table((name.replace("_", " "), _format_fact(name, facts[name])) for name in facts)


def manifest_facts(manifest: StoredManifest) -> dict[str, Any]:
    """The summary of a manifest that most commands print."""
    return {
        "records": len(manifest),
        **({"corpus_records": manifest.records} if manifest.selection else {}),
        "files": manifest.file_count,
        "bytes": manifest.stored_bytes,
        "plain_bytes": manifest.nbytes,
        "bad_records": manifest.bad_records,
        "format": manifest.format.name,
        "manifest": manifest.path,
    }


def _format_fact(name: str, value: int | str) -> str:
    from rich.filesize import decimal

    if isinstance(value, str):
        return value
    return f"{value:,} ({decimal(value)})" if "bytes" in name and value >= 1000 else f"{value:,}"
