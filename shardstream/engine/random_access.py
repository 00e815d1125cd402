"""Reading single elements of a dataset by position, from any number of threads at once."""

from threading import get_ident
from typing import Any

from shardstream.engine.runner import Runner
from shardstream.engine.tasks import ReadTask
from shardstream.stages.base import FIRST, Stage
from shardstream.storage.address_space import explaining_limit


class RandomAccess:
    """Lends each call a runner of its own, so that no lock is held while a user's function runs.

    A runner keeps the chunks that it last computed, so a thread gets the one that it had before if
    that is free. There are never more runners than there have been calls at one time.
    """

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._idle: dict[int, Runner] = {}
        """By the thread that last used each."""

    @explaining_limit()
    def element(self, position: int) -> Any:
        runner = self._borrow()
        try:
            task = ReadTask(runner.job.numbers[self._stage], FIRST, range(position, position + 1))
            ((_, block),) = runner.start(task)
            return block.elements()[0]
        finally:
            self._idle[get_ident()] = runner

    def _borrow(self) -> Runner:
        try:
            runner = self._idle.pop(get_ident(), None) or self._idle.popitem()[1]
        except KeyError:
            return Runner(self._stage)
        return Runner(self._stage) if runner.closed else runner  # As it is after a fork.
