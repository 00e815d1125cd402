"""Who the ranks are, and which elements each gets.

At step `s` the ranks together hold elements `s*B*W` to `(s+1)*B*W` of the one order that a single
process would see, so a position in that order means the same for any batch size and world size.
"""

import os
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.errors import UsageError
from shardstream.stages.base import Reordering, Request, Stage
from shardstream.stages.batching import Batch
from shardstream.stages.local import Transform


class Ranks(NamedTuple):
    rank: int = 0
    world: int = 1


def current_ranks(*, need_rank: bool) -> Ranks:
    """From `torch.distributed` if the program has initialised it, and else the environment."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Ranks(distributed.get_rank(), distributed.get_world_size())
    world = os.environ.get("WORLD_SIZE") or "1"
    rank = os.environ.get("RANK") or ("0" if world == "1" or not need_rank else "")
    if not (rank.isdecimal() and world.isdecimal() and int(rank) < int(world)):
        raise UsageError(
            f"The environment has WORLD_SIZE={world} and RANK={rank}, which name no rank. Set "
            "both, initialise torch.distributed first, or give the Loader rank= and world_size=."
        )
    return Ranks(int(rank), int(world))


def ranks_here(world: int) -> int:
    """How many ranks share this machine. Without word from the launcher, eight at most."""
    stated = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(stated), 1) if stated.isdecimal() else min(world, 8)


def per_rank_batch(root: Stage) -> Batch | None:
    """The last batch, if only one-to-one stages follow it."""
    while isinstance(root, Transform):
        root = root.input
    return root if isinstance(root, Batch) else None


@dataclass(frozen=True)
class Deal:
    """One rank's share of the elements from `start` to `stop`, `size` of them at each step.

    With `pad`, every step is full on every rank.
    """

    ranks: Ranks
    start: int
    stop: int
    size: int
    pad: bool

    @cached_property
    def stride(self) -> int:
        """How many elements the ranks take between them at a step."""
        return self.size * self.ranks.world

    @cached_property
    def count(self) -> int:
        if self.pad:
            return len(range(self.start, self.stop, self.stride)) * self.size
        return len(range(self.start + self.ranks.rank, self.stop, self.ranks.world))

    @cached_property
    def steps(self) -> range:
        """This rank's batches, numbered among all ranks', so that `random_map` tells them apart."""
        rank, world = self.ranks
        first = self.start // self.stride * world + rank
        return range(first, first + -(-self.count // self.size) * world, world)

    def positions(self, slots: Indices) -> Indices:
        """The element in each slot. Slot `i` of batch number `k` is `k * size + i`."""
        batch, row = np.divmod(slots, self.size)
        step = (batch - self.steps.start) // self.ranks.world
        within: Indices = step * self.stride + row * self.ranks.world + self.ranks.rank
        return self.start + within

    def rebuilt(self, root: Stage) -> Stage:
        """The pipeline whose elements at `steps` are this rank's."""
        if per_rank_batch(root) is None:
            return Share(root, self)
        (inner,) = root.inputs
        return root.over([Share(inner, self) if isinstance(root, Batch) else self.rebuilt(inner)])


class Share(Reordering):
    deal: Deal

    @cached_property
    def length(self) -> int | None:
        """It ends where this rank's last batch does, which cuts that batch short."""
        deal = self.deal
        return deal.steps[-1] * deal.size + (deal.count - 1) % deal.size + 1

    def plan(self, request: Request) -> list[Request]:
        deal = self.deal
        if deal.ranks.world == 1 and not deal.pad:
            return [request.to(self.input, request.positions + deal.start % deal.size)]
        positions = deal.positions(request.positions)
        if deal.pad:  # Repeats come from the last step, whose records are at hand.
            last = range(deal.start, deal.stop, deal.stride)[-1]
            repeats = last + (positions - last) % (deal.stop - last)
            positions = np.where(positions < deal.stop, positions, repeats)
        return [request.to(self.input, positions)]
