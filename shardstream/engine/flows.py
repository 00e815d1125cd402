"""How each stage runs when its length is unknown, and it cannot be asked for positions.

Ranks take chunks in turn. A stage that goes by an element's place in the whole order has every
rank run all that comes before it, and keep its own stride.
"""

from collections.abc import Iterator
from functools import partial, singledispatch
from itertools import count
from typing import NamedTuple

import numpy as np

from shardstream.blocks.columns import Block, size_as_values
from shardstream.blocks.joining import join, scatter
from shardstream.engine.ranks import Ranks
from shardstream.engine.runner import Runner
from shardstream.engine.streams import Cursor, Flow, Mark, Source, Stream
from shardstream.engine.tasks import Apply, Compute, Read
from shardstream.errors import UsageError
from shardstream.order.arithmetic import key_of, permutation, positions_of
from shardstream.stages.base import FOREVER, Epoch, Stage, Trait
from shardstream.stages.batching import Batch
from shardstream.stages.chunked import GENERATED_CHUNK, Generated
from shardstream.stages.combining import Concat, Mix, Zip
from shardstream.stages.local import CHUNK_BYTES, Local, Piece, pieces_of
from shardstream.stages.ordering import Repeat, Shuffle, Slice, pass_epoch

SHUFFLE_BYTES = 128 << 20
SHUFFLE_ELEMENTS = 1 << 20
_MIXED_AT_ONCE = 256


class Scope(NamedTuple):
    runner: Runner
    epoch: Epoch
    ranks: Ranks = Ranks()

    def number(self, stage: Stage) -> int:
        return self.runner.job.numbers[stage]

    def source(self, stage: Stage) -> Source:
        return partial(_flow if stage.length is None else _positions, stage, self)

    def stream(self, stage: Stage, cursor: Cursor = None) -> Stream:
        return Stream(self.source(stage), cursor)

    def turns(self, mark: Mark, stop: int) -> range:
        return range(self.ranks.rank if mark is None else mark, stop, self.ranks.world)

    @property
    def alone(self) -> "Scope":
        return self._replace(ranks=Ranks())


def _positions(stage: Stage, scope: Scope, mark: Mark) -> Flow:
    whole = Read(scope.number(stage), scope.epoch, scope.turns(mark, stage.length or 0))
    return scope.runner.spread(whole, scope.ranks.world)


def _chunks(stage: Stage, scope: Scope, mark: Mark, together: bool = False) -> Flow:
    number = scope.number(stage)
    units = scope.turns(mark, scope.runner.job.chunk_order(number).count)
    return scope.runner.spread(Compute(number, scope.epoch, units, together), scope.ranks.world)


def _strided(source: Source, chosen: range, ranks: Ranks, mark: Mark) -> Flow:
    """A rank's turns among the chosen elements of a flow."""
    cursor, index = mark or (None, 0)
    stream, mine = Stream(source, cursor), chosen[ranks.rank :: ranks.world]
    while index < chosen.stop and stream.ready():
        mark = [stream.cursor, index]
        block = stream.read(min(stream.ready(), chosen.stop - index))
        stop = index + len(block)
        rows = mine[
            len(range(mine.start, index, mine.step)) : len(range(mine.start, stop, mine.step))
        ]
        yield mark, block if len(rows) == len(block) else block.take(positions_of(rows) - index)
        index = stop


@singledispatch
def _flow(stage: Stage, scope: Scope, mark: Mark) -> Flow:
    raise NotImplementedError(stage.call)


@_flow.register
def _local(stage: Local, scope: Scope, mark: Mark) -> Flow:
    base, group = stage.chunks.base, stage.chunks.group
    if base.length is not None:
        return _chunks(
            stage, scope, mark, together=all(link.seamless for link in stage.chunks.chain)
        )

    def tasks(cursor: Cursor, index: int) -> Iterator[Apply]:
        stream, (rank, world) = scope.stream(base, cursor), scope.ranks
        while stream.ready():
            mark = [stream.cursor, index]
            block = stream.read(group or stream.ready())
            origins = np.arange(index, index := index + len(block)) * world + rank
            yield Apply(scope.number(stage), scope.epoch, Piece(block, origins), mark)

    return scope.runner.ordered(tasks(*(mark or (None, 0))), scope.number(stage))


@_flow.register
def _generated(stage: Generated, scope: Scope, mark: Mark) -> Flow:
    def replay(_: Mark) -> Flow:
        pieces = pieces_of(((element, 0) for element in stage.elements()), GENERATED_CHUNK)
        return ((None, piece.block) for piece in pieces)

    return _strided(replay, range(FOREVER), scope.ranks, mark)


