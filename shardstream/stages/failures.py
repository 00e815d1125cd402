"""How a stage goes on after an element has failed, and how the trainer comes to hear of it.

The stage stays one to one, and gives a `Failed` in the element's place: `Catching` does that for a
function of one element, and `isolated` for work on a whole block. The next stage, from
`on_error.py`, takes those out again and adds them to the `Tallies` of the running task.
"""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardstream.blocks.columns import Block, Indices, Mixed, Objects
from shardstream.blocks.concatenate import join
from shardstream.blocks.ownership import copy_objects
from shardstream.errors import ElementError, PositionError, ShardstreamError, UnknownFieldError
from shardstream.stages.base import Stage, name_of

T = TypeVar("T")

_LONGEST_SUMMARY = 300


class Failed(Exception):
    """Stands for an element on which a stage raised `error`. It can always be pickled."""

    def __init__(self, error: Any) -> None:
        self._error = error
        """The exception or, after a trip from another process, its parts."""

    def __reduce__(self) -> tuple[Any, ...]:
        from shardstream.workers.reports import Failure

        error = self._error
        return Failed, (Failure.of(error) if isinstance(error, BaseException) else error,)

    @property
    def error(self) -> BaseException:
        return self._error if isinstance(self._error, BaseException) else self._error.chained()

    @property
    def summary(self) -> str:
        """The error's class and the start of its message, on one line."""
        text = " ".join(traceback.format_exception_only(self.error))
        return " ".join(text[:_LONGEST_SUMMARY].split())


def _is_about_element(error: Exception) -> bool:
    """Whether an error may be an element's fault, and not that of the files or the machine."""
    if isinstance(error, ShardstreamError):
        return isinstance(error, ElementError | PositionError | UnknownFieldError)
    return not isinstance(error, MemoryError)


@dataclass(eq=False)
class Catching:
    """Calls `fn`, and returns a `Failed` if that fails. With `raises`, it raises the `Failed`."""

    fn: Callable[..., Any]
    raises: bool = False

    @property
    def __name__(self) -> str:
        return name_of(self.fn)

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.fn(*arguments)
        except Exception as error:
            if not _is_about_element(error):
                raise
            if self.raises:
                raise Failed(error) from None
            return Failed(error)


def isolated(work: Callable[[Block], Block], block: Block) -> Block:
    """The result of `work`, with a `Failed` for each element on which it raises one.

    Those are found by halving the block. Each try is on a copy, as `work` may change its input.
    """
    count = len(block)
    try:
        return work(copy_objects(block.take(np.arange(count))))
    except Failed as failed:
        if count == 1:
            return Objects([failed])
    halves = block.slice(0, count // 2), block.slice(count // 2, count)
    return join([isolated(work, half) for half in halves])


def failed_rows(block: Block) -> Indices:
    """The rows of a block that hold a `Failed`, in ascending order."""
    if isinstance(block, Mixed):
        columns = zip(block.columns, block.indices, strict=True)
        return np.sort(np.concatenate([rows[failed_rows(column)] for column, rows in columns]))
    values = block.values if isinstance(block, Objects) else ()
    return np.array([row for row, value in enumerate(values) if type(value) is Failed], np.int64)


class Report(NamedTuple):
    """What the trainer is told of one failure."""

    seen: int
    """The tally's `seen` at the time of the failure, counting this element."""
    element: tuple[Any, ...]
    """Identifies the element, so that a failure is counted once if its chunk is made again."""
    where: str
    summary: str
    failed: Failed


@dataclass
class Tally:
    """How many elements a stage has seen, and which of them failed."""

    seen: int = 0
    reports: list[Report] = field(default_factory=list)


class Tallies:
    """The tally of each stage that a task runs."""

    def __init__(self) -> None:
        self._by_stage: defaultdict[Stage, Tally] = defaultdict(Tally)

    def collecting(self, outputs: Iterator[T]) -> Iterator[T]:
        """The same outputs. Whatever fails while one is being made is tallied here."""
        while True:
            with self.in_use():
                output = next(outputs, None)
            if output is None:
                return
            yield output

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def take(self, numbers: dict[Stage, int]) -> dict[int, Tally]:
        """What has been tallied since the last call, by the number of each stage."""
        taken = {numbers[s]: tally for s, tally in self._by_stage.items() if s in numbers}
        self._by_stage.clear()
        return taken


_in_use: ContextVar[Tallies | None] = ContextVar("tallies", default=None)


def tally_of(stage: Stage) -> Tally:
    """The stage's tally in the running task. Outside a task, as in a trial run, it is not kept."""
    return (_in_use.get() or Tallies())._by_stage[stage]
