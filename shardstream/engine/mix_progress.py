"""How far a run has come in its last mix, worked out from its checkpoint without reading.

A checkpoint is a place in the pipeline's last stage. It is followed back, stage by stage, to the
mix. A chunk or a shuffle window that has been begun counts whole, since it is run again on resuming
and must then come out the same.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.engine.streams import stream_of
from shardstream.engine.streams.combined import MixStream, RepeatStream, SequentialStream
from shardstream.engine.streams.cursor import Cursor, Mark, MarkedBlocks, item
from shardstream.engine.streams.dealt import ChunkStream, PositionStream
from shardstream.engine.streams.regrouping import BatchStream, ChainStream, ShuffleStream
from shardstream.engine.streams.replicated import ReplicatedStream, SliceStream
from shardstream.engine.streams.resharding import END, Context, Frontier, Stream
from shardstream.errors import UsageError
from shardstream.order.dealing import Rank
from shardstream.stages.base import FOREVER, Epoch, Request, Stage, walk
from shardstream.stages.batching import Batch
from shardstream.stages.chain import ChainStage, OneToOne
from shardstream.stages.combining import Concat, Mix, Zip
from shardstream.stages.ordering import Repeat, Shuffle, Slice, pass_epoch
from shardstream.stages.precomputed import Counted, Sized
from shardstream.stages.sampling import Sample
from shardstream.stages.sliding import Sliding

_PLANNED_AT_ONCE = 1 << 16


class Progress(NamedTuple):
    """How much of a mix has been read."""

    position: int = 0
    """The first position of the mix that has not been begun."""
    counts: Callable[[], Indices | int] = int
    """Gives each source's elements. A state does not need them, and they can take longer."""
    made: int = 0
    """How many elements the begun chunks give, in the `counted()` stages after the mix."""

    def plus(self, other: "Progress", times: int = 1) -> "Progress":
        """This and `times` readings of `other`."""
        if not times:
            return self
        position, made = max(self.position, other.position), max(self.made, other.made)
        return Progress(position, lambda: self.counts() + times * other.counts(), made)

    def share_of(self, rank: Rank) -> "Progress":
        """With a rank's even share of counts that are those of all ranks."""
        return self._replace(counts=lambda: rank.share_of(np.asarray(self.counts())))


def uncountable(reason: str) -> Indices:
    raise UsageError(f"consumed() cannot tell what was handed over, since {reason}.")


