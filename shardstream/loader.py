"""The Loader: a dataset's epochs for one rank, made by worker processes.

The adapters read `_root`, `_place` and `_turn`, clear `_restarts`, and override `_trained`, `_move`
and `_finished`. They use no other private member.
"""

import logging
import warnings
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any, Self

from shardstream.arguments import one_of, whole, whole_or_none, worker_count
from shardstream.dataset import Dataset, stage_of
from shardstream.engine.crews import crew_for
from shardstream.engine.ranks import Ranks, current_ranks
from shardstream.engine.runner import Runner
from shardstream.engine.schedules import Place, Schedule, schedule_of
from shardstream.engine.states import check_identity, read_state, state_of
from shardstream.engine.stats import Stats
from shardstream.engine.usage import Usage
from shardstream.errors import ShardstreamWarning, UsageError
from shardstream.stages.base import Trait

_RESTARTS_BEFORE_WARNING = 2
_ABANDONED = (
    "An epoch keeps being left early, and starts again in the same order. To go on, keep one "
    "iterator; for short epochs, give the Loader steps=; to skip the rest of one, call set_epoch."
)
_PINNED = (
    "Every epoch has the same order, because a shuffle before take, skip or a slice keeps its "
    "first. Shuffle again after it, give the Loader steps= for take, or say reshuffle=False."
)
_LEFT_OUT = (
    "Leaving out the last {} of the epoch's elements, so that {} ranks take equal steps. "
    "remainder='pad' keeps them."
)


