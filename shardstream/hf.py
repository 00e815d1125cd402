"""Loaders for the Trainer of `transformers`. Each checkpoint holds the training loader's state."""

import json
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import recursively_apply
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import has_length

import shardstream as ss
from shardstream.dataset import stage_of
from shardstream.engine.ranks import per_rank_batch
from shardstream.engine.schedules import VALID, gives_batches
from shardstream.errors import UsageError
from shardstream.torch import Loader

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

__all__ = ["TrainerMixin"]

_STATE = "loader_state_{}.json"
_UNCOLLATED = "__uncollated__"
_SKIP = "Or set ignore_data_skip=True, which begins the epoch again."


class TrainerMixin(_Base):
    """Lets a Trainer take Datasets, and resume without reading what it has trained on.

    A dataset that ends in batches is used as it is. Any other is batched by the Trainer's batch
    size and `data_collator`. The order is the dataset's own, so shuffle it. To choose the loader's
    options, give a `shardstream.torch.Loader` of batches as `train_dataset`.

    >>> import transformers, shardstream.hf
    >>> class Trainer(shardstream.hf.TrainerMixin, transformers.Trainer):
    ...     pass
    """

    _training: "_Feed | None" = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Trains, and then ends the loader's workers."""
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._training is not None:
                self._training.loader.close()

    def get_train_dataloader(self) -> Any:
        """This rank's batches of `train_dataset`."""
        source = self.train_dataset
        if isinstance(source, ss.Dataset):
            source = self._loader(source, self._train_batch_size, evaluating=False)
        if not isinstance(source, ss.Loader):
            self._training = None
            return super().get_train_dataloader()
        if not isinstance(source, Loader) or not gives_batches(source._root):
            raise UsageError("train_dataset must be a Dataset, or a torch.Loader of batches.")
        self._training = _Feed(source, self._inputs)
        return self._training

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The same loader, which its state has already put past those batches."""
        if isinstance(dataloader, _Feed):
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
            if isinstance(dataloader, _Feed):
                dataloader.loader.close()

    @property
    def _replica_size(self) -> int:
        """How many neighbouring processes share one copy of the model, and so one batch."""
        return int(self.get_tp_size() * self.get_cp_size())

    def _loader(self, ds: Any, size: int, *, evaluating: bool) -> Loader:
        args, world = self.args, self.args.world_size // self._replica_size
        if not gives_batches(stage_of(ds, "Evaluation")):
            # A batch lists objects that it cannot stack, and a collator wants a list.
            boxed = ds.map(lambda element: {_UNCOLLATED: SimpleNamespace(element=element)})
            ds = boxed.batch(size, drop_last=args.dataloader_drop_last and not evaluating)
        return Loader(
            ds,
            workers=args.dataloader_num_workers or "auto",
            rank=args.process_index // self._replica_size,
            world_size=world,
            remainder="pad" if evaluating and world > 1 else "drop",
        )

    def _inputs(self, batch: Any, loader: Loader) -> Any:
        if not (isinstance(batch, dict) and _UNCOLLATED in batch):
            return self._get_collator_with_removed_columns(lambda batches: batches[0])([batch])
        collate = self._get_collator_with_removed_columns(self.data_collator)
        # A collator that masks at random must do the same after a resume.
        rank = self.args.process_index // self._replica_size
        seed = self.args.seed, rank, loader.epoch, loader.step
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(repr(seed).encode()))
            return collate([box.element for box in batch[_UNCOLLATED]])

    def _evaluation(self, ds: Any) -> "_Feed":
        def inputs(batch: Any, loader: Loader) -> Any:
            valid = batch.pop(VALID, None) if isinstance(batch, dict) else None
            batch = self._inputs(batch, loader)
            count = find_batch_size(batch) if valid is None else int(valid.sum())
            self.gather_function = self._gatherer(count, per_rank_batch(loader._root) is not None)
            return batch

        return _Feed(self._loader(ds, self.args.eval_batch_size, evaluating=True), inputs)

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
            state = json.dumps(self._training.loader.state_dict())
            Path(output_dir, _STATE.format(self.args.process_index)).write_text(state)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None or self._training is None or self.args.ignore_data_skip:
            return
        # With a known length all ranks' states are the same, so a new rank takes the first's.
        paths = (Path(checkpoint, _STATE.format(rank)) for rank in (self.args.process_index, 0))
        path = next(filter(Path.exists, paths), None)
        if path is None:
            raise UsageError(f"{checkpoint} holds no loader's state. Use one that does. {_SKIP}")
        loader = self._training.loader
        loader.load_state_dict(json.loads(path.read_text()))
        if has_length(loader):
            accumulated = self.args.gradient_accumulation_steps
            epoch, update = divmod(self.state.global_step, -(-len(loader) // accumulated))
            if (epoch, update * accumulated) != (loader.epoch, loader.step):
                raise UsageError(
                    f"The Trainer would resume at batch {update * accumulated} of epoch {epoch}, "
                    f"but the data is at batch {loader.step} of epoch {loader.epoch}. Keep batch "
                    f"size x ranks x gradient_accumulation_steps as it was. {_SKIP}"
                )


@dataclass
class _Feed:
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

    def set_epoch(self, epoch: int) -> None:
        if has_length(self.loader):  # Without one, a resumed Trainer counts from 0 again.
            self.loader.set_epoch(epoch)
