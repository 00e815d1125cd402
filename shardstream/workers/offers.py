"""The queue from which whichever worker is free takes the next task.

It is one datagram socket that every worker reads. The kernel gives each offer to one reader only,
so workers go on while the trainer computes, no task waits behind a busy worker, and the trainer
can take back what nobody has begun.
"""

import socket
import struct
from typing import NamedTuple

from shardstream.workers import channel
from shardstream.workers.pickling import map_privately, write_all

_HEADER = struct.Struct("5q24x")  # 64 bytes, so that the task's arrays stay aligned.
_INLINE_BYTES = 1900  # Within a datagram on every system. A larger task travels as a file.


class Offer(NamedTuple):
    number: int
    """Of this attempt at the task."""
    order: int
    """Lower for a task that was submitted earlier."""
    priority: int
    wanted: int
    """Whether the trainer is waiting for it."""
    skip: int
    """How many results the trainer has from earlier attempts."""


def put(queue: socket.socket, offer: Offer, task: bytes) -> bool:
    """Whether there was room."""
    header = _HEADER.pack(*offer)
    try:
        if len(task) <= _INLINE_BYTES:
            channel.send(queue, header + task, [])
        else:
            with channel.nameless_file() as file:
                write_all(file, [task])
                channel.send(queue, header, [file])
    except BlockingIOError:
        return False
    return True


def peek(queue: socket.socket) -> Offer | None:
    try:
        return Offer(*_HEADER.unpack(queue.recv(_HEADER.size, socket.MSG_PEEK)))
    except BlockingIOError:
        return None


def take(queue: socket.socket) -> tuple[Offer, memoryview] | None:
    try:
        data, files = channel.receive(queue)
    except BlockingIOError:
        return None
    task = map_privately(files[0]) if files else memoryview(bytearray(data))[_HEADER.size :]
    return Offer(*_HEADER.unpack_from(data)), task
