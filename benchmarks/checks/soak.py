"""Many epochs from one loader whose workers are killed at random. It rests between epochs."""

import random
from statistics import median
from time import monotonic, sleep

import shardstream as ss
from benchmarks import racing
from benchmarks.checks import harness
from benchmarks.checks.harness import Row, at_most, equal
from benchmarks.consuming import summary
from benchmarks.contestants.shardstream import token_batches
from benchmarks.processes import call, family, private_bytes
from benchmarks.workloads import TOKENS, WORKLOADS


def epochs(minutes, rest):
    rng, kills, measured = random.Random(0), [], []

    def with_kills(loader):
        """Half of the epochs lose a worker."""
        fatal = rng.randrange(2 * len(loader))
        for step, batch in enumerate(loader):
            if step == fatal:
                kills.append(rng.choice(family()[1:]))
                kills[-1].kill()
            yield batch

    # Its manifest is its own, since the runner makes the shared ones anew.
    with ss.Loader(token_batches(TOKENS.paths), workers=2) as loader:
        end = monotonic() + 60 * minutes
        while monotonic() < end:
            sums = summary(with_kills(loader))
            sleep(rest)
            processes = family()
            descriptors = sum(process.num_fds() for process in processes)
            measured.append((sums, private_bytes(), descriptors, len(processes)))
        yield {"epochs": measured, "kills": len(kills), "restarts": loader.stats().restarts}


def check(minutes, rest):
    [workload] = (workload for workload in WORKLOADS if workload.name == "tokens-jsonl")
    expected = racing.expected(workload, TOKENS.make())
    found = call(f"{__spec__.name}:epochs", minutes, rest, timeout=60 * minutes + 300)
    sums, memory, descriptors, processes = zip(*found["epochs"], strict=True)
    quarter = max(len(sums) // 4, 1)
    yield equal("Epochs with the right count and checksum", sums.count(expected), len(sums))
    yield equal("Workers replaced, of those killed", found["restarts"], found["kills"])
    early, late = median(memory[:quarter]), median(memory[-quarter:])
    yield Row("Private memory, first and last quarter", f"{early / 1e6:.0f}, {late / 1e6:.0f} MB")
    yield at_most("Its growth", late / early, 1.05, "x")
    for name, counts in ("Descriptors", descriptors), ("Processes", processes):
        early, late = max(counts[:quarter]), max(counts[-quarter:])
        yield Row(f"{name}, first and last quarter", f"{early}, {late}", "no more", late <= early)


if __name__ == "__main__":
    harness.run(check, __doc__, minutes=20.0, rest=3.0)
