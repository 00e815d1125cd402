import json
import os
import pty
import signal
import socket
import subprocess
import sys
import unicodedata
from contextlib import suppress
from pathlib import Path

import pytest

import shardstream as ss
from tests.support.corpora import write, write_jsonl
from tests.support.servers import web  # noqa: F401
from tests.support.waiting import wait_until

ODD = "[bold]:smile:[/x]\x1b[2J\x07\x7f\x9b\u202e\u2066\u2028\r"
SHOWN = r"[bold]:smile:[/x]\u001b[2J\u0007\u007f\u009b\u202e\u2066\u2028\r"

# A cluster leaves helpers of multiprocessing behind, so it gets a process of its own.
CLUSTER = """
import subprocess, sys
from distributed import LocalCluster

loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
with LocalCluster(n_workers=1, processes=False, **loopback) as cluster:
    for command in "index corpus", "split corpus a=0.5 b=0.5 --by user -o parts":
        before = cluster.scheduler.n_tasks
        arguments = [*command.split(), "--scheduler", cluster.scheduler_address]
        subprocess.run([sys.executable, "-m", "shardstream", *arguments], check=True)
        assert cluster.scheduler.n_tasks > before
"""


def is_plain(text):
    return not any(unicodedata.category(c) in ("Cc", "Cf", "Zl") for c in text.replace("\n", ""))


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("", 2, "Commands:"),
        ("frobnicate", 2, "No such command"),
        ("info nowhere", 2, "nowhere does not exist"),
        ("info *.csv", 2, "*.csv matches no files"),
        ("info a.txt --batch-size 0", 2, "--batch-size"),
        ("info a.txt --encoding klingon", 2, "klingon"),
        ("info a.txt -O colour=red", 2, "no option 'colour'"),
        ("index a.txt -O output=x", 2, "not an option of a format"),
        ("index a.txt --workers -1", 2, "--workers"),
        ("index a.txt -o a.txt", 2, "will not be overwritten"),
        ("head a.txt --field x", 2, "no field 'x'"),
        ("head a.txt --format bin", 2, "--option dtype=VALUE"),
        ("head a.txt --format npy", 1, "a.txt"),
        ("convert a.txt -o a.parquet", 2, "writes a folder, and keeps the format"),
        ("convert a.txt -o copy --format parquet", 2, "keeps a corpus's format"),
        ("index stale.manifest", 2, "b.txt does not exist. To leave it out, index the files"),
        ("info cut.manifest", 1, "cut.manifest"),
        ("head stale.manifest", 1, "b.txt"),
    ],
)
def test_a_fault_gets_a_message_and_its_status(shell, arguments, status, cause):
    write(Path("a.txt"), b"one\ntwo\n")
    whole = Path(ss.index(write(Path("b.txt"), b"one\n"), "stale.manifest").path).read_bytes()
    write(Path("cut.manifest"), whole[:-9])
    Path("b.txt").unlink()
    done = shell(*arguments.split(), status=status)
    assert cause in done.stderr
    assert not done.stdout


def test_a_mistyped_secret_is_not_shown(shell):
    assert "hunter2" not in shell("info", "x", "--storage-option", "hunter2", status=2).stderr


def test_data_and_names_stay_text(shell):
    name = ODD.replace("/", "") + "\n\udcff"
    folder, record = Path(name), {ODD: ODD + "\udc00 é"}
    write_jsonl(folder / f"{name}.jsonl", [record, {ODD: ""}])
    write(folder / f".{name}", b"")
    write(folder / f"{name}2.jsonl", b"{oops\n")
    source = [name, "--on-bad=skip"]
    runs = [
        shell("index", name, status=1),
        shell("index", *source),
        shell("split", *source, "a=1", "b=1", "-o", name),
        shell("cache", name, status=2),
    ]
    (folder / f"{name}2.jsonl").unlink()
    runs.append(shell("verify", name, status=1))
    for done in runs:
        assert SHOWN.replace("/", "") + r"\n\udcff" in done.stdout + done.stderr
        assert is_plain(done.stdout + done.stderr)
    head = shell("head", name, "-n1", env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    assert is_plain(head)
    assert json.loads(head) == record


def test_a_terminal_gets_no_markup(shell):
    write_jsonl(Path("a.jsonl"), [{ODD: 1}])
    screen, terminal = pty.openpty()
    shell("info", "a.jsonl", stdout=terminal, env=os.environ | {"COLUMNS": "20", "TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, suppress(OSError):  # That is how it ends.
        while more := file.read(4096):
            shown += more
    assert f"{SHOWN}  int64\r\n".encode() in shown


def test_a_closed_pipe_ends_it_quietly(shell):
    ss.index(write(Path("a.txt"), b"line\n" * 100_000))
    with shell.start("head", "a.txt", "-n100000") as process:
        assert process.stdout.readline() == '"line"\n'
        process.stdout.close()
        assert process.stderr.read() == ""
    assert process.returncode == 141


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("arguments", ["head corpus", "info corpus", "--help"])
def test_a_full_disk_under_the_output(shell, records, arguments):
    with open("/dev/full", "w") as full:
        assert "No space left" in shell(*arguments.split(), stdout=full, status=1).stderr


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGINT, "Interrupted.\n"), (signal.SIGTERM, "")]
)
def test_a_signal_while_indexing(shell, web, number, message):  # noqa: F811
    def default_handler():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    write(web.folder / "a.txt", b"line\n")
    web.delay = 1
    arguments = "index", f"{web.url}/a.txt", "-o", "a.manifest"
    with shell.start(*arguments, preexec_fn=default_handler) as process:
        wait_until(lambda: web.requests)
        process.send_signal(number)
        assert process.communicate() == ("", message)
    assert process.returncode == 128 + number
    assert not Path("a.manifest").exists()


def test_a_dask_cluster_gives_the_local_result(shell, records):
    pytest.importorskip("distributed")
    done = subprocess.run([sys.executable, "-c", CLUSTER], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ds = ss.open("corpus/shardstream.manifest")
    assert list(ds) == records
    local = ds.split({"a": 0.5, "b": 0.5}, by="user", workers=0)["a"]
    assert list(ss.open("parts/a.manifest")) == list(local)


def test_a_scheduler_that_does_not_answer(shell, records, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "0.2s")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        done = shell("index", "corpus", "--scheduler", address, status=2)
    assert f"No Dask scheduler answers at {address}" in done.stderr
