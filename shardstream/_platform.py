"""What depends on the operating system: core counts, nameless files, leases and memory maps.

Each function uses a feature of Linux, and says what happens where that is missing.
"""

import ctypes
import fcntl
import math
import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

# conda's Pythons are built for an old C library and lack `os.memfd_create`, even on a new system.
_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
HAS_MEMORY_FILES = hasattr(_LIBC, "memfd_create")
"""Whether `memory_file` gives memory. Otherwise it gives a temporary file."""


def usable_cores() -> int:
    """How many cores this process may use, given its CPU affinity and any cgroup quota.

    `os.cpu_count` and psutil ignore quotas. loky 3.7 reads only the root cgroup's, so it misses a
    quota on a nested group, and it takes 47 ms to import.
    """
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *cgroup_quotas(Path("/"))])


def launcher_cores() -> int:
    """How many cores the launcher of this process may use, or 0 if that cannot be told.

    `srun`, `mpirun` and `torchrun` make each process that they start the leader of a process group.
    So the launcher is that leader's parent, even with a shell script in between. This needs Linux.
    """
    with suppress(OSError, AttributeError):
        status = Path(f"/proc/{os.getpgrp()}/stat").read_bytes()
        _, parent, *_ = status.rpartition(b")")[2].split()  # They follow the program's name.
        return len(os.sched_getaffinity(int(parent)))
    return 0


def cgroup_quotas(root: Path) -> Iterator[int]:
    """The CPU quota, in whole cores, of each cgroup (v1 or v2) that holds this process.

    `root` is the folder that holds `proc` and `sys`.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            names = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota.isdigit():  # No quota is written as "max" or "-1".
                    yield math.ceil(int(quota) / int(period))


def memory_file() -> FileIO:
    """A nameless file in memory, which the kernel frees however its last user comes to an end."""
    if not HAS_MEMORY_FILES:
        return temporary_file()
    if (descriptor := _LIBC.memfd_create(b"shardstream", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return FileIO(descriptor, "r+")


def temporary_file() -> FileIO:
    """A nameless, unbuffered file on the disk of the temporary folder."""
    import tempfile  # Most workers never need it, and start sooner without it.

    return tempfile.TemporaryFile(buffering=0, prefix="shardstream-")


def open_nameless(folder: str) -> int | None:
    """The descriptor of a new file in `folder` that has no name until `give_name` is called.

    Returns None if that fails for any reason: macOS and NFS have no such files.
    """
    if os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


def give_name(descriptor: int, path: str) -> None:
    """Makes a file from `open_nameless` appear at `path`, which must not exist."""
    # Python follows the link only when it is also given a folder's descriptor.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def kill_group_when_reader_closes(pipe: int, group: int) -> None:
    """Has Linux kill a process group once the other end of `pipe` is closed or read from.

    `pipe` is the writing end. On other systems this does nothing.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def thread_names() -> list[str]:
    """The name of each thread of this process, native ones included. Only Linux can tell."""
    return [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]


def open_descriptors() -> set[str]:
    """The numbers of this process's descriptors, with one for the listing. Only Linux can tell."""
    return set(os.listdir("/proc/self/fd"))


def take_read_lease(descriptor: int) -> bool:
    """Asks the kernel to make any writer of this file wait until `end_lease`.

    Returns whether it agreed. Only Linux has leases, and it gives them to the file's owner.
    """
    with suppress(OSError, AttributeError):
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # Ignored, unlike SIGIO.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        return True
    return False


def holds_read_lease(descriptor: int) -> bool:
    """Whether the lease still stands. It does not once a writer is waiting."""
    return fcntl.fcntl(descriptor, fcntl.F_GETLEASE) == fcntl.F_RDLCK


def end_lease(descriptor: int) -> None:
    with suppress(OSError):  # The lease has ended already.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


class MappedRange(NamedTuple):
    """The addresses from `start` to `stop`, which show a file's bytes from `offset` on."""

    start: int
    stop: int
    offset: int
    inode: int
    path: bytes


def shared_mappings() -> list[MappedRange]:
    """The files that this process has mapped as shared, by address. Empty except on Linux.

    psutil's `memory_maps` reads the same list but leaves out the offset and the inode.
    """
    ranges = []
    with suppress(FileNotFoundError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, access, offset, _, inode, *path = line.rstrip(b"\n").split(maxsplit=5)
            if path and access.endswith(b"s"):
                start, stop = (int(bound, 16) for bound in span.split(b"-"))
                ranges.append(MappedRange(start, stop, int(offset, 16), int(inode), *path))
    return ranges
