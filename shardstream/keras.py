"""The Loader for Keras's `fit`, `evaluate` and `predict`."""

from shardstream.adapters import versions

versions.require("keras", "3.0")

from shardstream.adapters.keras_loader import Loader  # noqa: E402

__all__ = ["Loader"]
