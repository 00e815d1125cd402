import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import shardstream as ss
from tests.support.training import check_two_epochs, examples, planned, without_length

pytest.importorskip(os.environ.setdefault("KERAS_BACKEND", "jax"))
keras = pytest.importorskip("keras")
Loader = pytest.importorskip("shardstream.keras").Loader

pytestmark = pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")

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
