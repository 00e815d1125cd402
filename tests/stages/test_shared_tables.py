import pickle
from contextlib import ExitStack

import numpy as np
import pytest

from shardstream.order.lanes import Lanes, Layout
from shardstream.stages import shared_tables
from shardstream.stages.shared_tables import LEAST_RUNS, lanes_over
from tests.support import scripts

POSITIONS = np.arange(0, 100_000, 7)


def layout_of(runs, seed=0):
    sizes = np.random.default_rng(seed).permutation(np.arange(runs) % 9 + 1)
    return Layout(np.append(0, sizes.cumsum()), runs << 22)


def same_order(layout, key=1, nbytes=None):
    shared, private = lanes_over(layout, nbytes), Lanes.over(layout, nbytes)
    return np.array_equal(shared(POSITIONS, key), private(POSITIONS, key))


def test_each_table_has_its_own_entry_and_the_order_is_unchanged(cache):
    for _ in range(2):
        assert same_order(layout_of(LEAST_RUNS))
        assert same_order(layout_of(LEAST_RUNS), key=2)
        assert same_order(layout_of(LEAST_RUNS, seed=1))
        assert same_order(layout_of(LEAST_RUNS), nbytes=64 << 20)
        assert len(list(cache.glob("shards-*/*.runs"))) == 4


def test_a_small_table_leaves_the_cache_alone(cache):
    assert same_order(layout_of(LEAST_RUNS - 1))
    assert not list(cache.iterdir())


def test_a_damaged_entry_is_made_again(cache):
    assert same_order(layout_of(LEAST_RUNS))
    (entry,) = cache.glob("shards-*/*.runs")
    good = entry.read_bytes()
    entry.write_bytes(bytes(1000) + good[1000:])
    assert same_order(layout_of(LEAST_RUNS))
    assert entry.read_bytes() == good


@pytest.mark.parametrize(
    ("name", "value"), [("SHARDSTREAM_CACHE", "/dev/null/cache"), ("SHARDSTREAM_CACHE_SIZE", "1MB")]
)
def test_a_shuffle_needs_no_cache(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert same_order(layout_of(LEAST_RUNS))


def test_a_pickle_holds_no_table():
    lanes = lanes_over(layout := layout_of(LEAST_RUNS), None)
    order = lanes(POSITIONS, 1)
    assert len(pickled := pickle.dumps(lanes)) < layout.bounds.nbytes + 1000
    assert np.array_equal(pickle.loads(pickled)(POSITIONS, 1), order)


def test_one_process_builds_the_table_for_all(tmp_path):
    script = f"""
    from shardstream.order import lanes
    from {shared_tables.__name__} import lanes_over
    permutation = lanes.permutation

    def slowly(*arguments):
        print("built")
        threading.Event().wait(0.3)
        return permutation(*arguments)

    lanes.permutation = slowly
    shuffle = lanes_over(lanes.Layout(np.arange({2 * LEAST_RUNS}), 1 << 40), None)
    print("ready", flush=True)
    while not os.path.exists("go"):
        threading.Event().wait(0.005)
    print(shuffle(np.arange(5), 1))
    """
    with ExitStack() as stack:
        programs = [stack.enter_context(scripts.start(tmp_path, script)) for _ in range(3)]
        stack.callback((tmp_path / "go").touch)
        assert [program.stdout.readline() for program in programs] == ["ready\n"] * 3
        (tmp_path / "go").touch()
        printed = [program.stdout.read().splitlines() for program in programs]
    assert sum(lines.count("built") for lines in printed) == 1
    assert len({lines[-1] for lines in printed}) == 1
