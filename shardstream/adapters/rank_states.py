"""Keeping the states of all ranks in a checkpoint that only one rank writes.

With an unknown length each rank has its own state. The writer's state then carries the others'
under one more key, as a JSON string, which no checkpoint library will flatten or convert.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

_ALL_RANKS = "all_ranks"

State = Mapping[str, Any]


def is_per_rank(state: State) -> bool:
    """Whether other ranks have different states, which a resume also needs."""
    return bool(state.get("world_size", 1) > 1)


def dealing_of(state: State) -> tuple[Any, ...]:
    """The settings that decide which elements each rank of a stream gets, and at which step."""
    return tuple(state.get(name) for name in ("world_size", "batch_size", "sharding"))


def with_all_ranks(state: State, states: Iterable[State]) -> dict[str, Any]:
    """`state`, carrying `states`. Tensor-parallel replicas of a rank are kept once."""
    by_rank = {other["rank"]: _own(other) for other in states}
    return {**state, _ALL_RANKS: json.dumps(list(by_rank.values()), separators=(",", ":"))}


def unbundled(saved: Any) -> Any:
    """What `ss.Loader.load_state_dict` takes, from a state or a list that may carry others."""
    if isinstance(saved, list | tuple):
        return [_own(state) for state in saved]
    if isinstance(saved, Mapping) and _ALL_RANKS in saved:
        return json.loads(saved[_ALL_RANKS])
    return saved


def _own(state: Any) -> Any:
    if not isinstance(state, Mapping):
        return state
    return {key: value for key, value in state.items() if key != _ALL_RANKS}
