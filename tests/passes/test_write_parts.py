"""Resuming a write, and adding to one, locally and in an object store."""

import json
import os
import random
import shutil
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardstream as ss
from shardstream.export import lease
from shardstream.export.staging import Files
from shardstream.passes import part_plans, part_tasks
from shardstream.storage.local import Storage
from shardstream.storage.remote import RemoteFileSystem
from tests.support.plain import plain
from tests.support.scripts import output, start
from tests.support.servers import s3_site
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")


@pytest.fixture(autouse=True)
def few_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(part_plans, "_FUNCTION_PARTS", 4)
    monkeypatch.setattr(part_plans, "_FIRST_STREAM_PART", 50)
    monkeypatch.setattr(part_plans, "SAMPLE_SIZE", 2)
    monkeypatch.setattr(part_tasks, "SAMPLE_SIZE", 2)


class Place(NamedTuple):
    """An output folder: its name for `write`, and where on this machine its files are."""

    name: str
    options: dict | None
    files: Path

    def write(self, ds, **options):
        return ds.write(self.name, storage_options=self.options, **{"workers": 0} | options)

    def open(self, below=""):
        return ss.open(self.name + below, storage_options=self.options)

    def strays(self):
        """The files that are there beside those of a result."""
        found = [p for p in self.files.parent.glob(f"*{self.files.name}*/**/*") if p.is_file()]
        own = (".shardstream-receipt.json", "_shardstream.", "shardstream.", "part-0")
        return [p for p in found if p.parent != self.files or not p.name.startswith(own)]


@pytest.fixture
def bucket(tmp_path):
    pytest.importorskip("s3fs")
    if not shutil.which("rclone"):
        pytest.skip("rclone is not on PATH")
    (folder := tmp_path / "buckets/bucket").mkdir(parents=True)
    with s3_site(folder, listings_last="1h") as site:
        yield Place(f"{site.url}/out", site.storage_options, folder / "out")


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return Place(str(tmp_path / "results/out"), None, tmp_path / "results/out")


