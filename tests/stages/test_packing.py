import numpy as np
import pytest

import shardstream as ss
from tests.support.plain import plain


def test_concat_cuts_documents_at_row_ends():
    items = [{"ids": ids, "labels": ids, "url": "u"} for ids in ([1, 2], [], [3, 4, 5])]
    ds = ss.from_items(items).pack(5, eos=9, value={"labels": -100}, start={"labels": -100})
    assert plain(list(ds)) == [
        {
            "ids": [1, 2, 9, 9, 3],
            "labels": [-100, 2, 9, -100, -100],
            "segment_ids": [1, 1, 1, 2, 3],
            "position_ids": [0, 1, 2, 0, 0],
        },
        {
            "ids": [4, 5, 9, 0, 0],
            "labels": [-100, 5, 9, -100, -100],
            "segment_ids": [1, 1, 1, 0, 0],
            "position_ids": [0, 1, 2, 0, 0],
        },
    ]


@pytest.mark.parametrize("strategy", ["concat", "fit"])
def test_no_token_is_lost_and_rows_are_full(strategy):
    lengths = np.random.default_rng(0).lognormal(np.log(200), 0.8, 6000).astype(int).clip(1, 1024)
    offsets = np.cumsum([0, *lengths])
    documents = ss.from_arrays(ss.Ragged(np.arange(offsets[-1], dtype=np.int32), offsets))
    (rows,) = documents.pack(1024, strategy=strategy).batch(10**6)
    real = rows["segment_ids"] > 0
    assert rows["tokens"].dtype == np.int32
    assert np.array_equal(np.sort(rows["tokens"][real]), np.arange(offsets[-1]))
    assert real.mean() > 0.98
    firsts = np.sort(rows["tokens"][real & (rows["position_ids"] == 0)])
    assert np.array_equal(firsts, offsets[:-1]) == (strategy == "fit")


def test_each_chunk_pads_its_own_last_row():
    rows = ss.from_items([[1], [2], [3]]).pack(3, chunk=2)
    assert [row["tokens"].tolist() for row in rows] == [[1, 2, 0], [3, 0, 0]]


def test_a_field_of_fixed_shape_is_not_part_of_the_document():
    ds = ss.from_arrays({"ids": ss.Ragged([1, 2, 3], [0, 1, 3]), "vector": np.zeros((2, 7))}).pack(
        3
    )
    assert list(ds.spec) == list(next(iter(ds))) == ["ids", "segment_ids", "position_ids"]


def test_refusals():
    with pytest.raises(ValueError, match="4 values does not fit a row of 3") as caught:
        list(ss.from_items([[1], [1, 2, 3]]).pack(3, strategy="fit", eos=0))
    assert "element 1 " in caught.value.__notes__[0]
    with pytest.raises(ValueError, match="select"):
        list(ss.from_items([{"a": [1], "b": [1, 2]}]).pack(3))


@pytest.mark.parametrize("strategy", ["concat", "fit"])
@pytest.mark.parametrize("eos", [None, 2])
def test_bos_begins_each_document(strategy, eos):
    documents = [[5, 6], [], [], [7]]
    (row,) = ss.from_items(documents).pack(12, strategy=strategy, bos=1, eos=eos)
    segments = [row["tokens"][row["segment_ids"] == n].tolist() for n in range(1, 5)]
    expected = [[1, *document, *([eos] if eos else [])] for document in documents]
    assert segments == expected if strategy == "concat" else sorted(segments) == sorted(expected)


def test_bos_by_field_keeps_the_fields_aligned():
    item = {"ids": [5, 6], "frames": np.ones((2, 2), np.float32)}
    (row,) = ss.from_items([item]).pack(
        4, bos={"ids": 1}, eos={"ids": 2, "frames": 2}, value={"frames": -1}
    )
    assert row["ids"].tolist() == [1, 5, 6, 2]
    assert row["frames"].tolist() == [[-1, -1], [1, 1], [1, 1], [2, 2]]


def test_bos_counts_in_the_length_and_in_a_state():
    ds = ss.from_items([[5, 6]] * 4)
    with pytest.raises(ValueError, match="4 values does not fit a row of 3"):
        list(ds.pack(3, strategy="fit", bos=1, eos=2))
    state = ss.Loader(ds.pack(3), workers=0).state_dict()
    with pytest.raises(ss.ShardstreamError):
        ss.Loader(ds.pack(3, bos=1), workers=0).load_state_dict(state)
