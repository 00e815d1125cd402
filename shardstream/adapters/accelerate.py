"""Connects `shardstream.torch.Loader` to Accelerate, if the program has imported it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from shardstream.order.dealing import Rank


def accelerator_state() -> Any:
    """The state that all Accelerators share, or None if the program has made none."""
    module = sys.modules.get("accelerate.state")
    made = module and module.AcceleratorState._shared_state and module.PartialState._shared_state
    return module.AcceleratorState() if module and made else None


def accelerate_rank() -> Rank | None:
    """The data-parallel rank, where tensor or context parallelism makes it differ from the rank."""
    state = accelerator_state()
    if (config := getattr(state, "parallelism_config", None)) is None:
        return None
    replica = config.tp_size * config.cp_size
    return Rank(state.process_index // replica, state.num_processes // replica)


def accumulation_steps() -> int:
    return int(sys.modules["accelerate.state"].GradientState().num_steps)


class ActiveLoader:
    """What Accelerate reads from the loader in use."""

    end_of_dataloader = False
    """Whether this is the epoch's last batch, which also ends a gradient accumulation."""

    def __init__(self, count_last_rows: Callable[[], int]) -> None:
        self._count_last_rows = count_last_rows

    @cached_property
    def remainder(self) -> int:
        """How many rows of the last step `gather_for_metrics` keeps. With 0 it keeps them all."""
        return self._count_last_rows()


@contextmanager
def known_to_accelerate(progress: ActiveLoader) -> Iterator[None]:
    """Makes `progress` Accelerate's active loader."""
    if "accelerate.state" not in sys.modules:
        yield
        return
    gradients = sys.modules["accelerate.state"].GradientState()
    gradients._add_dataloader(progress)
    try:
        yield
    finally:
        gradients._remove_dataloader(progress)