class Loader:
    """Gives one epoch each time it is iterated. The batches do not depend on `workers`.

    `workers=0` runs in this process, and `"auto"` shares the cores among this machine's ranks.
    Each worker runs `prefetch` tasks ahead. `rank` and `world_size` are looked up if left out.
    `remainder` says what becomes of the last elements when the ranks cannot share them evenly:
    `"drop"`, `"pad"` (with repeats, marked in `__valid__`) or `"uneven"`. `steps` ends each epoch
    early. `timeout` is how many seconds a worker may go without a result.

    >>> with ss.Loader(ss.from_items(range(5)).batch(2), workers=2) as loader:
    ...     len(loader), list(loader)
    (3, [array([0, 1]), array([2, 3]), array([4])])
    """

    def __init__(
        self,
        ds: Dataset,
        *,
        workers: int | str = "auto",
        prefetch: int = 2,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: str = "drop",
        steps: int | None = None,
        timeout: float | None = None,
    ) -> None:
        self._root = stage_of(ds, "Loader")
        self._workers = worker_count(workers)
        self._prefetch = whole("prefetch", prefetch)
        self._ranks = _given_ranks(rank, world_size)
        self._remainder = one_of("remainder", remainder, "drop", "pad", "uneven")
        self._steps = whole_or_none("steps", steps)
        if timeout is not None and not (
            isinstance(timeout, int | float) and timeout > 0 and self._workers
        ):
            raise UsageError("timeout must be seconds above 0, and needs workers to stop.")
        self._timeout = timeout
        self._start = Place()
        """Where the next iteration begins."""
        self._place = Place()
        """What has been handed over."""
        self._sought: int | None = None
        """A step whose place is not yet known, since the ranks may still change."""
        self._loaded: Mapping[str, Any] | None = None
        self._usage = Usage()
        self._runner: Runner | None = None
        self._turn = self._restarts = 0
        self._said: set[str] = set()
        self._schedule(need_rank=False)

    def __len__(self) -> int:
        """The steps of a whole epoch on this rank."""
        return self._schedule(need_rank=self._remainder == "uneven").length()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        schedule = self._settled()
        if self._loaded:
            check_identity(self._loaded, schedule.identity(), ranks=True)
        self._warn(schedule)
        self._move(self._start)
        return self._epoch(schedule, self._turn)

    @property
    def epoch(self) -> int:
        """The epoch that is being read, or else the next.

        >>> loader = ss.Loader(ss.from_items("ab"))
        >>> list(loader), loader.epoch
        (['a', 'b'], 1)
        """
        return self._place.epoch

    @property
    def step(self) -> int:
        """How many steps of that epoch have been handed over.

        >>> loader = ss.Loader(ss.from_items("ab"))
        >>> next(iter(loader)), loader.step
        ('a', 1)
        """
        return self._settled().step_at(self._place)

    def set_epoch(self, epoch: int) -> None:
        """Makes `epoch` the next to be read. A position that was loaded for it is kept.

        >>> loader = ss.Loader(ss.from_items(range(5)).shuffle(), workers=0)
        >>> first = list(loader)
        >>> loader.set_epoch(0)
        >>> list(loader) == first
        True
        """
        if whole("epoch", epoch, 0) != self._start.epoch:
            self._sought = self._loaded = None
            self._move(Place(int(epoch)))

    def seek(self, step: int) -> None:
        """Makes the next iteration begin at this step of the epoch.

        With a known length nothing before it is read.

        >>> loader = ss.Loader(ss.from_items(range(5)), workers=0)
        >>> loader.seek(3)
        >>> list(loader)
        [3, 4]
        """
        self._schedule(need_rank=False).at_step(self._start, whole("step", step, 0))
        self._sought, self._loaded = int(step), None

    def state_dict(self) -> dict[str, Any]:
        """A few JSON values that count what was handed over, not what was prefetched.

        >>> ds = ss.from_items(range(5))
        >>> first, second = ss.Loader(ds, workers=0), ss.Loader(ds, workers=0)
        >>> next(iter(first))
        0
        >>> second.load_state_dict(first.state_dict())
        >>> list(second)
        [1, 2, 3, 4]
        """
        identity = self._settled().identity()
        return state_of(self._trained, self._loaded or identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from `state`.

        >>> ds = ss.from_items(range(5))
        >>> first, second = ss.Loader(ds.batch(2)), ss.Loader(ds.batch(3))
        >>> _ = next(iter(first))
        >>> second.load_state_dict(first.state_dict())
        >>> list(second)
        [array([2, 3, 4])]
        """
        place, identity = read_state(state)
        check_identity(
            identity, self._schedule(need_rank=False).identity(), ranks=bool(self._ranks)
        )
        self._sought, self._loaded = None, identity
        self._move(place)

    def stats(self) -> Stats:
        """Where the time has gone so far. Print it for a table that ends with the bottleneck.

        >>> ss.Loader(ss.from_items(range(5))).stats().restarts
        0
        """
        return self._usage.stats(self._root)

    def close(self) -> None:
        """Ends the workers. Batches stay valid, and iterating again starts new workers.

        >>> loader = ss.Loader(ss.from_items(range(4)).batch(2), workers=1)
        >>> batch = next(iter(loader))
        >>> loader.close()
        >>> batch
        array([0, 1])
        """
        self._turn += 1
        if self._runner:
            self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runner": None, "_root": Dataset(self._root), "_usage": Usage()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _root=stage_of(state["_root"], "Loader"))

    @property
    def _trained(self) -> Place:
        """What a state counts: less than was handed over, where a framework reads ahead."""
        return self._place

    def _schedule(self, *, need_rank: bool) -> Schedule:
        ranks = self._ranks or current_ranks(need_rank=need_rank)
        return schedule_of(self._root, ranks, self._remainder, self._steps)

    def _settled(self) -> Schedule:
        schedule = self._schedule(need_rank=True)
        if self._sought is not None:
            self._move(schedule.at_step(self._start, self._sought))
            self._sought = None
        return schedule

    def _move(self, place: Place) -> None:
        self._start = self._place = place
        self._turn += 1

    def _epoch(self, schedule: Schedule, turn: int) -> Iterator[Any]:
        self._check_turn(turn)
        if self._runner is None or self._runner.closed:
            crew = crew_for(
                self._root,
                self._workers,
                world=schedule.ranks.world,
                prefetch=self._prefetch,
                timeout=self._timeout,
            )
            self._runner = Runner(self._root, crew, self._usage)
        self._runner.forget()
        start, usage = self._start, self._usage
        with usage.epoch():
            asked = perf_counter()
            for element, place in self._finished(schedule.run(self._runner, start)):
                self._place = place
                usage.handed_over(asked)
                if self._place.epoch != start.epoch:
                    self._start, self._restarts, self._loaded = self._place, 0, None
                    yield element
                    return
                yield element
                asked = perf_counter()
                self._check_turn(turn)
        self._start = self._place = schedule.after(self._place)

    def _finished(self, steps: Iterator[tuple[Any, Place]]) -> Iterator[tuple[Any, Place]]:
        """Where a subclass converts batches. It may read ahead: these are not yet handed over."""
        return steps

    def _check_turn(self, turn: int) -> None:
        if turn != self._turn:
            raise UsageError(
                "The loader was closed, moved or iterated again since this iteration began. "
                "Iterate it anew, and use two loaders to read two places at once."
            )

    def _warn(self, schedule: Schedule) -> None:
        self._restarts += self._place != self._start
        pinned = Trait.PINNED in self._root.traits and not schedule.continuous
        for due, warning in [
            (self._restarts >= _RESTARTS_BEFORE_WARNING, _ABANDONED),
            (pinned and self._start.epoch > 0, _PINNED),
        ]:
            if due and self._is_new(warning):
                warnings.warn(warning, ShardstreamWarning, stacklevel=3)
        if left_out := schedule.left_out(self._start):
            message = _LEFT_OUT.format(left_out, schedule.ranks.world)
            if self._is_new(message):
                logging.getLogger("shardstream").warning(message)

    def _is_new(self, message: str) -> bool:
        new = message not in self._said
        self._said.add(message)
        return new


def _given_ranks(rank: int | None, world_size: int | None) -> Ranks | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise UsageError("Give both rank= and world_size=, or neither.")
    ranks = Ranks(whole("rank", rank, 0), whole("world_size", world_size))
    if ranks.rank >= ranks.world:
        raise UsageError(f"rank must be below world_size, but they are {rank} and {world_size}.")
    return ranks
