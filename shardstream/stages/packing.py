"""The stage that packs documents into rows of one length."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from shardstream.blocks.choosing import check_names, chosen_sequences, common_lengths
from shardstream.blocks.columns import Array, Block, Dense, Indices, offsets_of
from shardstream.blocks.packing import POSITIONS, SEGMENTS, Documents, as_rows, best_fit
from shardstream.blocks.spec import Field, Path, Spec, dotted, fields_of
from shardstream.blocks.structure import leaves
from shardstream.errors import ElementError
from shardstream.order.arithmetic import key_of, permutation
from shardstream.stages.base import Epoch, Trait
from shardstream.stages.local import Expansion, Piece, regrouped


def _name(path: Path) -> str:
    return dotted(path) or "tokens"


class Pack(Expansion):
    row: int
    strategy: str
    eos: Any
    value: Any
    start: Any
    chunk: int

    @property
    def call(self) -> str:
        return f"pack({self.row}, strategy={self.strategy!r})"

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.call, self.chunk, self.eos is None

    @property
    def adds(self) -> Trait:
        return Trait.MULTIPLIED

    @property
    def group(self) -> int:
        return self.chunk

    @cached_property
    def _packed(self) -> dict[Path, Field] | None:
        """Beside sequences of varying length, one of fixed length is not part of the document."""
        if self.input.spec is None:
            return None
        fields = fields_of(self.input.spec)
        found = {path: f for path, f in fields if f.numeric and f.shape and not f.nullable}
        return {path: field for path, field in found.items() if field.shape[0] is None} or found

    @cached_property
    def spec(self) -> Spec | None:
        if not self._packed:
            return None
        self._check_names(self._packed)
        spec: dict[str, Spec] = {
            _name(path): Field(field.dtype, (self.row, *field.shape[1:]))
            for path, field in self._packed.items()
        }
        return spec | dict.fromkeys([SEGMENTS, POSITIONS], Field(np.dtype(np.int32), (self.row,)))

    def flow(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        if self.strategy == "fit":
            for piece in regrouped(pieces):
                yield from self._fit(Documents.join(self._documents(piece, epoch)))
            return
        carried: list[Documents] = []
        for piece in pieces:
            documents = Documents.join([*carried, *self._documents(piece, epoch)])
            full, rest = documents.split(documents.lengths.sum() // self.row * self.row)
            yield from self._concat(full)
            carried = [rest]
        for rest in carried:
            yield from self._concat(rest)

    def _concat(self, documents: Documents) -> Iterator[Piece]:
        total = documents.lengths.sum()
        return self._rows(documents, np.append(np.arange(0, total, self.row), total))

    def _fit(self, documents: Documents) -> Iterator[Piece]:
        rows = best_fit(documents.lengths, self.row)
        # Rows are opened from the longest document down, which is no order to train in.
        rows = permutation(rows.max() + 1, key_of("pack", documents.origins[0]))[rows]
        bounds = offsets_of(np.bincount(rows, documents.lengths).astype(np.int64))
        return self._rows(documents.take(np.argsort(rows, kind="stable")), bounds)

    def _rows(self, documents: Documents, bounds: Indices) -> Iterator[Piece]:
        if bounds[-1]:
            yield Piece(*as_rows(documents, bounds, self.row, self.value, self.start))

    def _documents(self, piece: Piece, epoch: Epoch) -> list[Documents]:
        parts = self.by_columns(self._sequences, piece, epoch)
        found = [Documents(fields, lengths, origins) for (fields, lengths), origins in parts]
        return found if self.eos is None else [part.ended(self.eos, self.value) for part in found]

    def _sequences(self, block: Block) -> tuple[dict[str, Array], Indices]:
        rows = chosen_sequences(block, None)
        if self._packed:
            rows = {path: column for path, column in rows.items() if path in self._packed}
        if not rows:
            found = ", ".join(repr(dotted(path)) for path, _ in leaves(block) if path)
            raise ElementError(f"pack found no sequence of numbers in {found or 'the element'}.")
        self._check_names(rows)
        lengths = common_lengths(rows, "Keep only the fields to pack together, with select.")
        longest = lengths.max() + (self.eos is not None)
        if self.strategy == "fit" and longest > self.row:
            raise ElementError(
                f"A document of {longest} values does not fit a row of {self.row}. Cut it or "
                "filter it out first, or use strategy='concat'."
            )
        columns = {_name(path): column.items for path, column in rows.items()}
        return {k: items.array for k, items in columns.items() if isinstance(items, Dense)}, lengths

    def _check_names(self, paths: Iterable[Path]) -> None:
        names = list(map(_name, paths))
        check_names([(name,) for name in names], self.eos, self.value, self.start)
        if taken := [name for name in names if name in (SEGMENTS, POSITIONS)]:
            raise ElementError(f"pack would overwrite {taken[0]!r}. Rename it, or leave it out.")
