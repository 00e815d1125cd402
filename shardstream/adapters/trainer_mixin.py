"""Loaders for the Trainer of `transformers`. Each checkpoint holds the training loader's state."""

import json
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import recursively_apply
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import has_length

import shardstream as ss
from shardstream.adapters import trainer_versions
from shardstream.adapters.packed_inputs import PackedInputs
from shardstream.adapters.torch_loader import Loader
from shardstream.adapters.trainer_arguments import ignored_arguments
from shardstream.blocks.row_layout import POSITIONS, SEGMENTS
from shardstream.dataset import stage_of
from shardstream.engine.rank_share import gives_batches, per_rank_batch
from shardstream.engine.schedule import VALID
from shardstream.errors import ShardstreamWarning, UsageError
from shardstream.order.dealing import Rank
from shardstream.stages.base import walk
from shardstream.stages.packing import Pack

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

_STATE = "loader_state_{}.json"
_UNCOLLATED = "__uncollated__"
_SKIP = "Or set ignore_data_skip=True, which begins the epoch again."


class TrainerMixin(_Base):
    """Lets a Trainer take Datasets, and resume without reading what it has trained on.

    A dataset that ends in batches is used as it is. Any other is batched by the Trainer's batch
    size and `data_collator`. The order is the dataset's own, so shuffle it. To choose the loader's
    options, give a `shardstream.torch.Loader` of batches as `train_dataset`. Rows from `pack` are
    given to the model so that their documents do not see each other.

    >>> import transformers, shardstream.hf
    >>> class Trainer(shardstream.hf.TrainerMixin, transformers.Trainer):
    ...     pass
    """

    sharding = "stride"
    """The Loader's `sharding` for a `train_dataset` that is a Dataset. Set it in your subclass."""

    _training: "_TrainerLoader | None" = None
    _packed_inputs: PackedInputs | None = None
    _before_update: tuple[int, dict[str, Any]] | None = None
    """The number of updates and the loader's state, before the next update's batches were read."""

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Trains, and then ends the loader's workers."""
        try:
            with trainer_versions.never_skipping_batches_of(_TrainerLoader):
                return super().train(*args, **kwargs)
        finally:
            if self._training is not None:
                self._training.loader.close()

    def get_train_dataloader(self) -> Any:
        """This rank's batches of `train_dataset`."""
        source, self._before_update = self.train_dataset, None
        if isinstance(source, ss.Dataset | ss.Loader):
            self._check_arguments(source, training=True)
        if isinstance(source, ss.Dataset):
            source = self._loader(source, self._train_batch_size, evaluating=False)
        if not isinstance(source, ss.Loader):
            self._training = None
            return super().get_train_dataloader()
        if not isinstance(source, Loader) or not gives_batches(source._root):
            raise UsageError("train_dataset must be a Dataset, or a torch.Loader of batches.")
        source._follows_accelerate, source._framework_rank = False, self._data_rank
        self._training = _TrainerLoader(source, self._inputs)
        return self._training

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Notes the loader's state first, if a signal may have a checkpoint saved mid-update."""
        if self._training is not None and getattr(self.args, "enable_jit_checkpoint", False):
            self._before_update = self.state.global_step, self._training.loader.state_dict()
        return super().get_batch_samples(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The same loader, which its state has already put past those batches."""
        if isinstance(dataloader, _TrainerLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Batches whose results, gathered from all ranks, hold each element once and in order."""
        ds = self.eval_dataset if eval_dataset is None else eval_dataset
        ds = self.eval_dataset[ds] if isinstance(ds, str) else ds
        if isinstance(ds, ss.Dataset | ss.Loader):
            return self._evaluation(ds)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """As `get_eval_dataloader`, for `predict`."""
        if isinstance(test_dataset, ss.Dataset | ss.Loader):
            return self._evaluation(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluates, and then ends the loader's workers."""
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            if isinstance(dataloader, _TrainerLoader):
                dataloader.loader.close()

    @property
    def _replica_size(self) -> int:
        """How many neighbouring processes share one copy of the model, and so one batch."""
        return int(self.get_tp_size() * trainer_versions.context_parallel_size(self))

    @property
    def _data_rank(self) -> Rank:
        size = self._replica_size
        return Rank(self.args.process_index // size, self.args.world_size // size)

    def _check_arguments(self, source: Any, *, training: bool) -> None:
        for name, remedy in ignored_arguments(self, source, training=training):
            message = f"The Trainer's {name} has no effect on a shardstream dataset. {remedy}"
            warnings.warn(message, ShardstreamWarning, stacklevel=3)

    def _loader(self, ds: Any, size: int, *, evaluating: bool) -> Loader:
        """A Loader of `ds` for this rank, which batches it by `size` unless it is batched."""
        args, rank = self.args, self._data_rank
        if not gives_batches(stage_of(ds, "Evaluation")):
            # A batch lists objects that it cannot stack, and a collator wants a list.
            boxed = ds.map(lambda element: {_UNCOLLATED: SimpleNamespace(element=element)})
            ds = boxed.batch(size, drop_last=args.dataloader_drop_last and not evaluating)
        loader = Loader(
            ds,
            workers=args.dataloader_num_workers or "auto",
            prefetch=args.dataloader_prefetch_factor or 2,
            rank=rank.index,
            world_size=rank.world_size,
            sharding="stride" if evaluating else self.sharding,
            remainder="pad" if evaluating and rank.world_size > 1 else "drop",
        )
        loader._follows_accelerate = False
        loader._rotates = not evaluating  # Gathered results must be in the dataset's order.
        return loader

    def _inputs(self, batch: Any, loader: Loader) -> Any:
        """The model's keyword arguments for one of the loader's batches."""
        layout = _packed_layout(batch, loader)
        inputs = self._collated(batch, loader)
        if layout is None:
            return inputs
        if self._packed_inputs is None or self._packed_inputs.model is not self.model:
            sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled or self._replica_size > 1
            shifts = trainer_versions.loss_shifts_labels(self)
            self._packed_inputs = PackedInputs(
                self.model, shifts_labels=shifts, can_run=not sharded
            )
        return self._packed_inputs.corrected(inputs, layout)

    def _collated(self, batch: Any, loader: Loader) -> Any:
        if not (isinstance(batch, dict) and _UNCOLLATED in batch):
            return self._get_collator_with_removed_columns(lambda batches: batches[0])([batch])
        collate = self._get_collator_with_removed_columns(self.data_collator)
        # A collator that masks at random must do the same after a resume.
        seed = self.args.seed, self._data_rank.index, loader.epoch, loader.step
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(repr(seed).encode()))
            return collate([box.element for box in batch[_UNCOLLATED]])

    def _evaluation(self, ds: Any) -> "_TrainerLoader":
        def inputs(batch: Any, loader: Loader) -> Any:
            valid = batch.pop(VALID, None) if isinstance(batch, dict) else None
            batch = self._inputs(batch, loader)
            count = find_batch_size(batch) if valid is None else int(valid.sum())
            self.gather_function = self._gatherer(count, per_rank_batch(loader._root) is not None)
            return batch

        self._check_arguments(ds, training=False)
        return _TrainerLoader(self._loader(ds, self.args.eval_batch_size, evaluating=True), inputs)

    def _gatherer(self, count: int, interleaved: bool) -> Callable[[Any], Any]:
        """Gathers the first `count` rows of each rank's results for a step, in dataset order."""
        counts = self.accelerator.gather(torch.tensor([count], device=self.args.device))
        rows = torch.arange(int(counts.max()), device=counts.device)
        slots = torch.arange(len(counts) * len(rows), device=counts.device).view(len(counts), -1)
        slots, valid = slots[:: self._replica_size], rows < counts[:: self._replica_size, None]
        order = slots.T[valid.T] if interleaved else slots[valid]

        def gather(tensor: Any) -> Any:
            # All ranks must send one shape. The loss comes repeated for the Trainer's batch size.
            tensor = torch.atleast_1d(tensor)
            return self.accelerator.gather(tensor[rows.clamp(max=len(tensor) - 1)])[order]

        return lambda results: recursively_apply(gather, results)

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank calls this, before the checkpoint is complete."""
        super()._save_rng_state(output_dir)
        if self._training is not None:
            state = self._training.loader.state_dict()
            if self._before_update and self._before_update[0] == self.state.global_step:
                state = self._before_update[1]  # The batches read since are not yet trained on.
            Path(output_dir, _STATE.format(self.args.process_index)).write_text(json.dumps(state))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Also loads the loader's state, and checks that it is where the Trainer thinks it is."""
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None or self._training is None or self.args.ignore_data_skip:
            return
        loader = self._training.loader
        loader.load_state_dict(_saved_states(checkpoint, self.args.process_index, self._data_rank))
        if has_length(loader):
            accumulated = self.args.gradient_accumulation_steps
            epoch, update = divmod(_saved_updates(checkpoint), -(-len(loader) // accumulated))
            if (epoch, update * accumulated) != (loader.epoch, loader.step):
                raise UsageError(
                    f"The Trainer would resume at batch {update * accumulated} of epoch {epoch}, "
                    f"but the data is at batch {loader.step} of epoch {loader.epoch}. Keep batch "
                    f"size x ranks x gradient_accumulation_steps as it was. {_SKIP}"
                )


def _saved_updates(checkpoint: str) -> int:
    """The Trainer's `global_step` in a checkpoint. Version 4 loads it only after the optimizer."""
    path = Path(checkpoint, TRAINER_STATE_NAME)
    return int(json.loads(path.read_text("utf-8"))["global_step"]) if path.exists() else 0


def _saved_states(checkpoint: str, process: int, rank: Rank) -> Any:
    """This process's state in a checkpoint, or all ranks' if a stream resumes on other ranks."""

    def read(name: str) -> Any:
        path = Path(checkpoint, name)
        return json.loads(path.read_text()) if path.exists() else None

    first, own = read(_STATE.format(0)), read(_STATE.format(process))
    if not (state := first or own):
        raise UsageError(f"{checkpoint} holds no loader's state. Use one that does. {_SKIP}")
    if "world_size" not in state:
        return state  # With a known length, all ranks' states are the same.
    # A machine with a disk of its own has only its own ranks' files.
    states = (read(path.name) for path in Path(checkpoint).glob(_STATE.format("*")))
    # An earlier run on more ranks may have left files in a folder of the same name.
    found = [each for each in states if each.get("world_size") == state["world_size"]]
    whole = len({each["rank"] for each in found}) == state["world_size"]
    return own if own and not whole and state["world_size"] == rank.world_size else found


def _packed_layout(batch: Any, loader: Loader) -> dict[str, Any] | None:
    """The fields that `pack` adds, if the rows are from `pack`, now or before they were written."""
    boxed = isinstance(batch, dict) and _UNCOLLATED in batch
    parts = [box.element for box in batch[_UNCOLLATED]] if boxed else [batch]
    if not all(isinstance(part, Mapping) and POSITIONS in part for part in parts):
        return None
    if SEGMENTS not in parts[0] and not any(isinstance(s, Pack) for s in walk(loader._root)):
        return None
    return {
        name: torch.cat([torch.as_tensor(part[name]).flatten() for part in parts])
        for name in (POSITIONS, SEGMENTS)
        if name in parts[0]
    }


@dataclass
class _TrainerLoader:
    """A loader as the Trainer uses one."""

    loader: Loader
    inputs: Callable[[Any, Loader], Any]

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return (self.inputs(batch, self.loader) for batch in self.loader)

    @property
    def dataset(self) -> ss.Dataset | None:
        """The elements, which the Trainer counts."""
        batch = per_rank_batch(self.loader._root)
        return ss.Dataset(batch.input) if batch else None

    def consumed(self) -> dict[Any, int]:
        """For callbacks, which are given this as `train_dataloader`."""
        return self.loader.consumed()

    def set_epoch(self, epoch: int) -> None:
        if has_length(self.loader):  # Without one, a resumed Trainer counts from 0 again.
            self.loader.set_epoch(epoch)
