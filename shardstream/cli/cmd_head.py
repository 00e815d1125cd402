"""`shardstream head`: prints the first elements as JSON, whatever the corpus's format."""

from datetime import date, time
from typing import Any

import click
import numpy as np

from shardstream.cli import flags
from shardstream.cli.output import print_json
from shardstream.indexer.build import open_manifest


@click.command("head")
@flags.source
@click.option("-n", "count", type=click.IntRange(0), default=10, metavar="N", help="By default 10.")
@click.option(
    "--field", "fields", multiple=True, metavar="NAME", help="Only this field; repeatable."
)
@flags.open_options
@flags.as_json
def command(
    source: tuple[str, ...],
    count: int,
    fields: tuple[str, ...],
    open_args: flags.OpenArgs,
    as_json: bool,
) -> None:
    """Print the first elements as JSON Lines.

    Arrays become lists, times ISO 8601, and bytes text, with \\xNN for what is not UTF-8.

    \b
    Example:
      shardstream head splits/test.manifest -n 3 --field text
    """
    ds = flags.dataset_of(open_manifest(source, **open_args))
    elements = map(_jsonable, (ds.select(*fields) if fields else ds).take(count))
    if as_json:
        print_json({"elements": list(elements)})
    else:
        for element in elements:
            print_json(element)


def _jsonable(value: Any) -> Any:
    """Converts any value to something that `json` can write, for display. This may lose detail."""
    match value:
        case None | str() | int() | float():
            return value
        case bytes():
            return value.decode(errors="backslashreplace")
        case dict():
            return dict(zip(map(_json_key, value), map(_jsonable, value.values()), strict=True))
        case list() | tuple():
            return list(map(_jsonable, value))
        case np.ndarray() | np.generic():
            return _from_array(np.asarray(value))
        case date() | time():
            return value.isoformat()
    return str(value)


def _json_key(key: Any) -> Any:
    name = _jsonable(key)
    return str(name) if isinstance(name, list | dict) else name


def _from_array(array: np.ndarray[Any, Any]) -> Any:
    """Converts an array to nested lists, or a structured array to a dict of those."""
    if array.dtype.names:
        return {name: _from_array(array[name]) for name in array.dtype.names}
    if array.dtype.kind in "biuf":
        return (array.astype(float) if array.dtype.kind == "f" else array).tolist()
    return _jsonable((array.astype(str) if array.dtype.kind in "Mmc" else array).tolist())
