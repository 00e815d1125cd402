"""`concat`, `zip` and `mix`: the stages that have several inputs."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from shardstream.blocks.columns import Block, Indices, Objects, Struct, offsets_of
from shardstream.blocks.destination import Destination
from shardstream.blocks.spec import Spec
from shardstream.errors import UsageError
from shardstream.order.arithmetic import groups_of
from shardstream.order.interleave import Interleave
from shardstream.order.lanes import Layout, end_to_end
from shardstream.order.phases import Phase, Phases
from shardstream.stages.base import FOREVER, Answers, Epoch, Reordering, Request, Stage, StageFlag
from shardstream.stages.in_memory import coalesced
from shardstream.stages.ordering import cycled

_ASSUMED_ELEMENT_BYTES = 1024


class Combining(Stage):
    """A stage with several inputs, which are its first field."""

    parts: tuple[Stage, ...]

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return self.parts

    def with_inputs(self, inputs: Sequence[Stage]) -> Self:
        return self.replace(parts=tuple(inputs))

    def if_lengths_known(self, length: int) -> int | None:
        """`length`, or None if any part's length is unknown."""
        return None if any(part.length is None for part in self.parts) else length


class Merging(Combining):
    """The base of `concat` and `mix`, each of whose elements is one input's element, unchanged."""

    @cached_property
    def spec(self) -> Spec | None:
        filled = [part for part in self.parts if part.length != 0] or self.parts[:1]
        first, *others = [part.spec for part in filled]
        return first if all(spec == first for spec in others) else None

    @cached_property
    def element_bytes(self) -> float | None:
        return max(part.element_bytes or 0 for part in self.parts) or None

    def input_destination(self, destination: Destination) -> Destination:
        return destination

    def finish(self, request: Request, answers: Answers) -> Block:
        block = super().finish(request, answers)
        # A block that mixes inputs of different specs is batched as Python values. A block from
        # just one of them must be too, or a batch's types would depend on where it falls.
        return Objects(block.elements()) if self._specs_differ else block

    @cached_property
    def _specs_differ(self) -> bool:
        return self.spec is None and any(part.spec is not None for part in self.parts)

    def with_fields(self, names: Collection[Any]) -> Stage:
        return self.with_inputs([part.with_fields(names) for part in self.parts])


class Concat(Merging):
    """`ss.concat`: all the elements of each part in turn."""

    @property
    def call(self) -> str:
        return f"concat({len(self.parts):,} parts)"

    @cached_property
    def length(self) -> int | None:
        return self.if_lengths_known(sum(part.length or 0 for part in self.parts))

    @cached_property
    def layout(self) -> Layout | None:
        if not any(part.layout for part in self.parts):
            return None
        return end_to_end([part.layout or _even_layout(part) for part in self.parts if part.length])

    @cached_property
    def _parts_and_starts(self) -> tuple[list[Stage], Indices]:
        """The parts to read from, with small ones merged, and the position at which each begins."""
        parts = coalesced(self.parts)
        return parts, offsets_of(np.array([part.length for part in parts]))

    def plan(self, request: Request) -> list[Request]:
        parts, starts = self._parts_and_starts
        numbers = np.searchsorted(starts, request.positions, side="right") - 1
        within = request.positions - starts[numbers]
        return [request.to(parts[n], within[rows], rows) for n, rows in groups_of(numbers)]


def _even_layout(stage: Stage) -> Layout:
    """A layout of equal runs, for a part that has none beside others that do."""
    length = stage.length or 0
    bounds = np.append(np.arange(0, length, max(4096, length >> 16)), length)
    return Layout(bounds, int(length * (stage.element_bytes or _ASSUMED_ELEMENT_BYTES)))


class Zip(Combining):
    """`ss.zip`: element `p` is a dict or tuple of every part's element `p`."""

    keys: tuple[Any, ...]
    kind: type
    """The type of an element: dict, or a kind of tuple."""

    @property
    def call(self) -> str:
        return f"zip({', '.join(map(str, self.keys))})"

    @cached_property
    def length(self) -> int | None:
        """The parts' common length. Raises if those that are known differ."""
        lengths = {
            key: FOREVER if StageFlag.ENDLESS in part.flags else part.length
            for key, part in zip(self.keys, self.parts, strict=True)
            if part.length is not None
        }
        if len(set(lengths.values())) > 1:
            shown = {key: "endless" if n == FOREVER else n for key, n in lengths.items()}
            raise UsageError(
                f"zip needs equal lengths, but they are {shown}. Use take to cut them."
            )
        return self.if_lengths_known(min(part.length or 0 for part in self.parts))

    @cached_property
    def spec(self) -> Spec | None:
        specs = [part.spec for part in self.parts if part.spec is not None]
        if len(specs) < len(self.parts):
            return None
        return dict(zip(self.keys, specs, strict=True)) if self.kind is dict else tuple(specs)

    @cached_property
    def layout(self) -> Layout | None:
        """The runs of the part with the fewest and longest, where random access costs most."""
        layouts = [part.layout for part in self.parts if part.layout]
        if not layouts:
            return None
        return Layout(
            min((layout.bounds for layout in layouts), key=len),
            sum(layout.nbytes for layout in layouts),
            sum(layout.chunk_bytes for layout in layouts),
        )

    @cached_property
    def element_bytes(self) -> float | None:
        return sum(part.element_bytes or 0 for part in self.parts) or None

    def plan(self, request: Request) -> list[Request]:
        return [request.to(part, request.positions) for part in self.parts]

    def finish(self, request: Request, answers: Answers) -> Block:
        return self.side_by_side([block for _, block in answers])

    def side_by_side(self, blocks: Sequence[Block]) -> Block:
        """Makes one block from an equally long block of each part."""
        return Struct(dict(zip(self.keys, blocks, strict=True)), len(blocks[0]), self.kind)


