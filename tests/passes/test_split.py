import gzip
import json
from collections import Counter
from itertools import combinations

import numpy as np
import pytest

import shardstream as ss

THREE = {"train": 0.8, "val": 0.1, "test": 0.1}


def people(count, start=0):
    rng = np.random.default_rng(0)
    users = rng.zipf(1.5, (10_000,))[:count] % 400
    return ss.from_arrays({"id": np.arange(count), "user": users, "label": users % 3 * (users % 2)})


def column(ds, name):
    return [int(element[name]) for element in ds]


def check_cover(parts, count):
    ids = [column(part, "id") for part in parts]
    assert all(some == sorted(some) for some in ids)
    assert [len(some) for some in ids] == list(map(len, parts))
    assert sorted(n for some in ids for n in some) == list(range(count))


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"stratify": "label"}])
@pytest.mark.parametrize(
    ("sizes", "expected"),
    [(THREE, [802, 101, 100]), ({"a": 3, "b": None, "c": 900}, [3, 100, 900])],
)
def test_exact_sizes(sizes, expected, options):
    parts = people(1003).split(sizes, **options)
    assert list(parts) == list(sizes)
    assert list(map(len, parts.values())) == expected
    check_cover(parts.values(), 1003)


@pytest.mark.parametrize("count", [5, 10, 15, 25, 1001])
@pytest.mark.parametrize("fraction", [0.3, 0.5, 0.7])
def test_the_test_size_is_rounded(count, fraction):
    ds = ss.from_items(range(count))
    _, test = ds.train_test_split(fraction)
    assert len(test) == round(count * fraction)
    assert list(test) == list(ds.split({"train": 1 - fraction, "test": fraction})["test"])


def test_members_do_not_depend_on_sharding_or_compression(tmp_path):
    lines = [json.dumps({"id": n, "user": f"u{n % 37}"}) + "\n" for n in range(500)]
    (tmp_path / "one.jsonl").write_text("".join(lines))
    for number, part in enumerate([lines[:7], lines[7:]]):
        (tmp_path / f"{number}.jsonl.gz").write_bytes(gzip.compress("".join(part).encode()))
    for options in {}, {"by": "user"}, {"group": "user"}, {"stratify": "user"}:
        one, two = (
            list(ss.open(tmp_path / name).train_test_split(0.2, **options)[1])
            for name in ("one.jsonl", "*.gz")
        )
        assert one == two


def test_by_keeps_keys_together_and_in_place_as_the_corpus_grows():
    def sides(count, by):
        parts = people(count).split(THREE, by=by, workers=0)
        check_cover(parts.values(), count)
        return {(user, name) for name, part in parts.items() for user in column(part, "user")}

    small, large = sides(2000, "user"), sides(10_000, lambda e: float(e["user"]))
    assert small < large
    assert len(large) == len(dict(large))
    assert 0.7 < Counter(name for _, name in large)["train"] / len(large) < 0.9


def test_a_part_can_be_split_by_the_same_key_and_seed():
    train, _ = people(5000).train_test_split(0.2, by="id")
    assert 700 < len(train.train_test_split(0.2, by="id")[1]) < 900


@pytest.mark.parametrize("groups", [3, 7, 14, 19])
def test_group_gives_the_nearest_sizes_there_are(groups):
    sizes = np.random.default_rng(groups).integers(20, 900, groups)
    owners = np.repeat(np.arange(groups), sizes)
    train, test = ss.from_arrays(owners).train_test_split(0.25, group=int, workers=0)
    assert not set(train) & set(test)
    sums = {0}
    for size in sizes:
        sums |= {some + size for some in sums}
    target = round(len(owners) * 0.25)
    assert abs(len(test) - target) == min(abs(some - target) for some in sums - {0})


def test_group_with_many_keys_is_within_one_group():
    ds = ss.from_arrays({"id": np.arange(9000), "user": np.arange(9000) * 7919 % 9000 // 7})
    parts = ds.split(THREE, group="user").values()
    check_cover(parts, 9000)
    assert all(abs(len(p) - n) < 7 for p, n in zip(parts, [7200, 900, 900], strict=True))
    assert not any(
        set(column(a, "user")) & set(column(b, "user")) for a, b in combinations(parts, 2)
    )


def test_stratify_holds_the_fractions_within_each_value():
    ds = people(5000)
    totals = Counter(column(ds, "user"))
    for name, part in ds.split(THREE, stratify="user").items():
        counts = Counter(column(part, "user"))
        assert all(abs(counts[user] - THREE[name] * total) < 2 for user, total in totals.items())


def test_stratify_with_group():
    users = np.arange(6000) // 10
    ds = ss.from_arrays({"id": np.arange(6000), "user": users, "label": users % 10 == 0})
    train, test = ds.train_test_split(0.2, group="user", stratify="label")
    assert not set(column(train, "user")) & set(column(test, "user"))
    assert Counter(column(test, "label")) == {0: 1080, 1: 120}


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": False}, {"by": "user"}, {"group": "user"}, {"stratify": "label"}]
)
def test_folds(options):
    pairs = people(503).folds(4, **options)
    check_cover([test for _, test in pairs], 503)
    for pair in pairs:
        check_cover(pair, 503)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda ds: ds.train_test_split(0.001), "would be empty"),
        (lambda ds: ds.train_test_split(1.0), "would be empty"),
        (lambda ds: ds.train_test_split(0.5, by=lambda e: 1, workers=0), "would be empty"),
        (lambda ds: ds.train_test_split(0.5, group=lambda e: 1, workers=0), "would be empty"),
        (lambda ds: ds.folds(101), "would be empty"),
        (lambda ds: ds.split({"a": 0.5, "b": 0.4}), "sum to 1"),
        (lambda ds: ds.split({"a": 101, "b": None}), "one None"),
        (lambda ds: ds.train_test_split(5, by="id"), "takes fractions"),
        (lambda ds: ds.shuffle().train_test_split(0.5), "Split first, then shuffle"),
        (lambda ds: ds.repeat(2).train_test_split(0.5), "Split first"),
        (lambda ds: ss.mix([ds], [1], length=9).train_test_split(0.5), "Split first"),
        (lambda ds: ds.flat_map(list, size=3).train_test_split(0.5), "by= or group="),
        (lambda ds: ds.filter(bool).train_test_split(0.5), "counted"),
        (lambda ds: ds.train_test_split(0.5, by=lambda e: object(), workers=0), "A key must be"),
    ],
)
def test_refusals(call, remedy):
    with pytest.raises(ss.ShardstreamError, match=remedy):
        call(people(100))
