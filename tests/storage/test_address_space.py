"""Real processes under a real limit, which is set some way above what they have at the start."""

import sys

import pytest

import shardstream as ss
from tests.support import scripts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")

LIMIT = """
def limit(spare):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), resource.RLIM_INFINITY))
"""


def test_a_corpus_larger_than_the_limit_is_read_in_any_order(tmp_path):
    with open(tmp_path / "a.bin", "wb") as file:  # Sparse. Each row of 4 KiB has 1,024 numbers.
        for row in range(0, 150_000, 1000):
            file.seek(row * 4096)
            file.write(row.to_bytes(4, "little"))
        file.truncate(150_000 * 4096)
    ss.index(tmp_path / "a.bin", tmp_path / "a.manifest", dtype="uint32", length=1024)
    script = """
rows = np.random.default_rng(0).permutation(np.arange(0, 150_000, 1000))
ds = ss.open("a.manifest")[rows].batch(150)
limit(200)
for workers in 0, 1:
    with ss.Loader(ds, workers=workers) as loader:
        print(next(iter(loader))[:, 0].tolist() == rows.tolist())
"""
    assert scripts.output(tmp_path, LIMIT + script) == ["True", "True"]


def test_places_of_an_arena_do_not_use_up_the_limit(tmp_path):
    script = """
from collections import deque
from shardstream.blocks.columns import Dense
from shardstream.engine import arena, shared_chunks
import shardstream.workers.pickling
held = arena.Arena(1, deque())
limit(100)
for n in range(40):
    stored = shared_chunks.share_chunk(Dense(np.full((8, 1 << 16), n)), held.files)
    assert shared_chunks.read_rows(stored, np.array([7])).array[0, -1] == n
descriptor = held.files[0].open()
del held
print(os.fstat(descriptor).st_blocks)
"""
    assert scripts.output(tmp_path, LIMIT + script) == ["0"]


def test_running_out_is_explained(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\n" * 3_000_000)  # Its manifest takes 12 MB.
    (tmp_path / "b.txt").write_text("b\n")
    ss.index(tmp_path / "a.txt", tmp_path / "a.manifest")
    script = """
from shardstream.storage.cache import Cache
import shardstream.indexer.parallel_scan
Cache.configured().put("0" * 32, [memoryview(bytes(12 << 20))])
large = ss.from_items([1]).map(lambda _: np.empty(1 << 40))

def on_worker():
    with ss.Loader(large, workers=1) as loader:
        list(loader)

def explain(*calls):
    for call in calls:
        try:
            call()
        except Exception as error:
            print(isinstance(error, MemoryError), str(error).count("ulimit -v"))

limit(300)
explain(lambda: large[0], lambda: list(large), on_worker)
threading.stack_size(1 << 30)
explain(lambda: ss.open("b.txt"))
limit(8)
explain(lambda: ss.open("a.manifest"), lambda: Cache.configured().get("0" * 32))
"""
    assert scripts.output(tmp_path, LIMIT + script) == ["True 1"] * 3 + ["False 1"] * 3
