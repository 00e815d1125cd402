"""Padding and packing keep fields aligned, and say so when they would spoil one."""

import warnings

import numpy as np
import pytest

import shardstream as ss
from tests.support.corpora import write_jsonl
from tests.support.plain import epoch, plain
from tests.support.tfrecord import Steps, write_tfrecord


@pytest.fixture(params=["file", "function", "items"])
def source(request, tmp_path):
    """Makes a dataset of some rows, with a spec or without."""

    def make(*rows):
        if request.param == "items":
            return ss.from_items(rows)
        write_jsonl(tmp_path / "rows.jsonl", plain(list(rows)))
        with warnings.catch_warnings(action="ignore"):
            ds = ss.open(tmp_path / "rows.jsonl")
        return ds if request.param == "file" else ds.map(dict)

    return make


def said(ds, workers=0):
    with warnings.catch_warnings(record=True, action="always") as caught:
        epoch(ds, 0, workers)
    return [str(w.message) for w in caught if w.category is ss.ShardstreamWarning]


PADDERS = {
    "pad": lambda ds, **options: ds.pad(8, **options),
    "padded_batch": lambda ds, **options: ds.padded_batch(2, multiple_of=8, **options),
    "bucket_batch": lambda ds, **options: ds.bucket_batch(size=2, multiple_of=8, **options),
}
FILLERS = PADDERS | {
    "pack": lambda ds, **options: ds.pack(8, **options),
    "window": lambda ds, **options: ds.window(8, last="pad", **options),
}


def tokenized(name, values):
    return [{"input_ids": [5, 6, 7][:n], name: values[:n]} for n in (3, 2)]


@pytest.mark.parametrize("stage", FILLERS)
@pytest.mark.parametrize(
    ("name", "value"), [("attention_mask", 1), ("token_type_ids", 1), ("is_answer", 50256)]
)
def test_a_padding_token_in_a_mask_warns(source, stage, name, value):
    ds = source(*tokenized(name, [0, 1, 1]))
    (message,) = said(FILLERS[stage](ds, value=value))
    assert f"value={{'input_ids': {value}, {name!r}: 0}}" in message
    assert not said(FILLERS[stage](ds, value={"input_ids": value}))
    assert not said(FILLERS[stage](ds))


@pytest.mark.parametrize("option", ["bos", "eos", "start"])
def test_a_special_token_in_a_mask_warns(source, option):
    ds = source(*tokenized("loss_mask", [0, 1, 1]))
    (message,) = said(ds.pack(8, **{option: 9}))
    assert f"{option}=9 into field 'loss_mask'" in message
    assert not said(ds.pack(8, **{option: {"input_ids": 9, "loss_mask": 1}}))


def test_a_special_token_suits_labels(source):
    assert not said(source(*tokenized("labels", [5, 6, 7])).pack(8, bos=3, eos=2))


@pytest.mark.parametrize("stage", FILLERS)
def test_labels_padded_with_a_real_label_warn(source, stage):
    ds = source(*tokenized("labels", [-100, 6, 7]))
    (message,) = said(FILLERS[stage](ds))
    assert "value={'labels': -100" in message
    assert not said(FILLERS[stage](ds, value={"labels": -100}))
    assert not said(FILLERS[stage](ds, value={"labels": 0}))


def test_labels_that_eos_leaves_out_warn(source):
    (message,) = said(source(*tokenized("labels", [5, 6, 7])).pack(8, eos={"input_ids": 2}))
    assert "eos={'labels'" in message


@pytest.mark.parametrize("stage", PADDERS)
@pytest.mark.parametrize(
    "array", [np.ones((5, 5, 3), np.uint8), np.ones((3, 5, 5)), np.ones((5, 5)), np.ones(5)]
)
def test_an_array_of_fixed_size_is_not_stretched_unannounced(source, stage, array):
    ds = source(*({"extra": array, "ids": [7] * n} for n in (2, 4)))
    (message,) = said(PADDERS[stage](ds))
    assert "first axis of field 'extra'" in message


def test_naming_the_fields_keeps_an_image_as_it_is():
    image = np.ones((5, 5, 3), np.uint8)
    ds = ss.from_items([{"image": image, "ids": [7] * n} for n in (2, 4)])
    capped = ds.padded_batch(2, multiple_of=8, max_length={"image": 5})
    for batches in ds.pad({"ids": 8}).batch(2), ds.padded_batch(2), capped:
        assert not said(batches)
        assert batches[0]["image"].shape == (2, 5, 5, 3)


@pytest.mark.parametrize("stage", ["pack", "window"])
def test_an_image_as_high_as_the_text_is_long_is_not_cut_unannounced(stage):
    ds = ss.from_items([{"image": np.ones((5, 5, 3), np.uint8), "ids": [7] * 5}])
    (message,) = said(FILLERS[stage](ds))
    assert "first axis of field 'image'" in message


@pytest.mark.parametrize("stage", PADDERS)
def test_real_sequences_are_padded_in_silence(source, stage):
    rows = [
        {"frames": np.ones((n + 2, 4)), "wave": np.ones(7 - n), "ids": [7] * n, "tags": ["a"] * n}
        for n in (1, 3, 2, 2)
    ]
    assert not said(PADDERS[stage](source(*rows), mask=True))


