"""Runs stages in this process, in both ways: by answering a request, and by processing a chain."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from shardstream.blocks.columns import Block, Indices
from shardstream.blocks.ownership import copy_objects
from shardstream.order.arithmetic import positions_of
from shardstream.stages.base import Epoch, Request, Stage, StageFlag
from shardstream.stages.chain import PIECE_BYTES, Chain, Piece


@dataclass
class Prefetched:
    """Elements of a `ChunkedSource` that the engine got ahead of time, at ascending `positions`.

    They are what the stage's `finish` would return. Having them only spares making a chunk again.
    """

    positions: Indices
    block: Block
    may_share: bool = False
    """Whether `block` may be returned uncopied. Only once: two fields must not share memory."""

    def at(self, positions: Indices) -> Block:
        """The elements at these positions, all of which must have been prefetched."""
        if self.may_share and np.array_equal(positions, self.positions):
            self.may_share = False
            return self.block
        return copy_objects(self.block.take(np.searchsorted(self.positions, positions)))


class Evaluator:
    """Answers requests and runs chains, and adds up in `seconds` the time spent in each stage.

    `prefetched` is a cache in front of `finish`, by stage and epoch. A stage's time does not
    include that of its inputs.
    """

    def __init__(self, prefetched: Mapping[tuple[Stage, Epoch], Prefetched] | None = None) -> None:
        self.seconds: defaultdict[Stage, float] = defaultdict(float)
        self._prefetched = prefetched or {}
        self._charged = 0.0

    def read(self, request: Request) -> Block:
        """Answers a request: plans it, reads what the plan asks of the inputs, and finishes it."""
        stage = request.stage
        if ready := self._prefetched.get((stage, request.epoch)):
            return ready.at(request.positions)
        began = self._own_time()
        answers = [(part, self.read(part)) for part in stage.plan(request)]
        block = stage.finish(request, answers)
        self._charge(stage, began)
        return block

    def chunk(self, chain: Chain, number: int, epoch: Epoch) -> Iterator[Block]:
        """Runs a chain on its chunk `number`, and yields the output block by block."""
        positions = positions_of(chain.span(number, number + 1))
        return (block for block, _ in self.run_on(chain, positions, epoch))

    def run_on(self, chain: Chain, positions: Indices, epoch: Epoch) -> Iterable[Piece]:
        """Runs a chain on these positions of its base."""
        return self.run_chain(chain, self._pieces(Request(chain.base, positions, epoch)), epoch)

    def run_chain(self, chain: Chain, pieces: Iterable[Piece], epoch: Epoch) -> Iterable[Piece]:
        """Passes pieces through the stages of a chain, lazily."""
        for stage in chain.stages:
            pieces = self._timed_pieces(stage, stage.process(pieces, epoch))
        return pieces

    def _pieces(self, request: Request) -> Iterator[Piece]:
        """Answers a request in pieces of about `PIECE_BYTES`, as the input of a chain.

        A user's function may have made the elements huge, so after one the first piece is a single
        element, and the later ones grow from there.
        """
        base, rest = request.stage, request.positions
        size_unknown = StageFlag.USER in base.flags
        count = 1 if size_unknown else int(PIECE_BYTES / (base.element_bytes or 1)) + 1
        while len(rest):
            positions, rest = rest[:count], rest[count:]
            block = self.read(request._replace(positions=positions))
            yield Piece(block, positions)
            if len(rest):
                count = min(32 * count, PIECE_BYTES * len(block) // (block.nbytes + 1) + 1)

    def _timed_pieces(self, stage: Stage, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """The same pieces, with the time that it takes to make each one charged to `stage`."""
        began = self._own_time()
        for piece in pieces:
            self._charge(stage, began)
            yield piece
            began = self._own_time()
        self._charge(stage, began)

    def _own_time(self) -> float:
        """A clock that stands still for time that another stage is charged with."""
        return perf_counter() - self._charged

    def _charge(self, stage: Stage, began: float) -> None:
        spent = self._own_time() - began
        self.seconds[stage] += spent
        self._charged += spent
