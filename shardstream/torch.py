"""The Loader for PyTorch, Lightning and Accelerate.

Its state counts the batches that the training loop has been given, although one more may be on its
way to the device, or waiting inside Lightning.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from copy import copy
from operator import methodcaller
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch

import shardstream as ss
from shardstream.blocks.values import Kind, kind_of, kinds_of
from shardstream.engine.schedules import Place
from shardstream.engine.states import read_state, state_of
from shardstream.errors import UsageError

__all__ = ["Loader", "Ragged"]

T = TypeVar("T")
Steps = Iterator[tuple[Any, Place]]


class Loader(ss.Loader):
    """`ss.Loader`, with a tensor over the memory of each array, and optionally on a `device`.

    Strings, NumPy scalars and arrays of a dtype that torch lacks are left as they are. For a CUDA
    device the next batch is pinned and copied on a stream of its own. An iteration begins when its
    first batch is asked for. The other options are those of `ss.Loader`.

    >>> import shardstream.torch
    >>> ds = ss.from_arrays({"x": np.arange(4), "name": list("abcd")}).batch(2)
    >>> next(iter(shardstream.torch.Loader(ds)))
    {'x': tensor([0, 1]), 'name': ['a', 'b']}
    """

    def __init__(self, ds: ss.Dataset, *, device: Any = None, **options: Any) -> None:
        super().__init__(ds, **options)
        self._device = None if device is None else torch.device(device)
        self._lightning = _Lightning()

    def __iter__(self) -> Iterator[Any]:
        self._lightning.taken, self._lightning.waiting = 0, None
        return self._batches()

    @property
    def batch_sampler(self) -> Any:
        """Only for Lightning, which announces each epoch to its `sampler.set_epoch`."""
        return SimpleNamespace(sampler=SimpleNamespace(set_epoch=self._follow_lightning))

    def state_dict(self) -> dict[str, Any]:
        """As for `ss.Loader`. A batch that is only staged or read ahead does not count."""
        state, lightning = super().state_dict(), self._lightning
        if lightning.reads_ahead and lightning.waiting is not None:
            return state_of(lightning.waiting, read_state(state)[1])
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As for `ss.Loader`."""
        super().load_state_dict(state)
        self._lightning = _Lightning(resumed=True)

    def _batches(self) -> Iterator[Any]:
        # Lightning calls iter() before it says which epoch it wants, so only now does one begin.
        batches, lightning = super().__iter__(), self._lightning
        before = self._place
        with _known_to_accelerate() as progress:
            for batch in batches:
                lightning.taken, lightning.waiting = lightning.taken + 1, before
                progress.end_of_dataloader = self._place.epoch != before.epoch
                before = self._place
                yield batch
        lightning.waiting = None

    def _finished(self, steps: Steps) -> Steps:
        steps = ((_each_array(_tensor, batch), place) for batch, place in steps)
        if self._device is None:
            return steps
        if self._device.type == "cuda":
            return _overlapped(steps, self._device)
        move = methodcaller("to", self._device)
        return ((_each_tensor(move, batch), place) for batch, place in steps)

    def _follow_lightning(self, epoch: int) -> None:
        lightning = self._lightning
        self._restarts = 0  # Lightning leaves epochs early on purpose, as with limit_val_batches.
        if lightning.reads_ahead is None:
            lightning.reads_ahead = lightning.taken == 1
        if not lightning.resumed:
            self.set_epoch(epoch)
        # After a resume the state leads: Lightning counts an epoch cut by max_steps as finished.
        elif lightning.taken > lightning.reads_ahead and self._place != self._start:
            self.set_epoch(self.epoch + 1)

    def _check_turn(self, turn: int) -> None:
        if turn != self._turn and self._lightning.reads_ahead:
            raise UsageError(
                "The length is unknown, so Lightning read a batch before it chose the epoch, and "
                "from the wrong one. Use counted(), give the Trainer max_steps=, or call "
                "loader.set_epoch(n) with the epoch to be trained before fit."
            )
        super()._check_turn(turn)


