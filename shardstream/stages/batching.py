"""Stages that make one element, a batch, of several."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardstream.blocks.batching import Batcher
from shardstream.blocks.choosing import check_names, chosen_sequences, setting
from shardstream.blocks.columns import (
    Allocate,
    Block,
    Dense,
    Indices,
    Lists,
    Objects,
    offsets_of,
    ranges,
)
from shardstream.blocks.joining import scatter
from shardstream.blocks.padding import Padding
from shardstream.blocks.spec import Field, Path, Spec, map_fields
from shardstream.blocks.structure import in_parts, leaves, unmixed
from shardstream.errors import ElementError
from shardstream.order.arithmetic import key_of, permutation
from shardstream.order.lanes import Layout
from shardstream.stages.base import Answers, Epoch, Request, Stage, Unary
from shardstream.stages.local import Expansion, Piece, regrouped


@dataclass(frozen=True)
class ToLongest:
    """Makes a batch whose sequences are padded to the longest of each field."""

    padding: Padding
    multiple_of: int = 1
    max_length: int | Mapping[Any, int] | None = None

    def length(self, path: Path, longest: Any) -> Any:
        rounded = -(-longest // self.multiple_of) * self.multiple_of
        limit = setting(self.max_length, path)
        return rounded if limit is None else np.minimum(rounded, limit)

    def batch(self, block: Block, allocate: Allocate = np.empty) -> Any:
        blocks, places = unmixed(block)
        parts = [
            found
            for alike in blocks
            for found in in_parts(lambda part: (part, chosen_sequences(part, None)), alike)
        ]
        paths = dict.fromkeys(path for part, _ in parts for path, _ in leaves(part))
        check_names(paths, self.max_length, *self.padding.options)
        if len(parts) > 1:
            _settle_empty_lists(parts)
        longest: dict[Path, int] = {}
        for _, chosen in parts:
            for path, rows in chosen.items():
                longest[path] = max(longest.get(path, 0), rows.lengths.max())
        padded = []
        for part, chosen in parts:
            targets = {p: (rows, int(self.length(p, longest[p]))) for p, rows in chosen.items()}
            padded.append(self.padding.pad(part, targets, allocate=allocate) if chosen else part)
        return Batcher(allocate=allocate).batch(scatter(padded, places))

    def spec(self, spec: Spec | None) -> Spec | None:
        def length(path: Path, field: Field) -> int | None:
            return None if field.shape[0] is None else int(self.length(path, field.shape[0]))

        return spec and self.padding.spec(spec, None, length)


def _settle_empty_lists(parts: list[tuple[Block, dict[Path, Lists]]]) -> None:
    """An empty list has no type of its own. It takes the rest's, and is padded if they are."""
    models: dict[Path, Block | None] = {}
    for part, chosen in parts:
        for path, _ in leaves(part):
            if path not in chosen:
                models.setdefault(path, None)
            elif not _is_blank(chosen[path]):
                models[path] = chosen[path].items.slice(0, 0)
    for _, chosen in parts:
        for path in [path for path, rows in chosen.items() if _is_blank(rows) and path in models]:
            offsets = chosen.pop(path).offsets
            if (model := models[path]) is not None:
                chosen[path] = Lists(model, offsets)


def _is_blank(rows: Lists) -> bool:
    return isinstance(rows.items, Dense) and rows.items.native and not len(rows.items)


def stacked(spec: Spec | None, rows: int | None) -> Spec | None:
    return spec and map_fields(
        lambda _, field: Field(field.dtype, (rows, *field.shape), field.nullable), spec
    )


class Batch(Unary):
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
        layout = self.input.layout
        return layout and layout.moved(np.minimum(-(-layout.bounds // self.size), self.length or 0))

    @cached_property
    def weight(self) -> float | None:
        return self.input.weight and self.input.weight * self.size

    def narrowed(self, names: Collection[Any]) -> Stage:
        return self if self.to_longest else self.but(input=self.input.narrowed(names))

    def plan(self, request: Request) -> list[Request]:
        starts = request.positions * self.size
        return [request.to(self.input, ranges(starts, self._sizes(request)))]

    def finish(self, request: Request, answers: Answers) -> Block:
        return self.batches(
            answers[0][1], offsets_of(self._sizes(request)), request.destination.allocate
        )

    def batches(self, block: Block, offsets: Indices, allocate: Allocate = np.empty) -> Block:
        if self.to_longest is None:
            return Batcher(self.ragged, allocate).batches(block, offsets)
        spans = pairwise(offsets.tolist())
        return Objects([self.to_longest.batch(block.slice(*span), allocate) for span in spans])

    def _sizes(self, request: Request) -> Indices:
        return np.minimum((self.input.length or 0) - request.positions * self.size, self.size)


class BucketBatch(Expansion):
    """Sorts each chunk by length, cuts it into batches, and gives those in a mixed order."""

    by: list[Any] | None
    size: int | None
    max_tokens: int | None
    to_longest: ToLongest
    chunk: int

    @property
    def call(self) -> str:
        return f"bucket_batch({self.by}, size={self.size}, max_tokens={self.max_tokens})"

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.call, self.chunk, self.to_longest.multiple_of, self.to_longest.max_length

    @property
    def group(self) -> int:
        return self.chunk

    @cached_property
    def spec(self) -> Spec | None:
        return stacked(self.to_longest.spec(self.input.spec), None)

    def flow(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        for piece in regrouped(pieces):
            parts = self.by_columns(self._padded_lengths, piece, epoch)
            buckets = list(self._buckets(np.concatenate([lengths for lengths, _ in parts])))
            order = permutation(len(buckets), key_of("bucket_batch", piece.origins[0]))
            batches = [self.to_longest.batch(piece.block.take(buckets[k])) for k in order]
            yield Piece(Objects(batches), np.full(len(batches), piece.origins[0]))

    def _padded_lengths(self, block: Block) -> Indices:
        check_names((path for path, _ in leaves(block)), self.by)
        chosen = chosen_sequences(block, self.by)
        if not chosen:
            raise ElementError("bucket_batch found no sequence of numbers to sort by.")
        padded = [self.to_longest.length(path, rows.lengths) for path, rows in chosen.items()]
        lengths: Indices = np.max(padded, axis=0)
        if self.max_tokens and lengths.max() > self.max_tokens:
            raise ElementError(
                f"A sequence of padded length {lengths.max()} is past max_tokens={self.max_tokens} "
                "by itself. Raise that, cut with max_length=, or filter it out."
            )
        return lengths

    def _buckets(self, lengths: Indices) -> Iterator[Indices]:
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            rows = self.size or len(order)
            if self.max_tokens:
                rows = min(rows, self.max_tokens // max(lengths[order[0]], 1))
            yield order[:rows]
            order = order[rows:]
