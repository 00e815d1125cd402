"""Random runs with `sharding="local"`, against the one order that a single process reads."""

import json
import random
from collections import Counter
from itertools import islice, zip_longest

import numpy as np
import pytest

import shardstream as ss
from shardstream.order import lanes
from tests.test_sharding import ranks, write_files

pytestmark = pytest.mark.filterwarnings("ignore::shardstream.ShardstreamWarning")

FILES, RECORDS = 20, 40
WORLDS = 1, 2, 3, 3, 4, 4, 5, 5, 7, 12, 40


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbered")
    write_files(folder, FILES, RECORDS)
    return ss.index(folder, folder / "all.manifest", workers=0)


@pytest.fixture
def corpus(manifest, monkeypatch):
    """Numbered records, which are shuffled in lanes."""
    monkeypatch.setattr(lanes, "WINDOW_BYTES", 1000)
    monkeypatch.setattr("shardstream.engine.streams.regrouping.SHUFFLE_BYTES", 1000)
    return ss.open(manifest)


def fails_on_some(row):
    if row["id"] % 7 == 0:
        raise ValueError(row)
    return row


def fifths(ds):
    size = len(ds) // 5
    return {n: ds[n * size : (n + 1) * size].shuffle(seed=n) for n in range(5)}


def phased(ds, random):
    start, equal = random.randrange(1, len(ds)), dict.fromkeys(range(5), 1)
    return ss.mix(fifths(ds), {0: 1, 1: 1}, phases={start: equal}, length=len(ds))


KEEPING_LENGTH = {
    "shuffle": lambda ds, random: ds.shuffle(seed=random.randrange(9)),
    "few lanes": lambda ds, random: ds.shuffle(locality=900),
    "skip": lambda ds, random: ds.skip(random.randrange(70)),
    "shard": lambda ds, random: ds.shard(index=1, count=2),
    "repeat": lambda ds, random: ds.repeat(2),
    "concat": lambda ds, random: ss.concat([ds[:101], ds[101:].shuffle()]),
    "mix": lambda ds, random: ss.mix(list(fifths(ds).values()), [1] * 5, length=len(ds) - 3),
    "phases": phased,
}
"""The stages after which `origins` names one record for each element."""
HIDING_ORIGINS = {
    "zip": lambda ds, random: ss.zip((ds, ds)).map(lambda pair: pair[1]),
    "sliding": lambda ds, random: ds.sliding(3).map(lambda window: {"id": window["id"][1]}),
    "sized": lambda ds, random: ds.flat_map(lambda row: [row] * 2, size=2),
    "replace": lambda ds, random: ds.map(fails_on_some, on_error="replace", max_error_rate=1),
}
OF_STREAMS = {
    "filter": lambda ds, random: ds.filter(lambda row: row["id"] % 5),
    "shuffle": KEEPING_LENGTH["shuffle"],
    "skip": KEEPING_LENGTH["skip"],
    "repeat": KEEPING_LENGTH["repeat"],
    "zip": HIDING_ORIGINS["zip"],
    "batches": lambda ds, random: ds.batch(3).map(dict).unbatch(),
}


def extended(ds, stages, random, most):
    names = random.choices(list(stages), k=random.randint(0, most))
    if "replace" in names:  # Some stages refuse to follow it.
        del names[names.index("replace") + 1 :]
    for name in names:
        ds = stages[name](ds, random)
    return ds, names


def in_one_process(ds, epoch):
    loader = ss.Loader(ds, workers=0)
    loader.set_epoch(epoch)
    return [int(row["id"]) for row in loader]


def real_ids(batch):
    return batch["id"][batch.get("__valid__", ...)].tolist()


