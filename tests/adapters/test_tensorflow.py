import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import shardstream as ss

tf = pytest.importorskip("tensorflow")
as_dataset = pytest.importorskip("shardstream.tensorflow").as_dataset

pytestmark = pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")

NUMBERS = ss.from_arrays(np.arange(14)).shuffle(seed=1).batch(4)


def dataset_of(ds, **options):
    return as_dataset(ss.Loader(ds, **{"workers": 0, **options}))


def corpus_of(rows, folder):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ss.open(folder / "rows.jsonl")


def lists(batches):
    return [np.asarray(batch).tolist() for batch in batches]


def epochs_of(ds, count, **options):
    loader = ss.Loader(ds, workers=0, **options)
    return [lists(loader) for _ in range(count)]


@pytest.mark.parametrize("mapped", [False, True])
def test_every_kind_of_field(mapped):
    rows = [
        {
            "text": f"é{n}",
            "raw": b"\xff\0" * n,
            "ids": np.arange(n, dtype=np.int32),
            "words": ["a"] * n,
            "pair": (np.float32([n, n]), n % 2 == 0),
        }
        for n in range(5)
    ]
    ds = ss.from_items(rows)
    dataset = dataset_of((ds.map(dict) if mapped else ds).batch(2, ragged=True))
    spec = dataset.element_spec
    assert spec["text"] == spec["raw"] == tf.TensorSpec([None], tf.string)
    assert spec["ids"] == tf.RaggedTensorSpec([None, None], tf.int32, 1)
    assert spec["words"] == tf.RaggedTensorSpec([None, None], tf.string, 1)
    assert spec["pair"][1] == tf.TensorSpec([None], tf.bool)
    assert len(dataset) == 3
    for row, got in zip(rows, dataset.unbatch(), strict=True):
        assert (got["text"].numpy().decode(), got["raw"].numpy()) == (row["text"], row["raw"])
        assert got["ids"].numpy().tolist() == row["ids"].tolist()
        assert got["words"].numpy().tolist() == [b"a"] * len(row["words"])
        assert got["pair"][0].numpy().tolist() == row["pair"][0].tolist()


def test_a_corpus_is_described_by_its_spec_and_not_by_its_first_batch(tmp_path):
    rows = [{"ids": [], "tags": [], "x": 1, "at": [0, 0], "grid": [[1], [2]]}] * 2
    rows += [{"ids": [1, 2], "tags": ["a"], "x": 0.5, "at": [1, 1], "grid": [[1, 2], [3], []]}]
    dataset = dataset_of(corpus_of(rows, tmp_path).batch(2, ragged=True))
    assert dataset.element_spec["x"] == tf.TensorSpec([None], tf.float64)
    assert dataset.element_spec["at"].shape.as_list() == [None, 2]
    _, last = dataset
    assert [last[name].to_list() for name in ("ids", "tags", "grid")] == [
        [[1, 2]],
        [[b"a"]],
        [[[1, 2], [3], []]],
    ]


@pytest.mark.parametrize(
    ("drop_last", "remainder", "rows", "sizes"),
    [(False, "drop", None, [4, 2]), (True, "drop", 4, [4]), (False, "pad", None, [4, 4])],
)
def test_a_rank_may_have_a_short_batch_where_the_dataset_has_none(
    drop_last, remainder, rows, sizes
):
    ds = ss.from_arrays({"x": np.ones((12, 3))}).batch(4, drop_last=drop_last)
    dataset = dataset_of(ds, rank=1, world_size=2, remainder=remainder)
    assert dataset.element_spec["x"] == tf.TensorSpec([rows, 3], tf.float64)
    assert ("__valid__" in dataset.element_spec) == (remainder == "pad")
    assert ([len(batch["x"]) for batch in dataset], len(dataset)) == (sizes, len(sizes))


@pytest.mark.parametrize("batched", [False, True])
def test_sequences_that_vary_only_after_the_sample(batched, tmp_path):
    ds = corpus_of([{"ids": [1] * (3 if n < 70 else n)} for n in range(72)], tmp_path)
    ds = (ds.padded_batch(2) if batched else ds).map(lambda row: (np.asarray(row["ids"]),))
    dataset = dataset_of(ds)
    assert dataset.element_spec[0].shape.as_list() == [None] * (1 + batched)
    assert [ids.shape[-1] for (ids,) in dataset][-1] == 71


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ({"x": np.ones(3, int)}, r"shape \(3,\) in field 'x'"),
        ({"x": np.full(2, 0.5)}, "float64 in field 'x'"),
        ({"x": ["a", "b"]}, "strings in field 'x'"),
        ({"x": None}, "field 'x', which holds None"),
        ({}, "lacks field 'x'"),
        ({"x": np.ones(2, int), "y": 1}, "has field 'y'"),
    ],
)
def test_a_late_surprise_is_named_and_never_cast(late, message):
    ds = ss.from_items(range(40)).map(lambda n: late if n == 39 else {"x": np.ones(2, int)})
    with pytest.raises(tf.errors.OpError, match=message):
        list(dataset_of(ds))


