from pathlib import Path

import numpy as np
import pytest

import shardstream as ss
from tests.support.ranks import on_ranks
from tests.support.training import check_two_epochs, examples, planned, without_length

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
TrainerMixin = pytest.importorskip("shardstream.hf").TrainerMixin
Loader = pytest.importorskip("shardstream.torch").Loader

ELEMENTS = examples(18).rename({"y": "labels"})
SHUFFLED = ELEMENTS.shuffle()


class Trainer(TrainerMixin, transformers.Trainer):
    pass


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.dropout, self.steps = torch.nn.Linear(2, 1), torch.nn.Dropout(0.2), []

    def forward(self, ids, x, labels):
        loss = torch.nn.functional.mse_loss(self.layer(self.dropout(x)), labels)
        if self.training:
            self.steps.append([ids.tolist(), loss.item()])
        return {"loss": loss, "ids": ids}


def trainer(folder, ds=None, kind=Trainer, given=None, **arguments):
    defaults = {
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "save_steps": 1,
        "num_train_epochs": 2,
        "learning_rate": 0.1,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
    }
    arguments = transformers.TrainingArguments(str(folder), **defaults | arguments)
    return kind(Model(), arguments, train_dataset=ds, **given or {})


def train(folder, ds, resume=None, **arguments):
    run = trainer(folder, ds, **arguments | ({"save_strategy": "no"} if resume else {}))
    run.train(resume and f"{folder}/checkpoint-{resume}")
    run.accelerator.wait_for_everyone()
    return run.model.steps


def ids(steps):
    return [ids for ids, _ in steps]


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("ds", [SHUFFLED, SHUFFLED.batch(4)], ids=["elements", "batches"])
def test_two_epochs_and_a_resume_from_every_step(tmp_path, ds, accumulated):
    whole = train(tmp_path, ds, gradient_accumulation_steps=accumulated)
    check_two_epochs([ids(whole)], count=18, steps=5)
    assert ids(whole) == planned(SHUFFLED.batch(4), 2)
    for step, done in enumerate(range(1, 7) if accumulated == 1 else [2, 4, 5, 7, 9], 1):
        assert train(tmp_path, ds, step, gradient_accumulation_steps=accumulated) == whole[done:]


def test_a_resume_reads_nothing_that_was_trained_on(tmp_path):
    read = []
    ds = SHUFFLED.map(lambda element: read.append(element["ids"]) or element).batch(4)
    whole = train(tmp_path, Loader(ds, workers=0), num_train_epochs=1)
    read.clear()
    assert train(tmp_path, Loader(ds, workers=0), 3, num_train_epochs=1) == whole[3:]
    assert sorted(read) == sorted(n for step in ids(whole[3:]) for n in step)


@pytest.mark.parametrize(
    "ds",
    [without_length(SHUFFLED), SHUFFLED.repeat(), without_length(SHUFFLED).repeat()],
    ids=["unknown", "endless", "both"],
)
def test_resume_without_a_length(tmp_path, ds):
    whole = train(tmp_path, Loader(ds.batch(4), workers=0), max_steps=12)
    assert len(whole) == 12
    assert ids(whole[:4]) != ids(whole[5:9])
    for step in 3, 5, 7:
        assert train(tmp_path, Loader(ds.batch(4), workers=0), step, max_steps=12) == whole[step:]


def test_a_random_collator_gets_the_models_fields_and_resumes_exactly(tmp_path):
    def collate(elements):
        assert [set(element) for element in elements] == [{"ids", "x", "labels"}] * len(elements)
        batch = transformers.default_data_collator(elements)
        return batch | {"x": batch["x"] + torch.rand(1)}

    ds = SHUFFLED.map(lambda element: element | {"note": "unused"})
    whole = train(tmp_path, ds, given={"data_collator": collate})
    assert train(tmp_path, ds, 3, given={"data_collator": collate}) == whole[3:]


def test_a_resume_that_would_not_be_exact_is_refused(tmp_path):
    whole = train(tmp_path, SHUFFLED.batch(4))
    with pytest.raises(ss.UsageError, match="another corpus, seed or order"):
        train(tmp_path, ELEMENTS.shuffle(seed=1).batch(4), 2)
    with pytest.raises(ss.UsageError, match="Keep batch size x ranks"):
        train(tmp_path, SHUFFLED.batch(3), 2)
    halves = ids(train(tmp_path, SHUFFLED.batch(2), 2, gradient_accumulation_steps=2))
    assert np.concatenate(halves).tolist() == np.concatenate(ids(whole[2:])).tolist()
    Path(tmp_path, "checkpoint-2", "loader_state_0.json").unlink()
    with pytest.raises(ss.UsageError, match="holds no loader's state"):
        train(tmp_path, SHUFFLED.batch(4), 2)
    assert ids(train(tmp_path, SHUFFLED.batch(4), 2, ignore_data_skip=True)) == ids(whole[:8])


def test_other_datasets_are_left_to_the_trainer(tmp_path):
    items = list(ELEMENTS)
    whole = train(tmp_path, items, kind=transformers.Trainer)
    assert train(tmp_path, items) == whole
    assert train(tmp_path, items, 2) == train(tmp_path, items, 2, kind=transformers.Trainer)


@pytest.mark.parametrize("source", [ss.Loader(ELEMENTS.batch(4)), Loader(ELEMENTS)])
def test_a_loader_of_the_wrong_kind_is_refused(tmp_path, source):
    with pytest.raises(ss.UsageError, match="Loader of batches"):
        train(tmp_path, source)


@pytest.mark.parametrize("ds", [ELEMENTS, ELEMENTS.batch(7)], ids=["elements", "batches"])
def test_evaluation_agrees_with_the_plain_trainer(tmp_path, ds):
    expected = trainer(tmp_path, kind=transformers.Trainer).evaluate(list(ELEMENTS))["eval_loss"]
    run = trainer(tmp_path, given={"eval_dataset": {"ours": ds}})
    assert run.evaluate()["eval_ours_loss"] == pytest.approx(expected)
    assert run.predict(ds).predictions.tolist() == list(range(18))


def test_metrics_by_batch_are_told_of_the_last(tmp_path):
    calls = []

    def metrics(prediction, compute_result):
        calls.append(compute_result)
        return {}

    run = trainer(tmp_path, given={"compute_metrics": metrics}, batch_eval_metrics=True)
    run.evaluate(ELEMENTS.batch(7))
    assert calls == [False, False, True]


def job(folder):
    ds = examples(36).rename({"y": "labels"}).shuffle().batch(4)
    runs = [train(folder, ds, resume) for resume in (None, 2, 5)]
    odd = ELEMENTS.take(17)
    sizes = ss.concat([odd[:3].batch(3), odd[3:8].batch(5), odd[8:].batch(9)])
    return runs, [
        trainer(folder).predict(ds).predictions.tolist() for ds in (odd, odd.batch(5), sizes)
    ]


def test_two_ranks(tmp_path):
    ranks = on_ranks(job, tmp_path, ranks=2)
    assert len(ranks) == 2
    check_two_epochs([ids(runs[0]) for runs, _ in ranks], count=36, steps=5)
    for (whole, middle, end), predictions in ranks:
        assert (middle, end) == (whole[2:], whole[5:])
        assert predictions == [list(range(17))] * 3
