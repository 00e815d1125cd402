from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstream.order.lanes import LANES, WINDOW_BYTES, Lanes, Layout

runs = st.lists(st.integers(1, 300), min_size=1, max_size=40)


def layout_of(sizes, nbytes=0):
    return Layout(np.cumsum([0, *sizes]), nbytes)


@given(runs, st.sampled_from([2, 8, 64]), st.integers(1, 50), st.integers(0, 2**64 - 1))
def test_is_a_permutation_that_reads_every_run_forward(sizes, count, window, key):
    layout = layout_of(sizes)
    order = Lanes(layout, count, window)(np.arange(layout.length), key)
    assert sorted(order) == list(range(layout.length))
    window_of = np.argsort(order) // (count * window)
    for start, stop in pairwise(layout.bounds):
        assert (np.diff(window_of[start:stop]) >= 0).all()


@pytest.mark.parametrize("world", [2, 8, 64])
def test_ranks_read_their_own_shards(world):
    layout = layout_of([100] * 1000, 4 * WINDOW_BYTES)
    order = Lanes.over(layout)(np.arange(layout.length), key=1)
    reads = sum(len(np.unique(order[rank::world] // 100)) for rank in range(world))
    assert 1000 <= reads <= 1000 + 2 * LANES


def test_a_window_touches_its_share_of_the_shards():
    layout = layout_of([100] * 2560, 10 * WINDOW_BYTES)
    order = Lanes.over(layout)(np.arange(layout.length // 10), key=1)
    assert 256 <= len(np.unique(order // 100)) <= 256 + 2 * LANES


def test_up_to_a_window_everything_is_permuted():
    assert Lanes.over(layout_of([10] * 500, WINDOW_BYTES)) is None
    assert Lanes.over(layout_of([10] * 500, WINDOW_BYTES + 1)).count == LANES


def test_ten_billion_positions():
    layout = Layout(np.arange(1001) * 10**7, 10**14)
    positions = np.arange(9 * 10**9, 9 * 10**9 + 5000)
    order = Lanes.over(layout)(positions, key=3)
    assert len(set(order)) == 5000
    assert 0 <= order.min() < 10**9 < 9 * 10**9 < order.max() < 10**10
