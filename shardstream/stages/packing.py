"""The stage that packs documents of any length into rows of one length."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from shardstream.blocks.columns import Array, Block, Dense, Indices, offsets_of
from shardstream.blocks.field_options import check_names, chosen_sequences, common_lengths
from shardstream.blocks.row_layout import POSITIONS, SEGMENTS, Documents, as_rows, best_fit
from shardstream.blocks.spec import Field, Path, Spec, dotted, fields_of
from shardstream.blocks.structure import leaves
from shardstream.errors import ElementError
from shardstream.order.arithmetic import key_of, permutation
from shardstream.stages.base import Epoch
from shardstream.stages.chain import OneToMany, Piece, regrouped
from shardstream.stages.sequence_checks import SequenceChecks


def _name(path: Path) -> str:
    """The name that a field has after packing. A bare sequence becomes "tokens"."""
    return dotted(path) or "tokens"


class Pack(OneToMany):
    """`ds.pack`, which lays out the sequences of each chunk's elements in rows of `row` values.

    Each element is one document. `Dataset.pack` describes the options.
    """

    row: int
    strategy: str
    eos: Any
    value: Any
    start: Any
    required_chunk_size: int
    """The user's `chunk=`."""
    bos: Any = None

    @property
    def call(self) -> str:
        return f"pack({self.row}, strategy={self.strategy!r})"

    @property
    def order_key(self) -> tuple[Any, ...]:
        bos = () if self.bos is None else ("bos",)
        return self.call, self.required_chunk_size, self.eos is None, *bos

    @cached_property
    def _packed_fields(self) -> dict[Path, Field] | None:
        """The fields to pack, going by the input's spec, or None if there is no spec.

        If some sequences vary in length, one of fixed length is not taken to be part of the
        document.
        """
        if self.input.spec is None:
            return None
        fields = fields_of(self.input.spec)
        found = {path: f for path, f in fields if f.numeric and f.shape and not f.nullable}
        return {path: field for path, field in found.items() if field.shape[0] is None} or found

    @cached_property
    def spec(self) -> Spec | None:
        if not self._packed_fields:
            return None
        self._check_names(self._packed_fields)
        spec: dict[str, Spec] = {
            _name(path): Field(field.dtype, (self.row, *field.shape[1:]))
            for path, field in self._packed_fields.items()
        }
        return spec | dict.fromkeys([SEGMENTS, POSITIONS], Field(np.dtype(np.int32), (self.row,)))

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        """Packs one chunk. With "concat", what does not fill a row is carried to the next piece."""
        if self.strategy == "fit":
            for piece in regrouped(pieces):
                yield from self._best_fit_rows(Documents.join(self._documents(piece, epoch)))
            return
        carried: list[Documents] = []
        for piece in pieces:
            documents = Documents.join([*carried, *self._documents(piece, epoch)])
            full, rest = documents.split(documents.lengths.sum() // self.row * self.row)
            yield from self._consecutive_rows(full)
            carried = [rest]
        for rest in carried:
            yield from self._consecutive_rows(rest)

    def _consecutive_rows(self, documents: Documents) -> Iterator[Piece]:
        """Lays the documents end to end, and cuts them wherever a row is full."""
        total = documents.lengths.sum()
        return self._rows(documents, np.append(np.arange(0, total, self.row), total))

    def _best_fit_rows(self, documents: Documents) -> Iterator[Piece]:
        """Puts each document whole into a row, leaving as little padding as best fit can."""
        rows = best_fit(documents.lengths, self.row)
        # Rows are opened from the longest document down, which is no order to train in.
        rows = permutation(rows.max() + 1, key_of("pack", documents.origins[0]))[rows]
        bounds = offsets_of(np.bincount(rows, documents.lengths).astype(np.int64))
        return self._rows(documents.take(np.argsort(rows, kind="stable")), bounds)

    def _rows(self, documents: Documents, bounds: Indices) -> Iterator[Piece]:
        if bounds[-1]:
            yield Piece(*as_rows(documents, bounds, self.row, self.value, self.start))

    def _documents(self, piece: Piece, epoch: Epoch) -> list[Documents]:
        """The piece's elements as documents, with `bos` and `eos` added."""
        parts = self.apply_to_columns(self._sequences, piece, epoch)
        found = [Documents(fields, lengths, positions) for (fields, lengths), positions in parts]
        return [part.delimited(self.bos, self.eos, self.value) for part in found]

    def _sequences(self, block: Block) -> tuple[dict[str, Array], Indices]:
        """The values of each field to pack, end to end, and the length of each document."""
        rows = numeric = chosen_sequences(block, None)
        if self._packed_fields:
            rows = {path: column for path, column in numeric.items() if path in self._packed_fields}
        if not rows:
            found = ", ".join(repr(dotted(path)) for path, _ in leaves(block) if path)
            raise ElementError(f"pack found no sequence of numbers in {found or 'the element'}.")
        self._check_names(rows)
        lengths = common_lengths(rows, "Keep only the fields to pack together, with select.")
        longest = lengths.max() + (self.bos is not None) + (self.eos is not None)
        if self.strategy == "fit" and longest > self.row:
            raise ElementError(
                f"A document of {longest} values does not fit a row of {self.row}. Cut it or "
                "filter it out first, or use strategy='concat'."
            )
        self._checks.check_left_out(block, numeric, rows, lengths)
        options = {"bos": self.bos, "eos": self.eos, "value": self.value, "start": self.start}
        self._checks.check_packing(options, {(_name(path),): c for path, c in rows.items()})
        columns = {_name(path): column.items for path, column in rows.items()}
        return {k: items.array for k, items in columns.items() if isinstance(items, Dense)}, lengths

    @cached_property
    def _checks(self) -> SequenceChecks:
        return SequenceChecks(f"pack({self.row})", self.input.spec)

    def _check_names(self, paths: Iterable[Path]) -> None:
        """Raises if an option names an unpacked field, or if an added field's name is taken."""
        names = list(map(_name, paths))
        check_names([(name,) for name in names], self.bos, self.eos, self.value, self.start)
        if taken := [name for name in names if name in (SEGMENTS, POSITIONS)]:
            raise ElementError(f"pack would overwrite {taken[0]!r}. Rename it, or leave it out.")
