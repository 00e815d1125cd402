"""A mixin with which the Trainer of `transformers` trains on Datasets, and resumes exactly."""

from shardstream.adapters import versions

versions.require("transformers", "4.57")

from shardstream.adapters.trainer_mixin import TrainerMixin  # noqa: E402

__all__ = ["TrainerMixin"]
