"""Grouping elements into batches. A block of batches is a block like any other."""

from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardstream.blocks.columns import (
    Allocate,
    Array,
    Block,
    Dense,
    Indices,
    Lists,
    Objects,
    Struct,
    offsets_of,
)
from shardstream.blocks.mixed import Mixed
from shardstream.blocks.ragged import Ragged
from shardstream.blocks.spec import Path, label
from shardstream.blocks.structure import flattened, map_leaves
from shardstream.blocks.values import (
    Kind,
    all_numbers,
    common_dtype,
    concatenated,
    kinds_of,
    numbers,
    tuple_type,
)
from shardstream.errors import ElementError


class Batcher(NamedTuple):
    """With `ragged`, sequences not known to be of one shape are `Ragged`, not stacked."""

    ragged: bool = False
    allocate: Allocate = np.empty
    even: frozenset[Path] = frozenset()
    """The fields that are known to be of one shape, though they come as Python values."""

    def batches(self, block: Block, offsets: Indices, path: Path = ()) -> Block:
        """Element k is the batch of `block[offsets[k]:offsets[k + 1]]`."""
        return map_leaves(
            lambda path, leaf: self._leaf(leaf, offsets, path), block, len(offsets) - 1, path
        )

    def batch(self, block: Block, path: Path = ()) -> Any:
        return self.batches(block, np.array([0, len(block)]), path).elements()[0]

    def _leaf(self, leaf: Block, offsets: Indices, path: Path) -> Block:
        spans = pairwise(offsets.tolist())
        if isinstance(leaf, Dense):
            return Lists(Dense(leaf.array, native=leaf.array.dtype.kind in "SU"), offsets)
        if isinstance(leaf, Lists) and isinstance(leaf.items, Dense):
            return Objects([self._rows(leaf.slice(*span), path) for span in spans])
        if isinstance(leaf, Mixed):
            return Objects([self._mixed(leaf.slice(*span), path) for span in spans])
        if isinstance(leaf, Objects) and not leaf.opaque:
            return Objects([self._values(leaf.values[start:stop], path) for start, stop in spans])
        return Lists(leaf, offsets)

    def _mixed(self, block: Block, path: Path) -> Any:
        if not isinstance(block, Mixed):
            return self.batch(block, path)
        even = frozenset(field for field, _ in _shapes(block, path))
        return self._replace(even=even)._values(block.values, path)

    def _rows(self, rows: Lists, path: Path) -> Any:
        assert isinstance(rows.items, Dense)
        values, lengths = rows.items.array, rows.lengths
        if values.dtype.kind in "SU":
            return Lists(Dense(values, native=True), rows.offsets).elements()
        if self.ragged and path not in self.even:
            return Ragged(values, rows.offsets)
        if lengths.min() != lengths.max():
            raise _uneven(path, f"lengths from {lengths.min()} to {lengths.max()}")
        return values.reshape(len(rows), lengths[0], *values.shape[1:])

    def _values(self, values: list[Any], path: Path) -> Any:
        kinds = kinds_of(values)
        if kinds == {Kind.DICT}:
            keys = dict.fromkeys(chain.from_iterable(values))
            return {k: self._values([value.get(k) for value in values], (*path, k)) for k in keys}
        if kinds == {Kind.TUPLE} and len(set(map(len, values))) == 1:
            columns = enumerate(zip(*values, strict=True))
            fields: dict[int, Block] = {
                k: Objects([self._values(list(column), (*path, k))]) for k, column in columns
            }
            return Struct(fields, 1, tuple_type(values[0])).elements()[0]
        if kinds == {Kind.NUMBER}:
            array = numbers(values)
            return values if array is None else array
        if kinds == {Kind.LIST} and (rows := flattened(values)):
            return self._rows(rows, path)
        if arrays := all_numbers(values):
            return self._arrays(arrays, path)
        return [_plain(value) for value in values] if Kind.ARRAY in kinds else values

    def _arrays(self, arrays: list[Array], path: Path) -> Any:
        # An empty list has no dtype or inner shape of its own, so it has no say.
        telling = [array for array in arrays if array.shape != (0,)] or arrays
        shapes = {array.shape for array in arrays}
        if self.ragged and path not in self.even and () not in shapes:
            if len({array.shape[1:] for array in telling}) > 1:
                return arrays
            lengths = np.array([len(array) for array in arrays])
            return Ragged(concatenated(telling), offsets_of(lengths))
        if len(shapes) > 1:
            raise _uneven(path, f"the shapes {min(shapes)} and {max(shapes)}")
        out = self.allocate((len(arrays), *arrays[0].shape), common_dtype(telling))
        for row, array in enumerate(arrays):
            out[row] = array
        return out


def _shapes(block: Block, path: Path) -> set[tuple[Path, tuple[int, ...]]]:
    """The fields that are columns of one shape, each with that shape."""
    if isinstance(block, Mixed):
        return set.intersection(*(_shapes(column, path) for column in block.columns))
    if isinstance(block, Struct):
        return set().union(*(_shapes(column, (*path, key)) for key, column in block.fields.items()))
    return {(path, block.array.shape[1:])} if isinstance(block, Dense) else set()


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "OSUT" else value


def _uneven(path: Path, found: str) -> ElementError:
    return ElementError(
        f"Cannot stack {label(path)}, which has {found} in one batch. Use pad(length) before "
        "batch, padded_batch(size), or batch(size, ragged=True)."
    )
