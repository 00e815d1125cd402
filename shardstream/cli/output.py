"""Results, on standard output. Nothing in data or in a name can steer the terminal."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import click

from shardstream.manifest.manifest import Manifest

# Control characters, line separators, the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(r"[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """The escapes are JSON's, so JSON keeps its meaning."""
    return _UNSAFE.sub(lambda match: json.dumps(match[0], ensure_ascii=True)[1:-1], text)


def print_json(value: Any) -> None:
    click.echo(plain(json.dumps(value, ensure_ascii=False)).encode())


def print_table(rows: Iterable[Sequence[str]], align: str = "ll") -> None:
    """`align` has an "l" or an "r" for each column. No cell is wrapped or cut."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(justify="right" if side == "r" else "left") for side in align)
    table = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    console = Console(width=1 << 30)
    for segments in console.render_lines(table, pad=False):
        line = "".join(segment.text for segment in segments).rstrip()
        click.echo(line.encode(console.encoding, "backslashreplace"))


def print_facts(facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(facts)
    else:
        print_table((name.replace("_", " "), _shown(name, value)) for name, value in facts.items())


def facts_of(manifest: Manifest) -> dict[str, Any]:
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


def _shown(name: str, value: int | str) -> str:
    from rich.filesize import decimal

    if isinstance(value, str):
        return value
    return f"{value:,} ({decimal(value)})" if "bytes" in name and value >= 1000 else f"{value:,}"
