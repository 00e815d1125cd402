"""The kinds of block. A block holds many elements as columns, which stages work on in bulk.

A block is a lossless form of `block.elements()`, and no result may depend on where blocks were cut.
Stages never write to a block's arrays. `take` copies; `slice` shares memory.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise, repeat
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardstream import _core

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.int64]
Allocate: TypeAlias = Callable[[tuple[int, ...], Any], Array]
"""A function like `np.empty`. A worker's returns shared memory, so results need no copy."""

PRESENT, NULL, ABSENT = 0, 1, 2


class Block(ABC):
    """A sequence of elements in columnar form. Blocks nest: a field's column is a block too."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def elements(self) -> list[Any]:
        """The elements as a user sees them."""

    def __iter__(self) -> Iterator[Any]:
        """Iterates over `elements()`. Large ones are made one by one, to stay in the CPU cache."""
        return iter(self.elements())

    @abstractmethod
    def take(self, indices: Indices) -> "Block":
        """A copy of the elements at `indices`. Python values in it are still shared."""

    @abstractmethod
    def slice(self, start: int, stop: int) -> "Block":
        """A view of consecutive elements. It needs `0 <= start <= stop <= len(self)`."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """About how much memory the elements need in this form."""


@dataclass(eq=False)
class Dense(Block):
    """Values of one shape and dtype, as the rows of one array.

    With `native`, the user sees Python numbers and lists, as JSON gives them, and not NumPy's.
    """

    array: Array
    native: bool = False

    def __len__(self) -> int:
        return len(self.array)

    def elements(self) -> list[Any]:
        return list(self.array.tolist() if self.native else self.array)

    def take(self, indices: Indices) -> "Dense":
        array = self.array
        # `take` is the faster, but would first copy the whole of an array that is not contiguous.
        rows = array.take(indices, axis=0) if array.flags.c_contiguous else array[indices]
        return Dense(rows, self.native)

    def slice(self, start: int, stop: int) -> "Dense":
        return Dense(self.array[start:stop], self.native)

    @property
    def nbytes(self) -> int:
        return self.array.nbytes


@dataclass(eq=False)
class Strings(Block):
    """Text or bytes: element i is `data[offsets[i]:offsets[i + 1]]`, as `str` if `text`.

    Offsets run from 0 to `len(data)`. Text is UTF-8, and may contain lone surrogates.
    """

    data: NDArray[np.uint8]
    offsets: Indices
    text: bool

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def elements(self) -> list[Any]:
        return _core.strings(self.data, self.offsets, self.text)

    def take(self, indices: Indices) -> "Strings":
        data, offsets = gather(self.data, self.offsets[indices], self.offsets[indices + 1])
        return Strings(data, offsets, self.text)

    def slice(self, start: int, stop: int) -> "Strings":
        offsets = self.offsets[start : stop + 1]
        return Strings(self.data[offsets[0] : offsets[-1]], offsets - offsets[0], self.text)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.offsets.nbytes


@dataclass(eq=False)
class Lists(Block):
    """Sequences of varying length: element i is `items[offsets[i]:offsets[i + 1]]`.

    Offsets run from 0 to `len(items)`. The user sees an array where the items are `Dense` and not
    native, and otherwise a list.
    """

    items: Block
    offsets: Indices

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Indices:
        return self.offsets[1:] - self.offsets[:-1]

    def elements(self) -> list[Any]:
        return list(self)

    def __iter__(self) -> Iterator[Any]:
        items, bounds = self.items, self.offsets.tolist()
        if isinstance(items, Dense):
            rows = map(items.array.__getitem__, map(slice, bounds, bounds[1:]))
            return map(np.ndarray.tolist, rows) if items.native else rows
        if len(items) < 32 * len(self):
            return map(items.elements().__getitem__, map(slice, bounds, bounds[1:]))
        return (items.slice(*span).elements() for span in pairwise(bounds))

    def spans(self, starts: Indices, stops: Indices) -> "Lists":
        """A copy whose element i is `items[starts[i]:stops[i]]`."""
        if isinstance(self.items, Dense):
            values, offsets = gather(self.items.array, starts, stops)
            return Lists(Dense(values, self.items.native), offsets)
        lengths = stops - starts
        return Lists(self.items.take(ranges(starts, lengths)), offsets_of(lengths))

    def take(self, indices: Indices) -> "Lists":
        return self.spans(self.offsets[indices], self.offsets[indices + 1])

    def slice(self, start: int, stop: int) -> "Lists":
        offsets = self.offsets[start : stop + 1]
        return Lists(self.items.slice(int(offsets[0]), int(offsets[-1])), offsets - offsets[0])

    @property
    def nbytes(self) -> int:
        return self.items.nbytes + self.offsets.nbytes


@dataclass(eq=False)
class Objects(Block):
    """Arbitrary Python values in a list, such as the results of a user's function.

    `opaque` marks a field of mixed types, which a batch leaves as a list and never stacks.
    """

    values: list[Any]
    opaque: bool = False
    inputs: set[int] | None = None
    """The ids of the arrays that a mapped function was given (see `array_ids`).

    Where the values are views of such an array, one column may use its memory without a copy.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return Objects, (self.values, self.opaque)  # Ids mean nothing in another process.

    def __len__(self) -> int:
        return len(self.values)

    def elements(self) -> list[Any]:
        return self.values

    def take(self, indices: Indices) -> Block:
        return Objects(list(map(self.values.__getitem__, indices.tolist())), self.opaque)

    def slice(self, start: int, stop: int) -> Block:
        return Objects(self.values[start:stop], self.opaque)

    @property
    def nbytes(self) -> int:
        return _size_of_all(self.values)


