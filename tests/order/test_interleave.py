import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardstream.order.interleave import Interleave

weights = st.lists(st.floats(0.001, 100), min_size=1, max_size=20).map(tuple)


@given(weights, st.sampled_from([1, 64]))
def test_proportions_hold_over_every_prefix(weights, lanes):
    count = 20_000
    filled = 0
    for source, rows_filled, positions in Interleave(weights, lanes)(np.arange(count)):
        drawn = np.bincount(rows_filled, minlength=count).cumsum()
        due = np.arange(1, count + 1) * weights[source] / sum(weights)
        assert abs(drawn - due).max() <= (3 if lanes == 1 else 64)
        for lane in range(0, lanes, 13):
            mine = positions[rows_filled % lanes == lane]
            assert mine.tolist() == list(range(lane, lane + lanes * len(mine), lanes))
        filled += len(rows_filled)
    assert filled == count


def test_far_along():
    positions = np.arange(10**15, 10**15 + 1000)
    (_, few, own), (_, many, _) = Interleave((0.1, 0.9))(positions)
    assert (len(few), len(many), own[0]) == (100, 900, 10**14)


def test_a_thousand_sources_in_lanes_give_exactly_their_quotas():
    sources, positions = Interleave((1.0,) * 1000, 64, 100_000).draws(np.arange(100_000))
    assert np.array_equal(np.sort(sources * 100 + positions), np.arange(100_000))
    assert positions.max() == 99
