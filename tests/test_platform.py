import os
import subprocess
import sys

import pytest

from shardstream._platform import cgroup_quotas, memory_file


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/", {"cpu.max": "250000 100000\n"}, [3]),
        ("0::/a/b", {"a/cpu.max": "400000 100000\n", "a/b/cpu.max": "max 100000\n"}, [4]),
        ("0::/not/mounted", {"cpu.max": "50000 100000\n"}, [1]),
        (
            "5:memory:/a\n4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [2],
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_quotas(tmp_path, membership, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": membership + "\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_quotas(tmp_path)) == expected


def test_affinity_limits_the_cores():
    code = (
        f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]);"
        "from shardstream._platform import usable_cores; print(usable_cores())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"1\n"


def test_a_memory_file_needs_no_support_from_python(monkeypatch):
    """conda's Pythons have no `os.memfd_create`."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with memory_file() as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:")
        assert not os.get_inheritable(file.fileno())
