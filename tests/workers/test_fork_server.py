"""Workers that are forks. `test_dispatcher.py` and `test_process.py` have more of their faults."""

import os
import random
import signal
import sys
import textwrap

import numpy as np
import psutil
import pytest

from shardstream.errors import WorkerError
from shardstream.workers.pool import Pool
from tests.support.leaks import descriptors
from tests.support.scripts import output
from tests.support.tasks import call, counting, counts
from tests.support.waiting import is_gone, wait_until

pytestmark = [
    pytest.mark.usefixtures("leak_check"),
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers"),
]


@pytest.fixture
def share(tmp_path, monkeypatch):
    """Makes pools share a library of the given code. Returns the file that logs its imports."""

    def share(code=""):
        log = tmp_path / "imports"
        noting = f"with open({str(log)!r}, 'a') as log: log.write('.')\n"
        (tmp_path / "slow.py").write_text(noting + textwrap.dedent(code))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr("shardstream.workers.pool.shared_libraries", lambda _: ["slow"])
        return log

    return share


def from_each(pool, function):
    """What `function` gives in each worker, at its first call there."""
    found = {}

    def ask():
        handles = [pool.submit(lambda _: [(os.getpid(), function())]) for _ in pool.pids]
        for [(pid, value)] in handles:
            found.setdefault(pid, value)
        return found.keys() >= set(pool.pids)

    wait_until(ask)
    return [found[pid] for pid in pool.pids]


def test_a_library_is_imported_once_for_all_workers_and_their_replacements(share, capfd):
    log = share("print('imported', end='')")
    with Pool(call, 3) as pool:
        os.kill(pool.pids[0], signal.SIGKILL)
        wait_until(lambda: pool.submit(counting(0)) and pool.restarts)
        assert from_each(pool, lambda: __import__("slow").__name__) == ["slow"] * 3
    assert (log.read_text(), capfd.readouterr().out) == (".", "imported")


def test_forks_have_their_own_random_states_groups_and_descriptors(share):
    share("import numpy.random, random")
    with Pool(call, 3) as pool:
        draws = from_each(pool, lambda: (random.random(), np.random.random()))
        assert len(np.unique(draws)) == 6
        assert list(map(os.getpgid, pool.pids)) == pool.pids
        [server] = psutil.Process().children()
        held = [{name for fd, name in descriptors(pid) if fd > 2} for pid in pool.pids]
        servers = {name for _, name in descriptors(server.pid)}
        # Each has the queue in common with the others, and one pipe with the server.
        assert [len(held[n] & held[n - 1]) for n in range(3)] == [1] * 3
        assert [len(names & servers) for names in held] == [1] * 3


@pytest.mark.parametrize(
    "code",
    [
        "import threading; threading.Timer(99, int).start()",
        "import faulthandler; faulthandler.dump_traceback_later(99)",
        "file = open(__file__)",
        "raise ImportError",
        "import os; os._exit(3)",
    ],
    ids=["thread", "native thread", "file", "error", "crash"],
)
def test_after_an_unsafe_import_workers_are_fresh_interpreters(share, code):
    log = share(code)
    with Pool(call, 2) as pool:
        assert from_each(pool, os.getppid) == [os.getpid()] * 2
        assert (len(psutil.Process().children()), pool.restarts) == (2, 0)
    assert log.read_text() == "."


def test_a_stuck_import_is_given_up(share, monkeypatch):
    share("import time; time.sleep(999)")
    monkeypatch.setattr("shardstream.workers.dispatcher._START_SECONDS", 0)
    with Pool(call, 1, timeout=0.5) as pool:
        assert [child.pid for child in psutil.Process().children()] == pool.pids


def test_ctrl_c_during_the_import_leaves_nothing(share):
    share("import os, signal, time; os.kill(os.getppid(), signal.SIGINT); time.sleep(999)")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Pool(call, 2)
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_killed_server_takes_its_workers_along_and_changes_no_result(share):
    share()
    with Pool(call, 2) as pool:
        handles = [pool.submit(counting(1000, 100_000)) for _ in range(2)]
        first, forks = [next(handle) for handle in handles], pool.pids
        [server] = psutil.Process().children()
        server.kill()
        wait_until(lambda: all(map(is_gone, forks)))
        for array, handle in zip(first, handles, strict=True):
            assert [*counts([array]), *counts(handle)] == list(range(1000))
        assert pool.restarts == 2


def test_a_job_that_a_fork_cannot_load_says_why(share):
    class Job:
        def __reduce__(self):
            return __import__, ("only_in_the_trainer",)

    share()
    with Pool(Job(), 2) as pool, pytest.raises(WorkerError, match="No module named 'only_in"):
        next(pool.submit(None))


def test_torch_is_shared_only_by_functions_that_use_it_and_draws_differ(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "mine.py").write_text(
        "import os, numpy, torch\n"
        "DRAWS = numpy.random.default_rng().random(), torch.rand(1, dtype=float).item()\n"
        "def draw(_): return os.getppid(), DRAWS, torch.ones(999, 999).sum().item()"
    )
    script = """
        import mine
        numbers = ss.from_items(range(100))
        print(set(ss.Loader(numbers.map(lambda _: os.getppid()), workers=1)) == {os.getpid()})
        os.environ["OMP_NUM_THREADS"] = "2"
        seen = set()
        with ss.Loader(numbers.map(mine.draw), workers=2) as loader:
            for _ in range(100):
                seen |= set(loader) if len(seen) < 2 else set()
        parents, draws, sums = zip(*seen)
        print(len({*parents, os.getpid()}), len(np.unique(draws)), *sums)
    """
    assert output(tmp_path, script) == ["True", "2 4 998001.0 998001.0"]
