"""Files are decoded straight into padded rows. The result is that of padding lists by hand."""

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardstream as ss
from shardstream import _core
from tests.support.corpora import write, write_jsonl
from tests.support.plain import epoch, plain
from tests.support.tfrecord import write_tfrecord

WRITERS = {
    "jsonl": write_jsonl,
    "msgpack": lambda path, rows: write(path, b"".join(map(msgpack.packb, rows))),
    "tfrecord": lambda path, rows: write_tfrecord(
        path, [row | {"weights": np.float32(row["weights"])} for row in rows]
    ),
}


def records(seed):
    rng = np.random.default_rng(seed)
    return [
        {
            "ids": (rng.integers(-3, 1 << 62, size) >> rng.choice([20, 46, 46, 46, 55], size)),
            "n": n,
            "weights": rng.integers(-999, 999, 1 + size // 2) / 8,
        }
        for n, size in enumerate([0, 1, 300, *rng.integers(0, 120, 37)])
    ]


def padded(row, length, value=0, side="right", truncate="right"):
    row = row[:length] if truncate == "right" else row[-length:]
    filling = [value] * (length - len(row))
    return row + filling if side == "right" else filling + row


@pytest.fixture(scope="module", params=WRITERS)
def corpus(request, tmp_path_factory):
    rows, folder = plain(records(0)), tmp_path_factory.mktemp("corpus")
    WRITERS[request.param](folder / f"a.{request.param}", rows)
    return ss.open(ss.index(folder)), rows


@settings(max_examples=60)
@given(
    length=st.integers(1, 130),
    value=st.sampled_from([0, -1, -100, 50_256]),
    side=st.sampled_from(["left", "right"]),
    truncate=st.sampled_from(["left", "right"]),
    vectors=st.booleans(),
)
def test_every_way_of_padding(corpus, length, value, side, truncate, vectors):
    ds, rows = corpus
    expected = [
        {
            "n": row["n"],
            **{k: padded(row[k], length, value, side, truncate) for k in ("ids", "weights")},
            "real": padded([True] * len(row["ids"]), length, False, side),
        }
        for row in rows
    ]
    _core.use_vectors(vectors)
    try:
        got = list(ds.pad(length, value=value, side=side, truncate=truncate, mask={"ids": "real"}))
    finally:
        _core.use_vectors(True)
    assert plain(got) == expected


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "between",
    [
        lambda ds: ds.shuffle(seed=1).repeat(3),
        lambda ds: ss.concat([ds, ds[::-1]]).shuffle(),
        lambda ds: ss.mix([ds, ds.take(7)], [2, 1], length=500),
        lambda ds: ds.select("ids", "n").skip(3),
        lambda ds: ds.rename({"ids": "weights", "weights": "ids"}),
        lambda ds: ds.pad({"ids": 20}, truncate="left", value=5),
    ],
)
def test_through_other_stages(corpus, between, workers):
    ds = between(corpus[0])
    batches = epoch(ds.pad({"ids": 64}, truncate="right").select("ids").batch(9), workers=workers)
    got = [row for batch in batches for row in batch["ids"]]
    assert got == [padded(plain(element["ids"]), 64) for element in ds]


def test_too_long_a_row_is_blamed_by_its_whole_length(corpus):
    with pytest.raises(ss.ElementError, match="'ids' of length 300") as caught:
        list(corpus[0].pad({"ids": 200}, truncate=False).batch(40))
    assert "record 2 of" in caught.value.__notes__[0]


def test_fields_that_are_converted_nested_or_bare(tmp_path):
    rows = [{"a": [1, 2, 3], "b": [7], "in": {"c": [True]}}, {"a": [], "in": {"c": [False] * 3}}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    ds = ss.open(path, fields={"a": np.int16, "b": np.int64, "in": None}, defaults={"b": [9, 9]})
    batch = ds.pad(2, value=1, truncate="left").batch(2)[0]
    assert batch["a"].dtype == np.int16
    assert plain(batch) == {
        "a": [[2, 3], [1, 1]],
        "b": [[7, 1], [9, 9]],
        "in": {"c": [[True, True], [False, False]]},
    }
    bare = write_jsonl(tmp_path / "b.jsonl", [[1.5, 2, 3.5], []])
    assert plain(ss.open(bare).pad(2, truncate="right").batch(2)[0]) == [[1.5, 2], [0, 0]]
    named = ss.open(bare, origin=True).pad(2, truncate="left").batch(2)[0]
    assert plain(named["value"]) == [[2, 3.5], [0, 0]]


def test_written_arrays(tmp_path):
    rows = [{"x": np.arange(n, dtype=np.uint16), "y": ([1] * n, 0)} for n in (3, 0, 1)]
    batch = ss.from_items(rows).write(tmp_path / "out").pad(2, truncate="left").batch(3)[0]
    assert plain(batch) == {"x": [[1, 2], [0, 0], [0, 0]], "y": ([[1, 1], [0, 0], [1, 0]], [0] * 3)}


@pytest.mark.parametrize("dtype", ["?", "i1", "<u2", ">i4", "f2", "f8", "c8", "c16"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("truncate", ["left", "right"])
def test_written_arrays_of_every_width(tmp_path, dtype, side, truncate):
    rows = [(np.arange(n) % 3).astype(dtype) for n in (8, 0, 1, 5, 4)]
    expected = [padded(row.tolist(), 5, 1, side, truncate) for row in rows]
    for name, wrap in [("bare", lambda x: x), ("nested", lambda x: {"a": {"b": x}, "c": (x, 0)})]:
        ds = ss.from_items([*map(wrap, rows)]).write(tmp_path / name, workers=0)
        batch = ds.pad(5, value=1, side=side, truncate=truncate).batch(5)[0]
        for array in [batch] if name == "bare" else [batch["a"]["b"], batch["c"][0]]:
            assert (array.dtype, array.tolist()) == (dtype, expected)
        with pytest.raises(ss.ElementError, match="length 8"):
            ds.pad(5, truncate=False)[0]
