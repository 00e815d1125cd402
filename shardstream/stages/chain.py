"""Chains: consecutive stages that work on elements as they pass, such as `filter` then `map`.

The stage before a chain is its base. The base's positions are cut into chunks of a fixed size, and
a worker runs the whole chain on one chunk. Elements go from stage to stage in pieces, so that a
chunk with a large output need not fit in memory.

A chunk's output depends only on its number and the epoch, so it can be made again anywhere. If the
chunk runs by itself, its output is also cut into the same pieces every time.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardstream.blocks.columns import Block, Indices, Objects
from shardstream.blocks.concatenate import join
from shardstream.blocks.structure import UnlikeElements, structured
from shardstream.errors import ElementError, UnknownFieldError
from shardstream.order.lanes import Layout
from shardstream.stages.base import Answers, Epoch, Request, Stage, StageFlag, Unary

T = TypeVar("T")

# These sizes decide where chunks and pieces end, and so the order that checkpoints rely on.
CHUNK_BYTES = 2 << 20
PIECE_BYTES = 8 << 20
GROUP_BYTES = 64 << 20


class Piece(NamedTuple):
    """A block of elements inside a chain, with the position that each came from."""

    block: Block
    base_positions: Indices
    """For each element, the position in the chain's base of the input that it was made from."""

    def slice(self, start: int, stop: int) -> "Piece":
        return Piece(self.block.slice(start, stop), self.base_positions[start:stop])

    def take(self, indices: Indices) -> "Piece":
        """These rows. Repeated ones share their Python values until `copy_objects` is called."""
        return Piece(self.block.take(indices), self.base_positions[indices])


