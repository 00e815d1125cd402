"""The epochs of a stream, which is read from the front and resumed from a cursor."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from shardstream.engine.chunk_order import chunk_lanes_key
from shardstream.engine.mix_history import as_begun, last_mix, loses_length_later, stream_shape
from shardstream.engine.mix_progress import MixTracker, Progress, uncountable
from shardstream.engine.rank_share import per_rank_batch, with_batch_size
from shardstream.engine.runner import Runner
from shardstream.engine.schedule import Schedule
from shardstream.engine.state import OUT_OF_STEP, Checkpoint, SavedState
from shardstream.engine.streams import stream_of
from shardstream.engine.streams.cursor import Cursor, StreamReader
from shardstream.engine.streams.resharding import END, Context, with_old_sharding
from shardstream.errors import UnknownLengthError, UsageError
from shardstream.order.dealing import Rank
from shardstream.stages.base import Epoch, StageFlag, fingerprint, walk
from shardstream.stages.combining import Mix
from shardstream.stages.lengths import exact_length, why_unknown
from shardstream.stages.ordering import Shuffle


@dataclass(frozen=True)
class UnknownLength(Schedule):
    """The schedule of a stream.

    A checkpoint is this rank's own. Its `position` counts the rank's steps in the epoch, and its
    `cursor` is the stream's. After `seek` the cursor is not known until steps have been run again:
    it is then `{"from": cursor, "skip": steps}`, or None for all the steps from the beginning.
    """

    def __post_init__(self) -> None:
        if self.remainder == "pad":
            raise UnknownLengthError(f"remainder='pad' needs a length. {why_unknown(self.root)}")
        finite = StageFlag.ENDLESS not in self.root.flags
        if finite and self.rank.world_size > 1 and self.remainder != "uneven":
            raise UnknownLengthError(
                f"{self.rank.world_size} ranks could take different numbers of steps, and hang. "
                f"{why_unknown(self.root)} Or use repeat() with steps=, or remainder='uneven'."
            )

    def length(self) -> int:
        return self.steps if self.steps and self.continuous else exact_length(self.root)

    def compatibility_key(self) -> dict[str, Any]:
        root = as_begun(self.root, self.order_version)
        shape = stream_shape(root) + [-1] * loses_length_later(last_mix(self.root))
        if self.order_version > 1:  # Indexing a table again can change the order of its chunks.
            streams = [s for s in walk(root) if isinstance(s, Shuffle) and s.length is None]
            shape += [n for s in streams for n in chunk_lanes_key(s)]
        key: dict[str, Any] = {"rank": self.rank.index, "world_size": self.rank.world_size}
        key |= {"sharding": "local"} if self.rank.local else {}
        key["order_version"], batch = self.order_version, per_rank_batch(self.root)
        if self.order_version == 1 or batch is None:
            return {"order": fingerprint(root, shape), **key}
        order = fingerprint(with_batch_size(root, 1), shape)
        return {"order": order, "batch_size": batch.size, **key}

    def resumed(self, saved: list[SavedState]) -> Checkpoint:
        """The rank's own checkpoint if it is dealt and batched as before, else a new one."""
        checkpoints, index = self._in_one_epoch([one.checkpoint for one in saved]), self.rank.index
        if index < len(saved) and saved[index].key == self.compatibility_key():
            return checkpoints[index]
        if self.order_version == 1:
            raise UsageError(
                f"These states go on in the order of state version 1, in which a stream resumes "
                f"only on its own {len(saved)} ranks, with sharding='stride'. Use those, or start "
                "an epoch with set_epoch."
            )
        cursors = list(map(self._cursor_of, checkpoints, (one.key for one in saved)))
        epoch, step = max(checkpoint[:2] for checkpoint in checkpoints)
        cursor = stream_of(self.root).reshard(cursors, self.rank)
        if (was_local := self._rank_in(saved[0].key).local) != self.rank.local:
            cursor = with_old_sharding(cursor, was_local)
        return Checkpoint(epoch, step, cursor, resharded=self.continuous)

    def seek(self, start: Checkpoint, epoch: int, step: int) -> Checkpoint:
        """Goes on from the cursor that `start` has, if the step lies ahead of it in the stream."""
        ahead = (epoch - start.epoch) * (self.steps or 0) + step - start.position
        cursor = start.cursor if self.continuous or epoch == start.epoch else None
        if isinstance(cursor, dict):
            cursor, ahead = cursor["from"], cursor["skip"] + ahead
        if cursor is not None and ahead >= 0:
            cursor = {"from": cursor, "skip": ahead} if ahead else cursor
            return Checkpoint(epoch, step, cursor, start.resharded)
        if start.resharded:
            raise UsageError(
                f"Cannot go back to step {step} of epoch {epoch}: this stream has changed its "
                "ranks, sharding or batch size, so its earlier steps cannot be run again. Load a "
                "state that was saved there."
            )
        return Checkpoint(epoch, step)

    def step_at(self, checkpoint: Checkpoint) -> int:
        return checkpoint.position

    def next_epoch(self, end: Checkpoint) -> Checkpoint:
        return Checkpoint(end.epoch + 1, 0, end.cursor if self.continuous else None, end.resharded)

    def run(self, runner: Runner, start: Checkpoint) -> Iterator[tuple[Any, Checkpoint]]:
        """Reads a block at a time, and one ahead at its end to see whether the epoch ends there."""
        (epoch, step, _, resharded), reader = start, self._open(runner, start)
        limit = math.inf if self.steps is None else self.steps
        while step < limit and reader.ready():
            mark, offset = reader.cursor
            block = reader.read(int(min(reader.ready(), limit - step)))
            batches = iter(block)
            for batch in islice(batches, len(block) - 1):
                step, offset = step + 1, offset + 1
                yield batch, Checkpoint(epoch, step, [mark, offset], resharded)
            step, last = step + 1, next(batches)
            here = Checkpoint(epoch, step, reader.cursor, resharded)
            try:
                ended = step == limit or not reader.ready()
            except Exception:  # The error belongs to the next step.
                yield last, here
                raise
            yield last, self.next_epoch(here) if ended else here

    def _must_read_to(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.cursor is None:
            return bool(checkpoint.position or checkpoint.epoch * self.continuous)
        return isinstance(checkpoint.cursor, dict)

    def _begun(self, mix: Mix, checkpoint: Checkpoint, key: Mapping[str, Any]) -> Progress:
        tracker = MixTracker(self.root, mix, self.data_epoch(checkpoint))
        return tracker.stream(self.root, self._cursor_of(checkpoint, key), self._rank_in(key))

    def _handed_over(self, mix: Mix, checkpoint: Checkpoint) -> Progress:
        cursor = self._cursor_of(checkpoint, self.compatibility_key())
        tracker = MixTracker(self.root, mix, self.data_epoch(checkpoint))
        here = tracker.stream(self.root, cursor, self.rank)
        if self.continuous:
            return here

        def of_epoch(number: int) -> Progress:
            if self.steps is not None:
                return Progress(0, partial(uncountable, "steps= may have cut earlier epochs short"))
            return tracker.in_epoch(Epoch(number, number)).stream(self.root, [END, 0], self.rank)

        return here.plus(tracker.total(of_epoch, range(checkpoint.epoch)))

    def _open(self, runner: Runner, checkpoint: Checkpoint) -> StreamReader:
        """A reader at the checkpoint, which runs any steps that `seek` has skipped."""
        cursor, skip = checkpoint.cursor, 0
        if cursor is None:
            skip = checkpoint.position + checkpoint.epoch * (self.steps or 0) * self.continuous
        elif isinstance(cursor, dict):
            cursor, skip = cursor["from"], cursor["skip"]
        context = Context(runner, self.data_epoch(checkpoint), self.rank)
        reader = stream_of(self.root).open(context, cursor)
        reader.skip(skip)
        return reader

    def _in_one_epoch(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """A rank that has finished the epoch is put back at its end, to wait for the others."""
        epoch = min(one.epoch for one in checkpoints)
        if self.continuous or all(one.epoch == epoch for one in checkpoints):
            return checkpoints
        if any(one.epoch != epoch and one != Checkpoint(epoch + 1) for one in checkpoints):
            raise UsageError(OUT_OF_STEP)
        end = Checkpoint(epoch, max(one.position for one in checkpoints), [END, 0])
        return [one if one.epoch == epoch else end for one in checkpoints]

    def _rank_in(self, key: Mapping[str, Any]) -> Rank:
        """The rank that saved a state with this key."""
        local = key.get("sharding") == "local"
        return replace(self.rank, index=key["rank"], world_size=key["world_size"], local=local)

    def _cursor_of(self, checkpoint: Checkpoint, key: Mapping[str, Any]) -> Cursor:
        """The cursor of the rank in `key`. Any steps that `seek` has skipped are run now."""
        if not self._must_read_to(checkpoint):
            return checkpoint.cursor or [None, 0]
        root = with_batch_size(self.root, key["batch_size"]) if "batch_size" in key else self.root
        with closing(Runner(root)) as runner:
            reader = replace(self, root=root, rank=self._rank_in(key))._open(runner, checkpoint)
            if self.order_version == 1:
                reader.ready()  # This completes the marks that version 1 saved.
            return reader.cursor
