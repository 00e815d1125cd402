"""The stage that batches elements of similar length together."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardstream.blocks.axes import AxisPadding
from shardstream.blocks.columns import Block, Indices, Lists, Objects
from shardstream.blocks.padding import Padding
from shardstream.blocks.spec import Path, Spec
from shardstream.errors import ElementError
from shardstream.order.arithmetic import key_of, permutation
from shardstream.stages.base import Epoch, StageFlag
from shardstream.stages.batching import ToLongest, stacked
from shardstream.stages.chain import OneToMany, Piece, regrouped
from shardstream.stages.periods import has_passes, pass_starts


class _Measured(NamedTuple):
    """The padded sizes of some elements' `by` fields."""

    lengths: Indices
    """What to sort each element by: its largest field's length, or product of lengths."""
    shapes: dict[Path, Indices]
    """For each field with several padded axes, every element's length along each."""


class BucketBatch(OneToMany):
    """`ds.bucket_batch`: sorts each chunk by length, cuts it into batches, and shuffles those."""

    by: list[Any] | None
    size: int | None
    max_tokens: int | None
    to_longest: ToLongest
    required_chunk_size: int
    """The user's `chunk=`."""
    separates_passes: bool = True
    """False gives the order of state version 1, which sorted a repeat's passes together."""

    own_flags = StageFlag(0)

    @cached_property
    def by_pass(self) -> bool:
        """Whether each pass of a repeat is sorted apart, so that copies do not meet."""
        return self.separates_passes and has_passes(self.chain.base)

    @property
    def call(self) -> str:
        return f"bucket_batch({self.by}, size={self.size}, max_tokens={self.max_tokens})"

    @property
    def order_key(self) -> tuple[Any, ...]:
        padding = self.to_longest.multiple_of, self.to_longest.max_length
        by_pass = ("by pass",) if self.by_pass else ()
        along = self.to_longest.padding
        axis = (along.axis,) if isinstance(along, AxisPadding) else ()
        return self.call, self.required_chunk_size, *padding, *by_pass, *axis

    @cached_property
    def spec(self) -> Spec | None:
        return stacked(self.to_longest.spec(self.input.spec), None)

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        for piece in self._groups(pieces):
            parts = [part for part, _ in self.apply_to_columns(self._measured, piece, epoch)]
            buckets = list(self._buckets(parts))
            order = permutation(len(buckets), key_of("bucket_batch", piece.base_positions[0]))
            batches = [self.to_longest.batch(piece.block.take(buckets[k])) for k in order]
            yield Piece(Objects(batches), np.full(len(batches), piece.base_positions[0]))

    def _groups(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Yields the elements that are sorted together: a chunk, or each pass within it."""
        base = self.chain.base
        for piece in regrouped(pieces):
            if not self.by_pass or base.length is None:  # The engine cuts a stream's chunks.
                yield piece
                continue
            starts = pass_starts(base, piece.base_positions).tolist()
            cuts = [0, *starts, len(piece.block)]
            yield from (piece.slice(start, stop) for start, stop in pairwise(cuts))

    def _measured(self, block: Block) -> _Measured:
        """The elements' sizes once padded. Raises if one would not fit in a batch by itself."""
        padding = self.to_longest.padding
        padded = {
            path: self.to_longest.length(path, padding.sizes(rows))
            for path, rows in sorted_by(block, self.by, padding).items()
        }
        shapes = {path: sizes for path, sizes in padded.items() if sizes.ndim > 1}
        lengths = np.max([n.prod(axis=1) if n.ndim > 1 else n for n in padded.values()], axis=0)
        if self.max_tokens and lengths.max() > self.max_tokens:
            raise ElementError(too_long(lengths.max(), self.max_tokens))
        return _Measured(lengths, shapes)

    def _buckets(self, parts: list[_Measured]) -> Iterator[Indices]:
        """Yields each batch's rows, longest first, as many as `size` and `max_tokens` allow."""
        lengths, tables = np.concatenate([part.lengths for part in parts]), _shape_tables(parts)
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            rows = self.size or len(order)
            if self.max_tokens:
                rows = min(rows, self.max_tokens // max(lengths[order[0]], 1))
                for shapes in tables:  # A later row may be the longest along one of the axes.
                    areas = np.maximum.accumulate(shapes[order[:rows]]).prod(axis=1)
                    rows = int((areas * np.arange(1, len(areas) + 1) <= self.max_tokens).sum())
            yield order[:rows]
            order = order[rows:]


def _shape_tables(parts: list[_Measured]) -> list[Indices]:
    """Each field's `shapes` over all the parts, with zeros for the elements that lack it."""
    widths = {path: shapes.shape[1] for part in parts for path, shapes in part.shapes.items()}
    return [
        np.concatenate(
            [
                part.shapes.get(path, np.zeros((len(part.lengths), width), np.int64))
                for part in parts
            ]
        )
        for path, width in widths.items()
    ]


def sorted_by(block: Block, by: list[Any] | None, padding: Padding) -> dict[Path, Lists]:
    """The sequences whose lengths decide which elements share a batch."""
    if not (chosen := padding.chosen(block, by)):
        raise ElementError("bucket_batch found no sequence of numbers to sort by.")
    return chosen


def too_long(length: int, max_tokens: int) -> str:
    """The error message for a sequence that fits in no batch."""
    return (
        f"A sequence of padded length {length} is past max_tokens={max_tokens} by itself. Raise "
        "that, cut with max_length=, or filter it out."
    )
