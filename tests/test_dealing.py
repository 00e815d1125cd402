"""What must hold over all ranks, judged from the elements alone and never from another run."""

import json
from collections import Counter
from itertools import chain, islice, pairwise

import numpy as np
import pytest

import shardstream as ss
from shardstream.order import lanes


def on_every_rank(ds, world, **options):
    return [ss.Loader(ds, workers=0, rank=r, world_size=world, **options) for r in range(world)]


def documents(count):
    """Each is four tokens, which are its number from 1."""
    return ss.from_arrays(np.repeat(np.arange(1, count + 1), 4).reshape(-1, 4))


def kept(number):
    return number % 3


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    """Makes a corpus of one-shard files that is shuffled in lanes, as one past 1 GiB is."""
    monkeypatch.setattr(lanes, "WINDOW_BYTES", 4000)

    def make(name="a", files=256, records=40):
        (tmp_path / name).mkdir()
        for file in range(files):
            rows = (
                {"source": name, "file": file, "id": file * records + n} for n in range(records)
            )
            text = "".join(json.dumps(row) + "\n" for row in rows)
            (tmp_path / name / f"{file:04}.jsonl").write_text(text)
        return ss.open(tmp_path / name)

    return make


PACKED = {
    "shuffle, repeat, pack": lambda ds: ds.shuffle().repeat().pack(64),
    "shuffle, pack, repeat": lambda ds: ds.shuffle().pack(64).repeat(),
    "pack, shuffle, repeat": lambda ds: ds.pack(64).shuffle().repeat(),
}
FILTERED = {
    "shuffle, repeat, filter": lambda ds: ds.shuffle().repeat().filter(kept),
    "filter, shuffle, repeat": lambda ds: ds.filter(kept).shuffle().repeat(),
    "repeat, filter": lambda ds: ds.repeat().filter(kept),
}


@pytest.mark.parametrize("world", [6, 8, 16, 64])
@pytest.mark.parametrize("name", PACKED)
def test_one_pass_of_packed_rows_has_nearly_every_document(name, world):
    count = 3000 * world
    loaders = on_every_rank(PACKED[name](documents(count)).batch(4), world, steps=3000 // 64)
    seen = np.unique([batch["tokens"] for loader in loaders for batch in loader])
    assert np.count_nonzero(seen) >= 0.97 * count


@pytest.mark.parametrize("world", [6, 8, 16, 64])
@pytest.mark.parametrize("name", FILTERED)
def test_one_pass_of_a_filter_has_nearly_every_element(name, world):
    ds = FILTERED[name](ss.from_items(range(4500 * world))).batch(100)
    seen = np.unique([batch for loader in on_every_rank(ds, world, steps=30) for batch in loader])
    assert len(seen) >= 0.97 * 3000 * world


FINITE = {
    "filter": lambda ds: ds.filter(kept),
    "shuffle, filter": lambda ds: ds.shuffle().filter(kept),
    "filter, shuffle": lambda ds: ds.filter(kept).shuffle(),
    "take": lambda ds: ds.filter(kept).take(10**6),
    "generator": lambda ds: ss.from_generator(lambda: filter(kept, range(len(ds)))),
    "concat": lambda ds: ss.concat([ds[n : n + 9].filter(kept) for n in range(0, len(ds), 9)]),
    "with a length": lambda ds: ss.concat(
        [ds[:9].filter(kept), ds[9:][np.arange(9, 1800) % 3 > 0]]
    ),
}


@pytest.mark.parametrize("world", [2, 3, 8])
@pytest.mark.parametrize("name", FINITE)
def test_ranks_get_every_element_once_in_like_shares(name, world):
    ds = FINITE[name](ss.from_items(range(1800)))
    shares = [list(loader) for loader in on_every_rank(ds, world, remainder="uneven")]
    assert sorted(chain(*shares)) == [n for n in range(1800) if n % 3]
    assert min(map(len, shares)) > 0.8 * 1200 / world
    assert all(0.3 < np.mean(np.array(share) % 3 == 1) < 0.7 for share in shares)


def test_a_few_elements_repeat_for_ever_on_many_ranks():
    ds = ss.from_items(range(8)).shuffle().filter(lambda n: n == 3).repeat()
    assert all(list(loader) == [3] * 40 for loader in on_every_rank(ds, 4, steps=40))


def constants(count, filtered=False):
    sources = [ss.from_items([k] * 50).shuffle() for k in range(count)]
    return [source.filter(lambda _: True) for source in sources] if filtered else sources


MIXES = {
    "known": lambda w: ss.mix(constants(len(w)), w),
    "of streams": lambda w: ss.mix(constants(len(w), filtered=True), w),
    "then filter": lambda w: ss.mix(constants(len(w)), w).filter(lambda _: True),
    "then skip": lambda w: ss.mix(constants(len(w)), w).filter(lambda _: True).skip(1),
    "in a stream": lambda w: ss.concat([constants(1, True)[0][:0], ss.mix(constants(len(w)), w)]),
}


@pytest.mark.parametrize(
    ("weights", "world"), [([1, 1], 2), ([3, 1], 4), ([2, 1], 6), ([1] * 4, 8), ([5, 2, 1], 16)]
)
@pytest.mark.parametrize("name", MIXES)
def test_every_rank_has_its_share_of_every_source(name, weights, world):
    for loader in on_every_rank(MIXES[name](weights).batch(100), world, steps=8):
        shares = np.bincount(np.concatenate(list(loader)), minlength=len(weights)) / 800
        np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.05)


