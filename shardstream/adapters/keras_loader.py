"""The Loader for Keras. Batches come in the dataset's order, whichever index Keras asks for."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import keras

import shardstream as ss
from shardstream.adapters.varying_axes import example_batch
from shardstream.errors import UnknownLengthError, UsageError
from shardstream.stages.base import StageFlag

_END = object()


class Loader(ss.Loader, keras.utils.PyDataset):
    """`ss.Loader` for `fit`, `evaluate` and `predict`, with the same options.

    A batch is `x`, `(x, y)` or `(x, y, sample_weight)`. The dataset needs a length, or no end.

    >>> import keras, shardstream.keras
    >>> ds = ss.from_arrays((np.ones((6, 3)), np.ones(6))).shuffle().batch(4)
    >>> model = keras.Sequential([keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> _ = model.fit(shardstream.keras.Loader(ds), epochs=2, verbose=0)
    >>> int(model.optimizer.iterations)
    4
    """

    workers = 1  # Keras is to add no threads of its own.

    _batches: Iterator[Any] = iter(())
    _batches_generation = -1
    _within_epoch = False
    _inspected = False
    """Whether Keras is about to read batches only for their shapes."""

    @property
    def use_multiprocessing(self) -> bool:
        """For Keras, which reads this once as it takes the loader, before it looks at shapes."""
        self._inspected = keras.backend.backend() == "tensorflow"
        return False

    @cached_property
    def _example(self) -> Any:
        return example_batch(self._root)

    @property
    def num_batches(self) -> int | None:
        """For Keras, which reads this as it starts from the first batch. Use `len()` instead."""
        # Nothing else tells its peek before `fit` from a pause after `steps_per_epoch`.
        if not self._within_epoch:
            self._batches = iter(())
        _refuse_sharding_twice()
        try:
            return len(self)
        except UnknownLengthError:
            if StageFlag.ENDLESS in self._root.flags:
                return None
            raise

    def on_epoch_begin(self) -> None:
        """For Keras."""
        self._within_epoch = self._inspected = False

    def __getitem__(self, index: int) -> Any:
        if self._inspected and self._example is not None:
            self._refuse_part_of_an_epoch()  # Later, TensorFlow would wrap the error in its own.
            self._inspected = index == 0 and self.num_batches != 1  # It reads two, if there are.
            return self._example
        batch = next(self._batches, _END) if self._batches_generation == self._generation else _END
        if batch is _END:
            self._begin()
            batch = next(self._batches)
        self._within_epoch = True
        return batch

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_batches": iter(())}

    def _begin(self) -> None:
        self._restarts = 0  # Keras leaves epochs early on purpose, so there is nothing to warn of.
        batches = iter(self)
        self._refuse_part_of_an_epoch()
        self._batches, self._batches_generation = batches, self._generation

    def _refuse_part_of_an_epoch(self) -> None:
        step = self._settled().step_at(self._start)
        if step and self.num_batches is not None:
            raise UsageError(
                f"Keras takes whole epochs, so it cannot go on from step {step} of epoch "
                f"{self.epoch}. Use seek(0) or set_epoch, with fit's initial_epoch."
            )


def _refuse_sharding_twice() -> None:
    distribution = keras.distribution.distribution()
    # An older Keras has no such count, and refuses to shard a PyDataset itself.
    shards = getattr(distribution, "num_data_shards", 1)
    if shards > 1 and distribution.auto_shard_dataset:
        raise UsageError(
            "Keras would take only a share of this loader's steps. Give the distribution "
            "auto_shard_dataset=False, and the Loader rank= and world_size=."
        )
