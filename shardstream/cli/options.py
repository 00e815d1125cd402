"""The options that several commands share, and what they turn into."""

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
from shardstream.manifest.manifest import Manifest
from shardstream.manifest.reader import Reader
from shardstream.stages.files import opened

Command: TypeAlias = Callable[..., None]
How: TypeAlias = dict[str, Any]
"""How files are read: the keywords that `ss.open` and `ss.index` share."""

_WORDS = {"true": True, "false": False, r"\t": "\t"}
_OF_TEXT = {"as_text", "names", "null_values"}  # So that NaN, null and -999 can be given bare.
_NOT_OF_FORMATS = {"source", "output", "workers", "executor", "rescan"}


def _pairs(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> dict[str, Any]:
    pairs = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key and equals):  # It is not shown, as it may be a secret.
            raise click.BadParameter("Give KEY=VALUE.")
        key = key.replace("-", "_")
        pairs[key] = _value(value, key in _OF_TEXT)
    return pairs


def _value(text: str, of_text: bool) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        value = _WORDS.get(text.lower(), text)
    return text if of_text and not isinstance(value, str | list) else value


def _workers(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise ValueError(f"{text!r} is neither a number, 0 or more, nor 'auto'.")
    return text if text == "auto" else int(text)


source = click.argument("source", nargs=-1, required=True)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
workers = click.option(
    "--workers", type=_workers, default="auto", metavar="N", help="By default, one for each core."
)
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Work on this Dask cluster.")


def reading(command: Command) -> Command:
    """Adds the options for how files are read, which the command gets as `how`."""

    @click.option(
        "--format",
        type=click.Choice(formats.NAMES, case_sensitive=False),
        metavar="NAME",
        help=f"That of SOURCE, by default told from its files: {', '.join(formats.NAMES)}.",
    )
    @click.option("--encoding", default="utf-8", metavar="NAME", help="Of text that is not UTF-8.")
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
        callback=_pairs,
        metavar="KEY=VALUE",
        help="A format's option, as text or JSON: dtype=uint16, 'null_values=[\"NA\"]'.",
    )
    @click.option(
        "--storage-option",
        "storage_options",
        multiple=True,
        callback=_pairs,
        metavar="KEY=VALUE",
        help="An fsspec option for remote files, such as anon=true.",
    )
    @wraps(command)
    def run(format_options: How, **given: Any) -> None:
        how = {key: given.pop(key) for key in ("format", "encoding", "on_bad", "storage_options")}
        if taken := format_options.keys() & {*how, *_NOT_OF_FORMATS}:
            raise click.UsageError(f"{min(taken)!r} is not an option of a format.")
        command(how=how | format_options, **given)

    return run


def dataset_of(manifest: Manifest) -> Dataset:
    return Dataset(opened(manifest, Reader(manifest)))


@contextmanager
def executor_at(address: str | None) -> Iterator[Executor | None]:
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
