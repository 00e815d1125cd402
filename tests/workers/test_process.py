"""Pools in whole programs, which are signalled, fork, and run in odd environments."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.waiting import is_gone, wait_until

pytestmark = pytest.mark.usefixtures("leak_check")

PRELUDE = f"""
import os, re, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts deaf to it.
sys.path.append({str(Path(__file__).parents[2])!r})
from shardstream.workers.pool import Pool
from tests.support.tasks import call, counting, counts
"""


@pytest.fixture(autouse=True, params=[[], ["json"]], ids=["fresh", "forks"])
def both_starts(request, monkeypatch):
    """Runs each program on fresh interpreters, and on a fork server's workers."""
    choice = f"sys.modules[Pool.__module__].shared_libraries = lambda _: {request.param}\n"
    monkeypatch.setitem(globals(), "PRELUDE", PRELUDE + choice)


def start(code, *arguments, **options):
    command = [sys.executable, "-X", "dev", *(arguments or ["-c", PRELUDE + textwrap.dedent(code)])]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, text=True, process_group=0, **pipes, **options)


def output(code, *arguments, **options):
    with start(code, *arguments, **options) as program:
        out, errors = program.communicate()
    assert (program.returncode, errors) == (0, "")
    return out


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_busy_workers_die_with_a_trainer_that_has_forked(number):
    code = """
        import psutil

        def spin(_):
            yield os.getpid()
            re.match("(a*)*b", "a" * 99)

        pool = Pool(call, 2)
        handles = [pool.submit(spin) for _ in range(2)]
        pids = [next(handle) for handle in handles]
        if os.fork():
            print(*pids, psutil.Process(pool.pids[0]).ppid(), flush=True)
        sys.stdin.read()
    """
    with start(code) as trainer:
        *pids, parent = map(int, trainer.stdout.readline().split())
        assert len(set(pids)) == 2
        trainer.send_signal(number)
        wait_until(lambda: all(map(is_gone, [*pids, parent])))


def test_ctrl_c_reaches_only_the_trainer_and_the_pool_goes_on(tmp_path):
    code = """
        import time

        def slow(_):
            print("waiting")
            while not os.path.exists("go"):
                time.sleep(0.01)
            yield "done"

        pool = Pool(call, 2)
        try:
            handle = pool.submit(slow)
            next(handle)
        except KeyboardInterrupt:
            open("go", "w").close()
        print(next(handle), pool.restarts)
    """
    with start(code, cwd=tmp_path) as trainer:
        assert trainer.stdout.readline() == "waiting\n"
        os.killpg(trainer.pid, signal.SIGINT)
        out, errors = trainer.communicate()
    assert (out.splitlines()[-1], errors) == ("done 0", "")


def test_a_forked_child_keeps_its_results_and_both_go_on():
    code = """
        pool = Pool(call, 1)
        handle = pool.submit(counting(500, 100_000))
        kept = [next(handle) for _ in range(5)]
        reading, writing = os.pipe()
        if not (child := os.fork()):
            os.read(reading, 1)
            with Pool(call, 1) as own:
                print(counts(kept), pool.closed, counts(own.submit(counting(2))))
            sys.exit()
        del kept
        assert counts(handle) == list(range(5, 500))
        os.write(writing, b"!")
        os.waitpid(child, 0)
        print(counts(pool.submit(counting(2))), pool.restarts)
    """
    assert output(code) == "[0, 1, 2, 3, 4] True [0, 1]\n[0, 1] 0\n"


def test_a_script_needs_no_guard_and_its_surroundings_are_the_workers(tmp_path):
    (tmp_path / "beside.py").write_text("def where(): import os; return os.getcwd()")
    code = """
        import atexit, beside, shardstream.workers.dispatcher as dispatcher
        dispatcher._EXIT_SECONDS = 60
        print("main", flush=True)

        class Mine:
            pass

        def job(task, allocate):
            print("printed", end=" ")
            atexit.register(print, "left")
            yield Mine(), beside.where(), sys.argv[1]

        os.chdir("/usr")
        pool = Pool(job, 1)
        os.chdir("/")
        os.kill(pool.pids[0], signal.SIGKILL)
        import logging; logging.disable()
        [(mine, *rest)] = pool.submit(None)
        print(type(mine) is Mine, *rest, flush=True)
    """
    (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(code))
    assert output("", tmp_path / "train.py", "--flag") == "main\nprinted True /usr --flag\nleft\n"


def test_the_environment_has_defaults_that_the_user_s_own_override():
    code = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        names = "OMP_NUM_THREADS", "RAYON_NUM_THREADS"
        [result] = Pool(call, 1).submit(lambda _: [[*map(os.getenv, names), hash("text")]])
        print(*result)
    """
    plain = {"PATH": os.environ["PATH"]}
    expected = output("print(hash('text'))", env=plain | {"PYTHONHASHSEED": "0"})
    assert output(code, env=plain | {"OMP_NUM_THREADS": "5"}) == f"5 1 {expected}"


def test_large_temporaries_are_not_faulted_in_again():
    code = """
        import resource

        def faults(_):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            temporaries = [b"x" * size for size in [4 << 20] * 8]
            del temporaries
            yield resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        pool = Pool(call, 1)
        print([next(pool.submit(faults)) for _ in range(4)][-1])
    """
    assert int(output(code)) < 1024


def test_few_descriptors_a_default_timeout_and_a_deadly_sigpipe():
    code = """
        import logging, resource, socket
        logging.disable()
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        socket.setdefaulttimeout(0.001)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        pool = Pool(call, 2)
        handles = [pool.submit(counting(300, 5000)) for _ in range(6)]
        for handle in handles:
            assert counts(handle) == list(range(300))
            os.kill(pool.pids[0], signal.SIGKILL)
        print("done")
    """
    assert output(code) == "done\n"
