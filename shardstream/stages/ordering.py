"""Stages that choose, reorder or repeat their input's elements by arithmetic on positions."""

from functools import cache, cached_property
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Indices
from shardstream.order.arithmetic import groups_of, key_of
from shardstream.order.lanes import Lanes, Layout, end_to_end, shuffled
from shardstream.order.selections import Selection, Span, listed
from shardstream.stages.base import FOREVER, Epoch, Reordering, Request, Stage, StageFlag
from shardstream.stages.shared_tables import lanes_over

_MAX_RUNS = 1 << 24
_CHANGING = StageFlag.RESHUFFLED | StageFlag.RANDOM | StageFlag.GENERATED


class Shuffle(Reordering):
    """`ds.shuffle`. If `local`, a large input is shuffled in lanes and windows, to read less.

    `window_bytes` is the size that the user gave as `locality`. `follows_picks` says that a shuffle
    with no such size keeps to the runs behind `ds[mask]` too: see `locality.py`.
    """

    seed: int
    reshuffle: bool
    local: bool
    window_bytes: int | None = None
    follows_picks: bool = False

    @property
    def call(self) -> str:
        return f"shuffle(seed={self.seed}{'' if self.reshuffle else ', reshuffle=False'})"

    @property
    def order_key(self) -> tuple[Any, ...]:
        if self.length is None and (self.window_bytes or self.follows_picks):
            return "shuffle", self.seed, self.reshuffle, self.window_bytes
        if self.lanes is None:
            return "shuffle", self.seed, self.reshuffle
        runs = _core.crc32c(np.ascontiguousarray(self.lanes.layout.bounds))
        return "shuffle", self.seed, self.reshuffle, self.lanes.count, self.lanes.window, runs

    @cached_property
    def length(self) -> int | None:
        return self.input.length

    @cached_property
    def flags(self) -> StageFlag:
        flags = self.input.flags
        return flags & ~StageFlag.PINNED | StageFlag.RESHUFFLED if self.reshuffle else flags

    @cached_property
    def lanes(self) -> Lanes | None:
        """The lanes and windows of the shuffle, or None if it permutes everything at once."""
        return lanes_over(self.laid_out.layout, self.window_bytes) if self.local else None

    @cached_property
    def laid_out(self) -> Stage:
        """A stage with the input's elements, and the layout that the shuffle keeps to."""
        return _with_runs(self.input) if self.window_bytes or self.follows_picks else self.input

    @cached_property
    def layout(self) -> Layout | None:
        """A single run, because a shuffle in lanes is cheap to read only from front to back."""
        return self.lanes.layout.with_bounds(np.array([0, self.length])) if self.lanes else None

    def key(self, epoch: Epoch) -> int:
        """The key that chooses this epoch's permutation."""
        return key_of("shuffle", self.seed, epoch.order if self.reshuffle else 0)

    def plan(self, request: Request) -> list[Request]:
        key = self.key(request.epoch)
        return [
            request.to(self.input, shuffled(request.positions, self.length or 0, self.lanes, key))
        ]


class Subset(Reordering):
    """The base of the stages that keep some of their input's positions: slices, splits and picks.

    A subset pins the shuffles before it, which means that they keep epoch 0's order. Otherwise
    `take(n)` and `skip(n)` would trade elements from epoch to epoch. Only `shard` does not pin.
    """

    @property
    def pins(self) -> bool:
        """Whether the shuffles before this stage keep their first order."""
        return True

    def pinned(self, epoch: Epoch) -> Epoch:
        """The epoch in which to read the input. Random draws still change from epoch to epoch."""
        return Epoch(0, epoch.draw) if self.pins else epoch

    def to_input(self, positions: Indices) -> Indices:
        """The input's position for each of this stage's positions."""
        raise NotImplementedError

    @cached_property
    def flags(self) -> StageFlag:
        flags = self.input.flags | self.own_flags
        if self.pins and StageFlag.RESHUFFLED in flags:
            flags = flags & ~StageFlag.RESHUFFLED | StageFlag.PINNED
        return flags if self.keeps_endless else flags & ~StageFlag.ENDLESS

    @property
    def keeps_endless(self) -> bool:
        """Whether this subset of an endless input is endless too."""
        return False

    def plan(self, request: Request) -> list[Request]:
        inner = request.to(self.input, self.to_input(request.positions))
        return [inner._replace(epoch=self.pinned(request.epoch))]


