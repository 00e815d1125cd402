"""The base class of streams, and how one goes on with another number of ranks.

When ranks stop, each is somewhere else: one is in the middle of a chunk, and another has just begun
a later one. Each stage finds its **frontier**, the furthest point that any rank has begun. What an
old rank had left before the frontier is a `Leftover`. The new ranks share the leftovers out and
give them first, by running the stage as the old rank would have. Then they go on from the frontier.
So no element is lost or repeated.

Until they have been given, the leftovers are part of the stage's mark, which is then the dict
`{"leftovers": [...], "then": mark}`. So a state saved among them resumes, or reshards, like any
other. If the ranks change their `sharding` too, each leftover says which it was dealt by.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardstream.engine.runner import Runner
from shardstream.engine.streams.cursor import Cursor, Mark, MarkedBlocks, StreamReader
from shardstream.order.dealing import Rank
from shardstream.stages.base import FOREVER, Epoch

END = "end"
"""The mark of a stream that has nothing more to give on this rank."""

_MOST_REPLAYS = 4
"""Leftovers are split so that ranks get equal shares, but each part runs its leftover once more."""

Frontier: TypeAlias = tuple[Mark, Sequence[int | None]]
"""A new rank's mark, and the `until` of each old rank's leftover, or None where it has none."""


class Context(NamedTuple):
    """What a stream is run with: who runs its tasks, in which epoch, and for which rank."""

    runner: Runner
    epoch: Epoch
    rank: Rank = Rank()

    def as_rank(self, index: int = 0, world_size: int = 1, local: bool | None = None) -> "Context":
        """The context of another rank, by default the only one, which reads the whole stream."""
        local = self.rank.local if local is None else local
        return self._replace(
            rank=replace(self.rank, index=index, world_size=world_size, local=local)
        )


class Leftover(NamedTuple):
    """Every `step`th element that an old rank had left, from its `cursor` up to `until`."""

    rank: int
    world_size: int
    cursor: Cursor
    until: int
    step: int = 1
    local: bool | None = None
    """Whether the old rank had `sharding="local"`. None if it had the present ranks' sharding."""

    def stored(self) -> list[Any]:
        return list(self[:-1] if self.local is None else self)

    def skipping(self, count: int) -> "Leftover":
        mark, offset = self.cursor
        return self._replace(cursor=[mark, offset + count * self.step])


class Stream(ABC):
    """How one stage runs as a stream. A subclass writes `blocks` and `frontier`."""

    @abstractmethod
    def blocks(self, context: Context, mark: Mark, until: int) -> MarkedBlocks:
        """The stage's output from `mark` on.

        It stops at `until`, which counts what the stage's marks count: chunks, windows or passes.
        """

    @abstractmethod
    def frontier(self, cursors: list[Cursor], rank: Rank) -> Frontier:
        """Where the new `rank` goes on, given the cursor of every old rank."""

    def pass_without_leftovers(self, mark: Mark) -> tuple[int, ...]:
        """What a subclass writes for `pass_of`, which callers use."""
        return ()

    def run(self, context: Context, mark: Mark = None) -> MarkedBlocks:
        """The stage's output from `mark` to the end, beginning with any leftovers in the mark."""
        if isinstance(mark, dict):
            return self._leftovers_first(context, mark)
        return iter(()) if mark == END else self.blocks(context, mark, FOREVER)

    def open(self, context: Context, cursor: Cursor | None = None) -> StreamReader:
        return StreamReader(partial(self.run, context), cursor)

    def pass_of(self, mark: Mark) -> tuple[int, ...]:
        """Which pass of each repeat in this stream a mark is in. `bucket_batch` needs to know."""
        plain = _leftovers(mark)[0].cursor[0] if isinstance(mark, dict) else mark
        return self.pass_without_leftovers(plain)

    def reshard(self, cursors: Sequence[Cursor], rank: Rank) -> Cursor:
        """The cursor from which the new `rank` goes on, given the cursor of every old rank."""
        leftovers, own = [], []
        for mark, offset in cursors:
            if isinstance(mark, dict):
                first, *others = _leftovers(mark)
                leftovers += [first.skipping(offset), *others]
                mark, offset = mark["then"], 0
            own.append([mark, offset])
        then, untils = self.frontier(own, rank)
        for old, until in enumerate(untils):
            if until is not None:
                leftovers.append(Leftover(old, len(own), own[old], until))
        mine = _share(leftovers, rank)
        return [{"leftovers": [one.stored() for one in mine], "then": then} if mine else then, 0]

    def _leftovers_first(self, context: Context, mark: dict[str, Any]) -> MarkedBlocks:
        for number, left in enumerate(_leftovers(mark)):
            old = context.as_rank(left.rank, left.world_size, left.local)
            reader = StreamReader(partial(self.blocks, old, until=left.until), left.cursor)
            later, step = mark["leftovers"][number + 1 :], left.step
            while count := reader.ready():
                here = {**mark, "leftovers": [left._replace(cursor=reader.cursor).stored(), *later]}
                block = reader.read(count)
                yield here, block if step == 1 else block.take(np.arange(0, count, step))
                reader.skip(-count % step)
        yield from self.run(context, mark["then"])


def frontier_at_end(cursors: list[Cursor]) -> Frontier | None:
    """If some rank has finished, the frontier is the end, and the others' rest is all leftovers."""
    if all(mark != END for mark, _ in cursors):
        return None
    return END, [None if mark == END else FOREVER for mark, _ in cursors]


def with_old_sharding(cursor: Any, local: bool) -> Any:
    """The cursor, with the old ranks' sharding noted in each leftover that has none, at any depth.

    >>> with_old_sharding([{"leftovers": [[0, 2, [4, 1], 6, 1]], "then": 6}, 0], local=True)
    [{'leftovers': [[0, 2, [4, 1], 6, 1, True]], 'then': 6}, 0]
    """
    if isinstance(cursor, list):
        return [with_old_sharding(inner, local) for inner in cursor]
    if not isinstance(cursor, dict):
        return cursor
    noted = [
        left._replace(cursor=with_old_sharding(left.cursor, local), local=local)
        if left.local is None
        else left
        for left in _leftovers(cursor)
    ]
    then = with_old_sharding(cursor["then"], local)
    return {"leftovers": [left.stored() for left in noted], "then": then}


def _leftovers(mark: dict[str, Any]) -> list[Leftover]:
    return [Leftover(*stored) for stored in mark["leftovers"]]


def _share(leftovers: list[Leftover], rank: Rank) -> list[Leftover]:
    """A rank's parts of the leftovers. Each is split by stride, and the parts are dealt in turn."""
    world = rank.world_size
    ways = min(world, -(-_MOST_REPLAYS * world // max(len(leftovers), 1)))
    parts = (divmod(n, ways) for n in range(rank.index, len(leftovers) * ways, world))
    return [
        leftovers[k].skipping(part)._replace(step=leftovers[k].step * ways) for k, part in parts
    ]
