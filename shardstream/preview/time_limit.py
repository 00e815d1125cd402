"""Running a user's pipeline for a limited time, whatever it waits for.

The work runs in a thread, so the caller never waits for a slow function or a stalled store. A trace
function ends that thread at the next safe place, so that it does not go on unseen.
"""

import sys
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType, ModuleType
from typing import Any

from shardstream.stages.seeding import saved_generators
from shardstream.workers.introspection import is_users

_CHECKED_MODULES = {
    "shardstream.blocks.infer_spec",
    "shardstream.stages.media",
    "shardstream.stages.evaluate",
    "shardstream.stages.functions",
}
"""Their loops run once for each element or request, and are ready for any of those to raise."""


class _OutOfTime(BaseException):
    """Ends the thread. It is no `Exception`, which `on_error` and users' functions would catch."""


def run_for(seconds: float, work: Callable[[], None]) -> bool:
    """Runs `work`, and says whether it ended in time. The global generators stay as they were."""
    over = threading.Event()

    def check(frame: FrameType, event: str, _: Any) -> Any:
        if not _can_stop_in(frame.f_globals.get("__name__")):
            return None
        if over.is_set() and event == "line" and not _is_importing(frame):
            raise _OutOfTime
        return check

    def run() -> None:
        sys.settrace(check)
        try:
            work()
        except _OutOfTime:
            return

    thread = threading.Thread(target=run, name="shardstream-preview", daemon=True)
    restore = saved_generators()
    try:
        thread.start()
        thread.join(seconds)
        return not thread.is_alive()
    finally:
        over.set()
        thread.join(seconds / 10)  # A call that is under way may yet draw a random number.
        restore()


@cache
def _can_stop_in(name: str | None) -> bool:
    """Whether the thread may be ended in this module. A library could be holding a lock."""
    module = sys.modules.get(name or "")
    return name in _CHECKED_MODULES or (isinstance(module, ModuleType) and is_users(module))


def _is_importing(frame: FrameType | None) -> bool:
    """Whether an import is under way. Breaking one off can leave its package unusable."""
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
