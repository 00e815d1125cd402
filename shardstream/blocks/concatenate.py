"""Combining several blocks into one, end to end or interleaved."""

from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from shardstream.blocks.columns import (
    Block,
    Dense,
    Indices,
    Lists,
    Mixed,
    Nullable,
    Objects,
    Strings,
    Struct,
    offsets_of,
)


def join(blocks: Sequence[Block]) -> Block:
    """Concatenates blocks. Columns whose types differ are kept apart, in a `Mixed` block."""
    parts: list[Any] = [block for block in blocks if len(block)] or list(blocks[:1])
    if len(parts) <= 1:
        return parts[0] if parts else Objects([])
    first = parts[0]
    if len({_column_type(part) for part in parts}) > 1 or isinstance(first, Mixed):
        return _join_mixed(parts)
    if isinstance(first, Objects):
        values = list(chain.from_iterable(part.values for part in parts))
        return Objects(values, all(part.opaque for part in parts))
    if isinstance(first, Dense):
        return Dense(np.concatenate([part.array for part in parts]), first.native)
    if isinstance(first, Strings):
        return Strings(
            np.concatenate([part.data for part in parts]), _join_offsets(parts), first.text
        )
    if isinstance(first, Lists):
        return Lists(join([part.items for part in parts]), _join_offsets(parts))
    if isinstance(first, Nullable):
        states = np.concatenate([part.states for part in parts])
        return Nullable(join([part.values for part in parts]), states)
    fields = {name: join([part.fields[name] for part in parts]) for name in first.fields}
    return Struct(fields, sum(map(len, parts)), first.kind)


def scatter(blocks: Sequence[Block], indices: Sequence[Indices]) -> Block:
    """Interleaves blocks: element i of `blocks[k]` goes to index `indices[k][i]` of the result."""
    joined = join(blocks)
    order = np.concatenate(indices)
    if (order[1:] > order[:-1]).all():
        return joined
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return joined.take(inverse)


def _join_mixed(parts: Sequence[Block]) -> Mixed:
    """Concatenates blocks of different types, with one column for each type."""
    alike: dict[Hashable, list[tuple[Block, Indices]]] = {}
    for part, start in zip(parts, offsets_of([*map(len, parts)]), strict=False):
        mixed = part if isinstance(part, Mixed) else Mixed([part], np.arange(len(part)))
        for column, at in zip(mixed.columns, mixed.indices, strict=True):
            alike.setdefault(_column_type(column), []).append((column, start + at))
    columns = [join([column for column, _ in group]) for group in alike.values()]
    indices = np.concatenate([at for group in alike.values() for _, at in group])
    return Mixed(columns, indices.argsort())


def _column_type(block: Block) -> Hashable:
    """A key that is equal for blocks that can be concatenated without changing an element."""
    match block:
        case Dense(array, native):
            return Dense, array.dtype, array.shape[1:], native
        case Strings(text=text):
            return Strings, text
        case Lists(items):
            return Lists, _column_type(items)
        case Struct(fields, _, kind):
            # A field's absence can be kept only while its column stays Nullable.
            return kind, frozenset((key, type(part) is Nullable) for key, part in fields.items())
    return type(block)


def _join_offsets(parts: Sequence[Strings | Lists]) -> Indices:
    return offsets_of(np.concatenate([np.diff(part.offsets) for part in parts]))
