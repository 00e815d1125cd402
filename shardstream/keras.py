"""The Loader for Keras. Batches come in the dataset's order, whichever index Keras asks for."""

from collections.abc import Iterator
from typing import Any

import keras

import shardstream as ss
from shardstream.errors import UnknownLengthError, UsageError
from shardstream.stages.base import Trait

__all__ = ["Loader"]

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

    # These tell Keras to add no threads or processes of its own.
    workers = 1
    use_multiprocessing = False

    _batches: Iterator[Any] = iter(())
    _batches_turn = -1
    _within_epoch = False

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
            if Trait.ENDLESS in self._root.traits:
                return None
            raise

    def on_epoch_begin(self) -> None:
        """For Keras."""
        self._within_epoch = False

    def __getitem__(self, index: int) -> Any:
        batch = next(self._batches, _END) if self._batches_turn == self._turn else _END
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
        if self.step and self.num_batches is not None:
            raise UsageError(
                f"Keras takes whole epochs, so it cannot go on from step {self.step} of epoch "
                f"{self.epoch}. Use seek(0) or set_epoch, with fit's initial_epoch."
            )
        self._batches, self._batches_turn = batches, self._turn


def _refuse_sharding_twice() -> None:
    distribution = keras.distribution.distribution()
    if getattr(distribution, "auto_shard_dataset", False) and distribution.num_data_shards > 1:
        raise UsageError(
            "Keras would take only a share of this loader's steps. Give the distribution "
            "auto_shard_dataset=False, and the Loader rank= and world_size=."
        )