@pytest.mark.parametrize("stage", FILLERS)
@pytest.mark.parametrize("odd", [{}, {"weights": None}, {"weights": [None, 1]}])
def test_a_sequence_that_one_record_lacks_is_not_passed_over_unannounced(source, stage, odd):
    ds = source({"ids": [5, 6, 7], "weights": [0, 1, 1]}, {"ids": [8, 9], **odd})
    try:
        messages = said(FILLERS[stage](ds))
    except ss.ElementError as error:
        messages = [str(error)]
    assert any("'weights'" in message for message in messages)
    assert not said(FILLERS[stage](ds.map(lambda row: {"ids": row["ids"]})))


def test_pack_says_that_chunks_differ_in_their_fields():
    (message,) = said(ss.from_items([{"ids": [1], "weights": [2]}, {"ids": [3]}]).pack(2, chunk=1))
    assert "cannot pack field 'weights'" in message


def test_pack_leaves_out_a_fixed_length_in_silence_only_if_it_is_unrelated(tmp_path):
    rows = [{"ids": [5, 6, 7], "weights": [2] * n, "box": [1] * 9} for n in (3, 3, 2)]
    write_jsonl(tmp_path / "a.jsonl", rows)
    (message,) = said(ss.open(tmp_path / "a.jsonl").pack(6))
    assert "leaves out field 'ids'" in message


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("truncate", ["left", "right"])
@pytest.mark.parametrize("stage", ["pad", "pad_named", "padded_batch", "bucket_batch"])
def test_a_new_mask_keeps_the_zeros_of_a_stored_one(source, side, truncate, stage):
    stored = [[0, 1, 1, 0, 1, 1], [1, 0], [1, 1, 1], []]
    ds = source(
        *({"mask": m, "ids": [10 * n + k for k in range(len(m))]} for n, m in enumerate(stored))
    )
    options = {"side": side, "truncate": truncate, "value": 99, "mask": {"ids": "mask"}}
    batches = {
        "pad": lambda: ds.pad(4, **options).batch(4),
        "pad_named": lambda: ds.pad({"ids": 4}, **options).batch(4),
        "padded_batch": lambda: ds.padded_batch(4, max_length=4, **options),
        "bucket_batch": lambda: ds.bucket_batch("ids", size=4, max_length=4, **options),
    }[stage]()
    assert not said(batches)
    (batch,) = batches
    assert batch["mask"].dtype == batches.spec["mask"].dtype == bool
    # Each id tells its row and its column, and so its stored flag.
    expected = [[i != 99 and stored[i // 10][i % 10] == 1 for i in row] for row in batch["ids"]]
    assert batch["mask"].tolist() == expected
    assert ([0, 1, 2, 3] if truncate == "right" else [2, 3, 4, 5]) in batch["ids"].tolist()


def test_a_stored_mask_may_be_absent_but_not_misaligned(source):
    ds = source({"ids": [5, 6], "mask": [1, 0]}, {"ids": [8]})
    batch = ds.padded_batch(2, mask={"ids": "mask"})[0]
    assert batch["mask"].tolist() == [[True, False], [True, False]]
    with pytest.raises(ss.ElementError, match="stored mask, field 'mask'"):
        ss.from_items([{"ids": [5, 6, 7], "mask": [1, 0]}]).pad(4, mask={"ids": "mask"})[0]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stage", ["padded_batch", "bucket_batch"])
def test_each_warning_comes_once(workers, stage):
    ds = ss.from_items([{"ids": [7] * n, "mask": [1] * n} for n in range(1, 9)] * 40)
    options = {"chunk": 16} if stage == "bucket_batch" else {}
    messages = said(PADDERS[stage](ds, max_length=3, value=9, **options), workers)
    assert sorted("truncate=" in message for message in messages) == [False, True]


@pytest.mark.parametrize("stage", ["padded_batch", "bucket_batch"])
def test_truncate_false_names_the_element(stage):
    ds = ss.from_items([[1], [1, 2, 3, 4]])
    with pytest.raises(ss.ElementError, match="length 4 does not fit in 3") as caught:
        list(PADDERS[stage](ds, max_length=3, truncate=False))
    assert "element 1 " in caught.value.__notes__[0]
    assert not said(PADDERS[stage](ds, max_length=4))
    with pytest.raises(ss.UsageError, match="truncate"):
        PADDERS[stage](ds, truncate="middle")


@pytest.mark.parametrize("side", ["left", "right"])
def test_feature_lists_pad(tmp_path, side):
    records = [
        {"ragged": Steps([7] * (k + 1) for k in range(n)), "flat": Steps(range(1, n + 1))}
        | {"ids": [9] * n}
        for n in (0, 2, 5)
    ]
    ds = ss.open(write_tfrecord(tmp_path / "steps.tfrecord", records))
    batch = ds.pad({"flat": 3, "ids": 3}, side=side, truncate=side).batch(3)[0]
    flat = [[0, 1, 2], [3, 4, 5]] if side == "left" else [[1, 2, 0], [1, 2, 3]]
    assert batch["flat"].tolist() == [[0, 0, 0], *flat]
    assert np.array_equal(batch["ids"] == 9, batch["flat"] > 0)
