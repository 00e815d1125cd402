"""Running stages in this process."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from shardstream.blocks.columns import Block, Indices
from shardstream.blocks.owning import unshared
from shardstream.order.arithmetic import positions_of
from shardstream.stages.base import Epoch, Request, Stage, Trait
from shardstream.stages.local import PIECE_BYTES, Chunks, Local, Piece


@dataclass
class Given:
    """The elements at some ascending positions of a stage, got elsewhere."""

    positions: Indices
    block: Block
    lendable: bool = False
    """Whether the block itself may be given, once: two fields must not share their memory."""

    def at(self, positions: Indices) -> Block:
        if self.lendable and np.array_equal(positions, self.positions):
            self.lendable = False
            return self.block
        return unshared(self.block.take(np.searchsorted(self.positions, positions)))


class Reading:
    """Answers requests and runs chunks, and keeps each stage's own time."""

    def __init__(self, given: Mapping[tuple[Stage, Epoch], Given] | None = None) -> None:
        self.seconds: defaultdict[Stage, float] = defaultdict(float)
        self._given = given or {}
        self._timed = 0.0

    def read(self, request: Request) -> Block:
        stage = request.stage
        if given := self._given.get((stage, request.epoch)):
            return given.at(request.positions)
        began = self._own_time()
        answers = [(part, self.read(part)) for part in stage.plan(request)]
        block = stage.finish(request, answers)
        self._charge(stage, began)
        return block

    def chunk(self, chunks: Chunks, number: int, epoch: Epoch) -> Iterator[Block]:
        request = Request(chunks.base, positions_of(chunks.span(number, number + 1)), epoch)
        return (block for block, _ in self.through(chunks.chain, self.pieces(request), epoch))

    def through(
        self, chain: Iterable[Local], pieces: Iterable[Piece], epoch: Epoch
    ) -> Iterable[Piece]:
        for stage in chain:
            pieces = self._clocked(stage, stage.flow(pieces, epoch))
        return pieces

    def pieces(self, request: Request) -> Iterator[Piece]:
        """Reads a little first where a user's function may have made the elements huge."""
        base, rest = request.stage, request.positions
        count = 1 if Trait.USER in base.traits else int(PIECE_BYTES / (base.weight or 1)) + 1
        while len(rest):
            positions, rest = rest[:count], rest[count:]
            block = self.read(request._replace(positions=positions))
            yield Piece(block, positions)
            if len(rest):
                count = min(32 * count, PIECE_BYTES * len(block) // (block.nbytes + 1) + 1)

    def _clocked(self, stage: Stage, pieces: Iterator[Piece]) -> Iterator[Piece]:
        began = self._own_time()
        for piece in pieces:
            self._charge(stage, began)
            yield piece
            began = self._own_time()
        self._charge(stage, began)

    def _own_time(self) -> float:
        """A clock that stands still for time that another stage is charged with."""
        return perf_counter() - self._timed

    def _charge(self, stage: Stage, began: float) -> None:
        spent = self._own_time() - began
        self.seconds[stage] += spent
        self._timed += spent
