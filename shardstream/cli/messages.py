"""Errors, warnings and logs, as plain lines on standard error."""

import logging
import re
import warnings
from contextlib import suppress

import click

from shardstream.cli.output import plain
from shardstream.errors import ShardstreamWarning

_FLAGS = ("format", "encoding", "on_bad", "by", "group", "stratify")
_FORMAT_OPTIONS = (
    *("as_text", "decimal", "delimiter", "names", "null_values", "quoting", "skip_lines"),
    *("dtype", "length", "step", "raw", "skip_blank"),
    *("max_depth", "max_record_bytes", "max_window_bytes"),
)
# The library's remedies name its keywords.
_SPELLINGS = {
    **{f"{name}=": f"--{name.replace('_', '-')}" for name in _FLAGS},
    **{f"{name}=": f"--option {name}=VALUE" for name in _FORMAT_OPTIONS},
    "storage_options": "--storage-option KEY=VALUE",
    "shuffle=False": "--no-shuffle",
    "None for the rest": "NAME=rest",
}
_KEYWORD = re.compile(rf"(?<=[ (`])(?:{'|'.join(_SPELLINGS)})")


def say(message: str) -> None:
    """A message goes on in indented lines. Any other line end is part of a name, or of data."""
    lines = [plain(line) for line in re.split(r"\n(?= )", message)]
    if words := [word for word in _KEYWORD.findall(message) if _SPELLINGS[word] not in message]:
        spellings = dict.fromkeys(f"{word} is {_SPELLINGS[word]}" for word in words)
        lines.append(f"  On the command line, {'; '.join(spellings)}.")
    with suppress(OSError):  # The exit status still tells.
        click.echo("\n".join(lines), err=True)


def listen() -> None:
    warnings.simplefilter("default", ShardstreamWarning)
    warnings.filterwarnings("ignore", ".* defaults=", ShardstreamWarning)  # No batch is made here.
    warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
    logging.basicConfig(handlers=[_Handler()])
    logging.getLogger("shardstream").setLevel(logging.INFO)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage())
