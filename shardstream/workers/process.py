"""A worker's process, as the trainer sees it: how it starts, and why it cannot outlive the trainer.

The worker holds the writing end of a "crash pipe", to which it writes a traceback or its stack if
it dies. On Linux the kernel also kills the worker's process group when the trainer reads from that
pipe or closes it, as it does by dying. That needs nothing of the worker, which may be deep in
native code, nor that the thread which started it still runs. On other systems a worker exits when
it finds its channel closed.
"""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from io import FileIO

from shardstream._launchers import cores_per_rank
from shardstream._platform import kill_group_when_reader_closes
from shardstream.errors import WorkerError
from shardstream.workers.channel import STACK_SIGNAL, Channel
from shardstream.workers.fork_server import ForkedProcess, ForkServer
from shardstream.workers.inbox import Inbox

_BOOT = """\
# shardstream worker
import os, sys
descriptors, libraries = list(map(int, sys.argv[1].split())), sys.argv[2].split()
sys.path[:] = sys.argv[3:]
try:
    from shardstream.workers.worker import main
    if libraries:
        from shardstream.workers.fork_server import serve
        descriptors = serve(*descriptors, libraries)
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


class Launcher:
    """Starts a pool's workers: as forks of a `ForkServer` if it can, or as fresh interpreters.

    The import path, folder and environment are noted at once, so that a later replacement starts as
    the first workers did.
    """

    def __init__(self, workers: int, libraries: Sequence[str], timeout: float | None) -> None:
        """A server is used only if there are `libraries`. It has `timeout` to import them."""
        self._path, self._folder = list(map(str, sys.path)), os.getcwd()
        self._environment = _default_environment(workers) | dict(os.environ)
        self._libraries = libraries if sys.platform == "linux" else ()
        self._timeout = timeout
        self._server: ForkServer | None = None

    def launch(self, descriptors: Sequence[int]) -> "subprocess.Popen[bytes] | ForkedProcess":
        """Starts a worker, given the descriptors for its `main`."""
        if self._libraries and not self._server:
            start = partial(self._start_interpreter, libraries=self._libraries)
            self._server = ForkServer(start, self._timeout)
        forked = self._server.fork(descriptors) if self._server else None
        return forked or self._start_interpreter(descriptors)

    def close(self) -> None:
        if self._server:
            self._server.close()

    def disown(self) -> None:
        if self._server:
            self._server.disown()

    def _start_interpreter(
        self, descriptors: Sequence[int], libraries: Sequence[str] = ()
    ) -> "subprocess.Popen[bytes]":
        arguments = " ".join(map(str, descriptors)), " ".join(libraries), *self._path
        return subprocess.Popen(
            [sys.executable, "-c", _BOOT, *arguments],
            stdin=subprocess.DEVNULL,
            cwd=self._folder,
            env=self._environment,
            pass_fds=descriptors,
            process_group=0,  # Ctrl-C is for the trainer alone.
        )


def _default_environment(workers: int) -> dict[str, str]:
    """The variables that a worker gets unless the user's environment sets them.

    Libraries' thread pools are sized to each worker's share of the cores.
    """
    threads = cores_per_rank(world_size=1) // workers
    return {
        **dict.fromkeys(_THREAD_COUNTS, str(max(threads, 1))),
        "PYTHONHASHSEED": "0",
        "PYTHONOPTIMIZE": str(sys.flags.optimize or ""),
        "PYTHONUTF8": str(sys.flags.utf8_mode or ""),
        # Otherwise glibc frees each task's large temporaries, and the next task faults them in.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    }


class WorkerProcess:
    """The trainer's handle on one worker: its process, its channel and its inbox."""

    def __init__(self, launcher: Launcher, queue: socket.socket, job: FileIO) -> None:
        """Starts a worker, which will load its job from `job` and take tasks from `queue`."""
        self.inbox = Inbox()
        self.ready = False
        self.attempt: int | None = None
        """The number of the attempt that the worker is running, or None if it is idle."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self.channel = Channel(ours)
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._crash_pipe = FileIO(reading)
        with theirs, FileIO(writing, "w"):
            try:
                descriptors = writing, theirs.fileno(), queue.fileno(), job.fileno()
                self._process = launcher.launch(descriptors)
            except BaseException as error:
                self._close()
                if isinstance(error, OSError):
                    raise WorkerError(f"A worker cannot start: {error}") from error
                raise
            self.pid = self._process.pid
            kill_group_when_reader_closes(writing, self.pid)
        self.last_progress = time.monotonic()
        """When the worker was last known to make progress."""

    def kill(self) -> None:
        """Kills the worker and the processes that it started."""
        self._signal(-self.pid, signal.SIGKILL)

    def dump_stack(self) -> None:
        """Makes the worker write its Python stack to the crash pipe, and die."""
        self._signal(self.pid, STACK_SIGNAL)

    def stop(self, grace_seconds: float = 0) -> tuple[int, str]:
        """Waits up to `grace_seconds` for the worker to exit, and then kills it.

        Returns its return code and what it wrote to the crash pipe.
        """
        try:
            hang_up = select.poll()
            hang_up.register(self._crash_pipe, select.POLLHUP)
            hang_up.poll(1000 * grace_seconds)
        finally:
            self.kill()
            code = self._process.wait()
            output = self._crash_pipe.read() or b""
            self._close()
        return code, output.decode(errors="replace").strip()

    def disown(self) -> None:
        """Lets go of the worker without ending it, in a forked child of the trainer."""
        if not isinstance(self._process, ForkedProcess):
            self._process.returncode = 0
        self._close()

    def _signal(self, target: int, number: int) -> None:
        if self._process.returncode is None:  # Once it is reaped, its id may be reused.
            with suppress(ProcessLookupError, PermissionError):
                os.kill(target, number)

    def _close(self) -> None:
        self.channel.close()
        self._crash_pipe.close()
        self.inbox.close()


def cause_of_death(code: int) -> str:
    """A process's return code in words, for messages."""
    if code >= 0:
        return f"exit status {code}"
    if code == -signal.SIGKILL:
        return "SIGKILL (as when the machine runs out of memory)"
    return next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