class Mixed(Objects):
    """Interleaved columns: element i is element `order[i]` of the columns laid end to end.

    It acts as `Objects`, but a selection that falls in one column is a typed column again. So a
    batch is the same whether or not elements of other types were read in the same task.
    """

    def __init__(self, columns: list[Block], order: Indices) -> None:
        self.columns = columns
        self.order = order

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixed, (self.columns, self.order)

    @cached_property
    def values(self) -> list[Any]:  # type: ignore[override]
        return list(map(list(chain.from_iterable(self.columns)).__getitem__, self.order.tolist()))

    @cached_property
    def starts(self) -> Indices:
        return offsets_of([*map(len, self.columns)])

    @property
    def indices(self) -> list[Indices]:
        """For each column, the indices in this block of its elements."""
        return np.split(self.order.argsort(), self.starts[1:-1])

    def __len__(self) -> int:
        return len(self.order)

    def take(self, indices: Indices) -> Block:
        sorter = self.order[indices].argsort()
        rows, order = self.order[indices[sorter]], sorter.argsort()
        column_of = self.starts.searchsorted(rows, "right") - 1
        columns = [
            self.columns[k].take(rows[slice(*column_of.searchsorted([k, k + 1]))] - self.starts[k])
            for k in dict.fromkeys(column_of.tolist())
        ]
        if len(columns) > 1:
            return Mixed(columns, order)
        return columns[0].take(order) if columns else Objects([])

    def slice(self, start: int, stop: int) -> Block:
        return self.take(np.arange(start, stop))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns) + self.order.nbytes


@dataclass(eq=False)
class Nullable(Block):
    """A field that is null or missing in some elements.

    `states` has `PRESENT`, `NULL` or `ABSENT` for each. `values` holds an arbitrary placeholder
    wherever the state is not `PRESENT`.
    """

    values: Block
    states: NDArray[np.uint8]

    def __len__(self) -> int:
        return len(self.states)

    def elements(self) -> list[Any]:
        pairs = zip(self.values.elements(), self.states.tolist(), strict=True)
        return [None if state else value for value, state in pairs]

    def take(self, indices: Indices) -> "Nullable":
        return Nullable(self.values.take(indices), self.states[indices])

    def slice(self, start: int, stop: int) -> "Nullable":
        return Nullable(self.values.slice(start, stop), self.states[start:stop])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.states.nbytes


