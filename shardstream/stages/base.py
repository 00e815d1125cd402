"""The base class of all stages. A Dataset is a graph of stages: one per source and method call.

A stage runs in one of two ways.

1. **It answers requests for positions**, if it has a length. `plan` says which positions of its
   inputs it needs, without reading anything. `finish` then makes its block of elements from the
   inputs' blocks. Sources, `shuffle`, `take` and `batch` run this way.
2. **It is part of a chain**, whose stages `process` a chunk of inputs from start to end. `filter`,
   `flat_map` and `pack` must run this way, as it is not known which input gives their nth element.
   See `chain.py`. A stage with one output for each input, such as `map`, can run in either way.

`counted()` is the first way built on the second: its `finish` runs the chain on the chunks that
hold the requested positions. See `precomputed.py`.

To write a stage, subclass the nearest of these, and give it a `call`:

    Reordering   chooses or reorders elements     write `length` and `plan`
    OneToOne     makes one element from each      write `process`
    OneToMany    makes any number from each       write `process`
    Stage        is a source                      write `length` and `finish`

A stage knows nothing of workers, ranks or checkpoints. docs/architecture.md has a whole example.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Flag, auto
from functools import cache, cached_property, reduce
from inspect import get_annotations
from operator import or_
from typing import Any, NamedTuple, Self, dataclass_transform

import numpy as np

from shardstream.blocks.columns import Block, Indices
from shardstream.blocks.concatenate import scatter
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Spec
from shardstream.order.lanes import Layout

FOREVER = 1 << 62
"""The length of an endless stage. It is a number, so that positions need no special arithmetic."""

Answers = Sequence[tuple["Request", Block]]
"""Each request that a stage's `plan` made, with the block that answers it."""


class StageInterface:
    """The five members that define a stage. All that `Stage` adds to them is optional."""

    @property
    def call(self) -> str:
        """The stage as a user would write it, such as "take(5)". Messages and `repr` show it."""
        raise NotImplementedError

    @property
    def inputs(self) -> tuple["Stage", ...]:
        """The stages that this one reads from. A source has none."""
        return ()

    @cached_property
    def length(self) -> int | None:
        """The exact number of elements, or None if unknown. Only with one can it take requests."""
        return None

    def plan(self, request: "Request") -> list["Request"]:
        """What the inputs must be asked for to answer `request`. It must not read any data."""
        return []

    def finish(self, request: "Request", answers: Answers) -> Block:
        """The requested elements. By default they are the inputs' own, in the requested order."""
        if len(answers) == 1:
            return answers[0][1]
        rows = [part.output_rows for part, _ in answers if part.output_rows is not None]
        return scatter([block for _, block in answers], rows)


@dataclass_transform(eq_default=False)
class Stage(StageInterface):
    """The base of all stages: the five members above, and optional hooks that have defaults.

    A subclass declares its settings as annotated fields, as a dataclass does. They are the
    constructor's arguments, and never change. A user's function must be the field `fn`, and a
    field may take the place of a hook that is a `cached_property`, such as `length`. Real
    dataclasses would add half of NumPy's import time to the start of every worker.
    """

    # Hooks that describe the stage.

    @property
    def order_key(self) -> tuple[Any, ...]:
        """The settings that decide the order of the elements, or () if the stage keeps its input's.

        Stored checkpoints and counts hold a `fingerprint` of these values, so their `repr` must be
        the same in every run and every release. By default that goes for `call` too.
        """
        return (self.call,)

    @cached_property
    def spec(self) -> Spec | None:
        """The names, dtypes and shapes of an element. None if unknown, as after a `map`."""
        return None

    @property
    def own_flags(self) -> "StageFlag":
        """The flags that this stage adds to those of its inputs."""
        return StageFlag(0)

    @cached_property
    def flags(self) -> "StageFlag":
        """The flags of the whole pipeline up to here. Override it only to clear an input's flag."""
        return reduce(or_, {stage.flags for stage in self.inputs}, self.own_flags)

    def locate(self, position: int, epoch: "Epoch") -> str:
        """Where an element comes from, such as "record 3 of a.jsonl", for an error message."""
        if self.length is None or not self.inputs:
            return f"element {position} of {self.call}"
        parts = self.plan(Request(self, np.array([position]), epoch))
        return " and ".join(
            ("the batch that begins with " if len(part.positions) > 1 else "")
            + part.stage.locate(int(part.positions[0]), part.epoch)
            for part in parts[:3]
        )

    # Hooks that make reading faster.

    @cached_property
    def layout(self) -> Layout | None:
        """The runs of positions that a later shuffle should keep close, if order matters."""
        return None

    @cached_property
    def element_bytes(self) -> float | None:
        """The mean bytes read for one element, if known. Chunks and tasks are sized by it."""
        return None

    def with_fields(self, names: Collection[Any]) -> "Stage":
        """This stage, or a copy that decodes less because only the fields in `names` are needed."""
        return self

    def input_destination(self, destination: Destination) -> Destination:
        """Where the input stage should write its output, given where this stage writes its own.

        `Pad` uses this to have the decoder write padded rows straight into shared memory.
        """
        # A user's function could keep what it is given, and shared memory is reused.
        return ANYWHERE if StageFlag.USER in self.own_flags else Destination(destination.allocate)

    # Making and copying a stage.

    def __init__(self, *values: Any, **named: Any) -> None:
        fields = _fields_of(type(self))
        given = dict(zip(fields, values, strict=False), **named)
        missing = (name for name in fields if name not in given and not hasattr(type(self), name))
        if len(values) > len(fields) or given.keys() - fields or any(missing):
            raise TypeError(f"{type(self).__name__} takes the arguments {', '.join(fields)}.")
        vars(self).update(given)

    def settings(self) -> dict[str, Any]:
        """The annotated fields, by name: the inputs, the functions and all the options."""
        return {name: getattr(self, name) for name in _fields_of(type(self))}

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return type(self)(**self.settings() | changes)

    def with_inputs(self, inputs: Sequence["Stage"]) -> "Stage":
        """A copy that reads from other inputs."""
        return self


