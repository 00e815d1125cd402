import json
import os
import signal
from pathlib import Path

import pytest

import shardstream as ss
from tests.support.ranks import launch, on_ranks

torch = pytest.importorskip("torch")
Loader = pytest.importorskip("shardstream.torch").Loader

COUNT, SAVED, KILLED = 103, 4, 7
LEFT_OUT = (COUNT - SAVED * 2 * 4) % 3


def train(folder, run, size, resume=False, killed=None):
    """Two epochs with an all-reduce every step. Each rank logs its steps as it goes."""
    folder, distributed = Path(folder), torch.distributed
    rank, checkpoint = distributed.get_rank(), folder / "checkpoint.pt"
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = Loader(ss.open(folder / "corpus").shuffle(seed=1).batch(size), workers=1)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if resume:
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    with loader, open(folder / f"{run}-{rank}.log", "w", buffering=1) as log:
        for epoch in range(loader.epoch, 2):
            for batch in loader:
                x = batch["id"][:, None] / COUNT
                loss = torch.nn.functional.mse_loss(model(x), 1 - x)
                optimizer.zero_grad()
                loss.backward()
                for parameter in model.parameters():
                    distributed.all_reduce(parameter.grad)
                optimizer.step()
                print(json.dumps([epoch, batch["id"].tolist(), loss.item()]), file=log)
                if killed and rank == 0 and loader.step == SAVED:
                    torch.save(
                        {name: part.state_dict() for name, part in parts.items()}, checkpoint
                    )
                if rank == 1 and loader.step == killed:
                    os.kill(os.getpid(), signal.SIGKILL)


def unbroken_and_then_killed(folder):
    torch.distributed.init_process_group("gloo")
    train(folder, "unbroken", 4)
    train(folder, "killed", 4, killed=KILLED)


def resumed(folder, run, size):
    torch.distributed.init_process_group("gloo")
    train(folder, run, size, resume=True)


def logs(folder, run):
    paths = sorted(folder.glob(f"{run}-*.log"))
    return [list(map(json.loads, path.read_text().splitlines())) for path in paths]


def ids(ranks, epoch):
    return [n for rank in ranks for when, step, _ in rank if when == epoch for n in step]


@pytest.fixture(scope="module", params=[[COUNT], [70, 1, 32]], ids=["1 file", "3 uneven files"])
def folder(request, tmp_path_factory):
    """A job on two ranks has run to its end here, and another was killed after a checkpoint."""
    folder, numbers = tmp_path_factory.mktemp("job"), iter(range(COUNT))
    (folder / "corpus").mkdir()
    for file, count in enumerate(request.param):
        lines = [json.dumps({"id": next(numbers)}) + "\n" for _ in range(count)]
        (folder / "corpus" / f"{file}.jsonl").write_text("".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDSTREAM_CACHE", str(folder / "cache"))
        job, _ = launch(unbroken_and_then_killed, folder, ranks=2)
    assert job.returncode != 0
    assert [len(rank) for rank in logs(folder, "killed")][1:] == [KILLED], job.stdout
    return folder


def test_two_ranks_take_equal_steps_and_share_each_epoch(folder):
    ranks = logs(folder, "unbroken")
    assert [len(rank) for rank in ranks] == [2 * 13] * 2
    for epoch in range(2):
        assert len(ids(ranks, epoch)) == len(set(ids(ranks, epoch))) == COUNT - 1
    assert ids(ranks, 0) != ids(ranks, 1)


def test_resumed_on_the_same_ranks_the_losses_are_an_unbroken_runs(folder):
    on_ranks(resumed, folder, "same", 4, ranks=2)
    assert logs(folder, "same") == [rank[SAVED:] for rank in logs(folder, "unbroken")]


def test_resumed_on_three_ranks_it_sees_every_element_once(folder):
    job, _ = launch(resumed, folder, "other", 5, ranks=3)
    assert job.returncode == 0, job.stdout
    ranks = logs(folder, "other")
    seen = ids([rank[:SAVED] for rank in logs(folder, "killed")], 0) + ids(ranks, 0)
    assert [len(rank) for rank in ranks] == [len(ranks[0])] * 3
    assert len(seen) == len(set(seen)) == COUNT - LEFT_OUT
    assert f"Leaving out the last {LEFT_OUT} of the epoch's elements" in job.stdout
    assert len(set(ids(ranks, 1))) == COUNT - COUNT % 3
