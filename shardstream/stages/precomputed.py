"""Stages that answer requests for positions by making the whole chunks that hold them.

This is how a chain gets a length. Once each chunk's number of outputs is known, a position is a row
of some chunk, and `finish` runs the chain on that chunk and takes the row. `Counted` knows the
numbers from a counting pass, and `Sized` by multiplying. `Generated` does the same for a generator.

These stages plan nothing, so to later stages they are sources. `finish` alone gives the right
elements, but makes a chunk anew for every request. So the engine keeps a cache of chunks in front
of it, and passes their elements to the `Evaluator` as `Prefetched`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from shardstream.blocks.columns import Block, Indices, Objects, offsets_of
from shardstream.blocks.concatenate import join
from shardstream.blocks.hashing import content_key
from shardstream.blocks.ownership import copy_objects, copy_value
from shardstream.blocks.spec import Spec
from shardstream.errors import StaleManifestError, UsageError
from shardstream.order.lanes import Lanes, Layout
from shardstream.stages.base import (
    FIRST,
    FOREVER,
    Answers,
    Epoch,
    Request,
    Stage,
    StageFlag,
    Unary,
    name_of,
)
from shardstream.stages.chain import ChainStage, OneToMany
from shardstream.stages.evaluate import Evaluator

GENERATED_CHUNK = 64
"""The number of elements in a chunk of a generator."""
_ASSUMED_BYTES = 16 << 10
"""The assumed size of a generated element. Measuring it would run the generator once more."""


class ChunkedSource(Stage):
    """A stage whose elements can only be made a chunk at a time.

    A subclass says how to make one (`compute`), and where they lie: by `chunk_length` if all are
    equally long, or else by `first` and `numbers`.
    """

    @property
    def chunk_length(self) -> int:
        """The number of elements in every chunk but the last."""
        raise NotImplementedError

    def first(self, numbers: Any) -> Any:
        """The first position of each of these chunks. For the one past the last, the length."""
        return np.minimum(numbers * self.chunk_length, self.length or 0)

    def numbers(self, positions: Indices) -> Indices:
        """The number of the chunk that holds each position."""
        return positions // self.chunk_length

    def compute(self, number: int, epoch: Epoch) -> Block:
        """Makes all the elements of one chunk, in this process."""
        raise NotImplementedError

    def parts(self, positions: Indices) -> list[tuple[int, Indices]]:
        """Each chunk that holds some of these ascending positions: its number, and their rows."""
        low, high = self.numbers(positions[[0, -1]]).tolist()
        dense = high - low < len(positions)
        numbers = np.arange(low, high + 1) if dense else np.unique(self.numbers(positions))
        firsts = self.first(numbers)
        spans = pairwise([*np.searchsorted(positions, firsts).tolist(), len(positions)])
        return [
            (number, positions[start:stop] - first)
            for number, first, (start, stop) in zip(numbers.tolist(), firsts, spans, strict=True)
            if start < stop
        ]

    def finish(self, request: Request, answers: Answers) -> Block:
        positions, inverse = np.unique(request.positions, return_inverse=True)
        blocks = [self.compute(n, request.epoch).take(rows) for n, rows in self.parts(positions)]
        return copy_objects(join(blocks).take(inverse))


class ChainOutput(ChunkedSource, Unary):
    """The output of the chain that ends at `input`, once each chunk's count is known."""

    input: ChainStage

    @cached_property
    def nbytes(self) -> int:
        """The size of all the elements together, measured or estimated."""
        raise NotImplementedError

    @cached_property
    def spec(self) -> Spec | None:
        return self.input.spec

    @cached_property
    def layout(self) -> Layout | None:
        chain = self.input.chain
        if StageFlag.ENDLESS in self.flags or not self.length:
            return None
        # If the base is too large to read in any order, the chunks of each of its runs stay
        # together. Otherwise every chunk is a run of its own.
        lanes = Lanes.over(chain.layout)
        bounds = self.first(lanes.layout.bounds if lanes else np.arange(chain.count + 1))
        return Layout(bounds, self.nbytes, self.nbytes // chain.count + 1).with_bounds(bounds)

    def compute(self, number: int, epoch: Epoch) -> Block:
        return self.checked(number, Evaluator().chunk(self.input.chain, number, epoch), epoch)

    def checked(self, number: int, pieces: Iterable[Block], epoch: Epoch) -> Block:
        """Joins a chunk's output into one block. Raises if it is not as long as was counted."""
        block = join(list(pieces))
        counted = int(self.first(number + 1) - self.first(number))
        if len(block) != counted:
            raise StaleManifestError(
                f"{self.input.call} gave {len(block)} elements where {counted} were "
                f"counted, for {self._inputs_of(number, epoch)}. Its functions must give the same "
                "result every time; if they were changed, count again with another key=."
            )
        return block

    def locate(self, position: int, epoch: Epoch) -> str:
        number = int(self.numbers(np.array([position]))[0])
        return f"an element that {self.input.call} made of {self._inputs_of(number, epoch)}"

    def _inputs_of(self, number: int, epoch: Epoch) -> str:
        """Names the records that a chunk is made from, for an error message."""
        chain = self.input.chain
        span = chain.span(number, number + 1)
        where = chain.base.locate(span.start, epoch)
        return where if len(span) == 1 else f"the {len(span)} inputs from {where} on"


class Counted(ChainOutput):
    """`ds.counted()`: a chain's output, with the counts that a pass over it has found."""

    counts: Indices
    """The number of elements that each chunk gives."""
    nbytes: int

    call = "counted()"

    @property
    def order_key(self) -> tuple[Any, ...]:
        return "counted", self.length

    @cached_property
    def length(self) -> int | None:
        return int(self.first(self.input.chain.count))

    @cached_property
    def element_bytes(self) -> float | None:
        return self.nbytes / max(self.length or 0, 1)

    @cached_property
    def _offsets(self) -> Indices:
        return offsets_of(self.counts)

    def first(self, numbers: Any) -> Any:
        return self._offsets[numbers]

    def numbers(self, positions: Indices) -> Indices:
        return np.searchsorted(self._offsets, positions, side="right") - 1


class Sized(ChainOutput):
    """A chain's output when every input gives `outputs_per_input` elements, so none are counted."""

    outputs_per_input: int

    call = ""  # The user wrote no call for it.

    @property
    def order_key(self) -> tuple[Any, ...]:
        return "sized", self.outputs_per_input

    @cached_property
    def length(self) -> int | None:
        return min((self.input.input.length or 0) * self.outputs_per_input, FOREVER)

    @cached_property
    def nbytes(self) -> int:
        """An estimate from the first piece. That runs the chain, so ask only when it is needed."""
        if not self.length:
            return 0
        piece = next(Evaluator().chunk(self.input.chain, 0, FIRST))
        return piece.nbytes * self.length // len(piece)

    @cached_property
    def element_bytes(self) -> float | None:
        input_bytes = self.input.element_bytes
        return input_bytes and input_bytes / max(self.outputs_per_input, 1)

    @property
    def chunk_length(self) -> int:
        return self.input.chain.size * self.outputs_per_input

    def locate(self, position: int, epoch: Epoch) -> str:
        return self.input.input.locate(position // self.outputs_per_input, epoch)


def sized(stage: OneToMany) -> Stage:
    """The stage wrapped in a `Sized` if its length follows from its input's, or else as it is."""
    count = stage.outputs_per_input if stage.input.length is not None else None
    return stage if count is None else Sized(stage, count)


class Generated(ChunkedSource):
    """`ss.from_generator`. It takes requests only if the user has given it a length.

    A generator cannot seek, so making one chunk by itself replays all the chunks before it.
    """

    fn: Callable[[], Iterable[Any]]
    length: int | None
    """The `length=` that the user gave, if any."""

    own_flags = StageFlag.GENERATED
    chunk_length = GENERATED_CHUNK

    @property
    def call(self) -> str:
        return f"from_generator({name_of(self.fn)})"

    @property
    def order_key(self) -> tuple[Any, ...]:
        return "generator", self.length

    @cached_property
    def layout(self) -> Layout | None:
        if not self.length:
            return None
        chunk_bytes = GENERATED_CHUNK * _ASSUMED_BYTES
        return Layout(np.array([0, self.length]), self.length * _ASSUMED_BYTES, chunk_bytes)

    def elements(self) -> Iterator[Any]:
        """Calls the function, and yields its elements, copying any that it could still change."""
        count = 0
        try:
            for element in _checked_restart(self, self.fn()):
                yield copy_value(element)
                count += 1
        except Exception as error:
            error.add_note(f"In {self.call}, after {count} elements.")
            raise

    def blocks(self) -> Iterator[Block]:
        """Yields every chunk in turn. The last comes only once the length has proved right."""
        elements, length = self.elements(), self.length or 0
        for first in range(0, length, GENERATED_CHUNK):
            expected = min(GENERATED_CHUNK, length - first)
            values = list(islice(elements, expected + (first + expected == length)))
            if len(values) != expected:
                found = "more" if len(values) > expected else first + len(values)
                raise UsageError(f"{self.call} has length={length}, but gave {found} elements.")
            yield Objects(values)

    def compute(self, number: int, epoch: Epoch) -> Block:
        return next(islice(self.blocks(), number, None))


_last_passes: "WeakKeyDictionary[Generated, tuple[Callable[[], Any], int]]" = WeakKeyDictionary()
"""For each generator stage: the iterator of its last pass, and a hash of its first element."""


def _checked_restart(stage: Generated, iterable: Iterable[Any]) -> Iterator[Any]:
    """Iterates over a generator function's result, and raises if it is a used iterator.

    A used one gives no elements where there were some, or is the same object as last time with
    another first element. An iterator that the function has rewound, such as a file after
    `seek(0)`, is fine.
    """
    iterator = iter(iterable)
    head = list(islice(iterator, 1))
    key = content_key(head)
    if last := _last_passes.get(stage):
        earlier, earlier_key = last
        if not head or (earlier() is iterator and key != earlier_key):
            raise UsageError(
                f"{stage.call} gave an iterator that has been read before, so it cannot start "
                "again. Its function must make a new one at each call, as one that yields does."
            )
    if head:
        try:
            _last_passes[stage] = ref(iterator), key  # Weak, so that its files get closed.
        except TypeError:
            _last_passes[stage] = lambda: iterator, key
    return chain(head, iterator)
