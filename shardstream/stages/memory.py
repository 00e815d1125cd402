"""Sources whose elements are already in memory. They give copies, which a function may change."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, Dense, Objects
from shardstream.blocks.describing import spec_of_block
from shardstream.blocks.hashing import content_key
from shardstream.blocks.joining import join
from shardstream.blocks.owning import keeper, unshared
from shardstream.blocks.spec import Spec
from shardstream.stages.base import Answers, Request, Stage, Trait

_SMALL_PART_BYTES = 1 << 18
_SMALL_PART_ITEMS = 1 << 12


def _sample(length: int) -> list[int]:
    """A few positions, which are enough to tell one dataset from another that was not meant."""
    return [k * (length - 1) // 7 for k in range(8 if length else 0)]


class Items(Stage):
    items: Sequence[Any]

    @property
    def plain(self) -> bool:
        return type(self.items) in (list, tuple, range)

    @property
    def call(self) -> str:
        return f"from_items({type(self.items).__name__})"

    @property
    def settings(self) -> tuple[Any, ...]:
        length = len(self.items)
        sample = [self.items[position] for position in _sample(length)] if self.plain else []
        return "items", length, content_key(sample)

    @property
    def adds(self) -> Trait:
        return Trait(0) if self.plain else Trait.USER

    @cached_property
    def length(self) -> int | None:
        return len(self.items)

    def finish(self, request: Request, answers: Answers) -> Block:
        items = self.items
        if isinstance(items, range) and max(abs(items.start), abs(items.stop)) < 1 << 62:
            return Dense(request.positions * items.step + items.start, native=True)
        values, keep = [], keeper(set())
        for position in request.positions.tolist():
            try:
                values.append(keep(items[position]))
            except Exception as error:
                error.add_note(f"In {self.call}, on item {position}.")
                raise
        return Objects(values)


class Arrays(Stage):
    block: Block
    name: str = "from_arrays"

    @property
    def call(self) -> str:
        return f"{self.name}()"

    @property
    def settings(self) -> tuple[Any, ...]:
        sample = self.block.take(np.array(_sample(len(self.block)), np.int64))
        return "arrays", len(self.block), content_key(sample.elements())

    @cached_property
    def length(self) -> int | None:
        return len(self.block)

    @cached_property
    def spec(self) -> Spec | None:
        return spec_of_block(self.block)

    @cached_property
    def weight(self) -> float | None:
        return self.block.nbytes / max(len(self.block), 1)

    def finish(self, request: Request, answers: Answers) -> Block:
        return unshared(self.block.take(request.positions))


def coalesced(parts: Sequence[Stage]) -> list[Stage]:
    """Small neighbours made one, so that a read does not pay for each of them."""

    def family(part: Any) -> Hashable:
        if isinstance(part, Items) and part.plain and len(part.items) <= _SMALL_PART_ITEMS:
            return Items
        if isinstance(part, Arrays) and part.block.nbytes <= _SMALL_PART_BYTES:
            return repr(part.spec)
        return None

    merged: list[Stage] = []
    for key, run in groupby(parts, family):
        members: list[Any] = list(run)
        if key is None or len(members) == 1:
            merged += members
        elif key is Items:
            merged.append(Items(list(chain.from_iterable(part.items for part in members))))
        else:
            merged.append(Arrays(join([part.block for part in members])))
    return merged
