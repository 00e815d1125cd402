"""The rule for reuse, tried on `write` and `counted(path)` alike."""

import importlib
import json
import os
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import shardstream as ss


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in "user_code", "user_config", "user_folder", "user_folder.config":
        sys.modules.pop(name, None)


@pytest.fixture(params=["write", "counted"])
def store(request):
    """Stores a dataset, and gives the result and whether an earlier one was reused."""

    def identity():
        return os.path.exists("out") and (os.stat("out").st_ino, os.stat("out").st_mtime_ns)

    def store(ds, **options):
        before = identity()
        result = getattr(ds, request.param)("out", workers=0, **options)
        return result, identity() == before

    return store


def rows(last=None, name="rows.jsonl", **options):
    records = [{"id": n, "t": [1, 1], "w": 1} for n in range(999)] + [
        last or {"id": 999, "t": [1], "w": 1}
    ]
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return ss.open(name, **options)


def numbers():
    return ss.from_items(range(1000))


def user_code(source):
    """A module that is imported anew, as by another run of a script."""
    Path("user_code.py").write_text(source)
    sys.modules.pop("user_code", None)
    importlib.invalidate_caches()
    return importlib.import_module("user_code")


LATE_CHANGES = {
    "pad": lambda v: rows().pad(2, value=v),
    "pack": lambda v: rows().select("t").pack(7, value=v),
    "padded_batch": lambda v: rows().padded_batch(2, value=v),
    "window": lambda v: rows().window(2, last="pad", value=v),
    "defaults": lambda v: rows({"id": 999, "t": [1]}, defaults={"w": v}),
    "record": lambda v: rows({"id": 999, "t": [v], "w": 1}, f"{v}.jsonl"),
    "items": lambda v: ss.from_items([{"a": [n if n != 901 else v]} for n in range(1000)]),
    "arrays": lambda v: ss.from_arrays({"a": np.where(np.arange(1000) == 901, v, 7)}),
    "indices": lambda v: rows()[[*range(901), v, *range(98)]],
    "origin": lambda v: rows(name=f"{v}.jsonl", origin=True),
}


@pytest.mark.parametrize("key", [None, "same"])
@pytest.mark.parametrize("name", LATE_CHANGES)
def test_every_setting_counts(store, name, key):
    reused = [store(LATE_CHANGES[name](v).filter(bool), key=key)[1] for v in (0, 0, 1)]
    assert reused == [False, True, False]


def test_a_key_stands_for_the_functions(store):
    def without(banned, **options):
        return store(numbers().filter(lambda n: n != banned), **options)[1]

    assert [without(998), without(998), without(999)] == [False, True, False]
    assert [without(998, key=1), without(999, key=1), without(999, key=2)] == [False, True, False]
    assert not without(999)


@pytest.mark.parametrize("key", [None, "same"])
def test_the_sample_notices_a_changed_file(store, key):
    lock = threading.Lock()

    def keep(n):
        with lock:
            return n % int(Path("divisor").read_text())

    for divisor, length, expected in (2, 500, False), (2, 500, True), (5, 800, False):
        Path("divisor").write_text(str(divisor))
        ds, reused = store(numbers().filter(keep), key=key)
        assert (len(ds), reused) == (length, expected)


IMPORT = "import functools, os, user_config as config\n"
WAYS_TO_A_SETTING = {
    "attribute": IMPORT + "fn = lambda n: n < config.LIMIT",
    "self": IMPORT
    + "class F:\n def f(s, n): return n < s.c.LIMIT\no = F(); o.c = config; fn = o.f",
    "default": IMPORT + "fn = lambda n, c=config: n < c.LIMIT",
    "closure": IMPORT + "fn = (lambda c: lambda n: n < c.LIMIT)(config)",
    "partial": IMPORT + "fn = functools.partial(lambda c, n: n < c.LIMIT, config)",
    "helper": IMPORT + "below = lambda c, n: n < c.LIMIT\nfn = lambda n: below(config, n)",
    "getattr": IMPORT + "fn = lambda n: n < getattr(config, 'LIMIT')",
    "inner import": "def fn(n):\n import user_config\n return n < user_config.LIMIT",
    "inner from": "def fn(n):\n from user_folder.config import LIMIT\n return n < LIMIT",
    "namespace package": "import user_folder.config\nfn = lambda n: n < user_folder.config.LIMIT",
    "cached call": IMPORT
    + "class F:\n @functools.cache\n def __call__(s, n): return n < config.LIMIT\nfn = F()",
    "environ": IMPORT + "fn = lambda n: n < int(os.environ['USER_LIMIT'])",
    "getenv": IMPORT + "NAME = 'USER_LIMIT'\nfn = lambda n: n < int(os.getenv(NAME))",
}


