"""Going through a whole dataset once, on workers or on a cluster."""

from collections.abc import Generator
from typing import TYPE_CHECKING, NamedTuple

from shardstream.blocks.columns import Block
from shardstream.engine.crews import crew_for
from shardstream.engine.flows import Scope
from shardstream.engine.ranks import current_ranks
from shardstream.engine.runner import Runner
from shardstream.stages.base import FIRST, Stage

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Pass(NamedTuple):
    workers: int | str = 0
    executor: "Executor | None" = None

    def blocks(self, root: Stage, *, alone: bool = True) -> Generator[Block, None, None]:
        """Epoch 0, in order. Unless the other ranks wait for it, `alone`, they share the cores."""
        world = 1 if alone else current_ranks(need_rank=False).world
        with Runner(root, crew_for(root, self.workers, executor=self.executor, world=world)) as run:
            for _, block in Scope(run, FIRST).source(root)(None):
                yield block
