"""`ds.sliding`: windows of consecutive elements, each stacked into one element."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Block, Dense, Indices, offsets_of, ranges
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.ownership import copy_objects
from shardstream.blocks.spec import Path, Spec
from shardstream.blocks.stacking import stack_batches
from shardstream.blocks.structure import map_leaves
from shardstream.errors import ElementError
from shardstream.order.lanes import Layout
from shardstream.stages.base import Answers, Request, Stage, StageFlag, Unary
from shardstream.stages.batching import stacked


class Sliding(Unary):
    """Windows of `size` elements that begin `step` apart, within each series of the input.

    Series `k` is the input's positions from `bounds[k]` up to `bounds[k + 1]`.
    """

    size: int
    step: int
    bounds: Indices

    @property
    def call(self) -> str:
        return f"sliding({self.size}, step={self.step})"

    @property
    def order_key(self) -> tuple[Any, ...]:
        return "sliding", self.size, self.step, _core.crc32c(self.bounds)

    @property
    def own_flags(self) -> StageFlag:
        return StageFlag.MULTIPLIED if self.step < self.size else StageFlag(0)

    @cached_property
    def offsets(self) -> Indices:
        """The position of each series' first window, and then the number of windows."""
        return offsets_of(np.maximum((np.diff(self.bounds) - self.size) // self.step + 1, 0))

    @cached_property
    def length(self) -> int | None:
        return int(self.offsets[-1])

    @cached_property
    def spec(self) -> Spec | None:
        return stacked(self.input.spec, self.size)

    @cached_property
    def layout(self) -> Layout | None:
        """The input's runs, each with the windows that begin in it."""
        if not (layout := self.input.layout) or not self.length:
            return None
        series = self.bounds[:-1].searchsorted(layout.bounds, "right") - 1
        begun = -(-(layout.bounds - self.bounds[series]) // self.step)
        offsets = self.offsets
        return layout.with_bounds(np.minimum(offsets[series] + begun, offsets[series + 1]))

    @cached_property
    def element_bytes(self) -> float | None:
        return self.input.element_bytes and self.input.element_bytes * self.size

    def with_fields(self, names: Collection[Any]) -> Stage:
        return self.replace(input=self.input.with_fields(names))

    def input_destination(self, destination: Destination) -> Destination:
        return ANYWHERE

    def plan(self, request: Request) -> list[Request]:
        """Asks for each element once and in order, however many of the windows hold it."""
        starts = np.sort(self._starts(request))
        fresh = np.minimum(np.diff(starts, prepend=-self.size), self.size)
        return [request.to(self.input, ranges(starts + self.size - fresh, fresh))]

    def finish(self, request: Request, answers: Answers) -> Block:
        """Copies each window's elements out of those that were read, and stacks them."""
        (asked, block), count = answers[0], len(request.positions)
        firsts = asked.positions.searchsorted(self._starts(request))
        rows = copy_objects(block.take((firsts[:, None] + np.arange(self.size)).ravel()))

        def stack(path: Path, column: Block) -> Block:
            if isinstance(column, Dense) and column.array.dtype.kind not in "SU":
                return Dense(column.array.reshape(count, self.size, *column.array.shape[1:]))
            return stack_batches(column, np.arange(count + 1) * self.size, path=path)

        try:
            return map_leaves(stack, rows, count)
        except ElementError as error:
            error.add_note(f"In {self.call}, which stacks as batch does. Pad before it.")
            raise

    def members(self, request: Request) -> Request:
        """A request for each window's elements in turn, with the repeats that `plan` leaves out."""
        starts = self._starts(request)
        return request.to(self.input, (starts[:, None] + np.arange(self.size)).ravel())

    def _starts(self, request: Request) -> Indices:
        """The input's position at which each requested window begins."""
        series = self.offsets.searchsorted(request.positions, "right") - 1
        return self.bounds[series] + (request.positions - self.offsets[series]) * self.step
