"""Lets one rank learn the other ranks' states without a collective.

Accelerate writes only the main process's state, and programs often call `save_state` on that
process alone, where a collective would hang. So each rank posts its state at every step to the
key-value store of `torch.distributed`, and the rank that saves reads them from there.
"""

import json
import time
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from shardstream.adapters.rank_states import State, dealing_of

WAIT_SECONDS = 10.0
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class StateExchange:
    """The recent states of one stream on all ranks.

    `history` tells apart loaders of one dataset that are at different places after the same number
    of steps. Each rank keeps its last `depth` states, since it may be ahead of the rank that saves.
    With `uneven`, a rank may finish the epoch before it reaches that rank's step.
    """

    history: str
    depth: int
    uneven: bool

    def post(self, state: State) -> None:
        key = self._key(state, state["rank"], state["position"])
        _store().set(key, json.dumps(state))

    def collect(self, state: State) -> list[State] | None:
        """All ranks' states at the step of `state`, or None if some rank is not there in time."""
        deadline, states = time.monotonic() + WAIT_SECONDS, []
        for rank in range(state["world_size"]):
            while (found := self._matching(state, rank)) is None:
                if time.monotonic() > deadline:
                    return None
                time.sleep(_POLL_SECONDS)
            states.append(found)
        return states

    def _matching(self, state: State, rank: int) -> State | None:
        epoch, step = state["epoch"], state["position"]
        # Read first: a rank seen to have finished has already posted all its steps.
        finished = self._read(state, rank, epoch + 1, 0) if self.uneven and step else None
        return self._read(state, rank, epoch, step) or finished

    def _read(self, state: State, rank: int, epoch: int, step: int) -> State | None:
        key = self._key(state, rank, step)
        if not _store().check([key]):  # `get` would wait for a missing key.
            return None
        found: State = json.loads(_store().get(key))
        return found if (found["epoch"], found["position"]) == (epoch, step) else None

    def _key(self, state: State, rank: int, step: int) -> str:
        stream = zlib.crc32(repr((state["order"], dealing_of(state), self.history)).encode())
        return f"shardstream/{stream:08x}/{rank}/{step % self.depth if step else 'start'}"


def _store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
