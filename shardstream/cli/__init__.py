"""The command line. Whatever goes wrong with the call, the data or the disk ends in a message."""

import os
import signal
import sys

import click

from shardstream import __version__
from shardstream.cli import cache, convert, head, index, info, messages, split, verify
from shardstream.errors import MissingExtraError, MissingFileError, ShardstreamError, UsageError

_FAILED, _WRONG_CALL = 1, 2
_SIGNALLED = 128


@click.group(
    commands=[module.command for module in (index, info, head, split, verify, convert, cache)],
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
    messages.listen()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNALLED + number))  # Cleans up.
    try:
        return _run()
    except KeyboardInterrupt:
        messages.say("Interrupted.")
        return _SIGNALLED + signal.SIGINT
    finally:
        _drop_unwritten()


def _run() -> int:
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
        messages.say(f"Error: {_complaint(error)}\n  See '{path} --help'.")
        return _WRONG_CALL
    except BrokenPipeError:
        return _SIGNALLED + signal.SIGPIPE
    except (ShardstreamError, OSError, MemoryError, RecursionError) as error:
        messages.say(f"Error: {str(error) or 'Out of memory.'}")
        wrong = isinstance(error, UsageError | MissingFileError | MissingExtraError)
        return _WRONG_CALL if wrong else _FAILED
    return 0


def _complaint(error: click.UsageError) -> str:
    """Of a missing option, click tells only the name."""
    if isinstance(error, click.MissingParameter) and isinstance(error.param, click.Option):
        return f"{error.param.opts[0]} {error.param.metavar} is missing. {error.param.help}"
    return error.format_message()


def _drop_unwritten() -> None:
    """Python would try to write it again as it exits, and complain."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
