"""`batch(collate=)`: the function gets each rank's own elements, and its result is the batch."""

import json
import os
import random
from itertools import chain, islice

import numpy as np
import pytest

import shardstream as ss


def numbered(count, known=True):
    ds = ss.from_items([{"id": k} for k in range(count)])
    return ds if known else ds.filter(lambda e: True)


def ids(elements):
    assert type(elements) is list
    return {"ids": [e["id"] for e in elements]}


def on_ranks(ds, world, **options):
    return [ss.Loader(ds, workers=0, rank=r, world_size=world, **options) for r in range(world)]


@pytest.mark.parametrize("source", [ss.from_items, lambda values: ss.from_arrays(np.array(values))])
def test_plain_values_come_as_a_list(source):
    batches = list(source([1, 2, 3]).batch(2, collate=lambda values: values))
    assert batches == [[1, 2], [3]]
    assert type(batches[0]) is list


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    ("known", "remainder"),
    [(True, "drop"), (True, "pad"), (True, "uneven"), (False, "uneven"), (False, "drop")],
)
def test_ranks_get_the_rows_of_a_plain_batch(known, remainder, drop_last):
    ds, options = numbered(23, known), {"remainder": remainder}
    if not known and remainder == "drop":
        ds, options["steps"] = ds.repeat(), 4
    ours = on_ranks(ds.batch(3, collate=ids, drop_last=drop_last), 3, **options)
    stacked = on_ranks(ds.batch(3, drop_last=drop_last), 3, **options)
    for one, other in zip(ours, stacked, strict=True):
        got = [(b["ids"], list(b.get("__valid__", ()))) for b in one]
        assert got
        assert got == [(list(b["id"]), list(b.get("__valid__", ()))) for b in other]


@pytest.mark.parametrize("known", [True, False])
def test_resuming_on_other_ranks(known):
    first = on_ranks(numbered(41, known).batch(3, collate=ids), 2, remainder="uneven")
    seen = [batch for loader in first for batch in islice(loader, 2)]
    states = [loader.state_dict() for loader in first]
    for loader in on_ranks(numbered(41, known).batch(2, collate=ids), 3, remainder="uneven"):
        loader.load_state_dict(states)
        seen += loader
    assert sorted(chain.from_iterable(batch["ids"] for batch in seen)) == list(range(41))


@pytest.mark.parametrize("known", [True, False])
def test_it_runs_in_a_worker(known):
    with ss.Loader(numbered(6, known).batch(2, collate=lambda _: os.getpid()), workers=1) as loader:
        pids = list(loader)
    assert len(pids) == 3
    assert os.getpid() not in pids


def draws(elements):
    return random.random(), np.random.random()


@pytest.mark.parametrize("known", [True, False])
def test_its_draws_are_the_same_on_a_worker_and_after_a_resume(known):
    ds = numbered(8, known).batch(2, collate=draws)
    first, resumed = ss.Loader(ds, workers=0), ss.Loader(ds, workers=0)
    begun = list(islice(first, 1))
    resumed.load_state_dict(first.state_dict())
    with ss.Loader(ds, workers=1) as loader:
        assert list(loader) == [*begun, *resumed]


@pytest.mark.parametrize("known", [True, False])
def test_its_draws_differ_between_batches_ranks_epochs_and_passes(known):
    ds = numbered(8, known).batch(2, collate=draws)
    loaders = on_ranks(ds, 2, remainder="uneven")
    assert len({batch for loader in loaders * 2 for batch in loader}) == 8
    assert len(set(ds.repeat(2))) == 8


def test_mistakes():
    with pytest.raises(ss.UsageError, match="collate needs a function"):
        numbered(3).batch(2, collate="pad")
    with pytest.raises(ss.UsageError, match="ragged"):
        numbered(3).batch(2, collate=ids, ragged=True)
    with pytest.raises(TypeError, match="the batch that begins with"):
        numbered(3).batch(2, collate=sum)[0]


def test_the_collators_of_transformers_and_torch(tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    import shardstream.torch

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    tokenizer = transformers.BertTokenizer(vocab={word: k for k, word in enumerate(words)})
    rows = [
        {"input_ids": [2, *[5 + k] * (k % 3 + 1), 3], "labels": [6] * (k % 2 + 1), "label": k}
        for k in range(5)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    masking = transformers.DataCollatorForLanguageModeling(
        tokenizer, mlm_probability=1.0, mask_replace_prob=1.0, random_replace_prob=0.0
    )
    parts, expected = [], []
    for collator, fields in [
        (transformers.DataCollatorWithPadding(tokenizer), ["input_ids", "label"]),
        (transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False), ["input_ids"]),
        (masking, ["input_ids"]),
        (transformers.DataCollatorForSeq2Seq(tokenizer), ["input_ids", "labels"]),
        (torch.utils.data.default_collate, ["label"]),
    ]:
        parts.append(ss.open(tmp_path / "rows.jsonl").select(*fields).batch(2, collate=collator))
        chosen = [{name: row[name] for name in fields} for row in rows]
        expected += torch.utils.data.DataLoader(chosen, 2, collate_fn=collator)
    with shardstream.torch.Loader(ss.concat(parts), workers=1) as loader:
        for got, due in zip(loader, expected, strict=True):
            assert type(got) is type(due)
            torch.testing.assert_close(dict(got), dict(due))
    last = list(shardstream.torch.Loader(parts[0], workers=0, remainder="pad"))[-1]
    assert last["__valid__"].tolist() == [True, False]
    assert last["labels"].tolist() == [4, 4]
    arrays = ss.from_arrays({"x": np.eye(2)}).batch(2, collate=torch.utils.data.default_collate)
    assert arrays[0]["x"].tolist() == [[1, 0], [0, 1]]
