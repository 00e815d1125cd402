"""A stopped run takes new weights and sources, and no source repeats or skips an element.

An element is a number that says its source and its place in it, so every count is made by hand.
"""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import shardstream as ss

pytestmark = pytest.mark.filterwarnings("ignore:.*and never the others")

SIZE, LENGTH = 2000, 900
NAMES = "new", "web", "code", "math", "last"
FIRST = {"web": 3, "code": 1}


def numbers(name):
    return ss.from_arrays(np.arange(SIZE) + SIZE * NAMES.index(name) + 1)


def name_of(number):
    return NAMES[(number - 1) // SIZE]


def by_hand(elements, names):
    return dict.fromkeys(names, 0) | Counter(map(name_of, elements))


def loaders_of(ds, world, states=None, **options):
    options = {"workers": 0, "remainder": "uneven", "world_size": world} | options
    loaders = [ss.Loader(ds, rank=rank, **options) for rank in range(world)]
    for loader in loaders if states else ():
        loader.load_state_dict(json.loads(json.dumps(states)))
    return loaders


def stopped(ds, count, **options):
    loader = ss.Loader(ds, workers=0, **options)
    list(islice(loader, count))
    return loader


def mix(phases=None, weights=FIRST, source=numbers, **options):
    return ss.mix({name: source(name) for name in NAMES}, weights, phases=phases, **options)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name in NAMES:
        (folder / f"{name}.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in numbers(name)))
        ss.index(folder / f"{name}.jsonl", folder / f"{name}.manifest", workers=0)
    return folder


def packed(ds):
    """Documents of one token, so that a row holds whole ones. Chunks end within a row."""
    rows = ds.map(lambda n: [int(n)]).pack(3, chunk=20)
    return rows.map(lambda row: row["tokens"])


AFTER = {
    "nothing": lambda ds: ds,
    "pack": packed,
    "pack, counted": lambda ds: packed(ds).counted(workers=0),
    "filter": lambda ds: ds.filter(lambda n: True),
    "flat_map, pack": lambda ds: packed(ds.flat_map(lambda n: [n], size=1)),
}


@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("kind", ["known", "laned", "laned later", "streams"])
@settings(max_examples=3, phases=[Phase.generate])
@given(data=st.data())
def test_runs_that_are_stopped_and_changed_again_and_again(files, kind, after, data):
    if (kind, after) == ("streams", "pack, counted"):
        after = "pack"
    laned = {"laned": ["web"], "laned later": ["math", "new"]}.get(kind, [])

    def source(name):
        if name not in laned:
            return numbers(name).filter(lambda n: n % 5) if kind == "streams" else numbers(name)
        records = ss.open(files / f"{name}.manifest").shuffle(reshuffle=False)
        return records.map_batches(lambda batch: batch["n"])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardstream.order.lanes.WINDOW_BYTES", 5000)
        sources = {name: source(name) for name in NAMES}
        orders = {name: list(map(int, islice(ds, LENGTH))) for name, ds in sources.items()}
        got, states, phases = [], None, {}
        for leg, joining in enumerate(["math", "new", None]):
            known = {n: sources[n] for n in NAMES if any(n in w for w in [FIRST, *phases.values()])}
            # This phase is planned, and is taken back before the run gets there.
            plan = {LENGTH - 1: {"last": 1}} if joining else {}
            given_sources = known | {"last": sources["last"]}
            mixed = ss.mix(given_sources, FIRST, phases=phases | plan, length=LENGTH)
            ds = AFTER[after](mixed).batch(data.draw(st.integers(1, 4)))
            loaders = loaders_of(ds, data.draw(st.sampled_from([2, 3, 1, 4])), states)
            exact = kind != "streams" and after in ("nothing", "pack, counted")
            steps = data.draw(st.integers(1, 6))
            for loader in loaders:
                ahead = 0 if exact else data.draw(st.integers(0, 3))
                for batch in islice(loader, steps + ahead if joining else None):
                    got += [n for n in batch.ravel().tolist() if n]
            counts = [Counter(loader.consumed()) for loader in loaders]
            consumed = counts[0] if exact else sum(counts, Counter())
            if after == "nothing" if joining else kind != "streams":
                assert +consumed == Counter(map(name_of, got))
            states = [loader.state_dict() for loader in loaders]
            if joining:
                position = max(state["mix_position"] for state in states)
                assert position >= len(got)
                start = position + data.draw(st.sampled_from([0, 1, 70]))
                phases = {at: weights for at, weights in phases.items() if at < position}
                phases[start] = {"web": 1, "code": 1 + leg, "math": 2} | {joining: 2}

    assert mixed._stage.phases[-1].interleave.lanes == (64 if laned else 1)
    assert len(got) == len(set(got)) == LENGTH
    for name, count in by_hand(got, NAMES).items():
        # The ranks of a stream each go through their own share, so they end a little apart.
        due = orders[name][: max(count - 60, 0) if kind == "streams" else count]
        assert set(due) <= set(got), name
    assert by_hand(got, NAMES)["new"] > 0 == by_hand(got, NAMES)["last"]


def test_each_phase_has_its_proportions_and_each_source_its_order():
    ds = mix({400: {"web": 5, "code": 3, "math": 2}, 900: {"code": 1}}, length=1000)
    got = list(ds)
    assert Counter(map(name_of, got[:400])) == {"web": 300, "code": 100}
    assert Counter(map(name_of, got[400:900])) == {"web": 250, "code": 150, "math": 100}
    assert Counter(map(name_of, got[900:])) == {"code": 100}
    for name, count in Counter(map(name_of, got)).items():
        assert [n for n in got if name_of(n) == name] == list(numbers(name).take(count))
    assert list(ds[::-7]) == got[::-7]
    with ss.Loader(ds.batch(100), workers=2) as loader:
        assert np.concatenate(list(loader)).tolist() == got


def test_names_and_phases_leave_the_order_of_a_list_as_it_was():
    listed = ss.mix([numbers("web"), numbers("code")], [3, 1], length=100)
    assert list(mix({60: {"math": 1}}, length=100))[:60] == list(listed)[:60]


@pytest.mark.parametrize("stream", [False, True])
def test_a_state_depends_only_on_what_lies_before_it(stream):
    def source(name):
        return numbers(name).filter(bool) if stream else numbers(name)

    begun = {10: {"web": 1, "math": 1}}
    one, other = (mix(begun | more, source=source).batch(8) for more in ({}, {40: {"new": 1}}))
    assert stopped(one, 5).state_dict() == stopped(other, 5).state_dict()
    assert stopped(one, 5).state_dict()["mix_position"] == 40


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ({10: {"math": 1}, 39: {"new": 1}}, "phase at 39 would rewrite the past"),
        ({}, "phase at 10 is missing"),
        ({10: {"math": 2}}, r"phase at 10 has changed.*the weights of `math` \(1, now 2\)"),
        ({10: {"new": 1}}, "phase at 10 has changed.*in `new`, the contents"),
    ],
)
def test_a_phase_that_would_rewrite_the_past_is_refused(phases, message):
    state = stopped(mix({10: {"math": 1}}).batch(8), 5).state_dict()
    loader = ss.Loader(mix(phases).batch(8), workers=0)
    with pytest.raises(ss.UsageError, match=f"{message}.*earliest position .* is 40"):
        loader.load_state_dict(state)


