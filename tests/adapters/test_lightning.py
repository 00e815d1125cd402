import pickle
import tomllib
from importlib import import_module, metadata
from pathlib import Path

import pytest

import shardstream as ss
from tests.support.ranks import on_ranks
from tests.support.training import (
    check_resumed_stream,
    check_two_epochs,
    examples,
    planned,
    stream,
    without_length,
)

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")
Loader = pytest.importorskip("shardstream.torch").Loader

pytestmark = pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")

KNOWN = examples(14).shuffle().batch(4)
UNKNOWN = without_length(examples(14).shuffle()).batch(4)
both = pytest.mark.parametrize("ds", [KNOWN, UNKNOWN], ids=["known", "unknown"])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.steps, self.validated = torch.nn.Linear(2, 1), [], []

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.layer(batch["x"]), batch["y"])
        self.steps.append([batch["ids"].tolist(), loss.item()])
        return loss

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated += batch["ids"].tolist()

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Scheduled(Model):
    def configure_optimizers(self):
        self.expected = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def trainer(folder=None, save=None, **options):
    saver = lightning.pytorch.callbacks.ModelCheckpoint
    return lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(save),
        callbacks=[saver(folder, "{step}", save_top_k=-1, **save)] if save else [],
        **options,
    )


def fit(ds, folder=None, save=None, resume=None, kind=Model, **options):
    model, loader = kind(), Loader(ds, workers=0)
    path = None if resume is None else Path(folder, f"step={resume}.ckpt")
    validation = Loader(examples(10).batch(2), workers=0)
    trainer(folder, save, **options).fit(model, loader, validation, ckpt_path=path)
    return model


def ids(steps):
    return [ids for ids, _ in steps]


@both
def test_two_epochs(ds):
    model = fit(ds, max_epochs=2)
    check_two_epochs([ids(model.steps)], count=14, steps=4)
    assert ids(model.steps) == planned(ds, 2)
    assert model.validated == 2 * list(range(10))


def test_the_steps_are_known_beforehand():
    model, run = Scheduled(), trainer(max_epochs=2, accumulate_grad_batches=3)
    run.fit(model, Loader(KNOWN))
    assert model.expected == run.global_step == 4


EACH_STEP = {"every_n_train_steps": 1}
EACH_EPOCH = {"save_on_train_epoch_end": True}
EACH_VALIDATION = {"save_on_train_epoch_end": False}


@both
@pytest.mark.parametrize("until", [{"max_epochs": 3}, {"max_steps": 12}], ids=str)
@pytest.mark.parametrize(
    ("save", "options", "steps"),
    [
        (EACH_STEP, {}, [1, 3, 4, 6]),
        (EACH_STEP, {"limit_val_batches": 0}, [2, 4]),
        (EACH_EPOCH, {}, [4, 8]),
        (EACH_EPOCH, {"limit_val_batches": 0}, [4]),
        (EACH_VALIDATION, {}, [4]),
        (EACH_VALIDATION, {"val_check_interval": 2}, [2, 4, 6]),
    ],
    ids=[
        "step",
        "step, no validation",
        "epoch",
        "epoch, no validation",
        "validation",
        "mid-epoch validation",
    ],
)
def test_resume(tmp_path, ds, until, save, options, steps):
    whole = fit(ds, tmp_path, save, **until, **options).steps
    for step in steps:
        assert fit(ds, tmp_path, resume=step, **until, **options).steps == whole[step:], step


@both
@pytest.mark.parametrize(("save", "step"), [(EACH_STEP, 3), (EACH_STEP, 6), (EACH_EPOCH, 4)])
def test_resume_of_a_model_that_asks_for_the_number_of_steps(tmp_path, ds, save, step):
    whole = fit(ds, tmp_path, save, kind=Scheduled, max_epochs=3).steps
    assert fit(ds, tmp_path, resume=step, kind=Scheduled, max_epochs=3).steps == whole[step:]


@both
def test_a_run_cut_by_max_steps_goes_on_where_it_was(tmp_path, ds):
    whole = fit(ds, max_steps=12).steps
    fit(ds, tmp_path, EACH_EPOCH, max_steps=2)
    assert fit(ds, tmp_path, EACH_STEP, resume=2, max_steps=12).steps == whole[2:]
    assert fit(ds, tmp_path, resume=7, max_steps=12).steps == whole[7:]


@both
def test_short_epochs_each_have_a_new_order(tmp_path, ds):
    options = {"max_epochs": 3, "limit_train_batches": 3}
    whole = fit(ds, tmp_path, EACH_STEP, **options).steps
    assert ids(whole) == planned(ds, 3, steps=3)
    for step in 2, 3:
        assert fit(ds, tmp_path, resume=step, **options).steps == whole[step:]


def test_a_limited_validation_reads_the_same_batches_and_does_not_warn():
    model = fit(KNOWN, max_epochs=1, val_check_interval=1, limit_val_batches=2)
    assert model.validated == [0, 1, 2, 3] * 4


def test_a_lightning_that_cannot_resume_says_so_before_it_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(lightning, "__version__", "2.4.0")
    with pytest.warns(ss.ShardstreamWarning, match="lightning>=2.5"):
        assert ids(fit(KNOWN, tmp_path, EACH_STEP, max_epochs=1).steps) == planned(KNOWN, 1)
    with pytest.raises(ss.UsageError, match=r"lightning>=2\.5"):
        fit(KNOWN, tmp_path, resume=2, max_epochs=1)


