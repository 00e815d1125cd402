import subprocess
import sys
from pathlib import Path

import pytest

from shardstream.indexer.build import index
from tests.support.corpora import write, write_corpus

# A cluster leaves helpers of multiprocessing behind, so it gets a process of its own.
DASK = """
import os, signal
from functools import partial
from distributed import Client, LocalCluster
from shardstream.indexer.build import index

def die_once(task):
    result = task()
    try:
        os.mkdir("killed")
    except FileExistsError:
        return result
    os.kill(os.getpid(), signal.SIGKILL)

class Deadly:
    def submit(self, task):
        return executor.submit(partial(die_once, task))

loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster:
    with Client(cluster) as client:
        executor = client.get_executor()
        index("data", "there.manifest", executor=Deadly())
"""
PROCESSES = """
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from shardstream.errors import BadRecordError
from shardstream.indexer.build import index

with ProcessPoolExecutor(2, get_context("spawn")) as executor:
    index("data", "there.manifest", executor=executor)
    try:
        index("data/00000.txt.gz", format="jsonl", executor=executor)
    except BadRecordError as error:
        print(error.record)
"""


@pytest.fixture
def run(tmp_path):
    """Runs a script that indexes the corpus, and compares its manifest with a local one."""
    write_corpus(tmp_path / "data", files=20, suffix=".txt.gz")
    write(tmp_path / "data" / "large.txt", (b"x" * 9999 + b"\n") * 7000)

    def run(script):
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        here = Path(index(tmp_path / "data", tmp_path / "here.manifest").path)
        assert (tmp_path / "there.manifest").read_bytes() == here.read_bytes()
        return done.stdout

    return run


def test_a_pool_of_processes_gives_the_local_manifest_and_errors(run):
    assert run(PROCESSES) == "0\n"


def test_a_killed_dask_worker_changes_nothing(run, tmp_path):
    pytest.importorskip("distributed")
    run(DASK)
    assert (tmp_path / "killed").exists()