class Mix(Merging):
    """`ss.mix`. `interleave` chooses the part for each position, and a part that ends starts again.

    `limit` is the length that the user gave. Without one the mix is endless. `interleave` is that
    of the first phase, whose sources come first among the parts. Those of the `later` phases follow
    in the order in which they join.
    """

    interleave: Interleave
    limit: int | None
    later: tuple[Phase, ...] = ()
    names: dict[Any, int | None] | None = None
    """See `numbers`. None if the sources are just numbered as the parts are."""

    @property
    def call(self) -> str:
        phases = f", phases at {[phase.start for phase in self.later]}" if self.later else ""
        return f"mix({list(self.interleave.weights)}, length={self.limit}{phases})"

    @property
    def order_key(self) -> tuple[Any, ...]:
        even_end = () if self.interleave.length is None else ("even end",)
        later = ((sources, one.weights, one.lanes) for _, sources, one in self.later)
        return self.call, self.interleave.lanes, *even_end, *later

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        return Phase(0, tuple(range(len(self.interleave.weights))), self.interleave), *self.later

    @cached_property
    def order(self) -> Phases:
        return Phases(self.phases)

    @cached_property
    def quotas(self) -> list[int]:
        """How many elements each part gives in the mix's length."""
        return list(map(int, self.order.counts(self.limit or 0)))

    @property
    def numbers(self) -> dict[Any, int | None]:
        """Each source's number among the parts, by its name. None if no phase draws on it."""
        return self.names or {number: number for number in range(len(self.parts))}

    @property
    def part_names(self) -> list[Any]:
        """The name of each part."""
        names = {number: name for name, number in self.numbers.items()}
        return [names[number] for number in range(len(self.parts))]

    def during(self, phase: Phase) -> "Mix":
        """A mix of just that phase's sources and weights."""
        names, parts = self.part_names, tuple(self.parts[source] for source in phase.sources)
        numbers = {names[source]: number for number, source in enumerate(phase.sources)}
        return Mix(parts, phase.interleave, self.limit, names=dict(numbers))

    @cached_property
    def element_bytes(self) -> float | None:
        """That of the first phase. Chunks are sized by it, which a later source must not change."""
        return max(part.element_bytes or 0 for part in first_inputs(self)) or None

    @cached_property
    def flags(self) -> StageFlag:
        flags = super().flags | StageFlag.REPEATED
        return flags | StageFlag.ENDLESS if self.limit is None else flags & ~StageFlag.ENDLESS

    @cached_property
    def length(self) -> int | None:
        return self.if_lengths_known(FOREVER if self.limit is None else self.limit)

    def plan(self, request: Request) -> list[Request]:
        sources, own = self.order.draws(request.positions)
        wanted = (
            inner
            for source, rows in groups_of(sources)
            for inner in cycled(request, self.parts[source], own[rows], rows, self.limit)
        )
        return _merged(request, wanted)


def first_inputs(stage: Stage) -> tuple[Stage, ...]:
    """A stage's inputs, less the sources that join a mix in a later phase."""
    return stage.parts[: len(stage.interleave.weights)] if isinstance(stage, Mix) else stage.inputs


def first_stages(root: Stage, stop_at: type | tuple[type, ...] = ()) -> set[Stage]:
    """The stages that `walk` finds, less those that only a later phase of a mix reads.

    What decides the elements at a position must go by these, or a new source would alter the past.
    """
    found: set[Stage] = set()
    pending = [root]
    while pending:
        if (stage := pending.pop()) not in found and not isinstance(stage, stop_at):
            found.add(stage)
            pending += first_inputs(stage)
    return found


def _merged(request: Request, parts: Iterable[Request]) -> list[Request]:
    """A plan that gets what `parts` ask for, with one request for each stage that makes elements.

    So a thousand shuffled slices of one corpus cost one read, and not a thousand.
    """
    alike: dict[tuple[Stage, Epoch], list[tuple[Indices, Indices]]] = {}

    def add(part: Request, rows: Indices) -> None:
        if isinstance(part.stage, Reordering):
            for inner in part.stage.plan(part):
                add(inner, rows if inner.output_rows is None else rows[inner.output_rows])
        else:
            alike.setdefault((part.stage, part.epoch), []).append((part.positions, rows))

    for part in parts:
        assert part.output_rows is not None
        add(part, part.output_rows)
    plan = []
    for (stage, epoch), found in alike.items():
        positions, rows = found[0] if len(found) == 1 else np.concatenate(found, axis=1)
        if len(alike) == 1:  # The answer to a lone request is the block, so it must be in order.
            ordered = np.empty_like(positions)
            ordered[rows] = positions
            positions, rows = ordered, np.arange(len(rows))
        plan.append(request.to(stage, positions, rows)._replace(epoch=epoch))
    return plan
