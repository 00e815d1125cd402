"""Shuffles of picks, `locality=` as a size, and mixes of many sources."""

import json
import os
import pickle
import re
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import shardstream as ss
from shardstream.reading.reader import Reader
from tests.golden.picks import make as golden
from tests.support.corpora import counting_io, write_lines
from tests.support.plain import epoch

RELEASED = json.loads(Path(golden.__file__).with_name("expected.json").read_text())
FILES, ROWS, ROW_BYTES = 400, 50, 40
COUNT, NBYTES = FILES * ROWS, FILES * ROWS * ROW_BYTES
MASK = np.random.default_rng(0).random(COUNT) < 0.5


def row(number):
    return f"{number:0{ROW_BYTES - 1}}"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    return [
        write_lines(folder / f"{n:03}.txt.gz", map(row, range(n * ROWS, n * ROWS + ROWS)))
        for n in range(FILES)
    ]


@pytest.fixture(scope="module")
def manifest(files, tmp_path_factory):
    return ss.index(files, tmp_path_factory.mktemp("index") / "manifest", workers=0).path


@pytest.fixture
def window(monkeypatch, tmp_path_factory):
    """Sets the size of a shuffle's windows, here and in the workers that start afterwards."""
    site = tmp_path_factory.mktemp("site")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    def shrink(nbytes):
        monkeypatch.setattr("shardstream.order.lanes.WINDOW_BYTES", nbytes)
        monkeypatch.setattr("shardstream.order.lanes.COMPUTED_WINDOW_BYTES", nbytes)
        (site / "sitecustomize.py").write_text(
            "from shardstream.order import lanes\n"
            f"lanes.WINDOW_BYTES = lanes.COMPUTED_WINDOW_BYTES = {nbytes}\n"
        )

    return shrink


def decoded_for(ds, count, monkeypatch, cache):
    """The bytes that are decoded to give the first `count` elements, from an empty cache."""
    monkeypatch.setenv("SHARDSTREAM_CACHE", str(cache))
    ds = pickle.loads(pickle.dumps(ds))  # The copy has no shard open.
    with counting_io() as moved:
        assert len(ds.batch(count)[0]) == count
    return moved.decoded


