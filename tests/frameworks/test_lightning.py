from pathlib import Path

import pytest

import shardstream as ss
from tests.support.ranks import on_ranks
from tests.support.training import check_two_epochs, examples, planned, without_length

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
