"""Temporary copies of remote files, so that a scan which reads one twice downloads it once."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from io import BytesIO
from tempfile import TemporaryFile
from typing import BinaryIO

from shardstream.storage.cache import Cache
from shardstream.storage.raw_reader import RawReader

_IN_MEMORY_BYTES = 8 << 20


class _DiskShare:
    """Counts the bytes of this process's copies, and has a thread wait while they are too many."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._used = 0

    @contextmanager
    def taking(self, size: int, limit: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._used + size <= limit)
            self._used += size
        try:
            yield
        finally:
            with self._changed:
                self._used -= size
                self._changed.notify_all()


_disk = _DiskShare()
os.register_at_fork(after_in_child=_disk.__init__)  # type: ignore[misc]


@contextmanager
def downloaded(stored: RawReader, report: Callable[[int], None]) -> Iterator[BinaryIO | None]:
    """Gives a copy of a remote file, or None if there is no room for one beside the cache.

    The copies that exist at once take no more than the cache's limit, nor half its disk's free
    space. `report` is called with each further count of bytes.
    """
    size, cache = stored.file.size, Cache.configured()
    with ExitStack() as stack:
        if size <= _IN_MEMORY_BYTES:
            file: BinaryIO = BytesIO()
        elif size <= (room := _room(cache)):
            stack.enter_context(_disk.taking(size, room))
            with cache.writing():
                file = stack.enter_context(TemporaryFile(dir=cache.prepare("shards")))
        else:
            yield None
            return
        with cache.writing():
            while data := stored.read_ahead(file.tell()):
                report(file.write(data))
            file.seek(0)
        yield file


def _room(cache: Cache) -> int:
    try:
        return min(cache.limit, shutil.disk_usage(cache.prepare("shards")).free // 2)
    except OSError:  # The manifest may be going somewhere that is writable.
        return 0
