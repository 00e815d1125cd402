"""Deciding when a file is due another seek point, and checking each against the true output."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from typing import NamedTuple

from shardstream.errors import BadFileError
from shardstream.storage.compression import SeekPoint
from shardstream.storage.decoded_reader import DecodedReader, Layers
from shardstream.storage.raw_reader import RawReader

MAX_BYTES_PER_FILE = 256 << 20
"""The most that one file's seek points take. The indexer holds them in memory."""


class Limits(NamedTuple):
    """What the seek points of one member need, and what they may cost."""

    window_bytes: int
    """How far back the compressed data can refer."""
    check_bytes: int
    """How much of the true output a point must reproduce."""
    share: float
    """The share of the stored bytes that the points may take."""
    gap: int = 0
    """The fewest plain bytes between points that keep them within `share`, or 0 if unknown."""


class PointFinder:
    """Watches a decompressor's output, and keeps the proposed seek points that reproduce it.

    The decompressor calls `begin` for each member, and gives all it decodes to `add_output`. When
    the finder is `ready`, it may `propose` points at the offset that its output has reached.
    """

    def __init__(self, stored: RawReader, layers: Layers, spacing: int) -> None:
        self.found: list[tuple[int, bytes]] = []
        """The plain offset of each seek point so far, and the point in its packed form."""
        self._stored, self._layers, self._spacing = stored, layers, spacing
        self._plain = self._spent = self._last_cost = 0
        self._due = 0  # The plain offset from which on the next point is wanted.
        self._recent: deque[bytes] = deque()  # The window or, after a proposal, the output since.
        self._recent_bytes = 0
        self._proposal: tuple[RawReader, Iterable[SeekPoint]] | None = None
        self.shrink: Callable[[RawReader, SeekPoint], SeekPoint] = lambda _, point: point
        """Makes a point that works cheaper to store."""
        self.begin(Limits(0, 0, 0))

    def begin(self, limits: Limits) -> None:
        """Starts on a member. Its own start is as good as a seek point."""
        self._limits = limits
        self._share = min(limits.share, MAX_BYTES_PER_FILE / max(self._stored.file.size, 1))
        self._wait(max(self._spacing, limits.gap))
        self._retry_bytes = limits.check_bytes

    def aim(self, plain: int) -> None:
        """Says that a shard will begin near `plain`, so that a point just before it is best."""
        start = plain - self._spacing // 8
        if self._plain < min(start, self._due) and abs(start - self._due) < self._spacing:
            self._due = start

    @property
    def bytes_until_due(self) -> int:
        return self._due - self._plain

    @property
    def ready(self) -> bool:
        """Whether a point is due, and the window before it is at hand."""
        whole = self._recent_bytes >= self._limits.window_bytes
        return whole and self._plain >= self._due and not self._proposal

    def window(self) -> bytes:
        return b"".join(self._recent)[-self._limits.window_bytes :]

    def propose(self, position: int, points: Iterable[SeekPoint]) -> None:
        """Takes guesses at a point near the stored offset `position`, to be tried in order."""
        stored = copy(self._stored)  # It shares the bytes that have been read ahead.
        stored.needed = position + self._limits.check_bytes
        self._wait(0)
        self._proposal = stored, points

    def add_output(self, data: bytes | memoryview, position: int) -> None:
        """Takes more output, which has used the stored bytes up to `position`."""
        self._plain += len(data)
        window_bytes, check_bytes, _, _ = self._limits
        if self._proposal:
            self._keep(data[: check_bytes - self._recent_bytes])
            if self._recent_bytes == check_bytes:
                self._check_proposal(*self._proposal)
        elif self._plain > self._due - window_bytes:
            if not self._recent and self._spent + self._last_cost >= self._share * position:
                self._wait(self._spacing + window_bytes)
                return
            self._keep(data[-window_bytes:])
            while self._recent and self._recent_bytes - len(self._recent[0]) >= window_bytes:
                self._recent_bytes -= len(self._recent.popleft())

    def _keep(self, data: bytes | memoryview) -> None:
        self._recent.append(bytes(data))
        self._recent_bytes += len(data)

    def _wait(self, count: int) -> None:
        """Drops the kept output and any proposal. A point is next due in `count` plain bytes."""
        self._due, self._proposal, self._recent_bytes = self._plain + count, None, 0
        self._recent.clear()

    def _check_proposal(self, stored: RawReader, points: Iterable[SeekPoint]) -> None:
        """Keeps the first of the points that gives the output seen since they were proposed."""
        expected = b"".join(self._recent)
        for point in points:
            with suppress(BadFileError):
                reader = DecodedReader(stored, self._layers, point)
                if reader.read(point.plain, point.plain + len(expected)).tobytes() == expected:
                    self._accept(self.shrink(stored, point))
                    return
        self._wait(self._retry_bytes)
        self._retry_bytes *= 2  # So a file in which nothing works wastes little time.

    def _accept(self, point: SeekPoint) -> None:
        packed = point.pack()
        self._last_cost = len(packed)
        if self._spent + len(packed) <= self._share * self._stored.file.size:
            self.found.append((point.plain, packed))
            self._spent += len(packed)
        self.begin(self._limits)
