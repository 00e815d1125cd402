"""The private socket between the trainer (the process that owns the pool) and one worker.

Messages are tuples of plain values, and arrive in order. A worker may block while it sends and the
trainer never does, so the two cannot deadlock. `number` identifies one attempt at a task, and
`serial` one slot or spill file of this worker (see `outbox.py`).

From the trainer:

    ("start", workers, log_level, argv)    the job's file is written and can be loaded
    ("taken", number, count)               the caller has read the task's first `count` results
    ("want", number)                       the trainer is waiting for the task's next result
    ("cancel", number)                     stop working on the task
    ("return", serial, reusable)           nothing refers to this slot or spill file any more

From a worker:

    ("ready",)                             the job is loaded
    ("working", number | None)             the task that the worker runs from now on
    ("slot", serial, capacity)             comes with the descriptor of a new slot
    ("spill", serial, number)              comes with the descriptor of the task's spill file
    ("close", serial)                      the worker will not use this slot again
    ("result", number, SharedResult)       the task's next result is in shared memory
    ("spilled", number, start, stop)       the task's next result is in its spill file
    ("skipped", number)                    the trainer has this result from an earlier attempt
    ("end", number, Failure | None)        the task has finished, or raised
    ("notice", Notice)                     a warning or a log record
"""

import errno
import os
import pickle
import signal
import socket
import struct
import time
from array import array
from collections import deque
from collections.abc import Iterator
from io import FileIO
from typing import Any, TypeAlias

from shardstream._locks import Lock

Message: TypeAlias = tuple[Any, ...]

STACK_SIGNAL = signal.SIGUSR2
"""Makes a worker write its Python stack to its crash pipe (see `process.py`), and die."""

_LENGTH = struct.Struct("Q")
_READ_BYTES = 1 << 16
_ANCILLARY_BYTES = socket.CMSG_SPACE(256 * 4)
_RECEIVE = int(socket.MSG_DONTWAIT) | int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_SEND = int(getattr(socket, "MSG_NOSIGNAL", 0))
_TRUNCATED = int(socket.MSG_CTRUNC)

_NO_ROOM = (errno.ENOBUFS,)
"""macOS's error when a datagram socket is full, or when the kernel has run out of buffers."""
_NO_ROOM_FOR_FILES = (*_NO_ROOM, errno.ETOOMANYREFS, errno.EMSGSIZE)
"""Linux limits a user's descriptors in transit. macOS calls them too large for a full stream."""


def send(sock: socket.socket, data: bytes, files: list[FileIO]) -> int:
    """Sends bytes and descriptors, and returns how many of the bytes went.

    Raises `BlockingIOError` if there is no room for them at the moment, even on a blocking socket.
    """
    try:
        if not files:
            return sock.send(data, _SEND)
        fds = array("i", [file.fileno() for file in files])
        return sock.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)], _SEND)
    except OSError as error:
        if error.errno in (_NO_ROOM_FOR_FILES if files else _NO_ROOM):
            raise BlockingIOError from error
        raise


def receive(sock: socket.socket) -> tuple[bytes, list[FileIO]]:
    """Reads waiting bytes and descriptors. Raises `BlockingIOError` if there are none."""
    data, attached, flags, _ = sock.recvmsg(_READ_BYTES, _ANCILLARY_BYTES, _RECEIVE)
    files = [FileIO(fd, "r+") for _, _, fds in attached for fd in array("i", fds)]
    if flags & _TRUNCATED:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return data, files


class Channel:
    """One end of the socket. It frames messages, and buffers those that cannot be sent yet."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.ended = False
        """Whether the other side is gone, and all that it sent has been received."""
        self.files: deque[FileIO] = deque()
        """The files received. Each arrives no later than the message that it was posted with."""
        self.sending = Lock()
        self._incoming = bytearray()
        self._outgoing: deque[tuple[bytes, FileIO | None]] = deque()

    def post(self, *message: Any, file: FileIO | None = None) -> None:
        """Queues a message for `flush`, which sends `file` with it and then closes that."""
        data = pickle.dumps(message, 5)
        self._outgoing.append((_LENGTH.pack(len(data)) + data, file))

    def flush(self) -> bool:
        """Sends the queued messages. Returns whether all went, as they do on a blocking socket."""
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
        """Sends all of `files` and as much of `data` as fits. Returns the bytes that are left."""
        while data:
            try:
                data = data[send(self.socket, data, files) :]
            except ConnectionError:
                data = b""  # `receive` reports the end, after the other side's last messages.
            except BlockingIOError:
                if not files and not self.socket.getblocking():
                    break
                time.sleep(0.01)  # The system has no room, and no event tells when it has.
                continue
            while files:
                files.pop().close()
        return data

    def receive(self) -> Iterator[Message]:
        """Yields the complete messages that have arrived, without waiting for more."""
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
