import os
import pickle
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

import shardstream as ss
from tests.support.training import check_two_epochs, examples, planned, without_length

pytest.importorskip(os.environ.setdefault("KERAS_BACKEND", "jax"))
keras = pytest.importorskip("keras")
Loader = pytest.importorskip("shardstream.keras").Loader

pytestmark = pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")

BACKENDS = {"jax", "tensorflow", "torch"}
BATCHES = examples(14).shuffle().batch(4)


class Log(keras.layers.Layer):
    """Keeps the ids of each training step in a weight, so that it sees what the model does."""

    def build(self, _):
        self.ids = self.add_weight((16, 4), keras.initializers.Constant(-1), trainable=False)
        self.count = self.add_weight((), "zeros", dtype="int32", trainable=False)

    def call(self, ids, training=False):
        if training:
            row = keras.ops.transpose(ids)
            self.ids.assign(keras.ops.slice_update(self.ids.value, (self.count.value, 0), row))
            self.count.assign_add(1)
        return ids

    def steps(self):
        return [[int(n) for n in row if n >= 0] for row in self.ids.numpy()[: int(self.count)]]


def pairs(ds):
    return ds.map(lambda batch: (batch["ids"][:, None].astype(np.float32), batch["y"]))


def compiled(**options):
    model = keras.Sequential([Log(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-3), "mse", **options)
    return model


def fit(loader, model=None, **options):
    model = model or compiled()
    model.fit(loader, verbose=0, **options)
    return model.layers[0].steps()


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="only JAX has distributions")
def test_a_distribution_over_one_hosts_devices():
    with keras.distribution.DataParallel().scope():
        assert fit(Loader(pairs(BATCHES), workers=0)) == planned(BATCHES, 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_two_epochs(workers):
    model = compiled()
    with Loader(pairs(BATCHES), workers=workers) as loader:
        steps = fit(loader, model, epochs=2, validation_data=Loader(pairs(BATCHES), workers=0))
    check_two_epochs([steps], count=14, steps=4)
    assert steps == planned(BATCHES, 2)
    assert int(model.optimizer.iterations) == 8
    assert len(model.history.history["val_loss"]) == 2


def test_several_steps_per_execution():
    ds = examples(16).shuffle().batch(4)
    steps = fit(Loader(pairs(ds), workers=0), compiled(steps_per_execution=2), epochs=2)
    assert steps == planned(ds, 2)


def test_steps_per_epoch_goes_on_where_it_was():
    steps = fit(Loader(pairs(BATCHES), workers=0), epochs=4, steps_per_epoch=2)
    assert steps == planned(BATCHES, 2)


@pytest.mark.parametrize("in_keras", [True, False])
def test_an_endless_dataset(in_keras):
    ds = without_length(examples(14).shuffle()).repeat().batch(4)
    loader = Loader(pairs(ds), workers=0, steps=None if in_keras else 3)
    steps = fit(loader, epochs=2, steps_per_epoch=3 if in_keras else None, shuffle=False)
    assert steps == planned(ds, 2, steps=3)


def test_resume_at_an_epoch():
    loader = Loader(pairs(BATCHES), workers=0)
    loader[0]
    loader = pickle.loads(pickle.dumps(loader))
    loader[0]
    loader.set_epoch(1)
    assert fit(loader, epochs=2, initial_epoch=1) == planned(BATCHES, 2)[4:]


def test_evaluate_and_predict_agree_with_arrays():
    model, (x, y) = compiled(), pairs(examples(14).batch(14))[0]
    loader = Loader(pairs(examples(14).batch(4)), workers=0)
    for _ in range(2):
        np.testing.assert_allclose(model.predict(loader, verbose=0), model.predict(x, verbose=0))
        loss = model.evaluate(x, y, verbose=0)
        assert model.evaluate(loader, verbose=0) == pytest.approx(loss, rel=1e-5)


def test_what_keras_cannot_do_exactly_is_refused(monkeypatch):
    with pytest.raises(ss.UnknownLengthError, match="counted"):
        fit(Loader(pairs(without_length(BATCHES)), workers=0))
    loader = Loader(pairs(BATCHES), workers=0)
    loader.seek(1)
    with pytest.raises(ss.UsageError, match="whole epochs"):
        fit(loader)
    sharding = SimpleNamespace(auto_shard_dataset=True, num_data_shards=2)
    monkeypatch.setattr(keras.distribution, "distribution", lambda: sharding)
    with pytest.raises(ss.UsageError, match="auto_shard_dataset=False"):
        _ = loader.num_batches


def sentences(lengths):
    return ss.from_items([{"x": [n % 3 + 1] * n, "y": [n / 10]} for n in lengths])


def as_pairs(ds):
    return ds.map(lambda batch: (batch["x"], batch["y"]))


LATE = [3] * 70 + [5, 2, 7, 7, 4]
VARYING = {
    "padded": as_pairs(sentences(LATE).padded_batch(2)),
    "tuples": ss.from_items([([1] * n, [0.5]) for n in LATE]).padded_batch(2),
    "no spec": as_pairs(sentences(LATE).map(dict).padded_batch(2)),
    "buckets": as_pairs(sentences(LATE).bucket_batch("x", size=2).counted()),
    "made by a function": ss.from_items([3, 3, 3, 5]).map(
        lambda n: (np.ones((2, n), np.int64), np.ones((2, 1)))
    ),
}


@pytest.mark.parametrize("ds", VARYING.values(), ids=VARYING)
def test_batches_whose_shapes_vary(ds):
    layers = keras.layers
    model = keras.Sequential([layers.Embedding(4, 2), layers.GlobalAveragePooling1D()])
    model.add(layers.Dense(1))
    model.compile("sgd", "mse")
    model.fit(Loader(ds, workers=0), validation_data=Loader(ds, workers=0), epochs=2, verbose=0)
    assert int(model.optimizer.iterations) == 2 * len(ds)
    expected = np.concatenate([model.predict_on_batch(x) for x, _ in ds])
    np.testing.assert_allclose(model.predict(Loader(ds, workers=0), verbose=0), expected, atol=1e-6)


def test_features_beside_sequences_keep_their_width():
    class Both(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.dense = keras.layers.Embedding(4, 1), keras.layers.Dense(1)

        def call(self, x):
            return keras.ops.mean(self.embed(x[0]), axis=1) + self.dense(x[1])

    ds = sentences(LATE).padded_batch(2)
    ds = ds.map(lambda batch: ((batch["x"], np.ones((len(batch["x"]), 6))), batch["y"]))
    model = Both()
    model.compile("sgd", "mse")
    model.fit(Loader(ds, workers=0), verbose=0)
    assert int(model.optimizer.iterations) == len(ds)


def test_looking_at_shapes_uses_up_no_epoch():
    ds = examples(8).shuffle().batch(4)
    assert fit(Loader(pairs(ds), workers=0), epochs=3) == planned(ds, 3)


@pytest.mark.parametrize("backend", sorted(BACKENDS - {keras.backend.backend()}))
def test_the_other_backends(backend):
    if not find_spec(backend):
        pytest.skip(f"{backend} is not installed.")
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not other_backends"]
    environment = os.environ | {"KERAS_BACKEND": backend}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
