"""A bar for a long pass over bytes. Only a terminal sees it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

_WORTH_SHOWING = 32 << 20


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives the function that tells it of more bytes."""
    if not (sys.stderr and sys.stderr.isatty()) or total < _WORTH_SHOWING:
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        yield partial(bar.advance, bar.add_task(title, total=total))