@pytest.mark.parametrize("world", [2, 6, 128, 192])
@pytest.mark.parametrize("nested", [False, True])
def test_every_rank_has_its_share_of_a_laned_mix(sharded, world, nested):
    large = sharded(files=64).select("id").shuffle().map(lambda _: 0)
    one, two = constants(3)[1:]
    mixed = ss.mix([large, ss.mix([one, two], [1, 1])], [1, 2])
    mixed = mixed if nested else ss.mix([large, one, two], [1, 1, 1])
    for rank in 0, 1, world - 1:
        loader = ss.Loader(mixed.batch(600), workers=0, rank=rank, world_size=world, steps=1)
        np.testing.assert_allclose(np.bincount(next(iter(loader))) / 600, [1 / 3] * 3, atol=0.07)


@pytest.mark.parametrize(("world", "size"), [(2, 3), (4, 1), (7, 5)])
def test_a_step_of_a_mix_holds_the_same_elements_on_any_ranks(world, size):
    # With equal weights the sources take turns, the second first.
    mixed = ss.mix([ss.from_items(range(1, 999, 2)), ss.from_items(range(0, 999, 2))], [1, 1])
    steps = zip(*on_every_rank(mixed.batch(size), world, steps=20), strict=True)
    for step, batches in enumerate(steps):
        first = step * size * world
        assert sorted(np.concatenate(batches)) == list(range(first, first + size * world))


@pytest.mark.parametrize("files", [(70, 30), (64, 1), (33, 5, 21, 2)])
def test_a_laned_mix_as_long_as_its_sources_gives_each_record_once(sharded, files):
    sources = [sharded(str(k), count, 37).shuffle(seed=k) for k, count in enumerate(files)]
    mixed = ss.mix(sources, files, length=37 * sum(files))
    due = [(str(k), n) for k, count in enumerate(files) for n in range(37 * count)]
    for epoch in 0, 1:
        loaders = on_every_rank(mixed, 3, remainder="uneven")
        for loader in loaders:
            loader.set_epoch(epoch)
        assert sorted((row["source"], row["id"]) for row in chain(*loaders)) == due


