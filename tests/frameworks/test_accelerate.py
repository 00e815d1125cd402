import math

import pytest

from tests.support.ranks import on_ranks
from tests.support.training import check_two_epochs, examples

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
