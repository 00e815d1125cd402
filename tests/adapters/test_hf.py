import signal
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import shardstream as ss
from tests.support.ranks import on_ranks
from tests.support.trainer import training_arguments
from tests.support.training import (
    check_resumed_stream,
    check_two_epochs,
    examples,
    planned,
    without_length,
)

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
TrainerMixin = pytest.importorskip("shardstream.hf").TrainerMixin
Loader = pytest.importorskip("shardstream.torch").Loader

ELEMENTS = examples(18).rename({"y": "labels"})
SHUFFLED = ELEMENTS.shuffle()


class Trainer(TrainerMixin, transformers.Trainer):
    pass


class LocalTrainer(Trainer):
    sharding = "local"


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
    arguments = training_arguments(folder, **defaults | arguments)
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


def restore_to_numbered_cpus():
    """Older Trainers load the optimizer of several CPU ranks to "cpu:0", which torch refuses."""
    torch.serialization.register_package(
        99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )


def job(folder):
    restore_to_numbered_cpus()
    ds = examples(36).rename({"y": "labels"}).shuffle().batch(4)
    runs = [train(folder, ds, resume) for resume in (None, 2, 5)]
    odd = ELEMENTS.take(17)
    sizes = ss.concat([odd[:3].batch(3), odd[3:8].batch(5), odd[8:].batch(9)])
    predictions = [
        trainer(folder, kind=kind).predict(ds).predictions.tolist()
        for kind in (Trainer, LocalTrainer)
        for ds in (odd, odd.batch(5), sizes)
    ]
    local = [
        ids(train(f"{folder}/local", ELEMENTS, resume, kind=kind, num_train_epochs=1))
        for kind, resume in [(LocalTrainer, None), (LocalTrainer, 1), (Trainer, 1)]
    ]
    return runs, predictions, local


def test_two_ranks(tmp_path):
    ranks = on_ranks(job, tmp_path, ranks=2)
    assert len(ranks) == 2
    check_two_epochs([ids(runs[0]) for runs, *_ in ranks], count=36, steps=5)
    for (whole, middle, end), predictions, _ in ranks:
        assert (middle, end) == (whole[2:], whole[5:])
        assert predictions == [list(range(17))] * 6
    whole, resumed, by_stride = zip(*(local for *_, local in ranks), strict=True)
    assert whole == ([[0, 1, 2, 3], [8, 9, 10, 11], [16]], [[4, 5, 6, 7], [12, 13, 14, 15], [17]])
    assert resumed == (whole[0][1:], whole[1][1:])
    assert by_stride == ([[8, 10, 12, 14], [16]], [[9, 11, 13, 15], [17]])


@pytest.mark.parametrize(
    ("ds", "arguments", "name"),
    [
        (ELEMENTS, {"train_sampling_strategy": "group_by_length"}, "group_by_length"),
        (ELEMENTS, {"train_sampling_strategy": "batch_rebalance"}, "batch_rebalance"),
        (ELEMENTS, {"data_seed": 1}, "data_seed"),
        (ELEMENTS, {"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
        (ELEMENTS.batch(3), {}, "per_device_train_batch_size=4"),
        (ELEMENTS.batch(4), {"auto_find_batch_size": True}, "auto_find_batch_size"),
        (ELEMENTS.batch(4), {"dataloader_drop_last": True}, "dataloader_drop_last"),
        (ELEMENTS.batch(4), {"given": {"data_collator": list}}, "data_collator"),
        (Loader(ELEMENTS.batch(4)), {"dataloader_num_workers": 1}, "dataloader_num_workers"),
    ],
)
def test_an_argument_that_has_no_effect_is_warned_of(tmp_path, ds, arguments, name):
    with pytest.warns(ss.ShardstreamWarning, match=name) as caught:
        trainer(tmp_path, ds, **arguments).get_train_dataloader()
    assert len(caught) == 1


@pytest.mark.filterwarnings("error::shardstream.ShardstreamWarning")
def test_arguments_that_are_honoured_are_not_warned_of(tmp_path):
    arguments = {"dataloader_drop_last": True, "train_sampling_strategy": "sequential"}
    for ds in ELEMENTS, ELEMENTS.batch(4, drop_last=True):
        assert len(trainer(tmp_path, ds, **arguments).get_train_dataloader()) == 4


def test_a_checkpoint_that_a_signal_asks_for_during_an_update(tmp_path):
    class Preempt(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                signalled.jit_manager.is_checkpoint_requested = True

    ds, options = without_length(SHUFFLED).repeat(), {"max_steps": 6, "save_strategy": "no"}
    whole = train(tmp_path, ds, **options)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        run = trainer(tmp_path, ds, enable_jit_checkpoint=True, **options)
        (signalled,) = (x for x in run.callback_handler.callbacks if hasattr(x, "jit_manager"))
        run.add_callback(Preempt())
        run.train()
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert ids(train(tmp_path, ds, 2, **options)) == ids(whole[2:])


def endless_job(folder, resumes):
    restore_to_numbered_cpus()
    ds = without_length(examples(4000).rename({"y": "labels"})).repeat().batch(4)
    return [ids(train(folder, Loader(ds, workers=0), step, max_steps=6)) for step in resumes]


def test_a_stream_resumes_on_the_same_ranks_and_on_fewer(tmp_path):
    ranks = on_ranks(endless_job, tmp_path, [None, 3], ranks=2)
    assert [resumed for _, resumed in ranks] == [whole[3:] for whole, _ in ranks]
    ds = without_length(examples(4000).rename({"y": "labels"})).repeat().batch(4)
    run = trainer(tmp_path, Loader(ds, workers=0), max_steps=4, save_strategy="no")
    run.train(f"{tmp_path}/checkpoint-3")
    # Iterating again starts from the loaded place, and the pass has 1,000 batches less 2 x 3.
    rest = [batch["ids"].tolist() for batch in islice(run.train_dataset, 994)]
    check_resumed_stream([whole[:3] for whole, _ in ranks], [rest], 4000)


@pytest.mark.parametrize("accumulated", [1, 2])
def test_a_callback_sees_what_each_source_has_given(tmp_path, accumulated):
    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *_, model, train_dataloader, **__):
            trained = [n for step in ids(model.steps) for n in step]
            low = sum(n < 9 for n in trained)
            by_hand.append({"low": low, "high": len(trained) - low})
            told.append(train_dataloader.consumed())

    sources = {"low": ELEMENTS.take(9), "high": ELEMENTS.skip(9)}
    ds = ss.mix(sources, {"low": 1}, phases={6: {"low": 1, "high": 3}}, length=20)
    source, by_hand, told = ds.batch(4), [], []
    arguments = {"given": {"callbacks": [Counting]}, "gradient_accumulation_steps": accumulated}
    train(tmp_path, Loader(source, workers=0), **arguments)
    whole = told.copy()
    assert whole == by_hand
    assert sum(whole[-1].values()) == 40
    told.clear()
    train(tmp_path, Loader(source, workers=0), 2, **arguments)
    assert told == whole[2:]
