"""Working under a limit on a process's address space, which `ulimit -v` and some schedulers set.

A mapped file counts towards that limit in full, though it takes no memory of its own. So whatever
keeps mappings for later drops them once space `is_scarce`. If space runs out all the same, the
error says why.
"""

import errno
import mmap
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from shardstream.errors import ShardstreamError, StorageError

_NO_THREAD = "can't start new thread"


def limit() -> int | None:
    """The most bytes that this process may map, or None if there is no limit."""
    most = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if most == resource.RLIM_INFINITY else most


def most_mappings(size: int) -> int:
    """How many mappings of `size` bytes one piece of work may hold at once. It is at least one."""
    return max((limit() or sys.maxsize) // (4 * size), 1)


def is_scarce() -> bool:
    """Whether there is a limit, and under a quarter of it is left. Only Linux can tell."""
    if (most := limit()) is None:
        return False
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            used = int(file.read(100).split()[0]) * mmap.PAGESIZE
    except OSError:
        return False
    return 4 * (most - used) < most


def explanation(error: BaseException) -> str:
    """The limit and the remedy, after a space, if the limit may have caused `error`. Else ""."""
    ran_out = (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and str(error) == _NO_THREAD)
    )
    if not ran_out or (most := limit()) is None:
        return ""
    return (
        f" Each process may have {most >> 20:,} MiB of address space, in which mapped files and "
        "threads' stacks count too. Raise that limit (`ulimit -v`, or the scheduler's setting for "
        "virtual memory), and limit resident memory instead. Setting MALLOC_ARENA_MAX=2 and "
        "OMP_NUM_THREADS=1 makes a process reserve less."
    )


@contextmanager
def explaining_limit() -> Iterator[None]:
    """Adds the `explanation` to an error that has one. It stays of the same built-in type."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        more = explanation(error)
        if not more or more in str(error) or isinstance(error, ShardstreamError):
            raise
        kind = MemoryError if isinstance(error, MemoryError) else RuntimeError
        message = f"{str(error).rstrip('.') or 'Out of memory'}.{more}"
        raise (StorageError if isinstance(error, OSError) else kind)(message) from error
