"""Unlike columns in one block."""

from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, Indices, Objects, offsets_of


class Mixed(Objects):
    """Python values, of which the i-th is element `order[i]` of the columns laid end to end.

    A selection from one column alone is a column again. So a batch is the same whether or not
    unlike elements shared its task.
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
    def places(self) -> list[Indices]:
        """Where each column's elements stand."""
        return np.split(self.order.argsort(), self.starts[1:-1])

    def __len__(self) -> int:
        return len(self.order)

    def take(self, indices: Indices) -> Block:
        sorter = self.order[indices].argsort()
        rows, order = self.order[indices[sorter]], sorter.argsort()
        owners = self.starts.searchsorted(rows, "right") - 1
        columns = [
            self.columns[k].take(rows[slice(*owners.searchsorted([k, k + 1]))] - self.starts[k])
            for k in dict.fromkeys(owners.tolist())
        ]
        if len(columns) > 1:
            return Mixed(columns, order)
        return columns[0].take(order) if columns else Objects([])

    def slice(self, start: int, stop: int) -> Block:
        return self.take(np.arange(start, stop))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns) + self.order.nbytes
