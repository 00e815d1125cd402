"""Resuming late in one gzip member or one zstd frame, against starting it, from an empty cache."""

from statistics import median
from time import perf_counter

import shardstream as ss
from benchmarks.checks import harness
from benchmarks.checks.harness import Row
from benchmarks.corpora import warm
from benchmarks.processes import call
from benchmarks.report import spread

BATCH, LIMIT = 256, 2


def loader_of(manifest, shuffled):
    records = ss.open(manifest, fields=["id", "text"])
    return ss.Loader((records.shuffle(seed=0) if shuffled else records).batch(BATCH), workers=2)


def state_at(manifest, shuffled, fraction):
    """Also gives the ids that are due: the positions or, in a shuffle, what a seek finds."""
    with loader_of(manifest, shuffled) as loader:
        step = int(fraction * len(loader))
        loader.seek(step)
        state, due = loader.state_dict(), list(range(step * BATCH, (step + 1) * BATCH))
        yield {"state": state, "due": next(iter(loader))["id"].tolist() if shuffled else due}


def first_batch(manifest, shuffled, state):
    start = perf_counter()
    with loader_of(manifest, shuffled) as loader:
        if state:
            loader.load_state_dict(state)
        ids = next(iter(loader))["id"].tolist()
        yield {"seconds": perf_counter() - start, "ids": ids}


def compare(corpus, manifest, shuffled, rounds):
    name = f"{corpus.suffix}, {'shuffled' if shuffled else 'in order'}"
    late = call(f"{__spec__.name}:state_at", manifest, shuffled, 0.9)
    starts, ratios, right = [], [], 0
    for _ in range(rounds):
        warm(corpus.folder)
        begun, resumed = (
            call(f"{__spec__.name}:first_batch", manifest, shuffled, state)
            for state in (None, late["state"])
        )
        starts.append(begun["seconds"])
        ratios.append(resumed["seconds"] / begun["seconds"])
        right += resumed["ids"] == late["due"]
    yield harness.equal(f"{name}: resumes that gave the right batch", right, rounds)
    yield Row(f"{name}: first batch at 0%", spread(starts, " s"))
    met = median(ratios) <= LIMIT
    yield Row(f"{name}: at 90%, over that", spread(ratios), f"at most {LIMIT}x", met)


def check(gigabytes, rounds, keep):
    for suffix in ".jsonl.gz", ".jsonl.zst":
        with harness.temporary(harness.documents(gigabytes * 1e9, suffix, 1), keep) as corpus:
            for shuffled in False, True:
                yield from compare(corpus, harness.indexed(corpus), shuffled, rounds)


if __name__ == "__main__":
    harness.run(check, __doc__, gigabytes=4.0, rounds=3, keep=False, checkout="")
