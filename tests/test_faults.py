"""Faults as a trainer meets them, through the public interface. Nothing is left behind."""

import gc
import gzip
import os
import random
import re
import signal
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import numpy as np
import psutil
import pytest

import shardstream as ss
from tests.support.corpora import text_of, write, write_corpus, write_lines
from tests.support.leaks import descriptors, no_leaks, shared_memory
from tests.support.scripts import output, start
from tests.support.tfrecord import checked
from tests.support.waiting import is_gone, wait_until

NUMBERS = ss.from_items(range(100)).map(lambda n: n + 1).batch(10)
BATCHES = np.arange(1, 101).reshape(10, 10).tolist()


@pytest.fixture(autouse=True)
def leak_check():
    with no_leaks():
        yield


def lists(batches):
    return [batch.tolist() for batch in batches]


def workers():
    return [child for child in psutil.Process().children() if not is_gone(child.pid)]


def kill(process):
    process.kill()
    wait_until(lambda: is_gone(process.pid))


@pytest.mark.parametrize("length", ["known", "unknown", "counted"])
def test_a_hundred_random_kills_change_no_batch(length):
    ds = ss.from_items(range(24_000))
    if length != "known":
        ds = ds.filter(lambda n: n % 7)
    if length == "counted":
        ds = ds.counted()
    # Elements so large that little of the epoch is made ahead.
    ds = ds.shuffle().random_map(lambda n, rng: np.full(8192, n + rng.random())).batch(8)
    rng, found, kills = random.Random(0), [], 0
    with ss.Loader(ds, workers=2) as loader:
        for batch in loader:
            assert (batch == batch[:, :1]).all()
            found.append(batch[:, 0].tolist())
            if kills < 100 and len(alive := workers()) == 2:
                kill(rng.choice(alive))
                kills += 1
        assert loader.stats().restarts == kills == 100
    assert found == [batch[:, 0].tolist() for batch in ds]


def test_kills_while_counting_change_no_count(tmp_path):
    trainer = os.getpid()

    def keep(n):
        if n % 5000 == 2500 and os.getpid() != trainer and not (tmp_path / str(n)).exists():
            (tmp_path / str(n)).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return n % 7

    ds = ss.from_items(range(10_000)).filter(keep).counted(workers=2)
    assert sorted(os.listdir(tmp_path)) == ["2500", "7500"]
    assert list(ds[::-1]) == [n for n in range(10_000) if n % 7][::-1]


@pytest.mark.parametrize("length", ["known", "unknown"])
@pytest.mark.parametrize(
    ("fault", "timeout", "cause"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), None, "SIGKILL"),
        (lambda: time.sleep(999), 4, r"(?s)timeout=4.*test_faults\.py.*in fragile"),
    ],
    ids=["deadly", "stuck"],
)
def test_a_deadly_or_stuck_record_is_named(tmp_path, monkeypatch, length, fault, timeout, cause):
    monkeypatch.setattr("shardstream.workers.dispatcher._EXIT_SECONDS", 30)

    def fragile(line):
        return fault() if line == "40" else line

    ds = ss.open(write_lines(tmp_path / "a.txt", range(100)))
    ds = ds.map(fragile) if length == "known" else ds.filter(fragile)
    with (
        ss.Loader(ds, workers=1, timeout=timeout) as loader,
        pytest.raises(ss.WorkerError, match=cause) as failure,
    ):
        list(loader)
    first, more = re.search(
        r"record (\d+) of \S*a.txt(?: and the (\d+))?", str(failure.value)
    ).groups(0)
    assert int(first) <= 40 <= int(first) + int(more)


def test_a_function_that_cannot_be_pickled_is_named_before_any_worker_starts(monkeypatch):
    lock = threading.Lock()

    def guarded(n):
        with lock:
            return n

    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a worker started"))
    with pytest.raises(ss.UsageError, match=r"map\(.*guarded\) cannot be sent.*lock"):
        list(ss.Loader(NUMBERS.map(guarded).map(abs), workers=2))


