"""Stages that work on elements as they flow past, and the chunks in which a chain of them runs.

A chunk is a fixed range of the positions before the chain, so its output is a pure function of its
number and the epoch. Where it runs alone, so are the pieces in which that comes.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardstream.blocks.columns import Block, Indices, Objects
from shardstream.blocks.joining import join
from shardstream.blocks.structure import Unlike, structured
from shardstream.errors import ElementError, UnknownFieldError
from shardstream.order.lanes import Layout
from shardstream.stages.base import Answers, Epoch, Request, Stage, Trait, Unary

T = TypeVar("T")

# Orders depend on these sizes.
CHUNK_BYTES = 2 << 20
PIECE_BYTES = 8 << 20
GROUP_BYTES = 64 << 20


class Piece(NamedTuple):
    block: Block
    origins: Indices
    """For each element, the position before the chain from which it came."""

    def slice(self, start: int, stop: int) -> "Piece":
        return Piece(self.block.slice(start, stop), self.origins[start:stop])

    def take(self, indices: Indices) -> "Piece":
        return Piece(self.block.take(indices), self.origins[indices])


class Local(Unary):
    def flow(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        """The output for a chunk or, if `seamless`, several. A failure is raised in its turn."""
        raise NotImplementedError

    @property
    def group(self) -> int | None:
        """The chunk size, for a stage that chooses it."""
        return None

    @property
    def seamless(self) -> bool:
        """Whether its output is the same wherever chunks end."""
        return self.group is None

    @cached_property
    def chunks(self) -> "Chunks":
        """The chain that ends here."""
        chain: list[Local] = [self]
        while isinstance(chain[-1].input, Local):
            chain.append(chain[-1].input)
        return Chunks(chain[-1].input, tuple(reversed(chain)))

    def blame(self, error: Exception, origin: int, epoch: Epoch) -> None:
        note = f"In {self.call}, on {self.chunks.base.locate(int(origin), epoch)}."
        if isinstance(error, StopIteration):  # As itself, it would end the caller's loop.
            raise RuntimeError(f"A function raised StopIteration. {note}") from error
        error.add_note(note)

    def by_columns(
        self, work: Callable[[Block], T], piece: Piece, epoch: Epoch
    ) -> Iterator[tuple[T, Indices]]:
        return self.by_halves(lambda block: work(structured(block)), piece, epoch)

    def by_halves(
        self, work: Callable[[Block], T], piece: Piece, epoch: Epoch
    ) -> Iterator[tuple[T, Indices]]:
        """`work` on the piece, with its origins. Halving it finds like elements, or the culprit."""
        count = len(piece.block)
        try:
            result = work(piece.block)
        except (Unlike, ElementError, UnknownFieldError) as error:
            if count == 1:
                self.blame(error, piece.origins[0], epoch)
                raise
        else:
            yield result, piece.origins
            return
        for half in piece.slice(0, count // 2), piece.slice(count // 2, count):
            yield from self.by_halves(work, half, epoch)


class Transform(Local):
    """One element in, one out."""

    @property
    def settings(self) -> tuple[Any, ...]:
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
        pieces = self.flow([Piece(answers[0][1], request.positions)], request.epoch)
        return join([piece.block for piece in pieces])


class Expansion(Local):
    """Any number of elements out for each one in, so it has no length."""

    @property
    def each(self) -> int | None:
        """How many, if that is sure and always the same."""
        return None


@dataclass(frozen=True, eq=False)
class Chunks:
    base: Stage
    chain: tuple[Local, ...]

    @cached_property
    def group(self) -> int | None:
        return next((stage.group for stage in self.chain if stage.group), None)

    @cached_property
    def size(self) -> int:
        """Small enough that a few heavy inputs still spread over the workers."""
        if self.group:
            return self.group
        limits = [1024, -(-(self.base.length or 0) // 128)]
        if self.base.weight:
            limits.append(int(CHUNK_BYTES / self.base.weight))
        for stage in self.chain:
            if isinstance(stage, Expansion) and Trait.MULTIPLIED in stage.adds:
                limits += [] if self.base.weight else [64]
                limits += [65536 // stage.each] if stage.each else []
        return max(1, min(limits))

    @cached_property
    def count(self) -> int:
        return -(-(self.base.length or 0) // self.size)

    def span(self, first: int, stop: int) -> range:
        """The positions of these chunks."""
        return range(first * self.size, min(stop * self.size, self.base.length or 0))

    def apart(self, piece: Piece) -> Iterator[tuple[int, Block]]:
        """The output of ascending chunks, cut where one ends, with each one's number."""
        start = 0
        while start < len(piece.origins):
            number = int(piece.origins[start]) // self.size
            stop = int(piece.origins.searchsorted((number + 1) * self.size))
            yield number, piece.block.slice(start, stop)
            start = stop

    @cached_property
    def layout(self) -> Layout | None:
        """The base's, counted in chunks."""
        layout = self.base.layout
        return layout and layout.moved(-(-layout.bounds // self.size))


def pieces_of(outputs: Iterable[tuple[Any, int]], most: int = 4096) -> Iterator[Piece]:
    """Gathers values, each with its origin, into pieces of bounded size."""
    values: list[Any] = []
    origins: list[int] = []
    due, failure = 1, None
    try:
        for value, origin in outputs:
            values.append(value)
            origins.append(origin)
            if len(values) < due:
                continue
            block = Objects(values)
            fitting = min(most, PIECE_BYTES * len(values) // block.nbytes)
            due = min(4 * len(values), fitting)
            if due <= len(values):
                yield Piece(block, np.array(origins))
                values, origins = [], []
    except Exception as error:
        failure = error
    if values:
        yield Piece(Objects(values), np.array(origins))
    if failure is not None:
        raise failure


def regrouped(pieces: Iterable[Piece], nbytes: int = GROUP_BYTES) -> Iterator[Piece]:
    """The pieces joined into one, or into several of about `nbytes`."""
    group: list[Piece] = []
    held = 0
    for piece in pieces:
        group.append(piece)
        held += piece.block.nbytes
        if held >= nbytes:
            yield _joined(group)
            group, held = [], 0
    if group:
        yield _joined(group)


def _joined(pieces: list[Piece]) -> Piece:
    blocks, origins = zip(*pieces, strict=True)
    return Piece(join(blocks), np.concatenate(origins))
