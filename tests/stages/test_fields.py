import json
import warnings

import numpy as np
import pytest

import shardstream as ss
from shardstream.stages.base import walk
from shardstream.stages.corpus import Corpus
from tests.support.plain import epoch, plain


@pytest.fixture
def corpus(tmp_path):
    rows = [{"ids": [7] * n, "text": "x" * n, "meta": {"w": [0.5] * n}} for n in (1, 3, 2)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ss.open(tmp_path / "a.jsonl")


def test_pad_sides_masks_and_nested_fields(corpus):
    ds = corpus.pad({"meta.w": 2}, side="left", truncate="left", mask=True, value=-1)
    assert plain(ds[0]) == {
        "ids": [7],
        "text": "x",
        "meta": {"w": [-1, 0.5], "w_mask": [False, True]},
    }
    assert (
        repr(ds.spec)
        == "{'ids': int64[?], 'text': str, 'meta': {'w': float64[2], 'w_mask': bool[2]}}"
    )
    assert ss.from_items([[1, 2, 3]]).pad(2, truncate="left")[0].tolist() == [2, 3]
    assert plain(ss.from_items([[1]]).pad(2, mask=True)[0]) == {
        "value": [1, 0],
        "value_mask": [True, False],
    }


def test_pad_works_on_the_first_axis():
    frames = np.arange(4, dtype=np.float16).reshape(2, 2)
    got = ss.from_items([frames]).pad(3, value=np.nan)[0]
    assert got.dtype == np.float16
    assert np.array_equal(got, [[0, 1], [2, 3], [np.nan, np.nan]], equal_nan=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_cutting_unasked_warns_once(workers):
    with pytest.warns(ss.ShardstreamWarning, match="truncate=") as caught:
        epoch(ss.from_items([[1, 2, 3]] * 500).pad(2).batch(2), 0, workers)
    assert len(caught) == 1


def test_padding_alone_does_not_warn(corpus):
    with warnings.catch_warnings(action="error"):
        assert len(list(corpus.pad(3))) == 3


def test_truncate_false_names_the_record(corpus):
    with pytest.raises(ValueError, match="'ids' of length 3") as caught:
        list(corpus.pad(2, truncate=False).batch(3))
    assert "record 1 of" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (lambda ds: ds.map(lambda e: np.uint8(e["ids"])).pad(3, value=-100), "-100 does not fit"),
        (lambda ds: ds.pad(3, value=0.5), "0.5 does not fit field 'ids'"),
        (lambda ds: ds.pad({"text": 3}), "'text' is of type str"),
        (lambda ds: ds.select("text").pad(3), "no sequence"),
        (lambda ds: ds.pad(3, mask=True).pad({"ids": 3}, mask=True), "overwrite"),
        (lambda ds: ds.rename({"ids": "text"}), "two fields the name 'text'"),
    ],
)
def test_refusals(corpus, stage, message):
    with pytest.raises(ss.ShardstreamError, match=message):
        list(stage(corpus))


@pytest.mark.parametrize(
    "stage",
    [
        lambda ds: ds.select("idz"),
        lambda ds: ds.rename({"idz": "x"}),
        lambda ds: ds.pad({"idz": 3}),
        lambda ds: ds.pad(3, value={"idz": 3}),
        lambda ds: ds.padded_batch(3, mask={"idz": "m"}),
        lambda ds: ds.window(1, fields="idz"),
        lambda ds: ds.bucket_batch("idz", size=2),
        lambda ds: ds.pack(4, start={"idz": 0}),
        lambda ds: ds.train_test_split(0.5, by="idz")[0],
    ],
)
@pytest.mark.parametrize("before", [lambda ds: ds, lambda ds: ds.map(dict)])
def test_an_unknown_field_is_named(corpus, before, stage):
    with pytest.raises(KeyError, match=r"no field 'idz'.*'ids'"):
        list(stage(before(corpus)))


def test_select_reaches_the_decoder_and_keeps_the_order(corpus):
    shuffled = ss.concat([corpus, corpus]).shuffle(seed=2)
    selected = shuffled.select("text")
    assert list(selected) == [{"text": element["text"]} for element in shuffled]
    readers = [stage.reader for stage in walk(selected._stage) if isinstance(stage, Corpus)]
    assert [list(reader.spec) for reader in readers] == [["text"], ["text"]]


@pytest.mark.parametrize("tags", [[[], ["a"]], [["a"], []]])
def test_padding_an_empty_list_among_words_warns(tags):
    ds = ss.from_items([{"ids": [1], "tags": words} for words in tags])
    with pytest.warns(ss.ShardstreamWarning, match=r"pads field 'tags' only.*pad\({name: 2}\)"):
        list(ds.pad(2))
    assert [element["tags"] for element in ds.pad({"ids": 2})] == tags
