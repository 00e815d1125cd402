"""A Loader's batches as a `tf.data.Dataset`."""

from shardstream.adapters.tf_dataset import as_dataset

__all__ = ["as_dataset"]
