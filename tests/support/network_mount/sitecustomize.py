"""Makes one folder behave as a network file system does, in every Python that finds this file.

MOCK_MOUNT is the folder, MOCK_MACHINE names the client that a process runs on, and MOCK_LOCKS is
"shared", "local" (they hold on one machine) or the name of the error that `flock` gives. As in
Linux's NFS client (fs/nfs/unlink.c) and flock(2):

- A file that is removed or replaced while this machine has it open or mapped is renamed to .nfsXXX.
  That cannot be removed (EBUSY) until it is closed. Here it then stays, until someone removes it.
- A descriptor of a file that another machine has removed gives ESTALE.
- An exclusive lock needs a descriptor that is open for writing, and there are no nameless files.
"""

import builtins
import errno
import fcntl
import io
import os
from contextlib import suppress
from pathlib import Path

MOUNT, MACHINE, LOCKS = (os.environ[f"MOCK_{name}"] for name in ("MOUNT", "MACHINE", "LOCKS"))
STATE = Path(f"{MOUNT}.{MACHINE}")
STATE.mkdir(exist_ok=True)
(STATE / f"process-{os.getpid()}").touch()
real = dict(vars(os), flock=fcntl.flock, builtin_open=builtins.open)


def refuse(code):
    raise OSError(code, os.strerror(code))


def path_of(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}")


def absolute(path, dir_fd=None):
    return os.path.join(os.getcwd() if dir_fd is None else path_of(dir_fd), os.fsdecode(path))


def in_use(path):
    for marker in STATE.glob("process-*"):
        process = Path("/proc", marker.name.partition("-")[2])
        with suppress(OSError):
            if f" {path}\n" in (process / "maps").read_text():
                return True
            for link in os.listdir(process / "fd"):
                with suppress(OSError):
                    if os.readlink(process / "fd" / link) == path:
                        return True
    return False


def silly_name(path):
    return f"{os.path.dirname(path)}/.nfs{os.stat(path).st_ino:016x}{os.urandom(4).hex()}"


def unlink(path, *, dir_fd=None):
    path = absolute(path, dir_fd)
    if not (path.startswith(MOUNT) and in_use(path)):
        return real["unlink"](path)
    if os.path.basename(path).startswith(".nfs"):
        refuse(errno.EBUSY)
    return real["rename"](path, silly_name(path))


def rename(source, target):
    target = absolute(target)
    if target.startswith(MOUNT) and os.path.isfile(target) and in_use(target):
        os.link(target, silly_name(target))
    real["rename"](source, target)


def or_stale(name):
    def call(descriptor, *arguments):
        if not real["fstat"](descriptor).st_nlink and path_of(descriptor).startswith(MOUNT):
            refuse(errno.ESTALE)
        return real[name](descriptor, *arguments)

    return call


def flock(file, operation):
    descriptor = file if isinstance(file, int) else file.fileno()
    if not path_of(descriptor).startswith(MOUNT):
        return real["flock"](file, operation)
    if LOCKS not in ("shared", "local"):
        refuse(getattr(errno, LOCKS))
    if operation & fcntl.LOCK_EX and not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
        refuse(errno.EBADF)
    if LOCKS == "shared":  # Otherwise each process is taken to be alone on its machine.
        real["flock"](descriptor, operation)
    os.fstat(descriptor)
    return None


def open_descriptor(path, flags, *arguments, **options):
    if flags & os.O_TMPFILE == os.O_TMPFILE and absolute(path).startswith(MOUNT):
        refuse(errno.EOPNOTSUPP)
    return real["open"](path, flags, *arguments, **options)


def open_file(path, *arguments, **options):
    if path != "/proc/self/mounts":
        return real["builtin_open"](path, *arguments, **options)
    local_lock = "all" if LOCKS == "local" else "none"
    table = f"/dev/a / ext4 rw 0 0\nserver:/ {MOUNT} nfs rw,vers=3,local_lock={local_lock} 0 0\n"
    return io.BytesIO(table.encode())


os.unlink = os.remove = unlink
os.rename = os.replace = rename
os.fstat, os.pread, os.pwrite = map(or_stale, ("fstat", "pread", "pwrite"))
os.open, builtins.open, fcntl.flock = open_descriptor, open_file, flock
os.uname = lambda: os.uname_result(("Linux", MACHINE, *real["uname"]()[2:]))
