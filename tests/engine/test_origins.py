"""`Loader.origins` names the records that `origin=True` puts in the batch itself."""

import json
from itertools import islice

import numpy as np
import pytest

import shardstream as ss

pytestmark = pytest.mark.filterwarnings("ignore::shardstream.ShardstreamWarning")


@pytest.fixture
def sources(tmp_path):
    """Two corpora of two files. One has a bad record, which keeps its number."""
    for name in "a0", "a1", "b0", "b1":
        lines = [json.dumps({"n": n}) for n in range(25)]
        lines[4:4] = ["oops"] * (name == "a1")
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines) + "\n")
    return [ss.open(tmp_path / f"{name}?.jsonl", origin=True, on_bad="skip") for name in "ab"]


def inside(batch):
    if "left" in batch:
        pairs = zip(inside(batch["left"]), inside(batch["right"]), strict=True)
        return [origin for pair in pairs for origin in pair]
    files, records = (np.ravel(batch[name]).tolist() for name in ("__file__", "__record__"))
    return list(zip(files, records, strict=True))


PIPELINES = {
    "elements": lambda a, b: a.shuffle(),
    "shuffle": lambda a, b: a.shuffle().map(dict).batch(4).map(dict),
    "split": lambda a, b: a.train_test_split(0.3)[0].shuffle().batch(4, drop_last=True),
    "mix": lambda a, b: ss.mix([a.shuffle(), b.take(7).shuffle()], [2, 1], length=70).batch(4),
    "concat": lambda a, b: ss.concat([a[::3], a.take(0), b]).shuffle().repeat(2).batch(4),
    "zip": lambda a, b: ss.zip({"left": a, "right": a[::-1]}).shuffle().batch(4),
    "sized": lambda a, b: a.shuffle().flat_map(lambda e: [e] * 3, size=3).shuffle().batch(4),
    "unique": lambda a, b: a.unique("n", workers=0).shuffle().batch(4),
    "windows": lambda a, b: a.sliding(3, step=2).shuffle().batch(4),
    "windows of one": lambda a, b: a.sliding(1).shuffle().batch(4),
    "one window twice": lambda a, b: a.take(2).sliding(2).sample([1], length=12).batch(2),
    "batches of batches": lambda a, b: a.take(48).batch(2).shuffle().batch(3),
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize(
    ("world", "remainder"), [(1, "drop"), (3, "drop"), (3, "pad"), (3, "uneven")]
)
def test_every_step_of_every_rank(sources, name, world, remainder):
    ds = PIPELINES[name](*sources)
    for rank in range(world):
        loader = ss.Loader(ds, workers=0, rank=rank, world_size=world, remainder=remainder)
        for _ in range(2):
            ahead = [loader.origins(step) for step in range(len(loader))]
            during = [(loader.origins(step), inside(batch)) for step, batch in enumerate(loader)]
            assert during == list(zip(ahead, ahead, strict=True))


@pytest.mark.parametrize("steps", [None, 6])
def test_after_a_resume_and_a_seek(sources, steps):
    a, b = sources
    ds = ss.mix([a.shuffle(), b.shuffle()], [3, 1], length=None if steps else 90)
    first = ss.Loader(ds.batch(4), workers=0, rank=1, world_size=2, steps=steps)
    list(first)
    before = list(map(inside, islice(first, 3)))

    same = ss.Loader(ds.batch(4), workers=0, rank=1, world_size=2, steps=steps)
    same.load_state_dict(first.state_dict())
    assert [same.origins(step) for step in range(3)] == before
    same.seek(5)
    assert same.origins(1) == before[1]
    assert same.origins(5) == inside(next(iter(same)))

    other = ss.Loader(ds.batch(5), workers=0, rank=2, world_size=3, steps=steps)
    other.load_state_dict(first.state_dict())
    with pytest.raises(ss.UsageError, match="another batch size"):
        other.origins(0)
    pairs = [(other.origins(step), inside(batch)) for step, batch in enumerate(other, other.step)]
    pairs += [(other.origins(step), inside(batch)) for step, batch in enumerate(other)]
    assert len(pairs) > 6
    assert all(named == found for named, found in pairs)


def test_set_epoch_chooses_the_epoch_after_a_loop_was_left(sources):
    loader = ss.Loader(sources[0].shuffle().batch(25), workers=0)
    first = list(map(inside, islice(loader, 2)))
    assert loader.origins(1) == first[1]
    loader.set_epoch(1)
    assert loader.origins(0) == inside(next(iter(loader))) != first[0]


def test_a_far_step_runs_no_function(sources):
    ds = ss.mix([source.shuffle() for source in sources], [3, 1])
    options = {"workers": 0, "rank": 5, "world_size": 8}
    loader = ss.Loader(ds.batch(16), **options)
    loader.seek(10**6)
    unread = ss.Loader(ds.map(lambda _: 1 / 0).batch(16), **options)
    assert unread.origins(10**6) == inside(next(iter(loader)))


def test_sources_with_no_files_give_positions():
    parts = [ss.from_items(range(5)), ss.from_items(range(7)), ss.from_arrays(np.arange(4))]
    parts.append(ss.from_generator(lambda: range(6), 6))
    loader = ss.Loader(ss.concat(parts).shuffle().batch(4), workers=0)
    for step, batch in enumerate(loader):
        assert loader.origins(step) == [(None, n) for n in batch.tolist()]


def test_after_counted_it_gives_whole_chunks(tmp_path):
    (path := tmp_path / "a.txt").write_text("x\n" * 500)
    ds = ss.open(path, origin=True).filter(lambda e: e["__record__"] % 3).counted(workers=0)
    loader = ss.Loader(ds.shuffle().batch(40), workers=0, rank=1, world_size=2)
    for step, batch in enumerate(loader):
        chunks = dict.fromkeys(record // 4 for _, record in inside(batch))
        assert loader.origins(step) == [(str(path), 4 * n + k) for n in chunks for k in range(4)]


def test_a_file_range_gives_its_records(tmp_path):
    (path := tmp_path / "a.txt").write_text("x\n" * 5)
    assert ss.Loader(ss.chunks(path, 3)).origins(1) == [(str(path), 3), (str(path), 4)]


def test_a_replaced_element_keeps_its_origin():
    ds = ss.from_items(range(20)).map(lambda n: 1 / n, on_error="replace")
    assert ss.Loader(ds.batch(2)).origins(0) == [(None, 0), (None, 1)]


def test_what_has_no_answer_raises():
    ds = ss.from_items(range(5))
    with pytest.raises(ss.UnknownLengthError, match="counted"):
        ss.Loader(ds.filter(bool)).origins(0)
    for step in -1, 5:
        with pytest.raises(ss.UsageError, match="step"):
            ss.Loader(ds).origins(step)
