"""What `srun`, `mpirun` and `torchrun` tell a process: its place in the job, and on its machine.

The processes that `srun` or `mpirun` starts are called tasks here, as in Slurm. A task may be a
rank, or start several ranks itself, or be a job of its own.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

from shardstream._platform import cgroup_quotas, launcher_cores, usable_cores

_MOST_GUESSED_RANKS = 8
"""How many ranks a machine is taken to hold if nothing says: one for each of its usual GPUs."""


class Launch(NamedTuple):
    """The tasks that one launcher has started, of which this process is or belongs to one."""

    launcher: str
    rank_variable: str
    size_variable: str
    tasks_on_machine: int | None
    cores_on_machine: int | None = None

    @property
    def tasks(self) -> int:
        return _count(self.size_variable) or 0


def current_launch() -> Launch | None:
    """The launch by `srun` or `mpirun` that this process is part of, if there is one."""
    candidates = [
        Launch(
            "mpirun",
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
            _count("OMPI_COMM_WORLD_LOCAL_SIZE"),
        ),
        Launch("mpiexec", "PMI_RANK", "PMI_SIZE", _count("MPI_LOCALNRANKS")),
        # Not SLURM_NTASKS, which is also set in the one process of a batch script or salloc shell.
        Launch(
            "srun",
            "SLURM_PROCID",
            "SLURM_STEP_NUM_TASKS",
            _slurm_tasks_on_machine(),
            _count("SLURM_CPUS_ON_NODE"),
        ),
    ]
    found = [each for each in candidates if each.tasks and each.rank_variable in os.environ]
    # Under Slurm, mpirun has srun start one helper on each machine, so the larger launch is the
    # program's. `srun --mpi=pmi2` sets some of mpiexec's variables, but not the machine's count.
    return max(found, key=lambda each: (each.tasks, bool(each.tasks_on_machine)), default=None)


def ranks_on_machine(world_size: int) -> int:
    """How many ranks share this machine, by `torchrun`, `srun` or `mpirun`, or else by a guess.

    It counts processes, so with tensor parallelism or independent tasks it can exceed `world_size`.
    """
    if stated := _count("LOCAL_WORLD_SIZE"):
        return stated
    launch = current_launch()
    if launch is None or launch.tasks_on_machine is None:
        return min(world_size, _MOST_GUESSED_RANKS)
    ranks_per_task = -(-world_size // launch.tasks)
    return launch.tasks_on_machine * min(ranks_per_task, _MOST_GUESSED_RANKS)


def cores_per_rank(world_size: int) -> int:
    """This rank's share of the cores that the job has on this machine, and at least 1.

    A launcher may have bound each rank to cores of its own, or to a socket, or to nothing. So what
    is divided is the launcher's cores, and this process's own are only an upper limit.
    """
    own = shared = usable_cores()
    launch = current_launch()
    several_tasks = launch is not None and (launch.tasks_on_machine or 1) > 1
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if launch and launch.cores_on_machine and several_tasks and not under_torchrun:
        shared = launch.cores_on_machine  # Slurm's daemon may have more than the job was given.
    elif several_tasks or (_count("LOCAL_WORLD_SIZE") or 1) > 1:
        shared = max(own, launcher_cores())
    shared = min([shared, *cgroup_quotas(Path("/"))])
    return max(1, min(own, shared // ranks_on_machine(world_size)))


def _slurm_tasks_on_machine() -> int | None:
    """This machine's entry in a list such as "8(x3),4": three machines with 8 tasks, then 4."""
    machine = _count("SLURM_NODEID") or 0
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        machine -= int(repeats or 1)
        if machine < 0:
            return int(tasks) or None
    return None


def _count(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None
