"""What shardstream costs besides its rate, mostly on `tokens-jsonl` with two workers."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from time import perf_counter, sleep

import shardstream as ss
from benchmarks import racing
from benchmarks.consuming import touch
from benchmarks.contestants import shardstream as ours
from benchmarks.corpora import warm
from benchmarks.environments import PEERS, WORK, note, variables
from benchmarks.processes import MeasurementError, call
from benchmarks.timing import empty_cache
from benchmarks.workloads import ONE_FRAME, ONE_MEMBER, OURS, TOKENS, Workload, entrant

STEP_SECONDS = 0.002
"""A trainer's step, long enough for the workers to keep ahead of it."""
ARCHIVES = {
    "enter_gz": ONE_MEMBER,
    "enter_shorter_gz": replace(ONE_MEMBER, records=ONE_MEMBER.records // 3),
    "enter_zst": ONE_FRAME,
    "enter_shorter_zst": replace(ONE_FRAME, records=ONE_FRAME.records // 3),
}
PLACES = 6
"""How many places an archive is entered at. One alone may lie near a seek point, or far from it."""


def corpora(spelling):
    corpus = replace(TOKENS, spelling=spelling)
    return corpus, replace(corpus, records=10 * corpus.records)


def prepare(spelling):
    for corpus in *corpora(spelling), *ARCHIVES.values():
        racing.derive(OURS, corpus.make())


def loader_of(corpus):
    return ss.Loader(ours.token_batches(ours.manifest(corpus)), workers=2)


def state_at(corpus, fraction):
    with loader_of(corpus) as loader:
        loader.seek(int(fraction * len(loader)))
        yield {"state": loader.state_dict()}


def first_batch(corpus, state):
    start = perf_counter()
    with loader_of(corpus) as loader:
        if state:
            loader.load_state_dict(state)
        touch(next(iter(loader)))
        yield {"seconds": perf_counter() - start}


def gap(corpus):
    """How long a trainer waits from its last step of one epoch to its first of the next."""
    with loader_of(corpus) as loader:
        loader.seek(len(loader) - 100)
        for _ in loader:
            sleep(STEP_SECONDS)
            start = perf_counter()
        next(iter(loader))
        yield {"seconds": perf_counter() - start}


def enter(corpus):
    """The time to fetch single records from all along an archive, each with an empty cache."""
    seconds = 0
    for place in range(1, PLACES + 1):
        number = corpus.records * place // PLACES - 1
        empty_cache()
        start = perf_counter()
        record = ss.open(ours.manifest(corpus))[number]
        seconds += perf_counter() - start
        if record["id"] != number:
            raise ValueError(f"Record {record['id']} came in place of {number}.")
    yield {"seconds": seconds}


def seconds_of(code):
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=WORK) as scratch:
        environment, start = variables(scratch), perf_counter()
        subprocess.run([sys.executable, "-c", code], check=True, cwd=scratch, env=environment)
        return perf_counter() - start


def steady(corpus, seconds):
    workload = Workload("costs", "tokens", corpus, [], target=0)
    case = racing.measure(workload, entrant(OURS, workers=2), seconds)
    if "error" in case:
        raise MeasurementError(case["error"])
    return case


def measure(spelling, rounds, seconds):
    """The costs' entry in the results: every figure of every round."""
    corpus, larger = corpora(spelling)
    state = call(f"{__name__}:state_at", corpus, 0.9)["state"]
    measured, start = [], perf_counter()
    for number in range(rounds):
        note(f"costs, round {number + 1}")
        warm(corpus.folder)
        figures = {
            "import_numpy": seconds_of("import numpy"),
            "import": seconds_of("import shardstream"),
            "import_all": seconds_of("from shardstream import *"),
            "first_batch": call(f"{__name__}:first_batch", corpus, None)["seconds"],
            "resume": call(f"{__name__}:first_batch", corpus, state)["seconds"],
            "gap": call(f"{__name__}:gap", corpus)["seconds"],
        }
        for name, each in ("", corpus), ("larger_", larger):
            case = steady(each, seconds)
            figures |= {f"{name}rate": case["rate"], f"{name}memory": case["memory"]}
        for name, archive in ARCHIVES.items():
            warm(archive.folder)
            figures[name] = call(f"{__name__}:enter", archive)["seconds"]
        for loader in OURS, "torch":  # In one environment, so that both load the same torch.
            found = call("benchmarks.torch_start:first_batch", loader, environment=PEERS)
            figures |= {f"{loader}_{key}": value for key, value in found.items()}
        measured.append(figures)
    sizes = [[each.records, ours.manifest(each).stat().st_size] for each in (corpus, larger)]
    return {
        "name": "costs",
        "spelling": spelling,
        "took": perf_counter() - start,
        "rounds": measured,
        "manifests": sizes,
    }
