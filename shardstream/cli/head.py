"""`shardstream head`: each line is JSON that `json.loads` reads, whatever the format."""

from datetime import date, time
from typing import Any

import click
import numpy as np

from shardstream.cli import options
from shardstream.cli.output import print_json
from shardstream.indexer.indexing import open_manifest


@click.command("head")
@options.source
@click.option("-n", "count", type=click.IntRange(0), default=10, metavar="N", help="By default 10.")
@click.option(
    "--field", "fields", multiple=True, metavar="NAME", help="Only this field; repeatable."
)
@options.reading
@options.as_json
def command(
    source: tuple[str, ...], count: int, fields: tuple[str, ...], how: options.How, as_json: bool
) -> None:
    """Print the first elements as JSON Lines.

    Arrays become lists, times ISO 8601, and bytes text, with \\xNN for what is not UTF-8.

    \b
    Example:
      shardstream head splits/test.manifest -n 3 --field text
    """
    ds = options.dataset_of(open_manifest(source, **how))
    elements = map(_jsonable, (ds.select(*fields) if fields else ds).take(count))
    if as_json:
        print_json({"elements": list(elements)})
    else:
        for element in elements:
            print_json(element)


def _jsonable(value: Any) -> Any:
    match value:
        case None | str() | int() | float():
            return value
        case bytes():
            return value.decode(errors="backslashreplace")
        case dict():
            return dict(zip(map(_key, value), map(_jsonable, value.values()), strict=True))
        case list() | tuple():
            return list(map(_jsonable, value))
        case np.ndarray() | np.generic():
            return _from_array(np.asarray(value))
        case date() | time():
            return value.isoformat()
    return str(value)


def _key(key: Any) -> Any:
    name = _jsonable(key)
    return str(name) if isinstance(name, list | dict) else name


def _from_array(array: np.ndarray[Any, Any]) -> Any:
    if array.dtype.names:
        return {name: _from_array(array[name]) for name in array.dtype.names}
    if array.dtype.kind in "biuf":
        return (array.astype(float) if array.dtype.kind == "f" else array).tolist()
    return _jsonable((array.astype(str) if array.dtype.kind in "Mmc" else array).tolist())
