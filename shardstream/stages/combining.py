"""Stages with several inputs."""

from collections.abc import Collection, Sequence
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
from shardstream.stages.base import FOREVER, Answers, Request, Stage, Trait
from shardstream.stages.memory import coalesced
from shardstream.stages.ordering import cycled

_ASSUMED_WEIGHT = 1024


class Several(Stage):
    parts: tuple[Stage, ...]

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return self.parts

    def over(self, inputs: Sequence[Stage]) -> Self:
        return self.but(parts=tuple(inputs))

    @cached_property
    def known(self) -> bool:
        return all(part.length is not None for part in self.parts)


class Merging(Several):
    """Each element is one of an input's."""

    @cached_property
    def spec(self) -> Spec | None:
        first, *others = [part.spec for part in self.parts if part.length != 0] or [
            self.parts[0].spec
        ]
        return first if all(spec == first for spec in others) else None

    @cached_property
    def weight(self) -> float | None:
        return max(part.weight or 0 for part in self.parts) or None

    def inward(self, destination: Destination) -> Destination:
        return destination

    def finish(self, request: Request, answers: Answers) -> Block:
        block = super().finish(request, answers)
        # Unlike columns batch as Python values where they meet. So they do everywhere.
        return Objects(block.elements()) if self._unlike else block

    @cached_property
    def _unlike(self) -> bool:
        return self.spec is None and any(part.spec is not None for part in self.parts)

    def narrowed(self, names: Collection[Any]) -> Stage:
        return self.over([part.narrowed(names) for part in self.parts])


class Concat(Merging):
    @property
    def call(self) -> str:
        return f"concat({len(self.parts):,} parts)"

    @cached_property
    def length(self) -> int | None:
        return sum(part.length or 0 for part in self.parts) if self.known else None

    @cached_property
    def layout(self) -> Layout | None:
        if not any(part.layout for part in self.parts):
            return None
        return end_to_end([part.layout or _even_layout(part) for part in self.parts if part.length])

    @cached_property
    def _table(self) -> tuple[list[Stage], Indices]:
        parts = coalesced(self.parts)
        return parts, offsets_of(np.array([part.length for part in parts]))

    def plan(self, request: Request) -> list[Request]:
        parts, starts = self._table
        owners = np.searchsorted(starts, request.positions, side="right") - 1
        within = request.positions - starts[owners]
        return [request.to(parts[owner], within[at], at) for owner, at in groups_of(owners)]


def _even_layout(stage: Stage) -> Layout:
    length = stage.length or 0
    bounds = np.append(np.arange(0, length, max(4096, length >> 16)), length)
    return Layout(bounds, int(length * (stage.weight or _ASSUMED_WEIGHT)))


class Zip(Several):
    keys: tuple[Any, ...]
    kind: type

    @property
    def call(self) -> str:
        return f"zip({', '.join(map(str, self.keys))})"

    @cached_property
    def length(self) -> int | None:
        lengths = {
            key: FOREVER if Trait.ENDLESS in part.traits else part.length
            for key, part in zip(self.keys, self.parts, strict=True)
            if part.length is not None
        }
        if len(set(lengths.values())) > 1:
            shown = {key: "endless" if n == FOREVER else n for key, n in lengths.items()}
            raise UsageError(
                f"zip needs equal lengths, but they are {shown}. Use take to cut them."
            )
        return min(part.length or 0 for part in self.parts) if self.known else None

    @cached_property
    def spec(self) -> Spec | None:
        specs = [part.spec for part in self.parts if part.spec is not None]
        if len(specs) < len(self.parts):
            return None
        return dict(zip(self.keys, specs, strict=True)) if self.kind is dict else tuple(specs)

    @cached_property
    def layout(self) -> Layout | None:
        """The runs of the input that has the longest, which is the hardest to jump about in."""
        layouts = [part.layout for part in self.parts if part.layout]
        if not layouts:
            return None
        return Layout(
            min((layout.bounds for layout in layouts), key=len),
            sum(layout.nbytes for layout in layouts),
            sum(layout.chunk_bytes for layout in layouts),
        )

    @cached_property
    def weight(self) -> float | None:
        return sum(part.weight or 0 for part in self.parts) or None

    def plan(self, request: Request) -> list[Request]:
        return [request.to(part, request.positions) for part in self.parts]

    def finish(self, request: Request, answers: Answers) -> Block:
        return self.side_by_side([block for _, block in answers])

    def side_by_side(self, blocks: Sequence[Block]) -> Block:
        return Struct(dict(zip(self.keys, blocks, strict=True)), len(blocks[0]), self.kind)


class Mix(Merging):
    interleave: Interleave
    limit: int | None

    @property
    def call(self) -> str:
        return f"mix({list(self.interleave.weights)}, length={self.limit})"

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.call, self.interleave.lanes

    @cached_property
    def traits(self) -> Trait:
        traits = super().traits | Trait.REPEATED
        return traits | Trait.ENDLESS if self.limit is None else traits & ~Trait.ENDLESS

    @cached_property
    def length(self) -> int | None:
        return (FOREVER if self.limit is None else self.limit) if self.known else None

    def plan(self, request: Request) -> list[Request]:
        return [
            inner
            for source, places, positions in self.interleave(request.positions)
            for inner in cycled(request, self.parts[source], positions, places, self.limit)
        ]
