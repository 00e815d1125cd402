"""Writing that others, and a crash, see whole or not at all."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from shardstream.errors import ShardstreamError, StorageError


class Draft:
    """A file that `publish` puts at `path`, in the place of what was there.

    Where the system allows, it has no name until then, so even SIGKILL leaves nothing behind.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._folder = os.path.dirname(path)
        self._name = os.path.join(self._folder, f".{os.urandom(8).hex()}.partial")
        self._named = not os.path.isdir("/proc/self/fd")
        if not self._named:
            try:
                descriptor = os.open(self._folder, os.O_TMPFILE | os.O_RDWR, 0o666)
            except OSError:  # NFS has no nameless files. Any other cause is met again below.
                self._named = True
        self.file: BinaryIO = open(self._name if self._named else descriptor, "w+b")  # noqa: SIM115

    def publish(self) -> None:
        self.file.flush()
        if not self._named:
            # Python follows the link only when it is also given a folder's descriptor.
            descriptor = self.file.fileno()
            os.link(f"/proc/self/fd/{descriptor}", self._name, src_dir_fd=descriptor)
        os.replace(self._name, self._path)

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        _close(self.file)
        with suppress(OSError):
            os.unlink(self._name)


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # Only a write that has already raised can have left bytes unflushed.
        file.close()


@contextmanager
def locked(path: str) -> Iterator[BinaryIO]:
    """The file, made if need be, for one thread of one process at a time. It may be unlinked."""
    while True:
        with ExitStack() as stack:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            file = open(descriptor, "r+b")  # noqa: SIM115
            stack.callback(_close, file)
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A forked child may have it open too.
            if os.fstat(descriptor).st_nlink:
                yield file
                return


@contextmanager
def alone(lock: str | os.PathLike[str]) -> Iterator[None]:
    """Others wait until the block ends. The lock's folder is made, and its file does not stay."""
    os.makedirs(os.path.dirname(lock), exist_ok=True)
    with locked(os.fspath(lock)):
        try:
            yield
        finally:
            os.unlink(lock)


@contextmanager
def writing(what: str, remedy: str) -> Iterator[None]:
    """Turns the system's refusals into messages."""
    try:
        yield
    except OSError as error:
        if isinstance(error, ShardstreamError) or error.errno is None:
            raise
        raise StorageError(f"{what} cannot be written: {error.strerror}. {remedy}") from None
