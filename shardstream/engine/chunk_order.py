"""The order in which a dataset of unknown length gives its chunks."""

from functools import cached_property

import numpy as np

from shardstream.blocks.columns import Indices, offsets_of, ranges
from shardstream.order.arithmetic import groups_of, key_of, positions_of
from shardstream.order.lanes import Lanes, Layout, end_to_end, shuffled
from shardstream.stages.base import Epoch, Request, Stage, Trait
from shardstream.stages.combining import Concat
from shardstream.stages.local import Chunks, Local
from shardstream.stages.ordering import Shuffle


class ChunkOrder:
    """A chain's come as they lie. A shuffle permutes those of its input, or of all its parts."""

    def __init__(self, stage: Stage) -> None:
        self._shuffle = stage if isinstance(stage, Shuffle) else None
        source = self._shuffle.input if self._shuffle else stage
        parts = source.parts if isinstance(source, Concat) else (source,)
        self._parts = [p.chunks if isinstance(p, Local) else Chunks(p, ()) for p in parts]
        self._starts = offsets_of(np.array([chunks.count for chunks in self._parts]))
        self.count = int(self._starts[-1])

    @property
    def exists(self) -> bool:
        """Chunks are ranges of positions, which the chains' inputs must have."""
        if self._shuffle and self._shuffle.traits & (Trait.ENDLESS | Trait.GENERATED):
            return False
        return all(chunks.base.length is not None for chunks in self._parts)

    def chosen(self, units: range, epoch: Epoch) -> list[tuple[Chunks, int]]:
        parts, numbers = self._place(units, epoch)
        return [(self._parts[k], n) for k, n in zip(parts.tolist(), numbers.tolist(), strict=True)]

    def requests(self, units: range, epoch: Epoch) -> list[Request]:
        """What these chunks are made of."""
        parts, numbers = self._place(units, epoch)
        requests = []
        for part, at in groups_of(parts):
            chunks = self._parts[part]
            starts = numbers[at] * chunks.size
            lengths = np.minimum((chunks.base.length or 0) - starts, chunks.size)
            requests.append(Request(chunks.base, ranges(starts, lengths), epoch))
        return requests

    @cached_property
    def layout(self) -> Layout | None:
        if not any(chunks.layout for chunks in self._parts):
            return None
        return end_to_end([c.layout or Layout(np.arange(c.count + 1), 0) for c in self._parts])

    @cached_property
    def _lanes(self) -> Lanes | None:
        return Lanes.over(self.layout) if self._shuffle and self._shuffle.local else None

    def _place(self, units: range, epoch: Epoch) -> tuple[Indices, Indices]:
        numbers = positions_of(units)
        if self._shuffle:
            key = key_of(self._shuffle.key(epoch), "chunks")
            numbers = shuffled(numbers, self.count, self._lanes, key)
        parts = np.searchsorted(self._starts, numbers, side="right") - 1
        return parts, numbers - self._starts[parts]
