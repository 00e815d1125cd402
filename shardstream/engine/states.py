"""A loader's state: a place, and what it is a place in, as a few JSON values."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from shardstream.engine.schedules import Place
from shardstream.errors import UsageError

VERSION = 1
_IDENTITY = "order", "rank", "world_size"


def state_of(place: Place, identity: Mapping[str, Any]) -> dict[str, Any]:
    # The cursor is one string, which no checkpoint library will flatten or turn into tensors.
    cursor = json.dumps(place.cursor, separators=(",", ":"))
    state = {"version": VERSION, "epoch": place.epoch, "position": place.done, "cursor": cursor}
    state |= identity
    return state | {"checksum": _checksum(state)}


def read_state(state: Any) -> tuple[Place, dict[str, Any]]:
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise UsageError("This is not a state that a Loader's state_dict() gave.")
    if state["version"] > VERSION:
        raise UsageError(
            f"This state has version {state['version']}, from a newer shardstream. Upgrade."
        )
    if state.get("checksum") != _checksum(state):
        raise UsageError(
            "This state was damaged or edited. Load another, or use set_epoch and seek."
        )
    identity = {key: state[key] for key in _IDENTITY if key in state}
    return Place(state["epoch"], state["position"], json.loads(state["cursor"])), identity


def check_identity(saved: Mapping[str, Any], now: Mapping[str, Any], *, ranks: bool) -> None:
    if saved["order"] != now["order"]:
        raise UsageError(
            "This state is from another corpus, seed or order of stages, so its position means "
            "nothing here. Build the dataset as it was, or start an epoch with set_epoch."
        )
    if ranks and saved != now:
        raise UsageError(
            f"This state is of rank {saved['rank']} of {saved['world_size']}, and this is rank "
            f"{now['rank']} of {now['world_size']}. With an unknown length each rank has its own "
            "state. counted() lets a job resume on any ranks."
        )


def _checksum(state: Mapping[str, Any]) -> str:
    values = [state.get(key) for key in ("version", "epoch", "position", "cursor", *_IDENTITY)]
    return f"{zlib.crc32(ascii(values).encode()):08x}"
