"""`bucket_batch(lengths=)`: batches of similar lengths that are planned before anything is read."""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Block, Indices, Objects, offsets_of, ranges
from shardstream.blocks.spec import Spec
from shardstream.blocks.structure import in_parts
from shardstream.errors import ElementError, UnknownFieldError, UsageError
from shardstream.order.arithmetic import key_of, permutation
from shardstream.order.bands import Bands
from shardstream.order.lanes import Layout
from shardstream.stages.base import Answers, Epoch, Request, Stage, StageFlag, Unary
from shardstream.stages.batching import ToLongest, stacked
from shardstream.stages.bucketing import sorted_by, too_long
from shardstream.stages.lengths import exact_length
from shardstream.stages.ordering import Shuffle


class PlannedBuckets(Unary):
    """Batches of the elements of a `Shuffle`, whose own input has the given `lengths`.

    `order/bands.py` says how they are chosen. A batch's members come close together in the shuffled
    order, so a large corpus is read much as the shuffle alone would read it.
    """

    input: Shuffle
    by: list[Any] | None
    size: int | None
    max_tokens: int | None
    to_longest: ToLongest
    lengths: Indices
    windows: int
    """Those of the shuffle as it was made. Pinning can resize them, but must keep the length."""

    @property
    def call(self) -> str:
        limits = f"size={self.size}, max_tokens={self.max_tokens}"
        return f"bucket_batch({self.by}, {limits}, lengths=...)"

    @property
    def order_key(self) -> tuple[Any, ...]:
        return "planned buckets", *map(_core.crc32c, self._bands)

    @cached_property
    def length(self) -> int | None:
        return len(self._bands.batch_sizes)

    @cached_property
    def spec(self) -> Spec | None:
        return stacked(self.to_longest.spec(self.input.spec), None)

    @cached_property
    def layout(self) -> Layout | None:
        layout = self.input.layout
        return layout and layout.with_bounds(np.array([0, self.length]))

    @cached_property
    def element_bytes(self) -> float | None:
        each = self.input.element_bytes
        return each and each * len(self.lengths) / (self.length or 1)

    def plan(self, request: Request) -> list[Request]:
        members, order = self._epoch_plan(request.epoch)
        batches = order[request.positions]
        at = ranges(self._bounds[batches], self._bands.batch_sizes[batches])
        return [request.to(self.input, members[at])]

    def finish(self, request: Request, answers: Answers) -> Block:
        """Pads each batch, once its elements have proved to be as long as `lengths` says."""
        (asked, block), (_, order) = answers[0], self._epoch_plan(request.epoch)
        offsets = offsets_of(self._bands.batch_sizes[order[request.positions]])
        indices, batches = self._unshuffled(asked.positions, asked.epoch), []
        for start, stop in pairwise(offsets.tolist()):
            rows = block.slice(start, stop)
            try:
                self._check_lengths(rows, indices[start:stop])
                batches.append(self.to_longest.batch(rows, request.destination.allocate))
            except (ElementError, UnknownFieldError):
                self._blame(rows, indices[start:stop], asked.epoch)
                raise
        return Objects(batches)

    def _check_lengths(self, block: Block, indices: Indices) -> None:
        """Raises unless the elements are as long as `lengths` says at these `indices`."""

        def longest(part: Block) -> Indices:
            chosen = sorted_by(part, self.by, self.to_longest.padding)
            sizes = list(map(self.to_longest.padding.sizes, chosen.values()))
            if any(size.ndim > 1 for size in sizes):
                raise ElementError(
                    "lengths= has one number for each element, so the field to sort by can be "
                    "padded along only one axis. Sort by another field, or leave lengths= out."
                )
            found: Indices = np.max(sizes, axis=0)
            return found

        found = np.concatenate(in_parts(longest, block))
        if len(wrong := np.flatnonzero(found != self.lengths[indices])):
            index = indices[wrong[0]]
            raise ElementError(
                f"lengths[{index}] is {self.lengths[index]}, but that element has length "
                f"{found[wrong[0]]}. Measure the lengths on the dataset that bucket_batch is "
                "called on, along the axis that it pads."
            )

    def _blame(self, block: Block, indices: Indices, epoch: Epoch) -> None:
        """Raises the error of the first element that fails by itself, if any, naming its record."""
        for row, index in enumerate(indices.tolist()):
            try:
                self._check_lengths(block.slice(row, row + 1), indices[row : row + 1])
                self.to_longest.batch(block.slice(row, row + 1))
            except (ElementError, UnknownFieldError) as error:
                error.add_note(f"In {self.call}, on {self.input.input.locate(index, epoch)}.")
                raise error from None

    @cached_property
    def _bands(self) -> Bands:
        padded = self.to_longest.rounded(self.lengths, self._max_length)
        if self.max_tokens and padded.max(initial=0) > self.max_tokens:
            raise UsageError(
                f"{too_long(padded.max(), self.max_tokens)} It is lengths[{padded.argmax()}]."
            )
        return Bands.of(padded, self.size, self.max_tokens, self.windows)

    @property
    def _max_length(self) -> int | None:
        """A length past which none of the `by` fields goes once it is cut, if there is one."""
        limits = self.to_longest.max_length
        if not isinstance(limits, Mapping):
            return None if limits is None else int(np.max(limits))
        if not self.by or any(name not in limits for name in self.by):
            return None
        within = tuple(f"{name}." for name in self.by)
        return max(int(np.max(n)) for name, n in limits.items() if f"{name}.".startswith(within))

    @cached_property
    def _bounds(self) -> Indices:
        return offsets_of(self._bands.batch_sizes)

    def _unshuffled(self, positions: Indices, epoch: Epoch) -> Indices:
        """The indices into `lengths` of the elements at these positions of the shuffle."""
        return self.input.plan(Request(self.input, positions, epoch))[0].positions

    def _epoch_plan(self, epoch: Epoch) -> tuple[Indices, Indices]:
        """The input's positions batch by batch, and the order in which those batches come."""
        key = self.input.key(epoch)
        if (known := self._plans.get(key)) is not None:
            return known
        members = self._bands.members(self._unshuffled(np.arange(len(self.lengths)), epoch))
        if self.input.lanes:  # A batch comes as soon as the shuffle has given all its members.
            order = np.argsort(members[self._bounds[1:] - 1])
        else:
            order = permutation(self.length or 0, key_of(key, "batches"))
        # At most two epochs are read at once. Other threads may be using the dict, so it is
        # replaced and not changed.
        self._plans = dict([*list(self._plans.items())[-1:], (key, (members, order))])
        return members, order

    @cached_property
    def _plans(self) -> dict[int, tuple[Indices, Indices]]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plans"}


