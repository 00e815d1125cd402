"""The order in which a stream gives its chunks, and each rank's share of them.

One process takes the chunks one by one. `W` ranks take them in rounds of `W`: the positions of a
round are dealt among the ranks, and a rank's share of them is its own chunk. So a rank's chunks are
as large as a single process's, and all ranks move through the order side by side. Rank `r`'s chunk
of the round that begins at chunk `n` has the number `n + r`.

To ranks with `sharding="local"`, a round is what a step is with a known length.
"""

from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Indices, offsets_of, ranges
from shardstream.order.arithmetic import groups_of, key_of, positions_of
from shardstream.order.dealing import KeptLanes, Rank, lanes_at
from shardstream.order.lanes import Lanes, Layout, end_to_end, shuffled
from shardstream.stages.base import Epoch, Request, Stage, StageFlag
from shardstream.stages.chain import Chain, ChainStage
from shardstream.stages.combining import Concat
from shardstream.stages.ordering import Shuffle
from shardstream.stages.periods import lanes_to_deal_by
from shardstream.stages.shared_tables import lanes_over

_lane_keys: WeakKeyDictionary[Shuffle, tuple[int, ...]] = WeakKeyDictionary()


class ChunkOrder:
    """The chunks of `stage`, which is the end of a chain, or a shuffle of a stream.

    A chain's chunks come in order. A shuffle permutes those of its input or, if that is a concat,
    those of all its parts together.
    """

    def __init__(self, stage: Stage) -> None:
        self._shuffle = stage if isinstance(stage, Shuffle) else None
        source = self._shuffle.input if self._shuffle else stage
        parts = source.parts if isinstance(source, Concat) else (source,)
        self.chains = [p.chain if isinstance(p, ChainStage) else Chain(p, ()) for p in parts]
        self._sizes = np.array([chain.size for chain in self.chains])
        self._lengths = np.array([chain.base.length or 0 for chain in self.chains])
        self._firsts = offsets_of(np.array([chain.count for chain in self.chains]))
        self.count = int(self._firsts[-1])

    @property
    def exists(self) -> bool:
        """Whether there are chunks to order: they are ranges of positions, so need a length."""
        if self._shuffle and self._shuffle.flags & (StageFlag.ENDLESS | StageFlag.GENERATED):
            return False
        return all(chain.base.length is not None for chain in self.chains)

    def inputs(self, numbers: range, epoch: Epoch, rank: Rank) -> list[tuple[int, Chain, Indices]]:
        """Each of a rank's chunks: its number, the chain to run, and the positions to run it on.

        A chunk that draws on several parts of a concat is listed once for each.
        """
        if not rank.shares_streams:
            spans = zip(numbers, *self._spans(numbers, epoch), strict=False)
            return [(n, self.chains[k], np.arange(at, at + size)) for n, k, at, size in spans]
        return [
            (number, self.chains[part], positions)
            for number in numbers
            for part, positions in self._share(number - rank.index, epoch, rank)
        ]

    def requests(self, numbers: range, epoch: Epoch, rank: Rank) -> list[Request]:
        """The positions that these chunks are made of, as one request for each part."""
        if not rank.shares_streams:
            parts, starts, lengths = self._spans(numbers, epoch)
            return [
                Request(self.chains[part].base, ranges(starts[at], lengths[at]), epoch)
                for part, at in groups_of(parts)
            ]
        found: dict[Chain, list[Indices]] = {}
        for _, chain, positions in self.inputs(numbers, epoch, rank):
            found.setdefault(chain, []).append(positions)
        return [Request(chain.base, np.concatenate(at), epoch) for chain, at in found.items()]

    @cached_property
    def layout(self) -> Layout | None:
        """The runs of the inputs, counted in chunks."""
        if not any(chain.layout for chain in self.chains):
            return None
        return end_to_end([c.layout or Layout(np.arange(c.count + 1), 0) for c in self.chains])

    @cached_property
    def chunk_lanes(self) -> Lanes | None:
        """The lanes in which a shuffle permutes the chunks, if it has any."""
        shuffle = self._shuffle
        if not (shuffle and shuffle.local):
            return None
        layout = ChunkOrder(shuffle.replace(input=shuffle.laid_out)).layout
        return lanes_over(layout, shuffle.window_bytes)

    @cached_property
    def _position_lanes(self) -> KeptLanes:
        return 1 if self._shuffle else lanes_to_deal_by(self.chains[0].base)

    def deals_whole_rounds(self, position: int) -> bool:
        """Whether local ranks deal the round that ends here as one step, and not row by row.

        With no lanes, that gives each rank consecutive positions. After a repeat or a mix those
        could be of several passes, and ranks would give the same elements at the same time.
        """
        repeated = any(StageFlag.REPEATED in chain.base.flags for chain in self.chains)
        return not repeated or lanes_at(self._position_lanes, position) > 1

    def _share(self, first: int, epoch: Epoch, rank: Rank) -> list[tuple[int, Indices]]:
        """A rank's positions in the round that begins at chunk `first`, for each part."""
        parts, starts, lengths = self._spans(range(first, first + rank.world_size), epoch)
        even = len(self.chains) > 1 or lengths.min() == lengths.max()
        if self.chunk_lanes and len(parts) == rank.world_size and (even or rank.local):
            # Here the chunks themselves are in lanes, so a whole one keeps a rank to its shards.
            own, lanes = rank.index, self.chunk_lanes.count
            if rank.local:
                own = int(rank.positions(np.array([first]), self.count, lanes)[0]) - first
            return [(int(parts[own]), np.arange(starts[own], starts[own] + lengths[own]))]
        bounds = offsets_of(lengths) + first * self._sizes[0]
        start, stop = int(bounds[0]), int(bounds[-1])
        rows, steps = np.arange(start, stop, rank.world_size), None
        if rank.local and self.deals_whole_rounds(stop - 1):
            steps = range(start, stop, max(len(rows), 1) * rank.world_size)
        mine = rank.positions(rows, stop, self._position_lanes, steps)
        mine = np.sort(mine[mine < stop])
        chunk = bounds.searchsorted(mine, "right") - 1
        positions = starts[chunk] + mine - bounds[chunk]
        return [(part, positions[at]) for part, at in groups_of(parts[chunk])]

    def _spans(self, chunks: range, epoch: Epoch) -> tuple[Indices, Indices, Indices]:
        """The part of the concat, first position and length of each of these chunks that exists."""
        numbers = positions_of(range(chunks.start, min(chunks.stop, self.count), chunks.step))
        if self._shuffle:
            key = key_of(self._shuffle.key(epoch), "chunks")
            numbers = shuffled(numbers, self.count, self.chunk_lanes, key)
        parts = np.searchsorted(self._firsts, numbers, side="right") - 1
        starts = (numbers - self._firsts[parts]) * self._sizes[parts]
        return parts, starts, np.minimum(self._lengths[parts] - starts, self._sizes[parts])


def chunk_lanes_key(shuffle: Shuffle) -> tuple[int, ...]:
    """What a stream's shuffle depends on besides its `order_key`: the lanes of its chunks."""
    if shuffle not in _lane_keys:
        key: tuple[int, ...] = ()
        if (order := ChunkOrder(shuffle)).exists and (lanes := order.chunk_lanes):
            key = lanes.count, lanes.window, _core.crc32c(np.ascontiguousarray(lanes.layout.bounds))
        _lane_keys[shuffle] = key
    return _lane_keys[shuffle]
