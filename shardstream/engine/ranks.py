"""Finding out which rank this process is, from the launcher that started it."""

import os
import sys
from typing import Any

from shardstream._launchers import current_launch
from shardstream.errors import UsageError
from shardstream.order.dealing import Rank


def current_rank(*, need_index: bool) -> Rank:
    """From `torch.distributed` if the program has initialised it, and else from the environment.

    Without `need_index` only the world size matters, so a missing RANK is taken for 0.
    """
    if distributed := _torch_distributed():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    world = os.environ.get("WORLD_SIZE") or "1"
    rank = os.environ.get("RANK") or ("0" if world == "1" or not need_index else "")
    if not (rank.isdecimal() and world.isdecimal() and int(rank) < int(world)):
        raise UsageError(
            f"The environment has WORLD_SIZE={world} and RANK={rank}, which name no rank. Set "
            "both, initialise torch.distributed first, or give the Loader rank= and world_size=."
        )
    return Rank(int(rank), int(world))


def unused_ranks_warning() -> str | None:
    """The warning for a process that is one of several, of which `current_rank` knows nothing.

    The tasks of `srun` or `mpirun` may be independent jobs, such as those of a sweep, and JAX's
    processes may all need the same batch. So their numbers are not taken for ranks unasked.
    """
    if _torch_distributed() or os.environ.get("WORLD_SIZE"):
        return None
    if (count := _jax_processes()) > 1:
        processes = f"JAX's {count} processes"
        rank, world = "jax.process_index()", "jax.process_count()"
    elif (launch := current_launch()) and launch.tasks > 1:
        processes = f"the {launch.tasks} tasks that {launch.launcher} started"
        rank = f"int(os.environ[{launch.rank_variable!r}])"
        world = f"int(os.environ[{launch.size_variable!r}])"
    else:
        return None
    return (
        "The Loader has been given no rank, so it counts and reads the whole dataset in each of "
        f"{processes}. To share it out, give the Loader rank={rank}, world_size={world}. If each "
        "is meant to read it all, give rank=0, world_size=1."
    )


def _torch_distributed() -> Any:
    """The module `torch.distributed` if the program has initialised it, and otherwise None."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _jax_processes() -> int:
    """How many processes `jax.distributed.initialize` has joined, or 1.

    `jax.process_count` would start JAX's backends, after which `initialize` is refused.
    """
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return getattr(state, "num_processes", None) or 1
