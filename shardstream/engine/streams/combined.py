"""Streams that are made of others: one after another, or interleaved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.blocks.concatenate import scatter
from shardstream.engine.streams.cursor import Cursor, Mark, MarkedBlocks, item
from shardstream.engine.streams.resharding import END, Context, Frontier, Stream, frontier_at_end
from shardstream.errors import UsageError
from shardstream.order.arithmetic import groups_of
from shardstream.order.dealing import Rank
from shardstream.order.interleave import Interleave
from shardstream.order.lanes import LANES
from shardstream.stages.base import FOREVER, Stage
from shardstream.stages.combining import Mix
from shardstream.stages.ordering import pass_epoch

_MIXED_AT_ONCE = 256


class SequentialStream(Stream):
    """Streams that follow one another. The mark is `[the stream's number, its own mark]`."""

    def part(self, number: int, rank: Rank) -> tuple[Stream, Rank]:
        """One of the streams, and which rank `rank` is to it."""
        raise NotImplementedError

    def frontier(self, cursors: list[Cursor], rank: Rank) -> Frontier:
        """The last stream that any rank has begun is resharded. Earlier ones are leftovers."""
        if finished := frontier_at_end(cursors):
            return finished
        numbers = [item(mark, 0, 0) for mark, _ in cursors]
        last = max(numbers)
        inner: list[Cursor] = [[None, 0] for _ in cursors]
        for old, (mark, offset) in enumerate(cursors):
            if numbers[old] == last:
                inner[self.part(last, Rank(old, len(cursors)))[1].index] = [item(mark, 1), offset]
        stream, rank = self.part(last, rank)
        mark, _ = stream.reshard(inner, rank)
        return [last, mark], [last if number < last else None for number in numbers]


@dataclass
class ConcatStream(SequentialStream):
    """The parts of a concat."""

    parts: Sequence[Stream]

    def part(self, number: int, rank: Rank) -> tuple[Stream, Rank]:
        return self.parts[number], rank.for_part(number)

    def pass_without_leftovers(self, mark: Mark) -> tuple[int, ...]:
        return self.parts[int(mark[0])].pass_of(mark[1])

    def blocks(self, context: Context, mark: Mark, until: int) -> MarkedBlocks:
        first, inner = mark or (0, None)
        for number in range(first, min(len(self.parts), until)):
            stream, rank = self.part(number, context.rank)
            for part_mark, block in stream.run(context._replace(rank=rank), inner):
                yield [number, part_mark], block
            inner = None


@dataclass
class RepeatStream(SequentialStream):
    """`times` passes over a stage, or no end of them."""

    stage: Stage
    input: Stream
    times: int | None
    passes_per_epoch: int | None
    """For `pass_epoch`, which gives each pass an epoch of its own."""

    def part(self, number: int, rank: Rank) -> tuple[Stream, Rank]:
        return self.input, rank.for_pass(number)

    def pass_without_leftovers(self, mark: Mark) -> tuple[int, ...]:
        return mark[0], *self.input.pass_of(mark[1])

    def blocks(self, context: Context, mark: Mark, until: int) -> MarkedBlocks:
        """Raises, and does not loop for ever, if an endless repeat's input has no elements."""
        (first, inner), empty_passes = mark or (0, None), 0
        for number in range(first, until if self.times is None else min(self.times, until)):
            epoch = pass_epoch(context.epoch, number, self.passes_per_epoch)
            here = Context(context.runner, epoch, context.rank.for_pass(number))
            empty_passes += 1
            for pass_mark, block in self.input.run(here, inner):
                empty_passes = 0 if len(block) else empty_passes
                yield [number, pass_mark], block
            inner = None
            if self.times is None and empty_passes > context.rank.world_size:
                empty_passes = 0  # A few elements can all go to other ranks, pass after pass.
                if not self.input.open(here.as_rank()).ready():
                    raise UsageError(
                        f"{self.stage.call} gives no elements, so it cannot be repeated for ever."
                    )


