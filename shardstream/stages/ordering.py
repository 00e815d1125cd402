"""Stages that choose, reorder or repeat their input by arithmetic on positions."""

from functools import cached_property
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Indices
from shardstream.order.arithmetic import groups_of, key_of
from shardstream.order.lanes import Lanes, Layout, end_to_end, shuffled
from shardstream.order.selections import Selection, Span
from shardstream.stages.base import FOREVER, Epoch, Reordering, Request, Stage, Trait

_MOST_RUNS = 1 << 24


class Shuffle(Reordering):
    seed: int
    reshuffle: bool
    local: bool

    @property
    def call(self) -> str:
        return f"shuffle(seed={self.seed}{'' if self.reshuffle else ', reshuffle=False'})"

    @property
    def settings(self) -> tuple[Any, ...]:
        if self.lanes is None:
            return "shuffle", self.seed, self.reshuffle
        runs = _core.crc32c(np.ascontiguousarray(self.lanes.layout.bounds))
        return "shuffle", self.seed, self.reshuffle, self.lanes.count, self.lanes.window, runs

    @cached_property
    def length(self) -> int | None:
        return self.input.length

    @cached_property
    def traits(self) -> Trait:
        traits = self.input.traits
        return traits & ~Trait.PINNED | Trait.RESHUFFLED if self.reshuffle else traits

    @cached_property
    def lanes(self) -> Lanes | None:
        return Lanes.over(self.input.layout) if self.local else None

    @cached_property
    def layout(self) -> Layout | None:
        """One run: windows follow one another, and nothing else is near."""
        return self.lanes.layout.moved(np.array([0, self.length])) if self.lanes else None

    def key(self, epoch: Epoch) -> int:
        return key_of("shuffle", self.seed, epoch.order if self.reshuffle else 0)

    def plan(self, request: Request) -> list[Request]:
        key = self.key(request.epoch)
        return [
            request.to(self.input, shuffled(request.positions, self.length or 0, self.lanes, key))
        ]


class Subset(Reordering):
    """Some of the input's positions. Unless it is a shard, it pins the shuffles before it."""

    @property
    def pins(self) -> bool:
        return True

    def pinned(self, epoch: Epoch) -> Epoch:
        return Epoch(0, epoch.draw) if self.pins else epoch

    def chosen(self, positions: Indices) -> Indices:
        raise NotImplementedError

    @cached_property
    def traits(self) -> Trait:
        traits = self.input.traits | self.adds
        if self.pins and Trait.RESHUFFLED in traits:
            traits = traits & ~Trait.RESHUFFLED | Trait.PINNED
        return traits if self.endless else traits & ~Trait.ENDLESS

    @property
    def endless(self) -> bool:
        return False

    def plan(self, request: Request) -> list[Request]:
        inner = request.to(self.input, self.chosen(request.positions))
        return [inner._replace(epoch=self.pinned(request.epoch))]


def _layout_within(layout: Layout | None, selection: Selection) -> Layout | None:
    """Shards are read whole, so a sparse selection costs all the bytes that it ranges over."""
    if layout is None or not selection.count:
        return None
    first, last = selection(np.array([0, selection.count - 1])).tolist()
    # Taken all at once, millions of bounds would need hundreds of megabytes on the way.
    parts = np.array_split(layout.bounds, len(layout.bounds) // 65536 + 1)
    bounds = np.concatenate([selection.below(part) for part in parts])
    return layout.moved(bounds, (last + 1 - first) / selection.total)


class Slice(Subset):
    start: int
    stop: int | None
    step: int = 1
    shard: bool = False

    @property
    def call(self) -> str:
        if self.shard:
            return f"shard(index={self.start}, count={self.step})"
        if self.step == 1 and (self.stop is None or self.start == 0):
            return f"skip({self.start})" if self.stop is None else f"take({self.stop})"
        return f"slice({self.start}, {self.stop}, {self.step})"

    @property
    def pins(self) -> bool:
        return not self.shard

    @property
    def endless(self) -> bool:
        return self.stop is None

    @cached_property
    def length(self) -> int | None:
        total = self.input.length
        return total and len(range(total)[self.start : self.stop : self.step])

    @cached_property
    def layout(self) -> Layout | None:
        span = Span(self.input.length or 0, self.length or 0, self.start, self.step)
        return _layout_within(self.input.layout, span) if self.step > 0 else None

    def chosen(self, positions: Indices) -> Indices:
        return positions * self.step + self.start


class Part(Subset):
    """A part of a split."""

    selection: Selection

    @property
    def call(self) -> str:
        return f"split({self.selection.count:,} of {self.selection.total:,})"

    @property
    def settings(self) -> tuple[Any, ...]:
        return tuple(self.selection.stored().items())

    @cached_property
    def length(self) -> int | None:
        return self.selection.count

    @cached_property
    def layout(self) -> Layout | None:
        return _layout_within(self.input.layout, self.selection)

    def chosen(self, positions: Indices) -> Indices:
        return self.selection(positions)


class Picked(Subset):
    """Positions in any order."""

    indices: Indices

    @property
    def call(self) -> str:
        return f"at({len(self.indices):,} positions)"

    @property
    def settings(self) -> tuple[Any, ...]:
        return "picked", len(self.indices), _core.crc32c(self.indices)

    @cached_property
    def length(self) -> int | None:
        return len(self.indices)

    def chosen(self, positions: Indices) -> Indices:
        return self.indices[positions]


class Repeat(Reordering):
    count: int | None

    @property
    def call(self) -> str:
        return f"repeat({'' if self.count is None else self.count})"

    @property
    def adds(self) -> Trait:
        return Trait.REPEATED | Trait.ENDLESS if self.count is None else Trait.REPEATED

    @cached_property
    def length(self) -> int | None:
        once = self.input.length
        return once and (FOREVER if self.count is None else min(once * self.count, FOREVER))

    @cached_property
    def layout(self) -> Layout | None:
        layout = self.input.layout
        if layout is None or not self.count or self.count * len(layout.bounds) > _MOST_RUNS:
            return None
        return end_to_end([layout] * self.count)

    def plan(self, request: Request) -> list[Request]:
        places = np.arange(len(request.positions))
        return cycled(request, self.input, request.positions, places, self.count)


def pass_epoch(epoch: Epoch, number: int, passes: int | None) -> Epoch:
    """The epoch of one of `passes` over an input. No two of a finite job's are the same."""
    return Epoch(epoch.order * (passes or 1) + number, epoch.draw * (passes or 1) + number)


def cycled(
    request: Request, stage: Stage, positions: Indices, places: Indices, passes: int | None
) -> list[Request]:
    """Requests for positions of a stage that starts its next epoch whenever it runs out."""
    numbers, within = np.divmod(positions, stage.length or 1)
    if not stage.traits & (Trait.RESHUFFLED | Trait.RANDOM | Trait.GENERATED):
        return [request.to(stage, within, places)]
    return [
        request.to(stage, within[at], places[at])._replace(
            epoch=pass_epoch(request.epoch, number, passes)
        )
        for number, at in groups_of(numbers)
    ]
