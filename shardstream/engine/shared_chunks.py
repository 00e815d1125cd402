"""Chunks that wait in an arena, from which each worker copies the rows that its task needs."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import (
    Allocate,
    Block,
    Dense,
    Indices,
    Lists,
    Mixed,
    Nullable,
    Objects,
    Strings,
    Struct,
    as_bytes,
    offsets_of,
    row_bytes,
)
from shardstream.blocks.concatenate import scatter
from shardstream.engine.arena import Files, Place, Stored, check_in_use, store, unpacked
from shardstream.order.arithmetic import groups_of
from shardstream.reading.decoding import distinct
from shardstream.stages.precomputed import ChunkedSource
from shardstream.storage import address_space
from shardstream.storage.descriptors import Link

_MAX_MAPPED = 8192
_SPARE_BYTES = 64 << 20


def share_chunk(block: Block, files: Files) -> Block:
    """Leaves a chunk in an arena, or returns it as it is if that cannot be done."""
    try:
        return store(_row_by_row(block), files, block.nbytes) or block
    except Exception:  # If a value cannot be pickled at all, sending the chunk will say so.
        return block


def read_rows(chunk: Stored, rows: Indices) -> Block:
    """A copy of some rows of a chunk that `share_chunk` has stored."""
    return _mapped(chunk.place)[0].take(rows)


class SharedChunks:
    """The places of the chunks that some tasks read from, by the chunks' numbers.

    `may_share` says that the rows may go straight into a result, as no user's function gets them.
    """

    def __init__(self, chunks: dict[int, Stored], may_share: bool) -> None:
        self.may_share = may_share
        self._chunks = chunks  # In the trainer, these stay in use for as long as a task lives.
        # Plain numbers, pickled once: every task is sent them, and there may be hundreds.
        links: dict[Link, int] = {}
        places = ((number, *chunk.place) for number, chunk in chunks.items())
        table = {n: (links.setdefault(link, len(links)), *span) for n, link, *span in places}
        self._pickled = pickle.dumps((list(links), table))

    def __getstate__(self) -> dict[str, Any]:
        return {"may_share": self.may_share, "_pickled": self._pickled}

    def places(self, numbers: list[int]) -> list[Place]:
        links, table = pickle.loads(self._pickled)
        return [Place(links[link], start, size) for link, start, size in map(table.get, numbers)]


class SharedRows(NamedTuple):
    """The elements of `stage` in some shared chunks, which an `Evaluator` uses as `Prefetched`."""

    chunks: SharedChunks
    stage: ChunkedSource
    allocate: Allocate

    def at(self, positions: Indices) -> Block:
        """A copy of the elements at these positions."""
        chunks, stage, allocate = self
        numbers = stage.numbers(positions)
        wanted, which = distinct(numbers)
        blocks, memories = zip(*map(_mapped, chunks.places(wanted)), strict=True)
        rows = positions - stage.first(numbers)
        block = _gather(blocks, which, rows, allocate if chunks.may_share else np.empty)
        for memory in memories:
            check_in_use(memory)
        return block


@lru_cache(_MAX_MAPPED)
def _mapped(place: Place) -> tuple[Block, memoryview]:
    """A stored chunk and its memory. Keeping one costs next to nothing once its place is freed."""
    if address_space.is_scarce():  # A freed place still takes address space.
        _mapped.cache_clear()
    memory = memoryview(place.mapped())
    return unpacked(memory), memory


def _gather(blocks: Sequence[Block], which: Indices, rows: Indices, allocate: Allocate) -> Block:
    """Element i is row `rows[i]` of `blocks[which[i]]`. Arrays of one type are copied only once."""
    alike: list[Any] = list(blocks)
    first, forms = alike[0], set(map(_form, blocks))
    if len(forms) > 1 or None in forms:
        groups = list(groups_of(which))
        return scatter([blocks[k].take(rows[at]) for k, at in groups], [at for _, at in groups])
    if isinstance(first, Struct):
        columns = {name: [block.fields[name] for block in alike] for name in first.fields}
        fields = {name: _gather(parts, which, rows, allocate) for name, parts in columns.items()}
        return Struct(fields, len(rows), first.kind)
    out = allocate((len(rows), *first.array.shape[1:]), first.array.dtype)
    starts, buffers = rows * row_bytes(out), tuple(block.array for block in alike)
    _core.collect(buffers, which, starts, starts + row_bytes(out), as_bytes(out))
    return Dense(out, first.native)


def _form(block: Block) -> Any:
    """What must be equal for `_gather` to go into these blocks. None if it cannot."""
    if isinstance(block, Struct):
        return block.kind, *((key, type(part) is Nullable) for key, part in block.fields.items())
    if isinstance(block, Dense) and (array := block.array).dtype.kind in "biufc" and array.size:
        return (array.dtype, array.shape[1:], block.native) if array.flags.c_contiguous else None
    return None


@dataclass(eq=False)
class _Pickles(Block):
    """Python values, each pickled by itself, so that a worker loads only those that it takes."""

    pickles: Block
    loads: Callable[[bytes], Any]
    opaque: bool

    def __len__(self) -> int:
        return len(self.pickles)

    def elements(self) -> list[Any]:
        return list(map(self.loads, self.pickles))

    def take(self, indices: Indices) -> Block:
        return Objects(list(map(self.loads, self.pickles.take(indices))), self.opaque)

    def slice(self, start: int, stop: int) -> Block:
        return self.take(np.arange(start, stop))

    @property
    def nbytes(self) -> int:
        return self.pickles.nbytes


def _row_by_row(block: Block) -> Block:
    """The block with `_Pickles` in the place of its Python values."""
    match block:
        case Mixed():
            return Mixed(list(map(_row_by_row, block.columns)), block.order)
        case Objects(values, opaque):
            pickles, loads = _pickled(values, 4 * block.nbytes + _SPARE_BYTES)
            data = np.frombuffer(b"".join(pickles), np.uint8)
            offsets = offsets_of([*map(len, pickles)])
            return _Pickles(Strings(data, offsets, text=False), loads, opaque)
        case Lists(items, offsets):
            return Lists(_row_by_row(items), offsets)
        case Nullable(values, states):
            return Nullable(_row_by_row(values), states)
        case Struct():
            return block.each(_row_by_row, len(block))
    return block


def _pickled(values: list[Any], most: int) -> tuple[list[bytes], Callable[[bytes], Any]]:
    """Each value's pickle, and the function that loads one.

    Raises past `most` bytes, which is what happens if every value refers to one large object.
    """
    from shardstream.workers.pickling import from_bytes, pickle_result, to_bytes

    def each(dumps: Callable[[Any], bytes]) -> list[bytes]:
        pickles, room = [], most
        for value in values:
            pickles.append(dumps(value))
            if (room := room - len(pickles[-1])) < 0:
                raise MemoryError
        return pickles

    try:
        return each(partial(pickle.dumps, protocol=4)), pickle.loads  # Arrays load writable.
    except (pickle.PicklingError, AttributeError):  # A class of the user's script has no name here.
        return each(lambda value: to_bytes(pickle_result(value))), from_bytes