class Ragged(ss.Ragged):
    """`ss.Ragged` over tensors.

    >>> import shardstream.torch
    >>> ds = ss.from_items([[1], [2, 3]]).batch(2, ragged=True)
    >>> next(iter(shardstream.torch.Loader(ds))).to("cpu")[1]
    tensor([2, 3])
    """

    __slots__ = ()

    def to(self, device: Any, non_blocking: bool = False) -> "Ragged":
        """The same rows on a device. Lightning and Accelerate move a batch by this method."""
        return _each_part(lambda part: part.to(device, non_blocking=non_blocking), self)

    def __getitem__(self, index: Any) -> Any:
        if not (isinstance(index, slice) or np.ndim(index)):
            return super().__getitem__(index)
        # The values stay where they are: only their positions are gathered by NumPy.
        offsets = torch.as_tensor(self.offsets)
        positions = ss.Ragged(np.arange(len(self.values)), offsets.numpy(force=True))
        rows = positions[index.numpy(force=True) if torch.is_tensor(index) else index]
        return Ragged(self.values[rows.values], offsets.new_tensor(rows.offsets))


class _Lightning:
    """What Lightning has done with a loader. It reads one without a length a batch ahead."""

    def __init__(self, resumed: bool = False) -> None:
        self.resumed = resumed
        self.reads_ahead: bool | None = None
        """Whether it had already taken a batch when it announced its first epoch."""
        self.taken = 0
        self.waiting: Place | None = None
        """The place before the batch that it took last, while an iteration is open."""


class _Progress:
    """What Accelerate reads from the loader in use, to end an accumulation with the epoch."""

    end_of_dataloader = False
    remainder = 0


@contextmanager
def _known_to_accelerate() -> Iterator[_Progress]:
    progress = _Progress()
    if "accelerate.state" not in sys.modules:
        yield progress
        return
    gradients = sys.modules["accelerate.state"].GradientState()
    gradients._add_dataloader(progress)
    try:
        yield progress
    finally:
        gradients._remove_dataloader(progress)


def _each_array(change: Callable[[Any], Any], value: Any) -> Any:
    """The same structure, with `change` applied to its arrays and tensors."""
    kind = kind_of(type(value))
    if kind is Kind.ARRAY:
        return change(value)
    if kind is Kind.RAGGED:
        return _each_part(change, value)
    if kind is Kind.DICT:
        changed = copy(value) if isinstance(value, MutableMapping) else {}
        changed.update({key: _each_array(change, item) for key, item in value.items()})
        return changed
    if kind is Kind.TUPLE:
        return getattr(value, "_make", tuple)(_each_array(change, item) for item in value)
    if kind is Kind.LIST and kinds_of(value) - {Kind.NUMBER, Kind.OTHER}:
        return [_each_array(change, item) for item in value]
    return value


def _each_part(change: Callable[[Any], Any], rows: ss.Ragged) -> Ragged:
    changed = Ragged.__new__(Ragged)  # Checking the offsets again would wait for the device.
    changed.values, changed.offsets = change(rows.values), change(rows.offsets)
    return changed


def _tensor(array: Any) -> Any:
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
    return torch.from_numpy(array)


def _each_tensor(change: Callable[[Any], Any], batch: Any) -> Any:
    return _each_array(lambda array: change(array) if torch.is_tensor(array) else array, batch)


def _overlapped(steps: Steps, device: Any) -> Steps:
    """Each batch's copy begins before the one ahead of it is handed over."""
    copier = torch.cuda.Stream(device)

    def send(tensor: Any) -> Any:
        return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)

    def sent(batch: Any) -> tuple[Any, Any]:
        with torch.cuda.stream(copier):
            return _each_tensor(send, batch), copier.record_event()

    for (batch, arrived), place in _one_ahead((sent(batch), place) for batch, place in steps):
        user = torch.cuda.current_stream(device)
        user.wait_event(arrived)
        # Else the copier could reuse this memory while the step's kernels still read it.
        _each_tensor(methodcaller("record_stream", user), batch)
        yield batch, place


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
