import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardstream.order.interleave import Interleave
from shardstream.order.phases import Phase, Phases

SOURCES = 5


@st.composite
def mixes(draw):
    """Phases that begin anywhere in a row of lanes, and a length that they may end at."""
    starts = [0, *sorted(draw(st.sets(st.integers(0, 3000), max_size=6)))]
    length, even = starts[-1] + draw(st.integers(1, 2000)), draw(st.booleans())
    phases = []
    for start in starts:
        sources = sorted(draw(st.sets(st.integers(0, SOURCES - 1), min_size=1)))
        weights = tuple(draw(st.sampled_from([0.01, 0.3, 1.0, 7.0])) for _ in sources)
        laned = Interleave(weights, 64, length - start if even else None)
        interleave = laned if draw(st.booleans()) else Interleave(weights)
        phases.append(Phase(start, tuple(sources), interleave))
    return tuple(phases), length


@settings(max_examples=60)
@given(mixes(), st.integers(0, 5000))
def test_no_position_of_a_source_comes_twice_or_is_left_out(mix, cut):
    phases, length = mix
    # One last phase for each source, in order, collects whatever the others have left.
    drains = (Phase(length + 1000 * n, (n,), Interleave((1,))) for n in range(SOURCES))
    order = Phases((*phases, *drains))
    sources, own = order.draws(np.arange(length + 1000 * SOURCES))
    for source in range(SOURCES):
        assert sorted(own[sources == source]) == list(range((sources == source).sum()))
    assert order.counts(cut).tolist() == np.bincount(sources[:cut], minlength=SOURCES).tolist()


@settings(max_examples=30)
@given(mixes())
def test_a_phase_changes_nothing_before_it(mix):
    phases, _ = mix
    positions = np.arange(phases[-1].start)
    shorter = Phases(phases[:-1] or phases)
    assert np.array_equal(Phases(phases).draws(positions), shorter.draws(positions))


def test_lanes_keep_to_their_own_after_a_phase_that_begins_within_a_row():
    first = Phase(0, (0, 1), Interleave((3, 1)))
    later = (Phase(n, (0, 1, 2), Interleave((n % 7 + 1, 2, 1), 64)) for n in (1001, 20_011))
    positions = np.arange(1001, 40_000)
    _, own = Phases((first, *later)).draws(positions)
    assert (own % 64 != positions % 64).sum() <= 3 * 2 * 64  # The gaps of three sources, once.


def test_lanes_do_not_drift_apart_over_many_short_phases():
    phases = tuple(Phase(128 * n, (0, 1), Interleave((9, 1), 64)) for n in range(200))
    sources, own = Phases(phases).draws(np.arange(128 * 200))
    assert own[sources == 1].max() < (sources == 1).sum() + 128
