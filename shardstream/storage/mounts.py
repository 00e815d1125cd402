"""What Linux's table of mounts says of the file system that holds a path.

Where there is no such table, as on macOS, every file system is taken to be a local disk.
"""

import os
import re
from contextlib import suppress
from typing import NamedTuple

_NETWORK_KINDS = {"nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb3", "wekafs"}
_LOCAL_LOCK_OPTIONS = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}
_ESCAPE = re.compile(rb"\\([0-7]{3})")  # How the table spells a space, a tab or a backslash.


class Mount(NamedTuple):
    """A file system's kind, such as "nfs4", and the options that it was mounted with."""

    kind: str = ""
    options: frozenset[str] = frozenset()

    @property
    def is_shared(self) -> bool:
        """Whether other machines may have it too. Any FUSE file system may be shared."""
        return self.kind in _NETWORK_KINDS or self.kind.partition(".")[0] == "fuse"

    @property
    def has_local_locks(self) -> bool:
        """Whether it is shared, and `flock` may succeed on two machines at once.

        For Lustre and NFS the options tell. Other kinds have settings that the table does not show.
        """
        if self.kind in ("lustre", "nfs", "nfs4"):
            return not self.options.isdisjoint(_LOCAL_LOCK_OPTIONS)
        return self.is_shared


def mount_of(path: str | os.PathLike[str]) -> Mount:
    """The mount that holds `path`, which need not exist."""
    inside, found, longest = os.fsencode(os.path.realpath(path)) + b"/", Mount(), 0
    with suppress(OSError), open("/proc/self/mounts", "rb") as table:
        for line in table:
            _, escaped, kind, options, *_ = line.split(b" ")
            point = _ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), escaped).rstrip(b"/") + b"/"
            if inside.startswith(point) and len(point) >= longest:  # A later one hides an earlier.
                found = Mount(os.fsdecode(kind), frozenset(os.fsdecode(options).split(",")))
                longest = len(point)
    return found
