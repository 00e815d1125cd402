"""Checks that a piece of work leaves no process, descriptor or shared memory behind."""

import gc
import os
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def descriptors(pid="self"):
    """Each open descriptor of a process, with what it refers to."""
    found = set()
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):  # The listing's own descriptor.
            found.add((int(fd), os.readlink(f"/proc/{pid}/fd/{fd}")))
    return found


def shared_memory(pid="self"):
    """The size of each mapped slot, by inode."""
    sizes = {}
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if "memfd:shardstream" in line:
            span, _, _, _, inode, *_ = line.split()
            start, stop = span.split("-")
            sizes[inode] = int(stop, 16) - int(start, 16)
    return sizes


def open_resources():
    gc.collect()
    children = psutil.Process().children(recursive=True)
    return {
        *(("process", child.pid) for child in children),
        *(("descriptor", *entry) for entry in descriptors()),
        *(("shared memory", inode) for inode in shared_memory()),
    }


@contextmanager
def no_leaks():
    """Fails if the block leaves a new child process, descriptor or slot of shared memory behind.

    Batches that the block's variables still refer to count as leaks, so do the work in a function.
    """
    before = open_resources()
    yield
    leaked = open_resources() - before
    assert not leaked, f"left behind: {sorted(leaked)}"
