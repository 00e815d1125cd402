"""What a worker is asked to do. A task is a small value, and doing it twice gives the same."""

import random
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardstream.blocks.columns import Allocate, Block
from shardstream.blocks.destination import Destination
from shardstream.engine.chunk_order import ChunkOrder
from shardstream.engine.ranks import Deal
from shardstream.engine.usage import bytes_moved
from shardstream.order.arithmetic import key_of, positions_of
from shardstream.stages.base import Epoch, Request, Stage, Trait, walk
from shardstream.stages.local import Local, Piece
from shardstream.stages.reading import Given, Reading

_REPORT_BYTES = 1 << 20

Output: TypeAlias = tuple[Any, Block]
"""A block, with a mark that says where in the task's input it comes from."""


@dataclass(frozen=True)
class Read:
    """The elements at some positions of a stage, or a rank's batches."""

    stage: int
    epoch: Epoch
    units: range
    deal: Deal | None = None

    def requests(self, job: "Job") -> list[Request]:
        return [Request(job.dealt(self.stage, self.deal), positions_of(self.units), self.epoch)]

    def outputs(self, job: "Job", reading: Reading, allocate: Allocate) -> Iterator[Output]:
        (request,) = self.requests(job)
        try:
            block = reading.read(request._replace(destination=Destination(allocate)))
        except Exception:
            # The steps before the one that failed are still owed.
            for unit in self.units if len(self.units) > 1 else ():
                try:
                    yield unit, reading.read(request._replace(positions=np.array([unit])))
                except Exception as error:
                    error.__context__ = None
                    raise
            raise
        yield self.units.start, block


@dataclass(frozen=True)
class Compute:
    """Whole chunks of a chain, by their places in its order."""

    stage: int
    epoch: Epoch
    units: range
    together: bool = False
    """Whether they run as one, which spares the cost of each. They must be in their own order."""

    def requests(self, job: "Job") -> list[Request]:
        return job.chunk_order(self.stage).requests(self.units, self.epoch)

    def outputs(self, job: "Job", reading: Reading, allocate: Allocate) -> Iterator[Output]:
        if self.together:
            last, (request,) = job.stages[self.stage], self.requests(job)
            assert isinstance(last, Local)
            for piece in reading.through(last.chunks.chain, reading.pieces(request), self.epoch):
                yield from last.chunks.apart(piece)
            return
        chosen = job.chunk_order(self.stage).chosen(self.units, self.epoch)
        for unit, (chunks, number) in zip(self.units, chosen, strict=True):
            for block in reading.chunk(chunks, number, self.epoch):
                yield unit, block


@dataclass(frozen=True)
class Apply:
    """A chain, on elements that the trainer's process has regrouped."""

    stage: int
    epoch: Epoch
    piece: Piece
    mark: Any

    @property
    def units(self) -> range:
        return range(self.piece.origins[0], self.piece.origins[-1] + 1)

    def requests(self, job: "Job") -> list[Request]:
        return []

    def outputs(self, job: "Job", reading: Reading, allocate: Allocate) -> Iterator[Output]:
        last = job.stages[self.stage]
        assert isinstance(last, Local)
        for block, _ in reading.through(last.chunks.chain, [self.piece], self.epoch):
            yield self.mark, block


Task: TypeAlias = Read | Compute | Apply


class Work(NamedTuple):
    task: Task
    given: dict[tuple[int, Epoch], Given]


class Report(NamedTuple):
    outputs: list[Output]
    nbytes: int
    seconds: float
    stages: dict[int, float]
    moved: tuple[tuple[int, ...], tuple[int, ...]]
    """The process's byte counts, before and after."""


class Job:
    """A pipeline, whose stages tasks name by number. It travels to each worker once."""

    def __init__(self, root: Stage) -> None:
        self.stages = walk(root)
        self.numbers = {stage: number for number, stage in enumerate(self.stages)}
        self._orders: dict[int, ChunkOrder] = {}
        self._dealt: dict[tuple[int, Deal], Stage] = {}

    def chunk_order(self, stage: int) -> ChunkOrder:
        if stage not in self._orders:
            self._orders[stage] = ChunkOrder(self.stages[stage])
        return self._orders[stage]

    def dealt(self, stage: int, deal: Deal | None) -> Stage:
        if deal is None:
            return self.stages[stage]
        if (stage, deal) not in self._dealt:
            if len(self._dealt) > 8:  # An endless dataset has a new deal every epoch.
                self._dealt.clear()
                self.numbers = {stage: number for number, stage in enumerate(self.stages)}
            old, new = self.stages[stage], deal.rebuilt(self.stages[stage])
            self._dealt[stage, deal] = new
            while type(new) is type(old):  # A copy's time counts as its original's.
                self.numbers[new] = self.numbers[old]
                old, new = old.inputs[0], new.inputs[0]
        return self._dealt[stage, deal]

    def __call__(self, work: Work, allocate: Allocate) -> Generator[Report, None, Report]:
        """Does the work in a worker. It returns the last report."""
        if Trait.USER in self.stages[-1].traits:
            _seed_globals(key_of(*work.task.epoch, work.task.stage, work.task.units.start))
        return self._run(work, allocate)

    def reports(self, work: Work) -> Iterator[Report]:
        """Does the work in this process."""
        yield (yield from self._run(work, np.empty))

    def _run(self, work: Work, allocate: Allocate) -> Generator[Report, None, Report]:
        """Small outputs travel together. How they are grouped must not depend on timing."""
        given = {(self.stages[stage], epoch): rows for (stage, epoch), rows in work.given.items()}
        reading = Reading(given)
        outputs = work.task.outputs(self, reading, allocate)
        while True:
            group, nbytes, failure, more = [], 0, None, False
            before, began = bytes_moved(), perf_counter()
            try:
                for output in outputs:
                    group.append(output)
                    nbytes += output[1].nbytes
                    if more := nbytes >= _REPORT_BYTES and not isinstance(work.task, Read):
                        break
            except Exception as error:
                failure = error
            stages = {self.numbers[s]: t for s, t in reading.seconds.items() if s in self.numbers}
            reading.seconds.clear()
            report = Report(group, nbytes, perf_counter() - began, stages, (before, bytes_moved()))
            if not more and failure is None:
                return report
            yield report
            if failure is not None:
                raise failure

    def describe(self, work: Work) -> str:
        """Names a task's records."""
        requests = work.task.requests(self)
        if not requests:
            return (
                f"elements {work.task.units.start} onward, in {self.stages[work.task.stage].call}"
            )
        stage, positions, epoch = requests[0][:3]
        more = sum(len(request.positions) for request in requests) - 1
        return stage.locate(int(positions[0]), epoch) + (f" and the {more} after it" * (more > 0))


def _seed_globals(key: int) -> None:
    """So that workers do not draw alike, and a task that is run again draws as before."""
    random.seed(key)
    np.random.seed([key >> 32, key & 0xFFFFFFFF])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)
