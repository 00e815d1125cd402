"""An epoch as one rank sees it: which steps it has, and the checkpoint after each.

`KnownLength` does it by arithmetic on positions. `stream_schedule.py` has the other kind.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from shardstream.engine.mix_history import (
    as_begun,
    check_counted,
    check_phases,
    has_phases,
    how_to_change,
    last_mix,
    past_last_start,
    record_of_phases,
)
from shardstream.engine.mix_progress import MixTracker, Progress
from shardstream.engine.outline import outline_of, what_changed
from shardstream.engine.rank_share import RankShare, gives_batches, per_rank_batch
from shardstream.engine.runner import Runner
from shardstream.engine.state import OUT_OF_STEP, Checkpoint, SavedState
from shardstream.engine.tasks import ReadTask
from shardstream.errors import UsageError
from shardstream.order.dealing import Rank
from shardstream.stages.base import FIRST, FOREVER, Epoch, Stage, StageFlag, fingerprint
from shardstream.stages.combining import Mix
from shardstream.stages.lengths import exact_length
from shardstream.stages.periods import lanes_to_deal_by, unshuffled_mixes, with_trading

VALID = "__valid__"

_outlines: "WeakKeyDictionary[Stage, str]" = WeakKeyDictionary()
"""Each pipeline's outline, as a state holds it. A framework may save one at every step."""


@dataclass(frozen=True)
class Schedule(ABC):
    """A pipeline's epochs on one rank. `remainder` and `steps` are the Loader's options."""

    root: Stage
    rank: Rank
    remainder: str
    steps: int | None
    order_version: int
    """1 if the run began under state version 1: see `shardstream.released_orders`."""

    @property
    def continuous(self) -> bool:
        """Whether the epochs are only `steps` long parts of one endless order."""
        return self.steps is not None and StageFlag.ENDLESS in self.root.flags

    def data_epoch(self, checkpoint: Checkpoint) -> Epoch:
        """The epoch as the stages see it."""
        return FIRST if self.continuous else Epoch(checkpoint.epoch, checkpoint.epoch)

    def left_out(self, start: Checkpoint) -> int:
        """How many elements go to no rank, so that all ranks take the same number of steps."""
        return 0

    def saved_with(self, checkpoint: Checkpoint, key: Mapping[str, Any]) -> dict[str, Any]:
        """What a state holds beside its checkpoint: `key`, and the notes by which it is checked."""
        if self.root not in _outlines:
            outline = outline_of(as_begun(self._dealt, self.order_version))
            _outlines[self.root] = json.dumps(outline, separators=(",", ":"))
        notes: dict[str, Any] = {"outline": _outlines[self.root]}
        if mix := last_mix(self.root):
            unread = self._must_read_to(checkpoint)
            begun = None if unread else self._begun(mix, checkpoint, key)
            position = None if begun is None else begun.position
            # At an epoch's start all phases are recorded, for a rank that is still in the last.
            record = record_of_phases(mix, (position or None) if checkpoint.epoch else position)
            notes |= {"mix_position": position, "phases": record}
            notes |= {"counted": begun.made} if begun and begun.made else {}
        return {**key, **notes}

    def check(self, saved: list[SavedState]) -> None:
        """Refuses states that are of another pipeline or past, and says what has changed."""
        mix = last_mix(self.root)
        if saved[0].key["order"] != self.compatibility_key()["order"]:
            raise UsageError(self._misfit(saved, mix))
        if mix is None:
            return
        pasts, epoch = [], min(one.checkpoint.epoch for one in saved)
        for checkpoint, key, notes in saved:
            record, position = notes.get("phases", ""), notes.get("mix_position")
            if position is None:  # The record is then of all the phases that were planned.
                if has_phases(mix, record, None):
                    continue
                position = max(self._begun(mix, checkpoint, key).position, past_last_start(record))
            elif checkpoint.epoch > epoch and not self.continuous:
                position = mix.limit or FOREVER  # This rank has finished the others' epoch.
            elif not position:
                continue
            pasts.append((record, position))
        for record, position in pasts:
            check_phases(mix, record, position, earliest=max(at for _, at in pasts))
        for checkpoint, key, notes in saved:
            if "counted" in notes:
                now = self._begun(mix, checkpoint, key)
                check_counted(notes["counted"], notes["mix_position"], now)

    def consumed(self, checkpoint: Checkpoint) -> dict[Any, int]:
        """How many elements of each source of the last mix lie before a checkpoint, by name."""
        if (mix := last_mix(self.root)) is None:
            raise UsageError("consumed() counts the sources of a mix, and this dataset has none.")
        counts = np.broadcast_to(self._handed_over(mix, checkpoint).counts(), len(mix.parts))
        return {name: 0 if n is None else int(counts[n]) for name, n in mix.numbers.items()}

    def _misfit(self, saved: list[SavedState], mix: Mix | None) -> str:
        """The message for states whose fingerprint is not this pipeline's."""
        notes, begun = saved[0].notes, as_begun(self._dealt, self.order_version)
        changes = what_changed(json.loads(notes["outline"]), begun) if notes else ""
        advice = "Build the dataset as it was, or start an epoch with set_epoch."
        positions = [one.notes.get("mix_position") for one in saved]
        if mix and mix.later and mix.length is None and not changes:
            advice += " A source that joins a mix with a length needs one too: call counted()."
        elif mix and None not in positions and ("weights" in changes or "sources" in changes):
            earliest = max(position or 0 for position in positions)
            advice += f" Other weights or sources go in phases=. {how_to_change(mix, earliest)}"
        return (
            "This state is from another corpus, seed or order of stages, so its position means "
            f"nothing here. {f'What changed: {changes}. ' if changes else ''}{advice}"
        )

    @cached_property
    def _dealt(self) -> Stage:
        """The stage whose elements are dealt to the ranks."""
        batch = per_rank_batch(self.root)
        return batch.input if batch else self.root

    def _must_read_to(self, checkpoint: Checkpoint) -> bool:
        """Whether only running the pipeline can tell where in its stages a checkpoint lies."""
        return False

    @abstractmethod
    def _begun(self, mix: Mix, checkpoint: Checkpoint, key: Mapping[str, Any]) -> Progress:
        """What is begun of the mix in its epoch, at a checkpoint saved with `key`."""

    @abstractmethod
    def _handed_over(self, mix: Mix, checkpoint: Checkpoint) -> Progress:
        """All of the mix that lies before a checkpoint, in its epoch and the earlier ones."""

    @abstractmethod
    def length(self) -> int:
        """The steps of a whole epoch."""

    @abstractmethod
    def compatibility_key(self) -> dict[str, Any]:
        """The settings that must match for a saved checkpoint to be valid here."""

    @abstractmethod
    def resumed(self, saved: list[SavedState]) -> Checkpoint:
        """Where this rank goes on, given the states of all ranks of an earlier run."""

    @abstractmethod
    def seek(self, start: Checkpoint, epoch: int, step: int) -> Checkpoint:
        """The checkpoint at a step of an epoch, for a run that is now at `start`."""

    @abstractmethod
    def step_at(self, checkpoint: Checkpoint) -> int:
        """How many steps of its epoch lie before a checkpoint."""

    @abstractmethod
    def run(self, runner: Runner, start: Checkpoint) -> Iterator[tuple[Any, Checkpoint]]:
        """The rest of the epoch: each step's batch, and the checkpoint after it."""

    @abstractmethod
    def next_epoch(self, end: Checkpoint) -> Checkpoint:
        """The start of the next epoch, from a checkpoint at which this one has nothing left."""


