"""The running totals from which a loader's statistics are made."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter

from shardstream.engine.failure_log import FailureLog
from shardstream.engine.stats import Stats
from shardstream.stages.base import Stage, walk
from shardstream.storage.counters import counters


def bytes_moved() -> tuple[int, ...]:
    """The bytes that this process has read, decompressed and downloaded so far."""
    return counters.read, counters.decoded, counters.fetched


class Meter:
    """Adds up one Loader's time, bytes and failures, in this process and in its workers."""

    def __init__(self) -> None:
        self.workers = self.restarts = 0
        self.busy = 0.0
        self.failures = FailureLog()
        self._steps = 0
        self._startup = 0.0
        self._seconds = self._waited = self._last = 0.0
        self._stages: defaultdict[int, float] = defaultdict(float)
        self._moved = [0, 0, 0]
        self._moved_here: tuple[int, ...] | None = None
        """During an epoch, this process's `bytes_moved()` when they were last added up."""

    def add_seconds(self, stages: Mapping[int, float]) -> None:
        for stage, seconds in stages.items():
            self._stages[stage] += seconds

    def add_bytes(self, before: tuple[int, ...], after: tuple[int, ...]) -> None:
        for kind in range(len(self._moved)):
            self._moved[kind] += after[kind] - before[kind]

    @contextmanager
    def timing(self, stage: int) -> Iterator[None]:
        """Charges a stage with work that the trainer does for it."""
        began = perf_counter()
        yield
        self._stages[stage] += perf_counter() - began

    @contextmanager
    def epoch(self) -> Iterator[None]:
        """Only the time and bytes inside this block are counted."""
        self._add_own_bytes()
        self._last, self._moved_here = perf_counter(), bytes_moved()
        try:
            yield
        finally:
            self._add_own_bytes()
            self._moved_here = None

    def handed_over(self, asked: float) -> None:
        """Counts a step that the trainer `asked` for at that time. The first is start-up."""
        now = perf_counter()
        if self._steps:
            self._waited += now - asked
            self._seconds += now - self._last
        else:
            self._startup = now - self._last
        self._steps += 1
        self._last = now

    def stats(self, root: Stage) -> Stats:
        """The totals so far, with the stages of `root` named as the user wrote them."""
        self._add_own_bytes()
        stages: dict[str, float] = {}
        for number, stage in enumerate(walk(root)):
            if stage.call and number in self._stages:
                name = f"{stage.call} #{number}" if stage.call in stages else stage.call
                stages[name] = self._stages[number]
        use = min(self.busy / (self.workers * self._seconds or 1), 1.0)
        read, decoded, fetched = self._moved
        return Stats(
            self._steps,
            self._startup,
            self._seconds,
            self._waited,
            stages,
            self.workers,
            use,
            read,
            decoded,
            fetched,
            self.restarts,
            self.failures.count,
        )

    def _add_own_bytes(self) -> None:
        if self._moved_here:
            before, self._moved_here = self._moved_here, bytes_moved()
            self.add_bytes(before, self._moved_here)
