"""The Loader for PyTorch, Lightning and Accelerate.

Its state counts the batches that the training loop has been given, although one more may be on its
way to the device, or waiting inside Lightning.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from operator import methodcaller
from types import SimpleNamespace
from typing import Any

import torch

import shardstream as ss
from shardstream.adapters import accelerate, lightning
from shardstream.adapters.rank_states import dealing_of, is_per_rank, unbundled, with_all_ranks
from shardstream.adapters.state_exchange import StateExchange
from shardstream.adapters.tensors import as_tensor, copied_ahead, map_arrays, map_tensors
from shardstream.engine.rank_share import gives_batches, per_rank_batch
from shardstream.engine.schedule import KnownLength, Schedule, row_count
from shardstream.engine.state import Checkpoint
from shardstream.errors import ShardstreamWarning, UsageError
from shardstream.loader import Steps
from shardstream.order.dealing import Rank

_STEPS_OF_DRIFT = 64
"""How far ahead of the rank that saves another may be, besides a gradient accumulation."""
_ONE_RANK_ONLY = (
    "This state holds this rank's position only, because the other ranks did not reach the same "
    "step in time. It cannot resume them. Save between steps that all ranks take, or gather every "
    "rank's state_dict() and give the list to load_state_dict."
)

lightning.register_entry_points()


class Loader(ss.Loader):
    """`ss.Loader`, with a tensor over the memory of each array, and optionally on a `device`.

    Strings, NumPy scalars and arrays of a dtype that torch lacks are left as they are. For a CUDA
    device the next batch is pinned and copied on a stream of its own. A state does not count it. An
    iteration begins when its first batch is asked for. Other options are as for `ss.Loader`.

    >>> import shardstream.torch
    >>> ds = ss.from_arrays({"x": np.arange(4), "name": list("abcd")}).batch(2)
    >>> next(iter(shardstream.torch.Loader(ds)))
    {'x': tensor([0, 1]), 'name': ['a', 'b']}
    """

    _follows_accelerate = True
    """False under the `transformers` Trainer, where the mixin gathers results and saves states."""
    _framework_rank: Rank | None = None
    """What a framework last gave, kept so that a state can be saved after its run has ended."""
    _resharded_from = ""
    """The checksums of the states that were loaded, if those were dealt in another way."""

    def __init__(self, ds: ss.Dataset, *, device: Any = None, **options: Any) -> None:
        super().__init__(ds, **options)
        self._device = None if device is None else torch.device(device)
        self._resumed = self._read_ahead = False
        self._before: Checkpoint | None = None
        """The checkpoint before the latest batch, until an iteration is exhausted."""
        self._post_state()

    def __iter__(self) -> Iterator[Any]:
        """The epoch's batches. Accelerate is told which is the last, and of each state."""
        # Lightning calls iter() just to see that it can, so nothing moves until the first next().
        batches = super().__iter__()
        start = before = self._checkpoint
        progress = accelerate.ActiveLoader(lambda: self._real_rows_of_last_step(start))
        exchanges = self._post_state()
        with accelerate.known_to_accelerate(progress):
            for batch in batches:
                progress.end_of_dataloader = self._checkpoint.epoch != before.epoch
                self._before, before = before, self._checkpoint
                if exchanges:
                    self._post_state()
                yield batch
        self._before = None
        self._post_state()

    @property
    def sampler(self) -> Any:
        """Has `set_epoch`, for Lightning and for loops written for a DistributedSampler."""
        return SimpleNamespace(set_epoch=self._announce_epoch)

    @property
    def batch_sampler(self) -> Any:
        """Has `batch_size`. Lightning expects this of any loader with a `sampler`."""
        batch = per_rank_batch(self._root)
        return SimpleNamespace(batch_size=batch.size if batch else 1)

    def set_epoch(self, epoch: int) -> None:
        """As for `ss.Loader`.

        >>> import shardstream.torch
        >>> loader = shardstream.torch.Loader(ss.from_items(range(4)))
        >>> loader.set_epoch(2)
        >>> loader.epoch
        2
        """
        super().set_epoch(epoch)
        self._post_state()

    def state_dict(self) -> dict[str, Any]:
        """As for `ss.Loader`. It may be called on one rank alone.

        With an unknown length under Accelerate, the state of each machine's main process, which is
        the one that Accelerate writes, also holds the other ranks' states at the same step.

        >>> import shardstream.torch
        >>> shardstream.torch.Loader(ss.from_items(range(4))).state_dict()["epoch"]
        0
        """
        state = super().state_dict()
        exchange = self._post_state()
        if exchange is None or not accelerate.accelerator_state().is_local_main_process:
            return state
        if (states := exchange.collect(state)) is None:
            warnings.warn(_ONE_RANK_ONLY, ShardstreamWarning, stacklevel=2)
            return state
        return with_all_ranks(state, states)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """As for `ss.Loader`, whose states it also takes.

        >>> import shardstream.torch
        >>> ds = ss.from_items(range(4)).batch(2)
        >>> first, second = ss.Loader(ds), shardstream.torch.Loader(ds)
        >>> first.seek(1)
        >>> second.load_state_dict(first.state_dict())
        >>> list(second)
        [tensor([2, 3])]
        """
        saved = unbundled(state)
        super().load_state_dict(saved)
        self._resumed, self._resharded_from = True, ""
        now = self._schedule(need_index=False).compatibility_key()
        if isinstance(saved, list) and dealing_of(saved[0]) != dealing_of(now):
            self._resharded_from = " ".join(sorted({each["checksum"] for each in saved}))
        self._post_state()

    def _find_rank(self, *, need_index: bool) -> Rank:
        self._framework_rank = lightning.lightning_rank() or self._framework_rank
        found = self._framework_rank or accelerate.accelerate_rank()
        return found or super()._find_rank(need_index=need_index)

    def _warn_of_unused_ranks(self, stacklevel: int) -> None:
        if self._framework_rank is None:
            super()._warn_of_unused_ranks(stacklevel + 1)

    def _spans_accelerator(self, world: int) -> bool:
        """Whether an Accelerator is in use, with one process for each of `world` ranks."""
        state = accelerate.accelerator_state() if self._follows_accelerate else None
        return state is not None and bool(state.num_processes == world)

    def _schedule(self, *, need_index: bool) -> Schedule:
        schedule = super()._schedule(need_index=need_index)
        padded = self._remainder == "pad" and self._spans_accelerator(schedule.rank.world_size)
        # `gather_for_metrics` joins the ranks' last results end to end, and keeps the first rows.
        if padded and isinstance(schedule, KnownLength):
            return replace(schedule, padding_last=True)
        return schedule

    def _real_rows_of_last_step(self, start: Checkpoint) -> int:
        """How many rows of the epoch's last step, over all ranks, are not padding. 0 means all."""
        schedule = self._schedule(need_index=True)
        if not (isinstance(schedule, KnownLength) and schedule.padding_last):
            return 0
        real = schedule.share(start).last_step
        if per_rank_batch(self._root) or not gives_batches(self._root):
            return len(real)
        if len(real) == schedule.rank.world_size:
            return 0
        # Whole batches are dealt, and only reading the other ranks' tells their sizes.
        with ss.Loader(ss.Dataset(self._root), workers=0, rank=0, world_size=1) as batches:
            batches.set_epoch(start.epoch)
            batches.seek(real.start)
            return sum(map(row_count, islice(batches, len(real))))

    def _post_state(self) -> StateExchange | None:
        """Tells the other ranks where this one is, if it reads a stream under Accelerate."""
        if self._root.length is not None or not self._follows_accelerate:
            return None
        under_lightning = self._framework_rank or lightning.running_trainer()
        if under_lightning or accelerate.accelerator_state() is None:
            return None
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        if not is_per_rank(state := super().state_dict()):
            return None
        history = repr((self._steps, self._remainder, self._resharded_from))
        depth = _STEPS_OF_DRIFT + accelerate.accumulation_steps()
        exchange = StateExchange(history, depth, uneven=self._remainder == "uneven")
        exchange.post(state)
        return exchange

    @property
    def _saved_checkpoint(self) -> Checkpoint:
        return self._before if self._read_ahead and self._before else self._checkpoint

    def _move(self, checkpoint: Checkpoint) -> None:
        super()._move(checkpoint)
        self._before = None

    def _converted(self, steps: Steps) -> Steps:
        steps = ((map_arrays(as_tensor, batch), checkpoint) for batch, checkpoint in steps)
        if self._device is None:
            return steps
        if self._device.type == "cuda":
            return copied_ahead(steps, self._device)
        move = methodcaller("to", self._device)
        return ((map_tensors(move, batch), checkpoint) for batch, checkpoint in steps)

    def _announce_epoch(self, epoch: int) -> None:
        self._restarts = 0  # Lightning leaves epochs early on purpose, as with limit_val_batches.
        if loop := lightning.fit_loop_of(self):
            self._follow_fit_loop(loop, epoch)
        else:
            self.set_epoch(epoch)

    def _follow_fit_loop(self, loop: Any, epoch: int) -> None:
        """Called as Lightning begins a training epoch, which may be after it has begun to read."""
        if problem := lightning.cannot_resume(loop):
            if loop.trainer.ckpt_path:
                raise UsageError(problem)
            self._warn_once(problem)
        generation = self._generation
        fetcher, progress = loop._data_fetcher, loop.epoch_loop.batch_progress
        self._read_ahead = fetcher.length is None and hasattr(fetcher, "prefetch_batches")
        # It forgets this if the model has asked for `estimated_stepping_batches`.
        loop._load_combined_loader_states()
        if not self._resumed:
            self.set_epoch(epoch)
        # After a resume the state leads, since it counts an epoch cut by max_steps as finished.
        elif progress.is_last_batch and self._saved_checkpoint.position:
            self.set_epoch(self._saved_checkpoint.epoch + 1)
        if loop.restarting and progress.is_last_batch and not loop.restarted_mid_epoch:
            progress.reset_on_run()  # With the last epoch's count, it would end this after a batch.
        if self._generation != generation:
            iter(fetcher)
