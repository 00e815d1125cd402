"""Runs a function of a test file on several ranks, which talk over loopback alone."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}


def launch(function, *arguments, ranks):
    """The ended job, and what each rank returned. With `ranks=None` the function starts them."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable]
        if ranks:
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            command += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
            command += [f"--rdzv-endpoint={folder}/rendezvous", "--rdzv-conf=store_type=file"]
        call = [
            function.__code__.co_filename,
            function.__name__,
            json.dumps(arguments, default=str),
        ]
        with subprocess.Popen(
            [*command, "-m", __name__, folder, *call],
            cwd=Path(__file__).parents[2],
            env=os.environ | LOOPBACK,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as job:
            try:
                output, _ = job.communicate(timeout=280)
            except BaseException:
                launcher = psutil.Process(job.pid)
                for process in [launcher, *launcher.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                raise
        results = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]
    return subprocess.CompletedProcess(command, job.returncode, output), results


def on_ranks(function, *arguments, ranks):
    job, results = launch(function, *arguments, ranks=ranks)
    assert job.returncode == 0, job.stdout
    return results


def _main(folder, file, name, arguments):
    import torch.distributed as distributed

    # The default store would listen on every interface.
    store = f"file://{folder}/store"
    start = distributed.init_process_group

    def init_process_group(*args, **options):
        given = {"rank": os.environ.get("RANK"), "world_size": os.environ.get("WORLD_SIZE")}
        ranks = {key: int(options.get(key, value)) for key, value in given.items()}
        start(*args, **options | ranks | {"init_method": store})

    distributed.init_process_group = init_process_group
    result = runpy.run_path(file)[name](*json.loads(arguments))
    Path(folder, f"{distributed.get_rank()}.json").write_text(json.dumps(result))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])
