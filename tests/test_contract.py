"""Any chain of stages equals the list model: on any workers and ranks, resumed at any step."""

import json
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardstream as ss
from tests.support.model import Case, bag, chains, collated, counted, cut, filtered
from tests.support.plain import plain
from tests.support.tfrecord import write_tfrecord

pytestmark = pytest.mark.filterwarnings("ignore::shardstream.ShardstreamWarning")

SOURCES = "jsonl", "tfrecord", "items", "arrays", "generator", "sized generator"


def source(kind, count, folder):
    rows = [{"id": k, "seq": [k % 5 + 1] * (k * 7 % 6)} for k in range(count)]
    if kind in ("jsonl", "tfrecord") and count > 1:
        for number, part in enumerate([rows[: count // 3], [], rows[count // 3 :]]):
            path = folder / f"{number}.{kind}"
            if kind == "jsonl":
                path.write_text("".join(json.dumps(row) + "\n" for row in part))
            else:
                write_tfrecord(path, [{**e, "seq": np.array(e["seq"], np.int64)} for e in part])
        ds = ss.open(folder)
    elif kind == "arrays":
        lengths = np.cumsum([0, *(len(row["seq"]) for row in rows)])
        values = np.array([value for row in rows for value in row["seq"]], np.int64)
        ds = ss.from_arrays({"id": np.arange(count), "seq": ss.Ragged(values, lengths)})
    elif "generator" in kind:
        ds = ss.from_generator(lambda: map(dict, rows), count if "sized" in kind else None)
    else:
        ds = ss.from_items(rows)
    return Case(ds, lambda *_: rows, known=kind != "generator")


@st.composite
def cases(draw, folders, streams=False):
    count = draw(st.sampled_from([23, 150, 64, 7, 2, 1, 0]))
    case = source(draw(st.sampled_from(SOURCES)), count, folders.mktemp("corpus"))
    stages = draw(chains)
    if streams:
        stages = [(stage, n) for stage, n in stages if stage is not counted]
        stages.insert(draw(st.integers(0, len(stages) // 2)), (filtered, 4))
    for stage, n in stages:
        case = stage(case, n)
    return replace(case, model=lambda epoch, model=case.model: model(epoch, epoch))


def batched(ds, size, drop_last=False):
    return ds.pad(3, truncate="right").batch(size, drop_last=drop_last).map(dict)


def dealt(elements, size, rank, world, remainder, drop_last=False):
    """One rank's batches, as the contract words it."""
    if remainder == "drop":
        elements = elements[: len(elements) - len(elements) % world]
    batches = cut(elements[rank::world], size)
    return [collated(batch, 3) for batch in batches if len(batch) == size or not drop_last]


def check_length_and_indexing(case):
    expected = case.model(0)
    assert plain(list(case.ds)) == expected
    if not case.known:
        with pytest.raises(ss.UnknownLengthError, match="counted"):
            len(case.ds)
        return
    assert len(case.ds) == len(expected)
    for index in range(-len(expected), len(expected), len(expected) // 3 + 1):
        assert plain(case.ds[index]) == expected[index]


def check_resume(data, ds, options, epochs):
    """Stops anywhere in the first epoch, and goes on in another loader through the second."""
    step = data.draw(st.integers(0, len(epochs[0])), label="step")
    with ss.Loader(ds, **options) as loader:
        assert plain(list(islice(loader, step))) == epochs[0][:step]
        state = json.dumps(loader.state_dict())
    assert len(state) < 2048
    with ss.Loader(ds, **options) as loader:
        loader.load_state_dict(json.loads(state))
        if step < len(epochs[0]) or not step:
            assert plain(list(loader)) == epochs[0][step:]
        assert plain(list(loader)) == epochs[1]


def rows_of(batches):
    return [{"id": i, "seq": s} for b in batches for i, s in zip(*ordered(b), strict=True)]


def as_rows(elements):
    return rows_of([collated(elements, 3)])


def on_every_rank(ds, world, **options):
    return [ss.Loader(ds, workers=0, rank=r, world_size=world, **options) for r in range(world)]


def check_dealt(case, shares, elements, size, remainder, drop_last=False):
    """Every rank's batches of a known length. With a mix, ranks may swap places within a row."""
    world = len(shares)
    expected = [dealt(elements, size, rank, world, remainder, drop_last) for rank in range(world)]
    if remainder == "drop" and drop_last:
        expected = [batches[: len(elements) // (size * world)] for batches in expected]
    if not case.mixed:
        assert shares == expected
        return
    assert [[len(b["id"]) for b in s] for s in shares] == [
        [len(b["id"]) for b in s] for s in expected
    ]
    for got, due in zip(
        *(zip(*map(rows_of, s), strict=False) for s in (shares, expected)), strict=True
    ):
        assert bag(got) == bag(due)
    if not drop_last:
        assert bag(rows_of(chain(*shares))) == bag(rows_of(chain(*expected)))


def check_ranks(data, case, workers):
    world, size = (
        data.draw(st.integers(1, 8), label="world"),
        data.draw(st.integers(1, 5), label="size"),
    )
    remainder = data.draw(st.sampled_from(["drop", "uneven"] if case.known else ["uneven"]))
    drop_last = case.known and data.draw(st.booleans(), label="drop_last")
    ds = batched(case.ds, size, drop_last)
    loaders = on_every_rank(ds, world, remainder=remainder)
    epochs = [[plain(list(loader)) for loader in loaders] for _ in range(2)]
    for epoch, shares in enumerate(epochs):
        if case.known or world == 1:
            check_dealt(case, shares, case.model(epoch), size, remainder, drop_last)
        elif case.shared_out:
            assert bag(rows_of(chain(*shares))) == bag(as_rows(case.model(epoch)))
    # Those batches are right, so they serve to check the workers and a resume.
    rank = data.draw(st.integers(0, world - 1), label="rank")
    options = {"workers": workers, "rank": rank, "world_size": world, "remainder": remainder}
    if case.known:
        assert len(ss.Loader(ds, **options)) == len(epochs[0][rank])
    check_resume(data, ds, options, [shares[rank] for shares in epochs])


def check_resharding(data, case):
    """Stops a stream's ranks anywhere, again and again, and goes on with others."""
    got, states = [], None
    for last in False, False, False, True:
        world, size = data.draw(st.integers(1, 6)), data.draw(st.integers(1, 4))
        loaders = on_every_rank(batched(case.ds, size), world, remainder="uneven")
        for loader in loaders:
            if states:
                loader.load_state_dict(states)
            got += plain(list(islice(loader, None if last else data.draw(st.integers(0, 9)))))
        states = json.loads(json.dumps([loader.state_dict() for loader in loaders]))
        if all(state["epoch"] for state in states):
            break
    assert bag(rows_of(got)) == bag(as_rows(case.model(0)))


def ordered(batch):
    return batch["id"], batch["seq"]


@settings(max_examples=400)
@given(data=st.data())
def test_in_this_process(tmp_path_factory, data):
    case = data.draw(cases(tmp_path_factory))
    case.model(1)
    check_length_and_indexing(case)
    check_resume(data, case.ds, {"workers": 0}, [case.model(0), case.model(1)])
    check_ranks(data, case, workers=0)


@settings(max_examples=150)
@given(data=st.data())
def test_with_many_small_windows(tmp_path_factory, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardstream.order.lanes.WINDOW_BYTES", 500)
        patch.setattr("shardstream.order.lanes.COMPUTED_WINDOW_BYTES", 2000)
        patch.setattr("shardstream.engine.streams.regrouping.SHUFFLE_BYTES", 1000)
        patch.setattr("shardstream.engine.chunk_cache.IN_ORDER_BYTES", 1000)
        case = data.draw(cases(tmp_path_factory))
        case.model(1)
        check_length_and_indexing(case)
        check_ranks(data, case, workers=0)


@pytest.mark.parametrize("workers", [1, 2, 3])
@settings(max_examples=15)
@given(data=st.data())
def test_in_workers(tmp_path_factory, workers, data):
    case = data.draw(cases(tmp_path_factory))
    case.model(1)
    with pytest.MonkeyPatch.context() as patch:
        if workers > 1:  # As for large chunks and corpora.
            patch.setattr("shardstream.engine.arena.LEAST_BYTES", 0)
            patch.setattr("shardstream.engine.prefetch.FETCH_WORKER_BYTES", 0)
        check_ranks(data, case, workers)


@settings(max_examples=100)
@given(data=st.data())
def test_resuming_on_other_ranks_and_batch_sizes(tmp_path_factory, data):
    case = data.draw(cases(tmp_path_factory).filter(lambda case: case.known))
    size, world, new_size, new_world = (data.draw(st.integers(1, 8)) for _ in range(4))
    elements, states = case.model(0), set()
    step = data.draw(st.integers(0, max(len(elements) // (size * world) - 1, 0)))
    for rank in range(world):
        loader = ss.Loader(batched(case.ds, size), workers=0, rank=rank, world_size=world)
        list(islice(loader, step))
        states.add(json.dumps(loader.state_dict()))
    (state,) = states
    rest = elements[step * size * world :]
    loaders = on_every_rank(batched(case.ds, new_size), new_world)
    for loader in loaders:
        loader.load_state_dict(json.loads(state))
    check_dealt(case, [plain(list(loader)) for loader in loaders], rest, new_size, "drop")


@pytest.mark.parametrize("window", [1000, 1 << 27])
@settings(max_examples=150)
@given(data=st.data())
def test_resuming_a_stream_on_other_ranks(tmp_path_factory, window, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardstream.engine.streams.regrouping.SHUFFLE_BYTES", window)
        patch.setattr("shardstream.order.lanes.WINDOW_BYTES", window)
        case = data.draw(cases(tmp_path_factory, streams=True).filter(lambda c: c.shared_out))
        check_resharding(data, case)
