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
from shardstream.engine.ranks import per_rank_batch
from shardstream.engine.schedules import Place

__all__ = ["Loader", "Ragged"]

T = TypeVar("T")
Steps = Iterator[tuple[Any, Place]]


class Loader(ss.Loader):
    """`ss.Loader`, with a tensor over the memory of each array, and optionally on a `device`.

    Strings, NumPy scalars and arrays of a dtype that torch lacks are left as they are. For a CUDA
    device the next batch is pinned and copied on a stream of its own. A state does not count it. An
    iteration begins when its first batch is asked for. Other options are as for `ss.Loader`.

    >>> import shardstream.torch
    >>> ds = ss.from_arrays({"x": np.arange(4), "name": list("abcd")}).batch(2)
    >>> next(iter(shardstream.torch.Loader(ds)))
    {'x': tensor([0, 1]), 'name': ['a', 'b']}
    """

    def __init__(self, ds: ss.Dataset, *, device: Any = None, **options: Any) -> None:
        super().__init__(ds, **options)
        self._device = None if device is None else torch.device(device)
        self._resumed = self._read_ahead = False
        self._before: Place | None = None
        """The place before the latest batch, until an iteration is exhausted."""

    def __iter__(self) -> Iterator[Any]:
        # Lightning calls iter() just to see that it can, so nothing moves until the first next().
        batches = super().__iter__()
        before = self._place
        with _known_to_accelerate() as progress:
            for batch in batches:
                progress.end_of_dataloader = self._place.epoch != before.epoch
                self._before, before = before, self._place
                yield batch
        self._before = None

    @property
    def sampler(self) -> Any:
        """Has `set_epoch`, for Lightning and for loops written for a DistributedSampler."""
        return SimpleNamespace(set_epoch=self._announce_epoch)

    @property
    def batch_sampler(self) -> Any:
        """Has `batch_size`. Lightning expects this of any loader with a `sampler`."""
        batch = per_rank_batch(self._root)
        return SimpleNamespace(batch_size=batch.size if batch else 1)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As for `ss.Loader`, whose states it also takes.

        >>> import shardstream.torch
        >>> ds = ss.from_items(range(4)).batch(2)
        >>> first, second = ss.Loader(ds), shardstream.torch.Loader(ds)
        >>> first.seek(1)
        >>> second.load_state_dict(first.state_dict())
        >>> list(second)
        [tensor([2, 3])]
        """
        super().load_state_dict(state)
        self._resumed = True

    @property
    def _trained(self) -> Place:
        return self._before if self._read_ahead and self._before else self._place

    def _move(self, place: Place) -> None:
        super()._move(place)
        self._before = None

    def _finished(self, steps: Steps) -> Steps:
        steps = ((_each_array(_tensor, batch), place) for batch, place in steps)
        if self._device is None:
            return steps
        if self._device.type == "cuda":
            return _overlapped(steps, self._device)
        move = methodcaller("to", self._device)
        return ((_each_tensor(move, batch), place) for batch, place in steps)

    def _announce_epoch(self, epoch: int) -> None:
        self._restarts = 0  # Lightning leaves epochs early on purpose, as with limit_val_batches.
        # A number is too little for an exact resume, so find the loop that passed it.
        caller = sys._getframe(1).f_back
        loop = caller and caller.f_locals.get("self")
        if hasattr(loop, "_load_combined_loader_states"):
            self._follow_fit_loop(loop, epoch)
        else:
            self.set_epoch(epoch)

    def _follow_fit_loop(self, loop: Any, epoch: int) -> None:
        """Called as Lightning begins a training epoch, which may be after it has begun to read."""
        turn, fetcher, progress = self._turn, loop._data_fetcher, loop.epoch_loop.batch_progress
        self._read_ahead = fetcher.length is None and hasattr(fetcher, "prefetch_batches")
        # It forgets this if the model has asked for `estimated_stepping_batches`.
        loop._load_combined_loader_states()
        if not self._resumed:
            self.set_epoch(epoch)
        # After a resume the state leads, since it counts an epoch cut by max_steps as finished.
        elif progress.is_last_batch and self._trained.done:
            self.set_epoch(self._trained.epoch + 1)
        if loop.restarting and progress.is_last_batch and not loop.restarted_mid_epoch:
            progress.reset_on_run()  # With the last epoch's count, it would end this after a batch.
        if self._turn != turn:
            iter(fetcher)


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
    return torch.from_numpy(array.view(array.dtype.str))  # torch knows only one name for uint64.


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