@pytest.mark.parametrize("seed", range(16))
def test_each_step_is_the_next_slice_of_the_order_as_the_job_changes(corpus, seed):
    draw = random.Random(seed)
    counted = draw.random() < 0.2
    source = corpus.filter(lambda row: row["id"] % 11).counted(workers=0) if counted else corpus
    ds, names = extended(source, KEEPING_LENGTH | HIDING_ORIGINS, draw, most=3)
    traced = not counted and HIDING_ORIGINS.keys().isdisjoint(names)
    epoch = draw.randrange(3)
    rest, state = in_one_process(ds, epoch), None
    for steps in draw.randrange(4), draw.randrange(4), None:
        world, size, drop_last = (
            draw.choice(WORLDS),
            draw.choice([1, 2, 5, 16]),
            draw.random() < 0.3,
        )
        size = max(size, len(rest) // world // 12) if steps is None else size
        remainder = draw.choice(["drop", "pad", "uneven"])
        sharding = draw.choice(["local", "local", "local", "stride"])
        if steps is not None and len(rest) <= (steps + 2) * world * size:
            continue
        batched = ds.batch(size, drop_last=drop_last and remainder != "pad")
        loaders, shares = ranks(batched, world, sharding, remainder=remainder), []
        for loader in loaders:
            loader.load_state_dict(state) if state else loader.set_epoch(epoch)
            origins = traced and len(rest) >= world * size and loader.origins(loader.step)
            shares.append([real_ids(batch) for batch in islice(loader, steps)])
            if origins and shares[-1]:
                found = [int(path[-13:-9]) * RECORDS + record for path, record in origins]
                assert found == shares[-1][0]
        assert remainder == "uneven" or len(set(map(len, shares))) == 1
        for batches in zip_longest(*shares, fillvalue=[]):
            step, rest = rest[: world * size], rest[world * size :]
            if len(step) < world * size and remainder != "pad" and drop_last:
                full = [len(step[rank::world]) == size for rank in range(world)]
                assert [len(batch) == size for batch in batches] == full
                continue
            if remainder == "drop":
                step = step[: len(step) - len(step) % world]
            assert sorted(n for batch in batches for n in batch) == sorted(step)
        state = json.loads(json.dumps(loaders[0].state_dict()))
    assert len(rest) < (world * size if drop_last else world if remainder == "drop" else 1)


@pytest.mark.parametrize("seed", range(3, 9))
def test_a_stream_gives_each_element_once_as_the_job_changes(corpus, seed):
    draw = random.Random(seed)
    known, names = extended(corpus, KEEPING_LENGTH | HIDING_ORIGINS, draw, most=2)
    ds = OF_STREAMS["filter"](known, draw)
    if draw.random() < 0.4:
        ds = ss.concat(draw.sample([ds, known], 2))
    ds, _ = extended(ds, OF_STREAMS, draw, most=0 if "replace" in names else 2)
    epoch, seen, states = draw.randrange(2), [], None
    for last in False, False, False, True:
        world, size = draw.choice(WORLDS), draw.choice([1, 3, 16])
        steps = None if last else draw.randrange(2 + 300 // (world * size))
        sharding = draw.choice(["local", "local", "stride"])
        loaders = ranks(ds.batch(size), world, sharding, remainder="uneven")
        for loader in loaders:
            loader.load_state_dict(states) if states else loader.set_epoch(epoch)
            seen += [n for batch in islice(loader, steps) for n in real_ids(batch)]
        states = json.loads(json.dumps([loader.state_dict() for loader in loaders]))
        if all(state["epoch"] > epoch for state in states):
            break
    assert Counter(seen) == Counter(in_one_process(ds, epoch))


@pytest.mark.parametrize("world", [3, 40])
def test_short_epochs_of_an_endless_mix_are_counted_and_sought(corpus, world):
    ds = ss.mix(fifths(corpus), dict.fromkeys(range(5), 1))
    order = np.reshape([row["id"] for row in islice(ds, 3 * 4 * 2 * world)], (3, 4, 2 * world))
    loaders = ranks(ds.batch(2), world, steps=4)
    for loader in loaders:
        loader.set_epoch(2)
        loader.seek(1)
    steps = np.hstack([[batch["id"] for batch in loader] for loader in loaders])
    assert np.array_equal(np.sort(steps), np.sort(order[2, 1:]))
    assert loaders[-1].consumed() == Counter((order.ravel() // (len(corpus) // 5)).tolist())


def test_a_phase_in_which_ranks_trade_can_be_added_to_a_stream(corpus):
    def loaders(phases):
        mixed = ss.mix(fifths(corpus), {0: 1, 1: 1}, phases=phases, length=len(corpus))
        ds = mixed.filter(lambda _: True)
        return ds, ranks(ds, 40, remainder="uneven")

    _, before = loaders({})
    seen = [row["id"] for loader in before for row in islice(loader, 3)]
    states = [loader.state_dict() for loader in before]
    start = max(state["mix_position"] for state in states)
    ds, after = loaders({start: dict.fromkeys(range(5), 1)})
    for loader in after:
        loader.load_state_dict(states)
        seen += [row["id"] for row in loader]
    assert Counter(seen) == Counter(in_one_process(ds, 0))
