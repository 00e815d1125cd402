"""`sharding="local"`: the same steps as by stride, from fewer shards."""

import gzip
import json
import re
import warnings
from collections import Counter
from itertools import chain, islice, zip_longest

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardstream as ss
from benchmarks.checks import locality
from shardstream.order import lanes
from tests import test_contract, test_contract_phases
from tests.support.model import bag
from tests.support.plain import plain
from tests.support.servers import web  # noqa: F401

FILES, RECORDS = 641, 48
SHARDINGS = st.sampled_from(["local", "stride"])


def ranks(ds, world, sharding="local", **options):
    options |= {"workers": 0, "world_size": world, "sharding": sharding}
    return [ss.Loader(ds, rank=rank, **options) for rank in range(world)]


def write_files(folder, files, records):
    for file in range(files):
        rows = "".join(f'{{"id": {file * records + n}}}\n' for n in range(records))
        (folder / f"{file:04}.jsonl.gz").write_bytes(gzip.compress(rows.encode()))


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    """The same numbered records in one-shard files: compressed, and plain."""
    packed, unpacked = tmp_path_factory.mktemp("packed"), tmp_path_factory.mktemp("plain")
    write_files(packed, FILES, RECORDS)
    for path in packed.iterdir():
        (unpacked / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    return [ss.index(folder, folder / "all.manifest", workers=0) for folder in (packed, unpacked)]


@pytest.fixture
def small_window(monkeypatch):
    """Has a few kilobytes shuffled in lanes, as more than 1 GiB is."""
    monkeypatch.setattr(lanes, "WINDOW_BYTES", 4000)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)


@pytest.fixture
def corpus(manifests, small_window):
    return ss.open(manifests[1])


@pytest.fixture
def compressed(manifests, small_window):
    return ss.open(manifests[0])


def kept(row):
    return row["id"] % 3