@dataclass
class MixStream(Stream):
    """A mix, which each rank makes of its own shares of the sources.

    The ranks' elements fill the positions of the mix in turn, which says where a phase begins for
    each. The mark is `[each source's cursor, the rank's elements so far]`. It leaves out sources
    that have not yet joined, so they may still be changed. After resharding, three items follow:

    - the count at which the rank is to stop, if the mix has a length
    - the position up to which the old ranks had begun
    - what to add to the rank's count of each source, to make it its share of the old ranks'
    """

    stage: Mix
    sources: Sequence[Stream]
    _patterns: dict[tuple[int, int], Interleave] = field(default_factory=dict)

    def blocks(self, context: Context, mark: Mark, until: int) -> MarkedBlocks:
        """Ends a block wherever a source's does, so the cursors within it follow from its mark."""
        rank, start = context.rank, item(mark, 1, 0)
        cursors = self._cursors(mark, self.position(mark, start, rank))
        readers = [s.open(context, cursor) for s, cursor in zip(self.sources, cursors, strict=True)]
        for phase, span in self._spans(start, self._stop(mark, rank), rank):
            joined = readers[: self._joined(self.position(mark, span.start + 1, rank))]
            for first in span[::_MIXED_AT_ONCE]:
                owners = self._owners(phase, first, min(first + _MIXED_AT_ONCE, span.stop), rank)
                while len(owners):
                    draws = [(readers[source], rows) for source, rows in groups_of(owners)]
                    ends = [rows[n] for reader, rows in draws if (n := reader.ready()) < len(rows)]
                    count = int(min(ends, default=len(owners)))
                    here = [[reader.cursor for reader in joined], first, *(mark or ())[2:]]
                    draws = [(one, rows[rows < count]) for one, rows in draws if rows[0] < count]
                    blocks = [reader.read(len(rows)) for reader, rows in draws]
                    yield here, scatter(blocks, [rows for _, rows in draws])
                    owners, first = owners[count:], first + count

    def frontier(self, cursors: list[Cursor], rank: Rank) -> Frontier:
        """Each source is resharded, and what is left of the mix's length is shared out."""
        if finished := frontier_at_end(cursors):
            return finished
        exact, done, left, begun, totals = [], 0, 0, 0, np.zeros(len(self.sources), np.int64)
        for index, (mark, offset) in enumerate(cursors):
            first, old = item(mark, 1, 0), Rank(index, len(cursors))
            position = self.position(mark, first + offset, old)
            counts = self.counts(mark, first + offset, old)
            drawn = (counts - self.counts(mark, first, old)).tolist()
            pairs = zip(self._cursors(mark, position), drawn, strict=True)
            exact.append([[inner, at + count] for (inner, at), count in pairs])
            done, begun, totals = done + first + offset, max(begun, position), totals + counts
            left += self._stop(mark, old) - first - offset
        joined = self._joined(begun)
        by_source = zip(self.sources[:joined], zip(*exact, strict=True), strict=False)
        sources = [source.reshard(olds, rank) for source, olds in by_source]
        start = rank.count_below(done)
        stop = None if self.stage.limit is None else start + rank.count_below(left)
        carried = rank.share_of(totals) - self.counts(None, start, rank)
        return [sources, start, stop, begun, carried[:joined].tolist()], ()

    def count_at(self, cursor: Cursor, rank: Rank) -> int:
        """How many elements the rank has given before a cursor."""
        mark, offset = cursor
        return self._stop(None, rank) if mark == END else int(item(mark, 1, 0) + offset)

    def position(self, mark: Mark, count: int, rank: Rank) -> int:
        """The first position that is not begun, when the rank has given `count` elements."""
        own = count and (count - 1) * rank.world_size + rank.index + 1
        return int(min(max(own, item(mark, 3, 0)), self._limit))

    def counts(self, mark: Mark, count: int, rank: Rank) -> Indices:
        """How many of the rank's first `count` elements each source has given."""
        counts, carried = np.zeros(len(self.sources), np.int64), item(mark, 4, [])
        counts[: len(carried)] = carried
        for phase, span in self._spans(0, count, rank):
            pattern, sources = self._pattern(phase, rank), list(self.stage.phases[phase].sources)
            counts[sources] += pattern.counts_in_lane(rank.index % pattern.lanes, len(span))
        return counts

    @property
    def _limit(self) -> int:
        return FOREVER if self.stage.limit is None else self.stage.limit

    def _joined(self, position: int) -> int:
        """How many sources the first phase and the others before `position` have."""
        first, *later = self.stage.phases
        return 1 + max(max(p.sources) for p in [first, *(p for p in later if p.start < position)])

    def _cursors(self, mark: Mark, position: int) -> list[Cursor]:
        """Every source's cursor. One that has not joined before `position` is at its beginning."""
        cursors: list[Cursor] = item(mark, 0, [])[: self._joined(position)]
        return cursors + [[None, 0]] * (len(self.sources) - len(cursors))

    def _stop(self, mark: Mark, rank: Rank) -> int:
        return rank.count_below(self._limit) if item(mark, 2) is None else int(mark[2])

    def _spans(self, start: int, stop: int, rank: Rank) -> Iterator[tuple[int, range]]:
        """The phases of the rank's elements from `start` to `stop`, and the elements in each."""
        firsts = [rank.count_below(phase.start) for phase in self.stage.phases]
        for phase, (first, end) in enumerate(pairwise([*firsts, FOREVER])):
            if span := range(max(first, start), min(end, stop)):
                yield phase, span

    def _pattern(self, phase: int, rank: Rank) -> Interleave:
        """A phase's pattern of sources, of which each rank follows one lane.

        Lanes are out of step, so the ranks neither draw the same source at every step nor all round
        a rare source's share the same way.
        """
        key = phase, LANES if rank.shares_streams else 1
        if key not in self._patterns:
            self._patterns[key] = Interleave(self.stage.phases[phase].interleave.weights, key[1])
        return self._patterns[key]

    def _owners(self, phase: int, start: int, stop: int, rank: Rank) -> Indices:
        """The source of each of the rank's elements from `start` to `stop`, all in one phase."""
        (begins, sources, _), pattern = self.stage.phases[phase], self._pattern(phase, rank)
        rows = np.arange(start, stop) - rank.count_below(begins)
        chosen, _ = pattern.draws(rows * pattern.lanes + rank.index % pattern.lanes)
        owners: Indices = np.array(sources)[chosen]
        return owners
