"""What a worker is asked to do.

A stage runs in one of two ways. If it has a length, it answers a request for positions: that is a
`ReadTask`. If not, it is part of a chain, which runs on a chunk at a time: `ChunkTask` names chunks
by number, and `PieceTask` brings one along. `ShareTask` and `ChunksToBatch` leave their output in
an arena, for other workers to go on with. A task is a small value, and running it twice gives the
same result, so the work of a worker that dies is simply done again.
"""

import os
import random
import sys
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from shardstream.blocks.columns import Allocate, Block, Objects
from shardstream.blocks.concatenate import join
from shardstream.blocks.destination import Destination
from shardstream.blocks.structure import leaves
from shardstream.engine import arena
from shardstream.engine.chunk_order import ChunkOrder
from shardstream.engine.meter import bytes_moved
from shardstream.engine.rank_share import RankShare
from shardstream.engine.shared_chunks import SharedChunks, SharedRows, share_chunk
from shardstream.errors import ShardstreamWarning
from shardstream.order.arithmetic import key_of, positions_of
from shardstream.order.dealing import KeptLanes, Rank
from shardstream.stages.base import Epoch, Request, Stage, StageFlag, walk
from shardstream.stages.batching import Batch
from shardstream.stages.chain import Chain, ChainStage, Piece
from shardstream.stages.evaluate import Evaluator, Prefetched
from shardstream.stages.failures import Tallies, Tally
from shardstream.stages.periods import lanes_to_deal_by
from shardstream.stages.precomputed import ChainOutput, ChunkedSource

if TYPE_CHECKING:
    from shardstream.engine.repeated_draws import GeneratorWatch

_RESULT_BYTES = 1 << 20
"""A chain's outputs are sent to the trainer in results of about this size."""
_ONLY_RANK = Rank()

Output: TypeAlias = tuple[Any, Block]
"""A block, and the mark from which a stream could make it again: see `engine.streams`."""


@dataclass(frozen=True)
class Task:
    """Some of one stage's output. `indices` number its positions, batches or chunks."""

    stage: int
    """The stage's number in the `Job`."""
    epoch: Epoch
    indices: range
    prefetched: Mapping[tuple[int, Epoch], Prefetched | SharedChunks] = field(
        default_factory=dict, kw_only=True
    )
    """Elements of earlier stages from the chunk cache: themselves, or where their chunks are."""
    freed: Sequence[arena.Place] = field(default=(), kw_only=True)
    """Places that are out of use. Giving their pages back is work that the trainer is spared."""

    has_one_result: ClassVar[bool] = False
    """Whether the outputs are sent together however large they are."""

    def requests(self, job: "Job") -> list[Request]:
        """The positions that the task will read, from which its shards are prefetched."""
        return []

    def outputs(self, job: "Job", evaluator: Evaluator, allocate: Allocate) -> Iterator[Output]:
        """Does the work."""
        raise NotImplementedError


@dataclass(frozen=True)
class ReadTask(Task):
    """The elements at some positions of a stage that has a length."""

    share: RankShare | None = None
    """With this, `indices` are some of the rank's `batches`."""
    rank: Rank = _ONLY_RANK
    """Within a stream, each index is the start of a row of positions plus this rank's index."""

    has_one_result = True

    def requests(self, job: "Job") -> list[Request]:
        stage, positions = job.shared(self.stage, self.share), positions_of(self.indices)
        if self.rank.world_size > 1:
            rows = positions - self.rank.index
            positions = self.rank.positions(rows, stage.length or 0, job.lanes(stage))
        return [Request(stage, positions, self.epoch)]

    def outputs(self, job: "Job", evaluator: Evaluator, allocate: Allocate) -> Iterator[Output]:
        """One block. If that fails, the elements before the one at fault are given first."""
        (request,) = self.requests(job)
        try:
            block = evaluator.read(request._replace(destination=Destination(allocate)))
        except Exception:
            for row, index in enumerate(self.indices if len(self.indices) > 1 else ()):
                try:
                    one = request._replace(positions=request.positions[[row]])
                    yield index, evaluator.read(one)
                except Exception as error:
                    error.__context__ = None
                    raise
            raise
        yield self.indices.start, block


