"""Scripts run by `python -c`, for what needs limits, mounts or signals of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, re, resource, shutil, signal, sys, threading
import numpy as np
import shardstream as ss
from shardstream.indexer.build import index, open_manifest
from shardstream.reading.reader import Reader

def outcome(work, *arguments):
    try:
        print(len(work(*arguments)))
    except ss.ShardstreamError as error:
        print(type(error).__name__, error)

def read(source):
    manifest = open_manifest(source)
    return Reader(manifest).read(np.random.permutation(len(manifest)))
"""


def start(folder, script, mounts=None):
    """`mounts` is a shell command for a mount namespace that only the script sees."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    if mounts:
        private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
        if subprocess.run(["env", *private, mounts], cwd=folder, capture_output=True).returncode:
            pytest.skip("mount namespaces are not allowed here")
        command = [*private, f'{mounts} && exec "$@"', "sh", *command]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(
        command, cwd=folder, text=True, env=environment, process_group=0, **pipes
    )


def run(folder, script, mounts=None):
    with start(folder, script, mounts) as program:
        streams = program.communicate()
    return subprocess.CompletedProcess(program.args, program.returncode, *streams)


def output(folder, script, mounts=None):
    done = run(folder, script, mounts)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.splitlines()
