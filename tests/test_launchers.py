"""Under srun, mpirun and torchrun: the warning about unused ranks, and each rank's cores.

The variables are those that Slurm 22.05, Open MPI 5.0 and MPICH 5.0 were seen to set. The test of a
real mpirun runs where one is on the path.
"""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import shardstream as ss
from shardstream import _launchers
from shardstream._launchers import cores_per_rank, ranks_on_machine

pytestmark = pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")

NUMBERS = ss.from_items(range(8))
SBATCH = {"SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_NODEID": 0, "SLURM_CPUS_ON_NODE": 64}
SALLOC = SBATCH | {"SLURM_STEP_NUM_TASKS": 1, "SLURM_STEP_TASKS_PER_NODE": 1}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}
MPICH = {"PMI_RANK": 1, "PMI_SIZE": 4, "MPI_LOCALNRANKS": 2}


def srun(tasks, per_node, node=0, task=1, cpus=64):
    return {
        "SLURM_PROCID": task,
        "SLURM_NTASKS": tasks,
        "SLURM_STEP_NUM_TASKS": tasks,
        "SLURM_STEP_TASKS_PER_NODE": per_node,
        "SLURM_NODEID": node,
        "SLURM_CPUS_ON_NODE": cpus,
    }


def torchrun(world, local):
    return {"RANK": 0, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": local, "TORCHELASTIC_RUN_ID": "a"}


@pytest.fixture
def launched(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.mark.parametrize("use", [len, lambda loader: next(iter(loader))], ids=["len", "iter"])
@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        (srun(4, "2(x2)"), "srun"),
        (srun(4, "2(x2)") | {"PMI_RANK": 1, "PMI_SIZE": 4}, "srun"),
        (OPEN_MPI, "mpirun"),
        (OPEN_MPI | SBATCH, "mpirun"),
        (MPICH, "mpiexec"),
        (MPICH | srun(2, "1(x2)", task=0), "mpiexec"),
    ],
)
def test_unused_tasks_are_warned_of_once_and_the_remedy_works(launched, variables, launcher, use):
    launched(variables)
    loader = ss.Loader(NUMBERS, workers=0)
    with pytest.warns(ss.ShardstreamWarning, match=f"4 tasks that {launcher} started") as caught:
        use(loader)
    assert caught[0].filename == __file__
    assert list(loader) == list(range(8))
    remedy = re.search(r"give the Loader (rank=.*\))\. ", str(caught[0].message))[1]
    assert list(ss.Loader(NUMBERS, workers=0, **eval(f"dict({remedy})"))) == [1, 5]


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        (SBATCH, {}, range(8)),
        (SALLOC, {}, range(8)),
        (srun(1, 1, task=0), {}, range(8)),
        (OPEN_MPI | {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 1}, {}, range(8)),
        (srun(4, 4), {"rank": 0, "world_size": 1}, range(8)),
        (srun(4, 4) | {"RANK": 1, "WORLD_SIZE": 4}, {}, [1, 5]),
        (srun(2, "1(x2)") | torchrun(4, 2), {}, [0, 4]),
        (srun(4, 4) | torchrun(1, 1), {}, range(8)),
        ({"SLURM_PROCID": "", "SLURM_STEP_NUM_TASKS": "many", "PMI_SIZE": 4}, {}, range(8)),
    ],
)
def test_correct_use_is_not_warned_of(launched, variables, options, expected):
    launched(variables)
    assert list(ss.Loader(NUMBERS, workers=0, **options)) == list(expected)


def test_ranks_may_be_set_after_the_loader_is_made(launched):
    launched(srun(4, 4))
    loader = ss.Loader(NUMBERS, workers=0)
    loader.set_epoch(1)
    launched({"RANK": 1, "WORLD_SIZE": 4})
    assert list(loader) == [1, 5]


def test_whole_passes_and_commands_do_not_warn(launched, tmp_path):
    launched(srun(4, 4))
    odd = NUMBERS.filter(lambda n: n % 2).map(lambda n: {"n": n})
    assert len(list(odd)) == len(odd.counted(workers=0)) == 4
    assert len(odd.write(tmp_path / "odd", workers=0)) == 4
    for command in ["info", "--batch-size=2"], ["head"]:
        call = [sys.executable, "-m", "shardstream", *command, tmp_path / "odd"]
        assert subprocess.run(call, capture_output=True, check=True).stderr == b""