LOCAL = {
    "with a length": lambda ds: ds.shuffle(),
    "filter": lambda ds: ds.shuffle().filter(lambda row: row["id"] % 3),
    "repeat, filter": lambda ds: ds.shuffle().repeat(1).filter(lambda row: row["id"] % 3),
    "filter, shuffle": lambda ds: ds.filter(lambda row: row["id"] % 3).shuffle(),
    "mix": lambda ds: ss.mix([ds[:5120].shuffle(), ds[5120:].shuffle()], [1, 1], length=10240),
    "mix, filter": lambda ds: LOCAL["mix"](ds).filter(lambda row: row["id"] % 3),
}


@pytest.mark.parametrize("name", LOCAL)
def test_ranks_read_shards_of_their_own(sharded, name):
    loaders = on_every_rank(LOCAL[name](sharded()), 8, remainder="uneven")
    readers = Counter(file for loader in loaders for file in {row["file"] for row in loader})
    assert len(readers) == 256
    assert np.mean(list(readers.values())) < 1.6


@pytest.mark.parametrize("streamed", [False, True])
def test_ranks_draw_different_random_numbers(streamed):
    ds = ss.from_items([0] * 600).filter(lambda _: True)
    ds = (ds.repeat(2) if streamed else ds).random_map(lambda _, rng: rng.random())
    draws = in_stages(ds, [(3, 50), (2, 30), (4, None)], remainder="uneven")
    assert len(set(draws)) == len(draws) == 600 * (1 + streamed)


def test_ranks_shuffle_their_windows_differently():
    ds = ss.from_generator(lambda: range(400)).shuffle()
    orders = [np.argsort(list(loader)) for loader in on_every_rank(ds, 4, remainder="uneven")]
    assert all(np.mean(one == other) < 0.1 for one, other in pairwise(orders))


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("order", ["repeat", "filter, repeat", "repeat, skip", "repeat, concat"])
def test_a_batch_by_length_holds_no_element_twice(order, world):
    ds = ss.from_items([{"id": n, "ids": [1] * (1 + n)} for n in range(120)]).shuffle()
    ds = (ds.filter(bool) if "filter" in order else ds).repeat()
    ds = ds.skip(7) if "skip" in order else ss.concat([ds]) if "concat" in order else ds
    for loader in on_every_rank(ds.bucket_batch("ids", size=8, chunk=500), world, steps=60):
        assert all(len(set(batch["id"].tolist())) == len(batch["id"]) for batch in loader)


def in_stages(ds, stages, **options):
    """The elements of a run that stops after so many steps on each number of ranks in turn."""
    elements, states = [], None
    for world, steps in stages:
        loaders = on_every_rank(ds, world, **options)
        for loader in loaders:
            if states:
                loader.load_state_dict(states[::-1])
            elements += islice(loader, steps)
        states = json.loads(json.dumps([loader.state_dict() for loader in loaders]))
    return elements


