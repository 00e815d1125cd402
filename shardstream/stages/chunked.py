"""Stages of known length whose elements can only be made a whole chunk at a time.

They plan nothing. Whoever runs them keeps the chunks that are in use and gathers from those, so
that a chunk is made once however many requests it serves.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, Indices, Objects, offsets_of
from shardstream.blocks.joining import join
from shardstream.blocks.owning import owned, unshared
from shardstream.blocks.spec import Spec
from shardstream.errors import StaleManifestError, UsageError
from shardstream.order.lanes import Lanes, Layout
from shardstream.stages.base import FIRST, FOREVER, Answers, Epoch, Request, Stage, Trait, name_of
from shardstream.stages.local import Expansion, Local
from shardstream.stages.reading import Reading

GENERATED_CHUNK = 64
_GENERATED_WEIGHT = 16 << 10
"""Assumed, since measuring would run the generator once more."""


class Chunked(Stage):
    def first(self, numbers: Any) -> Any:
        """The position at which each of these chunks begins, or else the length."""
        raise NotImplementedError

    def numbers(self, positions: Indices) -> Indices:
        """The chunk of each position."""
        raise NotImplementedError

    def compute(self, number: int, epoch: Epoch) -> Block:
        raise NotImplementedError

    def count(self, number: int) -> int:
        return int(self.first(number + 1) - self.first(number))

    def parts(self, positions: Indices) -> list[tuple[int, Indices]]:
        """The chunks that hold these ascending positions, each with its rows among them."""
        low, high = self.numbers(positions[[0, -1]]).tolist()
        near = high - low < len(positions)
        numbers = np.arange(low, high + 1) if near else np.unique(self.numbers(positions))
        firsts = self.first(numbers)
        spans = pairwise([*np.searchsorted(positions, firsts).tolist(), len(positions)])
        return [
            (number, positions[start:stop] - first)
            for number, first, (start, stop) in zip(numbers.tolist(), firsts, spans, strict=True)
            if start < stop
        ]

    def finish(self, request: Request, answers: Answers) -> Block:
        positions, places = np.unique(request.positions, return_inverse=True)
        blocks = [self.compute(n, request.epoch).take(rows) for n, rows in self.parts(positions)]
        return unshared(join(blocks).take(places))


class Computed(Chunked):
    """The output of a chain that changes the count, once every chunk's count is known."""

    input: Local

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return (self.input,)

    @property
    def nbytes(self) -> int:
        raise NotImplementedError

    @cached_property
    def length(self) -> int | None:
        return int(self.first(self.input.chunks.count))

    @cached_property
    def spec(self) -> Spec | None:
        return self.input.spec

    @cached_property
    def weight(self) -> float | None:
        return self.nbytes / max(self.length or 0, 1)

    @cached_property
    def layout(self) -> Layout | None:
        chunks = self.input.chunks
        if Trait.ENDLESS in self.traits or not self.length:
            return None
        # Chunks of one run stay together only where the input's reads need them to.
        runs = Lanes.over(chunks.layout)
        bounds = self.first(runs.layout.bounds if runs else np.arange(chunks.count + 1))
        return Layout(bounds, self.nbytes, self.nbytes // chunks.count + 1).moved(bounds)

    def compute(self, number: int, epoch: Epoch) -> Block:
        return self.checked(number, Reading().chunk(self.input.chunks, number, epoch), epoch)

    def checked(self, number: int, pieces: Iterable[Block], epoch: Epoch) -> Block:
        block = join(list(pieces))
        if len(block) != self.count(number):
            raise StaleManifestError(
                f"{self.input.call} gave {len(block)} elements where {self.count(number)} were "
                f"counted, for {self._inputs_of(number, epoch)}. Its functions must give the same "
                "result every time; if they were changed, count again with another key=."
            )
        return block

    def locate(self, position: int, epoch: Epoch) -> str:
        number = int(self.numbers(np.array([position]))[0])
        return f"an element that {self.input.call} made of {self._inputs_of(number, epoch)}"

    def _inputs_of(self, number: int, epoch: Epoch) -> str:
        chunks = self.input.chunks
        span = chunks.span(number, number + 1)
        where = chunks.base.locate(span.start, epoch)
        return where if len(span) == 1 else f"the {len(span)} inputs from {where} on"


class Counted(Computed):
    counts: Indices
    counted_bytes: int

    @property
    def call(self) -> str:
        return "counted()"

    @property
    def settings(self) -> tuple[Any, ...]:
        return "counted", self.length

    @property
    def nbytes(self) -> int:
        return self.counted_bytes

    @cached_property
    def _offsets(self) -> Indices:
        return offsets_of(self.counts)

    def first(self, numbers: Any) -> Any:
        return self._offsets[numbers]

    def numbers(self, positions: Indices) -> Indices:
        return np.searchsorted(self._offsets, positions, side="right") - 1


class Sized(Computed):
    """Every input gives `each` elements, so nothing needs counting."""

    each: int

    @property
    def call(self) -> str:
        return ""

    @property
    def settings(self) -> tuple[Any, ...]:
        return "sized", self.each

    @cached_property
    def length(self) -> int | None:
        return min((self.input.input.length or 0) * self.each, FOREVER)

    @cached_property
    def nbytes(self) -> int:
        """From the first piece, so it is asked for only where the order or the memory needs it."""
        if not self.length:
            return 0
        piece = next(Reading().chunk(self.input.chunks, 0, FIRST))
        return piece.nbytes * self.length // len(piece)

    @cached_property
    def weight(self) -> float | None:
        return self.input.weight and self.input.weight / max(self.each, 1)

    def first(self, numbers: Any) -> Any:
        return np.minimum(numbers * self.input.chunks.size * self.each, self.length or 0)

    def numbers(self, positions: Indices) -> Indices:
        return positions // (self.input.chunks.size * self.each)

    def locate(self, position: int, epoch: Epoch) -> str:
        return self.input.input.locate(position // self.each, epoch)


def sized(stage: Expansion) -> Stage:
    """The stage with its length, if that follows from its input's."""
    each = stage.each if stage.input.length is not None else None
    return stage if each is None else Sized(stage, each)


class Generated(Chunked):
    fn: Callable[[], Iterable[Any]]
    promised: int | None

    @property
    def call(self) -> str:
        return f"from_generator({name_of(self.fn)})"

    @property
    def settings(self) -> tuple[Any, ...]:
        return "generator", self.promised

    @property
    def adds(self) -> Trait:
        return Trait.GENERATED

    @cached_property
    def length(self) -> int | None:
        return self.promised

    @cached_property
    def layout(self) -> Layout | None:
        if not self.length:
            return None
        chunk_bytes = GENERATED_CHUNK * _GENERATED_WEIGHT
        return Layout(np.array([0, self.length]), self.length * _GENERATED_WEIGHT, chunk_bytes)

    def first(self, numbers: Any) -> Any:
        return np.minimum(numbers * GENERATED_CHUNK, self.length or 0)

    def numbers(self, positions: Indices) -> Indices:
        return positions // GENERATED_CHUNK

    def elements(self) -> Iterator[Any]:
        count = 0
        try:
            for element in self.fn():
                yield owned(element)
                count += 1
        except Exception as error:
            error.add_note(f"In {self.call}, after {count} elements.")
            raise

    def blocks(self) -> Iterator[Block]:
        """Every chunk in turn. The last is given only once the generator has ended."""
        elements, length = self.elements(), self.length or 0
        for first in range(0, length, GENERATED_CHUNK):
            due = min(GENERATED_CHUNK, length - first)
            values = list(islice(elements, due + (first + due == length)))
            if len(values) != due:
                found = "more" if len(values) > due else first + len(values)
                raise UsageError(f"{self.call} has length={length}, but gave {found} elements.")
            yield Objects(values)

    def compute(self, number: int, epoch: Epoch) -> Block:
        return next(islice(self.blocks(), number, None))
