"""A `tf.data.Dataset` over a Loader. Each iteration of one is an iteration of the other."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shardstream._locks import Lock
from shardstream.adapters.tf_signature import signature_of
from shardstream.adapters.tf_tensors import tensors_of
from shardstream.engine.schedule import KnownLength
from shardstream.errors import UsageError
from shardstream.loader import Loader
from shardstream.stages.base import StageFlag

_END = object()


def as_dataset(loader: Loader, *, element_spec: Any = None) -> Any:
    """A `tf.data.Dataset` that gives the loader's next epoch each time it is iterated.

    An iteration that is left early, as when Keras looks at a batch, uses nothing up. The
    `element_spec` has None for each axis that varies. After a function of yours it is worked out
    from the first batches, so give it yourself if only later ones differ.

    >>> import shardstream.tensorflow
    >>> loader = ss.Loader(ss.from_arrays(np.ones((6, 3), np.float32)).batch(4))
    >>> dataset = shardstream.tensorflow.as_dataset(loader)
    >>> len(dataset), dataset.element_spec.shape
    (2, TensorShape([None, 3]))
    """
    if not isinstance(loader, Loader):
        raise UsageError(f"as_dataset needs an ss.Loader, not {type(loader).__name__}.")
    epochs = _Epochs(loader, signature_of(loader) if element_spec is None else element_spec)
    dataset = tf.data.Dataset.from_generator(epochs.batches, output_signature=epochs.signature)
    if epochs.cardinality != tf.data.UNKNOWN_CARDINALITY:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(epochs.cardinality))
    options = tf.data.Options()
    # The workers read ahead already, and the loader's state would count what tf.data held back.
    options.experimental_optimization.inject_prefetch = False
    # A strategy would share out again what is one rank's share.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


class _Epochs:
    """Reads the loader for tf.data, whose old iterators may still prefetch while a new one runs."""

    def __init__(self, loader: Loader, signature: Any) -> None:
        self.signature = signature
        self.cardinality = _cardinality(loader)
        self._loader = loader
        self._first_epoch = loader.epoch
        self._lock = Lock()

    def batches(self) -> Iterator[Any]:
        with self._lock:
            batches = self._begin()
        while True:
            with self._lock:
                batch = next(batches, _END)
            if batch is _END:
                return
            yield tensors_of(batch, self.signature)

    def _begin(self) -> Iterator[Any]:
        """Starts an iteration, which must be as long as tf.data has been told."""
        loader = self._loader
        if (steps := _cardinality(loader)) != self.cardinality:
            raise UsageError(
                f"This tf.data.Dataset has {self.cardinality} batches, but the loader has {steps} "
                f"to give in epoch {loader.epoch}. Call as_dataset after moving the loader to the "
                "middle of an epoch, and again once that epoch is over."
            )
        # Keras looks at batches before it trains. Later it leaves an epoch early by mistake only if
        # there is no cardinality, when it takes each epoch to be as long as the first.
        if self.cardinality != tf.data.UNKNOWN_CARDINALITY or loader.epoch == self._first_epoch:
            loader._restarts = 0
        return iter(loader)


def _cardinality(loader: Loader) -> int:
    """The steps of the loader's next iteration, or tf.data's number for endless or unknown."""
    schedule = loader._settled()
    if StageFlag.ENDLESS in schedule.root.flags and not schedule.continuous:
        return int(tf.data.INFINITE_CARDINALITY)
    if isinstance(schedule, KnownLength):
        return len(schedule.share(loader._start).batches)
    if schedule.continuous:
        return schedule.length() - schedule.step_at(loader._start)
    return int(tf.data.UNKNOWN_CARDINALITY)