@pytest.mark.parametrize("name", WAYS_TO_A_SETTING)
def test_a_changed_setting_is_noticed_however_it_is_reached(store, monkeypatch, name):
    Path("user_folder").mkdir()
    for limit, expected in (8990, False), (8990, True), (8995, False):
        monkeypatch.setenv("USER_LIMIT", str(limit))
        for module in "user_config", "user_folder.config":
            Path(module.replace(".", "/") + ".py").write_text(f"LIMIT = {limit}")
            sys.modules.pop(module, None)
        fn = user_code(WAYS_TO_A_SETTING[name]).fn
        ds, reused = store(ss.from_items(range(9000)).filter(fn))
        assert (len(ds), reused) == (limit, expected)


def test_variables_that_a_function_does_not_name_play_no_part(store, monkeypatch):
    for run in range(2):
        monkeypatch.setenv("USER_OTHER", str(run))
        Path("user_config.py").write_text(f"LIMIT = 9\nOTHER = {run}")
        sys.modules.pop("user_config", None)
        fn = user_code(IMPORT + "fn = lambda n: n < config.LIMIT + int(os.getenv('NO', 0))").fn
        assert store(numbers().filter(fn))[1] == bool(run)


REMEMBERING = {
    "module": "import sys\nseen = set()\n"
    "fn = lambda n, m=sys.modules[__name__]: n % 400 not in m.seen and not m.seen.add(n % 400)",
    "global": "seen = set()\nfn = lambda n: n % 400 not in seen and not seen.add(n % 400)",
    "rebound": "s = ()\ndef fn(n):\n global s\n s += n % 400,\n return s.count(n % 400) < 2",
    "closure": "import collections, itertools\n"
    "fn = (lambda c: lambda n: not next(c[n % 400]))(collections.defaultdict(itertools.count))",
    "default": "def fn(n, seen=[]):\n seen.append(n % 400)\n return seen.count(n % 400) < 2",
    "array": "from numpy import *\nA = zeros(400)\ndef fn(n):\n n%=400; A[n]+=1; return A[n] < 2",
    "class": """
import threading
class Base:
    seen, lock = [], threading.Lock()
    @property
    def count(self): return self.seen.count(self.seen[-1])
class First(Base):
    @property
    def count(self): return super().count
    def keep(self, n):
        with self.lock: self.seen.append(n % 400)
        return self.count < 2
fn = First().keep
""",
}
if sys.version_info >= (3, 14):
    REMEMBERING["undefined annotation"] = REMEMBERING["default"].replace("(n,", "(n: Tensor,")


@pytest.mark.parametrize("name", REMEMBERING)
def test_a_function_that_remembers_is_not_disturbed(store, name):
    for key, expected in (None, False), (None, True), ("new", False):
        ds, reused = store(numbers().filter(user_code(REMEMBERING[name]).fn), key=key)
        assert (list(ds), reused) == (list(range(400)), expected)


@pytest.mark.parametrize("name", REMEMBERING)
def test_nothing_is_lost_after_a_sample_that_disagrees(name):
    for offset in 0, 1:
        Path("offset").write_text(str(offset))
        ds = numbers().filter(user_code(REMEMBERING[name]).fn).counted(workers=0)
        ds = ds.map(lambda n: n + int(Path("offset").read_text())).write("out", workers=0)
        assert list(ds) == list(range(offset, 400 + offset))


def test_a_cache_filled_by_one_write_does_not_void_the_next(caplog):
    source = (
        "table = {}\ndef fn(n):\n if not table: table.update(step=2)\n return n * table['step']"
    )
    for _ in range(2):
        fn = user_code(source).fn
        for name in "train", "val", "train":
            assert numbers().map(fn).write(name, workers=0)[999] == 1998
    assert not caplog.text


def test_a_function_that_cannot_be_compared_or_copied(store, caplog):
    def run(**options):
        db = sqlite3.connect(":memory:")
        db.execute("create table seen (n primary key)")
        insert = "insert or ignore into seen values (?)"
        ds = numbers().filter(lambda n: db.execute(insert, [n % 400]).rowcount)
        result, reused = store(ds, **options)
        db.close()
        return len(result), reused

    assert [run(), run()] == [(400, False), (400, False)]
    assert "Connection object, which cannot be compared. Give key=" in caplog.text
    assert [run(key=1), run(key=1)] == [(400, False), (400, True)]


def test_a_generator_is_reused_only_with_a_key(store):
    ds = ss.from_generator(lambda: range(9))
    assert [store(ds, key=key)[1] for key in (None, None, 1, 1)] == [False, False, False, True]


def test_chains_that_differ_only_in_their_functions_have_their_own_counts(caplog):
    for _ in range(2):
        parts = [numbers().filter(lambda n, most=most: n < most) for most in (990, 995)]
        assert len(ss.concat([*parts, parts[0]]).counted("out", workers=0)) == 990 + 995 + 990
    assert not caplog.text


def test_counting_on_copies_keeps_the_classes_of_the_items():
    class Page:
        pass

    ds = ss.from_items([{"a": Page()}, {"a": 1}]).filter(lambda e: isinstance(e["a"], Page))
    assert len(ds.counted(workers=0)) == 1


