"""An epoch as one rank sees it: how many steps it has, and where each leaves the job."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardstream.engine.flows import Scope
from shardstream.engine.ranks import Deal, Ranks, per_rank_batch
from shardstream.engine.runner import Runner
from shardstream.engine.tasks import Read
from shardstream.errors import UnknownLengthError, UsageError
from shardstream.stages.base import FIRST, Epoch, Stage, Trait, fingerprint, walk
from shardstream.stages.batching import Batch, BucketBatch
from shardstream.stages.cutting import Unbatch
from shardstream.stages.lengths import exact_length, why_unknown
from shardstream.stages.local import Local

VALID = "__valid__"


class Place(NamedTuple):
    """A point in a job.

    `done` counts the epoch's elements, over all ranks, where the length is known, and this rank's
    steps where it is not. `cursor` is what else it takes to get there without reading.
    """

    epoch: int = 0
    done: int = 0
    cursor: Any = None


@dataclass(frozen=True)
class Schedule:
    root: Stage
    ranks: Ranks
    remainder: str
    steps: int | None

    @property
    def continuous(self) -> bool:
        """Whether epochs are only stretches of one endless order."""
        return self.steps is not None and Trait.ENDLESS in self.root.traits

    def data_epoch(self, place: Place) -> Epoch:
        return FIRST if self.continuous else Epoch(place.epoch, place.epoch)

    def length(self) -> int:
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        """What a place means nothing without."""
        raise NotImplementedError

    def at_step(self, place: Place, step: int) -> Place:
        raise NotImplementedError

    def step_at(self, place: Place) -> int:
        raise NotImplementedError

    def left_out(self, place: Place) -> int:
        """How many elements go to no rank, so that all take the same steps."""
        return 0

    def run(self, runner: Runner, place: Place) -> Iterator[tuple[Any, Place]]:
        """The rest of the epoch: each element, and the place after it."""
        raise NotImplementedError

    def after(self, place: Place) -> Place:
        """The start of the next epoch, from a place at which this one has nothing left."""
        return Place(place.epoch + 1)


@dataclass(frozen=True)
class Known(Schedule):
    @cached_property
    def _batch(self) -> Batch | None:
        return per_rank_batch(self.root)

    @property
    def _head(self) -> Stage:
        """The stage whose elements are dealt."""
        return self._batch.input if self._batch else self.root

    @property
    def _size(self) -> int:
        return self._batch.size if self._batch else 1

    @property
    def _stride(self) -> int:
        return self._size * self.ranks.world

    def _span(self, place: Place) -> range:
        """The positions of the whole epoch."""
        count = self._head.length or 0
        if self.steps is None:
            return range(count)
        size = self.steps * self._stride
        if not self.continuous:
            return range(min(size, count))
        start = place.epoch * size if place.cursor is None else place.cursor
        return range(start, start + size)

    def _deal(self, place: Place) -> Deal:
        span = self._span(place)[place.done :]
        count, world = len(span), self.ranks.world
        drop_last = self._batch is not None and self._batch.drop_last
        if self.remainder == "drop":
            count -= count % (self._stride if drop_last else world)
        elif self.remainder == "uneven" and drop_last:
            mine = len(span[self.ranks.rank :: world])
            count = min(count, mine // self._size * self._stride)
        return Deal(self.ranks, span.start, span.start + count, self._size, self.remainder == "pad")

    def length(self) -> int:
        if not self.continuous:
            exact_length(self.root)
        return len(self._deal(Place()).steps)

    def identity(self) -> dict[str, Any]:
        return {"order": fingerprint(self._head)}

    def at_step(self, place: Place, step: int) -> Place:
        span = self._span(place)
        if step > (steps := len(self._deal(place._replace(done=0)).steps)):
            raise UsageError(f"Cannot seek to step {step} of an epoch of {steps}.")
        return place._replace(done=min(step * self._stride, len(span)))

    def step_at(self, place: Place) -> int:
        return -(-place.done // self._stride)

    def left_out(self, place: Place) -> int:
        if self.remainder != "drop" or Trait.ENDLESS in self.root.traits:
            return 0
        return len(self._span(place)[place.done :]) % self.ranks.world

    def after(self, place: Place) -> Place:
        return Place(place.epoch + 1, 0, self._span(place).stop if self.continuous else None)

    def run(self, runner: Runner, place: Place) -> Iterator[tuple[Any, Place]]:
        def task(place: Place) -> Read:
            deal = self._deal(place)
            return Read(runner.job.numbers[self.root], self.data_epoch(place), deal.steps, deal)

        deal, following = self._deal(place), self.after(place)
        (epoch, done, cursor), left = place, len(deal.steps)
        if self.continuous:
            cursor = self._span(place).start
        for _, block in runner.spread(task(place), self.ranks.world, task(following)):
            for element in block:
                if deal.pad:
                    element = self._marked(element, deal, deal.steps[-left])
                done, left = done + deal.stride, left - 1
                yield element, Place(epoch, done, cursor) if left else following

    def _marked(self, element: Any, deal: Deal, step: int) -> Any:
        if not isinstance(element, Mapping):
            raise UsageError(
                f"remainder='pad' adds {VALID!r} to each batch, which must be a dict, not "
                f"{type(element).__name__}. Name the values first: map(lambda x: {{'x': x}})."
            )
        valid = deal.positions(step * deal.size + np.arange(deal.size)) < deal.stop
        if self._batch:
            return {**element, VALID: valid}
        return {**element, VALID: np.repeat(valid, _rows(element)) if self._batched else valid[0]}

    @cached_property
    def _batched(self) -> bool:
        """Whether the elements that are dealt whole are batches."""
        return gives_batches(self.root)


def gives_batches(root: Stage) -> bool:
    kinds = Batch, BucketBatch, Unbatch
    last = next((s for s in reversed(walk(root)) if isinstance(s, kinds)), None)
    return isinstance(last, Batch | BucketBatch)


def _rows(batch: Any) -> int:
    while isinstance(batch, Mapping | tuple):
        batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    return len(batch)


@dataclass(frozen=True)
class Unknown(Schedule):
    def __post_init__(self) -> None:
        if self.remainder == "pad":
            raise UnknownLengthError(f"remainder='pad' needs a length. {why_unknown(self.root)}")
        finite = Trait.ENDLESS not in self.root.traits
        if finite and self.ranks.world > 1 and self.remainder != "uneven":
            raise UnknownLengthError(
                f"{self.ranks.world} ranks could take different numbers of steps, and hang. "
                f"{why_unknown(self.root)} Or use repeat() with steps=, or remainder='uneven'."
            )

    def length(self) -> int:
        return self.steps if self.steps and self.continuous else exact_length(self.root)

    def identity(self) -> dict[str, Any]:
        # A cursor also depends on which stages there are, and on the size of their chunks.
        stages = [stage for stage in walk(self.root) if stage.length is None]
        shape = [stage.chunks.size if isinstance(stage, Local) else 0 for stage in stages]
        order = fingerprint(self.root, shape)
        return {"order": order, "rank": self.ranks.rank, "world_size": self.ranks.world}

    def at_step(self, place: Place, step: int) -> Place:
        return Place(place.epoch, step)

    def step_at(self, place: Place) -> int:
        return place.done

    def run(self, runner: Runner, place: Place) -> Iterator[tuple[Any, Place]]:
        epoch, done, cursor = place
        stream = Scope(runner, self.data_epoch(place), self.ranks).stream(self.root, cursor)
        if cursor is None:  # With no cursor, the only way to a step is through those before it.
            skip = done + (epoch * (self.steps or 0) if self.continuous else 0)
            while skip and stream.ready():
                skip -= len(stream.read(min(skip, stream.ready())))
        limit = np.inf if self.steps is None else self.steps
        while done < limit and stream.ready():
            mark, offset = stream.cursor
            block = stream.read(int(min(stream.ready(), limit - done)))
            elements = iter(block)
            for element in islice(elements, len(block) - 1):
                done, offset = done + 1, offset + 1
                yield element, Place(epoch, done, [mark, offset])
            done, last = done + 1, next(elements)
            here = Place(epoch, done, stream.cursor)
            try:  # Only looking ahead tells whether this is the epoch's last.
                ended = done == limit or not stream.ready()
            except Exception:
                yield last, here
                raise
            yield last, self.after(here) if ended else here

    def after(self, place: Place) -> Place:
        return Place(place.epoch + 1, 0, place.cursor if self.continuous else None)


def schedule_of(
    root: Stage, ranks: Ranks | None = None, remainder: str = "drop", steps: int | None = None
) -> Schedule:
    return (Unknown if root.length is None else Known)(root, ranks or Ranks(), remainder, steps)