@dataclass(frozen=True)
class KnownLength(Schedule):
    """The schedule of a pipeline that has a length.

    A checkpoint's `position` counts the epoch's elements over all ranks, so it is the same on each.
    There is no stream, so its `cursor` is free: a continuous schedule keeps there the position at
    which the epoch began.
    """

    padding_last: bool = False
    """See `RankShare`."""

    def length(self) -> int:
        if not self.continuous:
            exact_length(self.root)
        return len(self.share(Checkpoint()).batches)

    def compatibility_key(self) -> dict[str, Any]:
        order = fingerprint(as_begun(self._dealt, self.order_version))
        return {"order": order, "order_version": self.order_version}

    def resumed(self, saved: list[SavedState]) -> Checkpoint:
        """All are the same, but under remainder="uneven" some ranks end an epoch a step early."""
        checkpoints = [one.checkpoint for one in saved]
        first = min(checkpoints, key=lambda checkpoint: checkpoint[:2])
        if any(other != first and other[:2] != (first.epoch + 1, 0) for other in checkpoints):
            raise UsageError(OUT_OF_STEP)
        return first

    def seek(self, start: Checkpoint, epoch: int, step: int) -> Checkpoint:
        """Counts from `start`, since the steps before it may have been of another size."""
        if (epoch, step) == (start.epoch, self.step_at(start)):
            return start
        span, cursor = self._span(start), start.cursor
        if cursor is not None and epoch != start.epoch:
            size, later = (self.steps or 0) * self._step_size, epoch - start.epoch
            cursor = span.stop + (later - 1) * size if later > 0 else max(cursor + later * size, 0)
        first = Checkpoint(epoch, 0, cursor)
        if step > (steps := len(self.share(first).batches)):
            raise UsageError(f"Cannot seek to step {step} of an epoch of {steps}.")
        return first._replace(position=min(step * self._step_size, len(self._span(first))))

    def step_at(self, checkpoint: Checkpoint) -> int:
        return -(-checkpoint.position // self._step_size)

    def left_out(self, start: Checkpoint) -> int:
        if self.remainder != "drop" or StageFlag.ENDLESS in self.root.flags:
            return 0
        return len(self._span(start)[start.position :]) % self.rank.world_size

    def next_epoch(self, end: Checkpoint) -> Checkpoint:
        return Checkpoint(end.epoch + 1, 0, self._span(end).stop if self.continuous else None)

    def run(self, runner: Runner, start: Checkpoint) -> Iterator[tuple[Any, Checkpoint]]:
        """Asks the runner for all the rank's batches as one task, which it cuts into small ones."""

        def task(start: Checkpoint) -> ReadTask:
            share, stage = self.share(start), runner.job.numbers[self.root]
            return ReadTask(stage, self.data_epoch(start), share.batches, share)

        share, following = self.share(start), self.next_epoch(start)
        epoch, position, left = start.epoch, start.position, len(share.batches)
        cursor = self._span(start).start if self.continuous else None
        for _, block in runner.run(task(start), self.rank.world_size, then=task(following)):
            for batch in block:
                if share.pad:
                    batch = self._with_validity(batch, share, share.batches[-left])
                position, left = position + share.step_size, left - 1
                yield batch, Checkpoint(epoch, position, cursor) if left else following

    def share(self, start: Checkpoint) -> RankShare:
        """This rank's share of the rest of the epoch, less what `remainder` leaves out."""
        span = self._span(start)[start.position :]
        count, world, size = len(span), self.rank.world_size, self._batch_size
        batch = per_rank_batch(self.root)
        drop_last = batch is not None and batch.drop_last
        drops_some_ranks = self.remainder == "uneven" and drop_last
        if self.remainder == "drop":
            count -= count % (self._step_size if drop_last else world)
        elif drops_some_ranks:
            count = min(count, len(span[self.rank.index :: world]) // size * self._step_size)
        # With a length, ranks rotate only where they could fall into step with a mix.
        rotate = world > 1 and bool(unshuffled_mixes(self._dealt))
        rank = replace(self.rank, rotates=self.rank.rotates and rotate)
        rank = with_trading(rank, self._dealt, size)
        lanes = lanes_to_deal_by(self._dealt) if rotate or rank.local else None
        stop, pad = span.start + count, self.remainder == "pad"
        return RankShare(
            rank, span.start, stop, size, lanes, pad, self.padding_last, drops_some_ranks
        )

    def _begun(self, mix: Mix, checkpoint: Checkpoint, key: Mapping[str, Any]) -> Progress:
        return self._in_epoch(mix, checkpoint)

    def _handed_over(self, mix: Mix, checkpoint: Checkpoint) -> Progress:
        here = self._in_epoch(mix, checkpoint)
        if self.continuous or not checkpoint.epoch:
            return here
        stop = self.share(Checkpoint()).stop
        earlier = MixTracker(self._dealt, mix, FIRST).total(
            lambda n: self._in_epoch(mix, Checkpoint(n, stop)), range(checkpoint.epoch)
        )
        return here.plus(earlier)

    def _in_epoch(self, mix: Mix, checkpoint: Checkpoint) -> Progress:
        stop = self._span(checkpoint).start + checkpoint.position
        return MixTracker(self._dealt, mix, self.data_epoch(checkpoint)).span(self._dealt, 0, stop)

    @cached_property
    def _batch_size(self) -> int:
        batch = per_rank_batch(self.root)
        return batch.size if batch else 1

    @property
    def _step_size(self) -> int:
        return self._batch_size * self.rank.world_size

    def _span(self, checkpoint: Checkpoint) -> range:
        """The positions of the checkpoint's whole epoch."""
        count = self._dealt.length or 0
        if self.steps is None:
            return range(count)
        size = self.steps * self._step_size
        if not self.continuous:
            return range(min(size, count))
        start = checkpoint.epoch * size if checkpoint.cursor is None else checkpoint.cursor
        # If the ranks have changed mid-epoch, it ends at a whole step, and never before `position`.
        size -= -checkpoint.position % self._step_size
        return range(start, start + max(size, checkpoint.position))

    def _with_validity(self, batch: Any, share: RankShare, number: int) -> Any:
        """Adds `__valid__`, which is False in the rows that only pad the last step."""
        if not isinstance(batch, Mapping):
            raise UsageError(
                f"remainder='pad' adds {VALID!r} to each batch, which must be a dict, not "
                f"{type(batch).__name__}. Name the values first: map(lambda x: {{'x': x}})."
            )
        valid = share.positions(number * share.size + np.arange(share.size)) < share.stop
        if self._dealt is not self.root:
            return {**batch, VALID: valid}
        return {**batch, VALID: np.repeat(valid, row_count(batch)) if self._batched else valid[0]}

    @cached_property
    def _batched(self) -> bool:
        return gives_batches(self.root)


def row_count(batch: Any) -> int:
    """How many elements a batch holds."""
    while isinstance(batch, Mapping | tuple):
        batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    return len(batch)
