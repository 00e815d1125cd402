"""The `shardstream` command. Each subcommand is in a `cmd_*.py`, and its docstring is its help.

A wrong call, bad data or failed storage ends in a short message, and never in a traceback.
"""

import os
import signal
import sys
from importlib import import_module

import click

from shardstream import __version__
from shardstream.cli import messages
from shardstream.errors import MissingExtraError, MissingFileError, ShardstreamError, UsageError

_SUBCOMMANDS = ("index", "info", "head", "split", "verify", "convert", "cache")

# Exit statuses. After a signal, shells expect 128 plus its number.
_FAILED, _WRONG_CALL = 1, 2
_SIGNALLED = 128


@click.group(
    commands=[import_module(f"{__name__}.cmd_{name}").command for name in _SUBCOMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def _commands() -> None:
    """Index, inspect and split corpora for training, in place.

    A SOURCE is a file, folder, glob, URL or manifest. The exit status is 0, 1 for bad data or
    failed storage, and 2 for a wrong call.

    \b
    Example:
      shardstream index corpus/
      shardstream split corpus/ train=0.9 test=0.1 -o splits/
    """


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit status."""
    messages.show_warnings_and_logs()
    # Exit by an exception, so that temporary files and workers are cleaned up.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNALLED + number))
    try:
        return _run()
    except KeyboardInterrupt:
        messages.say("Interrupted.")
        return _SIGNALLED + signal.SIGINT
    finally:
        _discard_unwritable_output()


def _run() -> int:
    """Invokes the subcommand, and turns each expected error into a message and an exit status."""
    try:
        with _commands.make_context("shardstream", sys.argv[1:]) as context:
            _commands.invoke(context)
    except click.exceptions.Exit as exit:
        return exit.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return _WRONG_CALL
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "shardstream"
        messages.say(f"Error: {_usage_message(error)}\n  See '{path} --help'.")
        return _WRONG_CALL
    except BrokenPipeError:
        return _SIGNALLED + signal.SIGPIPE
    except (ShardstreamError, OSError, MemoryError, RecursionError) as error:
        messages.say(f"Error: {str(error) or 'Out of memory.'}")
        wrong = isinstance(error, UsageError | MissingFileError | MissingExtraError)
        return _WRONG_CALL if wrong else _FAILED
    return 0


def _usage_message(error: click.UsageError) -> str:
    """The text of a usage error. For a missing option it adds the help, which click omits."""
    if isinstance(error, click.MissingParameter) and isinstance(error.param, click.Option):
        return f"{error.param.opts[0]} {error.param.metavar} is missing. {error.param.help}"
    return error.format_message()


def _discard_unwritable_output() -> None:
    """Drops output that cannot be flushed, or Python would try again at exit and complain."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