STREAMS = {
    "pack": lambda ds: ds.shuffle().pack(10, chunk=64),
    "pack to fit": lambda ds: ds.shuffle().pack(10, strategy="fit", chunk=64),
    "filter, shuffle, pack": lambda ds: ds.filter(len).shuffle().pack(10, chunk=64),
    "pack, shuffle": lambda ds: ds.pack(10, chunk=64).shuffle(),
    "concat, pack": lambda ds: ss.concat([ds[:500].filter(len), ds[500:]]).pack(10, chunk=64),
    "bucket_batch": lambda ds: ds.map(lambda x: {"tokens": x}).bucket_batch(size=2, chunk=64),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_on_4_then_3_then_5_ranks_gives_every_token_once(name):
    ds = STREAMS[name](documents(2000))
    ds = ds if name == "bucket_batch" else ds.batch(3)
    batches = in_stages(ds, [(4, 23), (3, 4), (5, None)], remainder="uneven")
    tokens = np.concatenate([batch["tokens"].ravel() for batch in batches])
    assert np.bincount(tokens)[1:].tolist() == [4] * 2000


@pytest.mark.parametrize("packed", [False, True])
def test_an_endless_mix_on_other_ranks_keeps_its_shares_and_repeats_nothing(packed):
    sources = [ss.from_items(range(k, 10**6, 2)).filter(lambda n: n % 7 < 5) for k in (2, 1)]
    ds = ss.mix(sources, [3, 1])
    ds = ds.map(lambda n: [n]).pack(2, chunk=50).map(lambda row: row["tokens"]) if packed else ds
    seen = np.ravel(in_stages(ds.batch(5), [(4, 31), (3, 7), (5, 2), (2, 4000)]))
    assert len(set(seen.tolist())) == len(seen)
    assert np.mean(seen % 2) == pytest.approx(0.25, abs=0.01)
    assert set(seen.tolist()) >= {n for n in range(1, 9000) if n % 7 < 5}


def test_a_mix_of_streams_keeps_its_length_on_other_ranks():
    ds = ss.mix([ss.from_items(range(k, 9999, 2)).filter(bool) for k in (0, 1)], [1, 1], length=500)
    seen = in_stages(ds, [(4, 31), (3, 7), (5, None)], remainder="uneven")
    assert len(set(seen)) == len(seen) == 500


def test_ranks_in_different_passes_go_on_with_each_pass_whole():
    ds = ss.from_items(range(60)).shuffle().filter(kept).repeat(5)
    loaders = on_every_rank(ds, 3, remainder="uneven")
    seen = [
        n for loader, count in zip(loaders, [2, 20, 45], strict=True) for n in islice(loader, count)
    ]
    states = [loader.state_dict() for loader in loaders]
    for loader in on_every_rank(ds, 2, remainder="uneven"):
        loader.load_state_dict(states)
        seen += loader
    assert Counter(seen) == dict.fromkeys(filter(kept, range(60)), 5)


def test_new_ranks_share_what_one_rank_had_left():
    ds = ss.from_items(range(900)).filter(kept).shuffle()
    first = ss.Loader(ds, workers=0)
    next(iter(first))
    for loader in on_every_rank(ds, 4, remainder="uneven"):
        loader.load_state_dict([first.state_dict()])
        assert len(list(loader)) in (149, 150)


def test_states_after_a_seek_resume_on_other_ranks_and_workers():
    ds = ss.from_items(range(900)).filter(kept)
    loaders = on_every_rank(ds.batch(10), 3, remainder="uneven")
    seen = [batch for loader in loaders for batch in islice(loader, 4)]
    for loader in loaders:
        loader.seek(4)
    states = [loader.state_dict() for loader in loaders]
    for rank in range(2):
        options = {"rank": rank, "world_size": 2, "remainder": "uneven"}
        with ss.Loader(ds.batch(7), workers=2, **options) as loader:
            loader.load_state_dict(states)
            seen += loader
    assert sorted(np.concatenate(seen)) == [n for n in range(900) if n % 3]


def test_one_ranks_state_after_resharding_goes_on_exactly():
    ds = documents(900).shuffle().repeat().pack(10, chunk=64).batch(2)
    old = on_every_rank(ds, 4, steps=9)
    assert all(len(list(loader)) == 9 for loader in old)
    whole, stopped, resumed = (ss.Loader(ds, rank=1, world_size=3, steps=9) for _ in range(3))
    for loader in whole, stopped:
        loader.load_state_dict([loader.state_dict() for loader in old])
    head = list(islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    assert (resumed.epoch, resumed.step) == (1, 2)
    np.testing.assert_equal([*head, *resumed, *resumed], [*whole, *whole])


def test_ranks_are_found_when_the_iteration_begins(monkeypatch):
    ds = ss.from_items(range(90)).filter(kept)
    old = on_every_rank(ds, 2, remainder="uneven")
    seen = [next(iter(loader)) for loader in old]
    new = [ss.Loader(ds, workers=0, remainder="uneven") for _ in range(3)]
    for loader in new:
        loader.load_state_dict([loader.state_dict() for loader in old])
        assert loader.step == 1
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank, loader in enumerate(new):
        monkeypatch.setenv("RANK", str(rank))
        seen += loader
    assert sorted(seen) == [n for n in range(90) if n % 3]


def test_all_states_of_a_known_length_resume_its_uneven_last_step():
    loaders = on_every_rank(ss.from_items(range(7)), 3, remainder="uneven")
    assert [list(islice(loader, 2)) for loader in loaders] == [[0, 3], [1, 4], [2, 5]]
    states = [loader.state_dict() for loader in loaders]
    loader = ss.Loader(ss.from_items(range(7)), workers=0)
    loader.load_state_dict(states[::-1])
    assert list(loader) == [6]


def test_lists_of_states_that_do_not_fit_are_refused():
    ds = ss.from_items(range(90)).filter(kept)

    def states(ds, world, steps=1, epoch=0):
        loaders = on_every_rank(ds, world, remainder="uneven")
        for loader in loaders:
            loader.set_epoch(epoch)
            list(islice(loader, steps))
        return [loader.state_dict() for loader in loaders]

    for given, message in [
        ([], "empty"),
        (states(ds, 3)[:2], "rank 2 of 3 is missing"),
        (states(ds, 2) + states(ds, 2, steps=2), "two different states of rank 0"),
        ([states(ds, 2)[0], states(ds, 3)[1]], "different runs"),
        ([states(ds, 2)[0], states(ds, 2, epoch=1)[1]], "different steps"),
        (states(ds.shuffle(), 2), "another corpus, seed or order"),
        (states(ds, 2)[1], "list of all ranks' states"),
    ]:
        with pytest.raises(ss.UsageError, match=message):
            ss.Loader(ds, rank=0, world_size=1).load_state_dict(given)


@pytest.mark.parametrize("world", [8, 39, 64])
def test_a_rare_stream_gets_its_share_over_many_ranks(world):
    mixed = ss.mix(constants(2, filtered=True), [99, 1], length=2000)
    assert 15 <= sum(chain(*on_every_rank(mixed, world, remainder="uneven"))) <= 25


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("move", ["seek", "set_epoch"])
def test_moving_on_after_a_change_of_ranks_repeats_nothing(streamed, move):
    ds = ss.from_items(range(10**5))
    ds = (ds.filter(kept) if streamed else ds).repeat().batch(4)
    old = on_every_rank(ds, 4, steps=10)
    seen = [batch for loader in old for _ in range(3) for batch in loader]
    seen += [batch for loader in old for batch in islice(loader, 2)]
    new = on_every_rank(ds, 2, steps=10)
    for loader in new:
        loader.load_state_dict([loader.state_dict() for loader in old])
        loader.seek(loader.step + 1) if move == "seek" else loader.set_epoch(4)
    for loader in on_every_rank(ds, 3, steps=10):
        loader.load_state_dict([loader.state_dict() for loader in new])
        seen += [batch for _ in range(3) for batch in loader]
    assert len(np.unique(seen)) == np.size(seen)


def test_an_endless_stream_cannot_go_back_past_a_change_of_ranks():
    ds = ss.from_items(range(900)).filter(kept).repeat()
    old = on_every_rank(ds, 2, steps=10)
    assert all(len(list(islice(loader, 3))) == 3 for loader in old)
    first, second = (ss.Loader(ds, workers=0, steps=10) for _ in range(2))
    first.load_state_dict([loader.state_dict() for loader in old])
    second.load_state_dict(first.state_dict())
    with pytest.raises(ss.UsageError, match="Cannot go back"):
        second.seek(0)


@pytest.mark.parametrize("stages", [[(4, 8), (2, 10), (2, 5)], [(2, 3), (7, 10), (3, 4), (1, 9)]])
def test_an_endless_known_length_on_other_ranks_mid_epoch_skips_and_repeats_nothing(stages):
    batches = in_stages(ss.from_items(range(10**4)).repeat().batch(4), stages, steps=10)
    assert sorted(np.ravel(batches)) == list(range(4 * len(batches)))