@pytest.mark.parametrize("format", ["msgpack", "jsonl", "text", "tfrecord"])
@pytest.mark.parametrize("count", [0, 3, 700])
def test_every_format_is_reused(caplog, format, count):
    items = [
        ("x" * (n % 3) if format == "text" else {"a": [n] * (1 + n % 3)}) for n in range(count)
    ]
    for _ in range(2):
        assert len(ss.from_items(items).write("out", format=format)) == count
    assert not caplog.text


@pytest.mark.parametrize("format", ["csv", None, ["jsonl"]])
def test_a_wrong_format_names_the_right_ones(format):
    with pytest.raises(ss.UsageError, match="msgpack, jsonl, text, tfrecord"):
        numbers().write("out", format=format)
    assert not os.listdir()


def test_a_receipt_of_a_later_version_is_left_alone():
    numbers().write("out")
    receipt = Path("out/.shardstream-receipt.json")
    receipt.write_text(json.dumps(json.loads(receipt.read_text()) | {"version": 3}))
    with pytest.raises(ss.BadFileError, match="newer shardstream"):
        numbers().write("out")


def test_ranks_make_a_changed_result_once_and_without_a_warning(store, monkeypatch, recwarn):
    monkeypatch.setenv("WORLD_SIZE", "3")
    for most, order in (990, "012"), (995, "201"):
        for rank in order:
            monkeypatch.setenv("RANK", rank)
            ds, reused = store(numbers().filter(lambda n, most=most: n < most))
            assert (len(ds), reused) == (most, rank != order[0])
    assert not recwarn.list
    assert os.listdir() == ["out"]


def test_ranks_whose_closures_are_never_the_same_share_one_folder():
    script = (
        "import os, shardstream as ss\n"
        "pid = os.getpid()\n"
        "print(ss.from_items(range(999)).map(lambda n: pid).write('out', workers=0)[998], pid)"
    )
    for _ in range(2):
        ranks = [
            subprocess.Popen(
                [sys.executable, "-c", script],
                env=os.environ | {"WORLD_SIZE": "3", "RANK": rank},
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
            for rank in "012"
        ]
        outputs, errors = zip(*(rank.communicate() for rank in ranks), strict=True)
        writers, pids = zip(*map(str.split, outputs), strict=True)
        assert len(set(writers)) == 1
        assert writers[0] in pids
        assert sum("ShardstreamWarning" in text and "key=" in text for text in errors) == 2


RANK = """
import os, sys, shardstream as ss
method, limit = sys.argv[1], int(sys.argv[2])
print("started", flush=True)
input()
ds = ss.from_items(range(9000)).filter(lambda n: n < limit)
print(len(getattr(ds, method)("out", workers=0)))
input()
"""


@pytest.fixture(params=["write", "counted"])
def start_rank(request):
    """Starts one of two ranks. It stores `limit` elements when asked, and lives until ended."""
    started = []

    def start(rank, limit, **variables):
        process = subprocess.Popen(
            [sys.executable, "-uc", RANK, request.param, str(limit)],
            env=os.environ | {"WORLD_SIZE": "2", "RANK": rank} | variables,
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        started.append(process)
        assert process.stdout.readline() == "started\n"
        return process

    yield start
    for process in started:
        end(process)


def stored_length(rank):
    print(file=rank.stdin, flush=True)
    return int(rank.stdout.readline())


def end(rank):
    """Kills the rank, and gives what it wrote to stderr."""
    if rank.returncode is not None:
        return ""
    rank.kill()
    return rank.communicate()[1]


@pytest.mark.parametrize("ranks", [("0", "1"), ("", "")], ids=["known", "unknown"])
def test_a_job_that_died_does_not_mislead_the_next(start_rank, ranks):
    died = start_rank(ranks[0], 8990)
    assert stored_length(died) == 8990
    end(died)
    job = [start_rank(rank, 8995) for rank in reversed(ranks)]
    assert list(map(stored_length, job)) == [8995, 8995]
    assert not any("ShardstreamWarning" in end(rank) for rank in job)
    assert os.listdir() == ["out"]


@pytest.mark.parametrize("case", ["second starts late", "first has exited"])
def test_a_result_that_one_rank_took_is_not_replaced_by_another(start_rank, case):
    first = start_rank("0", 8990)
    second = start_rank("1", 8995) if case == "first has exited" else None
    assert stored_length(first) == 8990
    if second:
        end(first)
    second = second or start_rank("1", 8995)
    assert stored_length(second) == 8990
    assert "key=" in end(second)


def test_a_job_that_runs_at_the_same_time_is_another_job(start_rank):
    assert stored_length(start_rank("0", 8990, MASTER_PORT="1")) == 8990
    assert stored_length(start_rank("1", 8995, MASTER_PORT="2")) == 8995


def test_a_function_that_counts_its_calls_gives_the_same_elements_in_every_run(store):
    for _ in range(2):
        fn = user_code("import itertools\nc = itertools.count()\nfn = lambda n: next(c) < 400").fn
        assert list(store(numbers().filter(fn))[0]) == list(range(400))
