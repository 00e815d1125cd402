"""The queue from which whichever worker is free takes the next task.

It is one datagram socket that every worker reads, and the kernel gives each datagram to one reader
only. So workers go on while the trainer computes, no task waits behind a busy worker, and the
trainer can take back the tasks that no worker has begun.
"""

import socket
import struct
from typing import NamedTuple

from shardstream._platform import memory_file
from shardstream.workers import channel
from shardstream.workers.pickling import map_privately, write_all

_HEADER = struct.Struct("5q24x")  # 64 bytes, so that the task's arrays stay aligned.
_INLINE_BYTES = 1900  # Within a datagram on every system. A larger task travels as a file.


class TaskHeader(NamedTuple):
    """What a worker needs to know to schedule a task. It precedes the task's pickle."""

    number: int
    """Identifies this attempt at the task."""
    order: int
    """Lower for a task that was submitted earlier."""
    priority: int
    wanted: int
    """Whether the trainer is waiting for the task's next result."""
    skip: int
    """How many results the trainer has from earlier attempts."""


def put(queue: socket.socket, header: TaskHeader, task: bytes) -> bool:
    """Adds a pickled task to the queue. Returns False if the queue is full."""
    packed = _HEADER.pack(*header)
    try:
        if len(task) <= _INLINE_BYTES:
            channel.send(queue, packed + task, [])
        else:
            with memory_file() as file:
                write_all(file, [task])
                channel.send(queue, packed, [file])
    except BlockingIOError:
        return False
    return True


def peek(queue: socket.socket) -> TaskHeader | None:
    """The first task's header, or None if the queue is empty. The task stays in the queue."""
    try:
        return TaskHeader(*_HEADER.unpack(queue.recv(_HEADER.size, socket.MSG_PEEK)))
    except BlockingIOError:
        return None


def take(queue: socket.socket) -> tuple[TaskHeader, memoryview] | None:
    """Removes the first task and returns its header and pickle, or None if there is none."""
    try:
        data, files = channel.receive(queue)
    except BlockingIOError:
        return None
    task = map_privately(files[0]) if files else memoryview(bytearray(data))[_HEADER.size :]
    return TaskHeader(*_HEADER.unpack_from(data)), task