class Epoch(NamedTuple):
    """The epoch's number, kept twice: `take` and `skip` freeze the order, but not the draws."""

    order: int
    """The epoch by which a shuffle chooses its order."""
    draw: int
    """The epoch by which `random_map` and `map(seed=)` seed their generators."""


FIRST = Epoch(0, 0)


class Request(NamedTuple):
    """Asks `stage` for its elements at `positions`, as one block in that order."""

    stage: Stage
    positions: Indices
    epoch: Epoch
    output_rows: Indices | None = None
    """If a plan makes several requests, the rows of its stage's block that this one fills."""
    destination: Destination = ANYWHERE
    """Where the block had best be written. A stage may ignore it."""

    def to(self, stage: Stage, positions: Indices, output_rows: Indices | None = None) -> "Request":
        """A request to the input `stage` on behalf of this one, for a `plan` to return."""
        fills_all = output_rows is None or len(output_rows) == len(self.positions)
        destination = self.stage.input_destination(self.destination) if fills_all else ANYWHERE
        return Request(stage, positions, self.epoch, output_rows, destination)


class StageFlag(Flag):
    """A fact about a pipeline, which one stage sets and the stages after it inherit."""

    ENDLESS = auto()
    """The elements never end, as after `repeat()`."""
    RESHUFFLED = auto()
    """The order changes with the epoch."""
    PINNED = auto()
    """A shuffle keeps its first order in every epoch, because a `take` or the like follows it."""
    RANDOM = auto()
    """The values change with the epoch."""
    GENERATED = auto()
    """Elements come from `from_generator`."""
    REPEATED = auto()
    """An input may be read more than once, by `repeat` or `mix`."""
    MULTIPLIED = auto()
    """One input may give several elements, so a later split could put it in both parts."""
    USER = auto()
    """A user's code runs, or a decoder of images or audio, which is as costly."""
    PICKED = auto()
    """Elements are picked in their order, by a mask or by ascending positions."""


def _annotated(cls: type) -> list[str]:
    return list({name: None for base in reversed(cls.__mro__) for name in get_annotations(base)})


_fields_of: Callable[[type], list[str]] = cache(_annotated)
"""The names of a stage class's fields, in the order of its constructor's arguments."""


class Unary(Stage):
    """A stage with one input, which is its first field.

    Subclass `Reordering`, `OneToOne` or `OneToMany`, which tell the engine what the stage does.
    """

    input: Stage

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return (self.input,)

    def with_inputs(self, inputs: Sequence[Stage]) -> Self:
        return self.replace(input=inputs[0])

    @cached_property
    def element_bytes(self) -> float | None:
        return self.input.element_bytes


class Reordering(Unary):
    """A stage that chooses, reorders or repeats its input's elements, without changing them.

    A subclass writes `call`, `length` and `plan`.
    """

    @cached_property
    def spec(self) -> Spec | None:
        return self.input.spec

    def input_destination(self, destination: Destination) -> Destination:
        return destination

    def with_fields(self, names: Collection[Any]) -> Stage:
        return self.with_inputs([self.input.with_fields(names)])


def walk(root: Stage, stop_at: type | tuple[type, ...] = ()) -> list[Stage]:
    """Every stage of the pipeline that ends at `root`, once, with each after its inputs.

    A stage of the class `stop_at` is left out, with whatever is reached only through it.
    """
    found: dict[Stage, None] = {}

    def add(stage: Stage) -> None:
        if stage not in found and not isinstance(stage, stop_at):
            for earlier in stage.inputs:
                add(earlier)
            found[stage] = None

    add(root)
    return list(found)


def sources_of(request: Request) -> Iterator[Request]:
    """Follows the plans down to the requests that the sources will get, without reading data."""
    parts = request.stage.plan(request)
    if not parts:
        yield request
    for part in parts:
        yield from sources_of(part)


def fingerprint(root: Stage, *more: Any) -> str:
    """A hash of a pipeline's corpus and order, by which stored states and counts are checked.

    Users' functions and the paths of files do not affect it. `more` is hashed along with it.
    """
    digests: dict[Stage, str] = {}
    for stage in walk(root):
        inputs = [digests[earlier] for earlier in stage.inputs]
        digests[stage] = _digest(stage.order_key, inputs) if stage.order_key else inputs[0]
    return _digest(digests[root], more)


def _digest(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def name_of(function: Any) -> str:
    """A short name for a function, a `functools.partial` or a callable object."""
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)
