"""A lock between machines that needs nothing of an object store but to list what was just put.

A process puts a claim of its own in the lock's folder, and then lists the folder. It has the lock
if it sees no other claim, and else takes its own back and waits. The holder keeps changing its
claim, so one that stays the same for a minute is a dead process's, and is deleted.

On one machine, processes first queue for a local lock, and all claim under one name. So a write
that is started again where it was killed need not wait for its old claim to lapse.

A mounted file system whose locks hold on one machine only is locked in the same way.
"""

import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from shardstream.errors import StorageError
from shardstream.export.staging import Files
from shardstream.storage.atomic import hold_lock, if_present
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.local import Storage
from shardstream.storage.mounts import mount_of

LAPSE_SECONDS = 60.0
_RENEWALS = 12
"""How many times a claim is changed in the time that it takes to lapse."""
_CLAIM_NAME = re.compile("[0-9a-f]{32}")


class Lease:
    """The lock whose claims are the files of `folder`."""

    def __init__(self, folder: Files) -> None:
        self._folder = folder
        self._name = ""

    @contextmanager
    def held(self) -> Iterator[None]:
        """Waits for the lock, and holds it for the block."""
        name = f"{hashed_name(self._folder.path)}.claim"
        with Cache.configured().locked("manifests", name) as file:
            if not (stored := file.read()):
                file.write(stored := os.urandom(8))
                file.flush()
            self._name = hashed_name(os.uname().nodename, stored.hex())
            released = threading.Event()
            renewer = threading.Thread(target=self._renew, args=(released,), daemon=True)
            self._acquire()
            renewer.start()
            try:
                yield
            finally:
                released.set()
                renewer.join()
                with suppress(OSError):  # The claim then lapses.
                    self._folder.delete([self._name])

    def confirm(self) -> None:
        """Raises if another process has taken the lock, as it may when this one has stalled.

        A waiter's claim lasts only a moment, so one that stays is a holder's.
        """
        self._claim()
        others = self._others()
        for _ in range(_RENEWALS):
            if not others:
                return
            time.sleep(LAPSE_SECONDS / _RENEWALS / 10)
            others &= self._others()
        raise StorageError(
            f"Another process has taken the lock {self._folder.path}, since this one gave no sign "
            f"of life for {LAPSE_SECONDS:.0f} seconds. Run the same write again."
        )

    def _acquire(self) -> None:
        """Claims the lock when nobody else does, and meanwhile deletes the claims that lapse."""
        first_seen: dict[tuple[str, bytes | None], float] = {}
        pause = 0.05
        while True:
            if not (others := self._others()):
                self._claim()
                if not (others := self._others()):
                    return
            if self._name in self._folder.sizes():
                self._folder.delete([self._name])
            now = time.monotonic()
            claims = [(name, self._folder.read(name)) for name in others]
            first_seen = {claim: first_seen.get(claim, now) for claim in claims}
            lapsed = [name for (name, _), seen in first_seen.items() if now - seen > LAPSE_SECONDS]
            self._folder.delete(lapsed)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
            pause = min(2 * pause, LAPSE_SECONDS / _RENEWALS)

    def _renew(self, released: threading.Event) -> None:
        while not released.wait(LAPSE_SECONDS / _RENEWALS):
            with suppress(OSError):  # If the store stays out of reach, the write itself fails.
                self._claim()

    def _claim(self) -> None:
        self._folder.write(self._name, os.urandom(8).hex().encode())

    def _others(self) -> set[str]:
        return self._folder.sizes().keys() - {self._name}


class _LocalClaims(Files):
    """Claims on a mounted file system. Each has the lock's path, a dot and its own name."""

    def sizes(self) -> dict[str, int]:
        folder, prefix = os.path.split(f"{self.path}.")
        names = (name[len(prefix) :] for name in os.listdir(folder) if name.startswith(prefix))
        return dict.fromkeys(filter(_CLAIM_NAME.fullmatch, names), 0)

    def read(self, name: str) -> bytes | None:
        with if_present():
            return Path(f"{self.path}.{name}").read_bytes()
        return None

    def write(self, name: str, data: bytes) -> None:
        Path(f"{self.path}.{name}").write_bytes(data)

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            with if_present():
                os.unlink(f"{self.path}.{name}")


@contextmanager
def hold_shared_lock(lock: str | os.PathLike[str]) -> Iterator[Callable[[], None]]:
    """Like `hold_lock`, but it holds between machines even where `flock` does not.

    It gives a function that raises if the lock has been lost: see `Lease.confirm`.
    """
    path = os.path.abspath(lock)
    with hold_lock(path):
        if mount_of(path).has_local_locks:
            with (lease := Lease(_LocalClaims(path, Storage()))).held():
                yield lease.confirm
        else:
            yield lambda: None
