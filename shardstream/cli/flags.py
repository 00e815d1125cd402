"""The options that several commands share, and the library objects that they stand for."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeAlias

import click

from shardstream import formats
from shardstream.dataset import Dataset
from shardstream.errors import MissingExtraError, UsageError, WorkerError
from shardstream.indexer.doubts import ALLOWABLE
from shardstream.manifest.manifest import StoredManifest
from shardstream.reading.reader import Reader
from shardstream.stages.corpus import opened
from shardstream.storage.waiting import RETRIES, STALL_TIMEOUT

Command: TypeAlias = Callable[..., None]
OpenArgs: TypeAlias = dict[str, Any]
"""The keyword arguments that say how files are read, as `ss.open` and `ss.index` take them."""

_WORDS = {"true": True, "false": False, r"\t": "\t"}
# The values of these options stay text, so that NaN, null and -999 need no quotes.
_TEXT_OPTIONS = {"as_text", "names", "null_values"}
_OPEN_KEYS = (
    "split",
    "partitions",
    "allow",
    "format",
    "encoding",
    "on_bad",
    "storage_options",
    "retries",
    "stall_timeout",
)
# Arguments of `ss.index`, which -O must not set.
_RESERVED = {"source", "output", "workers", "executor", "rescan"}


def _parse_pairs(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> dict[str, Any]:
    """Parses the values of a repeated KEY=VALUE option into a dict, as a click callback."""
    pairs = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key and equals):  # The message leaves out the text, which may be a secret.
            raise click.BadParameter("Give KEY=VALUE.")
        key = key.replace("-", "_")
        pairs[key] = _parse_value(value, key in _TEXT_OPTIONS)
    return pairs


def _parse_value(text: str, is_text: bool) -> Any:
    """Parses an option's value as JSON if it is JSON, and otherwise keeps it as text."""
    try:
        value = json.loads(text)
    except ValueError:
        value = _WORDS.get(text.lower(), text)
    return text if is_text and not isinstance(value, str | list) else value


def _parse_format(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    """Checks --format, as a click callback. Only an unknown name looks for installed formats."""
    if text is None:
        return None
    names = formats.NAMES if text.lower() in formats.NAMES else formats.names()
    return click.Choice(names, case_sensitive=False).convert(text, option, context)


def _workers(text: str) -> int | str:
    """Parses the value of --workers."""
    if text != "auto" and not text.isdecimal():
        raise ValueError(f"{text!r} is neither a number, 0 or more, nor 'auto'.")
    return text if text == "auto" else int(text)


source = click.argument("source", nargs=-1, required=True)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
workers = click.option(
    "--workers", type=_workers, default="auto", metavar="N", help="By default, one for each core."
)
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Work on this Dask cluster.")


def open_options(command: Command) -> Command:
    """Decorates a command with the options that say how files are read.

    The command gets them all in one dict, as its argument `open_args`.
    """

    @click.option("--split", metavar="NAME", help="Take the files of this split, or else 'all'.")
    @click.option(
        "--partitions/--no-partitions",
        default=True,
        help="Whether key=value folders give fields. By default they do.",
    )
    @click.option(
        "--allow",
        type=click.Choice(ALLOWABLE),
        multiple=True,
        metavar="KIND",
        help=f"Settle a warning about the files: {', '.join(ALLOWABLE)}.",
    )
    @click.option(
        "--format",
        callback=_parse_format,
        metavar="NAME",
        help=f"That of SOURCE, by default told from its files: {', '.join(formats.NAMES)}, "
        "or an installed format.",
    )
    @click.option("--encoding", default="utf-8", metavar="NAME", help="Of text that is not UTF-8.")
    @click.option("--record-path", metavar="KEYS", help="Of the array of records in a JSON object.")
    @click.option(
        "--on-bad",
        type=click.Choice(["error", "skip"]),
        default="error",
        help="Stop at a bad record (the default), or leave it out and report it.",
    )
    @click.option(
        "-O",
        "--option",
        "format_options",
        multiple=True,
        callback=_parse_pairs,
        metavar="KEY=VALUE",
        help="A format's option, as text or JSON: dtype=uint16, 'null_values=[\"NA\"]'.",
    )
    @click.option(
        "--storage-option",
        "storage_options",
        multiple=True,
        callback=_parse_pairs,
        metavar="KEY=VALUE",
        help="An fsspec option for remote files, such as anon=true.",
    )
    @click.option(
        "--retries",
        type=click.IntRange(0),
        default=RETRIES,
        metavar="N",
        help=f"How often a request to a store is tried again. By default {RETRIES}.",
    )
    @click.option(
        "--stall-timeout",
        type=click.FloatRange(0, min_open=True),
        default=STALL_TIMEOUT,
        metavar="SECONDS",
        help=f"A request that gives no byte for so long has failed. By default {STALL_TIMEOUT}.",
    )
    @wraps(command)
    def run(format_options: OpenArgs, record_path: str | None, **given: Any) -> None:
        if record_path is not None:
            format_options["record_path"] = record_path
        args = {key: given.pop(key) for key in _OPEN_KEYS}
        if taken := format_options.keys() & {*args, *_RESERVED}:
            raise click.UsageError(f"{min(taken)!r} is not an option of a format.")
        command(open_args=args | format_options, **given)

    return run


def dataset_of(manifest: StoredManifest) -> Dataset:
    return Dataset(opened(manifest, Reader(manifest)))


@contextmanager
def executor_at(address: str | None) -> Iterator[Executor | None]:
    """Connects to the Dask scheduler of --scheduler and gives its executor, or None without one."""
    if address is None:
        yield None
        return
    try:
        import distributed
    except ImportError:
        raise MissingExtraError('--scheduler needs Dask: pip install "shardstream[dask]"') from None
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"No Dask scheduler answers at {address}: {error}") from None
    with client:
        try:
            yield client.get_executor(pure=False)
        except (distributed.KilledWorker, CancelledError) as error:
            raise WorkerError(f"The cluster at {address} gave up: {error}") from None