SELECTIONS = {
    "mask": lambda ds: ds[MASK],
    "sorted positions, some twice": lambda ds: ds[np.sort(np.r_[np.flatnonzero(MASK), 0:COUNT:9])],
    "mask of a mask": lambda ds: ds[MASK].map(str)[np.arange(MASK.sum()) % 5 > 0],
    "split of a mask": lambda ds: ds[MASK].train_test_split(0.1)[0],
    "concat": lambda ds: ss.concat([ds[MASK], ds[~MASK]]),
    "split by key": lambda ds: ds.train_test_split(0.5, by=str, workers=0)[0],
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_shuffled_selection_decodes_a_window(manifest, window, monkeypatch, tmp_path, name):
    window(NBYTES // 16)

    def decoded(locality):
        ds = SELECTIONS[name](ss.open(manifest)).shuffle(locality=locality)
        return decoded_for(ds, 400, monkeypatch, tmp_path / str(locality))

    as_a_whole, in_lanes = decoded(None), decoded("auto")
    assert as_a_whole > 0.55 * NBYTES
    assert in_lanes < 0.3 * NBYTES
    selected = SELECTIONS[name](ss.open(manifest))
    assert sorted(selected.shuffle()) == sorted(selected)


def test_a_shuffled_mask_is_decoded_about_once_through_a_small_cache(manifest, window, monkeypatch):
    window(NBYTES // 16)
    monkeypatch.setenv("SHARDSTREAM_CACHE_SIZE", str(NBYTES))  # A shard takes twice its size.
    ds = ss.open(manifest)[MASK].shuffle().batch(100)
    with counting_io() as moved:
        assert sum(map(len, ds)) == MASK.sum()
    assert moved.decoded < 2 * NBYTES


def test_unique_judges_a_shuffled_mask_in_the_order_that_it_keeps(manifest, window):
    window(NBYTES // 16)
    kept = ss.open(manifest)[MASK].shuffle().unique(lambda text: text[-2:], workers=0)
    assert sorted(text[-2:] for text in kept) == [f"{n:02}" for n in range(100)]


@pytest.mark.filterwarnings("ignore:Positions, a mask or weights pin")
@pytest.mark.parametrize("name", golden.KEPT)
def test_the_released_order_stays_where_it_was_usable_or_pinned(window, name):
    window(golden.WINDOW_BYTES)
    found = golden.observed(golden.KEPT[name])
    assert (found["begins"], found["then"]) == (RELEASED[name]["begins"], RELEASED[name]["then"])


@pytest.mark.parametrize("name", golden.CORRECTED)
def test_a_state_of_version_1_goes_on_in_the_released_order(tmp_path, window, name):
    window(golden.WINDOW_BYTES)
    ds, released = golden.CORRECTED[name](tmp_path), RELEASED[name]
    assert list(islice(ds, 3, 33)) != released["then"]
    first, second = ss.Loader(ds, workers=0), ss.Loader(ds, workers=0)
    first.load_state_dict(released["state"])
    elements = list(islice(first, 10))
    second.load_state_dict(first.state_dict())
    assert elements + list(islice(second, 20)) == released["then"]


def test_a_source_goes_on_where_a_mix_left_it(tmp_path, window):
    window(golden.WINDOW_BYTES)
    source = golden.picks(tmp_path).shuffle()
    assert list(islice(source.repeat().skip(100), 50)) == list(source)[100:150]


SHUFFLES = {
    "mask": lambda ds: ds[MASK].shuffle(),
    "stream of a mask": lambda ds: ds[MASK].filter(bool).shuffle(),
    "counted mask": lambda ds: ds[MASK].filter(bool).counted(workers=0).shuffle(),
    "size": lambda ds: ds[MASK].shuffle(locality="16KiB"),
    "size, of a stream": lambda ds: ds[MASK].filter(bool).shuffle(locality="16KiB"),
    "size, counted": lambda ds: ds[MASK].filter(bool).counted(workers=0).shuffle(locality=200_000),
}


@pytest.mark.parametrize("name", SHUFFLES)
def test_ranks_that_resume_on_workers_give_each_element_once(manifest, window, name):
    window(NBYTES // 16)
    ds, seen = SHUFFLES[name](ss.open(manifest)).batch(50), []
    for rank in range(3):
        options = {"rank": rank, "world_size": 3, "remainder": "uneven"}
        with ss.Loader(ds, workers=0, **options) as first:
            seen += islice(first, 5)
            state = first.state_dict()
        with ss.Loader(ds, workers=int(rank == 0), **options) as second:
            second.load_state_dict(state)
            seen += second
    assert sorted(line for batch in seen for line in batch) == list(map(row, np.flatnonzero(MASK)))


@pytest.mark.parametrize("select", [lambda ds: ds, lambda ds: ds[MASK]])
def test_a_size_bounds_the_shards_in_use(manifest, select):
    ds = select(ss.open(manifest)).shuffle(locality="32KB")
    shards = np.array([int(line) // ROWS for line in ds.take(len(ds))])
    first_use = np.unique(shards, return_index=True)[1]
    last_use = len(shards) - np.unique(shards[::-1], return_index=True)[1]
    in_use = max(((first_use <= at) & (at < last_use)).sum() for at in first_use)
    assert 32_000 <= in_use * ROWS * ROW_BYTES <= 2.2 * 32_000


def test_the_default_size_is_1_gib(manifest, window):
    window(300_000)
    ds = ss.open(manifest)
    assert list(ds.shuffle(locality="300kB")) == list(ds.shuffle())


@pytest.mark.parametrize("before", [lambda ds: ds, lambda ds: ds.filter(bool)])
def test_a_state_of_another_size_is_refused(manifest, before):
    ds = before(ss.open(manifest))
    state = ss.Loader(ds.shuffle(locality="32KB"), workers=0).state_dict()
    with pytest.raises(ss.UsageError, match="another corpus, seed or order"):
        ss.Loader(ds.shuffle(locality="64KB"), workers=0).load_state_dict(state)


@pytest.mark.parametrize("locality", ["near", "0MB", -1, True, 1.5])
def test_a_bad_size_is_refused(locality):
    with pytest.raises(ss.UsageError, match="locality"):
        ss.from_items("ab").shuffle(locality=locality)


def quarters(files, **options):
    return [ss.open(files[n : n + 100]).shuffle(**options) for n in range(0, FILES, 100)]


def test_a_source_has_its_own_order_in_any_mix(files):
    sources = quarters(files, locality="32KB")
    for count in 2, 4:
        mixed = ss.mix(sources[:count], range(1, count + 1), length=3000)
        own = [line for line in mixed if int(line) < 100 * ROWS]
        assert own == list(sources[0].take(len(own)))


def test_a_mix_that_crowds_the_cache_names_a_size_that_fits(files, monkeypatch):
    monkeypatch.setenv("SHARDSTREAM_CACHE_SIZE", "500KiB")
    with pytest.warns(ss.ShardstreamWarning, match="4 shuffles.*781.2KiB.*500KiB") as said:
        ss.mix(quarters(files), [1] * 4)
    assert said[0].filename == __file__
    size = re.search('locality="(.*)"', str(said[0].message))[1]
    with warnings.catch_warnings(action="error"):
        ds = ss.mix(quarters(files, locality=size), [1] * 4, length=COUNT).batch(100)
    with counting_io() as moved:
        assert sum(map(len, ds)) == COUNT
    assert moved.decoded < 1.5 * NBYTES

    monkeypatch.setenv("SHARDSTREAM_CACHE_SIZE", "10KiB")
    with pytest.warns(ss.ShardstreamWarning, match="No locality= is small enough"):
        ss.mix(quarters(files), [1] * 4)


def test_ordinary_mixes_give_no_warning(files, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDSTREAM_CACHE_SIZE", str(NBYTES))
    ds, plain = ss.open(files), ss.open(write_lines(tmp_path / "a.txt", map(row, range(2 * COUNT))))
    with warnings.catch_warnings(action="error"):
        ss.mix([ds[n::9].shuffle() for n in range(9)], [1] * 9)  # They share their shards.
        ss.mix([plain.shuffle(), plain.shuffle(seed=1), ds.shuffle()], [1] * 3)


def test_many_slices_of_one_corpus_are_read_together(tmp_path, monkeypatch):
    ds = ss.open(write_lines(tmp_path / "a.txt", map(row, range(3000))))
    sources = [ds[n : n + 10].shuffle(seed=n) for n in range(0, 3000, 10)]
    reads, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda *args: reads.append(1) or read(*args))
    batch = ss.mix(sources, [1] * 300).batch(6000)[0]
    assert len(reads) == 2  # One for each pass.
    for n in 0, 7, 299:
        own = [line for line in batch if int(line) // 10 == n]
        assert own == epoch(sources[n], 0) + epoch(sources[n], 1)
