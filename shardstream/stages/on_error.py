"""`on_error=`: the stages that leave out or replace the elements that the stage before failed on.

Any `OneToOne` can take the option. Have it give a `Failed` for such an element (see `failures.py`),
and pass it to `OnError.after`. `engine/failure_log.py` logs the failures and applies the limit.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from shardstream.arguments import one_of
from shardstream.blocks.columns import Block, Indices
from shardstream.blocks.concatenate import scatter
from shardstream.blocks.spec import Spec
from shardstream.errors import UnknownLengthError, UsageError
from shardstream.order.arithmetic import hashed_below, key_of, permute
from shardstream.stages.base import Epoch, Request, Stage, StageFlag, walk
from shardstream.stages.batching import Batch
from shardstream.stages.chain import ChainStage, OneToMany, OneToOne, Piece
from shardstream.stages.evaluate import Evaluator
from shardstream.stages.failures import (
    Catching,
    Report,
    Tallies,
    failed_rows,
    isolated,
    tally_of,
)
from shardstream.stages.functions import MapBatches
from shardstream.stages.lengths import why_unknown
from shardstream.stages.periods import lanes_to_keep

# These decide which element replaces which, and so what a resumed run gives.
_NEAR_TRIES, _NEAR_REACH = 4, 256
_FAR_TRIES, _ENDLESS_REACH = 100, 1 << 20


@dataclass(frozen=True)
class OnError:
    """The options `on_error` and `max_error_rate`, checked."""

    action: str
    max_error_rate: float

    def __post_init__(self) -> None:
        one_of("on_error", self.action, "raise", "skip", "replace")
        rate: Any = self.max_error_rate
        if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
            raise UsageError(f"max_error_rate must be a number from 0 to 1, not {rate!r}.")

    def catching(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """The function for a stage to call on each element, in place of `fn`."""
        return fn if self.action == "raise" else Catching(fn)

    def after(self, stage: OneToOne) -> Stage:
        """The stage, followed by one that deals with the elements that it fails on."""
        if self.action == "raise":
            return stage
        if self.action == "skip":
            return SkipFailed(stage, float(self.max_error_rate))
        if stage.length is None:
            raise UnknownLengthError(
                f"on_error='replace' needs a length, and 'skip' does not. {why_unknown(stage)}"
            )
        return ReplaceFailed(stage, float(self.max_error_rate))

    def map_batches(self, input: Stage, fn: Callable[[Any], Any], size: int) -> Stage:
        if self.action == "raise":
            return MapBatches(input, fn, size)
        return self.after(_IsolatingMapBatches(input, Catching(fn, raises=True), size))


class _IsolatingMapBatches(MapBatches):
    """`ds.map_batches` with `on_error`, where an element fails without the rest of its batch."""

    def _apply(self, block: Block) -> Block:
        return isolated(super()._apply, block)


class FailureHandler(ChainStage):
    """The base of the stages that take the `Failed` elements out of their input."""

    input: OneToOne
    max_error_rate: float

    outcome = ""
    """What becomes of a failed element, as the log says it."""

    @cached_property
    def spec(self) -> Spec | None:
        return self.input.spec

    def tallied(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[tuple[Piece, Indices]]:
        """Adds each piece to the stage's tally, and yields it with the rows that have failed."""
        previous, sibling = -1, 0
        for piece in pieces:
            tally, rows = tally_of(self), failed_rows(piece.block)
            for row, failed in zip(rows.tolist(), piece.block.take(rows), strict=True):
                position = int(piece.base_positions[row])
                # Elements that were made from one input share its position.
                sibling = sibling + 1 if position == previous and self.input.length is None else 0
                previous, where = position, self.chain.base.locate(position, epoch)
                seen, element = tally.seen + row + 1, (epoch, position, sibling)
                tally.reports.append(Report(seen, element, where, failed.summary, failed))
            tally.seen += len(piece.block)
            yield piece, rows


class SkipFailed(FailureHandler, OneToMany):
    """`on_error="skip"`, which leaves the failed elements out as a `filter` would."""

    call = "on_error('skip')"
    outcome = "Skipped"
    own_flags = StageFlag(0)

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        for piece, failed in self.tallied(pieces, epoch):
            if len(failed) < len(piece.block):
                yield piece.take(_others(piece.block, failed)) if len(failed) else piece


class ReplaceFailed(FailureHandler, OneToOne):
    """`on_error="replace"`, which gives another element's result in place of a failed one.

    The choice goes by the position alone, so a later `filter` keeps the same count in every epoch.
    """

    whole_input: OneToOne | None = None
    """If `input` was rebuilt to give only one rank's elements, the original, which has them all."""

    call = "on_error('replace')"
    outcome = "Replaced"

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        for piece, failed in self.tallied(pieces, epoch):
            if len(failed):
                kept = _others(piece.block, failed)
                blocks = [self._replacement(piece.take(row), epoch) for row in failed[:, None]]
                block = scatter([piece.block.take(kept), *blocks], [kept, failed])
                piece = piece._replace(block=block)
            yield piece

    def _replacement(self, failed: Piece, epoch: Epoch) -> Block:
        """The result of the first candidate that does not fail too. Their failures do not count."""
        position, tries = int(failed.base_positions[0]), 0
        with Tallies().in_use():
            for candidate in self._candidates(position):
                block = Evaluator().read(Request(self._pool, np.array([candidate]), epoch))
                if not len(failed_rows(block)):
                    return block
                tries += 1
        error = failed.block.elements()[0].error
        self.input.annotate_error(error, position, epoch)
        error.add_note(f"It could not be replaced: {tries} tries with other elements failed too.")
        raise error

    def _candidates(self, position: int) -> Iterator[int]:
        """The positions to try: a few that follow in the same lane, and then any.

        The first are in shards that this rank reads anyway. The rest get away from a bad file.
        """
        count, base = self._pool.length or 0, self._pool.chain.base
        if isinstance(base, Batch):  # A short batch cannot stand in for a full one.
            count = (base.input.length or 0) // base.size
        if not count:
            return
        key = key_of("replace", position)
        near = 1 + hashed_below(key, np.arange(_NEAR_TRIES), _NEAR_REACH)
        reach = _ENDLESS_REACH if StageFlag.ENDLESS in self.flags else count
        far = permute(np.arange(min(_FAR_TRIES, reach)), reach, key)
        offsets = np.concatenate([near * self._lanes, far])
        yield from (p for p in ((position + offsets) % count).tolist() if p != position)

    @property
    def _pool(self) -> OneToOne:
        """The stage that replacements are taken from."""
        return self.whole_input or self.input

    @cached_property
    def _lanes(self) -> int:
        return lanes_to_keep(self._pool)


def _others(block: Block, rows: Indices) -> Indices:
    """The block's rows that are not among `rows`."""
    return np.delete(np.arange(len(block)), rows)


def refuse_replacing(root: Stage, harm: str, operation: str) -> None:
    """Raises if the pipeline has `on_error="replace"`, for an `operation` that cannot follow it.

    `harm` says what would go wrong with a replacement, such as "could be in another part".
    """
    for stage in walk(root):
        if isinstance(stage, ReplaceFailed):
            raise UsageError(
                f"on_error='replace' gives another element's result, which {harm}. "
                f"{operation} first, and call {stage.input.call} after it."
            )
