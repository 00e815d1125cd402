"""What NFS does that `support/network_mount` leaves out: remembered names and late errors."""

import errno
import io
import os
import stat
import time

import pytest

from shardstream.storage import atomic, mounts
from shardstream.storage.cache import Cache


def test_a_removed_lock_is_not_taken_by_its_remembered_name(tmp_path, monkeypatch):
    path, renamed = tmp_path / "lock", tmp_path / ".nfs01"
    with atomic.hold_lock(path):
        os.link(path, renamed)
    os.link(renamed, path)  # As another machine still sees it, until it looks again.
    monkeypatch.setattr(time, "sleep", lambda _: path.unlink())
    with atomic.hold_lock(path):
        assert not path.samefile(renamed)


def test_a_file_whose_write_fails_on_closing_is_not_published(tmp_path, monkeypatch):
    def close(descriptor, real=os.close):
        regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
        real(descriptor)
        if regular:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(atomic, "open_nameless", lambda folder: None)
    with monkeypatch.context() as patch, atomic.TempFile(str(tmp_path / "a")) as temporary:
        patch.setattr(os, "close", close)
        with pytest.raises(OSError, match="quota"):
            temporary.publish()
    assert not list(tmp_path.iterdir())


def test_an_entry_that_is_being_written_is_not_evicted():
    cache = Cache.configured()
    live, dead = (f"{cache.prepare('shards')}.{digit * 16}.partial" for digit in "01")
    for path in live, dead:
        with open(path, "wb") as file:
            file.write(b"x")
    os.utime(dead, (0, 0))
    cache.clear()
    assert os.path.exists(live)
    assert not os.path.exists(dead)


TABLE = rb"""/dev/sda1 / ext4 rw,relatime 0 0
mds@tcp:/a /mock/a lustre rw,localflock,lazystatfs 0 0
mds@tcp:/b /mock/a\040b lustre rw,flock 0 0
server:/c /mock/c nfs rw,vers=3,nolock,local_lock=all 0 0
server:/d /mock/c/d ext4 rw 0 0
server:/d /mock/c/d nfs4 rw,vers=4.2,local_lock=none 0 0
bucket /mock/e fuse.gcsfuse rw 0 0
"""


@pytest.mark.parametrize(
    ("path", "shared", "local_locks"),
    [
        ("/mock/a/x", True, True),
        ("/mock/a b/x", True, False),
        ("/mock/ab", False, False),
        ("/mock/c", True, True),
        ("/mock/c/d/x", True, False),
        ("/mock/e/x", True, True),
    ],
)
def test_the_table_of_mounts(monkeypatch, path, shared, local_locks):
    monkeypatch.setattr(mounts, "open", lambda *_: io.BytesIO(TABLE), raising=False)
    mount = mounts.mount_of(path)
    assert (mount.is_shared, mount.has_local_locks) == (shared, local_locks)
