"""The Loader: a dataset's epochs for one rank, made by worker processes.

The Loader only keeps track of where it is. A schedule says what each epoch holds, and a runner
makes the batches: see `shardstream.engine`.

The classes in `shardstream.adapters` extend it, and use its private members. They override
`_find_rank`, `_schedule`, `_move`, `_converted` and `_saved_checkpoint`.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any, Self, TypeAlias

from shardstream.arguments import one_of, whole, whole_or_none, worker_count
from shardstream.dataset import Dataset, stage_of
from shardstream.engine.backends import backend_for
from shardstream.engine.meter import Meter
from shardstream.engine.origins import Origin, origins_at
from shardstream.engine.ranks import current_rank, unused_ranks_warning
from shardstream.engine.runner import Runner
from shardstream.engine.schedule import KnownLength, Schedule
from shardstream.engine.state import (
    VERSION,
    Checkpoint,
    SavedState,
    check_key,
    read_state,
    read_states,
    state_of,
)
from shardstream.engine.stats import Stats
from shardstream.engine.stream_schedule import UnknownLength
from shardstream.engine.traps import empty_epoch, traps
from shardstream.errors import UsageError
from shardstream.order.dealing import Rank
from shardstream.released_orders import ReleasedRank, released_pipeline
from shardstream.stages.base import Stage
from shardstream.stages.warn_once import WarnOnce
from shardstream.storage.address_space import explaining_limit
from shardstream.storage.waiting import with_loader_timeout

Steps: TypeAlias = Iterator[tuple[Any, Checkpoint]]

_RESTARTS_BEFORE_WARNING = 2
_ABANDONED = (
    "An epoch keeps being left early, and starts again in the same order. To go on, keep one "
    "iterator; for short epochs, give the Loader steps=; to skip the rest of one, call set_epoch."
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
    early. `timeout` is how many seconds a worker, or a download, may go without a result.

    `sharding` says which of a step's elements a rank gets. With `"stride"` the ranks take them in
    turn. With `"local"` each takes those of its own shards, which it shares only with neighbouring
    ranks, so a job on many machines fetches and decompresses much less.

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
        sharding: str = "stride",
        remainder: str = "drop",
        steps: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Checks the options. No worker starts until the first batch is asked for."""
        self._dataset = ds
        self._root = stage_of(ds, "Loader")
        """The dataset's last stage, in the order that `_order_version` selects."""
        self._order_version = VERSION
        self._workers = worker_count(workers)
        self._prefetch = whole("prefetch", prefetch)
        self._given_rank = _given_rank(rank, world_size)
        self._rotates = True
        self._sharding = one_of("sharding", sharding, "stride", "local")
        self._remainder = one_of("remainder", remainder, "drop", "pad", "uneven")
        self._steps = whole_or_none("steps", steps)
        if timeout is not None and not (
            isinstance(timeout, int | float) and timeout > 0 and self._workers
        ):
            raise UsageError("timeout must be seconds above 0, and needs workers to stop.")
        self._timeout = timeout
        self._start = Checkpoint()
        """Where the next iteration begins."""
        self._checkpoint = Checkpoint()
        """Just after the last batch that was handed over."""
        self._ending: Checkpoint | None = None
        """What `_start` was, while the loop is at the last batch and `_start` has moved on."""
        # A launcher may set the ranks after this, so what depends on them waits for `_settled`.
        self._sought_step: int | None = None
        self._loaded_key: Mapping[str, Any] | None = None
        """That of one rank's state, to be checked against the rank."""
        self._all_states: list[SavedState] = []
        """All ranks' states of a stream, and below the rank that `_start` was worked out for."""
        self._resumed_as: Rank | None = None
        self._meter = Meter()
        self._runner: Runner | None = None
        self._generation = 0
        """Goes up whenever the Loader is moved or closed, which ends any iteration under way."""
        self._restarts = 0
        """How many times in a row this epoch has been left early and begun again."""
        self._warn_once = WarnOnce()
        self._schedule(need_index=False)

    def __len__(self) -> int:
        """The steps of a whole epoch on this rank."""
        schedule = self._schedule(need_index=self._remainder == "uneven")
        self._warn_of_unused_ranks(stacklevel=3)
        return schedule.length()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        schedule = self._settled()
        if self._loaded_key:
            check_key(self._loaded_key, schedule.compatibility_key(), rank_known=True)
        self._warn_of_unused_ranks(stacklevel=3)
        self._warn(schedule)
        self._move(self._start)
        return self._epoch(schedule, self._generation)

    @property
    def epoch(self) -> int:
        """The epoch that is being read, or else the next.

        >>> loader = ss.Loader(ss.from_items("ab"))
        >>> list(loader), loader.epoch
        (['a', 'b'], 1)
        """
        return self._checkpoint.epoch

    @property
    def step(self) -> int:
        """How many steps of that epoch have been handed over.

        >>> loader = ss.Loader(ss.from_items("ab"))
        >>> next(iter(loader)), loader.step
        ('a', 1)
        """
        return self._settled().step_at(self._checkpoint)

    def set_epoch(self, epoch: int) -> None:
        """Makes `epoch` the next to be read. A position that was loaded for it is kept.

        >>> loader = ss.Loader(ss.from_items(range(5)).shuffle(), workers=0)
        >>> first = list(loader)
        >>> loader.set_epoch(0)
        >>> list(loader) == first
        True
        """
        self._ending = None
        if whole("epoch", epoch, 0) != self._start.epoch:
            start = Checkpoint(int(epoch))
            if self._start.cursor is not None or self._all_states:
                start = self._schedule_for_seek().seek(self._start, start.epoch, 0)
            self._sought_step, self._all_states = None, []
            self._loaded_key = None if start.cursor is None else self._loaded_key
            self._move(start)

    def seek(self, step: int) -> None:
        """Makes the next iteration begin at this step of the epoch.

        With a known length nothing before it is read.

        >>> loader = ss.Loader(ss.from_items(range(5)), workers=0)
        >>> loader.seek(3)
        >>> list(loader)
        [3, 4]
        """
        schedule = self._schedule_for_seek()
        sought = schedule.seek(self._start, self._start.epoch, whole("step", step, 0))
        self._sought_step, self._all_states = int(step), []
        self._loaded_key = None if sought.cursor is None else self._loaded_key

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
        schedule, checkpoint = self._settled(), self._saved_checkpoint
        key = self._loaded_key or schedule.compatibility_key()
        return state_of(checkpoint, schedule.saved_with(checkpoint, key))

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Makes the next iteration go on from `state`.

        With an unknown length, one rank's state suits only that rank. The list of all ranks' states
        suits any world size, batch size and sharding, and no element is lost or repeated.

        >>> ds = ss.from_items(range(5))
        >>> first, second = ss.Loader(ds.batch(2)), ss.Loader(ds.batch(3))
        >>> _ = next(iter(first))
        >>> second.load_state_dict(first.state_dict())
        >>> list(second)
        [array([2, 3, 4])]
        """
        several = isinstance(state, list | tuple)
        saved = read_states(state) if isinstance(state, list | tuple) else [read_state(state)]
        key, root = saved[0].key, stage_of(self._dataset, "Loader")
        root = released_pipeline(root) if key["order_version"] == 1 else root
        schedule = self._schedule_of(root, key["order_version"], need_index=False)
        start = min((one.checkpoint for one in saved), key=lambda start: start[:2])
        rank_known = self._given_rank is not None
        must_wait = several and root.length is None and not rank_known
        schedule.check(saved)
        if several:
            start = start if must_wait else schedule.resumed(saved)
        else:
            check_key(key, schedule.compatibility_key(), rank_known=rank_known)
        if root is not self._root and self._runner:
            self._runner.close()
        self._root, self._order_version = root, key["order_version"]
        self._sought_step, self._loaded_key = None, None if several else key
        self._all_states, self._resumed_as = saved if must_wait else [], None
        self._move(start)

    def origins(self, step: int) -> list[Origin]:
        """The `(path, record)` of each element of this rank's batch at a step of the present epoch.

        Steps count from 0, and nothing is read. A source with no files gives `(None, position)`.
        After `counted()`, it gives all the records of the chunks that the elements were made from.

        >>> _ = Path("a.txt").write_text("one\\ntwo\\nthree\\n")
        >>> ss.Loader(ss.open("a.txt").batch(2)).origins(1)
        [('...a.txt', 2)]
        """
        return origins_at(self._settled(), self._ending or self._start, whole("step", step, 0))

    def consumed(self) -> dict[Any, int]:
        """How many elements each source of the last mix has handed over, since the run began.

        They are those of all ranks if the length is known, and else this rank's. Sources in a list
        are numbered from 0.

        >>> mixed = ss.mix({"web": ss.from_items("w"), "code": ss.from_items("c")}, [3, 1])
        >>> loader = ss.Loader(mixed.batch(8), workers=0)
        >>> _ = next(iter(loader))
        >>> loader.consumed()
        {'web': 6, 'code': 2}
        """
        return self._settled().consumed(self._saved_checkpoint)

    def stats(self) -> Stats:
        """Where the time has gone so far. Print it for a table that ends with the bottleneck.

        >>> ss.Loader(ss.from_items(range(5))).stats().restarts
        0
        """
        return self._meter.stats(self._root)

    def close(self) -> None:
        """Ends the workers. Batches stay valid, and iterating again starts new workers.

        >>> loader = ss.Loader(ss.from_items(range(4)).batch(2), workers=1)
        >>> batch = next(iter(loader))
        >>> loader.close()
        >>> batch
        array([0, 1])
        """
        self._generation += 1
        if self._runner:
            self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        same = self._root is stage_of(self._dataset, "Loader")
        root = self._dataset if same else Dataset(self._root)
        return vars(self) | {"_runner": None, "_root": root, "_meter": Meter()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _root=stage_of(state["_root"], "Loader"))

    @property
    def _saved_checkpoint(self) -> Checkpoint:
        """What a state holds. Where a framework reads ahead, an adapter gives an earlier one."""
        return self._checkpoint

    def _find_rank(self, *, need_index: bool) -> Rank:
        """Which rank this is, if the caller has not said."""
        return current_rank(need_index=need_index)

    def _schedule(self, *, need_index: bool) -> Schedule:
        return self._schedule_of(self._root, self._order_version, need_index=need_index)

    def _schedule_of(self, root: Stage, order_version: int, *, need_index: bool) -> Schedule:
        found = self._given_rank or self._find_rank(need_index=need_index)
        pair = found.index, found.world_size
        rank = ReleasedRank(*pair) if order_version == 1 else Rank(*pair, self._rotates)
        rank = replace(rank, local=self._sharding == "local" and rank.world_size > 1)
        kind = UnknownLength if root.length is None else KnownLength
        return kind(root, rank, self._remainder, self._steps, order_version)

    def _settled(self) -> Schedule:
        """The schedule for this rank, after making any move that was waiting to know the rank."""
        schedule = self._schedule(need_index=True)
        if self._all_states and self._resumed_as != schedule.rank:
            self._move(schedule.resumed(self._all_states))
            self._resumed_as = schedule.rank
        if self._sought_step is not None:
            self._move(schedule.seek(self._start, self._start.epoch, self._sought_step))
            self._sought_step = None
        return schedule

    def _schedule_for_seek(self) -> Schedule:
        return self._settled() if self._all_states else self._schedule(need_index=False)

    def _move(self, start: Checkpoint) -> None:
        self._start = self._checkpoint = start
        self._ending = None
        self._generation += 1

    def _epoch(self, schedule: Schedule, generation: int) -> Iterator[Any]:
        """Yields the rest of the epoch, and moves the checkpoint on with each batch."""
        self._check_generation(generation)
        if self._runner is None or self._runner.closed:
            world_size = schedule.rank.world_size
            options = self._workers, world_size, self._prefetch, self._timeout
            self._runner = Runner(self._root, backend_for(self._root, *options), self._meter)
        self._runner.prefetcher.clear()
        start, meter, self._all_states = self._start, self._meter, []
        with explaining_limit(), meter.epoch():
            asked = perf_counter()
            steps = schedule.run(self._runner, start)
            if self._timeout:
                steps = with_loader_timeout(steps, self._timeout)
            if not schedule.continuous:
                steps = meter.failures.over_epoch(steps, start, schedule.rank.world_size)
            for batch, checkpoint in self._converted(steps):
                self._checkpoint = checkpoint
                meter.handed_over(asked)
                if checkpoint.epoch != start.epoch:  # The last batch: the loop may end with it.
                    self._start, self._restarts, self._loaded_key = checkpoint, 0, None
                    self._ending = start
                    yield batch
                    self._ending = None
                    return
                yield batch
                asked = perf_counter()
                self._check_generation(generation)
        if self._checkpoint == Checkpoint(start.epoch) and (warning := empty_epoch(schedule)):
            self._warn_once(warning, stacklevel=3)
        self._start = self._checkpoint = schedule.next_epoch(self._checkpoint)

    def _converted(self, steps: Steps) -> Steps:
        """Where an adapter converts batches. It may read ahead: these are not yet handed over."""
        return steps

    def _check_generation(self, generation: int) -> None:
        if generation != self._generation:
            raise UsageError(
                "The loader was closed, moved or iterated again since this iteration began. "
                "Iterate it anew, and use two loaders to read two places at once."
            )

    def _warn_of_unused_ranks(self, stacklevel: int) -> None:
        """Not called as the Loader is made, since a framework may set the ranks after that."""
        if self._given_rank is None and (warning := unused_ranks_warning()):
            self._warn_once(warning, stacklevel)

    def _warn(self, schedule: Schedule) -> None:
        """Says, once each, whatever is amiss with the iteration that is about to begin."""
        self._restarts += self._checkpoint != self._start
        if self._restarts >= _RESTARTS_BEFORE_WARNING:
            self._warn_once(_ABANDONED, stacklevel=3)
        for warning in traps(schedule, self._start):
            self._warn_once(warning, stacklevel=3)
        if left_out := schedule.left_out(self._start):
            message = _LEFT_OUT.format(left_out, schedule.rank.world_size)
            if self._warn_once.is_new(message):
                logging.getLogger("shardstream").warning(message)


def _given_rank(rank: int | None, world_size: int | None) -> Rank | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise UsageError("Give both rank= and world_size=, or neither.")
    given = Rank(whole("rank", rank, 0), whole("world_size", world_size))
    if given.index >= given.world_size:
        raise UsageError(f"rank must be below world_size, but they are {rank} and {world_size}.")
    return given
