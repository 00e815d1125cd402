"""Ranks that share NFS or Lustre, as `support/network_mount/sitecustomize.py` imitates them."""

import gzip
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import scripts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the mock reads /proc")

TOGETHER = """
import json, time
print("ready", flush=True)
while not os.path.exists("../go"):
    time.sleep(0.005)
"""


@pytest.fixture
def mount(tmp_path, monkeypatch):
    folder = tmp_path.resolve() / "mount"
    folder.mkdir()
    mock = Path(scripts.__file__).with_name("network_mount")
    monkeypatch.setenv("PYTHONPATH", str(mock), prepend=os.pathsep)
    monkeypatch.setenv("MOCK_MOUNT", str(folder))
    monkeypatch.setenv("MOCK_MACHINE", "a")
    monkeypatch.setenv("MOCK_LOCKS", "shared")
    monkeypatch.setenv("SHARDSTREAM_CACHE", str(folder / "cache"))
    return folder


def on_machines(mount, machines, script):
    """Starts the script at once on each of the machines. Gives the JSON that each prints."""
    with ExitStack() as stack:
        programs = []
        for rank, machine in enumerate(machines):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("MOCK_MACHINE", machine)
                program = scripts.start(mount, f"{TOGETHER}\nrank = {rank}\n{script}")
            programs.append(stack.enter_context(program))
            stack.callback(program.kill)
        assert [program.stdout.readline() for program in programs] == ["ready\n"] * len(machines)
        (mount.parent / "go").touch()
        outputs = [program.communicate(timeout=200) for program in programs]
    assert [errors for _, errors in outputs] == [""] * len(machines)
    return [json.loads(printed) for printed, _ in outputs]


def corpus(mount, files, count):
    (mount / "corpus").mkdir()
    lines = [f"line {n:06}" for n in range(files * count)]
    for k in range(files):
        text = "".join(f"{line}\n" for line in lines[k * count : (k + 1) * count])
        (mount / f"corpus/{k:03}.txt.gz").write_bytes(gzip.compress(text.encode()))
    return lines


COUNT_UP = """
from shardstream.export.lease import hold_shared_lock
seen = []
for _ in range(8):
    with hold_shared_lock("lock"), open("count", "a+") as file:
        seen.append(file.tell())
        time.sleep(0.01)
        file.write("x")
print(seen)
"""


@pytest.mark.parametrize(("machines", "locks"), [("aabc", "shared"), ("abc", "local")])
def test_a_lock_has_one_holder(mount, monkeypatch, machines, locks):
    monkeypatch.setenv("MOCK_LOCKS", locks)
    seen = on_machines(mount, machines, COUNT_UP)
    assert sorted(n for each in seen for n in each) == list(range(8 * len(machines)))
    assert not list(mount.glob("lock*"))


JOB = """
ds = ss.open("corpus")
kept = ds.filter(lambda line: not line.endswith("7")).counted("counts", key=1, workers=0)
written = ds.write("written", key=1, workers=0)
receipt = open("written/.shardstream-receipt.json").read()
with ss.Loader(kept.shuffle(), workers=0, rank=rank, world_size=4) as loader:
    print(json.dumps([list(loader), list(written), receipt]))
"""


@pytest.mark.parametrize(("machines", "locks"), [("aaab", "shared"), ("abcd", "local")])
def test_ranks_index_count_write_and_read_together(mount, monkeypatch, machines, locks):
    monkeypatch.setenv("MOCK_LOCKS", locks)
    monkeypatch.setenv("SHARDSTREAM_CACHE_SIZE", "20KB")  # Shards are evicted all the time.
    lines = corpus(mount, files=8, count=100)
    shares, written, receipts = zip(*on_machines(mount, machines, JOB), strict=True)
    kept = [line for line in lines if not line.endswith("7")]
    assert sorted(line for share in shares for line in share) == kept
    assert written == (lines,) * 4
    assert len(set(receipts)) == 1  # Each write has random ids, so there was one.


def test_a_folder_is_written_again_while_it_is_open(mount):
    script = """
    held = []
    for key in range(3):
        held.append(ss.from_items([key] * 3).write("out", key=key, compression=None, workers=0))
        print(list(held[-1]))
    ss.index("out", rescan=True)  # Leaves the manifest that is open in the folder, renamed.
    print(list(ss.from_items([2] * 3).write("out", key=2, compression=None, workers=0)))
    shutil.rmtree("out", ignore_errors=True)
    print(bool(os.listdir("out")), list(ss.from_items([3]).write("out", workers=0)))
    """
    printed = scripts.run(mount, script)
    expected = ["[0, 0, 0]", "[1, 1, 1]", "[2, 2, 2]", "[2, 2, 2]", "True [3]"]
    assert printed.stdout.splitlines() == expected, printed.stderr
    scripts.run(mount, 'ss.from_items([3]).write("out", workers=0)')
    assert {path.name for path in mount.glob("*out*")} == {"out"}


@pytest.mark.parametrize("error", ["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def test_a_mount_without_locks_is_named_with_a_remedy(mount, cache, monkeypatch, error):
    monkeypatch.setenv("MOCK_LOCKS", error)
    corpus(mount, files=2, count=5)
    script = f"""
    from shardstream.export.lease import Lease
    from shardstream.export.staging import Files
    from shardstream.storage.local import Storage
    outcome(ss.open, "corpus")
    outcome(read, "corpus")
    outcome(Lease(Files("memory://out", Storage())).held().__enter__)
    os.environ["SHARDSTREAM_CACHE"] = {str(cache)!r}
    outcome(read, "corpus")
    outcome(ss.open("corpus").write, "out")
    outcome(ss.open("corpus").filter(bool).counted, "counts")
    """
    done = scripts.run(mount, script)
    opened, reading, lease, read, write, counted = done.stdout.splitlines()
    assert opened == read == "10"
    for message in done.stderr, reading, lease, write, counted:
        assert "has no working flock" in message
        assert "-o flock" in message
    assert all("SHARDSTREAM_CACHE" in message for message in (done.stderr, reading, lease))
    assert not (mount / "out").exists()
    assert not (mount / "counts").exists()