def test_the_earliest_position_is_that_of_the_rank_that_is_furthest():
    loaders = loaders_of(packed(mix()), 2)
    for loader, rows in zip(loaders, [1, 8], strict=True):  # A chunk of 20 gives 7 rows.
        list(islice(loader, rows))
    states = [loader.state_dict() for loader in loaders]
    assert [state["mix_position"] for state in states] == [40, 80]
    with pytest.raises(ss.UsageError, match=r"earliest position .* is 80"):
        loaders_of(packed(mix({79: {"new": 1}})), 3, states)


@pytest.mark.parametrize(
    "after", [lambda ds: ds.shuffle(), lambda ds: ds.filter(bool).shuffle(), lambda ds: ds[::-1]]
)
def test_a_mix_that_is_read_all_over_takes_no_phase_within_an_epoch(after):
    state = stopped(after(mix(length=100)), 1).state_dict()
    with pytest.raises(ss.UsageError, match="begun all of the mix"):
        ss.Loader(after(mix({99: {"new": 1}}, length=100))).load_state_dict(state)


def test_a_rank_that_has_ended_its_epoch_has_begun_every_phase():
    planned = {90: {"math": 1}}
    loaders = loaders_of(packed(mix(planned, length=100)), 2)
    list(loaders[0]), next(iter(loaders[1]))
    states = [loader.state_dict() for loader in loaders]
    assert loaders_of(packed(mix(planned, length=100)), 3, states)[0].epoch == 0
    with pytest.raises(ss.UsageError, match="begun all of the mix"):
        loaders_of(packed(mix({90: {"new": 1}}, length=100)), 3, states)


