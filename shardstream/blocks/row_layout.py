"""The array work of `pack`: laying documents out in rows of one length.

A document is one element's sequences. No value is lost, and fields stay aligned.
"""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardstream.blocks.columns import Array, Block, Dense, Indices, Struct, gather, offsets_of
from shardstream.blocks.field_options import option_for
from shardstream.blocks.padding import cast_fill, pad_spans
from shardstream.blocks.values import concatenated
from shardstream.errors import ElementError

SEGMENTS, POSITIONS = "segment_ids", "position_ids"


@dataclass(frozen=True)
class Documents:
    """Documents waiting to be packed: each field's values end to end, and each document's length.

    `origins` has the input position of the element that each document came from.
    """

    fields: Mapping[str, Array]
    lengths: Indices
    origins: Indices

    @classmethod
    def join(cls, parts: Sequence["Documents"]) -> "Documents":
        """Concatenates sets of documents. The result is a copy, even of a single part."""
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

    def delimited(self, bos: Any, eos: Any, value: Any) -> "Documents":
        """Inserts `bos` before each document and `eos` after it. Either may be None.

        A field that a dict of delimiters leaves out gets its padding `value`, so fields stay
        aligned.
        """
        offsets = offsets_of(self.lengths)
        given = [(m, at) for m, at in ((bos, offsets[:-1]), (eos, offsets[1:])) if m is not None]
        if not given:
            return self
        # In document order, as `insert` keeps the order of values that go in at one index.
        indices, fields = np.stack([at for _, at in given], axis=1).ravel(), {}
        for name, values in self.fields.items():
            path, padding = (name,), option_for(value, (name,), 0)
            delimiters = [
                cast_fill(option_for(option, path, padding), values.dtype, path)
                for option, _ in given
            ]
            inserted = np.tile(delimiters, len(self.lengths)).reshape(-1, *[1] * (values.ndim - 1))
            fields[name] = np.insert(values, indices, inserted, axis=0)
        return Documents(fields, self.lengths + len(given), self.origins)

    def split(self, at: int) -> tuple["Documents", "Documents"]:
        """Splits after the first `at` values, cutting a document in two if need be."""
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


def best_fit(lengths: Indices, capacity: int) -> Indices:
    """Assigns each document a row: longest first, into the fullest row that still holds it."""
    rows = np.zeros(len(lengths), np.int64)
    spaces: list[tuple[int, int]] = []
    order = np.argsort(-lengths, kind="stable")
    for document, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        fitting = bisect_left(spaces, (length, 0))
        space, row = spaces.pop(fitting) if fitting < len(spaces) else (capacity, len(spaces))
        insort(spaces, (space - length, row))
        rows[document] = row
    return rows


def as_rows(
    documents: Documents, bounds: Indices, length: int, value: Any, start: Any
) -> tuple[Block, Indices]:
    """Builds the packed rows, with their segment and position ids, and returns each one's origin.

    Row k holds the values from `bounds[k]` to `bounds[k + 1]`, padded with `value`. `start`, if it
    is given for a field, replaces the first value of each segment.
    """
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
        packed = rows(values, cast_fill(option_for(value, (name,), 0), values.dtype, (name,)))
        if (first := option_for(start, (name,))) is not None:
            packed[row, firsts - bounds[row]] = cast_fill(first, values.dtype, (name,))
        columns[name] = Dense(packed)
    zero = np.zeros((), np.int32)
    positions, _ = gather(np.arange(length, dtype=np.int32), np.zeros_like(sizes), sizes)
    columns[SEGMENTS] = Dense(rows(np.repeat(numbers.astype(np.int32), sizes), zero))
    columns[POSITIONS] = Dense(rows(positions, zero))
    origins = documents.origins[np.searchsorted(offsets, bounds[:-1], side="right") - 1]
    return Struct(dict(columns), len(bounds) - 1), origins
