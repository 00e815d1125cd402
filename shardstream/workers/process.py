"""A worker's process, as the trainer sees it: a fresh interpreter that cannot outlive it.

The worker holds the writing end of a pipe, its lifeline, which is set up so that the kernel kills
the worker's process group when the trainer reads from the pipe or closes it. That needs nothing of
the worker, which may be deep in native code, nor that the thread which started it still runs. What
the worker writes there are its last words: a traceback or a stack.
"""

import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from io import FileIO
from typing import NamedTuple

from shardstream.errors import WorkerError
from shardstream.workers.channel import STACK_SIGNAL, Channel
from shardstream.workers.cores import usable_cores
from shardstream.workers.inbox import Inbox

_BOOT = """\
# shardstream worker
import os, sys
descriptors, sys.path[:] = list(map(int, sys.argv[1:5])), sys.argv[5:]
try:
    from shardstream.workers.worker import main
    main(*descriptors)
except Exception:
    import traceback
    os.write(descriptors[0], traceback.format_exc().encode(errors="replace"))
    os._exit(1)
"""

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",  # Also read by OpenBLAS, MKL, Arrow and torch, unless their own is set.
    "VECLIB_MAXIMUM_THREADS",
    "RAYON_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "POLARS_MAX_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


class Surroundings(NamedTuple):
    """Noted once, so that a replacement starts as the first workers did."""

    path: list[str]
    folder: str
    environment: dict[str, str]

    @classmethod
    def here(cls, workers: int) -> "Surroundings":
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        threads = usable_cores() // (workers * max(int(ranks) if ranks.isdigit() else 1, 1))
        defaults = {
            **dict.fromkeys(_THREAD_COUNTS, str(max(threads, 1))),
            "PYTHONHASHSEED": "0",
            "PYTHONOPTIMIZE": str(sys.flags.optimize or ""),
            "PYTHONUTF8": str(sys.flags.utf8_mode or ""),
            # Or glibc gives each task's large temporaries back, for the next task to fault in.
            "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
            "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
        }
        return cls(list(map(str, sys.path)), os.getcwd(), defaults | dict(os.environ))


class Process:
    def __init__(self, surroundings: Surroundings, queue: socket.socket, job: FileIO) -> None:
        self.inbox = Inbox()
        self.ready = False
        self.turn: int | None = None
        """The number of the attempt that it is working on."""
        self.since = time.monotonic()
        """When it was last known to make progress."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self.channel = Channel(ours)
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._lifeline = FileIO(reading)
        with theirs, FileIO(writing, "w"):
            descriptors = writing, theirs.fileno(), queue.fileno(), job.fileno()
            try:
                self._popen = subprocess.Popen(
                    [sys.executable, "-c", _BOOT, *map(str, descriptors), *surroundings.path],
                    stdin=subprocess.DEVNULL,
                    cwd=surroundings.folder,
                    env=surroundings.environment,
                    pass_fds=descriptors,
                    process_group=0,  # Ctrl-C is for the trainer alone.
                )
            except OSError as error:
                self._close()
                raise WorkerError(f"A worker cannot start: {error}") from error
            self.pid = self._popen.pid
            if hasattr(fcntl, "F_SETSIG"):  # Elsewhere a worker leaves when its channel ends.
                fcntl.fcntl(writing, fcntl.F_SETOWN, -self.pid)
                fcntl.fcntl(writing, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(writing, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def kill(self) -> None:
        """Also kills the processes that it started."""
        self._signal(-self.pid, signal.SIGKILL)

    def dump_stack(self) -> None:
        self._signal(self.pid, STACK_SIGNAL)

    def end(self, patience: float = 0) -> tuple[int, str]:
        """Its return code and last words. It is killed unless it exits in `patience` seconds."""
        try:
            hang_up = select.poll()
            hang_up.register(self._lifeline, select.POLLHUP)
            hang_up.poll(1000 * patience)
        finally:
            self.kill()
            code = self._popen.wait()
            words = self._lifeline.read() or b""
            self._close()
        return code, words.decode(errors="replace").strip()

    def disown(self) -> None:
        """For a forked child of the trainer, to which the worker does not belong."""
        self._popen.returncode = 0
        self._close()

    def _signal(self, target: int, number: int) -> None:
        if self._popen.returncode is None:  # After that, the id may be another's.
            with suppress(ProcessLookupError, PermissionError):
                os.kill(target, number)

    def _close(self) -> None:
        self.channel.close()
        self._lifeline.close()
        self.inbox.close()


def cause_of_death(code: int) -> str:
    if code >= 0:
        return f"exit status {code}"
    if code == -signal.SIGKILL:
        return "SIGKILL (as when the machine runs out of memory)"
    return next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