class ChainStage(Unary):
    """A stage that can be part of a chain. Subclass `OneToOne` or `OneToMany`, not this."""

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        """Turns the pieces of one chunk into this stage's output for that chunk.

        If `ignores_chunk_ends`, the pieces may be those of several chunks. When an element fails,
        the output of the elements before it is yielded before the exception is raised.
        """
        raise NotImplementedError

    @cached_property
    def required_chunk_size(self) -> int | None:
        """The chunk size, if the stage's output depends on it, as that of `pack` does."""
        return None

    @property
    def ignores_chunk_ends(self) -> bool:
        """Whether the output is the same wherever chunks end, so that several can run as one."""
        return self.required_chunk_size is None

    @cached_property
    def chain(self) -> "Chain":
        """The chain whose last stage is this one."""
        stages: list[ChainStage] = [self]
        while isinstance(stages[-1].input, ChainStage):
            stages.append(stages[-1].input)
        return Chain(stages[-1].input, tuple(reversed(stages)))

    def annotate_error(self, error: Exception, position: int, epoch: Epoch) -> None:
        """Adds a note to `error` that names this stage and the record at an input position.

        The caller then raises it. A StopIteration is raised here instead, as a RuntimeError.
        """
        note = f"In {self.call}, on {self.chain.base.locate(int(position), epoch)}."
        if isinstance(error, StopIteration):  # As itself, it would end the caller's loop.
            raise RuntimeError(f"A function raised StopIteration. {note}") from error
        error.add_note(note)

    def apply_to_columns(
        self, work: Callable[[Block], T], piece: Piece, epoch: Epoch
    ) -> Iterator[tuple[T, Indices]]:
        """`apply_or_bisect`, for `work` that needs the elements as one column for each field."""
        return self.apply_or_bisect(lambda block: work(structured(block)), piece, epoch)

    def apply_or_bisect(
        self, work: Callable[[Block], T], piece: Piece, epoch: Epoch
    ) -> Iterator[tuple[T, Indices]]:
        """Yields the result of `work` on the piece's block, with the input positions it covers.

        If `work` refuses the block, each half is tried in turn. That separates elements of
        different structures, which then give a result each. Or it narrows the failure down to one
        element, which the error then names.
        """
        count = len(piece.block)
        try:
            result = work(piece.block)
        except (UnlikeElements, ElementError, UnknownFieldError) as error:
            if count == 1:
                self.annotate_error(error, piece.base_positions[0], epoch)
                raise
        else:
            yield result, piece.base_positions
            return
        for half in piece.slice(0, count // 2), piece.slice(count // 2, count):
            yield from self.apply_or_bisect(work, half, epoch)


class OneToOne(ChainStage):
    """A stage that makes exactly one element from each input, such as `map`.

    A subclass writes `call` and `process`. If the input has a length, so has this stage, and it
    answers requests by processing the input's elements at the same positions.
    """

    @property
    def order_key(self) -> tuple[Any, ...]:
        return ()

    @cached_property
    def length(self) -> int | None:
        return self.input.length

    @cached_property
    def layout(self) -> Layout | None:
        return self.input.layout

    def plan(self, request: Request) -> list[Request]:
        return [request.to(self.input, request.positions)]

    def finish(self, request: Request, answers: Answers) -> Block:
        pieces = self.process([Piece(answers[0][1], request.positions)], request.epoch)
        return join([piece.block for piece in pieces])


class OneToMany(ChainStage):
    """A stage that makes any number of elements from each input, such as `filter` or `pack`.

    It has no length, so it runs only as part of a chain. A subclass writes `call` and `process`.
    One that never gives an input's values twice, as `filter`, leaves `MULTIPLIED` out of its flags.
    """

    own_flags = StageFlag.MULTIPLIED

    @cached_property
    def outputs_per_input(self) -> int | None:
        """How many elements each input gives, if always the same. `sized` makes a length of it."""
        return None


@dataclass(frozen=True, eq=False)
class Chain:
    """Consecutive chain `stages`, the `base` that they read from, and its division into chunks."""

    base: Stage
    stages: tuple[ChainStage, ...]

    @cached_property
    def required_chunk_size(self) -> int | None:
        """The chunk size that the first stage to require one asks for."""
        return next(filter(None, (stage.required_chunk_size for stage in self.stages)), None)

    @cached_property
    def size(self) -> int:
        """The number of inputs in a chunk: few enough that heavy ones spread over the workers."""
        if self.required_chunk_size:
            return self.required_chunk_size
        limits = [1024, -(-(self.base.length or 0) // 128)]
        if self.base.element_bytes:
            limits.append(int(CHUNK_BYTES / self.base.element_bytes))
        for stage in self.stages:
            if isinstance(stage, OneToMany) and StageFlag.MULTIPLIED in stage.own_flags:
                limits += [] if self.base.element_bytes else [64]
                limits += [65536 // stage.outputs_per_input] if stage.outputs_per_input else []
        return max(1, min(limits))

    @cached_property
    def count(self) -> int:
        """The number of chunks."""
        return -(-(self.base.length or 0) // self.size)

    def span(self, first: int, stop: int) -> range:
        """The positions in the base that the chunks from `first` up to `stop` cover."""
        return range(first * self.size, min(stop * self.size, self.base.length or 0))

    @cached_property
    def layout(self) -> Layout | None:
        """The base's layout, with its bounds in chunks and not in positions."""
        layout = self.base.layout
        return layout and layout.with_bounds(-(-layout.bounds // self.size))


def pieces_of(outputs: Iterable[tuple[Any, int]], max_count: int = 4096) -> Iterator[Piece]:
    """Gathers pairs of a value and its input position into pieces of about `PIECE_BYTES` at most.

    If `outputs` raises, the values before the failure are yielded first.
    """
    values: list[Any] = []
    positions: list[int] = []
    next_check, failure = 1, None
    try:
        for value, position in outputs:
            values.append(value)
            positions.append(position)
            if len(values) < next_check:
                continue
            # Measuring is slow, so it is done only as the piece grows fourfold or should be full.
            block = Objects(values)
            fitting = min(max_count, PIECE_BYTES * len(values) // block.nbytes)
            next_check = min(4 * len(values), fitting)
            if next_check <= len(values):
                yield Piece(block, np.array(positions))
                values, positions = [], []
    except Exception as error:
        failure = error
    if values:
        yield Piece(Objects(values), np.array(positions))
    if failure is not None:
        raise failure


def regrouped(pieces: Iterable[Piece], nbytes: int = GROUP_BYTES) -> Iterator[Piece]:
    """Joins consecutive pieces into one, or into several of about `nbytes` if they are larger."""
    pending: list[Piece] = []
    pending_bytes = 0
    for piece in pieces:
        pending.append(piece)
        pending_bytes += piece.block.nbytes
        if pending_bytes >= nbytes:
            yield _joined(pending)
            pending, pending_bytes = [], 0
    if pending:
        yield _joined(pending)


def _joined(pieces: list[Piece]) -> Piece:
    blocks, positions = zip(*pieces, strict=True)
    return Piece(join(blocks), np.concatenate(positions))
