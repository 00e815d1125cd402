"""`consumed()` and states, where other stages follow a mix. The counts are made by hand."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

import shardstream as ss

pytestmark = pytest.mark.filterwarnings("ignore::shardstream.ShardstreamWarning")

WEIGHTS = np.arange(36) % 7 + 1


def mixed(length=36, later=None):
    """An element is its source's number times 100, plus its place in the source."""
    sources = [ss.from_items(range(100 * n, 100 * n + 11 + n)).shuffle() for n in range(3)]
    phases = {12: [1, 1, 2]} | (later or {})
    return ss.mix(sources, [3, 1, 0], phases=phases, length=length)


def tally(batches):
    return Counter(int(n) // 100 for batch in batches for n in np.ravel(batch))


def on_ranks(ds, world, **options):
    return [ss.Loader(ds, workers=0, rank=n, world_size=world, **options) for n in range(world)]


def summed(loaders):
    return sum((Counter(loader.consumed()) for loader in loaders), Counter())


def kept(element):
    return True


KNOWN = {
    "sample": lambda ds: ds.sample(WEIGHTS),
    "repeated sample": lambda ds: ds.sample(WEIGHTS, length=7).repeat(6),
    "repeated shuffle": lambda ds: ds.shuffle().repeat(2),
    "pinned shuffle": lambda ds: ds.shuffle().take(18),
    "windows": lambda ds: ds.sliding(3),
    "shuffled windows": lambda ds: ds.sliding(3, step=2).shuffle(),
}


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.parametrize("world", [1, 3])
def test_every_step_with_a_length(name, world):
    loaders, seen = on_ranks(KNOWN[name](mixed()).batch(2), world), Counter()
    for _ in range(3):
        for batches in zip(*loaders, strict=True):
            seen += tally(batches)
            assert Counter(loaders[-1].consumed()) == seen


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.parametrize("passes", [1, 3])
def test_the_ranks_of_a_later_stream_add_up_after_each_epoch(name, passes):
    ds = KNOWN[name](mixed()).filter(kept).repeat(passes)
    loaders, seen = on_ranks(ds, 3, remainder="uneven"), Counter()
    for _ in range(3):
        seen += tally(element for loader in loaders for element in loader)
        assert summed(loaders) == seen


@pytest.mark.parametrize("world", [1, 3])
def test_the_ranks_of_a_later_stream_add_up_when_they_are_level(world):
    # So short a mix has chunks of one element, and nothing is begun that is not handed over.
    loaders, seen = on_ranks(mixed().shuffle().filter(kept).repeat(), world), Counter()
    for elements in islice(zip(*loaders, strict=True), 90 // world):
        seen += tally(elements)
        assert summed(loaders) == seen


def stopped(ds, steps):
    loader = ss.Loader(ds, workers=0)
    assert len(list(islice(loader, steps))) == steps
    return loader.state_dict()


def rest(ds, state):
    loader = ss.Loader(ds, workers=0)
    loader.load_state_dict(state)
    return list(loader)


def test_windows_begin_only_their_own_elements():
    state = stopped(mixed().sliding(3, step=2), 8)
    assert state["mix_position"] == 7 * 2 + 3
    changed = mixed(later={17: [0, 0, 1]}).sliding(3, step=2)
    assert np.array_equal(rest(changed, state), list(changed)[8:])


@pytest.mark.parametrize("after", [lambda ds: ds, ss.Dataset.shuffle], ids=["plain", "shuffled"])
def test_a_state_is_refused_if_what_it_had_begun_counts_otherwise(after):
    def counted(keep):
        return after(mixed().take(36).filter(keep).counted(workers=0))

    def even(n):
        return n % 2 == 0

    state = stopped(counted(even), 9)
    assert rest(counted(even), state) == list(counted(even))[9:]
    with pytest.raises(ss.UsageError, match="What changed: counted"):
        rest(counted(kept), state)


def test_a_later_phase_may_change_what_is_counted():
    def counted(later):
        return mixed(later=later).take(36).filter(lambda n: n < 200).counted(workers=0)

    state = stopped(counted(None), 12)
    changed = counted({state["mix_position"]: [1, 0, 0]})
    assert len(changed) > len(counted(None))
    assert rest(changed, state) == list(changed)[12:]
