"""Any chain of stages equals the list model: on any workers and ranks, resumed at any step."""

import json
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardstream as ss
from tests.support.model import Case, bag, chains, collated, cut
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
def cases(draw, folders):
    count = draw(st.sampled_from([23, 150, 64, 7, 2, 1, 0]))
    case = source(draw(st.sampled_from(SOURCES)), count, folders.mktemp("corpus"))
    for stage, n in draw(chains):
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
    assert len(state) < 1024
    with ss.Loader(ds, **options) as loader:
        loader.load_state_dict(json.loads(state))
        if step < len(epochs[0]) or not step:
            assert plain(list(loader)) == epochs[0][step:]
        assert plain(list(loader)) == epochs[1]


def check_ranks(data, case, workers):
    world, size = (
        data.draw(st.integers(1, 8), label="world"),
        data.draw(st.integers(1, 5), label="size"),
    )
    remainder = data.draw(st.sampled_from(["drop", "uneven"] if case.known else ["uneven"]))
    drop_last = case.known and data.draw(st.booleans(), label="drop_last")
    ds = batched(case.ds, size, drop_last)

    def epochs(rank):
        if case.known or world == 1:
            return [dealt(case.model(e), size, rank, world, remainder, drop_last) for e in (0, 1)]
        loader = ss.Loader(ds, workers=0, rank=rank, world_size=world, remainder=remainder)
        return [plain(list(loader)) for _ in range(2)]

    if not case.known and case.shared_out:
        batches = [batch for rank in range(world) for batch in epochs(rank)[1]]
        rows = [{"id": i, "seq": s} for b in batches for i, s in zip(*ordered(b), strict=True)]
        whole = collated(case.model(1), 3)
        assert bag(rows) == bag({"id": i, "seq": s} for i, s in zip(*ordered(whole), strict=True))
    rank = data.draw(st.integers(0, world - 1), label="rank")
    options = {"workers": workers, "rank": rank, "world_size": world, "remainder": remainder}
    expected = epochs(rank)
    if case.known:
        if remainder == "drop" and drop_last:
            steps = len(case.model(0)) // (size * world)
            expected = [batches[:steps] for batches in expected]
        assert len(ss.Loader(ds, **options)) == len(expected[0])
    check_resume(data, ds, options, expected)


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
        patch.setattr("shardstream.engine.flows.SHUFFLE_BYTES", 1000)
        patch.setattr("shardstream.engine.store.IN_ORDER_BYTES", 1000)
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
    for rank in range(new_world):
        loader = ss.Loader(batched(case.ds, new_size), workers=0, rank=rank, world_size=new_world)
        loader.load_state_dict(json.loads(state))
        assert plain(list(loader)) == dealt(rest, new_size, rank, new_world, "drop")
