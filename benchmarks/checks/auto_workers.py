"""How fast `workers="auto"` is, against the best of 0, 1 and 2 workers."""

from statistics import median

import numpy as np

import shardstream as ss
from benchmarks import functions, timing
from benchmarks.checks import harness
from benchmarks.contestants import shardstream as ours
from benchmarks.corpora import warm
from benchmarks.processes import call
from benchmarks.workloads import LINES, TOKENS


def rows():
    return np.ones((2000, 24576), np.float32)


def generated():
    return ss.from_generator(lambda: (np.ones(1000) for _ in range(10**6)))


PIPELINES = {
    "lines": lambda: ss.open(ours.manifest(LINES)).shuffle().batch(256),
    "tokens-jsonl": lambda: ours.token_batches(ours.manifest(TOKENS)),
    "transport": lambda: ss.from_items(range(10**6)).map(functions.image).batch(64),
    "windows": lambda: ss.from_arrays({"x": rows()}).map(functions.frames).unbatch().batch(512),
    "arrays in memory": lambda: ss.from_arrays(rows()).shuffle().batch(16),
    "a trivial function": lambda: ss.from_items(range(10**6)).map(abs).batch(256),
    "a generator and a trivial function": lambda: generated().map(np.negative).batch(256),
}


def read(name, workers, seconds):
    def pipeline(_, epochs):
        return ours.loaded(PIPELINES[name](), epochs, workers)

    yield from timing.steady(pipeline, None, seconds)


def check(rounds, seconds):
    for corpus in LINES, TOKENS:
        harness.indexed(corpus)
    for name in PIPELINES:
        rates = {workers: [] for workers in (0, 1, 2, "auto")}
        for workers in [*rates] * rounds:
            warm((LINES if name == "lines" else TOKENS).folder)
            rates[workers].append(call(f"{__spec__.name}:read", name, workers, seconds)["rate"])
        auto = rates.pop("auto")
        best = max(rates, key=lambda workers: median(rates[workers]))
        ratios = np.divide(auto, rates[best]).tolist()
        yield harness.at_least(f"{name}: over workers={best}", ratios, 0.75, "x")


if __name__ == "__main__":
    harness.run(check, __doc__, rounds=3, seconds=1.5)
