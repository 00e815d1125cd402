"""Which elements of a known length make up each of a rank's batches.

With batch size `B` on `W` ranks, step `s` holds elements `s*B*W` to `(s+1)*B*W` of the one order
that a single process would see. So a position in that order means the same for any batch size and
world size, and a checkpoint needs nothing else.

To get there, a `ShareStage` is put in front of the pipeline's last `batch`. It reorders that
stage's input so that batch number `k` holds the elements of rank `k % W`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.order.dealing import KeptLanes, Rank
from shardstream.stages.base import Reordering, Request, Stage, walk
from shardstream.stages.batching import Batch
from shardstream.stages.bucketing import BucketBatch
from shardstream.stages.chain import OneToOne
from shardstream.stages.cutting import Unbatch
from shardstream.stages.on_error import ReplaceFailed
from shardstream.stages.planned_buckets import PlannedBuckets


def per_rank_batch(root: Stage) -> Batch | None:
    """The last batch, if only one-to-one stages follow it. Each rank fills its own."""
    while isinstance(root, OneToOne):
        root = root.input
    return root if isinstance(root, Batch) else None


def gives_batches(root: Stage) -> bool:
    """Whether the pipeline's elements are batches, made per rank or not."""
    kinds = Batch, BucketBatch, PlannedBuckets, Unbatch
    last = next((s for s in reversed(walk(root)) if isinstance(s, kinds)), None)
    return isinstance(last, Batch | BucketBatch | PlannedBuckets)


def with_batch_size(root: Stage, size: int) -> Stage:
    """The pipeline with another size of its per-rank batch, if it has one."""
    if per_rank_batch(root) is None:
        return root
    if isinstance(root, Batch):
        return root.replace(size=size)
    return root.with_inputs([with_batch_size(root.inputs[0], size)])


@dataclass(frozen=True)
class RankShare:
    """One rank's share of the positions from `start` to `stop`, `size` of them at each step."""

    rank: Rank
    start: int
    stop: int
    size: int
    lanes: KeptLanes | None
    """Given if the ranks are to rotate, or are local: see `Rank.positions`."""
    pad: bool
    """Whether the last step is filled with repeats, so that it is full on every rank."""
    padding_last: bool
    """Whether ranks take consecutive elements at that step, so the repeats go to the last ranks."""
    drops_some_ranks: bool = False
    """Whether a last step that is not full is taken by some ranks, and left out by the others."""

    @cached_property
    def step_size(self) -> int:
        """How many elements the ranks take between them at a step."""
        return self.size * self.rank.world_size

    @cached_property
    def count(self) -> int:
        """How many elements this rank takes in all."""
        if self.pad:
            return len(range(self.start, self.stop, self.step_size)) * self.size
        return len(range(self.start + self.rank.index, self.stop, self.rank.world_size))

    @cached_property
    def batches(self) -> range:
        """This rank's batches, numbered among all ranks', so that `random_map` tells them apart."""
        world = self.rank.world_size
        first = self.start // self.step_size * world + self.rank.index
        return range(first, first + -(-self.count // self.size) * world, world)

    @property
    def last_step(self) -> range:
        """The positions of the last step, over all ranks."""
        return range(self.start + (len(self.batches) - 1) * self.step_size, self.stop)

    @property
    def _steps(self) -> range:
        """The steps that local ranks may deal in their own way, and yet take the same elements."""
        partial = (self.stop - self.start) % self.step_size if self.drops_some_ranks else 0
        return range(self.start, self.stop - partial, self.step_size)

    def positions(self, slots: Indices) -> Indices:
        """The position for each slot, where row `i` of batch `k` is slot `k * size + i`.

        A slot that is only padding gets a position of `stop` or more.
        """
        batch, row = np.divmod(slots, self.size)
        step = (batch - self.batches.start) // self.rank.world_size
        rows = self.start + step * self.step_size + row * self.rank.world_size
        positions = self.rank.positions(rows, self.stop, self.lanes, self._steps)
        if not self.padding_last:
            return positions
        consecutive = self.last_step.start + self.rank.index * self.size + row
        return np.where(batch == self.batches[-1], consecutive, positions)

    def applied_to(self, root: Stage) -> Stage:
        """The pipeline whose elements at the positions `batches` are this rank's."""
        if per_rank_batch(root) is None:
            return ShareStage(root, self)
        (inner,) = root.inputs
        shared = ShareStage(inner, self) if isinstance(root, Batch) else self.applied_to(inner)
        if isinstance(root, ReplaceFailed):
            root = root.replace(whole_input=inner)
        return root.with_inputs([shared])


class ShareStage(Reordering):
    """Puts a rank's elements where the `batch` after it will look for them."""

    share: RankShare

    @cached_property
    def length(self) -> int | None:
        """The stage ends where this rank's last batch does, which cuts that batch short."""
        share = self.share
        return share.batches[-1] * share.size + (share.count - 1) % share.size + 1

    def plan(self, request: Request) -> list[Request]:
        share = self.share
        if share.rank.world_size == 1 and not share.pad:
            return [request.to(self.input, request.positions + share.start % share.size)]
        positions = share.positions(request.positions)
        if share.pad:  # Repeats come from the last step, whose shards are open already.
            last = share.last_step
            repeats = last.start + (positions - last.start) % len(last)
            positions = np.where(positions < share.stop, positions, repeats)
        return [request.to(self.input, positions)]
