"""Lets another process of this machine open a file that has since been replaced or deleted.

Linux shows each open descriptor as a link in /proc, which leads to the file even when it has no
name. So a process only has to keep the file open, and say where that link is.
"""

import os
import resource
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_MAX_UNIMPORTANT = 64

_kept: set[int] = set()
_owner: ContextVar["list[KeptFile] | None"] = ContextVar("owner", default=None)


class Link(NamedTuple):
    """A path to a file, with the device and inode that show whether it is still the same file."""

    path: str
    device: int
    inode: int

    @classmethod
    def to(cls, path: str, descriptor: int) -> "Link":
        """A link to the open file `descriptor`, by way of `path`."""
        status = os.fstat(descriptor)
        return cls(path, status.st_dev, status.st_ino)

    def open(self, flags: int = os.O_RDONLY) -> int | None:
        """Opens the file. None if the path leads nowhere or to another file, as on another host."""
        try:
            status = os.stat(self.path)  # Check first: opening a pipe could block.
            if (status.st_dev, status.st_ino) != self[1:]:
                return None
            descriptor = os.open(self.path, flags)
        except OSError:
            return None
        if Link.to(self.path, descriptor) == self:
            return descriptor
        os.close(descriptor)
        return None


class KeptFile:
    """Keeps a descriptor open for as long as this object lives."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        _kept.add(descriptor)
        weakref.finalize(self, _close, descriptor).atexit = False

    @property
    def link(self) -> Link:
        """The link by which other processes can open the file while this object lives."""
        return Link.to(f"/proc/{os.getpid()}/fd/{self.descriptor}", self.descriptor)


@contextmanager
def kept_in(files: list[KeptFile]) -> Iterator[None]:
    """Has objects that are pickled in the block add their open files to `files`.

    The files then stay open until that list is cleared, so that workers can still reach them.
    """
    token = _owner.set(files)
    try:
        yield
    finally:
        _owner.reset(token)


def current_owner() -> list[KeptFile] | None:
    """The list given to the innermost `kept_in` block, or None outside any."""
    return _owner.get()


def may_keep(important: bool) -> bool:
    """Whether one more file may be kept open. A dataset may join thousands of corpora.

    Kept files take at most a quarter of the process's limit. Only an `important` one is kept once a
    few dozen are.
    """
    share = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
    return len(_kept) < (share if important else min(share, _MAX_UNIMPORTANT))


def _close(descriptor: int) -> None:
    _kept.discard(descriptor)
    os.close(descriptor)
