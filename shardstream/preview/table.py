"""The table of a Dataset's fields and first rows, as HTML."""

from collections.abc import Generator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

from shardstream.blocks.infer_spec import spec_of
from shardstream.blocks.spec import Spec
from shardstream.engine.random_access import RandomAccess
from shardstream.passes.cloning import cloned
from shardstream.passes.run import Pass
from shardstream.preview.cells import cell, text
from shardstream.preview.time_limit import run_for
from shardstream.stages.base import Stage

_SECONDS = 2.0
_ROWS, _COLUMNS = 5, 30
_HTML_BYTES = 256 << 10
_LEFT = 'style="text-align: left; vertical-align: top"'


def as_html(root: Stage, title: str) -> str:
    """The title, and as many of the first rows as can be had quickly. A failure becomes a note."""
    table = _Table()
    try:
        if not run_for(_SECONDS, lambda: table.fill(root)):
            table.note = f"Stopped reading rows after {_SECONDS:g} seconds."
    except RuntimeError as error:  # No thread could be started.
        table.note = f"Cannot read rows: {error}"
    # The classes keep Jupyter from taking text between dollar signs for mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><code>{text(title, 1000)}</code></p>'
        f"{table.html()}</div>"
    )


class _Table:
    """Rows of cells in HTML, which one thread adds to while another may show those so far."""

    def __init__(self) -> None:
        self.note = ""
        self._types: dict[Any, str] = {}
        self._rows: list[dict[Any, str]] = []

    def fill(self, root: Stage) -> None:
        try:
            self._read(root)
        except (Exception, SystemExit) as error:
            notes = getattr(error, "__notes__", [])
            self.note = " ".join([f"Reading a row raised {type(error).__name__}: {error}", *notes])

    def html(self) -> str:
        """The table so far, with the note below it."""
        types, rows, note = self._types, self._rows.copy(), self.note
        names = list(dict.fromkeys([*types, *(name for row in rows for name in row)]))
        if len(names) > _COLUMNS:
            names, note = names[:_COLUMNS], f"Only the first {_COLUMNS} fields are shown. {note}"
        head = "".join(
            f"<th {_LEFT}>{text(str(name))}<br><small>{types.get(name, '')}</small></th>"
            for name in names
        )
        cells = ("".join(f"<td {_LEFT}>{row.get(n, '')}</td>" for n in names) for row in rows)
        body = "".join(f"<tr><th>{number}</th>{row}</tr>" for number, row in enumerate(cells))
        table = f"<table><thead><tr><th></th>{head}</tr></thead><tbody>{body}</tbody></table>"
        return (table if names else "") + (f"<p>{text(note, 1000)}</p>" if note else "")

    def _read(self, root: Stage) -> None:
        """Reads rows through copies of the functions, so that those with state are not moved on."""
        copy, uncopied = cloned(root)
        if copy.spec is not None:
            self._describe(copy.spec)
        if uncopied:
            self.note = f"No rows are read, since that could disturb a function's {uncopied[0]}."
            return
        elements, room = [], _HTML_BYTES
        with closing(_elements(copy)) as first:
            for element in islice(first, _ROWS):
                row = {}
                for name, value in _columns(element).items():
                    row[name] = cell(value) if room > 0 else "…"
                    room -= len(row[name])
                self._rows.append(row)
                if copy.spec is None:
                    elements.append(dict(element) if isinstance(element, Mapping) else element)
                    self._describe(spec_of(elements))

    def _describe(self, spec: Spec) -> None:
        self._types = {name: text(repr(field)) for name, field in _columns(spec).items()}


def _elements(root: Stage) -> Generator[Any, None, None]:
    """Yields epoch 0. With a length, nothing is fetched or computed ahead."""
    if root.length is None:
        with closing(Pass().blocks(root)) as blocks:
            for block in blocks:
                yield from block
    else:
        yield from map(RandomAccess(root).element, range(root.length))


def _columns(value: Any) -> dict[Any, Any]:
    """An element's or a spec's first fields by name. One past `_COLUMNS` shows there are more."""
    if isinstance(value, Mapping):
        return dict(islice(value.items(), _COLUMNS + 1))
    return dict(enumerate(value[: _COLUMNS + 1])) if isinstance(value, tuple) else {"": value}
