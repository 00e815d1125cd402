"""Progress bars for long work. They are shown only on a terminal or in a notebook."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from time import monotonic

from shardstream._locks import Lock

_WORTH_SHOWING = 32 << 20
_REDRAW_SECONDS = 0.5

Advance = Callable[[int], None]


@contextmanager
def progress(title: str, total: int) -> Iterator[Advance]:
    """Shows a bar for `total` bytes, and yields a function that adds bytes to it."""
    if _in_notebook() or not (sys.stderr and sys.stderr.isatty()) or total < _WORTH_SHOWING:
        with notebook_progress(title, total) as advance:
            yield advance
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        yield partial(bar.advance, bar.add_task(title, total=total))


@contextmanager
def notebook_progress(title: str, total: int | None) -> Iterator[Advance]:
    """In a notebook, shows a bar while work lasts, and yields a function that adds to it.

    Without a `total` it shows only that the work goes on. Quick work shows nothing.
    """
    if not _in_notebook():
        yield lambda done: None
        return
    bar = _NotebookBar(title, total)
    # The context tells the kernel which cell the thread's output belongs to.
    drawing = threading.Thread(target=copy_context().run, args=[bar.draw], daemon=True)
    drawing.start()
    try:
        yield bar.advance
    finally:
        bar.ended.set()
        drawing.join()


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class _NotebookBar:
    """HTML's own bar, which needs no widgets, redrawn in place."""

    def __init__(self, title: str, total: int | None) -> None:
        self.ended = threading.Event()
        self._title, self._total, self._done = title, total, 0
        self._lock = Lock()

    def advance(self, done: int) -> None:
        with self._lock:
            self._done += done

    def draw(self) -> None:
        """Redraws the bar until the work ends, and then takes it away."""
        handle, began = sys.modules["IPython.display"].DisplayHandle(), monotonic()
        show = handle.display
        while not self.ended.wait(_REDRAW_SECONDS):
            show(self._bundle(monotonic() - began), raw=True)
            show = handle.update
        if show == handle.update:
            show({"text/html": "", "text/plain": ""}, raw=True)

    def _bundle(self, seconds: float) -> dict[str, str]:
        bar, status = "<progress></progress>", f"{seconds:.0f} s"
        if self._total:
            share = min(self._done / self._total, 1)
            bar, status = f'<progress value="{share:.3f}"></progress>', f"{share:.0%}, {status}"
        return {
            "text/html": f"{self._title} {bar} {status}",
            "text/plain": f"{self._title}: {status}",
        }
