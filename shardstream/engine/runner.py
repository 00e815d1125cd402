"""Runs a pipeline's tasks, in workers or in this process, and gives their outputs in order."""

import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Self

import numpy as np

from shardstream.blocks.columns import Block
from shardstream.engine.crews import Crew, InProcess
from shardstream.engine.supplies import Ranged, Supplies
from shardstream.engine.tasks import Apply, Job, Output, Read, Report, Task, Work
from shardstream.engine.usage import Usage
from shardstream.stages.base import Stage, Trait
from shardstream.stages.chunked import Chunked
from shardstream.stages.local import PIECE_BYTES, Local

_SECONDS = 0.08
_MOST_UNITS = 1 << 16
_KEPT_BYTES = 16 << 20


@dataclass
class _Pace:
    """How many units make a task: enough to pay for its hand-over, few enough to stay in cache."""

    units: int = 1

    def observe(self, units: int, seconds: float, nbytes: int) -> None:
        by_time = int(units * _SECONDS / max(seconds, 1e-9))
        # Time shrinks a task only when far over, since part of it is the same for any size.
        limit = by_time if seconds > 4 * _SECONDS else max(by_time, self.units)
        self.units = max(1, min(limit, units * PIECE_BYTES // (nbytes + 1), 8 * units, _MOST_UNITS))


class Runner:
    def __init__(self, root: Stage, crew: Crew | None = None, usage: Usage | None = None) -> None:
        # Freeing one large block teaches glibc to keep freed memory, not to fault it in each time.
        np.empty(_KEPT_BYTES, np.uint8)
        self.job = Job(root)
        self.crew = crew or InProcess()
        self.usage = usage or Usage()
        self._here = InProcess()
        self._paces: dict[tuple[type, int], _Pace] = {}
        self._early: tuple[Read | None, list[tuple[Task, Iterator[Output]]]] = None, []
        # Nothing refers back to a runner, so one that is dropped ends its workers at once.
        start = partial(Runner._start, weakref.proxy(self))
        self._supplies = Supplies(self.job, start, self.crew.depth, self.crew.threads)
        self._owner = os.getpid()
        self._finalizer = weakref.finalize(self, _close, self._owner, self.crew, self._supplies)
        self._light = _light(self.job.stages) if self.crew.supplied else set()

    def spread(self, whole: Ranged, world: int = 1, then: Read | None = None) -> Iterator[Output]:
        """Cuts a task into smaller ones. The start of `then` is begun as they run out."""
        (expected, started), self._early = self._early, (None, [])
        if expected != whole:
            started = []
        rest = replace(whole, units=whole.units[sum(len(task.units) for task, _ in started) :])
        tasks = chain(self._cut(rest, world), self._begin(then))
        return self.ordered(tasks, whole.stage, [outputs for _, outputs in started])

    def ordered(
        self, tasks: Iterator[Task], stage: int, started: Iterable[Iterator[Output]] = ()
    ) -> Iterator[Output]:
        """A failure in making a task is raised after the outputs of the tasks before it."""
        depth = 0 if self.job.stages[stage] in self._light else self.crew.depth
        pending, failure = deque(started), None
        while True:
            try:
                if failure is None:
                    for task in islice(tasks, max(depth + 1 - len(pending), 0)):
                        pending.append(self._start(task, priority=1))
            except Exception as error:
                failure = error
            if not pending:
                break
            yield from pending.popleft()
        if failure is not None:
            raise failure

    def read_now(self, task: Read) -> Block:
        """Nothing is read ahead, but a chunk that it needed is kept for the next call."""
        ((_, block),) = self._start(task)
        return block

    def forget(self) -> None:
        """Drops the chunks that an earlier iteration left."""
        self._supplies.forget()

    def close(self) -> None:
        self._early = None, []
        self._finalizer()

    @property
    def closed(self) -> bool:
        """Also true in a forked child, which has none of the workers or threads."""
        return not self._finalizer.alive or self._owner != os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _cut(self, whole: Ranged, world: int) -> Iterator[Task]:
        if (cuts := self.crew.cuts(self.job, whole)) is not None:
            yield from (replace(whole, units=units) for units in cuts)
            return
        pace = self._pace(whole)
        # Even a short epoch is spread over all the workers.
        most = max(1, len(whole.units) // max(2 * self.crew.depth, 1))
        stretches = self._supplies.stretches(whole, world) if self._supplies else [whole.units]
        for units in stretches:
            while units:
                size = min(pace.units, most)
                yield replace(whole, units=units[:size])
                units = units[size:]

    def _begin(self, whole: Read | None) -> Iterator[Task]:
        """Yields nothing. It starts so little that a file changed in between is still noticed."""
        if whole and self.crew.depth and not self._supplies:
            costly = Trait.USER in self.job.stages[-1].traits
            size = 1 if costly else self._pace(whole).units
            units = whole.units[: min(size * self.crew.depth, len(whole.units) // 8)]
            tasks = [replace(whole, units=units[k : k + size]) for k in range(0, len(units), size)]
            self._early = whole, [(task, self._start(task, priority=1)) for task in tasks]
        yield from ()

    def _pace(self, task: Task) -> _Pace:
        return self._paces.setdefault((type(task), task.stage), _Pace())

    def _start(self, task: Task, priority: int = 0) -> Iterator[Output]:
        crew = self._here if self.job.stages[task.stage] in self._light else self.crew
        work = Work(task, self._supplies.given(task) if self.crew.supplied else {})
        # What comes back from the trainer holds up a batch now, and a chunk only one to come.
        reports = crew.start(self.job, work, priority + bool(work.given or isinstance(task, Apply)))
        self.usage.workers = self.crew.workers
        return _outputs(reports, len(task.units), self._pace(task), self.usage, crew)


def _outputs(
    reports: Iterable[Report], units: int, pace: _Pace, usage: Usage, crew: Crew
) -> Iterator[Output]:
    seconds, nbytes = 0.0, 0
    for report in reports:
        usage.add_seconds(report.stages)
        if crew.workers:
            usage.add_bytes(*report.moved)
            usage.busy += report.seconds
            usage.restarts += crew.new_restarts()
        seconds, nbytes = seconds + report.seconds, nbytes + report.nbytes
        while report.outputs:  # Memory is given back as soon as the consumer is done with it.
            yield report.outputs.pop(0)
    pace.observe(units, seconds, nbytes)


def _close(owner: int, crew: Crew, supplies: Supplies) -> None:
    if owner == os.getpid():
        crew.close()
        supplies.close()


def _light(stages: list[Stage]) -> set[Stage]:
    """The stages that only regroup what is already in the trainer's process, and so run there."""
    light: set[Stage] = set()
    regrouped: set[Stage] = set()
    for stage in stages:
        heavy = Trait.USER in stage.adds or (isinstance(stage, Local) and stage.group)
        if stage.length is None and not isinstance(stage, Local):
            regrouped.add(stage)
        elif isinstance(stage, Chunked) or (
            stage.inputs and not heavy and all(i in light or i in regrouped for i in stage.inputs)
        ):
            light.add(stage)
    return light
