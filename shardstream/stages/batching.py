"""`batch` and `padded_batch`: stages that stack several elements into one, a batch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardstream.blocks.columns import Allocate, Block, Indices, Objects, offsets_of, ranges
from shardstream.blocks.concatenate import scatter
from shardstream.blocks.field_options import check_names, option_for
from shardstream.blocks.padding import Length, Padding, per_axis, type_empty_lists
from shardstream.blocks.spec import Field, Path, Spec, map_fields
from shardstream.blocks.stacking import stack_batch, stack_batches
from shardstream.blocks.structure import in_parts, leaves, unmixed
from shardstream.errors import ElementError
from shardstream.order.lanes import Layout
from shardstream.stages.base import Answers, Request, Stage, Unary
from shardstream.stages.sequence_checks import SequenceChecks

_KEEP_SIZE = "To keep its size, or to say that it is a sequence, give max_length={{{}: size, ...}}."


@dataclass(frozen=True)
class ToLongest:
    """The settings for padding a batch to its longest sequences, and the code that does it.

    `padded_batch` and `bucket_batch` share it.
    """

    padding: Padding
    multiple_of: int = 1
    max_length: Length | Mapping[Any, Length] | None = None
    truncate: str | bool | None = None
    checks: SequenceChecks = field(kw_only=True, compare=False, repr=False)
    """Left out of comparisons, because it only gives warnings and does not change a batch."""

    def length(self, path: Path, longest: Any) -> Any:
        """The padded length of a field, given its longest sequence or an array of such lengths.

        It warns or raises, as `truncate` says, if `max_length` would cut a sequence.
        """
        limit = option_for(self.max_length, path)
        if limit is not None and not self.truncate:
            self.checks.check_truncation(path, longest, limit, self.truncate)
        return self.rounded(longest, limit)

    def rounded(self, longest: Any, limit: Length | None) -> Any:
        """Lengths as they are once rounded up to `multiple_of`, and cut to `limit`."""
        rounded = -(-longest // self.multiple_of) * self.multiple_of
        return rounded if limit is None else np.minimum(rounded, limit)

    def batch(self, block: Block, allocate: Allocate = np.empty) -> Any:
        """Makes one padded batch of all the block's elements, which may differ in structure."""
        blocks, row_numbers = unmixed(block)
        parts = [
            found
            for alike in blocks
            for found in in_parts(lambda part: (part, self.padding.chosen(part, None)), alike)
        ]
        paths = dict.fromkeys(path for part, _ in parts for path, _ in leaves(part))
        check_names(paths, self.max_length, *self.padding.options)
        if len(parts) > 1:
            type_empty_lists(parts)
        longest: dict[Path, Any] = {}
        for _, chosen in parts:
            for path, rows in chosen.items():
                most = self.padding.sizes(rows).max(axis=0)
                longest[path] = np.maximum(longest[path], most) if path in longest else most
        lengths = {path: self.length(path, most).tolist() for path, most in longest.items()}
        lengths = {path: n if isinstance(n, int) else tuple(n) for path, n in lengths.items()}
        padded, cut_left = [], self.truncate == "left"
        for part, chosen in parts:
            targets = {path: (rows, lengths[path]) for path, rows in chosen.items()}
            self.checks.check_irregular(part, chosen, "pad", self.padding.mask_paths(chosen))
            self.checks.check_padding(targets, self.padding, self.max_length, _KEEP_SIZE)
            padded.append(self.padding.pad(part, targets, cut_left, allocate) if chosen else part)
        return stack_batch(scatter(padded, row_numbers), allocate=allocate)

    def spec(self, spec: Spec | None) -> Spec | None:
        """The spec of an element after it is padded, and before it is stacked."""

        def length(path: Path, number: int, size: int | None) -> int | None:
            limit = per_axis(option_for(self.max_length, path), number + 1)[number]
            return None if size is None else int(self.rounded(size, limit))

        return spec and self.padding.spec(spec, None, length)


def stacked(spec: Spec | None, rows: int | None) -> Spec | None:
    """The spec of a batch of `rows` such elements. None stands for a number that varies."""
    return spec and map_fields(
        lambda _, old: Field(old.dtype, (rows, *old.shape), old.nullable), spec
    )


class Batch(Unary):
    """`ds.batch` or, with `to_longest`, `ds.padded_batch`.

    Batch `k` holds the input's positions from `k * size` on. If the input has no length, the engine
    groups its elements and calls `batches`.
    """

    size: int
    drop_last: bool
    ragged: bool = False
    to_longest: ToLongest | None = None

    @property
    def call(self) -> str:
        name = "padded_batch" if self.to_longest else "batch"
        return f"{name}({self.size}{', drop_last=True' if self.drop_last else ''})"

    @cached_property
    def length(self) -> int | None:
        count = self.input.length
        return count and (count // self.size if self.drop_last else -(-count // self.size))

    @cached_property
    def spec(self) -> Spec | None:
        count, spec = self.input.length, self.input.spec
        full = self.drop_last or (count is not None and count % self.size == 0)
        return stacked(
            self.to_longest.spec(spec) if self.to_longest else spec, self.size if full else None
        )

    @cached_property
    def layout(self) -> Layout | None:
        layout, length = self.input.layout, self.length or 0
        return layout and layout.with_bounds(np.minimum(-(-layout.bounds // self.size), length))

    @cached_property
    def element_bytes(self) -> float | None:
        return self.input.element_bytes and self.input.element_bytes * self.size

    def with_fields(self, names: Collection[Any]) -> Stage:
        return self if self.to_longest else self.replace(input=self.input.with_fields(names))

    def plan(self, request: Request) -> list[Request]:
        starts = request.positions * self.size
        return [request.to(self.input, ranges(starts, self._sizes(request)))]

    def finish(self, request: Request, answers: Answers) -> Block:
        (asked, block), offsets = answers[0], offsets_of(self._sizes(request))
        try:
            return self.batches(block, offsets, request.destination.allocate)
        except ElementError as error:
            if (row := self._first_refused(block)) is not None:
                where = self.input.locate(int(asked.positions[row]), asked.epoch)
                error.add_note(f"In {self.call}, on {where}.")
            raise

    def _first_refused(self, block: Block) -> int | None:
        """The row of the first element that cannot be padded even in a batch of its own, if any."""
        for row in range(len(block) if self.to_longest else 0):
            try:
                self.batches(block.slice(row, row + 1), np.array([0, 1]))
            except ElementError:
                return row
        return None

    def batches(self, block: Block, offsets: Indices, allocate: Allocate = np.empty) -> Block:
        """A block of batches, each made of the rows between two consecutive `offsets`."""
        if self.to_longest is None:
            return stack_batches(block, offsets, self.ragged, allocate)
        spans = pairwise(offsets.tolist())
        return Objects([self.to_longest.batch(block.slice(*span), allocate) for span in spans])

    def _sizes(self, request: Request) -> Indices:
        """The number of elements in each requested batch. Only the dataset's last can be short."""
        return np.minimum((self.input.length or 0) - request.positions * self.size, self.size)