def test_chunks_that_were_begun_are_dealt_alike_when_a_laned_source_joins(files, monkeypatch):
    monkeypatch.setattr("shardstream.order.lanes.WINDOW_BYTES", 5000)
    large = ss.open(files / "new.manifest").shuffle().map(lambda record: record["n"])
    sources = {"web": numbers("web"), "code": numbers("code"), "new": large}
    loaders = loaders_of(packed(ss.mix(sources, FIRST)), 2)
    got = [*islice(loaders[0], 1), *islice(loaders[1], 5)]
    changed = packed(ss.mix(sources, FIRST, phases={40: {"new": 1}}))
    resumed = loaders_of(changed, 2, [loader.state_dict() for loader in loaders])
    got += [*islice(resumed[0], 6), *islice(resumed[1], 2)]  # A chunk of 20 gives 7 rows.
    assert sorted(n for row in got for n in row if n) == sorted(mix().take(40))


def test_ranks_keep_to_their_own_lanes_of_a_large_source_that_joins(files, monkeypatch):
    monkeypatch.setattr("shardstream.order.lanes.WINDOW_BYTES", 5000)
    large = ss.open(files / "new.manifest").shuffle().map(lambda record: record["n"])
    ds = ss.mix([numbers("web"), large], [1, 0], phases={37: [1, 1]})
    own = [n for n in islice(loaders_of(ds, 4)[1], 200) if name_of(n) == "new"]
    places = {number: place for place, number in enumerate(large)}
    assert len(own) > 80
    assert len({places[number] % 4 for number in own}) == 1


def test_the_end_of_an_epoch_takes_a_phase_at_0():
    state = stopped(mix(length=8), None).state_dict()
    loader = ss.Loader(mix({state["mix_position"]: {"math": 1}}, length=8), workers=0)
    loader.load_state_dict(state)
    assert list(loader) == list(numbers("math").take(8))


def test_a_stream_cannot_join_a_mix_with_a_length():
    state = stopped(packed(mix()), 1).state_dict()
    sources = {"web": numbers("web"), "code": numbers("code"), "new": numbers("new").filter(bool)}
    with pytest.raises(ss.UsageError, match=r"counted\(\)"):
        ss.Loader(packed(ss.mix(sources, FIRST, phases={50: {"new": 1}}))).load_state_dict(state)


def test_a_new_source_changes_neither_the_chunks_nor_the_draws_before_it():
    def pipeline(**more):
        sources = {"web": numbers("web"), **more}
        mixed = ss.mix(sources, {"web": 1}, phases={5000: more and {"wide": 1}} if more else None)
        return mixed.random_map(lambda n, rng: (n, rng.random())).filter(lambda e: e[1] < 0.5)

    wide = ss.from_arrays(np.zeros((2, 1 << 16))).random_map(lambda x, rng: 0)
    resumed = ss.Loader(pipeline(wide=wide), workers=0)
    resumed.load_state_dict(stopped(pipeline(), 600).state_dict())
    assert list(islice(resumed, 50)) == list(islice(pipeline(), 600, 650))


def test_a_state_just_after_seek_in_a_stream_takes_phases_too():
    def stream(start):
        return mix({start: {"new": 1}}, source=lambda name: numbers(name).filter(bool))

    loader = ss.Loader(mix(source=lambda name: numbers(name).filter(bool)), workers=0)
    loader.seek(5)
    resumed = ss.Loader(stream(6), workers=0)
    resumed.load_state_dict(loader.state_dict())
    assert list(islice(resumed, 2)) == [mix()[5], numbers("new")[0]]
    with pytest.raises(ss.UsageError, match=r"earliest position .* is 5"):
        ss.Loader(stream(4)).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("name", ["known", "streams", "packed"])
