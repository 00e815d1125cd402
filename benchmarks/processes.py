"""Every measurement runs in a fresh process and folder, and nothing of either outlives it."""

import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from benchmarks import environments

SAMPLE_SECONDS = 0.5


class MeasurementError(Exception):
    """The process failed or ran out of time. The message ends with what it printed."""


def family(pid=None):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def total(processes, file, *keys):
    """The sum of these entries of /proc/PID/`file`, over the processes that are still alive."""
    found = 0
    for process in processes:
        with suppress(FileNotFoundError, ProcessLookupError):
            lines = Path(f"/proc/{process.pid}/{file}").read_text().splitlines()
            found += sum(int(line.split()[1]) for line in lines if line.split(":")[0] in keys)
    return found


def private_bytes(pid=None):
    """A process tree's anonymous and shared memory, each page once. The page cache is left out."""
    return 1024 * total(family(pid), "smaps_rollup", "Pss_Anon", "Pss_Shmem")


def cpu_seconds():
    seconds = 0
    for process in family():
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])  # Its own, and its ended children's.
    return seconds


def stop_cleanly():
    """SIGTERM then acts as Ctrl-C does. Neither reaches a measurement, so `call` has to end it."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def call(function, *arguments, environment=None, variables=None, timeout=3600):
    """Merges the dicts that a generator function, named "module:function", yields.

    It runs in one of the peers' environments, or by default in the product's.
    `memory` is added: the peak of `private_bytes` up to the first of them.
    """
    python = environments.python_of(environment)
    environments.WORK.mkdir(exist_ok=True)
    ours, theirs = Pipe()
    with (
        ours,
        tempfile.TemporaryDirectory(prefix="scratch-", dir=environments.WORK) as scratch,
        tempfile.TemporaryFile("w+", errors="replace") as printed,
    ):
        with theirs:
            process = subprocess.Popen(
                [python, "-m", __name__, str(theirs.fileno())],
                cwd=scratch,
                env=environments.variables(scratch) | (variables or {}),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=printed,
                start_new_session=True,
            )
        try:
            ours.send((function, arguments))
            return _collect(ours, process, time.monotonic() + timeout)
        except (EOFError, ConnectionError, TimeoutError) as error:
            printed.seek(0)
            ending = "ran out of time" if isinstance(error, TimeoutError) else "failed"
            raise MeasurementError(f"{function} {ending}:\n{printed.read()[-3000:]}") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _collect(connection, process, deadline):
    results, peak = {}, 0
    while time.monotonic() < deadline:
        if connection.poll(SAMPLE_SECONDS):
            message = connection.recv()
            if message is None:
                return {"memory": peak} | results
            values, memory = message
            peak = peak if results else max(peak, memory)
            results |= values
        elif process.poll() is not None:  # Its forked children may still hold the connection.
            raise EOFError
        elif not results:
            peak = max(peak, private_bytes(process.pid))
    raise TimeoutError


def _serve(connection):
    function, arguments = connection.recv()
    for values in pkgutil.resolve_name(function)(*arguments):
        connection.send((values, private_bytes()))
    connection.send(None)


if __name__ == "__main__":
    parent = Connection(int(sys.argv[1]))  # Held until exit, so a traceback is printed first.
    _serve(parent)