@dataclass(eq=False)
class Struct(Block):
    """Dicts or tuples, as a column for each field. A tuple's fields are keyed by their index.

    `kind` is `dict`, `tuple` or a named tuple's class.
    """

    fields: dict[Any, Block]
    count: int
    kind: type = dict

    def __len__(self) -> int:
        return self.count

    def elements(self) -> list[Any]:
        return list(self)

    def __iter__(self) -> Iterator[Any]:
        rows = zip(*self.fields.values(), strict=True) if self.fields else repeat((), self.count)
        if self.kind is not dict:
            return map(getattr(self.kind, "_make", tuple), rows)
        dicts = map(dict, map(zip, repeat(list(self.fields)), rows))
        nullable = {k: column for k, column in self.fields.items() if isinstance(column, Nullable)}
        if not nullable:
            return dicts
        made = list(dicts)
        for name, column in nullable.items():
            for index in np.flatnonzero(column.states == ABSENT).tolist():
                del made[index][name]
        return iter(made)

    def each(self, change: Callable[[Block], Block], count: int) -> "Struct":
        """Applies `change` to every column. The new columns must have `count` elements."""
        fields = {name: change(column) for name, column in self.fields.items()}
        return Struct(fields, count, self.kind)

    def take(self, indices: Indices) -> "Struct":
        return self.each(lambda column: column.take(indices), len(indices))

    def slice(self, start: int, stop: int) -> "Struct":
        return self.each(lambda column: column.slice(start, stop), stop - start)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.fields.values())


def offsets_of(lengths: Array | list[int]) -> Indices:
    """The running totals of `lengths`, after a leading 0: `[2, 3]` gives `[0, 2, 5]`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def ranges(starts: Indices, lengths: Indices) -> Indices:
    """`arange(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    if len(starts) and (starts - starts[0] == offsets[:-1]).all():
        return np.arange(starts[0], starts[0] + offsets[-1])
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def as_bytes(array: Array) -> NDArray[np.uint8]:
    """An array's memory, whatever its dtype. It is a view if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def row_bytes(array: Array) -> int:
    return array.itemsize * math.prod(array.shape[1:])


def gather(values: Array, starts: Indices, stops: Indices) -> tuple[Array, Indices]:
    """`values[start:stop]` for each pair, end to end, and their offsets."""
    offsets = offsets_of(stops - starts)
    out = np.empty((offsets[-1], *values.shape[1:]), values.dtype)
    if out.size:
        _core.gather(as_bytes(values), row_bytes(values), starts, stops, as_bytes(out))
    return out, offsets


def size_of(value: Any) -> int:
    """About how much memory a user's value holds. Shuffle windows, and so orders, depend on it."""
    if isinstance(value, np.ndarray):
        return 32 + value.nbytes
    if isinstance(value, str | bytes):
        return 48 + len(value)
    if isinstance(value, dict):
        return 64 + sum(map(size_of, value.values()))
    if isinstance(value, tuple):
        return 48 + sum(map(size_of, value))
    if isinstance(value, list):
        return 56 + _size_of_all(value)
    nbytes = getattr(value, "nbytes", None)
    return 32 + nbytes if isinstance(nbytes, int) else 32


def size_as_values(block: Block) -> int:
    """Estimates a block's size as Python values, from at most 16 of its elements.

    Unlike `nbytes`, it depends on the elements alone and not on the block's form. Shuffled orders
    depend on the result, so the sampling must not change.
    """
    sample = block.take(np.arange(0, len(block), len(block) // 16 + 1)).elements()
    return sum(map(size_of, sample)) * len(block) // max(len(sample), 1)


def _size_of_all(values: list[Any]) -> int:
    """Estimates the size of a list's items from at most 4. Orders depend on this sample too."""
    sample = values[:: len(values) // 4 + 1]
    return sum(map(size_of, sample)) * len(values) // max(len(sample), 1)
