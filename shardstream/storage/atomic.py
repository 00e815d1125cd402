"""Safe writing: files that appear whole or not at all, locks between processes, clear errors.

The locks use `flock` directly. The `filelock` package leaves its lock files behind, which would be
in users' folders. It also polls every 50 ms where `flock` wakes a waiter at once, and version 4.7
takes 32 ms to import, which each worker that fills the cache would pay.

NFS removes files in its own way. One that is open on this machine is only renamed, to `.nfsXXXX`,
and so keeps its link count. One that another machine has removed gives ESTALE, whatever is asked.
"""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from shardstream._platform import give_name, open_nameless
from shardstream.errors import ShardstreamError, StorageError
from shardstream.storage import address_space

_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, 524}
"""What `flock` gives where there are no locks. 524 is the Linux kernel's own "not supported"."""
_REMOVED = b"This lock was removed.\n"
_RETRY_SECONDS = 0.002


class NoLocksError(StorageError):
    """A file system has no working `flock`."""


class TempFile:
    """A file that is written out of sight, and appears at `path` when `publish` is called.

    It is deleted if the `with` block ends before that. Where the system allows, it has no name
    until it is published, so even SIGKILL leaves nothing behind.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        folder = os.path.dirname(path)
        self._temporary_path = os.path.join(folder, f".{os.urandom(8).hex()}.partial")
        self._nameless = open_nameless(folder)
        target = self._temporary_path if self._nameless is None else self._nameless
        self.file: BinaryIO = open(target, "w+b")  # noqa: SIM115

    def publish(self) -> None:
        """Moves the file to its path in one step, replacing whatever is there."""
        self.file.flush()
        if self._nameless is None:
            # NFS sends the bytes, and reports a full disk, only when a descriptor is closed.
            os.close(os.dup(self.file.fileno()))
        else:
            give_name(self._nameless, self._temporary_path)
        os.replace(self._temporary_path, self._path)

    def __enter__(self) -> "TempFile":
        return self

    def __exit__(self, *_: object) -> None:
        _close(self.file)
        with suppress(OSError):
            os.unlink(self._temporary_path)


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # Only a write that has already raised can have left bytes unflushed.
        file.close()


@contextmanager
def if_present() -> Iterator[None]:
    """Ends the block quietly if its file has been removed, by this machine or by another."""
    try:
        yield
    except OSError as error:
        if not isinstance(error, FileNotFoundError) and error.errno != errno.ESTALE:
            raise


def is_at(descriptor: int, path: str) -> bool:
    """Whether `path` still names this open file."""
    with if_present():
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    return False


@contextmanager
def locked(path: str, remedy: str) -> Iterator[BinaryIO]:
    """Opens a file, creating it if need be, for one thread of one process at a time.

    Others wait until the block ends. The holder may call `remove_locked`: a waiter that then gets
    the lock starts again with a new file. If the file system has no locks, the error has `remedy`.
    """
    while True:
        with ExitStack() as stack:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            file = open(descriptor, "r+b")  # noqa: SIM115
            stack.callback(_close, file)
            stack.callback(_unlock, descriptor)  # A forked child may have it open too.
            if _lock(descriptor, path, remedy):
                yield file
                return
        time.sleep(_RETRY_SECONDS)


def _lock(descriptor: int, path: str, remedy: str) -> bool:
    """Waits for a file's lock. Returns False if the file was removed meanwhile."""
    with if_present():
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise NoLocksError(
                f"The file system of {os.path.dirname(path)} has no working flock "
                f"({error.strerror}), by which processes take turns. {remedy} Or have it mounted "
                "with locks: `-o flock` for Lustre, and a running lock service for NFS."
            ) from None
        return is_at(descriptor, path) and os.pread(descriptor, len(_REMOVED), 0) != _REMOVED
    return False


def _unlock(descriptor: int) -> None:
    with suppress(OSError):  # It was never locked, or another machine has removed it.
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def remove_locked(file: BinaryIO, path: str) -> None:
    """Removes a file that is `locked`, unless it has gone already. One that stays does no harm."""
    with suppress(OSError):
        if is_at(file.fileno(), path):
            os.unlink(path)
            # NFS lets a machine remember a removed name, but reads a file afresh once it is locked.
            os.pwrite(file.fileno(), _REMOVED, 0)


@contextmanager
def hold_lock(lock: str | os.PathLike[str]) -> Iterator[None]:
    """Holds a lock between processes for the block, by means of a file at the path `lock`.

    The file's folder is created if need be, and the file is removed afterwards. On some mounts this
    holds on one machine only: in a user's folder, use `export.lease.hold_shared_lock`.
    """
    path = os.fspath(lock)
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    with locked(path, "Choose a path on another file system.") as file:
        try:
            yield
        finally:
            remove_locked(file, path)


@contextmanager
def writing(what: str, remedy: str) -> Iterator[None]:
    """Turns an `OSError` in the block into a `StorageError` that names `what` and a remedy."""
    try:
        yield
    except OSError as error:
        from_function = hasattr(error, "__notes__")  # A stage has named the user's record in it.
        if isinstance(error, ShardstreamError) or error.errno is None or from_function:
            raise
        advice = address_space.explanation(error) or f" {remedy}"
        raise StorageError(f"{what} cannot be written: {error.strerror}.{advice}") from None