def add_file(name, numbers):
    Path("corpus").mkdir(exist_ok=True)
    rows = ({"n": n, "ids": [n] * (1 + int(n) % 3)} for n in numbers)
    Path(f"corpus/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ss.open("corpus")


def logged(row):
    """Notes each call in a file, and fails at the number in another."""
    if Path("fail").exists() and row["n"] == int(Path("fail").read_text()):
        raise ConnectionError
    with open("calls", "a") as file:
        print(row["n"], file=file)
    return row


def calls():
    """The numbers that `logged` has seen since this was last asked."""
    seen = set(map(float, Path("calls").read_text().split()))
    Path("calls").write_text("")
    return seen


def fail_at(number, write):
    Path("fail").write_text(str(number))
    with pytest.raises(ConnectionError):
        write()
    Path("fail").unlink()
    calls()


KILLED = """
    import time
    from shardstream.passes import part_plans
    part_plans._FUNCTION_PARTS = 16

    def tokens(row):
        if os.environ["CALLER"] != str(os.getpid()):  # The caller makes only samples.
            with open("calls", "a") as file:
                print(row["n"], file=file)
            time.sleep(600 if row["n"] >= int(os.environ["HOLD"]) else 0.002)
        return {{"n": row["n"], "ids": np.uint16(row["ids"])}}

    os.environ["CALLER"] = str(os.getpid())
    ds = ss.open("corpus").map(tokens).filter(lambda row: row["n"] % 7)
    ds.write({0!r}, storage_options={1!r}, format="parquet", workers=2, key="tokens")
"""


def test_ten_kills_lose_only_the_parts_in_flight(tmp_path, monkeypatch, place):
    """Each kill comes once a random record is reached. Later ones wait, so none comes too late."""
    total, part, workers = 640, 40, 2
    add_file("a", range(total))
    log = tmp_path / "calls"
    log.touch()
    script, seen = KILLED.format(*place[:2]), set()
    moments, redone = sorted(random.Random(0).sample(range(total - 2 * part), 10)), 0
    for kills, moment in enumerate([*moments, total]):
        monkeypatch.setenv("HOLD", str(moment + 2 * part))
        with start(tmp_path, script) as process:
            if moment < total:

                def reached(moment=moment, process=process):
                    assert process.poll() is None, process.stderr.read()
                    numbers = log.read_text().split("\n")[:-1]
                    return numbers and max(map(int, numbers)) >= moment

                wait_until(reached)
                victims = [
                    process.pid,
                    *(p.pid for p in psutil.Process(process.pid).children(True)),
                ]
                for pid in victims:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            errors = process.communicate()[1]
        made = calls()
        redone += len({n // part for n in made & seen})
        assert redone <= workers * kills
        seen |= made
        if moment < total:
            with pytest.raises(ss.MissingFileError):
                place.open()
            assert not list(place.files.glob("part-*"))
    assert (process.returncode, errors, place.strays()) == (0, "", [])
    output(tmp_path, KILLED.format("whole", None))
    resumed, whole = (sorted(f.glob("*.parquet")) for f in (place.files, Path("whole")))
    assert [*map(Path.read_bytes, resumed)] == [*map(Path.read_bytes, whole)]
    expected = [{"n": n, "ids": [n] * (1 + n % 3)} for n in range(total) if n % 7]
    assert pq.read_table(resumed).to_pylist() == expected
    assert [row["n"] for row in place.open()] == [row["n"] for row in expected]


PIPELINES = {
    "map": lambda ds: ds.map(logged),
    "random": lambda ds: ds.map(logged).random_map(lambda row, rng: rng.random()),
    "pack": lambda ds: ds.map(logged).map(lambda row: row["ids"]).pack(5, chunk=16),
    "window": lambda ds: ds.map(logged).select("ids").window(1),
    "batch": lambda ds: ds.map(logged).select("n").batch(3),
    "shuffle": lambda ds: ds.shuffle(seed=1).map(logged),
    "stream": lambda ds: ds.filter(logged).select("n").batch(2).map(lambda batch: batch),
}
GROWING = ("map", "random", "pack", "window")


@pytest.mark.parametrize("name", PIPELINES)
def test_a_failed_write_goes_on_from_its_parts(name):
    ds = PIPELINES[name](add_file("a", range(400)))
    order = (
        [row["n"] for row in ss.open("corpus").shuffle(seed=1)] if name == "shuffle" else range(400)
    )
    fail_at(order[390], lambda: ds.write("out", workers=0))
    written = ds.write("out", workers=0)
    assert len(calls()) < 300
    assert plain(list(written)) == plain(list(ds))


@pytest.mark.parametrize("name", PIPELINES)
def test_added_files_are_the_only_work_where_the_stages_allow(name):
    PIPELINES[name](add_file("a", range(300))).write("out", workers=0)
    for file, numbers in ("b", range(300, 350)), ("c", range(350, 401)):
        calls()
        ds = PIPELINES[name](add_file(file, numbers))
        written = ds.write("out", workers=0)
        old = len(calls() - set(numbers))
        assert old < 100 if name in GROWING else old == numbers.start
        assert plain(list(written)) == plain(list(ds)) == plain(list(ss.open("out")))


@pytest.mark.parametrize("format", ["parquet", "megatron"])
def test_the_files_of_a_grown_result_stay_as_they_are(place, caplog, format):
    def files():
        return {path.name: path.stat().st_mtime_ns for path in place.files.glob("part-*")}

    place.write(add_file("a", range(40)).map(logged).select("ids"), format=format)
    before = files()
    written = place.write(add_file("b", range(40, 50)).map(logged).select("ids"), format=format)
    assert before.items() < files().items()
    assert len(written) == len(place.open()) == 50
    assert list(written[49] if format == "megatron" else written[49]["ids"]) == [49, 49]
    assert (caplog.text, place.strays()) == ("", [])


def test_an_empty_result_grows():
    for file, numbers, length in ("a", range(9), 0), ("b", range(9, 12), 3):
        ds = add_file(file, numbers).filter(lambda row: row["n"] >= 9)
        assert len(ds.write("out", format="parquet", workers=0)) == length
    assert pq.read_table("out").to_pylist() == list(ds)


def test_a_functions_own_error_is_not_blamed_on_the_folder():
    with pytest.raises(FileNotFoundError, match="vocabulary"):
        ss.from_items([1]).map(lambda n: Path("vocabulary").read_text()).write("out", workers=0)


CHANGES = {
    "a file before the others": lambda: add_file("0", range(900, 910)),
    "a changed record": lambda: add_file("b", [*range(100, 199), 299]),
    "a file that is gone": lambda: os.remove("corpus/b.jsonl"),
    "a file of wider types": lambda: add_file("c", [0.5]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_change_to_the_corpus_gives_what_a_first_write_would(change):
    add_file("a", range(100))
    add_file("b", range(100, 200)).map(repr).write("out", workers=0)
    CHANGES[change]()
    ds = ss.open("corpus").map(repr)
    assert list(ds.write("out", workers=0)) == list(ds)


@pytest.mark.parametrize("earlier", ["failed", "smaller"])
@pytest.mark.parametrize("changed", ["function", "key", "setting", "file", "ranks"])
def test_old_parts_never_join_those_of_something_else(monkeypatch, caplog, earlier, changed):
    def pipeline(corpus, new):
        odd = 30 if new and changed in ("function", "key", "ranks") else -1
        Path("added").write_text("1" if new and changed == "file" else "0")
        ds = corpus.map(logged).map(lambda row: [row["n"] + int(Path("added").read_text())])
        ds = ds.map(lambda ids: [] if ids == [odd] else ids[: ids[0] != 31])
        return ds.pad(1, value=-1 if new and changed == "setting" else 0)

    def write(ds, new):
        return ds.write("out", workers=0, key=new if changed in ("key", "file") else None)

    monkeypatch.setenv("WORLD_SIZE", "2" if changed == "ranks" else "1")
    monkeypatch.setenv("RANK", "0")
    old = pipeline(add_file("a", range(200)), False)
    if earlier == "failed":
        fail_at(190, lambda: write(old, False))
    else:
        write(old, False)
    ds = pipeline(add_file("b", range(200, 220)), True)
    assert plain(list(write(ds, changed == "key"))) == plain(list(ds))
    assert "is being made again" in caplog.text


def test_a_function_that_remembers_is_run_from_the_start(caplog):
    def unique(corpus):
        seen = set()
        return corpus.map(logged).filter(
            lambda r: r["n"] % 300 not in seen and not seen.add(r["n"])
        )

    fail_at(250, lambda: unique(add_file("a", range(310))).write("out", workers=0))
    assert len(unique(ss.open("corpus")).write("out", workers=0)) == 300
    assert len(unique(add_file("b", range(310, 320))).write("out", workers=0)) == 300
    assert caplog.text.count("changed the values that it holds") == 2


@pytest.mark.parametrize("key", [None, 1])
def test_a_generators_parts_are_kept_only_with_a_key(caplog, key):
    caplog.set_level("INFO", "shardstream")
    ds = ss.from_generator(lambda: ({"n": n} for n in range(400))).map(logged)
    fail_at(390, lambda: ds.write("out", workers=0, key=key))
    assert [row["n"] for row in ds.write("out", workers=0, key=key)] == list(range(400))
    assert ("keeps" in caplog.text) == bool(key)


def test_an_element_of_a_stream_that_cannot_be_written_is_named():
    ds = ss.from_generator(lambda: [*range(70), {1}])
    with pytest.raises(ss.ElementError) as caught:
        ds.write("out", workers=0)
    assert "element 70 of from_generator" in caught.value.__notes__[0]


def test_a_counted_chain_is_written_as_it_is_read():
    ds = add_file("a", range(200)).select("ids").pack(5, chunk=16).counted(workers=0)
    for made in ds, ds.shuffle(), ds.map(lambda row: row["ids"]):
        assert plain(list(made.write("out", workers=0))) == plain(list(made))


def test_workers_and_executors_write_the_same_files(tmp_path):
    ds = (
        add_file("a", range(400)).random_map(lambda row, rng: {"ids": row["ids"]}).pack(8, chunk=32)
    )
    with ThreadPoolExecutor(2) as executor:
        for name, how in enumerate([{"workers": 0}, {"workers": 2}, {"executor": executor}]):
            assert plain(list(ds.write(f"out{name}", **how))) == plain(list(ds))
    files = [[p.read_bytes() for p in sorted(tmp_path.glob(f"out{n}/part-*"))] for n in range(3)]
    assert files[0] == files[1] == files[2]


def test_a_dask_cluster_writes_to_a_bucket_past_the_caller(tmp_path, bucket):
    pytest.importorskip("distributed")
    script = f"""
        from distributed import Client, LocalCluster
        from shardstream.passes import part_plans
        from shardstream.storage.counters import counters
        from shardstream.storage.remote import RemoteFileSystem
        part_plans._FUNCTION_PARTS, upload, sent = 4, RemoteFileSystem.upload, []
        RemoteFileSystem.upload = lambda *call: (sent.append(call[2]), upload(*call))
        ds = ss.from_items(range(64)).map(lambda n: np.random.default_rng(n).bytes(50_000))
        loopback = {{"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}}
        with LocalCluster(n_workers=1, **loopback) as cluster, Client(cluster) as client:
            executor = client.get_executor(pure=False)
            out = ds.write({bucket.name!r}, storage_options={bucket.options!r}, executor=executor)
        print(counters.fetched < 300_000, {{path.rpartition(".")[2] for path in sent}})
        print(list(out) == list(ds))
    """
    assert output(tmp_path, script) == ["True {'manifest'}", "True"]


def numbered(first):
    return ss.from_items(range(first, first + 8)).map(lambda n: {"n": n})


@pytest.mark.parametrize("earlier", [[], list(range(8))], ids=["first", "replacing"])
def test_a_kill_at_any_step_of_publishing_leaves_one_whole_result(
    tmp_path, monkeypatch, place, earlier
):
    """The files are copied after each change, which gives what a kill there would have left."""
    monkeypatch.setattr(part_plans, "_FUNCTION_PARTS", 2)
    new, states, lock, top = list(range(100, 108)), {}, threading.Lock(), place.files.parent

    unlocked = shutil.ignore_patterns(".shardstream-lock")  # A copy would wait for it to lapse.

    def keeping_states(change):
        def changed(*arguments):
            with lock:
                change(*arguments)
                shown = [
                    (p.name, p.stat().st_mtime_ns) for p in place.files.glob("*") if p.is_file()
                ]
                if (state := tuple(sorted(shown))) not in states:
                    states[state] = shutil.copytree(
                        top, tmp_path / f"states/all/{len(states)}", ignore=unlocked
                    )

        return changed

    if earlier:
        place.write(numbered(0), format="parquet")
    with monkeypatch.context() as patch:
        for name in "write", "copy", "upload", "delete":
            patch.setattr(RemoteFileSystem, name, keeping_states(getattr(RemoteFileSystem, name)))
        patch.setattr(os, "rename", keeping_states(os.rename))
        place.write(numbered(100), format="parquet")
    assert len(states) >= (6 if place.options else 2)
    with s3_site(tmp_path / "states/all", "1h") if place.options else nullcontext() as site:
        for number, state in enumerate(states.values()):
            left = Place(str(state / "out"), None, state / "out")
            if site:
                left = Place(f"{site.url}/{state.name}/out", site.storage_options, left.files)
            if left.files.exists():  # Between two renames, it does not.
                check_readers(left, earlier, new)
            first = 0 if number % 2 else 100
            assert left.write(numbered(first), format="parquet")[7] == {"n": first + 7}
            assert (len(list(left.files.glob("part-*"))), left.strays()) == (2, [])


def check_readers(place, earlier, new):
    """Each gives one whole result or fails, and ours fail only if there is no earlier one."""
    for below in "", "/*.parquet", "/part-0*", "/_shardstream.manifest":
        try:
            assert [row["n"] for row in place.open(below)] in (earlier or new, new)
        except (ss.MissingFileError, ss.BadFileError):
            assert not earlier
    with suppress(pa.ArrowInvalid):
        assert [row["n"] for row in pq.read_table(place.files).to_pylist()] in (earlier, new)


def test_a_bucket_that_holds_the_input_or_other_files_is_refused(bucket):
    bucket.files.mkdir()
    (bucket.files / "a.txt").write_text("a\n")
    with pytest.raises(ss.UsageError, match="holds the input"):
        bucket.write(bucket.open())
    with pytest.raises(ss.UsageError, match="twice"):
        bucket._replace(name=f"{bucket.name}/copy").write(bucket.open())
    with pytest.raises(ss.UsageError, match=r"a\.txt.*did not write"):
        bucket.write(numbered(0))
    assert [path.name for path in bucket.files.rglob("*") if path.is_file()] == ["a.txt"]


def test_ranks_on_separate_machines_share_one_result(tmp_path, monkeypatch, bucket):
    script = f"""
        from shardstream.passes import part_plans
        part_plans._FUNCTION_PARTS, pid = 2, os.getpid()
        ds = ss.from_items(range(8)).map(lambda n: pid)
        print(*ds.write({bucket.name!r}, storage_options={bucket.options!r}, workers=0))
    """
    ranks = []
    for rank in "012":
        for name, value in ("WORLD_SIZE", "3"), ("RANK", rank), ("SHARDSTREAM_CACHE", f"c{rank}"):
            monkeypatch.setenv(name, value)
        ranks.append(start(tmp_path, script))
    outputs, errors = zip(*(rank.communicate() for rank in ranks), strict=True)
    [(writer, count)] = Counter("".join(outputs).split()).items()
    assert (int(writer) in [rank.pid for rank in ranks], count) == (True, 24)
    assert sum("key=" in text for text in errors) == 2
    assert not bucket.strays()


def test_a_dead_machines_claim_lapses_and_the_holder_renews_its_own(monkeypatch, bucket):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 1.0)
    folder = Files(f"{bucket.name}/.shardstream-lock", Storage(bucket.options))
    folder.write("dead", b"0")
    with (held := lease.Lease(folder)).held():
        assert "dead" not in folder.sizes()
        folder.write("usurper", b"0")
        with pytest.raises(ss.StorageError, match="has taken the lock"):
            held.confirm()
        [own] = folder.sizes().keys() - {"usurper"}
        first = folder.read(own)
        wait_until(lambda: folder.read(own) != first)
