"""Stages that call a user's function. Its exception goes on as it is, with a note of the record."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from shardstream.blocks.batching import Batcher
from shardstream.blocks.columns import Block, Objects
from shardstream.blocks.owning import keeper
from shardstream.blocks.spec import Spec
from shardstream.blocks.structure import array_ids, from_batch
from shardstream.errors import ElementError
from shardstream.order.arithmetic import key_of
from shardstream.stages.base import Epoch, Trait, name_of, walk
from shardstream.stages.local import Expansion, Local, Piece, Transform, pieces_of

Traced: TypeAlias = Iterator[tuple[Any, int]]
"""Elements, each with its origin."""


class Calling(Local):
    fn: Callable[..., Any]

    @property
    def adds(self) -> Trait:
        return Trait.USER


def elements_of(pieces: Iterable[Piece]) -> Traced:
    return chain.from_iterable(
        zip(block, origins.tolist(), strict=True) for block, origins in pieces
    )


class Map(Calling, Transform):
    @property
    def call(self) -> str:
        return f"map({name_of(self.fn)})"

    def flow(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        for piece in pieces:
            inputs = array_ids(piece.block)
            for block, origins in pieces_of(self._results(piece, keeper(inputs.copy()), epoch)):
                yield Piece(Objects(block.elements(), inputs=inputs), origins)

    def _results(self, piece: Piece, keep: Callable[[Any], Any], epoch: Epoch) -> Traced:
        fn = self.fn
        for element, origin in elements_of([piece]):
            try:
                yield keep(fn(element)), origin
            except Exception as error:
                self.blame(error, origin, epoch)
                raise


class RandomMap(Calling, Transform):
    seed: int

    @property
    def call(self) -> str:
        return f"random_map({name_of(self.fn)}, seed={self.seed})"

    @property
    def settings(self) -> tuple[Any, ...]:
        return "random_map", self.seed

    @property
    def adds(self) -> Trait:
        return Trait.USER | Trait.RANDOM

    @cached_property
    def _earlier(self) -> int:
        """Tells this stage's draws from those of the same seed before it."""
        return sum(isinstance(stage, RandomMap) for stage in walk(self.input))

    def flow(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        return pieces_of(self._results(elements_of(pieces), epoch))

    def _results(self, elements: Traced, epoch: Epoch) -> Traced:
        expanded = any(isinstance(stage, Expansion) for stage in self.chunks.chain)
        keep, previous, sibling = keeper(set()), -1, 0
        for element, origin in elements:
            previous, sibling = origin, sibling + 1 if expanded and origin == previous else 0
            key = key_of("random_map", self.seed, self._earlier, epoch.draw, origin, sibling)
            rng = np.random.Generator(np.random.PCG64(key))
            try:
                yield keep(self.fn(element, rng)), origin
            except Exception as error:
                self.blame(error, origin, epoch)
                raise


class MapBatches(Calling, Transform):
    size: int

    @property
    def call(self) -> str:
        return f"map_batches({name_of(self.fn)})"

    def flow(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        for piece in pieces:
            count = len(piece.block)
            for start in range(0, count, self.size):
                block, origins = piece.slice(start, min(start + self.size, count))
                try:
                    yield Piece(self._apply(block), origins)
                except Exception as error:
                    where = self.chunks.base.locate(int(origins[0]), epoch)
                    error.add_note(f"In {self.call}, on {len(block)} elements, the first {where}.")
                    raise

    def _apply(self, block: Block) -> Block:
        keep = keeper(array_ids(block))
        result = from_batch(keep(self.fn(Batcher(ragged=True).batch(block))))
        if len(result) != len(block):
            raise ElementError(
                f"{self.call} was given {len(block)} elements and returned {len(result)}. To "
                "change their number, use filter or flat_map."
            )
        return result


class Filter(Calling, Expansion):
    @property
    def call(self) -> str:
        return f"filter({name_of(self.fn)})"

    @property
    def settings(self) -> tuple[Any, ...]:
        return ("filter",)

    @cached_property
    def spec(self) -> Spec | None:
        return self.input.spec

    def flow(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        for piece in pieces:
            verdicts, failure = [], None
            try:
                for element in piece.block:
                    verdicts.append(bool(self.fn(element)))
            except Exception as error:
                self.blame(failure := error, piece.origins[len(verdicts)], epoch)
            if any(verdicts):
                yield piece.take(np.flatnonzero(verdicts))
            if failure is not None:
                raise failure


class FlatMap(Calling, Expansion):
    size: int | None

    @property
    def call(self) -> str:
        return f"flat_map({name_of(self.fn)})"

    @property
    def settings(self) -> tuple[Any, ...]:
        return "flat_map", self.size

    @property
    def adds(self) -> Trait:
        return Trait.USER | Trait.MULTIPLIED

    @property
    def each(self) -> int | None:
        return self.size

    def flow(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        return pieces_of(self._results(elements_of(pieces), epoch))

    def _results(self, elements: Traced, epoch: Epoch) -> Traced:
        keep = keeper(set())
        for element, origin in elements:
            try:
                count = 0
                for count, output in enumerate(map(keep, self._outputs(element)), 1):
                    if self.size is not None and count > self.size:
                        break
                    yield output, origin
                if self.size not in (None, count):
                    found = "more" if count > (self.size or 0) else count
                    raise ElementError(f"size={self.size}, but the function gave {found}.")
            except Exception as error:
                self.blame(error, origin, epoch)
                raise

    def _outputs(self, element: Any) -> Iterable[Any]:
        outputs: Iterable[Any] = self.fn(element)
        if isinstance(outputs, Mapping | str | bytes) or not hasattr(outputs, "__iter__"):
            raise ElementError(
                f"The function of flat_map must return or yield elements, but it returned "
                f"{type(outputs).__name__}. Put a single element in a list; for a dict of arrays, "
                "use map and then unbatch."
            )
        return outputs
