"""Free-threaded Python is refused in plain words. Each test passes this Python off as one."""

import subprocess
import sys
from pathlib import Path

import pytest

PRETEND = """
import runpy, sys, sysconfig
sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
sys.abiflags = "t"
"""


@pytest.mark.parametrize("step", ["import shardstream", "runpy.run_path('setup.py')"])
def test_building_and_importing_are_refused(step):
    if "setup.py" in step:
        pytest.importorskip("setuptools")
    command = [sys.executable, "-c", PRETEND + step]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 1
    assert "does not support free-threaded Python" in done.stderr.splitlines()[-1]
