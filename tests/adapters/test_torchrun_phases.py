"""A language model's run is killed on two ranks, and goes on with another mixture on three."""

import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest

import shardstream as ss
from tests.support.ranks import launch, on_ranks

torch = pytest.importorskip("torch")
Loader = pytest.importorskip("shardstream.torch").Loader

ROOT = Path(__file__).parents[2]
TEXTS = {
    "prose": "docs/guide.md",
    "python": "shardstream/loader.py",
    "c": "shardstream/_core/kernels/json_parser.c",
    "tests": "tests/test_contract.py",
}
FIRST, LATER = {"prose": 2, "python": 1, "c": 1}, {"prose": 1, "python": 1, "c": 2, "tests": 4}
SAVED, KILLED, RESUMED = 10, 13, 8


def lines_of(folder, name):
    def encoded(pair):
        number, line = pair
        return {"source": name, "line": number, "bytes": list(line.encode())}

    lines = ss.open(Path(folder, f"{name}.txt"))
    return ss.zip((ss.from_items(range(len(lines))), lines)).shuffle(seed=3).map(encoded)


def train(folder, run):
    """Predicts each byte from the one before it. Each rank logs its steps as it goes."""
    torch.distributed.init_process_group("gloo")
    rank, checkpoint = torch.distributed.get_rank(), Path(folder, "checkpoint.pt")
    saved = torch.load(checkpoint) if run == "resumed" else {}
    phases = {saved["loader"]["mix_position"]: LATER} if saved else None
    sources = {name: lines_of(folder, name) for name in (LATER if saved else FIRST)}
    ds = ss.mix(sources, FIRST, phases=phases).pad({"bytes": 32}, truncate="right").batch(4)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(256, 16), torch.nn.Linear(16, 256))
    parts = {"model": model, "loader": (loader := Loader(ds, workers=0))}
    for name, state in saved.items():
        parts[name].load_state_dict(state)
    with loader, open(Path(folder, f"{run}-{rank}.log"), "w", buffering=1) as log:
        for step, batch in enumerate(loader, 1):
            logits, labels = model(batch["bytes"][:, :-1]).mT, batch["bytes"][:, 1:]
            loss = torch.nn.functional.cross_entropy(logits, labels, ignore_index=0)
            model.zero_grad()
            loss.backward()
            for parameter in model.parameters():
                torch.distributed.all_reduce(parameter.grad)
                parameter.data -= 0.5 * parameter.grad
            seen = list(zip(batch["source"], batch["line"].tolist(), strict=True))
            print(json.dumps([seen, loss.item()]), file=log)
            if saved and step == RESUMED:
                break
            if (rank, step) == (0, SAVED):
                torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
            if (rank, step) == (1, KILLED):
                os.kill(os.getpid(), signal.SIGKILL)
    return loader.consumed()


def logged(folder, run, steps):
    logs = (path.read_text().splitlines()[:steps] for path in sorted(folder.glob(f"{run}-*.log")))
    return [json.loads(line) for log in logs for line in log]


def test_a_killed_run_takes_a_fourth_source_and_a_third_rank(tmp_path):
    for name, path in TEXTS.items():
        lines = [line.strip() for line in (ROOT / path).read_text("utf-8").splitlines()]
        (tmp_path / f"{name}.txt").write_text("".join(f"{x}\n" for x in lines if len(x) > 8))
    job, _ = launch(train, tmp_path, "killed", ranks=2)
    assert job.returncode != 0
    consumed = on_ranks(train, tmp_path, "resumed", ranks=3)

    before, after = logged(tmp_path, "killed", SAVED), logged(tmp_path, "resumed", RESUMED)
    seen = [(name, line) for elements, _ in before + after for name, line in elements]
    counts = Counter(name for name, _ in seen)
    assert counts == {"prose": 40 + 12, "python": 20 + 12, "c": 20 + 24, "tests": 48}
    assert consumed == [counts] * 3
    for name, count in counts.items():
        due = [element["line"] for element in lines_of(tmp_path, name).take(count)]
        assert sorted(line for source, line in seen if source == name) == sorted(due)
    assert after[0][1] < before[0][1]
