"""Streams that every rank reads whole, because they cannot be divided before they are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardstream.engine.streams.cursor import Cursor, Mark, MarkedBlocks, StreamReader, item
from shardstream.engine.streams.resharding import Context, Frontier, Stream, frontier_at_end
from shardstream.errors import UsageError
from shardstream.order.dealing import Rank
from shardstream.stages.base import FOREVER
from shardstream.stages.chain import pieces_of
from shardstream.stages.combining import Zip
from shardstream.stages.ordering import Slice
from shardstream.stages.precomputed import GENERATED_CHUNK, Generated


class ReplicatedStream(Stream):
    """Reads the `whole` stream on every rank, and keeps the rank's share of the `chosen` elements.

    The mark is `[whole stream's cursor, number of the block's first element, number of its end]`.
    """

    @property
    def chosen(self) -> range:
        return range(FOREVER)

    def whole(self, context: Context, mark: Mark) -> MarkedBlocks:
        raise NotImplementedError

    def blocks(self, context: Context, mark: Mark, until: int) -> MarkedBlocks:
        reader = StreamReader(partial(self.whole, context.as_rank()), item(mark, 0))
        index, chosen, world = item(mark, 1, 0), self.chosen, context.rank.world_size
        while index < (end := min(chosen.stop, until)) and reader.ready():
            start = reader.cursor
            block = reader.read(min(reader.ready(), end - index))
            stop = index + len(block)
            low, high = (len(range(chosen.start, at, chosen.step)) for at in (index, stop))
            mine = context.rank.positions(np.arange(low - low % world, high, world), FOREVER, 1)
            rows = mine[(low <= mine) & (mine < high)] * chosen.step + chosen.start - index
            yield [start, index, stop], block if len(rows) == len(block) else block.take(rows)
            index = stop

    def frontier(self, cursors: list[Cursor], rank: Rank) -> Frontier:
        if finished := frontier_at_end(cursors):
            return finished
        starts = [item(mark, 1, 0) for mark, _ in cursors]
        ends = [mark[2] if offset else item(mark, 1, 0) for mark, offset in cursors]
        furthest = max(ends)
        leader = ends.index(furthest)
        inner, offset = item(cursors[leader][0], 0) or (None, 0)
        mark = [[inner, offset + furthest - starts[leader]], furthest]
        return mark, [furthest if start < furthest else None for start in starts]


@dataclass
class SliceStream(ReplicatedStream):
    """`take`, `skip`, `shard` and slices, which go by an element's number in the whole order."""

    stage: Slice
    input: Stream

    @property
    def chosen(self) -> range:
        return range(FOREVER)[self.stage.start : self.stage.stop : self.stage.step]

    def whole(self, context: Context, mark: Mark) -> MarkedBlocks:
        return self.input.run(context._replace(epoch=self.stage.pinned(context.epoch)), mark)

    def pass_without_leftovers(self, mark: Mark) -> tuple[int, ...]:
        return self.input.pass_of(mark[0][0])


@dataclass
class ZipStream(ReplicatedStream):
    """Streams side by side. The whole stream's mark is the list of their cursors."""

    stage: Zip
    parts: Sequence[Stream]

    def whole(self, context: Context, mark: Mark) -> MarkedBlocks:
        pairs = zip(self.parts, mark or [None] * len(self.parts), strict=True)
        readers = [part.open(context, cursor) for part, cursor in pairs]
        while any(ready := [reader.ready() for reader in readers]):
            if not all(ready):
                ended = self.stage.keys[ready.index(0)]
                raise UsageError(f"zip needs equal lengths, but {ended!r} ended before the others.")
            cursors = [reader.cursor for reader in readers]
            yield cursors, self.stage.side_by_side([reader.read(min(ready)) for reader in readers])


@dataclass
class GeneratorStream(ReplicatedStream):
    """A user's generator. It has no marks, so it resumes by running again from its start."""

    stage: Generated

    def whole(self, context: Context, mark: Mark) -> MarkedBlocks:
        pieces = pieces_of(((element, 0) for element in self.stage.elements()), GENERATED_CHUNK)
        return ((None, piece.block) for piece in pieces)
