"""Whatever stages follow a mix, a run that takes a phase is the run that had it from the start."""

from itertools import islice

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardstream as ss
from tests.support.model import STAGES, Case, bag, cut
from tests.support.plain import plain

pytestmark = pytest.mark.filterwarnings("ignore::shardstream.ShardstreamWarning")

LENGTH = 60
# Only the last mix takes phases, and the others choose their positions from the whole length.
LEFT_OUT = (
    *("_mix", "_phased_mix"),
    *("_indices", "_split", "_slice", "_replace_errors", "_sample", "_planned_buckets"),
)
AFTER = [stage for stage in STAGES if stage.__name__ not in LEFT_OUT]
chains = st.lists(st.tuples(st.sampled_from(AFTER), st.integers(1, 5)), max_size=3)


def pipeline(stages, streams, start=None):
    rows = [{"id": k, "seq": [k % 5 + 1] * (k * 7 % 6)} for k in range(3 * LENGTH)]
    sources = list(map(ss.from_items, cut(rows, LENGTH)))
    sources = [source.filter(bool) for source in sources] if streams else sources
    phases = {7: [1, 2, 0]} | ({} if start is None else {start: [1, 0, 2]})
    mixed = ss.mix(sources, [3, 1, 0], phases=phases, length=LENGTH)
    case = Case(mixed, lambda *_: plain(list(mixed)), known=not streams, shared_out=not streams)
    for stage, n in stages:
        case = stage(case, n)
    return case


def on_ranks(case, world):
    options = {"workers": 0, "world_size": world, "remainder": "uneven"}
    return [ss.Loader(case.ds, rank=rank, **options) for rank in range(world)]


@settings(max_examples=100)
@given(chains, st.booleans(), st.integers(1, 3), st.integers(1, 3), st.integers(1, 12))
def test_a_phase_at_the_mix_position(stages, streams, world, new_world, steps):
    before = pipeline(stages, streams)
    if not before.shared_out:
        world = new_world = 1
    loaders = on_ranks(before, world)
    got = [element for loader in loaders for element in plain(list(islice(loader, steps)))]
    states = [loader.state_dict() for loader in loaders]
    start = max(state["mix_position"] for state in states)
    assume(7 < start < LENGTH and not any(state["epoch"] for state in states))

    after = pipeline(stages, streams, start)
    for loader in on_ranks(after, new_world):
        loader.load_state_dict(states)
        got += plain(list(loader))
    assert bag(got) == bag(after.model(0, 0))
    if world == new_world == 1:
        assert got == after.model(0, 0)
