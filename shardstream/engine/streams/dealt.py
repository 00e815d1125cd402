"""Where a stream begins: at the last stage with a length, whose positions the ranks share."""

from dataclasses import dataclass

from shardstream.engine import arena
from shardstream.engine.streams.cursor import Cursor, Mark, MarkedBlocks
from shardstream.engine.streams.resharding import Context, Frontier, Stream, frontier_at_end
from shardstream.engine.tasks import ChunksToBatch, ChunkTask, ReadTask
from shardstream.order.dealing import Rank
from shardstream.stages.base import Stage
from shardstream.stages.batching import Batch
from shardstream.stages.chain import ChainStage
from shardstream.stages.periods import with_trading


@dataclass
class PositionStream(Stream):
    """A stage that has a length. The mark is the start of a row of positions, plus the rank."""

    stage: Stage

    def blocks(self, context: Context, mark: Mark, until: int) -> MarkedBlocks:
        runner, epoch, rank = context
        stop = min(self.stage.length or 0, until + rank.index)
        indices = range(rank.index if mark is None else mark, stop, rank.world_size)
        rank = with_trading(rank, self.stage, size=1)
        task = ReadTask(runner.job.numbers[self.stage], epoch, indices, rank=rank)
        return runner.run(task, rank.world_size)

    def frontier(self, cursors: list[Cursor], rank: Rank) -> Frontier:
        return frontier_at_end(cursors) or _furthest_row(cursors, [n for _, n in cursors], rank)


@dataclass
class ChunkStream(Stream):
    """A chain whose input has a length. The mark is the number of the rank's chunk."""

    stage: Stage
    together: bool = False
    """Whether the chunks of one task may run as one."""
    batch: Batch | None = None
    """The stage that gets these blocks untouched. It can be given them as `Stored`."""

    def blocks(self, context: Context, mark: Mark, until: int) -> MarkedBlocks:
        runner, epoch, rank = context
        number = runner.job.numbers[self.stage]
        stop = min(runner.job.chunk_order(number).count, until) + rank.index
        chunks = range(rank.index if mark is None else mark, stop, rank.world_size)
        if isinstance(self.stage, ChainStage):
            rank = with_trading(rank, self.stage.chain.base, self.stage.chain.size)
        settings = number, epoch, chunks, self.together, rank
        if not self.batch or not (shared := runner.prefetcher.new_arena()):
            return runner.run(ChunkTask(*settings), rank.world_size)
        padded, least = bool(self.batch.to_longest), arena.LEAST_BYTES
        task = ChunksToBatch(*settings, files=shared.files, padded=padded, least_bytes=least)
        return ((mark, shared.receive(block)) for mark, block in runner.run(task, rank.world_size))

    def frontier(self, cursors: list[Cursor], rank: Rank) -> Frontier:
        begun = [min(offset, 1) for _, offset in cursors]
        return frontier_at_end(cursors) or _furthest_row(cursors, begun, rank)


def _furthest_row(cursors: list[Cursor], begun: list[int], rank: Rank) -> Frontier:
    """The frontier of marks that are a row's start plus the rank, with `begun` rows since each."""
    starts = [0 if mark is None else mark - old for old, (mark, _) in enumerate(cursors)]
    furthest = max(start + rows * len(cursors) for start, rows in zip(starts, begun, strict=True))
    return furthest + rank.index, [furthest if start < furthest else None for start in starts]
