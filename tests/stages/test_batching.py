from collections import namedtuple

import numpy as np
import pytest

import shardstream as ss
from tests.support.corpora import write_jsonl
from tests.support.plain import plain

Pair = namedtuple("Pair", "x name")


def batch(items, **options):
    return ss.from_items(items).batch(len(items), **options)[0]


def test_a_batch_has_the_elements_structure():
    got = batch([{"pair": Pair(np.float32([n, n]), "ab"[n]), "meta": {"n": n}} for n in (0, 1)])
    assert plain(got) == {"pair": ([[0, 0], [1, 1]], ["a", "b"]), "meta": {"n": [0, 1]}}
    assert (got["pair"].x.dtype, got["meta"]["n"].dtype) == (np.float32, np.int64)


@pytest.mark.parametrize(
    "values",
    [[1, None], [2**70, 1], [2**53 + 1, 0.5], [b"a", b"b"], [["a"], ["b"]], [1, "a"], [{1}, {2}]],
)
def test_what_an_array_would_change_stays_a_list(values):
    got = batch(values)
    assert (type(got), got) == (list, values)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([True, False], bool),
        ([1, 2.5], np.float64),
        ([[1, 2], [3, 4]], np.int64),
        ([[[1], [2]], [[3.5], [4]]], np.float64),
        ([np.uint8(1), np.uint8(2)], np.uint8),
    ],
)
def test_numbers_are_stacked(values, dtype):
    got = batch(values)
    assert (got.dtype, got.tolist()) == (dtype, values)


def test_an_absent_field_is_none():
    assert plain(batch([{"a": 1}, {"a": 2, "b": "x"}])) == {"a": [1, 2], "b": [None, "x"]}


@pytest.mark.parametrize("row", [list, np.array])
def test_unequal_lengths_name_the_ways_out(row):
    items = [{"ids": row([1])}, {"ids": row([1, 2])}]
    with pytest.raises(ValueError, match=r"'ids'.*pad\(.*padded_batch.*ragged=True"):
        batch(items)
    rows = batch(items, ragged=True)["ids"]
    assert (rows.tolist(), rows.lengths.tolist(), rows[-1].tolist()) == (
        [[1], [1, 2]],
        [1, 2],
        [1, 2],
    )
    assert rows[::-1].offsets.tolist() == [0, 2, 3]


def test_a_batchs_dtype_does_not_depend_on_its_neighbours():
    ds = ss.from_items([[1], [2]] * 50 + [[0.5], [1.5]]).pad(2).batch(2)
    assert [b.dtype for b in ds] == [np.int64] * 50 + [np.float64]


def test_padded_batch():
    items = [
        {"ids": [1], "labels": [5], "name": "a"},
        {"ids": [1, 2, 3], "labels": [], "name": "b"},
    ]
    options = {"value": {"labels": -100}, "mask": {"ids": "attention_mask"}}
    assert plain(
        ss.from_items(items).padded_batch(2, multiple_of=2, side="left", **options)[0]
    ) == {
        "ids": [[0, 0, 0, 1], [0, 1, 2, 3]],
        "labels": [[-100, 5], [-100, -100]],
        "name": ["a", "b"],
        "attention_mask": [[False, False, False, True], [False, True, True, True]],
    }
    assert ss.from_items(items).padded_batch(2, max_length=2)[0]["ids"].tolist() == [[1, 0], [1, 2]]


def test_bucket_batch_keeps_to_its_budget_and_wastes_little():
    lengths = np.random.default_rng(0).lognormal(3, 0.7, (3000, 2)).astype(int).clip(1, 200)
    items = [{"id": k, "en": [1] * a, "de": [2] * b} for k, (a, b) in enumerate(lengths)]
    batches = list(ss.from_items(items).bucket_batch(["en", "de"], max_tokens=512, size=40))
    sizes = [max(b["en"].size, b["de"].size) for b in batches]
    assert max(sizes) <= 512
    assert max(len(b["id"]) for b in batches) == 40
    assert sorted(np.concatenate([b["id"] for b in batches])) == list(range(3000))
    assert lengths.max(axis=1).sum() > 0.95 * sum(sizes)
    widths = [b["en"].shape[1] for b in batches]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.3


def test_an_element_past_the_budget_is_named():
    with pytest.raises(ValueError, match="max_tokens=4") as caught:
        list(ss.from_items([[1], [1] * 5]).bucket_batch(max_tokens=4))
    assert "element 1 " in caught.value.__notes__[0]


