import math
import time
from itertools import product

import pytest

import shardstream as ss
from tests.support.ranks import on_ranks
from tests.support.training import check_resumed_stream, check_two_epochs, examples, stream

torch = pytest.importorskip("torch")
accelerate = pytest.importorskip("accelerate")
Loader = pytest.importorskip("shardstream.torch").Loader

ACCUMULATED = 2


def train(folder, count, resume=None):
    """Each batch's ids, its loss, whether the optimizer stepped, and the next learning rate."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED)
    loader = Loader(examples(count).shuffle().batch(4), device=accelerator.device)
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    total = 2 * math.ceil(len(loader) / ACCUMULATED) * accelerator.num_processes
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(f"{folder}/{resume}")
    steps = []
    for _ in range(loader.epoch, 2):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            stepped = accelerator.sync_gradients
            steps.append([batch["ids"].tolist(), loss.item(), stepped, *scheduler.get_last_lr()])
            if stepped and not resume:
                accelerator.save_state(f"{folder}/{len(steps)}")
    accelerator.wait_for_everyone()
    assert not accelerator.gradient_state.in_dataloader
    return steps


def evaluate():
    accelerator, seen = accelerate.Accelerator(cpu=True), []
    for batch in Loader(examples(11).batch(4), remainder="pad"):
        ids, valid = accelerator.gather_for_metrics((batch["ids"], batch["__valid__"]))
        seen += ids[valid].tolist()
    return seen


def job(folder, count):
    return [train(folder, count, resume) for resume in (None, 2, 5)], evaluate()


@pytest.mark.parametrize("world", [1, 2])
def test_two_epochs_and_resumes_in_the_middle_and_at_the_end_of_one(tmp_path, world):
    count = 18 * world
    ranks = [job(tmp_path, count)] if world == 1 else on_ranks(job, tmp_path, count, ranks=world)
    assert len(ranks) == world
    check_two_epochs([[step[0] for step in runs[0]] for runs, _ in ranks], count, steps=5)
    for (whole, middle, end), evaluated in ranks:
        _, _, stepped, rates = zip(*whole, strict=True)
        assert stepped == (False, True, False, True, True) * 2
        assert rates[-2] > rates[-1] == 0
        assert (middle, end) == (whole[2:], whole[5:])
        assert sorted(evaluated) == list(range(11))


def gathered():
    """For each dataset, its size and what `gather_for_metrics` gives, with no use of __valid__."""
    accelerator, results = accelerate.Accelerator(cpu=True), []
    datasets = [(count, examples(count).batch(4)) for count in (1, 8, 9, 11, 14, 24)]
    datasets.append((20, ss.concat([examples(20)[:8].batch(4), examples(20)[8:].batch(4)])))
    halves = examples(22)[:11], examples(22)[11:]
    datasets.append((22, ss.mix(halves, [1, 1]).take(22).batch(4)))
    for (count, ds), sharding in product(datasets, ["stride", "local"]):
        tensors, objects = [], []
        for batch in Loader(ds, remainder="pad", sharding=sharding, workers=int(count == 11)):
            tensors += accelerator.gather_for_metrics(batch["ids"]).tolist()
            objects += accelerator.gather_for_metrics(batch["ids"].tolist())
        results.append([[n for batch in ds for n in batch["ids"].tolist()], tensors, objects])
    return results


@pytest.mark.parametrize("world", [1, 2, 3])
def test_gather_for_metrics_keeps_no_padding(world):
    for results in [gathered()] if world == 1 else on_ranks(gathered, ranks=world):
        for expected, tensors, objects in results:
            assert sorted(tensors) == sorted(objects) == sorted(expected)


def read_stream(folder, resume=None):
    """Each step's ids. After two steps it saves, on all ranks and then on the main one alone."""
    accelerator, steps = accelerate.Accelerator(cpu=True), []
    loader = Loader(stream(90), workers=0, remainder="uneven")
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(f"{folder}/{resume}")
    for batch in loader:
        steps.append(batch["ids"].tolist())
        if len(steps) == 2 and not resume:
            accelerator.save_state(f"{folder}/all")
            if accelerator.is_main_process:
                accelerator.save_state(f"{folder}/main")
    accelerator.wait_for_everyone()
    return steps


def read_streams(folder, resumes):
    return [read_stream(folder, resume) for resume in resumes]


def test_a_stream_resumes_on_the_same_ranks_and_on_more(tmp_path):
    ranks = on_ranks(read_streams, tmp_path, [None, "all", "main"], ranks=2)
    for whole, *resumed in ranks:
        assert resumed == [whole[2:]] * 2
    for after in zip(*on_ranks(read_streams, tmp_path, ["all", "main"], ranks=3), strict=True):
        check_resumed_stream([whole[:2] for whole, _, _ in ranks], after, 90)


def change_sharding(folder):
    """Each run goes on from the last with the other sharding, and saves after two steps."""
    accelerator, runs = accelerate.Accelerator(cpu=True), []
    for number, sharding in enumerate(["local", "stride", "local"]):
        loader = Loader(stream(400), workers=0, remainder="uneven", sharding=sharding)
        accelerator._custom_objects.clear()
        accelerator.register_for_checkpointing(loader)
        if number:
            accelerator.load_state(f"{folder}/{number - 1}")
        time.sleep(0.3 * accelerator.process_index)
        runs.append(steps := [])
        for batch in loader:
            steps.append(batch["ids"].tolist())
            if len(steps) == 2 and accelerator.is_main_process:
                accelerator.save_state(f"{folder}/{number}")
        accelerator.wait_for_everyone()
    return runs[0][:2] + runs[1][:2], runs[2]


def test_a_stream_changes_its_sharding_twice_within_one_job(tmp_path):
    """The rank that saves must not take the state that a slower rank posted in the run before."""
    check_resumed_stream(*zip(*on_ranks(change_sharding, tmp_path, ranks=2), strict=True), 400)


def read_on_one_rank():
    from shardstream.adapters import state_exchange

    accelerator, state_exchange.WAIT_SECONDS = accelerate.Accelerator(cpu=True), 0.1
    loader, again = (Loader(stream(90), workers=0, remainder="uneven") for _ in range(2))
    if not accelerator.is_main_process:
        return None
    batches = iter(loader)
    next(batches)
    with pytest.warns(ss.ShardstreamWarning, match="this rank's position only"):
        again.load_state_dict(loader.state_dict())
    return [[batch["ids"].tolist() for batch in rest] for rest in (batches, again)]


def test_a_state_does_not_wait_for_ranks_that_are_not_reading():
    (rest, resumed), _ = on_ranks(read_on_one_rank, ranks=2)
    assert rest
    assert resumed == rest