def _layout_within(layout: Layout | None, selection: Selection) -> Layout | None:
    """The layout of the selected positions.

    Shards are read whole, so a sparse selection costs all the bytes from its first to its last.
    """
    if layout is None or not selection.count:
        return None
    first, last = selection(np.array([0, selection.count - 1])).tolist()
    low, high = layout.bounds.searchsorted([first, last], "right")
    around = layout.bounds[low - 1 : high + 1]
    # Taken all at once, millions of bounds would need hundreds of megabytes on the way.
    parts = np.array_split(around, len(around) // 65536 + 1)
    bounds = np.concatenate([selection.below(part) for part in parts])
    return layout.with_bounds(bounds, (last + 1 - first) / selection.total)


class Slice(Subset):
    """`ds.take`, `ds.skip`, `ds.shard` and `ds[start:stop:step]`."""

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
    def keeps_endless(self) -> bool:
        return self.stop is None

    @cached_property
    def length(self) -> int | None:
        total = self.input.length
        return total and len(range(total)[self.start : self.stop : self.step])

    @cached_property
    def layout(self) -> Layout | None:
        span = Span(self.input.length or 0, self.length or 0, self.start, self.step)
        return _layout_within(self.input.layout, span) if self.step > 0 else None

    def to_input(self, positions: Indices) -> Indices:
        return positions * self.step + self.start


class Part(Subset):
    """One part of a split: the input's positions that are in `selection`, in ascending order."""

    selection: Selection

    @property
    def call(self) -> str:
        return f"split({self.selection.count:,} of {self.selection.total:,})"

    @property
    def order_key(self) -> tuple[Any, ...]:
        return tuple(self.selection.stored().items())

    @cached_property
    def length(self) -> int | None:
        return self.selection.count

    @cached_property
    def layout(self) -> Layout | None:
        return _layout_within(self.input.layout, self.selection)

    def to_input(self, positions: Indices) -> Indices:
        return self.selection(positions)


class Picked(Subset):
    """`ds[positions]` and `ds[mask]`: the input's elements at `indices`, in that order."""

    indices: Indices

    @property
    def call(self) -> str:
        return f"at({len(self.indices):,} positions)"

    @property
    def order_key(self) -> tuple[Any, ...]:
        return "picked", len(self.indices), _core.crc32c(self.indices)

    @cached_property
    def length(self) -> int | None:
        return len(self.indices)

    @cached_property
    def ascends(self) -> bool:
        """Whether the elements stay in the input's order. Some may come several times."""
        return bool((self.indices[1:] >= self.indices[:-1]).all())

    @property
    def own_flags(self) -> StageFlag:
        return StageFlag.PICKED if self.ascends else StageFlag(0)

    def to_input(self, positions: Indices) -> Indices:
        return self.indices[positions]


def _with_runs(root: Stage) -> Stage:
    """The same pipeline, in which each pick that ascends is a `Part`, and so has a layout."""

    @cache
    def rebuilt(stage: Stage) -> Stage:
        if StageFlag.PICKED not in stage.flags or isinstance(stage, Shuffle):
            return stage
        inputs = list(map(rebuilt, stage.inputs))
        if isinstance(stage, Picked) and stage.ascends:
            return Part(inputs[0], listed(stage.input.length or 0, stage.indices))
        return stage.with_inputs(inputs)

    return rebuilt(root)


class Repeat(Reordering):
    """`ds.repeat`: `count` passes over the input, or endless ones if that is None."""

    count: int | None

    @property
    def call(self) -> str:
        return f"repeat({'' if self.count is None else self.count})"

    @property
    def own_flags(self) -> StageFlag:
        return StageFlag.REPEATED | StageFlag.ENDLESS if self.count is None else StageFlag.REPEATED

    @cached_property
    def length(self) -> int | None:
        once = self.input.length
        return once and (FOREVER if self.count is None else min(once * self.count, FOREVER))

    @cached_property
    def layout(self) -> Layout | None:
        layout = self.input.layout
        if layout is None or not self.count or self.count * len(layout.bounds) > _MAX_RUNS:
            return None
        return end_to_end([layout] * self.count)

    def plan(self, request: Request) -> list[Request]:
        output_rows = np.arange(len(request.positions))
        return cycled(request, self.input, request.positions, output_rows, self.count)


def pass_epoch(epoch: Epoch, number: int, passes: int | None) -> Epoch:
    """The input's epoch in pass `number` of `passes`.

    If `passes` is given, no two passes get the same epoch, even in different epochs of the job.
    """
    return Epoch(epoch.order * (passes or 1) + number, epoch.draw * (passes or 1) + number)


def cycled(
    request: Request, stage: Stage, positions: Indices, output_rows: Indices, passes: int | None
) -> list[Request]:
    """Plans a request for an input `stage` that starts its next epoch whenever it runs out.

    `positions` count on through the passes. There is one request for each pass, or just one if
    every pass is the same.
    """
    numbers, within = np.divmod(positions, stage.length or 1)
    if not stage.flags & _CHANGING:
        return [request.to(stage, within, output_rows)]
    one_pass = len(numbers) and (numbers == numbers[0]).all()
    return [
        request.to(stage, within[at], output_rows[at])._replace(
            epoch=pass_epoch(request.epoch, number, passes)
        )
        for number, at in ([(int(numbers[0]), slice(None))] if one_pass else groups_of(numbers))
    ]
