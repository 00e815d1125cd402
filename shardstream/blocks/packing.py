"""Laying documents out in rows of one length. No value is lost, and fields stay aligned."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardstream.blocks.choosing import setting
from shardstream.blocks.columns import Array, Block, Dense, Indices, Struct, gather, offsets_of
from shardstream.blocks.padding import filler, pad_spans
from shardstream.blocks.values import concatenated
from shardstream.errors import ElementError

SEGMENTS, POSITIONS = "segment_ids", "position_ids"


@dataclass(frozen=True)
class Documents:
    """Each field's values end to end, with the length and the origin of each document."""

    fields: Mapping[str, Array]
    lengths: Indices
    origins: Indices

    @classmethod
    def join(cls, parts: Sequence["Documents"]) -> "Documents":
        """A copy, even of one part."""
        parts = [part for part in parts if part.lengths.any()] or parts[:1]
        names = {frozenset(part.fields) for part in parts}
        if len(names) > 1:
            raise ElementError(
                f"pack needs the same sequences in every element, but got "
                f"{' and '.join(str(sorted(some)) for some in names)}. Use select first."
            )
        return cls(
            {name: concatenated([part.fields[name] for part in parts]) for name in parts[0].fields},
            np.concatenate([part.lengths for part in parts]),
            np.concatenate([part.origins for part in parts]),
        )

    def ended(self, eos: Any, value: Any) -> "Documents":
        """With `eos` after each. A field that `eos` leaves out gets its padding value."""
        ends, fields = np.cumsum(self.lengths), {}
        for name, values in self.fields.items():
            end = setting(eos, (name,), setting(value, (name,), 0))
            fields[name] = np.insert(values, ends, filler(end, values.dtype, (name,)), axis=0)
        return Documents(fields, self.lengths + 1, self.origins)

    def split(self, at: int) -> tuple["Documents", "Documents"]:
        """The first `at` values, and the rest."""
        offsets = offsets_of(self.lengths)

        def between(start: int, stop: int) -> Documents:
            lengths: Array = np.diff(np.clip(offsets, start, stop))
            fields = {name: values[start:stop] for name, values in self.fields.items()}
            return Documents(fields, lengths[lengths > 0], self.origins[lengths > 0])

        return between(0, at), between(at, int(offsets[-1]))

    def take(self, order: Indices) -> "Documents":
        offsets = offsets_of(self.lengths)
        starts, stops = offsets[order], offsets[order + 1]
        fields = {name: gather(values, starts, stops)[0] for name, values in self.fields.items()}
        return Documents(fields, self.lengths[order], self.origins[order])


def best_fit(lengths: Indices, room: int) -> Indices:
    """Each document's row: longest first, into the fullest row that holds it."""
    rows = np.zeros(len(lengths), np.int64)
    spaces: list[tuple[int, int]] = []
    order = np.argsort(-lengths, kind="stable")
    for document, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        fitting = bisect_left(spaces, (length, 0))
        space, row = spaces.pop(fitting) if fitting < len(spaces) else (room, len(spaces))
        insort(spaces, (space - length, row))
        rows[document] = row
    return rows


def as_rows(
    documents: Documents, bounds: Indices, length: int, value: Any, start: Any
) -> tuple[Block, Indices]:
    """Row k holds the values from `bounds[k]` to `bounds[k + 1]`. Also gives each row's origin."""
    offsets = offsets_of(documents.lengths)
    cuts = np.union1d(offsets, bounds)
    firsts, sizes = cuts[:-1], np.diff(cuts)
    row = np.searchsorted(bounds, firsts, side="right") - 1
    numbers = np.arange(1, len(firsts) + 1) - np.searchsorted(firsts, bounds[:-1])[row]

    def rows(values: Array, fill: Array) -> Array:
        if len(values) == (len(bounds) - 1) * length:  # All are full, and `documents` is a copy.
            return values.reshape(-1, length, *values.shape[1:])
        return pad_spans(values, bounds[:-1], bounds[1:], length, fill)

    columns: dict[str, Block] = {}
    for name, values in documents.fields.items():
        packed = rows(values, filler(setting(value, (name,), 0), values.dtype, (name,)))
        if (first := setting(start, (name,))) is not None:
            packed[row, firsts - bounds[row]] = filler(first, values.dtype, (name,))
        columns[name] = Dense(packed)
    zero = np.zeros((), np.int32)
    positions, _ = gather(np.arange(length, dtype=np.int32), np.zeros_like(sizes), sizes)
    columns[SEGMENTS] = Dense(rows(np.repeat(numbers.astype(np.int32), sizes), zero))
    columns[POSITIONS] = Dense(rows(positions, zero))
    origins = documents.origins[np.searchsorted(offsets, bounds[:-1], side="right") - 1]
    return Struct(dict(columns), len(bounds) - 1), origins