@dataclass(frozen=True)
class ChunkTask(Task):
    """The output of a chain for some of a rank's chunks, numbered as in `ChunkOrder`."""

    together: bool = False
    """Whether the chunks run as one, which is cheaper. They must not be shuffled."""
    rank: Rank = _ONLY_RANK

    def requests(self, job: "Job") -> list[Request]:
        return job.chunk_order(self.stage).requests(self.indices, self.epoch, self.rank)

    def outputs(self, job: "Job", evaluator: Evaluator, allocate: Allocate) -> Iterator[Output]:
        """Each block, with the number of the chunk that it is from."""
        if self.together:
            chain = job.chain(self.stage)
            for request in self.requests(job):
                for piece in evaluator.run_on(chain, request.positions, self.epoch):
                    yield from self._by_chunk(piece, chain.size)
            return
        order = job.chunk_order(self.stage)
        for number, chain, positions in order.inputs(self.indices, self.epoch, self.rank):
            for block, _ in evaluator.run_on(chain, positions, self.epoch):
                yield number, block

    def _by_chunk(self, piece: Piece, size: int) -> Iterator[Output]:
        """Cuts the output of chunks that ran as one where each of them ends."""
        first, world, start = self.indices.start - self.rank.index, self.rank.world_size, 0
        while start < len(piece.base_positions):
            rounds = (int(piece.base_positions[start]) // size - first) // world
            stop = int(piece.base_positions.searchsorted((first + (rounds + 1) * world) * size))
            yield self.indices[rounds], piece.block.slice(start, stop)
            start = stop


@dataclass(frozen=True, kw_only=True)
class ShareTask(ChunkTask):
    """One chunk of the `ChainOutput` numbered `source`, which is left in an arena."""

    source: int
    files: arena.Files

    def outputs(self, job: "Job", evaluator: Evaluator, allocate: Allocate) -> Iterator[Output]:
        source, (number,) = job.stages[self.source], self.indices
        assert isinstance(source, ChainOutput)
        outputs, held, room = super().outputs(job, evaluator, allocate), [], arena.MOST_BYTES
        for output in outputs:
            held.append(output)
            if (room := room - output[1].nbytes) < 0:
                yield from held
                yield from outputs
                return
        chunk = source.checked(number, (block for _, block in held), self.epoch)
        yield number, share_chunk(chunk, self.files)


@dataclass(frozen=True, kw_only=True)
class ChunksToBatch(ChunkTask):
    """Chunks whose output is to be batched. Where that is real work, it is left in an arena.

    It is, if the batches are `padded` or if Python values have to be stacked. Otherwise a batch is
    only a view of the block.
    """

    files: arena.Files
    padded: bool
    least_bytes: int

    def outputs(self, job: "Job", evaluator: Evaluator, allocate: Allocate) -> Iterator[Output]:
        room = arena.MOST_BYTES
        for number, block in super().outputs(job, evaluator, allocate):
            costly = self.padded or any(isinstance(leaf, Objects) for _, leaf in leaves(block))
            if costly and room > 0 and (nbytes := block.nbytes) >= self.least_bytes:
                block, room = arena.store(block, self.files, nbytes) or block, room - nbytes
            yield number, block


@dataclass(frozen=True)
class BatchTask(Task):
    """Batches of a stream. Each of `groups` is a mark, and blocks that may be in an arena."""

    groups: list[tuple[Any, list[Block]]]
    trainer: int = field(default_factory=os.getpid)

    has_one_result = True

    def outputs(self, job: "Job", evaluator: Evaluator, allocate: Allocate) -> Iterator[Output]:
        """A block of batches for each group."""
        stage = job.stages[self.stage]
        assert isinstance(stage, Batch)
        # Batches may be views of the blocks. A worker's are copied as they are handed over.
        copy = os.getpid() == self.trainer
        for mark, parts in self.groups:
            began = perf_counter()
            blocks = [p.load(copy) if isinstance(p, arena.Stored) else p for p in parts]
            batches = batches_of(stage, blocks, allocate)
            evaluator.seconds[stage] += perf_counter() - began
            yield mark, batches


def batches_of(stage: Batch, blocks: list[Block], allocate: Allocate = np.empty) -> Block:
    """The batches of some consecutive blocks of a stream."""
    block = join(blocks)
    offsets = np.minimum(np.arange(0, len(block) + stage.size, stage.size), len(block))
    return stage.batches(block, offsets, allocate)


@dataclass(frozen=True)
class PieceTask(Task):
    """The output of a chain whose input is a stream. The trainer cuts a chunk from that stream."""

    piece: Piece
    mark: Any

    def outputs(self, job: "Job", evaluator: Evaluator, allocate: Allocate) -> Iterator[Output]:
        for block, _ in evaluator.run_chain(job.chain(self.stage), [self.piece], self.epoch):
            yield self.mark, block


class TaskResult(NamedTuple):
    """Some of a task's outputs, and what they cost, for sizing tasks and for `Loader.stats`."""

    outputs: list[Output]
    nbytes: int
    seconds: float
    stage_seconds: dict[int, float]
    moved: tuple[tuple[int, ...], tuple[int, ...]]
    """The process's `bytes_moved()`, before and after."""
    tallies: dict[int, Tally]
    """What each stage with `on_error` has seen and failed on."""


class Job:
    """A pipeline that runs tasks. Each worker is sent it once, and tasks name stages by number."""

    def __init__(self, root: Stage) -> None:
        self.stages = walk(root)
        self.numbers = {stage: number for number, stage in enumerate(self.stages)}
        self.has_captured_generators = False
        self._watch: GeneratorWatch | None = None
        self._orders: dict[int, ChunkOrder] = {}
        self._lanes: dict[Stage, KeptLanes] = {}
        self._shared: dict[tuple[int, RankShare], Stage] = {}

    def chain(self, stage: int) -> Chain:
        """The chain that ends with this stage."""
        last = self.stages[stage]
        assert isinstance(last, ChainStage)
        return last.chain

    def chunk_order(self, stage: int) -> ChunkOrder:
        if stage not in self._orders:
            self._orders[stage] = ChunkOrder(self.stages[stage])
        return self._orders[stage]

    def lanes(self, stage: Stage) -> KeptLanes:
        if stage not in self._lanes:
            self._lanes[stage] = lanes_to_deal_by(stage)
        return self._lanes[stage]

    def shared(self, stage: int, share: RankShare | None) -> Stage:
        """The stage, rebuilt to give a rank's `share` if there is one."""
        if share is None:
            return self.stages[stage]
        if (stage, share) not in self._shared:
            if len(self._shared) > 8:  # An endless dataset has a new share in every epoch.
                self._shared.clear()
                self.numbers = {stage: number for number, stage in enumerate(self.stages)}
            old, new = self.stages[stage], share.applied_to(self.stages[stage])
            self._shared[stage, share] = new
            while type(new) is type(old):  # A rebuilt stage's time counts as its original's.
                self.numbers[new] = self.numbers[old]
                old, new = old.inputs[0], new.inputs[0]
        return self._shared[stage, share]

    def __call__(self, task: Task, allocate: Allocate) -> Generator[TaskResult, None, TaskResult]:
        """Runs a task in a worker. The last result is returned, which saves the pool a message."""
        if StageFlag.USER in self.stages[-1].flags:
            _seed_globals(key_of(*task.epoch, task.stage, task.indices.start))
        if self.has_captured_generators and self._watch is None:
            from shardstream.engine.repeated_draws import GeneratorWatch

            self._watch = GeneratorWatch(self.stages)
        last = yield from self._run(task, allocate)
        if self._watch and (message := self._watch.message()):
            warnings.warn(message, ShardstreamWarning, stacklevel=1)
        return last

    def results(self, task: Task) -> Iterator[TaskResult]:
        """Runs a task in this process."""
        yield (yield from self._run(task, np.empty))

    def _run(self, task: Task, allocate: Allocate) -> Generator[TaskResult, None, TaskResult]:
        """Gathers small outputs into results. An error is raised after the outputs before it.

        The grouping must not depend on timing, since a task that is run again skips the results
        that the trainer already has.
        """
        arena.free(task.freed)
        evaluator = Evaluator(self._prefetched(task, allocate))
        tallies = Tallies()
        outputs = tallies.collecting(task.outputs(self, evaluator, allocate))
        while True:
            group, nbytes, failure, more = [], 0, None, False
            before, began = bytes_moved(), perf_counter()
            try:
                for output in outputs:
                    group.append(output)
                    nbytes += output[1].nbytes
                    if more := nbytes >= _RESULT_BYTES and not task.has_one_result:
                        break
            except Exception as error:
                failure = error
            stages = {self.numbers[s]: t for s, t in evaluator.seconds.items() if s in self.numbers}
            evaluator.seconds.clear()
            seconds = perf_counter() - began
            moved = before, bytes_moved()
            result = TaskResult(group, nbytes, seconds, stages, moved, tallies.take(self.numbers))
            if not more and failure is None:
                return result
            yield result
            if failure is not None:
                raise failure

    def _prefetched(self, task: Task, allocate: Allocate) -> dict[tuple[Stage, Epoch], Any]:
        """What an `Evaluator` can ask for the task's prefetched elements."""
        allocate = allocate if isinstance(task, ReadTask) else np.empty  # See `Pool`.
        found: dict[tuple[Stage, Epoch], Any] = {}
        for (number, epoch), rows in task.prefetched.items():
            stage = self.stages[number]
            if isinstance(rows, SharedChunks) and isinstance(stage, ChunkedSource):
                found[stage, epoch] = SharedRows(rows, stage, allocate)
            else:
                found[stage, epoch] = rows
        return found

    def describe(self, task: Task) -> str:
        """Names a task's records, for the error when it keeps killing workers or is stuck."""
        requests = task.requests(self)
        if not requests:
            return f"elements {task.indices.start} onward, in {self.stages[task.stage].call}"
        stage, positions, epoch = requests[0][:3]
        more = sum(len(request.positions) for request in requests) - 1
        return stage.locate(int(positions[0]), epoch) + (f" and the {more} after it" * (more > 0))


def _seed_globals(key: int) -> None:
    """Seeds the global generators, so workers draw differently and a rerun draws as before."""
    random.seed(key)
    np.random.seed([key >> 32, key & 0xFFFFFFFF])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)
