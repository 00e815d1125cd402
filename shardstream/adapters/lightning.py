"""Connects `shardstream.torch.Loader` to the Lightning Trainer that is running.

Lightning tells a loader nothing about its Trainer, but it gives every new Trainer the callbacks
that packages list under an entry point. Ours records which Trainer is running, and puts the states
of all ranks in each checkpoint. Lightning is imported here only when it asks for that callback.
"""

import sys
import weakref
from collections.abc import Iterator
from functools import cache
from importlib import import_module, metadata
from typing import Any

from shardstream.adapters import versions
from shardstream.adapters.rank_states import is_per_rank, with_all_ranks
from shardstream.loader import Loader
from shardstream.order.dealing import Rank

_FACTORIES = {"lightning.pytorch": "callback", "pytorch_lightning": "standalone_callback"}
_LEAST_TO_RESUME = "2.5"
_trainers: list[weakref.ref[Any]] = []


def callback(package: str = "lightning.pytorch") -> Any:
    """Makes the callback. It is the entry point for the `lightning` package."""
    return _callback_class(package)()


def standalone_callback() -> Any:
    """The entry point for the `pytorch_lightning` package, which has its own Callback class."""
    return callback("pytorch_lightning")


def running_trainer() -> Any:
    """The Trainer that is inside `fit`, `validate`, `test` or `predict`, or None."""
    trainers = (reference() for reference in reversed(_trainers))
    return next((t for t in trainers if t is not None and t.state.status == "running"), None)


def lightning_rank() -> Rank | None:
    """The data-parallel rank, as the running Trainer would give it to a DistributedSampler."""
    if (trainer := running_trainer()) is None:
        return None
    options = trainer.distributed_sampler_kwargs
    return Rank(options["rank"], options["num_replicas"]) if options else Rank()


def fit_loop_of(loader: Loader) -> Any:
    """The running Trainer's fit loop if it is training on `loader`, and otherwise None."""
    trainer = running_trainer()
    if trainer and trainer.training and any(loader is x for x in _training_loaders(trainer)):
        return trainer.fit_loop
    return None


def cannot_resume(loop: Any) -> str | None:
    """Says what to install, if the Lightning that `loop` is from is too old to resume exactly.

    This is not checked on import, since every Trainer gets the callback, whatever its loaders.
    """
    if problem := versions.too_old(type(loop).__module__.partition(".")[0], _LEAST_TO_RESUME):
        return f"This Lightning loses its place in the data on a resume. {problem}"
    return None


def _training_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


class _CallbackMethods:
    """The callback's methods, apart from its base class, which depends on the package in use."""

    package: str

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        others = [reference for reference in _trainers if reference() not in (None, trainer)]
        _trainers[:] = [*others, weakref.ref(trainer)]

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Adds the other ranks' states to a stream's, since only rank 0's checkpoint is written.

        Lightning requires every rank to call `save_checkpoint`, so a collective is safe here,
        except after an exception, which may have reached one rank only.
        """
        distributed = import_module("torch.distributed")
        in_group = distributed.is_available() and distributed.is_initialized()
        if trainer.world_size == 1 or trainer.interrupted or not in_group:
            return
        stateful = import_module(f"{self.package}.utilities.combined_loader")._Stateful
        loaders = [x for x in _training_loaders(trainer) if isinstance(x, stateful)]
        states = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
        for index, (loader, state) in enumerate(zip(loaders, states, strict=True)):
            if isinstance(loader, Loader) and is_per_rank(state):
                gathered = [state] * distributed.get_world_size()
                distributed.all_gather_object(gathered, state)
                states[index] = with_all_ranks(state, gathered)

    def __reduce__(self) -> tuple[Any, ...]:
        return callback, (self.package,)  # The "ddp_spawn" strategy pickles the Trainer.


@cache
def _callback_class(package: str) -> type:
    bases = _CallbackMethods, import_module(package).Callback
    return type("ShardstreamCallback", bases, {"package": package})


class _UninstalledEntryPoints(metadata.Distribution):
    """The entry points of pyproject.toml, as a distribution that is also its own finder."""

    def read_text(self, filename: str) -> str | None:
        entry_points = "".join(
            f"[{package}.callbacks_factory]\nshardstream = {__name__}:{factory}\n"
            for package, factory in _FACTORIES.items()
        )
        description = "Name: shardstream-lightning\nVersion: 0\n"
        return {"METADATA": description, "entry_points.txt": entry_points}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return path

    def find_spec(self, *_: Any) -> None:
        """There is no module to import from here."""

    def find_distributions(self, context: Any) -> Iterator[metadata.Distribution]:
        if context.name is None:
            yield self


def register_entry_points() -> None:
    """Lists the callback for a copy of shardstream that pip did not install, as on PYTHONPATH."""
    if not metadata.entry_points(group="lightning.pytorch.callbacks_factory", name="shardstream"):
        sys.meta_path.append(_UninstalledEntryPoints())
