"""The manual's recipe for several hosts, on two processes that JAX takes for srun's tasks."""

import json
import os
import re
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import shardstream as ss

pytestmark = pytest.mark.skipif(not find_spec("jax"), reason="not installed: jax")

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text("utf-8")
RECIPE = re.search(r"^```py\n(# train\.py.*?)^```", PAGE, re.M | re.S)[1]
HOST = """
import functools, os, runpy, warnings
from jaxlib import _jax

# Gloo would listen at the address of the machine's name.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
warnings.filterwarnings("error", "The Loader")
recipe = runpy.run_path("train.py")
del os.environ["SLURM_STEP_NUM_TASKS"]  # Now only JAX knows of the other process.
try:
    len(recipe["ss"].Loader(recipe["points"]))
except Warning as warning:
    print(warning)
"""


def run_hosts(folder, hosts, steps):
    """What each process printed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": str(hosts),
        "SLURM_STEP_NUM_TASKS": str(hosts),
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", HOST, str(steps)],
            cwd=folder,
            env=shared | {"SLURM_PROCID": str(host), "SLURM_LOCALID": str(host)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for host in range(hosts)
    ]
    try:
        printed = [process.communicate(timeout=140)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert [process.returncode for process in processes] == [0] * hosts
    return printed


def test_two_hosts_train_and_resume_as_one_process_would(tmp_path):
    rows = np.random.default_rng(0).normal(size=(70, 3))
    lines = [json.dumps({"x": list(row[:2]), "y": row[2]}) + "\n" for row in rows]
    (tmp_path / "points.jsonl").write_text("".join(lines))
    (tmp_path / "train.py").write_text(RECIPE)

    batches = ss.open(tmp_path / "points.jsonl").shuffle(seed=0).batch(16, drop_last=True)
    loader, weights = ss.Loader(batches, workers=0), [np.zeros(2)]
    for batch in (batch for _ in range(3) for batch in loader):
        x, y = np.array(batch["x"]), batch["y"]
        weights.append(weights[-1] - 0.1 * 2 * x.T @ (x @ weights[-1] - y) / len(y))

    for steps in 3, 10:  # An epoch has four, so the second run resumes within one.
        printed = run_hosts(tmp_path, 2, steps)
        saved = json.loads((tmp_path / "checkpoint.json").read_text())
        assert saved["weights"] == pytest.approx(weights[steps], abs=1e-5)
    for text in printed:
        assert "from step 3" in text
        assert "JAX's 2 processes" in text
        assert "rank=jax.process_index(), world_size=jax.process_count()" in text
