"""The Loader for PyTorch, Lightning and Accelerate, whose batches are tensors."""

from shardstream.adapters.tensors import Ragged
from shardstream.adapters.torch_loader import Loader

__all__ = ["Loader", "Ragged"]
