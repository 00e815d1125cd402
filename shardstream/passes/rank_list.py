"""Telling whether another rank of this job is already using a stored result.

Each rank that takes a result lists itself in a file beside it, and the last one deletes the file.
A job that dies leaves its file behind, so the list counts only if the process that last wrote it
has run at the same time as this one. That is so if it wrote the list after this process started,
or if it is still alive, which it shows by holding a lock on the file.
"""

import fcntl
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from shardstream.engine.ranks import current_rank
from shardstream.errors import UsageError

if TYPE_CHECKING:
    from shardstream.export.staging import Files

_VERSION = 2
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "MASTER_PORT")
"""Launchers set these, and they tell apart two jobs that run at once."""
_IMPORT_TIME = time.time()
_MAX_LOCKS = 64
_locks: dict[Path, int] = {}
"""The descriptors by which this process holds its most recent locks, until it exits."""


class RankList:
    """The ranks of this job that have taken a result. Use it while the result's lock is held."""

    def __init__(self, result: Path) -> None:
        self._path = result.with_name(f".{result.name}.ranks")
        self.world = current_rank(need_index=False).world_size
        self._job = [_VERSION, self.world, *map(os.environ.get, _JOB_VARIABLES)]
        self._process = f"{os.uname().nodename}:{os.getpid()}"
        self._rank: int | str
        try:
            self._rank = current_rank(need_index=True).index
        except UsageError:  # Some launchers set only WORLD_SIZE until torch.distributed starts.
            self._rank = self._process

    def taken_by_another(self) -> bool:
        """Whether another process of this job has taken the result, which must then stay."""
        return any(process != self._process for _, process in self._entries())

    def add_this_rank(self) -> None:
        """Records that this rank has taken the result."""
        if self.world == 1:
            return
        entries = [*self._entries(), [self._rank, self._process]]
        with suppress(OSError):  # Where nothing can be written, no result can be replaced either.
            if self._path in _locks or len(_locks) == _MAX_LOCKS:
                os.close(_locks.pop(self._path if self._path in _locks else next(iter(_locks))))
            if len(entries) == self.world:
                self._path.unlink()
                return
            self._path.write_bytes(self._encoded(entries))
            _locks[self._path] = os.open(self._path, os.O_RDONLY)
            # Unlike flock, this lock is not inherited by forked children, which may outlive a job.
            fcntl.lockf(_locks[self._path], fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _entries(self) -> list[list[int | str]]:
        """The [rank, process] pairs of the ranks that came before this one to the same call.

        A list that has this rank already is from an earlier call, and does not count.
        """
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._read())
            if (
                stored["job"] == self._job
                and self._rank not in dict(stored["ranks"])
                and (stored["time"] > _process_start_time() or _is_locked(self._path))
            ):
                return list(stored["ranks"])
        return []

    def _encoded(self, entries: list[list[int | str]]) -> bytes:
        return json.dumps({"job": self._job, "time": time.time(), "ranks": entries}).encode()

    def _read(self) -> bytes:
        return self._path.read_bytes()


class RemoteRankList(RankList):
    """The list for a folder that has a URL, which is kept in that folder.

    No lock shows there that its writer is alive, so it counts only if it was written after this
    process started.
    """

    _NAME = ".shardstream-ranks.json"

    def __init__(self, folder: "Files") -> None:
        super().__init__(Path(folder.path))
        self._folder = folder

    def add_this_rank(self) -> None:
        if self.world == 1:
            return
        entries = [*self._entries(), [self._rank, self._process]]
        if len(entries) == self.world:
            self._folder.delete([self._NAME])
        else:
            self._folder.write(self._NAME, self._encoded(entries))

    def _read(self) -> bytes:
        return self._folder.read(self._NAME) or b""


def _is_locked(path: Path) -> bool:
    """Whether another process holds a lock on the file."""
    with open(path, "r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _process_start_time() -> float:
    """When this process started, rounded up. Without /proc, when shardstream was imported."""
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return _IMPORT_TIME
    since_boot = (int(after_name[19]) + 1) / os.sysconf("SC_CLK_TCK")  # Field 22 in proc(5).
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot
