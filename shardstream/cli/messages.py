"""Printing errors, warnings and logs as plain lines on standard error."""

import logging
import re
import warnings
from contextlib import suppress

import click

from shardstream import formats
from shardstream.cli.output import escape
from shardstream.errors import ShardstreamWarning

_FLAGS = (
    "format",
    "encoding",
    "on_bad",
    "record_path",
    "by",
    "group",
    "stratify",
    "split",
    "allow",
    "retries",
    "stall_timeout",
)
# The library's messages name Python keyword arguments. These are their command-line spellings.
_SPELLINGS = {
    **{f"{name}=": f"--{name.replace('_', '-')}" for name in _FLAGS},
    "storage_options": "--storage-option KEY=VALUE",
    "shuffle=False": "--no-shuffle",
    "None for the rest": "NAME=rest",
}


def say(message: str) -> None:
    """Prints a message, and how to spell on the command line any Python keywords that it names.

    A message continues only in indented lines. Any other line end comes from a file's name or from
    data, and is escaped.
    """
    lines = [escape(line) for line in re.split(r"\n(?= )", message)]
    options = {*formats.option_names(), "max_window_bytes"} if "=" in message else ()
    spelt = {f"{name}=": f"--option {name}=VALUE" for name in options} | _SPELLINGS
    named = re.findall(rf"(?<=[ (`])(?:{'|'.join(spelt)})", message)
    if words := [word for word in named if spelt[word] not in message]:
        spellings = dict.fromkeys(f"{word} is {spelt[word]}" for word in words)
        lines.append(f"  On the command line, {'; '.join(spellings)}.")
    with suppress(OSError):  # If standard error is broken, the exit status still shows a failure.
        click.echo("\n".join(lines), err=True)


def show_warnings_and_logs() -> None:
    """Sends warnings, and the library's progress logs, through `say`."""
    warnings.simplefilter("default", ShardstreamWarning)
    # Advice to give defaults= is about making batches, which no command does.
    warnings.filterwarnings("ignore", ".* defaults=", ShardstreamWarning)
    warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
    logging.basicConfig(handlers=[_LogHandler()])
    logging.getLogger("shardstream").setLevel(logging.INFO)


class _LogHandler(logging.Handler):
    """Prints log records through `say`."""

    def emit(self, record: logging.LogRecord) -> None:
        say("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage())
