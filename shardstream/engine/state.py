"""A Loader's state: its checkpoint, and the key that says where that is valid, as JSON values."""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardstream.errors import UsageError

VERSION = 2
OUT_OF_STEP = (
    "These states were saved at different steps. Give those that the ranks saved at one checkpoint."
)
_KEY_FIELDS = {
    1: ("order", "rank", "world_size"),
    2: ("order", "rank", "world_size", "batch_size", "order_version"),
}
_OPTIONAL_KEY_FIELDS = ("sharding",)
"""Parts of a key that are left out, of the checksum too, where they have their default."""
_NOTES = "outline", "mix_position", "phases", "counted"
"""What a state says besides its checkpoint and key: see `outline.py` and `mix_history.py`."""


class Checkpoint(NamedTuple):
    """Where a rank is in a run. Each kind of schedule says what `position` and `cursor` hold."""

    epoch: int = 0
    position: int = 0
    cursor: Any = None
    resharded: bool = False
    """Whether an endless stream has changed ranks, so cannot be run again from its start."""


class SavedState(NamedTuple):
    """A state that has been read: a checkpoint, and its schedule's key and notes."""

    checkpoint: Checkpoint
    key: dict[str, Any]
    notes: dict[str, Any]


def state_of(checkpoint: Checkpoint, key: Mapping[str, Any]) -> dict[str, Any]:
    """The state of a checkpoint. `key` is what its schedule's `saved_with` gave."""
    epoch, position, cursor, resharded = checkpoint
    # The cursor is one string, which no checkpoint library will flatten or turn into tensors.
    cursor = json.dumps(cursor, separators=(",", ":"))
    state = {"version": VERSION, "epoch": epoch, "position": position, "cursor": cursor, **key}
    state |= {"resharded": True} if resharded else {}
    return state | {"checksum": _checksum(state)}


def read_state(state: Any) -> SavedState:
    """Checks one state, and takes it apart. One of version 1 gets the `order_version` 1."""
    if not isinstance(state, Mapping) or not isinstance(version := state.get("version"), int):
        raise UsageError("This is not a state that a Loader's state_dict() gave.")
    if version > VERSION:
        raise UsageError(f"This state has version {version}, from a newer shardstream. Upgrade.")
    if version not in _KEY_FIELDS or state.get("checksum") != _checksum(state):
        raise UsageError(
            "This state was damaged or edited. Load another, or use set_epoch and seek."
        )
    names = *_KEY_FIELDS[version], *_OPTIONAL_KEY_FIELDS
    key = {name: state[name] for name in names if name in state}
    cursor, resharded = json.loads(state["cursor"]), "resharded" in state
    if version == 1 and isinstance(cursor, list):  # Its marks are complete once they are run again.
        cursor = {"from": cursor, "skip": 0}
    checkpoint = Checkpoint(state["epoch"], state["position"], cursor, resharded)
    notes = {name: state[name] for name in _NOTES if name in state}
    return SavedState(checkpoint, {"order_version": version} | key, notes)


def read_states(states: Sequence[Any]) -> list[SavedState]:
    """Checks the states of all ranks. A stream's come back in the order of the ranks, each once."""
    saved = list(map(read_state, states))
    if not saved:
        raise UsageError("The list of states is empty. Give the state of every rank.")
    if any(one.key | {"rank": 0} != saved[0].key | {"rank": 0} for one in saved):
        raise UsageError(
            "These states are of different runs: their datasets, world sizes, batch sizes or "
            "sharding differ. Give the states that the ranks saved at one checkpoint."
        )
    if "rank" not in saved[0].key:
        return saved
    by_rank: dict[int, SavedState] = {}
    for one in saved:
        if by_rank.setdefault(rank := one.key["rank"], one) != one:
            raise UsageError(f"There are two different states of rank {rank}. Give one.")
    world = saved[0].key["world_size"]
    if missing := [rank for rank in range(world) if rank not in by_rank]:
        raise UsageError(
            f"The state of rank {missing[0]} of {world} is missing. With an unknown length, "
            "every rank's state is needed to resume on other ranks."
        )
    return [by_rank[rank] for rank in range(world)]


def check_key(saved: Mapping[str, Any], now: Mapping[str, Any], *, rank_known: bool) -> None:
    """Refuses one rank's state unless it suits this batch size and, if that is known, this rank."""
    remedy = (
        "With an unknown length each rank has its own state. To resume on other ranks, or with "
        "another batch size or sharding, give load_state_dict the list of all ranks' states."
    )
    if saved.get("batch_size") != now.get("batch_size"):
        raise UsageError(
            f"This state is from another order of stages: its batches have {saved['batch_size']} "
            f"elements, and these have {now['batch_size']}. {remedy}"
        )
    had, has = (key.get("sharding", "stride") for key in (saved, now))
    if had != has and saved["world_size"] == now["world_size"]:
        raise UsageError(
            f"This state was saved with sharding={had!r}, and this Loader has {has!r}. {remedy}"
        )
    if rank_known and saved != now:
        raise UsageError(
            f"This state is of rank {saved['rank']} of {saved['world_size']}, and this is rank "
            f"{now['rank']} of {now['world_size']}. {remedy}"
        )


def _checksum(state: Mapping[str, Any]) -> str:
    names = "version", "epoch", "position", "cursor", *_KEY_FIELDS[state["version"]]
    values = [state.get(name) for name in names] + ["resharded"] * ("resharded" in state)
    values += [state[name] for name in (*_NOTES, *_OPTIONAL_KEY_FIELDS) if name in state]
    return f"{zlib.crc32(ascii(values).encode()):08x}"