def test_looking_for_jax_does_not_import_it():
    code = (
        "import sys, shardstream as ss; list(ss.Loader(ss.from_items([1])));"
        "print('jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"False\n"


@pytest.mark.parametrize(
    ("variables", "world", "expected"),
    [
        ({}, 4, 4),
        ({}, 100, 8),
        (SBATCH, 1, 1),
        (torchrun(32, 16), 32, 16),
        (OPEN_MPI, 4, 2),
        (MPICH | srun(2, "1(x2)"), 4, 2),
        (srun(4, "1(x4)", node=3), 4, 1),
        (srun(47, "16(x2),12,1(x3)", node=1), 47, 16),
        (srun(47, "16(x2),12,1(x3)", node=2), 47, 12),
        (srun(47, "16(x2),12,1(x3)", node=5), 47, 1),
        (srun(4, "2(x2)") | {"PMI_RANK": 1, "PMI_SIZE": 4}, 4, 2),
        (srun(2, "1(x2)") | torchrun(8, 4), 8, 4),
        (srun(2, "1(x2)"), 8, 4),  # Each task has spawned four ranks.
    ],
)
def test_the_ranks_on_this_machine(launched, variables, world, expected):
    launched(variables)
    assert ranks_on_machine(world) == expected


@pytest.mark.parametrize(
    ("variables", "world", "own", "launcher", "quota", "expected"),
    [
        pytest.param({}, 1, 8, 64, [], 8, id="taskset"),
        pytest.param({}, 4, 8, 64, [], 2, id="taskset, spawned ranks"),
        pytest.param(srun(16, "8(x2)"), 16, 8, 128, [], 8, id="srun, bound"),
        pytest.param(srun(8, 8) | {"LOCAL_WORLD_SIZE": 8}, 8, 8, 0, [], 8, id="srun, container"),
        pytest.param(srun(8, 8), 8, 64, 128, [], 8, id="srun, not bound"),
        pytest.param(srun(8, 8), 1, 64, 128, [], 8, id="srun, independent tasks"),
        pytest.param(srun(8, 8), 8, 32, 128, [], 8, id="srun, bound to sockets"),
        pytest.param(srun(16, "1(x16)"), 16, 64, 128, [], 64, id="srun, one task a machine"),
        pytest.param(srun(2, "1(x2)") | torchrun(16, 8), 16, 64, 64, [], 8, id="srun torchrun"),
        pytest.param(srun(2, 2) | torchrun(8, 4), 8, 32, 32, [], 8, id="two torchruns"),
        pytest.param(OPEN_MPI, 4, 32, 64, [], 32, id="mpirun, bound"),
        pytest.param(OPEN_MPI, 4, 1, 64, [], 1, id="mpirun, bound to a core"),
        pytest.param(MPICH, 4, 64, 64, [], 32, id="mpiexec, not bound"),
        pytest.param(torchrun(8, 8), 8, 32, 64, [], 8, id="torchrun, bound to sockets"),
        pytest.param(torchrun(4, 4), 4, 16, 64, [16], 4, id="torchrun, quota"),
        pytest.param(torchrun(8, 8), 8, 2, 2, [], 1, id="more ranks than cores"),
    ],
)
def test_the_cores_are_divided_once(
    launched, monkeypatch, variables, world, own, launcher, quota, expected
):
    launched(variables)
    monkeypatch.setattr(_launchers, "usable_cores", lambda: own)
    monkeypatch.setattr(_launchers, "launcher_cores", lambda: launcher)
    monkeypatch.setattr(_launchers, "cgroup_quotas", lambda _: quota)
    assert cores_per_rank(world) == expected


def test_workers_and_their_threads_use_a_bound_tasks_own_cores(launched, monkeypatch):
    launched(srun(8, 8, cpus=16) | {"RANK": 1, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 8})
    monkeypatch.setattr(_launchers, "usable_cores", lambda: 2)
    monkeypatch.setattr(_launchers, "cgroup_quotas", lambda _: [])
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    threads = NUMBERS.map(lambda _: os.environ["OMP_NUM_THREADS"])
    with ss.Loader(threads) as auto, ss.Loader(threads, workers=1) as one:
        assert (list(auto), auto.stats().workers, list(one)) == (["1"], 2, ["2"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds processes to cores")
def test_the_launchers_cores_are_found_through_a_script_that_binds():
    code = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from shardstream._platform import launcher_cores; print(launcher_cores())"
    )
    bind = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]);"
    script = f"{bind} import subprocess, sys; subprocess.run([sys.executable, '-c', {code!r}])"
    found = subprocess.check_output([sys.executable, "-c", script], process_group=0)
    assert int(found) == len(os.sched_getaffinity(0))


TASK = """
import json, os, re, sys, warnings
import shardstream as ss
from shardstream._launchers import ranks_on_machine
from shardstream._platform import launcher_cores

numbers = ss.from_items(range(6))
with warnings.catch_warnings(record=True) as caught:
    whole = list(ss.Loader(numbers))
remedy = re.search(r"give the Loader (rank=.*\\))\\. ", str(caught[0].message))[1]
share = list(ss.Loader(numbers, **eval(f"dict({remedy})")))
with open(f"{sys.argv[1]}/{share[0]}.json", "w") as file:
    json.dump([whole, share, ranks_on_machine(1), launcher_cores()], file)
"""


@pytest.mark.skipif(not shutil.which("mpirun") or sys.platform != "linux", reason="needs mpirun")
def test_a_real_mpirun(tmp_path):
    # Its daemon listens on every interface, so it gets a network that has only the loopback.
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs a network namespace")
    if b"Open MPI" in subprocess.check_output(["mpirun", "--version"]):
        options = ["--allow-run-as-root", "--host", "127.0.0.1:2"]
        options += ["--bind-to", "hwthread:overload-allowed"]
    else:
        options = ["-launcher", "fork", "-hosts", "127.0.0.1", "-bind-to", "hwthread"]
    task = [sys.executable, "-c", TASK, tmp_path]
    subprocess.run([*isolated, "mpirun", *options, "-n", "2", *task], check=True, timeout=200)
    cores = len(os.sched_getaffinity(0))
    assert [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))] == [
        [[0, 1, 2, 3, 4, 5], [0, 2, 4], 2, cores],
        [[0, 1, 2, 3, 4, 5], [1, 3, 5], 2, cores],
    ]