class MixTracker:
    """Follows places in the stages of `root` back to `mix`, in one epoch."""

    def __init__(self, root: Stage, mix: Mix, epoch: Epoch) -> None:
        self._mix, self._epoch = mix, epoch
        self._after: set[Stage] = {mix}
        """The stages that read the mix."""
        for stage in walk(root):
            if not self._after.isdisjoint(stage.inputs):
                self._after.add(stage)

    def in_epoch(self, epoch: Epoch) -> "MixTracker":
        tracker = copy(self)
        tracker._epoch = epoch
        return tracker

    def total(self, progress_in: Callable[[int], Progress], numbers: range) -> Progress:
        """The sum over some epochs or passes. They are alike, unless a stage reorders the mix."""
        if not numbers:
            return Progress()
        first = progress_in(numbers[0])
        if not any(isinstance(stage, Shuffle | Sample) for stage in self._after):
            return Progress().plus(first, len(numbers))
        return first._replace(counts=lambda: sum(progress_in(n).counts() for n in numbers))

    def span(self, stage: Stage, start: int = 0, stop: int = FOREVER) -> Progress:
        """The progress that these positions of a stage with a length stand for."""
        stop = min(stop, stage.length or 0)
        if stage not in self._after or start >= stop:
            return Progress()
        match stage:
            case Mix(order=order):
                return Progress(stop, lambda: order.counts(stop) - order.counts(start))
            case OneToOne():
                return self.span(stage.input, start, stop)
            case Batch(size=size):
                return self.span(stage.input, start * size, stop * size)
            case Slice(step=1):
                pinned = self.in_epoch(stage.pinned(self._epoch))
                return pinned.span(stage.input, stage.start + start, stage.start + stop)
            case Sized(outputs_per_input=each):
                return self.span(stage.input.input, start // each, -(-stop // each))
            case Counted():
                first, last = stage.numbers(np.array([start, stop - 1])).tolist()
                chain = stage.input.chain
                inputs = chain.span(first if start else 0, last + 1)
                begun = self.span(chain.base, inputs.start, inputs.stop)
                return begun._replace(made=begun.made + int(stage.first(last + 1)))
            case Zip():
                return _side_by_side([self.span(part, start, stop) for part in self._read(stage)])
            case Concat():
                total = Progress()
                for part in stage.parts:
                    if part in self._after:
                        total = total.plus(self.span(part, max(start, 0), stop))
                    start, stop = start - (part.length or 0), stop - (part.length or 0)
                return total
            case Repeat():
                return self._passes(stage, start, stop)
            case Shuffle() if stop - start == stage.length:
                return self.span(stage.input)
        counts = partial(self._planned, stage, range(start, stop))
        end = FOREVER
        if isinstance(stage, Slice) and stage.step > 0:
            end = stage.start + (stop - 1) * stage.step + 1
        elif isinstance(stage, Sliding):
            last_window = stage.members(Request(stage, np.array([stop - 1]), self._epoch))
            end = int(last_window.positions[-1]) + 1
        return self.span(stage.inputs[0], 0, end)._replace(counts=counts)

    def stream(self, stage: Stage, cursor: Cursor | None, rank: Rank) -> Progress:
        """The progress that a rank's cursor in a stage stands for."""
        mark, offset = cursor or (None, 0)
        if isinstance(mark, dict):  # Leftovers lie before the frontier, so they are begun.
            mark, offset = mark["then"], 0
        if stage not in self._after or (mark is None and not offset):
            return Progress()
        stream, ended = stream_of(stage), mark == END
        match stream:
            case MixStream():
                count = stream.count_at([mark, offset], rank)
                counts = partial(stream.counts, mark, count, rank)
                return Progress(stream.position(mark, count, rank), counts)
            case PositionStream():
                stop = FOREVER if ended else _row(mark, offset, rank)
                return self.span(stage, 0, stop).share_of(rank)
            case ChunkStream(stage=ChainStage(chain=chain)):
                stop = FOREVER if ended else _row(mark, min(offset, 1), rank) * chain.size
                return self.span(chain.base, 0, stop).share_of(rank)
            case ShuffleStream(whole_chunks=True):
                whole = self.stream(stage.inputs[0], [END, 0], rank)
                reason = "a shuffle after the mix takes chunks from all over it"
                return whole if ended else whole._replace(counts=partial(uncountable, reason))
            case ChainStream() | BatchStream() | ShuffleStream():
                probe = _Probe([END, 0])
                if not ended:
                    replace(stream, input=probe).frontier([[mark, offset]], Rank())
                base = stage.chain.base if isinstance(stage, ChainStage) else stage.inputs[0]
                return self.stream(base, probe.cursor, rank)
            case SequentialStream():
                return self._sequence(stage, stream, [mark, offset], rank)
            case ReplicatedStream():
                epoch = stage.pinned(self._epoch) if isinstance(stage, Slice) else self._epoch
                whole = self.in_epoch(epoch)._replicated(stage, stream, [mark, offset])
                return whole.share_of(rank)
        raise NotImplementedError(f"{stage.call} cannot be followed back to a mix.")

    def _passes(self, stage: Repeat, start: int, stop: int) -> Progress:
        """Some positions of a repeat: the passes that they begin and end in, and those between."""
        once = stage.input

        def of_pass(number: int, start: int = 0, stop: int = FOREVER) -> Progress:
            tracker = self.in_epoch(pass_epoch(self._epoch, number, stage.count))
            return tracker.span(once, start, stop)

        (first, start), (last, stop) = (divmod(n, once.length or 1) for n in (start, stop))
        if first == last:
            return of_pass(first, start, stop).plus(self._begun(once), min(first, 1))
        ends = of_pass(first, start).plus(of_pass(last, 0, stop))
        return ends.plus(self.total(of_pass, range(first + 1, last)))

    def _sequence(
        self, stage: Stage, stream: SequentialStream, cursor: Cursor, rank: Rank
    ) -> Progress:
        """A concat or a repeat: the parts or passes before the cursor's, and some of that."""
        (mark, offset), inputs, total = cursor, stage.inputs, Progress()
        count = (stage.count or 1) if isinstance(stage, Repeat) else len(inputs)
        last = count if mark == END else item(mark, 0, 0)

        def of_part(number: int, at: Cursor | None = None) -> Progress:
            epoch = self._epoch
            if isinstance(stream, RepeatStream):
                epoch = pass_epoch(epoch, number, stream.passes_per_epoch)
            part, as_rank = inputs[number % len(inputs)], stream.part(number, rank)[1]
            return self.in_epoch(epoch).stream(part, at or [END, 0], as_rank)

        # The ranks take turns from pass to pass, so passes that are a world apart are alike.
        period = rank.world_size if isinstance(stage, Repeat) else len(inputs)
        for number in range(min(last, period)):
            if inputs[number % len(inputs)] in self._after:
                total = total.plus(self.total(of_part, range(number, last, period)))
        return total if mark == END else total.plus(of_part(last, [item(mark, 1), offset]))

    def _replicated(self, stage: Stage, stream: ReplicatedStream, cursor: Cursor) -> Progress:
        """A slice or a zip, whose inputs every rank reads whole."""
        inputs, (mark, _) = self._read(stage), stream.frontier([cursor], Rank())
        if mark == END:
            whole = _side_by_side([self.stream(part, [END, 0], Rank()) for part in inputs])
            if not isinstance(stage, Slice) or stage.stop is None:
                return whole
            if _after_one_to_one(stage.input) is self._mix:
                return self.stream(self._mix, [None, stage.stop], Rank())
            reason = f"the state does not say where {stage.call} ended an earlier pass"
            return whole._replace(counts=partial(uncountable, reason))
        inner, offset = mark[0]
        if isinstance(stream, SliceStream):
            return self.stream(inputs[0], [inner, offset], Rank())
        cursors = dict(zip(stage.inputs, inner or [[None, 0]] * len(stage.inputs), strict=True))
        moved = [(part, [cursors[part][0], cursors[part][1] + offset]) for part in inputs]
        return _side_by_side([self.stream(part, at, Rank()) for part, at in moved])

    def _read(self, stage: Stage) -> list[Stage]:
        return [part for part in stage.inputs if part in self._after]

    def _begun(self, stage: Stage) -> Progress:
        """All of a stage begun, but none of it counted."""
        return self.span(stage)._replace(counts=int)

    def _planned(self, stage: Stage, span: range) -> Indices:
        """The counts for a stage that picks its positions one by one, by following its plans."""
        counts = np.zeros(len(self._mix.parts), np.int64)
        for start in span[::_PLANNED_AT_ONCE]:
            positions = np.arange(start, min(start + _PLANNED_AT_ONCE, span.stop))
            requests = [Request(stage, positions, self._epoch)]
            while requests:
                request = requests.pop()
                if request.stage is self._mix:
                    np.add.at(counts, self._mix.order.draws(request.positions)[0], 1)
                elif isinstance(request.stage, Sliding) and request.stage in self._after:
                    requests.append(request.stage.members(request))
                elif request.stage in self._after:
                    if not (plan := request.stage.plan(request)):
                        uncountable(f"{stage.call} picks from what was made in chunks")
                    requests += plan
        return counts


@dataclass
class _Probe(Stream):
    """Stands in for a stream's input, to learn where the stream would have that go on."""

    cursor: Cursor

    def reshard(self, cursors: Sequence[Cursor], rank: Rank) -> Cursor:
        (self.cursor,) = cursors
        return self.cursor

    def blocks(self, context: Context, mark: Mark, until: int) -> MarkedBlocks:
        raise NotImplementedError

    def frontier(self, cursors: list[Cursor], rank: Rank) -> Frontier:
        raise NotImplementedError


def _row(mark: int | None, rows: int, rank: Rank) -> int:
    """The start of the row that is `rows` after that of a mark, which is a start plus the rank."""
    return (0 if mark is None else mark - rank.index) + rows * rank.world_size


def _side_by_side(parts: list[Progress]) -> Progress:
    """Parts of a zip that read the same mix hand each of its elements over once."""
    return max(parts, key=lambda part: part.position)


def _after_one_to_one(stage: Stage) -> Stage:
    while isinstance(stage, OneToOne):
        stage = stage.input
    return stage
