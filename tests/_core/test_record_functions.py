"""The core trusts neither the offsets nor the plan that it is given."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest

from shardstream import _core

NUMBER = (None, "INT64", False, -1, 0, None, None)
ROOM = (2, 0, False, False)


def decode(which=0, start=0, stop=1, plan=(NUMBER,), dialect="json lines", data=b"7"):
    return _core.decode(dialect, (data,), *np.array([[which], [start], [stop]]), plan)


def test_columns_are_writable():
    [(values, _, _)] = decode()
    assert np.frombuffer(values, np.int64).tolist() == [7]
    assert not memoryview(values).readonly


@pytest.mark.parametrize("place", [(1, 0, 1), (-1, 0, 1), (0, -1, 1), (0, 1, 0), (0, 0, 2)])
def test_a_record_must_lie_in_its_buffer(place):
    with pytest.raises(ValueError, match="out of bounds"):
        decode(*place)


@pytest.mark.parametrize(
    "plan",
    [
        (),
        (NUMBER, NUMBER),
        ((None, "LIST", False, -1, 0, None, None),),
        ((None, "LIST", False, -1, 1, None, None),),
        ((None, "LIST", False, -2, 1, None, None), NUMBER),
        ((None, "LIST", False, -1, 1, None, None), (None, "OTHER", False, -1, 0, None, None)),
        ((None, "MAP", False, -1, 1, None, None), NUMBER),
        ((None, "INT64", False, -1, 0, ROOM, None),),
        ((None, "LIST", True, -1, 1, ROOM, None), NUMBER),
        ((None, "LIST", False, 1, 1, ROOM, None), NUMBER),
        ((None, "LIST", False, -1, 1, (-1, 0, False, False), None), NUMBER),
        ((None, "LIST", False, -1, 1, ROOM, None), (None, "BYTES", False, -1, 0, None, None)),
        (
            (None, "LIST", False, -1, 1, ROOM, None),
            (None, "LIST", False, -1, 1, None, None),
            NUMBER,
        ),
        ((None, "LIST", False, -1, 1, None, None),) * 100_000 + (NUMBER,),
    ],
    ids=lambda plan: str(len(plan)),
)
def test_a_plan_must_be_a_tree(plan):
    with pytest.raises(ValueError, match="bad plan"):
        decode(plan=plan)


@pytest.mark.parametrize("size", [0, 8, 15, 16, 17])
def test_given_memory_is_used_only_while_the_values_fit(size):
    memory = np.full(size + 8, 255, np.uint8)
    plan = (None, "LIST", False, -1, 1, ROOM, None), (*NUMBER[:-1], memory[:size])
    _, (values, _, _) = decode(stop=7, plan=plan, data=b"[4,5,6]")
    assert np.frombuffer(values, np.int64).tolist() == [4, 5]
    assert np.shares_memory(np.frombuffer(values, np.uint8), memory) == (size >= 16)
    assert (memory[size:] == 255).all()


def test_unknown_names():
    with pytest.raises(ValueError, match="dialect"):
        decode(dialect="yaml")
    with pytest.raises(ValueError, match="kind"):
        decode(plan=((None, "NULL", False, -1, 0, None, None),))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_running_out_of_memory_is_a_memory_error():
    program = """
import psutil, pytest, resource
from shardstream import _core
line = b"[" + b"[]," * 10_000_000 + b"1]"
limit = psutil.Process().memory_info().vms + (50 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
pytest.raises(MemoryError, _core.scan, "json lines", line, True, 1 << 30, 9)
"""
    if "asan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("the sanitizer reserves its memory in advance")
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("dialect", ["lines", "filled lines"])
@pytest.mark.parametrize("final", [False, True])
def test_a_scan_of_lines_gives_the_checksum_of_what_it_consumed(dialect, final):
    draws = random.Random(0)
    for count in range(30):
        sizes = draws.choices([0, 1, 200, 8191, 8192, 20_000], k=count)
        data = b"\n".join(draws.choice([b"x", b" ", b"\xff"]) * size for size in sizes)
        _, consumed, *_, checksum = _core.scan(dialect, data, final, 10_000, 0)
        assert consumed == (len(data) if final else data.rfind(b"\n") + 1)
        assert checksum == _core.crc32c(data[:consumed])