@pytest.mark.parametrize(
    ("work", "number"),
    [
        ("list(ss.Loader(ds, workers=2))", signal.SIGINT),
        ("ds.counted('counts', workers=2)", signal.SIGINT),
        ("ds.write('copy', workers=2)", signal.SIGINT),
        ("list(ss.Loader(ds, workers=2))", signal.SIGTERM),
        ("ds.counted('counts', workers=2)", signal.SIGKILL),
    ],
)
def test_a_signal_ends_the_trainer_and_its_busy_workers(tmp_path, work, number):
    script = f"""
        def spin(n, trainer=os.getpid()):
            if os.getpid() != trainer:
                os.write(1, b"busy\\n")
                re.match("(a*)*b", "a" * 99)
            return True

        signal.signal(signal.SIGINT, signal.default_int_handler)
        ds = ss.from_items(range(10_000)).filter(spin)
        {work}
    """
    with start(tmp_path, script) as trainer:
        assert trainer.stdout.readline() == "busy\n"
        children = psutil.Process(trainer.pid).children()
        os.killpg(trainer.pid, number)
        _, errors = trainer.communicate()
    assert (trainer.returncode, len(children)) == (-number, 2)
    assert errors.count("Traceback") == (number == signal.SIGINT)
    wait_until(lambda: all(is_gone(child.pid) for child in children))
    assert [name for name in os.listdir(tmp_path) if not name.endswith(".lock")] == []


@pytest.mark.parametrize("length", ["known", "unknown"])
@pytest.mark.parametrize("steps", [0, 1, None])
def test_a_dropped_loader_frees_everything_without_the_collector(tmp_path, length, steps):
    write_corpus(tmp_path, suffix=".txt.gz")
    ds = ss.open(tmp_path).map(lambda line: np.full(1 << 14, len(line)))
    ds = (ds if length == "known" else ds.filter(len)).shuffle().batch(4)
    opened, mapped, threads = descriptors(), shared_memory().keys(), set(threading.enumerate())
    gc.disable()
    try:
        loader = ss.Loader(ds, workers=2)
        all(batch.size for batch in islice(loader, steps))
        assert len(workers()) == (0 if steps == 0 else 2)
        del loader
        assert (psutil.Process().children(), shared_memory().keys() - mapped) == ([], set())
        wait_until(lambda: descriptors() <= opened and threads.issuperset(threading.enumerate()))
    finally:
        gc.enable()


def test_after_a_break_the_same_workers_give_a_whole_epoch():
    with ss.Loader(NUMBERS, workers=2) as loader:
        for _ in loader:
            break
        before = workers()
        assert (lists(loader), workers()) == (BATCHES, before)


def test_200_loaders_in_turn():
    """Every tenth has a worker, which is slow to start. The pool's tests make 200 pools."""
    for turn in range(200):
        assert next(iter(ss.Loader(NUMBERS, workers=int(turn % 10 == 0)))).tolist() == BATCHES[0]


def test_two_at_once_and_from_threads():
    with ss.Loader(NUMBERS, workers=1) as one, ss.Loader(NUMBERS, workers=1) as other:
        with ThreadPoolExecutor(2) as threads:
            assert list(threads.map(lists, [one, other])) == [BATCHES] * 2
        assert lists(chain(*zip(one, other, strict=True))) == sorted(BATCHES * 2)


