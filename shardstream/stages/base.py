"""What a stage is.

A stage of known length answers a request for positions in two steps: `plan` says which positions of
its inputs it needs, without reading anything, and `finish` makes the answer from their blocks.
"""

import hashlib
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Flag, auto
from functools import cache, cached_property, reduce
from inspect import get_annotations
from operator import or_
from typing import Any, NamedTuple, Self, dataclass_transform

import numpy as np

from shardstream.blocks.columns import Block, Indices
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.joining import scatter
from shardstream.blocks.spec import Spec
from shardstream.errors import ShardstreamWarning
from shardstream.order.lanes import Layout

FOREVER = 1 << 62
"""The length of an endless stage, which lets its arithmetic be that of any other."""


class Trait(Flag):
    """What is true of a stage, or of one before it."""

    ENDLESS = auto()
    RESHUFFLED = auto()
    """The order changes with the epoch."""
    PINNED = auto()
    """A shuffle was made to keep its first order."""
    RANDOM = auto()
    """The values change with the epoch."""
    GENERATED = auto()
    REPEATED = auto()
    MULTIPLIED = auto()
    """Several elements may come of one."""
    USER = auto()
    """A user's code runs."""


class Epoch(NamedTuple):
    """The epoch as shuffles see it, and as `random_map` does: `take` pins only the first."""

    order: int
    draw: int


FIRST = Epoch(0, 0)


class Request(NamedTuple):
    stage: "Stage"
    positions: Indices
    epoch: Epoch
    places: Indices | None = None
    """Where the answer goes in that of the request which this one serves, if it is only a part."""
    destination: Destination = ANYWHERE

    def to(self, stage: "Stage", positions: Indices, places: Indices | None = None) -> "Request":
        sole = places is None or len(places) == len(self.positions)
        destination = self.stage.inward(self.destination) if sole else ANYWHERE
        return Request(stage, positions, self.epoch, places, destination)


Answers = Sequence[tuple[Request, Block]]


@dataclass_transform(eq_default=False)
class Stage:
    """Takes its annotated fields as arguments, and never changes them.

    As dataclasses, the stages would add half of NumPy's import time to every worker's start.
    """

    def __init__(self, *values: Any, **named: Any) -> None:
        vars(self).update(zip(_fields_of(type(self))[: len(values)], values, strict=True), **named)

    def but(self, **changes: Any) -> Self:
        fields = {name: getattr(self, name) for name in _fields_of(type(self))}
        return type(self)(**fields | changes)

    @property
    def inputs(self) -> tuple["Stage", ...]:
        return ()

    def over(self, inputs: Sequence["Stage"]) -> "Stage":
        """The same stage on other inputs."""
        return self

    @property
    def call(self) -> str:
        """How a user would have written it."""
        raise NotImplementedError

    @property
    def settings(self) -> tuple[Any, ...]:
        """What decides the order, as values whose `repr` is the same in every run."""
        return (self.call,)

    @cached_property
    def length(self) -> int | None:
        """Exact, or None. Only a stage with a length takes requests."""
        return None

    @cached_property
    def spec(self) -> Spec | None:
        """None after a user's function."""
        return None

    @cached_property
    def layout(self) -> Layout | None:
        """None where every order of reading costs the same."""
        return None

    @cached_property
    def weight(self) -> float | None:
        """The mean bytes that are read for an element."""
        return None

    @property
    def adds(self) -> Trait:
        return Trait(0)

    @cached_property
    def traits(self) -> Trait:
        return reduce(or_, {stage.traits for stage in self.inputs}, self.adds)

    def plan(self, request: Request) -> list[Request]:
        return []

    def inward(self, destination: Destination) -> Destination:
        """That of the input's elements, given that of this stage's own."""
        # A user's function could keep what it is given, and shared memory is reused.
        return ANYWHERE if Trait.USER in self.adds else Destination(destination.allocate)

    def finish(self, request: Request, answers: Answers) -> Block:
        """Unless a stage says otherwise, it only moves elements about."""
        if len(answers) == 1:
            return answers[0][1]
        places = [part.places for part, _ in answers if part.places is not None]
        return scatter([block for _, block in answers], places)

    def narrowed(self, names: Collection[Any]) -> "Stage":
        """A stage that may leave out the other fields, and so decode less."""
        return self

    def locate(self, position: int, epoch: Epoch) -> str:
        """Where an element comes from, for a message."""
        if self.length is None or not self.inputs:
            return f"element {position} of {self.call}"
        parts = self.plan(Request(self, np.array([position]), epoch))
        return " and ".join(
            ("the batch that begins with " if len(part.positions) > 1 else "")
            + part.stage.locate(int(part.positions[0]), part.epoch)
            for part in parts[:3]
        )

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, ShardstreamWarning, stacklevel=2)

    @cached_property
    def _warned(self) -> set[str]:
        return set()


def _annotated(cls: type) -> list[str]:
    return [name for base in reversed(cls.__mro__) for name in get_annotations(base)]


_fields_of: Callable[[type], list[str]] = cache(_annotated)


class Unary(Stage):
    input: Stage

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return (self.input,)

    def over(self, inputs: Sequence[Stage]) -> Self:
        return self.but(input=inputs[0])

    @cached_property
    def weight(self) -> float | None:
        return self.input.weight


class Reordering(Unary):
    """Gives its input's elements as they are."""

    @cached_property
    def spec(self) -> Spec | None:
        return self.input.spec

    def inward(self, destination: Destination) -> Destination:
        return destination

    def narrowed(self, names: Collection[Any]) -> Stage:
        return self.over([self.input.narrowed(names)])


def walk(root: Stage) -> list[Stage]:
    """Every stage once, each after its inputs."""
    found: dict[Stage, None] = {}

    def visit(stage: Stage) -> None:
        if stage not in found:
            for earlier in stage.inputs:
                visit(earlier)
            found[stage] = None

    visit(root)
    return list(found)


def sources_of(request: Request) -> Iterator[Request]:
    """The requests that it comes down to."""
    parts = request.stage.plan(request)
    if not parts:
        yield request
    for part in parts:
        yield from sources_of(part)


def fingerprint(root: Stage, *more: Any) -> str:
    """Equal for the same corpus in the same order. Functions and paths play no part."""
    prints: dict[Stage, str] = {}
    for stage in walk(root):
        inputs = [prints[earlier] for earlier in stage.inputs]
        prints[stage] = _digest(stage.settings, inputs) if stage.settings else inputs[0]
    return _digest(prints[root], more)


def _digest(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)
