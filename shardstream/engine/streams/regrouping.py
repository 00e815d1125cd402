"""Streams that gather their input's elements: into chunks, batches or windows."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, size_as_values
from shardstream.blocks.concatenate import join
from shardstream.engine.arena import Stored
from shardstream.engine.streams.cursor import Cursor, Mark, MarkedBlocks, StreamReader, item
from shardstream.engine.streams.resharding import Context, Frontier, Stream
from shardstream.engine.tasks import BatchTask, PieceTask, batches_of
from shardstream.order.arithmetic import key_of, permutation
from shardstream.order.dealing import Rank
from shardstream.stages.batching import Batch
from shardstream.stages.bucketing import BucketBatch
from shardstream.stages.chain import CHUNK_BYTES, ChainStage, OneToMany, Piece
from shardstream.stages.ordering import Shuffle

# The most that a shuffle window holds. Orders depend on these sizes.
SHUFFLE_BYTES = 128 << 20
SHUFFLE_ELEMENTS = 1 << 20


@dataclass
class ChainStream(Stream):
    """A chain whose input is a stream. The trainer cuts that into chunks, for the workers to run.

    The mark is `[input's cursor, inputs so far]`. If the chain can change the number of elements,
    it is `[input's cursor, inputs so far, inputs at the chunk's end, input's cursor there]`.
    """

    stage: ChainStage
    input: Stream

    def blocks(self, context: Context, mark: Mark, until: int) -> MarkedBlocks:
        """Sends a few chunks ahead to the workers, and gives their outputs in order."""
        (runner, epoch, rank), one_to_one = context, self._one_to_one
        number = runner.job.numbers[self.stage]

        def tasks(index: int) -> Iterator[PieceTask]:
            reader = self.input.open(context, item(mark, 0))
            while index < until and reader.ready():
                start = reader.cursor
                block = self._next_chunk(reader, until - index)
                stop = index + len(block)
                end = [] if one_to_one else [stop, _pack_end(start, reader.cursor)]
                # The inputs are numbered apart from other ranks', so random draws differ.
                numbers = np.arange(index, stop) * rank.world_size + rank.index
                indices = range(numbers[0], numbers[-1] + 1)
                yield PieceTask(number, epoch, indices, Piece(block, numbers), [start, index, *end])
                index = stop

        return runner.run_each(tasks(item(mark, 1, 0)), number)

    def frontier(self, cursors: list[Cursor], rank: Rank) -> Frontier:
        """A chunk that has been begun is a leftover, unless the input's cursor can say it all."""
        if self._one_to_one:
            starts = [_input_cursor(mark, begun=False) for mark, _ in cursors]
            inputs = [[m, at + n] for (m, at), (_, n) in zip(starts, cursors, strict=True)]
            untils = []
        else:
            inputs = [_input_cursor(mark, begun=offset > 0) for mark, offset in cursors]
            untils = [mark[2] if offset else None for mark, offset in cursors]
        # The new ranks number their inputs from past the old ones', or random draws would repeat.
        furthest = max(item(mark, 2, item(mark, 1, 0) + offset) for mark, offset in cursors)
        index = -(-furthest * len(cursors) // rank.world_size)
        return [self.input.reshard(inputs, rank), index], untils

    def pass_without_leftovers(self, mark: Mark) -> tuple[int, ...]:
        return self.input.pass_of(mark[0][0])

    @property
    def _one_to_one(self) -> bool:
        return not any(isinstance(link, OneToMany) for link in self.stage.chain.stages)

    def _next_chunk(self, reader: StreamReader, most: int) -> Block:
        """The next inputs. For `bucket_batch` they are all of one pass, so none comes twice."""
        chain = self.stage.chain
        count = min(chain.required_chunk_size or reader.ready(), most)
        if not any(isinstance(link, BucketBatch) and link.by_pass for link in chain.stages):
            return reader.read(count)
        blocks, first = [], self.input.pass_of(reader.cursor[0])
        while count and reader.ready() and self.input.pass_of(reader.cursor[0]) == first:
            blocks.append(reader.read(min(count, reader.ready())))
            count -= len(blocks[-1])
        return join(blocks)


@dataclass
class BatchStream(Stream):
    """Batches of a stream. The mark is `[input's mark, input's offset, batch size]`.

    A batch that is made of several blocks has a mark of its own, which also says where it ends. So
    the input's cursor is known after every batch, and there are never leftovers.
    """

    stage: Batch
    input: Stream

    def blocks(self, context: Context, mark: Mark, until: int) -> MarkedBlocks:
        """Rows that workers have left in an arena are batched by them, a few tasks ahead."""
        runner, reader = context.runner, self.input.open(context, mark)
        number, started = runner.job.numbers[self.stage], deque[MarkedBlocks]()
        while True:
            try:
                groups = self._next_groups(reader)
            except Exception:  # The error belongs after the batches before it.
                yield from _drained(started, 0)
                raise
            if any(isinstance(part, Stored) for _, parts in groups for part in parts):
                task = BatchTask(number, context.epoch, range(1), groups)
                started.append(runner.start(task, priority=1))
                yield from _drained(started, runner.backend.depth)
                continue
            yield from _drained(started, 0)
            if not groups:
                return
            for mark, parts in groups:
                with runner.meter.timing(number):
                    batches = batches_of(self.stage, parts)
                yield mark, batches

    def _next_groups(self, reader: StreamReader) -> list[tuple[Mark, list[Block]]]:
        """The rows of a batch that spans blocks, and then those of the whole batches at hand."""
        groups, size, ready = [], self.stage.size, reader.ready()
        while ready:
            start = reader.cursor
            parts = reader.read_parts(max(ready // size, 1) * size)
            if sum(map(len, parts)) >= size or not self.stage.drop_last:
                end = [_pack_end(start, reader.cursor)] if ready < size else []
                groups.append(([*start, size, *end], parts))
            ready = reader.at_hand if reader.at_hand >= size else 0
        return groups

    def frontier(self, cursors: list[Cursor], rank: Rank) -> Frontier:
        inputs = []
        for mark, batches in cursors:
            if batches:
                inputs.append(_unpack_end(mark, item(mark, 3, mark[1] + batches * mark[2])))
            else:
                inputs.append(mark[:2] if isinstance(mark, list) else [mark, 0])
        return self.input.reshard(inputs, rank), ()


@dataclass
class ShuffleStream(Stream):
    """Permutes a rank's stream a window at a time.

    The mark is `[input's cursor, window's number, input's cursor at the window's end]`.
    """

    stage: Shuffle
    input: Stream
    whole_chunks: bool
    """Whether the input is shuffled chunks, which come in the same blocks every time."""

    def blocks(self, context: Context, mark: Mark, until: int) -> MarkedBlocks:
        """Gives each window in slices, and fills the next at the same pace to avoid a long wait."""
        reader = self.input.open(context, item(mark, 0))
        following = _ShuffleWindow(reader, self.whole_chunks)
        for number in range(item(mark, 1, 0), until):
            window = following
            window.fill()
            if not window.count:
                return
            block, window.blocks = join(window.blocks), []
            key = key_of(self.stage.key(context.epoch), context.rank.index, number)
            order = permutation(window.count, key)
            mark = [window.start, number, _pack_end(window.start, reader.cursor)]
            following = _ShuffleWindow(reader, self.whole_chunks)
            for start in range(0, window.count, window.step):
                yield mark, block.take(order[start : start + window.step])
                if number + 1 < until:
                    following.fill(start + 1)

    def frontier(self, cursors: list[Cursor], rank: Rank) -> Frontier:
        inputs = [_input_cursor(mark, begun=offset > 0) for mark, offset in cursors]
        number = max(item(mark, 1, 0) for mark, _ in cursors) + 1
        untils = [mark[1] + 1 if offset else None for mark, offset in cursors]
        return [self.input.reshard(inputs, rank), number], untils


class _ShuffleWindow:
    """The next elements of a stream, up to a number of bytes.

    Where it ends must not depend on how tasks were cut. So it reads in steps of its own and, unless
    the blocks are `whole_chunks`, measures the elements and not the form that they come in.
    """

    def __init__(self, reader: StreamReader, whole_chunks: bool) -> None:
        self.start = reader.cursor
        self.blocks: list[Block] = []
        self.count = self.nbytes = 0
        self._reader = reader
        self._whole_chunks = whole_chunks

    def fill(self, count: int = SHUFFLE_ELEMENTS) -> None:
        while self.count < count and self.nbytes < SHUFFLE_BYTES and self._reader.ready():
            self.blocks.append(block := self._reader.read(min(self.count + 1, self.step)))
            self.count += len(block)
            self.nbytes += block.nbytes if self._whole_chunks else size_as_values(block)

    @property
    def step(self) -> int:
        """How many elements to read, or to give, at a time."""
        return min(CHUNK_BYTES * self.count // (self.nbytes + 1) + 1, 4096)


def _drained(started: deque[MarkedBlocks], keep: int) -> MarkedBlocks:
    """The outputs of the oldest tasks, until only `keep` are left."""
    while len(started) > keep:
        yield from started.popleft()


def _input_cursor(mark: Mark, begun: bool) -> Cursor:
    """Where the input goes on: after the mark's chunk or window if that is `begun`, else before."""
    if not isinstance(mark, list):
        return [mark, 0]
    start: Cursor = mark[0] or [None, 0]
    return _unpack_end(start, mark[-1]) if begun else start


def _pack_end(start: Cursor, end: Cursor) -> Any:
    """The cursor `end`, to be stored beside `start`. Only its offset, if that alone differs."""
    return end[1] if end[0] == start[0] else end


def _unpack_end(start: Cursor, end: Any) -> Cursor:
    return [start[0], end] if isinstance(end, int) else list(end)
