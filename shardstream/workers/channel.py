"""The private socket between the trainer and one worker.

Messages are tuples of plain values, and arrive in order. A worker may block while it sends and the
trainer never does, so the two cannot deadlock. `number` names one attempt at a task.

From the trainer:
    ("start", Settings)                    the job's file is written
    ("taken", number, count)               the task's first `count` results have been handed over
    ("want", number)                       the trainer is waiting for the task's next result
    ("cancel", number)
    ("return", serial, reusable)           nothing refers to this slot or spill file any more

From a worker:
    ("ready",)
    ("turn", number | None)                the task that it works on from now on
    ("slot", serial, capacity)             with the descriptor of a new slot
    ("spill", serial, number)              with the descriptor of the task's spill file
    ("close", serial)                      it will not use this slot again
    ("result", number, Label)
    ("spilled", number, start, stop)
    ("skipped", number)                    a result that the trainer has from an earlier attempt
    ("end", number, Failure | None)
    ("notice", Notice)
"""

import errno
import os
import pickle
import signal
import socket
import struct
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterator
from io import FileIO
from typing import Any, NamedTuple, TypeAlias

Message: TypeAlias = tuple[Any, ...]

STACK_SIGNAL = signal.SIGUSR2
"""Makes a worker write its Python stack to its lifeline, and die."""

_LENGTH = struct.Struct("Q")
_READ_BYTES = 1 << 16
_ROOM_FOR_FILES = socket.CMSG_SPACE(256 * 4)
_RECEIVE = int(socket.MSG_DONTWAIT) | int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_SEND = int(getattr(socket, "MSG_NOSIGNAL", 0))
_TRUNCATED = int(socket.MSG_CTRUNC)


class Settings(NamedTuple):
    workers: int
    log_level: int
    argv: list[str]


def nameless_file() -> FileIO:
    """Memory that the kernel frees when its last user is gone, however that comes about."""
    if hasattr(os, "memfd_create"):
        return FileIO(os.memfd_create("shardstream"), "r+")
    return temporary_file()


def temporary_file() -> FileIO:
    import tempfile

    return tempfile.TemporaryFile(buffering=0, prefix="shardstream-")


def send(sock: socket.socket, data: bytes, files: list[FileIO]) -> int:
    """Raises `BlockingIOError` also if this user has too many descriptors under way."""
    if not files:
        return sock.send(data, _SEND)
    fds = array("i", [file.fileno() for file in files])
    try:
        return sock.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)], _SEND)
    except OSError as error:
        if error.errno == errno.ETOOMANYREFS:
            raise BlockingIOError from error
        raise


def receive(sock: socket.socket) -> tuple[bytes, list[FileIO]]:
    """Raises `BlockingIOError` if nothing has come."""
    data, attached, flags, _ = sock.recvmsg(_READ_BYTES, _ROOM_FOR_FILES, _RECEIVE)
    files = [FileIO(fd, "r+") for _, _, fds in attached for fd in array("i", fds)]
    if flags & _TRUNCATED:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return data, files


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.ended = False
        """Whether the other side is gone, and all that it sent has been received."""
        self.files: deque[FileIO] = deque()
        """Each file arrives no later than the message that it was posted with."""
        self.sending = threading.Lock()
        self._incoming = bytearray()
        self._outgoing: deque[tuple[bytes, FileIO | None]] = deque()

    def post(self, *message: Any, file: FileIO | None = None) -> None:
        """Queues a message for `flush`, which closes the file."""
        data = pickle.dumps(message, 5)
        self._outgoing.append((_LENGTH.pack(len(data)) + data, file))

    def flush(self) -> bool:
        """Whether everything has gone. On a blocking socket it always has."""
        outgoing = self._outgoing
        while outgoing:
            with self.sending:
                posts = [outgoing.popleft() for _ in range(len(outgoing))]
                data = b"".join([frame for frame, _ in posts])
                if unsent := self._send(data, [file for _, file in posts if file]):
                    outgoing.appendleft((unsent, None))
                    return False
        return True

    def _send(self, data: bytes, files: list[FileIO]) -> bytes:
        while data:
            try:
                data = data[send(self.socket, data, files) :]
            except ConnectionError:
                data = b""  # `receive` reports the end, after the other side's last messages.
            except BlockingIOError:
                if not files:
                    break
                time.sleep(0.01)  # No event tells when descriptors under way have arrived.
                continue
            while files:
                files.pop().close()
        return data

    def receive(self) -> Iterator[Message]:
        """The whole messages that have come. It does not wait for any."""
        incoming, more = self._incoming, True
        while more:
            try:
                data, files = receive(self.socket)
            except BlockingIOError:
                return
            except ConnectionError:
                data, files = b"", []
            self.ended = not data
            self.files += files
            incoming += data
            more = bool(files) or len(data) == _READ_BYTES  # A read stops short at a descriptor.
            while len(incoming) >= _LENGTH.size:
                stop = _LENGTH.size + _LENGTH.unpack_from(incoming)[0]
                if stop > len(incoming):
                    break
                message = pickle.loads(incoming[_LENGTH.size : stop])
                del incoming[:stop]
                yield message

    def close(self) -> None:
        self.socket.close()
        while self.files:
            self.files.pop().close()
