"""`unbatch` and `window`: stages that cut each element into several along its first axis."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, Dense, Indices, Lists, offsets_of
from shardstream.blocks.field_options import (
    check_names,
    chosen_sequences,
    common_lengths,
    is_named,
    not_a_sequence,
    option_for,
)
from shardstream.blocks.ownership import copy_objects
from shardstream.blocks.padding import cast_fill, pad_spans
from shardstream.blocks.spec import Field, Path, Spec, fields_of, label, map_fields
from shardstream.blocks.structure import is_numeric, leaves, map_leaves, sequences
from shardstream.errors import ElementError
from shardstream.stages.base import Epoch
from shardstream.stages.chain import PIECE_BYTES, OneToMany, Piece
from shardstream.stages.sequence_checks import SequenceChecks


def _fixed_length(fields: Iterable[Field]) -> int | None:
    """The length of the fields' first axis, if it is fixed and the same in all of them."""
    lengths = {field.shape[0] if field.shape else None for field in fields}
    return lengths.pop() if len(lengths) == 1 else None


class Unbatch(OneToMany):
    """`ds.unbatch`. If `size` is given, every element's first axis must have that length."""

    size: int | None

    @property
    def call(self) -> str:
        return "unbatch()" if self.size is None else f"unbatch(size={self.size})"

    @cached_property
    def outputs_per_input(self) -> int | None:
        if self.size is not None or self.input.spec is None:
            return self.size
        return _fixed_length(field for _, field in fields_of(self.input.spec))

    @cached_property
    def spec(self) -> Spec | None:
        spec = self.input.spec
        if spec is None or not all(field.shape for _, field in fields_of(spec)):
            return None
        return map_fields(lambda _, old: Field(old.dtype, old.shape[1:], old.nullable), spec)

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        for piece in pieces:
            for (block, counts), positions in self.apply_to_columns(self._split, piece, epoch):
                if len(block):
                    yield Piece(block, np.repeat(positions, counts))

    def _split(self, block: Block) -> tuple[Block, Indices]:
        """A block of all the items along the first axis, and how many came from each element."""
        rows = {}
        for path, leaf in leaves(block):
            if (found := sequences(leaf)) is None:
                raise not_a_sequence(path, leaf, "first axis to unbatch in every field")
            rows[path] = found
        if not rows:
            raise ElementError("An element with no fields cannot be unbatched.")
        counts = common_lengths(rows, "unbatch needs the same first axis in every field.")
        if self.size is not None and (wrong := counts[counts != self.size]).size:
            raise ElementError(f"size={self.size}, but the first axis has length {wrong[0]}.")
        return map_leaves(lambda path, _: rows[path].items, block, int(counts.sum())), counts


class Window(OneToMany):
    """`ds.window`, which cuts sequences into sequence windows of `size`, `step` apart.

    `fields` names those to cut, and the others are repeated. With `keep_tail`, a short last window
    is padded with `value`.
    """

    size: int
    step: int
    fields: list[Any] | None
    keep_tail: bool
    value: Any

    @property
    def call(self) -> str:
        return f"window({self.size}, {self.step}{', last=pad' if self.keep_tail else ''})"

    @cached_property
    def outputs_per_input(self) -> int | None:
        if self.input.spec is None:
            return None
        fields = fields_of(self.input.spec)
        length = _fixed_length(field for path, field in fields if self._cuts(path, field))
        return None if length is None else int(self._counts(np.array([length]))[0])

    @cached_property
    def spec(self) -> Spec | None:
        def cut(path: Path, old: Field) -> Field:
            return Field(old.dtype, (self.size, *old.shape[1:])) if self._cuts(path, old) else old

        if self.input.spec is None:
            return None
        check_names((path for path, _ in fields_of(self.input.spec)), self.fields, self.value)
        return map_fields(cut, self.input.spec)

    def _cuts(self, path: Path, field: Field) -> bool:
        """Whether a field of the input's spec is one of those to cut."""
        if self.fields is not None:
            return is_named(path, self.fields)
        return bool(field.shape) and not field.nullable and field.dtype is not object

    def _counts(self, lengths: Indices) -> Indices:
        """The number of sequence windows that a sequence of each of these lengths gives."""
        spare = lengths - self.size
        if self.keep_tail:
            covering: Indices = -(-np.maximum(spare, 0) // self.step) + 1
            return np.minimum(covering, -(-lengths // self.step), out=covering)
        if spare.min() < 0:
            self._checks.warn(
                f"is leaving out elements that are shorter than {self.size}. last='pad' keeps them."
            )
        return np.maximum(spare // self.step + 1, 0)

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        """Yields the sequence windows in pieces of about `PIECE_BYTES`."""
        for piece in pieces:
            parts = self.apply_to_columns(self._measure, piece, epoch)
            for (block, rows, lengths), positions in parts:
                firsts = offsets_of(self._counts(lengths))
                # Overlaps and repeated fields can make the output far larger than the input.
                repeated = sum(leaf.nbytes for path, leaf in leaves(block) if path not in rows)
                cut = sum(r.items.nbytes // max(len(r.items), 1) for r in rows.values()) * self.size
                at_once = PIECE_BYTES // (cut + repeated // len(block) + 1) + 1
                for first in range(0, firsts[-1], at_once):
                    numbers = np.arange(first, min(first + at_once, firsts[-1]))
                    sources = np.searchsorted(firsts, numbers, side="right") - 1
                    shifts = (numbers - firsts[sources]) * self.step
                    yield Piece(self._windows(block, rows, sources, shifts), positions[sources])

    def _measure(self, block: Block) -> tuple[Block, dict[Path, Lists], Indices]:
        """Checks a block, and returns it with the sequences to cut and their length in each row."""
        rows = chosen_sequences(block, self.fields, self.value, numeric=False)
        if not rows:
            raise ElementError("window found no sequence to cut.")
        for path, column in rows.items():
            if self.keep_tail and not is_numeric(column):
                raise ElementError(f"last='pad' cannot pad {label(path)}, which is not numeric.")
        lengths = common_lengths(rows, "Name the ones to cut with fields=.")
        numeric = {path: column for path, column in rows.items() if is_numeric(column)}
        if self.fields is None:
            self._checks.check_irregular(block, rows, "cut")
            remedy = "Name the fields to cut with fields=, with or without {}."
            self._checks.check_images(numeric, remedy)
        if self.keep_tail:
            self._checks.check_shared_value("value", self.value, numeric)
            self._checks.check_filled_labels(self.value, numeric)
        return block, rows, lengths

    @cached_property
    def _checks(self) -> SequenceChecks:
        return SequenceChecks(f"window({self.size})", self.input.spec)

    def _windows(
        self, block: Block, rows: dict[Path, Lists], sources: Indices, shifts: Indices
    ) -> Block:
        """A block of sequence windows. Window `k` begins `shifts[k]` into the row `sources[k]`."""

        def column(path: Path, leaf: Block) -> Block:
            if path not in rows:
                return copy_objects(leaf.take(sources))
            items, offsets = rows[path].items, rows[path].offsets
            starts = offsets[sources] + shifts
            stops = np.minimum(starts + self.size, offsets[sources + 1])
            if not isinstance(items, Dense):
                return copy_objects(rows[path].spans(starts, stops))
            fill = cast_fill(option_for(self.value, path, 0), items.array.dtype, path)
            return Dense(pad_spans(items.array, starts, stops, self.size, fill))

        return map_leaves(column, block, len(sources))