@_flow.register
def _batch(stage: Batch, scope: Scope, mark: Mark) -> Flow:
    stream = scope.stream(stage.input, mark)
    while stream.ready():
        mark = stream.cursor
        block = stream.read(max(stream.ready() // stage.size, 1) * stage.size)
        if len(block) >= stage.size or not stage.drop_last:
            with scope.runner.usage.timing(scope.number(stage)):
                offsets = np.minimum(np.arange(0, len(block) + stage.size, stage.size), len(block))
                block = stage.batches(block, offsets)
            yield mark, block


@_flow.register
def _slice(stage: Slice, scope: Scope, mark: Mark) -> Flow:
    source = scope.alone._replace(epoch=stage.pinned(scope.epoch)).source(stage.input)
    return _strided(
        source, range(FOREVER)[stage.start : stage.stop : stage.step], scope.ranks, mark
    )


class _Window:
    """The next elements of a stream. Where it ends must not depend on how tasks were cut.

    Only `whole_chunks` come in the same blocks every time.
    """

    def __init__(self, stream: Stream, number: int, whole_chunks: bool) -> None:
        self.mark = [stream.cursor, number]
        self.blocks: list[Block] = []
        self.count = self.nbytes = 0
        self._stream = stream
        self._whole_chunks = whole_chunks

    def fill(self, count: int = SHUFFLE_ELEMENTS) -> None:
        while self.count < count and self.nbytes < SHUFFLE_BYTES and self._stream.ready():
            self.blocks.append(block := self._stream.read(min(self.count + 1, self.piece)))
            self.count += len(block)
            self.nbytes += block.nbytes if self._whole_chunks else size_as_values(block)

    @property
    def piece(self) -> int:
        return min(CHUNK_BYTES * self.count // (self.nbytes + 1) + 1, 4096)


@_flow.register
def _shuffle(stage: Shuffle, scope: Scope, mark: Mark) -> Flow:
    cursor, first = mark or (None, 0)
    by_chunk = scope.runner.job.chunk_order(scope.number(stage)).exists
    stream = Stream(
        partial(_chunks, stage, scope) if by_chunk else scope.source(stage.input), cursor
    )
    following = _Window(stream, first, by_chunk)
    for number in count(first):
        window = following
        window.fill()
        if not window.count:
            return
        block, window.blocks = join(window.blocks), []
        order = permutation(window.count, key_of(stage.key(scope.epoch), scope.ranks.rank, number))
        following = _Window(stream, number + 1, by_chunk)
        for start in range(0, window.count, window.piece):
            yield window.mark, block.take(order[start : start + window.piece])
            following.fill(start + 1)  # Keeping pace spares the trainer a long wait at the end.


def _passes(stage: Stage, times: int | None, passes: int | None, scope: Scope, mark: Mark) -> Flow:
    first, inner = mark or (0, None)
    (rank, world), barren = scope.ranks, 0
    for number in range(first, FOREVER if times is None else times):
        # The turns move on at each pass, so that no rank is always the one left short.
        ranks = Ranks((rank + number) % world, world)
        source = Scope(scope.runner, pass_epoch(scope.epoch, number, passes), ranks).source(stage)
        barren += 1
        for place, block in source(inner):
            barren = 0 if len(block) else barren
            yield [number, place], block
        inner = None
        if times is None and barren > world:
            raise UsageError(f"{stage.call} gives no elements, so it cannot be repeated for ever.")


@_flow.register
def _repeat(stage: Repeat, scope: Scope, mark: Mark) -> Flow:
    return _passes(stage.input, stage.count, stage.count, scope, mark)


@_flow.register
def _concat(stage: Concat, scope: Scope, mark: Mark) -> Flow:
    first, inner = mark or (0, None)
    for number in range(first, len(stage.parts)):
        for place, block in scope.source(stage.parts[number])(inner):
            yield [number, place], block
        inner = None


@_flow.register
def _zip(stage: Zip, scope: Scope, mark: Mark) -> Flow:
    def side_by_side(cursors: Mark) -> Flow:
        pairs = zip(stage.parts, cursors or [None] * len(stage.parts), strict=True)
        streams = [scope.alone.stream(part, cursor) for part, cursor in pairs]
        while any(ready := [stream.ready() for stream in streams]):
            if not all(ready):
                ended = stage.keys[ready.index(0)]
                raise UsageError(f"zip needs equal lengths, but {ended!r} ended before the others.")
            cursors = [stream.cursor for stream in streams]
            yield cursors, stage.side_by_side([stream.read(min(ready)) for stream in streams])

    return _strided(side_by_side, range(FOREVER), scope.ranks, mark)


@_flow.register
def _mix(stage: Mix, scope: Scope, mark: Mark) -> Flow:
    cursors, index = mark or ([None] * len(stage.parts), 0)
    streams = [
        Stream(partial(_passes, part, None, stage.limit, scope), cursor)
        for part, cursor in zip(stage.parts, cursors, strict=True)
    ]
    stop = len(scope.turns(None, FOREVER if Trait.ENDLESS in stage.traits else stage.limit or 0))
    for start in range(index, stop, _MIXED_AT_ONCE):
        mark = [[stream.cursor for stream in streams], start]
        drawn = list(stage.interleave(np.arange(start, min(start + _MIXED_AT_ONCE, stop))))
        blocks = [streams[source].read(len(places)) for source, places, _ in drawn]
        yield mark, scatter(blocks, [places for _, places, _ in drawn])
