"""A process that imports a job's slow libraries once, and then forks each worker. Linux only.

It is a fresh interpreter, never a fork of the trainer, and it runs none of the user's code. It dies
with the trainer, and its workers die with it. If it finds that a fork is unsafe, it exits.

The trainer sends a number and waits for a number: 0 with a worker's descriptors to get that
worker's process id, or a process id to get its return code. A worker is reaped only then, so its id
cannot be reused while the trainer may still signal it.
"""

import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import warnings
from array import array
from collections.abc import Callable, Sequence
from io import FileIO

from shardstream._platform import kill_group_when_reader_closes, open_descriptors, thread_names

_NUMBER_BYTES = 32
_MOST_DESCRIPTORS = 16
_HARMLESS_THREAD = "jemalloc_bg_thd"  # Arrow's allocator, which prepares itself for a fork.


class ForkServer:
    """The trainer's handle on the server. Once a request has failed, the server is gone."""

    def __init__(
        self, start: Callable[[Sequence[int]], "subprocess.Popen[bytes]"], timeout: float | None
    ) -> None:
        """`start` runs `serve` on descriptors. An answer may take up to `timeout` seconds."""
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(timeout)
        reading, writing = os.pipe()
        self._lifeline = FileIO(reading)
        with theirs, FileIO(writing, "w"):
            try:
                self._popen = start((writing, theirs.fileno()))
            except BaseException:
                self._close_files()
                raise
            kill_group_when_reader_closes(writing, self._popen.pid)

    @property
    def alive(self) -> bool:
        return self._popen.poll() is None

    def fork(self, descriptors: Sequence[int]) -> "ForkedProcess | None":
        """Starts a worker, once the libraries are imported. Returns None if the server is gone."""
        pid = self.ask(0, descriptors)
        return None if pid is None else ForkedProcess(self, pid)

    def ask(self, number: int, descriptors: Sequence[int] = ()) -> int | None:
        """Sends a request and returns the answer, or None if the server is gone."""
        attached = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))]
        answer = b""
        try:
            self._socket.sendmsg([b"%d" % number], attached, socket.MSG_NOSIGNAL)
            answer = self._socket.recv(_NUMBER_BYTES)
        except OSError:
            pass
        finally:
            if not answer:  # Also after Ctrl-C, as a late answer would pass for the next one.
                self.close()
        return int(answer) if answer else None

    def close(self) -> None:
        """Kills the server, and with it any of its workers."""
        self._popen.kill()
        self._popen.wait()
        self._close_files()

    def disown(self) -> None:
        """Lets go of the server without ending it, in a forked child of the trainer."""
        self._popen.returncode = 0
        self._close_files()

    def _close_files(self) -> None:
        self._socket.close()
        self._lifeline.close()


class ForkedProcess:
    """Stands for a `Popen`, for a worker that is the server's child."""

    def __init__(self, server: ForkServer, pid: int) -> None:
        self.pid = pid
        self._server = server
        self._code: int | None = None

    @property
    def returncode(self) -> int | None:
        """None for as long as `pid` is certain to mean this worker."""
        return -signal.SIGKILL if self._code is None and not self._server.alive else self._code

    def wait(self) -> int:
        if self._code is None:
            code = self._server.ask(self.pid)
            self._code = -signal.SIGKILL if code is None else code
        return self._code


def serve(lifeline: int, socket_fd: int, libraries: Sequence[str]) -> list[int]:
    """The server's main loop. It returns only in a new worker, with that worker's descriptors."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, return codes are lost.
    lifelines: dict[int, int] = {}  # For each worker, the pipe whose closing kills it.
    # The trainer has imported the same libraries, and has shown their warnings.
    with warnings.catch_warnings(action="ignore"), socket.socket(fileno=socket_fd) as trainer:
        if not _import_for_forking(libraries):
            os._exit(0)
        trainer.setblocking(True)
        while True:
            request, descriptors, _, _ = socket.recv_fds(trainer, _NUMBER_BYTES, _MOST_DESCRIPTORS)
            if not request:
                os._exit(0)
            if pid := int(request):
                os.close(lifelines.pop(pid))
                trainer.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                continue
            reading, writing = os.pipe()
            if not (pid := os.fork()):
                _become_worker(writing, unused=[reading, lifeline, *lifelines.values()])
                return descriptors
            os.setpgid(pid, pid)  # As the worker does, but the trainer may signal it before that.
            lifelines[pid] = reading
            for fd in (writing, *descriptors):
                os.close(fd)
            trainer.send(b"%d" % pid)


def _import_for_forking(libraries: Sequence[str]) -> bool:
    """Imports the libraries. Returns whether that left no thread running and no file open.

    A started runtime, such as OpenMP's, CUDA's, jax's or TensorFlow's, leaves one or the other.
    """
    before = open_descriptors()
    for name in libraries:
        importlib.import_module(name)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()  # Otherwise each worker would print it again.
    gc.freeze()  # A collection in a worker would copy every page that it visits.
    if not (trial := os.fork()):  # OpenBLAS ends its threads at a fork, and so is safe.
        os._exit(0)
    os.waitpid(trial, 0)
    threads = [name for name in thread_names() if name != _HARMLESS_THREAD]
    return len(threads) == 1 and open_descriptors() == before


def _become_worker(lifeline: int, unused: Sequence[int]) -> None:
    """Gives a fork what a fresh interpreter has: its own group, descriptors and random states."""
    os.setpgid(0, 0)
    kill_group_when_reader_closes(lifeline, os.getpid())
    for fd in unused:
        os.close(fd)
    if numpy_random := sys.modules.get("numpy.random"):  # Python's own generator reseeds itself.
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