def halves(ds):
    return ds[: len(ds) // 2].shuffle(seed=1), ds[len(ds) // 2 :].shuffle(seed=2)


def joining(ds):
    """A mix with no lanes, until a large source joins it."""
    small = ss.from_items([{"id": -1 - n} for n in range(50)])
    return ss.mix([small, ds.shuffle()], [1, 0], length=len(ds), phases={101: [1, 3]})


def ids(batches):
    return [n for batch in batches if batch is not None for n in np.ravel(batch["id"]).tolist()]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """23 GiB in shards of 4 MiB, which is shuffled with the real windows."""
    return locality.synthetic(tmp_path_factory.mktemp("large"), shards=6001, records=64)


@pytest.mark.parametrize("world", [7, 24, 96, 200, 256, 1000, 1024])
def test_few_ranks_and_machines_read_each_shard_of_a_large_corpus(large, world):
    on_ranks, on_machines = locality.readers(large.shuffle().batch(3), 64, world, "local")
    assert world > 24 or on_ranks <= 1.6
    assert on_machines <= (1.6 if world <= 256 else 3)


@pytest.mark.parametrize("sharding", ["stride", "local"])
@pytest.mark.filterwarnings("ignore:Each shard")
def test_a_server_sees_what_the_simulation_says(web, small_window, tmp_path, monkeypatch, sharding):  # noqa: F811
    write_files(web.folder, 150, RECORDS)
    ss.index(f"{web.url}/", tmp_path / "site.manifest", workers=0)
    web.requests.clear()
    seen = []
    for rank in range(24):
        monkeypatch.setenv("SHARDSTREAM_CACHE", str(tmp_path / f"machine-{rank // 8}"))
        ds = ss.open(tmp_path / "site.manifest").shuffle().batch(8)
        with ss.Loader(ds, workers=0, rank=rank, world_size=24, sharding=sharding) as loader:
            seen += ids(loader)
    assert sorted(seen) == list(range(150 * RECORDS))
    # A rank that finds a file in the cache asks for one byte, to see that it has not changed.
    fetched = sum(span != "bytes=0-0" for _, _, span in web.requests) / 150
    assert fetched == pytest.approx(locality.readers(ds, RECORDS, 24, sharding)[1])
    assert fetched <= 1.6 if sharding == "local" else fetched == 3


KNOWN = {
    "shuffle": lambda ds: ds.shuffle(),
    "split": lambda ds: ds.train_test_split(0.1)[0].shuffle(),
    "repeat": lambda ds: ds[1:].shuffle().repeat(2).take(len(ds) - 1),
    "mix": lambda ds: ss.mix(halves(ds), [1, 1], length=len(ds)),
    "phases": lambda ds: ss.mix(halves(ds), [1, 3], length=len(ds), phases={9001: [3, 1]}),
    "joining": joining,
    "in order": lambda ds: ds,
}
STREAMS = {
    "shuffle, filter": lambda ds: ds.shuffle().filter(kept),
    "mix, filter": lambda ds: KNOWN["mix"](ds).filter(kept),
    "mix of streams": lambda ds: ss.mix([h.filter(kept) for h in halves(ds)], [1, 1], length=20000),
    "filter, shuffle": lambda ds: ds.filter(kept).shuffle(),
    "filter": lambda ds: ds.filter(kept),
}


@pytest.mark.parametrize("name", KNOWN | STREAMS)
def test_seven_ranks_read_shards_of_their_own(corpus, name):
    loaders = ranks((KNOWN | STREAMS)[name](corpus).batch(240), 7, remainder="uneven")
    files = [{n // RECORDS for n in ids(loader) if n >= 0} for loader in loaders]
    assert sum(map(len, files)) / len(set().union(*files)) <= 1.6


def test_a_rank_keeps_its_lanes_in_each_pass_of_a_stream(corpus):
    """Else the ranks of a machine would move on into the next machine's lanes."""
    ds = corpus[:3200].shuffle()
    order = np.reshape(ids(ds.repeat(2)), (2, -1))
    share = np.reshape(ids(ranks(ds.filter(len).repeat(2), 32, remainder="uneven")[5]), (2, -1))
    first, second = (set(np.argsort(order[n])[share[n]] % 64) for n in range(2))
    assert first == second
    assert len(first) == 2


@settings(max_examples=60)
@given(data=st.data())
def test_a_step_holds_the_same_elements_as_by_stride(manifests, data):
    def draw(*values):
        return data.draw(st.sampled_from(values))

    def number(low, high):
        return data.draw(st.integers(low, high))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lanes, "WINDOW_BYTES", 4000)
        ds = KNOWN[draw(*KNOWN)](ss.open(manifests[1])).take(number(1, 400))
        ds = ds.random_map(lambda row, rng: {"id": row["id"], "draw": rng.random()})
        ds = ds.batch(number(1, 9), drop_last=draw(False, True))
        world, remainder = draw(2, 3, 6, 7, 12), draw("drop", "pad", "uneven")
        with warnings.catch_warnings(action="ignore"):  # An epoch may have no steps.
            stride, local = (
                [list(loader) for loader in ranks(ds, world, sharding, remainder=remainder)]
                for sharding in ("stride", "local")
            )

    def steps(shares):
        return [
            sorted(
                row
                for batch in filter(None, batches)
                for row in zip(*(column.tolist() for column in batch.values()), strict=True)
            )
            for batches in zip_longest(*shares)
        ]

    def sizes(shares):
        return [[len(batch["id"]) for batch in share] for share in shares]

    assert steps(local) == steps(stride)
    assert sizes(local) == sizes(stride)


@pytest.mark.parametrize("name", ["mix", "in order"])
def test_a_last_batch_that_only_some_ranks_fill_is_the_same_as_by_stride(corpus, name):
    ds = KNOWN[name](corpus).take(2 * 7 * 5 - 2).batch(5, drop_last=True)
    stride, local = (ranks(ds, 7, one, remainder="uneven") for one in ("stride", "local"))
    assert sorted(ids(chain(*local))) == sorted(ids(chain(*stride)))


def in_stages(ds, stages):
    """The ids of a run that takes so many steps with each world size and sharding in turn."""
    seen, states = [], None
    for world, sharding, steps in stages:
        loaders = ranks(ds, world, sharding, remainder="uneven")
        for loader in loaders:
            if states:
                loader.load_state_dict(states)
            seen += ids(islice(loader, steps))
        states = json.loads(json.dumps([loader.state_dict() for loader in loaders]))
    return seen


RESUMED = {
    "with a length": lambda ds: ds.shuffle(),
    "mix": KNOWN["mix"],
    "shuffle, filter": STREAMS["shuffle, filter"],
    "filter, shuffle": STREAMS["filter, shuffle"],
    "filter": STREAMS["filter"],
    "passes": lambda ds: ds.shuffle().filter(kept).repeat(3),
    "concat": lambda ds: ss.concat([halves(ds)[0], halves(ds)[1].filter(kept)]),
    "pack": lambda ds: (
        ds.shuffle()
        .map(lambda row: [row["id"] + 1] * 2)
        .pack(4, chunk=40)
        .flat_map(lambda row: [{"id": n} for n in row["tokens"] if n])
    ),
}


@pytest.mark.parametrize("name", RESUMED)
@pytest.mark.parametrize(
    "stages",
    [
        [(7, "local", 21), (3, "local", 1), (5, "local", None)],
        [(3, "local", 60), (3, "stride", 1), (6, "local", 1), (1, "local", 1), (2, "stride", None)],
        [(6, "stride", 7), (6, "local", 2), (6, "local", None)],
    ],
)
def test_other_ranks_and_sharding_go_on_with_nothing_lost_or_repeated(corpus, name, stages):
    ds = RESUMED[name](corpus[:3000]).batch(7)
    assert Counter(in_stages(ds, stages)) == Counter(ids(ds))


@pytest.mark.filterwarnings("ignore::shardstream.ShardstreamWarning")
@settings(max_examples=60)
@given(data=st.data())
def test_any_chain_of_stages_gives_the_list_models_elements_as_ranks_change(tmp_path_factory, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardstream.engine.streams.regrouping.SHUFFLE_BYTES", 1000)
        patch.setattr(lanes, "WINDOW_BYTES", 500)
        cases = test_contract.cases(tmp_path_factory, streams=data.draw(st.booleans()))
        case = data.draw(cases.filter(lambda case: case.shared_out))
        got, states = [], None
        for steps in *(data.draw(st.integers(0, 9)) for _ in range(3)), None:
            world, sharding = data.draw(st.integers(1, 7)), data.draw(SHARDINGS)
            loaders = ranks(case.ds, world, sharding, remainder="uneven")
            for loader in loaders:
                if states:
                    loader.load_state_dict(states)
                got += plain(list(islice(loader, steps)))
            states = json.loads(json.dumps([loader.state_dict() for loader in loaders]))
            if all(state["epoch"] for state in states):
                break
        assert bag(got) == bag(case.model(0))


@pytest.mark.filterwarnings("ignore::shardstream.ShardstreamWarning")
@settings(max_examples=40)
@given(test_contract_phases.chains, st.booleans(), st.integers(2, 3), SHARDINGS, st.integers(1, 12))
def test_a_phase_can_be_added_at_the_mix_position(stages, streams, world, sharding, steps):
    before = test_contract_phases.pipeline(stages, streams)
    assume(before.shared_out)
    loaders = ranks(before.ds, world, remainder="uneven")
    got = [element for loader in loaders for element in plain(list(islice(loader, steps)))]
    states = [loader.state_dict() for loader in loaders]
    start = max(state["mix_position"] for state in states)
    assume(7 < start < test_contract_phases.LENGTH and not any(state["epoch"] for state in states))
    after = test_contract_phases.pipeline(stages, streams, start)
    for loader in ranks(after.ds, 3, sharding, remainder="uneven"):
        loader.load_state_dict(states)
        got += plain(list(loader))
    assert bag(got) == bag(after.model(0, 0))


@pytest.mark.parametrize("name", ["mix", "shuffle, filter", "filter"])
def test_a_rank_goes_on_exactly_from_its_own_state_on_any_workers(corpus, name):
    ds = RESUMED[name](corpus[:3000]).batch(7)
    options = {"rank": 4, "world_size": 7, "sharding": "local", "remainder": "uneven"}
    whole, stopped = (ss.Loader(ds, workers=0, **options) for _ in range(2))
    head = ids(islice(stopped, 9))
    with ss.Loader(ds, workers=2, **options) as resumed:
        resumed.load_state_dict(stopped.state_dict())
        assert head + ids(resumed) == ids(whole)


def test_states_after_a_seek_go_on_with_the_other_sharding(corpus):
    ds = STREAMS["shuffle, filter"](corpus[:3000]).batch(7)
    old = ranks(ds, 7, remainder="uneven")
    seen = ids(batch for loader in old for batch in islice(loader, 4))
    for loader in old:
        loader.seek(4)
    for loader in ranks(ds, 7, "stride", remainder="uneven"):
        loader.load_state_dict([one.state_dict() for one in old])
        seen += ids(loader)
    assert sorted(seen) == [n for n in range(3000) if n % 3]


def test_only_a_streams_state_depends_on_the_sharding():
    def pair(ds):
        return (ranks(ds, 3, one, remainder="uneven")[1] for one in ("stride", "local"))

    stride, local = pair(ss.from_items(range(9)))
    assert stride.state_dict() == local.state_dict()
    stride, local = pair(ss.from_items(range(9)).filter(bool))
    for saved, loading, had in (stride, local, "stride"), (local, stride, "local"):
        with pytest.raises(ss.UsageError, match=f"saved with sharding='{had}'.*all ranks' states"):
            loading.load_state_dict(saved.state_dict())
    with pytest.raises(ss.UsageError, match="edited"):
        local.load_state_dict(stride.state_dict() | {"sharding": "local"})
    with pytest.raises(ss.UsageError, match=r"'stride'.*'local'"):
        ss.Loader(ss.from_items([]), sharding="near")


@pytest.mark.parametrize("name", ["shuffle", "phases", "in order"])
def test_origins_name_the_records_of_a_local_batch(corpus, name):
    loader = ranks(KNOWN[name](corpus).batch(5), 7)[3]
    for step, batch in enumerate(islice(loader, 4)):
        origins = [(int(path[-10:-6]), record) for path, record in loader.origins(step)]
        assert origins == [divmod(n, RECORDS) for n in ids([batch])]


@pytest.mark.parametrize("world", [6, 48, 96, 192])
@pytest.mark.parametrize("kind", ["lanes", "lanes, filter", "no lanes"])
def test_every_rank_has_its_share_of_every_source(corpus, world, kind):
    first = ss.from_items([0]) if kind == "no lanes" else corpus.shuffle().map(lambda _: 0)
    mixed = ss.mix([first, ss.from_items([1]), ss.from_items([2])], [1, 1, 1])
    mixed = mixed.filter(lambda _: True) if "filter" in kind else mixed
    for rank in 0, 1, world - 1:
        options = {"rank": rank, "world_size": world, "sharding": "local", "steps": 100}
        sources = np.concatenate(list(ss.Loader(mixed.batch(8), workers=0, **options)))
        np.testing.assert_allclose(np.bincount(sources) / 800, [1 / 3] * 3, atol=0.07)


@pytest.mark.parametrize(("world", "size", "count"), [(80, 1, 5), (96, 1, 3)])
@pytest.mark.parametrize("kind", ["length", "later phase", "in a stream", "small chunks"])
def test_ranks_with_parts_of_two_lanes_miss_no_source(corpus, world, size, count, kind):
    sources = [corpus.shuffle().map(lambda _: 0), *(ss.from_items([n]) for n in range(1, count))]
    phases = {1: [1] * count} if kind == "later phase" else None
    mixed = ss.mix(sources, [1] + [0 if phases else 1] * (count - 1), phases=phases)
    if kind == "in a stream":
        mixed = ss.concat([ss.from_items([0]).filter(bool), mixed])
    elif kind == "small chunks":
        mixed = mixed.map(lambda n: [n]).bucket_batch(size=1, chunk=size).flat_map(np.ravel)
    for rank in range(5):
        options = {"rank": rank, "world_size": world, "sharding": "local", "steps": 120 // size}
        drawn = np.concatenate(list(ss.Loader(mixed.batch(size), workers=0, **options)))
        assert np.bincount(drawn, minlength=count).min() >= 120 / count / 3


def test_ranks_that_trade_keep_to_their_machines_shards(large):
    parts = [large[n * 76800 : (n + 1) * 76800].shuffle() for n in range(5)]
    ds = ss.mix(parts, [1] * 5, length=5 * 76800).batch(1)
    assert locality.readers(ds, 64, 80, "local")[1] <= 1.6


def test_one_pass_of_a_repeated_stream_has_nearly_every_element():
    ds = ss.from_items(range(4500 * 6)).shuffle().repeat().filter(lambda n: n % 3).batch(100)
    assert len(np.unique([list(loader) for loader in ranks(ds, 6, steps=30)])) >= 0.97 * 3000 * 6


@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_a_frameworks_loader_takes_the_option(framework):
    module = pytest.importorskip(f"shardstream.{framework}", exc_type=ImportError)
    ds = ss.from_arrays(np.arange(12)).batch(3)
    loader = module.Loader(ds, workers=0, rank=1, world_size=2, sharding="local")
    assert [batch.tolist() for batch in loader] == [[3, 4, 5], [9, 10, 11]]


def warning_of(ds, world, sharding):
    options = {"rank": 0, "world_size": world, "sharding": sharding, "remainder": "uneven"}
    with warnings.catch_warnings(record=True, action="always") as caught:
        iter(ss.Loader(ds, workers=0, **options))
    return " ".join(str(one.message) for one in caught)


def planned(ds):
    return ds.map(lambda row: [1]).bucket_batch(size=64, lengths=np.ones(len(ds)))


@pytest.mark.parametrize(
    ("build", "sharding", "remedy"),
    [
        (lambda ds: ds.shuffle().batch(8), "stride", 'sharding="local", which makes that 1.1'),
        (STREAMS["shuffle, filter"], "stride", 'sharding="local", which'),
        (KNOWN["mix"], "stride", 'sharding="local", which'),
        (lambda ds: ds.batch(16), "stride", 'sharding="local", which'),
        (lambda ds: ds, "local", "Shuffle it"),
        (lambda ds: ds.shuffle(locality=None), "local", 'locality="1GiB"'),
        (lambda ds: ds.shuffle().batch(64).repeat(1), "local", "Make it the last stage"),
        (planned, "local", "Leave out lengths="),
        (lambda ds: ds.shuffle(locality=700), "local", "few lanes"),
    ],
)
def test_a_job_that_fetches_shards_on_many_machines_is_told(compressed, build, sharding, remedy):
    ds = build(compressed)
    message = warning_of(ds, 56, sharding)
    factor = int(re.search(r"on about (\d+) of 7 machines", message)[1])
    assert remedy in message
    assert factor == pytest.approx(locality.readers(ds, RECORDS, 56, sharding)[1], abs=1)


def test_the_stage_that_scatters_the_reads_is_named(compressed):
    shuffled = compressed.shuffle()
    for ds, remedy in [
        (shuffled.shuffle(seed=1), "Shuffle it only once"),
        (shuffled.filter(len).shuffle(), "Shuffle only once"),
        (shuffled.filter(len).skip(1), "before skip(1) on a stream"),
        (ss.mix([compressed, ss.from_items([{"id": 0}])], [9, 1]), "Shuffle it, so"),
        (ss.mix([compressed.shuffle(locality=3000)] * 2, [1, 1]), "Its mix does not keep"),
        (compressed.sample(np.ones(len(compressed))), "write() the result"),
        (ss.mix([compressed] * 2, [1, 1], length=40000).shuffle(), "Shuffle the corpus itself"),
        (shuffled.flat_map(lambda row: [row] * 2, size=2), "Shuffle after it"),
    ]:
        assert remedy in warning_of(ds, 56, "local")


def test_ordinary_jobs_are_not_warned(corpus, compressed, monkeypatch):
    for name, build in (KNOWN | STREAMS).items():
        for world in 56, 1000:
            assert not warning_of(build(compressed).batch(64), world, "local"), (name, world)
    for world in 1, 7, 16, 64, 128:
        assert not warning_of(compressed.shuffle(), world, "stride")
    assert not warning_of(corpus.shuffle(), 1000, "stride")  # Plain local files.
    assert not warning_of(compressed.take(100), 1000, "stride")
    rare = ss.mix([compressed.shuffle(), compressed], [999, 1], length=len(compressed))
    for ds in rare, compressed[:0].shuffle(), compressed.shuffle().filter(kept).take(0):
        assert not warning_of(ds, 200, "local")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "56")
    assert not warning_of(compressed.shuffle(), 56, "stride")
    monkeypatch.setattr(lanes, "WINDOW_BYTES", 1 << 30)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert not warning_of(compressed.shuffle(), 56, "stride")
