"""Going through a whole dataset once, on workers or on a cluster."""

from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from shardstream.blocks.columns import Block
from shardstream.engine.backends import backend_for
from shardstream.engine.ranks import current_rank
from shardstream.engine.runner import Runner
from shardstream.engine.streams import stream_of
from shardstream.engine.streams.resharding import Context
from shardstream.stages.base import FIRST, Stage
from shardstream.storage.address_space import explaining_limit

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Pass(NamedTuple):
    """Where a pass over a whole dataset runs: here, on `workers` processes, or on an executor."""

    workers: int | str = 0
    executor: "Executor | None" = None

    def blocks(self, root: Stage, *, alone: bool = True) -> Generator[Block, None, None]:
        """Yields the blocks of epoch 0, in order.

        By default the other ranks are taken to be waiting, so this one may use every core. If all
        ranks make the pass at once, give `alone=False`, and they divide the cores.
        """
        with explaining_limit(), self.runner(root, alone=alone) as runner:
            for _, block in stream_of(root).run(Context(runner, FIRST)):
                yield block
            runner.meter.failures.end()

    def runner(self, root: Stage, *, alone: bool = True) -> "closing[Runner]":
        """A runner of the pipeline's tasks, to be used in a `with` statement."""
        if self.executor is None:
            world = None if alone else current_rank(need_index=False).world_size
            return closing(Runner(root, backend_for(root, self.workers, world)))
        from shardstream.passes.executor import ExecutorBackend

        return closing(Runner(root, ExecutorBackend(self.executor)))