def test_a_run_from_a_state_of_version_1_takes_phases(name):
    """The golden file has a state of the released version, and the elements that it had given."""
    golden = json.loads((Path(__file__).parent / "golden/mixes/states-1.json").read_text())[name]

    def source(of):
        return numbers(of).filter(bool) if name == "streams" else numbers(of)

    def pipeline(start):
        mixed = mix({start: {"web": 1, "new": 1}}, source=source, length=200)
        return (packed(mixed) if name == "packed" else mixed).batch(4)

    loader = ss.Loader(pipeline(20), workers=0)
    loader.load_state_dict(golden["state"])
    got = golden["given"] + [n for batch in loader for n in batch.ravel().tolist() if n]
    assert by_hand(got, NAMES) == by_hand([], NAMES) | {"web": 105, "code": 5, "new": 90}
    assert [n for n in got if name_of(n) == "web"] == list(numbers("web").take(105))
    with pytest.raises(ss.UsageError, match="would rewrite the past"):
        ss.Loader(pipeline(3)).load_state_dict(golden["state"])


@pytest.mark.parametrize(
    "after",
    [
        lambda ds: ds,
        lambda ds: ds.shuffle(),
        lambda ds: ds.skip(7),
        lambda ds: ds[3::4],
        lambda ds: ds.repeat(3),
        lambda ds: ss.concat([ds.take(9), ds]),
        lambda ds: ss.zip((ds, ds)).map(lambda pair: pair[0]),
        lambda ds: ds.batch(5).unbatch(size=5),
    ],
)
def test_consumed_equals_a_count_by_hand_over_epochs(after):
    loader, got = ss.Loader(after(mix({30: {"math": 1, "web": 1}}, length=100)), workers=0), []
    assert loader.consumed() == by_hand([], NAMES)
    for _ in range(2):
        for number in loader:
            got.append(number)
            if len(got) % 5 == 0:
                assert loader.consumed() == by_hand(got, NAMES)


@pytest.mark.parametrize("length", [None, 40])
def test_consumed_of_a_stream_is_the_ranks_own(length):
    mixed = mix(
        {30: {"math": 1, "web": 2}}, source=lambda n: numbers(n).filter(bool), length=length
    )
    for loader in loaders_of((mixed.repeat(2) if length else mixed).batch(3), 3, steps=20):
        got = []
        for batch in islice(loader, 8 if length else None):
            got += batch.tolist()
            assert loader.consumed() == by_hand(got, NAMES)


def test_consumed_numbers_a_list_and_needs_a_mix():
    listed = ss.mix([numbers("web"), ss.from_items([]), numbers("code")], [1, 0, 1])
    assert stopped(listed, 10, steps=4).consumed() == {0: 2, 1: 0, 2: 2}
    with pytest.raises(ss.UsageError, match="has none"):
        ss.Loader(numbers("web")).consumed()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"wbe": 1}}, "'wbe', which is not among"),
        ({"phases": {5: {"web": 0}}}, "The phase at 5 needs a weight"),
        ({"phases": {5: [1, 2]}}, "each of its 5 datasets"),
        ({"phases": {-1: FIRST}}, "position of a phase"),
        ({"phases": {0.5: FIRST}}, "position of a phase"),
        ({"phases": [FIRST]}, "phases takes a dict"),
        ({"phases": {10: FIRST}, "length": 10}, "would never begin"),
    ],
)
def test_bad_weights_and_phases_are_refused(options, message):
    with pytest.raises(ss.UsageError, match=message):
        mix(**options)


def test_describe_shows_a_small_source_that_is_repeated():
    sources = {
        "web": numbers("web").shuffle(),
        "tiny": ss.from_items(range(5)),
        "new": numbers("new"),
    }
    ds = ss.mix(sources, {"web": 1}, phases={600: {"web": 1, "tiny": 1}}, length=1000).batch(8)
    lines = [line.split() for line in ds.describe().splitlines()]
    assert ["shuffle(seed=0)", "2,000"] in lines
    assert ["batch(8)", "125"] in lines
    assert lines[-3:] == [
        ["web", "100%", "50%", "800", "0.40"],
        ["tiny", "0%", "50%", "200", "40.00"],
        ["new", "0%", "0%", "0", "0.00"],
    ]
    assert mix().filter(bool).describe().splitlines()[6].split() == ["filter(bool)", "endless"]