def test_a_given_spec_is_used():
    ds = ss.from_items(range(1, 4)).map(lambda n: [[1] * n] * 2)
    dataset = as_dataset(ss.Loader(ds, workers=0), element_spec=tf.TensorSpec([2, None], tf.int32))
    assert [tuple(rows.shape) for rows in dataset] == [(2, 1), (2, 2), (2, 3)]


def test_cardinality_without_a_length():
    stream = ss.from_items(range(9)).filter(bool).batch(2)
    assert dataset_of(stream).cardinality() == tf.data.UNKNOWN_CARDINALITY
    assert lists(dataset_of(stream)) == [[1, 2], [3, 4], [5, 6], [7, 8]]
    for ds in NUMBERS.repeat(), stream.repeat():
        assert dataset_of(ds).cardinality() == tf.data.INFINITE_CARDINALITY
        assert len(list(dataset_of(ds).take(9))) == 9
        dataset = dataset_of(ds, steps=3)
        assert (len(dataset), [lists(dataset), lists(dataset)]) == (3, epochs_of(ds, 2, steps=3))


def test_looking_uses_nothing_up():
    calls = []
    ds = NUMBERS.map(lambda batch: (calls.append(np.random.rand()), batch)[1])
    before = np.random.get_state()[1:3]
    dataset = dataset_of(ds)
    assert not calls
    np.testing.assert_equal(np.random.get_state()[1:3], before)
    for _ in range(4):
        next(iter(dataset))
    first, second = epochs_of(NUMBERS, 2)
    assert lists(dataset.repeat(2).prefetch(3)) == first + second != first * 2


def test_a_state_counts_what_the_loop_has_had_and_resumes():
    first, second = epochs_of(NUMBERS, 2)
    loader, resumed = ss.Loader(NUMBERS, workers=0), ss.Loader(NUMBERS, workers=0)
    next(batches := iter(as_dataset(loader).map(tf.identity)))
    resumed.load_state_dict(loader.state_dict())
    del batches
    rest = as_dataset(resumed)
    assert (len(rest), lists(rest)) == (3, first[1:])
    with pytest.raises(tf.errors.OpError, match="Call as_dataset"):
        list(rest)
    assert lists(as_dataset(resumed)) == second


def test_tensors_outlast_the_workers_memory():
    ds = ss.from_items(range(64)).map(lambda n: np.full(1 << 16, n, np.int32)).batch(2)
    with ss.Loader(ds, workers=1) as loader:
        dataset = as_dataset(loader)
        kept = list(dataset)
        list(dataset)
    assert (np.concatenate(kept) == np.arange(64)[:, None]).all()


def test_what_is_refused():
    with pytest.raises(ss.UsageError, match=r"needs an ss\.Loader"):
        as_dataset(NUMBERS)
    with pytest.raises(ss.UsageError, match="element_spec="):
        dataset_of(NUMBERS.take(0))


def test_fit_sees_each_epoch_whole_and_a_classifier_learns(tmp_path):
    """In a process of its own, since Keras keeps the backend that it was first imported with."""
    pytest.importorskip("keras")
    script = """
        import warnings, keras, numpy as np, tensorflow as tf
        import shardstream as ss
        from shardstream.tensorflow import as_dataset
        from tests.support.pictures import labelled_crops

        warnings.simplefilter("error", ss.ShardstreamWarning)
        keras.utils.set_random_seed(0)
        seen = []

        class Logged(keras.Sequential):
            def train_step(self, data):
                tf.numpy_function(lambda x: seen.append(x[:, 0].tolist()), [data[0]], [])
                return super().train_step(data)

        ds = ss.from_arrays((np.arange(14.0)[:, None], np.ones(14))).shuffle().batch(4)
        plain = ss.Loader(ds, workers=0)
        model = Logged([keras.layers.Dense(1)])
        model.compile("adam", "mse", jit_compile=False)
        with ss.Loader(ds, workers=1) as loader:
            validation = as_dataset(ss.Loader(ds, workers=0))
            model.fit(as_dataset(loader), validation_data=validation, epochs=3, verbose=0)
        assert seen == [x[:, 0].tolist() for _ in range(3) for x, _ in plain], seen

        train, test = (
            as_dataset(ss.Loader(part.map(lambda b: (b["image"], b["label"])), workers=0))
            for part in labelled_crops(FOLDER)
        )
        layers = keras.layers
        model = keras.Sequential([
            layers.Rescaling(1 / 64, -2),
            layers.Conv2D(8, 3, activation="relu"),
            layers.Flatten(),
            layers.Dense(4),
        ])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(3e-3), loss, metrics=["accuracy"], jit_compile=False)
        before = model.evaluate(test, verbose=0)[1]
        model.fit(train, epochs=6, verbose=0)
        print(before, model.evaluate(test, verbose=0)[1])
    """
    script = f"FOLDER = {str(tmp_path)!r}\n{textwrap.dedent(script)}"
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"KERAS_BACKEND": "tensorflow"},
        text=True,
    )
    before, after = map(float, printed.split())
    print(f"Accuracy went from {before:.2f} to {after:.2f}.")
    assert before < 0.5 < 0.8 < after