def test_an_empty_list_is_padded_like_the_rest_of_its_batch():
    full = {"x": np.float32([1.5]), "pairs": [[1, 2]], "tags": ["a"]}
    batch = ss.from_items([{key: [] for key in full}, full]).padded_batch(2, mask=True)[0]
    assert batch["x"].dtype == np.float32
    assert batch["pairs"].tolist() == [[[0, 0]], [[1, 2]]]
    assert batch["tags"] == [[], ["a"]]
    assert "tags_mask" not in batch


def test_signed_and_unsigned_integers_are_not_rounded():
    rows = [[2**63 + 1, 2**63 + 3], [1, 2]]
    ds = ss.from_items(rows)
    assert ds.batch(2)[0].tolist() == ds.batch(2, ragged=True)[0].tolist() == rows
    assert [row["tokens"].tolist() for row in ds.pack(4)] == [[*rows[0], *rows[1]]]
    assert ss.from_items([rows]).batch(1)[0].tolist() == [rows]
    assert ss.from_items([np.uint64([2**62 + 1]), [-1]]).batch(2)[0].tolist() == [[2**62 + 1], [-1]]
    with pytest.raises(ss.ElementError, match="No dtype"):
        ss.from_items([rows[0], [-1, 2]]).batch(2)[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ds: ds.padded_batch(2, mask="real"), "whose it is"),
        (lambda ds: ds.bucket_batch(len, size=2), "name of a field"),
        (lambda ds: ds.pad(2, value={"a": {"b": 7}})[0], "outer.inner"),
        (lambda ds: ds.rename(5), "dict of new names"),
        (lambda ds: ss.mix([ds, ds], {"web": 3}), "not among the datasets"),
        (lambda ds: list(ds.rename({"c": "position_ids"}).pack(2)), "overwrite 'position_ids'"),
    ],
)
def test_a_mistaken_argument_is_named(call, message):
    with pytest.raises(ss.ShardstreamError, match=message):
        call(ss.from_items([{"a": {"b": [1]}, "c": [2]}]))


def forms(batch):
    return {key: (type(value), getattr(value, "dtype", None)) for key, value in batch.items()}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "between",
    [
        lambda ds: ds,
        lambda ds: ds.shuffle(),
        lambda ds: ds.filter(lambda element: element["x"][0] != 5).counted(workers=0).shuffle(),
        lambda ds: ss.concat([ds, ds.select("x")]),
    ],
)
def test_a_batch_is_the_same_whatever_shares_its_task(between, workers):
    def unalike(n):
        element = {"x": [n + 0.5 if n % 11 == 0 else n] * (1 + n % 3), "tags": [str(n)]}
        return element | ({"extra": n} if n % 7 == 0 else {})

    ds = between(ss.from_items(range(300)).map(unalike).pad({"x": 3}))
    batches = ds.batch(3, ragged=True)
    with ss.Loader(batches, workers=workers) as loader:
        together = list(loader)
    alone = [batches[n] for n in range(len(batches))]
    assert plain(together) == plain(alone)
    assert list(map(forms, together)) == list(map(forms, alone))
    assert {type(batch["x"]) for batch in together} == {np.ndarray}
    assert [row for batch in together for row in plain(batch["x"])] == [plain(e["x"]) for e in ds]


def test_rows_are_stacked_only_in_the_batches_where_they_have_one_width():
    ds = ss.from_items([2, 2, 3, 3, 3]).map(lambda width: np.ones((3, width))).unbatch(3)
    assert [type(batch) for batch in ds.batch(4, ragged=True)] == [
        np.ndarray,
        ss.Ragged,
        np.ndarray,
        np.ndarray,
    ]


def test_a_file_s_fields_keep_their_types_beside_an_unlike_one(tmp_path):
    rows = [{"any": [1]}, {"any": [1, 2]}, {"any": "s"}, {"any": 3}]
    first = ss.open(write_jsonl(tmp_path / "a.jsonl", rows))
    second = ss.open(write_jsonl(tmp_path / "b.jsonl", [{"any": "t"}] * 2))
    batches = ss.concat([first.filter(bool), second]).batch(2)
    assert [batch["any"] for batch in batches] == [[[1], [1, 2]], ["s", 3], ["t", "t"]]


def test_lists_and_arrays_are_padded_together_in_their_order(tmp_path):
    rows = [{"n": n, "ids": [n] * (1 + n % 3)} for n in range(60)]
    arrays = ss.from_items([row | {"ids": np.array(row["ids"])} for row in rows[30:]])
    parts = ss.open(write_jsonl(tmp_path / "a.jsonl", rows[:30])), arrays.write(tmp_path / "b")
    ds = ss.concat(parts).shuffle()
    expected = [[*plain(element["ids"]), 0, 0][:3] for element in ds]
    for batches in ds.pad(3).batch(20), ds.padded_batch(20, multiple_of=3):
        assert [row for batch in batches for row in plain(batch["ids"])] == expected
