"""How fast what `ds.write` wrote reads back, against the same records as TFRecord."""

import shutil

import shardstream as ss
from benchmarks import racing, timing
from benchmarks.checks import harness
from benchmarks.consuming import summary
from benchmarks.contestants.shardstream import loaded, token_batches
from benchmarks.corpora import warm
from benchmarks.processes import call
from benchmarks.workloads import EXAMPLES, WORKLOADS

FORMS = {"msgpack, zstd": "zstd", "msgpack, plain": None}


def write(source, folder, compression):
    ss.open(source).write(folder, compression=compression)
    yield {}


def pipeline(source, epochs):
    return loaded(token_batches(source), epochs, workers=2)


def read(source, seconds):
    yield from timing.steady(pipeline, source, seconds)


def sum_up(source):
    yield {"summary": summary(pipeline(source, 1))}


def check(rounds, seconds):
    examples = harness.indexed(EXAMPLES)
    [workload] = (workload for workload in WORKLOADS if workload.corpus == EXAMPLES)
    _, checksum = racing.expected(workload, EXAMPLES)

    def rate(source, folder):
        warm(folder)
        return call(f"{__spec__.name}:read", source, seconds)["rate"]

    for form, compression in FORMS.items():
        folder = EXAMPLES.derived(f"written-{compression}")
        shutil.rmtree(folder, ignore_errors=True)
        call(f"{__spec__.name}:write", examples, folder, compression)
        found = call(f"{__spec__.name}:sum_up", folder)["summary"]
        yield harness.equal(f"{form}: checksum", found[1], checksum)
        ratios = [rate(folder, folder) / rate(examples, EXAMPLES.folder) for _ in range(rounds)]
        yield harness.at_least(f"{form}: speed, over TFRecord's", ratios, 1, "x")
        shutil.rmtree(folder)


if __name__ == "__main__":
    harness.run(check, __doc__, rounds=5, seconds=3.0)