def test_a_notebook_kernel(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    script = """
        from jupyter_client.manager import KernelManager
        import psutil

        def show(message):
            print(message["content"].get("text", message["content"].get("evalue", "")), end="")

        manager = KernelManager(ip="127.0.0.1", connection_file="kernel.json")
        manager.start_kernel()
        client = manager.client()
        client.wait_for_ready()
        for cell in [
            "import shardstream as ss\\nFACTOR = 3\\ndef scaled(n): return n * FACTOR",
            "loader = ss.Loader(ss.from_items(range(4)).map(scaled), workers=2)",
            "print(list(loader))",
            "print(list(loader))",
        ]:
            client.execute_interactive(cell, output_hook=show)
        children = psutil.Process(manager.provisioner.pid).children()
        manager.shutdown_kernel()
        print(*(child.pid for child in children))
    """
    with start(tmp_path, script) as program:
        *epochs, pids = program.communicate()[0].splitlines()
    assert (epochs, len(pids.split())) == (["[0, 3, 6, 9]"] * 2, 2)
    wait_until(lambda: all(is_gone(int(pid)) for pid in pids.split()))


def test_python_c_that_never_closes_its_loader(tmp_path):
    script = """
        batches = iter(ss.Loader(ss.from_items(range(99)).map(lambda n: -n).batch(3), workers=2))
        print(next(batches))
    """
    assert output(tmp_path, script) == ["[ 0 -1 -2]"]


@pytest.mark.parametrize("moment", ["before", "during"])
@pytest.mark.parametrize("suffix", [".txt", ".txt.gz"])
@pytest.mark.parametrize("change", ["append", "cut", "replace", "delete"])
def test_a_changed_file_is_named_and_gives_no_wrong_record(tmp_path, change, suffix, moment):
    rows, path = [f"{n:09}" for n in range(2000)], tmp_path / f"a{suffix}"
    pack = (lambda data: gzip.compress(data, 0)) if suffix == ".txt.gz" else bytes
    write(path, pack(text_of(rows)))
    # Elements so large that little of the epoch is made ahead.
    ds = ss.open(path).shuffle().map(lambda line: (line, np.zeros(1 << 14)))
    expected = list(ss.open(path).shuffle())
    with ss.Loader(ds, workers=1) as loader:
        lines = (line for line, _ in loader)
        found = list(islice(lines, 10 if moment == "during" else 0))
        if change == "append":
            with path.open("ab") as file:
                file.write(pack(b"more\n"))
        elif change == "cut":
            os.truncate(path, 100)
        elif change == "replace":
            new = write(tmp_path / "new", pack(text_of(rows[::-1])))
            os.utime(new, (1, 1))  # A coarse clock could give it the old file's time.
            new.replace(path)
        else:
            path.unlink()
        with pytest.raises(ss.StaleManifestError, match=path.name):
            found += lines
    assert found == expected[: len(found)]


def test_20_000_files_with_256_descriptors(tmp_path):
    for number in range(20_000):
        (tmp_path / f"{number}.txt").write_text(f"{number}\n")
    script = """
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        batches = list(ss.Loader(ss.open(".").shuffle().map(int).batch(500), workers=2))
        print(sorted(np.concatenate(batches)) == list(range(20_000)))
    """
    assert output(tmp_path, script) == ["True"]


@pytest.mark.parametrize("options", ["size=64m", "ro,size=4k"], ids=["small", "unusable"])
def test_dev_shm_is_not_needed(tmp_path, options):
    script = """
        ds = ss.from_items(range(256)).map(lambda n: np.full(1 << 17, n)).batch(128)
        print(*(int(batch.mean() * 2) for batch in list(ss.Loader(ds, workers=2))))
    """
    assert output(tmp_path, script, f"mount -t tmpfs -o {options} none /dev/shm") == ["127 383"]


def test_the_limits_hold_in_2_gb(tmp_path):
    """Long lines and bombs of text are in the indexer's tests."""
    zeros = gzip.compress(bytes(1 << 24)) * 640
    header = tmp_path / "header"
    with header.open("wb") as file:
        layout = {"descr": "|u1", "fortran_order": False, "shape": (640, 1 << 24)}
        np.lib.format.write_array_header_1_0(file, layout)
    causes = {
        "a.tfrecord": (checked(struct.pack("<Q", 2**60)) + bytes(99), "max_record_bytes"),
        "a.jsonl": (b"[" * 1_000_000 + b"\n", "max_depth"),
        "a.json": (b"[" * 1_000_000, "max_depth|cut short"),
        "a.msgpack": (b"\x91" * 1_000_000 + b"\0", "max_depth"),
        "b.msgpack": (b"\xdd\xff\xff\xff\xff\0", "cut short|max_record_bytes"),
        "a.npy.gz": (gzip.compress(header.read_bytes()) + zeros, "decompression bomb"),
        "a.bin.gz": (zeros, "decompression bomb"),
    }
    for name, (data, _) in causes.items():
        write(tmp_path / name, data)
    script = f"""
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        for name in {list(causes)}:
            options = dict(dtype="u2", length=8) if "bin" in name else dict()
            outcome(lambda: ss.open(name, **options))
    """
    for line, (name, (_, cause)) in zip(output(tmp_path, script), causes.items(), strict=True):
        assert re.search(f"{name}: .*({cause})", line)