def planned_buckets(
    shuffle: Stage,
    by: list[Any] | None,
    size: int | None,
    max_tokens: int | None,
    to_longest: ToLongest,
    lengths: Indices,
) -> PlannedBuckets:
    """Plans the batches of the elements of `shuffle`, with bands that suit its windows."""
    assert isinstance(shuffle, Shuffle)
    lanes = shuffle.lanes
    windows = -(-lanes.layout.length // (lanes.count * lanes.window)) if lanes else 1
    stage = PlannedBuckets(shuffle, by, size, max_tokens, to_longest, lengths, windows)
    _ = stage.length  # Working it out raises for a length that is past `max_tokens`.
    return stage


def checked_lengths(lengths: Any, stage: Stage) -> Indices:
    """A copy of the user's `lengths`. Raises unless they can be those of the stage's elements."""
    count, array = exact_length(stage, "bucket_batch(lengths=)"), np.asarray(lengths)
    if StageFlag.RESHUFFLED in stage.flags:
        raise UsageError(
            "lengths= cannot follow elements whose order changes in each epoch. Leave out the "
            "shuffle before bucket_batch, which shuffles them itself. After sample, leave out "
            "lengths=."
        )
    if array.shape != (count,):
        raise UsageError(
            f"lengths= needs one number for each of the {count:,} elements, but its shape is "
            f"{array.shape}."
        )
    with np.errstate(invalid="ignore"):
        whole = array.astype(np.int64) if array.dtype.kind in "iuf" else None
    if whole is None or (whole != array).any() or (whole < 0).any():
        raise UsageError(
            "lengths= must be whole numbers from 0, such as counts of tokens or samples, and not "
            "seconds."
        )
    return whole
