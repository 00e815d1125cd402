"""`unique` keeps what a dict of the keys would, and holds only their hashes."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

import shardstream as ss

ROWS = [
    {"id": n, "text": f"t{n * n % 37}", "meta": {"group": n % 3}, "tokens": [n % 4] * (n % 5)}
    for n in range(300)
]


def firsts(rows, key):
    found = {}
    for row in rows:
        found.setdefault(key(row), row["id"])
    return list(found.values())


def ids(ds):
    return [row["id"] for row in ds]


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return ss.open(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("text", lambda row: row["text"]),
        ("tokens", lambda row: tuple(row["tokens"])),
        ("meta", lambda row: row["meta"]["group"]),
        (["text", "meta.group"], lambda row: (row["text"], row["meta"]["group"])),
        (lambda row: row["id"] // 7, lambda row: row["id"] // 7),
    ],
)
def test_the_first_of_each_key_is_kept_in_order(corpus, key, value):
    ds = corpus.unique(key, workers=0)
    assert list(ds) == [ROWS[n] for n in firsts(ROWS, value)]
    assert len(ds) == len(set(map(value, ROWS)))


def test_workers_executors_and_ranks_agree(corpus):
    with ThreadPoolExecutor(2) as executor:
        ways = {"workers": 0}, {"workers": 2}, {"executor": executor}
        made = [corpus.unique(["text", "tokens"], **how) for how in ways]
    expected = firsts(ROWS, lambda row: (row["text"], *row["tokens"]))
    for rank, ds in enumerate(made):
        loader = ss.Loader(ds, workers=0, rank=rank, world_size=3, remainder="uneven")
        loader.load_state_dict(ss.Loader(made[0]).state_dict())
        assert ids(loader) == expected[rank::3]


def test_an_unknown_length_is_counted_first(corpus):
    ds = corpus.filter(lambda row: row["id"] > 50).unique("text", workers=0)
    assert ids(ds) == firsts(ROWS[51:], lambda row: row["text"])
    assert len(ds) == 19


def test_it_stays_unique_in_every_epoch_after_a_shuffle(corpus):
    loader = ss.Loader(corpus.shuffle().unique("text", workers=0).shuffle(), workers=0)
    for _ in range(2):
        assert sorted(row["text"] for row in loader) == sorted({row["text"] for row in ROWS})


def test_equal_keys_are_equal_whatever_their_types():
    noon = datetime(2020, 1, 2, 12)
    groups = [
        [1, np.int64(1), np.uint8(1), 1.0, np.float32(1), True, Decimal("1.0"), np.array(1)],
        [0, -0.0, np.False_],
        [0.5, np.float16(0.5), Decimal("0.50"), np.longdouble(0.5)],
        [float("nan"), np.float32("nan")],
        [float("inf"), Decimal("inf")],
        [2**63 + 1, np.uint64(2**63 + 1)],
        [2**63],
        ["1", np.str_("1")],
        [b"1", np.bytes_(b"1"), bytearray(b"1")],
        [None],
        [""],
        ["\ud800"],
        [[], np.zeros(0)],
        [[1, 2], (1, 2.0), np.int8([1, 2]), np.float64([1, 2]), [np.int32(1), 2]],
        [[[1, 2]], np.array([[1, 2]])],
        [["ab", "c"], np.array(["ab", "c"])],
        [["a", "bc"]],
        [[*range(100), 0]],
        [[*range(100), 1]],
        [{"a": 1, "b": 2}, {"b": 2.0, "a": 1}],
        [{1, 9}, frozenset([9, 1])],
        [date(2020, 1, 2), np.datetime64("2020-01-02", "ns")],
        ["2020-01-02"],
        [noon, np.datetime64(noon, "ns"), np.datetime64(noon, "h"), noon.replace(tzinfo=UTC)],
        [noon.replace(hour=9), noon.replace(tzinfo=timezone(timedelta(hours=3)))],
        [[noon], np.array([noon], "M8[ns]")],
        [timedelta(seconds=1), np.timedelta64(1000, "ms")],
        [Path("a"), Path("./a")],
    ]
    rows = [{"id": n, "key": key} for n, group in enumerate(groups) for key in group]
    assert ids(ss.from_items(rows).unique("key", workers=0)) == list(range(len(groups)))


def test_the_nanoseconds_of_pandas_times_tell_keys_apart():
    pd = pytest.importorskip("pandas")
    groups = [[pd.NaT, np.datetime64("NaT", "ns")]]
    for n in 1000, 1001, 1002:
        groups.append([pd.Timestamp(n), pd.Timestamp(n, tz="Asia/Tokyo"), np.datetime64(n, "ns")])
        groups.append([pd.Timedelta(n), np.timedelta64(n, "ns")])
    rows = [{"id": n, "key": key} for n, group in enumerate(groups) for key in group]
    assert ids(ss.from_items(rows).unique("key", workers=0)) == list(range(len(groups)))


def test_equal_keys_are_equal_whatever_their_files(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    table = pytest.importorskip("pyarrow").table({"id": np.int16([1, 3]), "text": ["é", "c"]})
    parquet.write_table(table, tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text('{"id": 1, "text": "\\u00e9"}\n{"id": 2, "text": "b"}\n')
    (tmp_path / "a.csv").write_text("id,text\n3.0,c\n2.0,b\n4.0,d\n")
    ds = ss.concat([ss.open(tmp_path / f"a.{kind}") for kind in ("jsonl", "parquet", "csv")])
    assert ids(ds.unique(["id", "text"], workers=0)) == [1, 2, 3, 4]


def test_memory_does_not_grow_with_the_keys():
    def peak(count):
        tracemalloc.start()
        try:
            ss.from_items(range(count)).unique(lambda n: f"{n:>2000}", workers=0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30_000) - peak(1000) < 60 * 29_000


def test_nothing_and_bad_keys(corpus):
    assert len(corpus.take(0).unique("text")) == 0
    with pytest.raises(ss.UnknownFieldError, match="txt"):
        corpus.unique("txt")
    with pytest.raises(ss.ElementError, match=r"(?s)not object.*record 0 of"):
        corpus.unique(lambda row: object(), workers=0)
    with pytest.raises(ss.UnknownLengthError, match="endless"):
        corpus.repeat().unique("text")
    for key in None, []:
        with pytest.raises(ss.UsageError, match="a list of fields"):
            corpus.unique(key)
