"""Packed chats under the Trainer, against the plain Trainer on the same chats unpacked."""

import numpy as np
import pytest

import shardstream as ss
from tests.support.trainer import training_arguments

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
TrainerMixin = pytest.importorskip("shardstream.hf").TrainerMixin

pytestmark = pytest.mark.filterwarnings("error:The documents in a packed row")

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = SMALL | {"intermediate_size": 32, "num_key_value_heads": 2, "initializer_range": 0.5}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "initializer_range": 0.5}
MODELS = {
    "llama": ("llama", LLAMA),
    "llama, eager": ("llama", LLAMA | {"attn_implementation": "eager"}),
    "mistral, sliding window": ("mistral", LLAMA | {"sliding_window": 4}),
    "gpt2": ("gpt2", SMALL | NO_DROPOUT),
    "bert": ("bert", LLAMA | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}),
}


class Trainer(TrainerMixin, transformers.Trainer):
    pass


def chats(prompt=2):
    random, found = np.random.default_rng(0), []
    for length in 5, 9, 4, 7, 11, 6, 8:
        ids = random.integers(1, 50, length).tolist()
        labels = [-100] * prompt + ids[prompt:]
        found.append({"input_ids": ids, "attention_mask": [1] * length, "labels": labels})
    return found


def padded(rows):
    def field(name, value):
        tensors = [torch.tensor(row[name]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    return {name: field(name, -100 if name == "labels" else 0) for name in rows[0]}


def packed(rows):
    return ss.from_items(rows).pack(20, strategy="fit")


def losses(folder, model, ds, kind=Trainer, collator=None, **arguments):
    """In evaluation, in a training step on all the data, and in evaluation after that step."""
    torch.manual_seed(0)
    name, options = model
    config = transformers.AutoConfig.for_model(name, **options)
    auto = (
        transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    )
    arguments = training_arguments(
        folder,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        save_strategy="no",
        max_steps=1,
        optim="sgd",
        dataloader_num_workers=int(kind is Trainer),
        learning_rate=0.1,
        **arguments,
    )
    run = kind(auto.from_config(config), arguments, collator, ds)
    return run.evaluate(ds)["eval_loss"], run.train().training_loss, run.evaluate(ds)["eval_loss"]


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("batched", [False, True], ids=["elements", "batches"])
def test_packed_chats_have_the_loss_of_unpacked_ones(tmp_path, model, batched):
    if model[0] == "bert" and transformers.__version__.startswith(("4.", "5.5.")):
        pytest.skip("the BERT of this version does not separate documents, and is warned of")
    expected = losses(tmp_path, model, chats(), transformers.Trainer, padded)
    ds = packed(chats()).batch(8) if batched else packed(chats())
    found = losses(tmp_path, model, ds)
    assert found == pytest.approx(expected, rel=1e-5)


def with_mask(rows):
    batch = transformers.default_data_collator(rows)
    return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}


def without_positions(rows):
    return padded([{name: row[name] for name in ("input_ids", "labels")} for row in rows])


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (None, {}),
        (None, {"use_cache": True}),
        (None, {"remove_unused_columns": False}),
        (None, {"collator": with_mask}),
        (None, {"collator": without_positions}),
        (None, {"collator": transformers.DataCollatorWithFlattening()}),
        (lambda ds: ds.select("input_ids", "labels", "position_ids"), {}),
        (lambda ds: ss.from_items(list(ds)), {}),
    ],
    ids=["plain", "cache", "all columns", "mask", "no positions", "flat", "no segments", "stored"],
)
def test_first_labels_padding_caches_and_collators(tmp_path, change, options):
    flattens = isinstance(options.get("collator"), transformers.DataCollatorWithFlattening)
    if flattens and transformers.__version__.startswith("4."):
        pytest.skip("this collator of version 4 takes only lists")
    model, rows = MODELS["llama"], chats(prompt=0)
    # A first label is never predicted, but older Trainers count it when they take the mean.
    expected = losses(tmp_path, model, chats(prompt=1), transformers.Trainer, padded)
    ds = change(packed(rows)) if change else packed(rows)
    assert losses(tmp_path, model, ds, **options) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        ("bloom", SMALL),
        ("mamba", SMALL),
        ("lfm2", LLAMA | {"layer_types": ["conv", "full_attention"]}),
    ],
    ids=["bloom", "mamba", "lfm2, which takes position_ids but has convolutions"],
)
def test_a_model_that_cannot_keep_documents_apart_is_warned_of(tmp_path, model):
    with pytest.warns(ss.ShardstreamWarning, match="does not separate them"):
        losses(tmp_path, model, packed(chats()))
