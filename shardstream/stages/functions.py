"""Stages that call a user's function. Its exceptions pass on, with a note that names the record."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, repeat
from typing import Any, TypeAlias

import numpy as np

from shardstream.blocks.columns import Block, Objects
from shardstream.blocks.ownership import owning_caller
from shardstream.blocks.spec import Spec
from shardstream.blocks.stacking import stack_batch
from shardstream.blocks.structure import array_ids, from_batch
from shardstream.errors import ElementError
from shardstream.order.arithmetic import key_of
from shardstream.stages.base import Epoch, StageFlag, name_of
from shardstream.stages.chain import ChainStage, OneToMany, OneToOne, Piece, pieces_of
from shardstream.stages.combining import first_stages

Positioned: TypeAlias = Iterator[tuple[Any, int]]
"""Elements, each with its input position."""


def _results(
    stage: ChainStage,
    elements: Positioned,
    fn: Callable[[Any], Any],
    epoch: Epoch,
    call: Callable[[Callable[[Any], Any], Any], Any] | None = None,
) -> Positioned:
    """Calls `fn` on each element, and adds a note that names the record to any exception.

    With `call`, `fn` returns one result, and `call` copies whatever in it the function could still
    change. Without `call`, `fn` returns any number of results, which it has copied already.
    """
    for element, position in elements:
        try:
            if call:
                yield call(fn, element), position
            else:
                yield from zip(fn(element), repeat(position))
        except Exception as error:
            stage.annotate_error(error, position, epoch)
            raise


def _elements_of(pieces: Iterable[Piece]) -> Positioned:
    return chain.from_iterable(
        zip(block, positions.tolist(), strict=True) for block, positions in pieces
    )


class FunctionStage(ChainStage):
    """The base of the stages that call a user's function, `fn`."""

    method = ""
    """The name of the Dataset method that makes this stage."""
    fn: Callable[..., Any]

    @property
    def call(self) -> str:
        return f"{self.method}({name_of(self.fn)})"


class Seeded(FunctionStage, OneToOne):
    """The base of `map` and `random_map`, which gives each element a key for its random draws.

    The key depends only on the seed, the stage, the epoch and the element's input position.
    """

    seed: int | None = None

    @property
    def call(self) -> str:
        seed = "" if self.seed is None else f", seed={self.seed}"
        return f"{self.method}({name_of(self.fn)}{seed})"

    @property
    def order_key(self) -> tuple[Any, ...]:
        return () if self.seed is None else (self.method, self.seed)

    @property
    def own_flags(self) -> StageFlag:
        return StageFlag.USER if self.seed is None else StageFlag.USER | StageFlag.RANDOM

    @cached_property
    def _seeded_before(self) -> int:
        """The number of earlier seeded stages of this class, so that equal seeds draw apart."""
        alike = (stage for stage in first_stages(self.input) if isinstance(stage, type(self)))
        return sum(stage.seed is not None for stage in alike)

    def keys(self, epoch: Epoch) -> Callable[[int], int]:
        return element_keys(self, self.method, self.seed or 0, self._seeded_before, epoch.draw)


def element_keys(stage: ChainStage, *parts: int | str) -> Callable[[int], int]:
    """A function that is called with each element's input position in turn, and gives its key.

    Elements that were made from one input share a position, and are told apart by counting them.
    """
    expanded = any(isinstance(earlier, OneToMany) for earlier in stage.chain.stages)
    previous, sibling = -1, 0

    def key(position: int) -> int:
        nonlocal previous, sibling
        previous, sibling = position, sibling + 1 if expanded and position == previous else 0
        return key_of(*parts, position, sibling)

    return key


class Map(Seeded):
    """`ds.map`. With a seed, it seeds the global random generators before each call."""

    method = "map"

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        """Maps piece by piece. The generators are restored before each piece is yielded."""
        if self.seed is None:
            for piece in pieces:
                yield from self._mapped(piece, _elements_of([piece]), epoch)
            return
        from shardstream.stages.seeding import Seeder

        seeder, key = Seeder(), self.keys(epoch)

        def seeded(piece: Piece) -> Positioned:
            for element, position in _elements_of([piece]):
                seeder.seed(key(position))
                yield element, position

        for piece in pieces:
            yield from seeder.restoring(self._mapped(piece, seeded(piece), epoch))

    def _mapped(self, piece: Piece, elements: Positioned, epoch: Epoch) -> Iterator[Piece]:
        inputs = array_ids(piece.block)
        results = _results(self, elements, self.fn, epoch, owning_caller(inputs.copy()))
        for block, positions in pieces_of(results):
            yield Piece(Objects(block.elements(), inputs=inputs), positions)