def test_a_trainer_that_runs_as_one_process_is_believed_under_a_launcher(monkeypatch):
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setenv("PMI_SIZE", "2")
    assert sum(map(len, ids(fit(KNOWN, max_epochs=1).steps))) == 14
    with pytest.warns(ss.ShardstreamWarning, match="rank=") as caught:
        len(Loader(KNOWN))
    assert caught[0].filename == __file__


def test_predict_moves_ragged_batches():
    lists = [[1], [2, 3], [4]]
    batches = trainer().predict(Model(), Loader(ss.from_items(lists).batch(2, ragged=True)))
    assert [row for batch in batches for row in batch.tolist()] == lists


def on_two_devices(folder):
    ds, options = examples(30).shuffle().batch(4), {"devices": 2, "strategy": "ddp"}
    whole = fit(ds, f"{folder}/steps", EACH_STEP, max_epochs=2, **options).steps
    fit(ds, f"{folder}/epochs", EACH_EPOCH, max_epochs=1, **options)
    middle = fit(ds, f"{folder}/steps", resume=3, max_epochs=2, **options).steps
    return whole, middle, fit(ds, f"{folder}/epochs", resume=4, max_epochs=2, **options).steps


def test_two_ranks_that_lightning_starts_after_the_loader_is_made(tmp_path):
    ranks = on_ranks(on_two_devices, tmp_path, ranks=None)
    assert len(ranks) == 2
    check_two_epochs([ids(whole) for whole, _, _ in ranks], count=30, steps=4)
    for whole, middle, end in ranks:
        assert (middle, end) == (whole[3:], whole[4:])


def local_on_two_devices(folder):
    def run(ds, sharding, **options):
        model, options = Model(), {"devices": 2, "strategy": "ddp", "max_steps": 5, **options}
        training = Loader(ds, workers=0, sharding=sharding)
        validation = Loader(examples(8).batch(2), workers=0, sharding=sharding)
        path = options.pop("resume", None)
        trainer(folder, None if path else EACH_STEP, **options).fit(
            model, training, validation, ckpt_path=path
        )
        return ids(model.steps), model.validated

    known = run(examples(16).batch(4), "local", max_epochs=1, max_steps=-1)
    endless = without_length(examples(600)).repeat().batch(4)
    folder = f"{folder}/stream"
    whole, resume = run(endless, "local")[0], f"{folder}/step=2.ckpt"
    return known, whole, *(run(endless, one, resume=resume)[0] for one in ("local", "stride"))


def test_local_sharding_trains_validates_and_resumes(tmp_path):
    known, whole, resumed, by_stride = zip(
        *on_ranks(local_on_two_devices, tmp_path, ranks=None), strict=True
    )
    assert known == (
        [[[0, 1, 2, 3], [8, 9, 10, 11]], [0, 1, 4, 5]],
        [[[4, 5, 6, 7], [12, 13, 14, 15]], [2, 3, 6, 7]],
    )
    assert resumed == (whole[0][2:], whole[1][2:])
    check_resumed_stream([steps[:2] for steps in whole], by_stride, 40)


class TensorParallel(Model):
    def configure_model(self):
        """The layer is left whole. Only the mesh matters to the data."""


def on_a_mesh(folder):
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 2)
    model, loader = TensorParallel(), Loader(examples(32).shuffle().batch(4), workers=0)
    run = trainer(max_epochs=2, devices=4, strategy=strategy)
    run.fit(model, loader, Loader(examples(8).batch(2), workers=0))
    return ids(model.steps), model.validated, len(loader)


def test_tensor_parallel_ranks_get_the_same_batches(tmp_path):
    ranks = on_ranks(on_a_mesh, tmp_path, ranks=4)
    assert (ranks[0], ranks[2]) == (ranks[1], ranks[3])
    check_two_epochs([ranks[0][0], ranks[2][0]], count=32, steps=4)
    assert sorted(ranks[0][1] + ranks[2][1]) == sorted(2 * list(range(8)))
    assert ranks[0][2] == 4


def fit_stream(folder, devices, save=None, resume=None, **options):
    model, loader = Model(), Loader(stream(48), workers=0, remainder="uneven")
    strategy = "ddp" if devices > 1 else "auto"
    run = trainer(folder, save, devices=devices, strategy=strategy, max_epochs=1, **options)
    run.fit(model, loader, ckpt_path=resume and Path(folder, f"step={resume}.ckpt"))
    return ids(model.steps)


def stream_on_two_devices(folder):
    options = {"limit_val_batches": 0, "max_steps": 4}
    return fit_stream(folder, 2, EACH_STEP, **options), fit_stream(folder, 2, resume=2, **options)


def test_a_stream_resumes_on_the_same_ranks_and_on_fewer(tmp_path):
    ranks = on_ranks(stream_on_two_devices, tmp_path, ranks=2)
    assert [resumed for _, resumed in ranks] == [whole[2:] for whole, _ in ranks]
    rest = fit_stream(tmp_path, 1, resume=2, limit_val_batches=0)
    check_resumed_stream([whole[:2] for whole, _ in ranks], [rest], 48)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_declared_entry_point_gives_the_callback_that_trainers_get(package):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    group = f"{package}.callbacks_factory"
    declared = metadata.EntryPoint("", project["entry-points"][group]["shardstream"], group)
    callback = pickle.loads(pickle.dumps(declared.load()()))
    module = import_module(package)
    assert isinstance(callback, module.Callback)
    assert [type(x) for x in module.Trainer(logger=False).callbacks].count(type(callback)) == 1
