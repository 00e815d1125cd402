"""Turning a batch's arrays into torch tensors, and copying them to a GPU ahead of the step."""

from collections.abc import Callable, Iterator, MutableMapping
from copy import copy
from operator import methodcaller
from typing import Any, TypeVar

import numpy as np
import torch

import shardstream as ss
from shardstream.blocks.values import Kind, kind_of, kinds_of
from shardstream.loader import Steps

T = TypeVar("T")


class Ragged(ss.Ragged):
    """`ss.Ragged` over tensors.

    >>> import shardstream.torch
    >>> ds = ss.from_items([[1], [2, 3]]).batch(2, ragged=True)
    >>> next(iter(shardstream.torch.Loader(ds))).to("cpu")[1]
    tensor([2, 3])
    """

    __slots__ = ()

    def to(self, device: Any, non_blocking: bool = False) -> "Ragged":
        """The same rows on a device. Lightning and Accelerate move a batch by this method.

        >>> import shardstream.torch, torch
        >>> rows = shardstream.torch.Ragged(torch.arange(3), torch.tensor([0, 1, 3]))
        >>> rows.to("cpu").values
        tensor([0, 1, 2])
        """
        return _each_part(lambda part: part.to(device, non_blocking=non_blocking), self)

    def __getitem__(self, index: Any) -> Any:
        if not (isinstance(index, slice) or np.ndim(index)):
            return super().__getitem__(index)
        # The values stay where they are: only their positions are gathered by NumPy.
        offsets = torch.as_tensor(self.offsets)
        positions = ss.Ragged(np.arange(len(self.values)), offsets.numpy(force=True))
        rows = positions[index.numpy(force=True) if torch.is_tensor(index) else index]
        return Ragged(self.values[rows.values], offsets.new_tensor(rows.offsets))


def map_arrays(change: Callable[[Any], Any], value: Any) -> Any:
    """The same structure, with `change` applied to its arrays and tensors."""
    kind = kind_of(type(value))
    if kind is Kind.ARRAY:
        return change(value)
    if kind is Kind.RAGGED:
        return _each_part(change, value)
    if kind is Kind.DICT:
        changed = copy(value) if isinstance(value, MutableMapping) else {}
        changed.update({key: map_arrays(change, item) for key, item in value.items()})
        return changed
    if kind is Kind.TUPLE:
        return getattr(value, "_make", tuple)(map_arrays(change, item) for item in value)
    if kind is Kind.LIST and kinds_of(value) - {Kind.NUMBER, Kind.OTHER}:
        return [map_arrays(change, item) for item in value]
    return value


def _each_part(change: Callable[[Any], Any], rows: ss.Ragged) -> Ragged:
    changed = Ragged.__new__(Ragged)  # Checking the offsets again would wait for the device.
    changed.values, changed.offsets = change(rows.values), change(rows.offsets)
    return changed


def as_tensor(array: Any) -> Any:
    """A tensor over the array's memory, or over a copy if torch cannot use that as it is."""
    if not isinstance(array, np.ndarray):
        return array
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        return array
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.flags.behaved and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype.isbuiltin == 2:  # Such as bfloat16, which NumPy has from another package.
        return torch.from_numpy(array.view(f"u{array.itemsize}")).view(dtype)
    return torch.from_numpy(array.view(array.dtype.str))  # torch knows only one name for uint64.


def map_tensors(change: Callable[[Any], Any], batch: Any) -> Any:
    return map_arrays(lambda array: change(array) if torch.is_tensor(array) else array, batch)


def copied_ahead(steps: Steps, device: Any) -> Steps:
    """Copies each batch to a CUDA device while the trainer is busy with the one before it."""
    copier = torch.cuda.Stream(device)

    def send(tensor: Any) -> Any:
        return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)

    def sent(batch: Any) -> tuple[Any, Any]:
        with torch.cuda.stream(copier):
            return map_tensors(send, batch), copier.record_event()

    for (batch, arrived), checkpoint in _one_ahead(
        (sent(batch), checkpoint) for batch, checkpoint in steps
    ):
        user = torch.cuda.current_stream(device)
        user.wait_event(arrived)
        # Else the copier could reuse this memory while the step's kernels still read it.
        map_tensors(methodcaller("record_stream", user), batch)
        yield batch, checkpoint


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each given once the next is made. An error keeps its turn."""
    made: list[T] = []
    try:
        for item in items:
            made.append(item)
            if len(made) > 1:
                yield made.pop(0)
    except Exception:
        yield from made
        raise
    yield from made