class RandomMap(Seeded):
    """`ds.random_map`, which gives the function a new NumPy generator for each element."""

    method = "random_map"

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        key = self.keys(epoch)
        arguments = (
            ((element, np.random.Generator(np.random.PCG64(key(position)))), position)
            for element, position in _elements_of(pieces)
        )
        call = owning_caller(set())
        return pieces_of(_results(self, arguments, lambda pair: self.fn(*pair), epoch, call))


class MapBatches(FunctionStage, OneToOne):
    """`ds.map_batches`, which calls the function on batches of up to `size` elements of a piece."""

    size: int

    method = "map_batches"
    own_flags = StageFlag.USER

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        for piece in pieces:
            count = len(piece.block)
            for start in range(0, count, self.size):
                block, positions = piece.slice(start, min(start + self.size, count))
                try:
                    yield Piece(self._apply(block), positions)
                except Exception as error:
                    where = self.chain.base.locate(int(positions[0]), epoch)
                    error.add_note(f"In {self.call}, on {len(block)} elements, the first {where}.")
                    raise

    def _apply(self, block: Block) -> Block:
        call = owning_caller(array_ids(block))
        result = from_batch(call(lambda rows: self.fn(stack_batch(rows, ragged=True)), block))
        if len(result) != len(block):
            raise ElementError(
                f"{self.call} was given {len(block)} elements and returned {len(result)}. To "
                "change their number, use filter or flat_map."
            )
        return result


class Filter(FunctionStage, OneToMany):
    """`ds.filter`. It keeps the rows of the input's block, so columns stay columns."""

    method = "filter"
    own_flags = StageFlag.USER
    order_key = ("filter",)

    @cached_property
    def spec(self) -> Spec | None:
        return self.input.spec

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        for piece in pieces:
            verdicts, failure = [], None
            try:
                for element in piece.block:
                    verdicts.append(bool(self.fn(element)))
            except Exception as error:
                self.annotate_error(failure := error, piece.base_positions[len(verdicts)], epoch)
            if any(verdicts):
                yield piece.take(np.flatnonzero(verdicts))
            if failure is not None:
                raise failure


class FlatMap(FunctionStage, OneToMany):
    """`ds.flat_map`, whose function returns or yields the elements that replace its input."""

    outputs_per_input: int | None
    """The user's `size=`. If it is given, every input must give exactly that many elements."""

    method = "flat_map"
    own_flags = StageFlag.USER | StageFlag.MULTIPLIED

    @property
    def order_key(self) -> tuple[Any, ...]:
        return "flat_map", self.outputs_per_input

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        call, size = owning_caller(set()), self.outputs_per_input

        def outputs(element: Any) -> Iterator[Any]:
            # Each output comes from `call(next, iterator)`, whose StopIteration ends the map.
            kept = map(call, repeat(next), repeat(iter(self._outputs(element))))
            return kept if size is None else _exactly(size, kept)

        return pieces_of(_results(self, _elements_of(pieces), outputs, epoch))

    def _outputs(self, element: Any) -> Iterable[Any]:
        outputs: Iterable[Any] = self.fn(element)
        if isinstance(outputs, Mapping | str | bytes) or not hasattr(outputs, "__iter__"):
            raise ElementError(
                f"The function of flat_map must return or yield elements, but it returned "
                f"{type(outputs).__name__}. Put a single element in a list; for a dict of arrays, "
                "use map and then unbatch."
            )
        return outputs


def _exactly(size: int, outputs: Iterator[Any]) -> Iterator[Any]:
    """Yields the outputs, and raises if there are more or fewer than `size`."""
    count = 0
    for count, output in enumerate(outputs, 1):
        if count > size:
            break
        yield output
    if count != size:
        raise ElementError(
            f"size={size}, but the function gave {'more' if count > size else count}."
        )
