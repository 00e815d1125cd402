"""The trainer's side of `on_error`: logging and counting failures, and the limit on their share."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shardstream.engine.state import Checkpoint
from shardstream.stages.base import Stage, StageFlag, walk
from shardstream.stages.failures import Report, Tally
from shardstream.stages.on_error import FailureHandler
from shardstream.stages.precomputed import Counted

log = logging.getLogger("shardstream")

_FIRST_JUDGED = 1000
_MOST_REMEMBERED = 1 << 16


@dataclass
class _Share:
    """The share of one stage's elements that have failed, up to the `seen`th.

    It is judged at the 1,000th element and at each failure after it. So the verdict does not
    depend on how the elements were cut into tasks.
    """

    stage: FailureHandler
    limit: float
    seen: int = 0
    failures: int = 0
    last: Report | None = None
    exceeded: bool = False

    def advance(self, seen: int, failure: Report | None = None) -> None:
        """Moves on to the `seen`th element, which is the next that failed if there is `failure`."""
        if self.seen < _FIRST_JUDGED < seen:
            self.advance(_FIRST_JUDGED)
        self.seen = seen
        if failure:
            self.failures, self.last = self.failures + 1, failure
        if seen >= _FIRST_JUDGED:
            self._judge(seen)

    def end(self, whole: bool) -> None:
        """Judges a short epoch. If it is not `whole`, the elements not seen are taken as good.

        Otherwise one failure among the few that a rank has, or a resume leaves, would end the run.
        """
        length = self.stage.input.length
        if length is None:
            length = 0 if whole else _FIRST_JUDGED
        self._judge(max(self.seen, min(length, _FIRST_JUDGED)))

    def _judge(self, count: int) -> None:
        if self.last and self.failures / count > self.limit:
            self.exceeded, error = True, self.last.failed.error
            error.add_note(
                f"In {self.stage.input.call}, on {self.last.where}. It has failed on "
                f"{self.failures:,} of {self.seen:,} elements, which is more than "
                f"max_error_rate={self.limit} allows. Mend the function, or raise that limit."
            )
            raise error


class FailureLog:
    """Takes in the tallies of a pipeline's tasks, in order. `count` is how many failures it had."""

    def __init__(self) -> None:
        self.count = 0
        self._shares: dict[int, _Share] = {}
        self._repeats = False
        self._logged: set[tuple[Any, ...]] = set()

    @property
    def exceeded(self) -> bool:
        """Whether a failure has been raised because its stage passed the limit."""
        return any(share.exceeded for share in self._shares.values())

    def watch(self, root: Stage) -> None:
        """Begins on a pipeline. What comes before `counted()` was judged, whole, as it counted."""
        judged = set(walk(root, stop_at=Counted))
        self._shares = {
            number: _Share(stage, stage.max_error_rate if stage in judged else 1)
            for number, stage in enumerate(walk(root))
            if isinstance(stage, FailureHandler)
        }
        self._repeats = StageFlag.REPEATED in root.flags

    def add(self, tallies: Mapping[int, Tally]) -> None:
        """Logs a task's failures, and raises the one at which a stage passes its limit."""
        for number, tally in tallies.items():
            share = self._shares[number]
            before = share.seen
            for report in tally.reports:
                share.advance(before + report.seen, report)
                self._log(number, report)
            share.advance(before + tally.seen)

    def end(self, *, whole: bool = True) -> None:
        """Applies the limits at the end of an epoch or a pass."""
        for share in self._shares.values():
            share.end(whole)

    def over_epoch(
        self, steps: Iterator[tuple[Any, Checkpoint]], start: Checkpoint, world_size: int
    ) -> Iterator[tuple[Any, Checkpoint]]:
        """The steps of an epoch, which has shares of its own. They are judged before its last."""

        def judged() -> Iterator[tuple[Any, Checkpoint]]:
            whole = world_size == 1 and start == Checkpoint(start.epoch)
            for batch, checkpoint in steps:
                if checkpoint.epoch != start.epoch:
                    self.end(whole=whole)
                yield batch, checkpoint
            self.end(whole=whole)

        self._shares = {n: _Share(share.stage, share.limit) for n, share in self._shares.items()}
        self._logged.clear()
        return judged() if self._shares else steps

    def _log(self, number: int, report: Report) -> None:
        """Logs and counts a failure, unless it is known and its chunk or task only ran again."""
        if not self._repeats:
            if (key := (number, *report.element)) in self._logged:
                return
            if len(self._logged) == _MOST_REMEMBERED:
                self._logged.clear()
            self._logged.add(key)
        stage = self._shares[number].stage
        self.count += 1
        message = "%s %s, on which %s raised %s"
        log.warning(message, stage.outcome, report.where, stage.input.call, report.summary)
