"""The clocks. These run in the contestant's own process, after its imports."""

import os
import shutil
import tempfile
from contextlib import closing
from functools import partial
from importlib import import_module
from statistics import median
from time import perf_counter, process_time
from timeit import repeat

from benchmarks.consuming import summary, touch
from benchmarks.processes import cpu_seconds

ENDLESS = 1_000_000
WARM_UP_SECONDS = 0.3
LONGEST_PASS_SECONDS = 45


def consume_for(batches, seconds, count_start=True):
    """Takes batches for that long, or until they end.

    `trainer` is this process's processor time for a batch, in all its threads. What the consumer
    itself takes for a batch is left out, and without `count_start` so is all before the first.
    """
    cpu, start = process_time(), perf_counter()
    batch = next(batches)
    count = size = touch(batch)
    steps, first = 1, perf_counter() - start
    handed_over = not isinstance(batch, int)
    consumer = min(repeat(partial(touch, batch), number=1, repeat=5))
    cpu = cpu if count_start else process_time()
    del batch  # Each is let go before the next is asked for.
    sizes = map(touch, batches)
    while perf_counter() - start < seconds and (size := next(sizes, None)) is not None:
        count += size
        steps += 1
    elapsed = perf_counter() - start
    found = {"rate": count / elapsed, "seconds": elapsed, "count": count, "first": first}
    if handed_over:
        found["trainer"] = (process_time() - cpu) / steps - consumer
    return found | {"ended": size is None}


def steady(pipeline, corpus, seconds):
    """The rate once the first batch has come and what was prefetched meanwhile is used up."""
    start = perf_counter()
    with closing(pipeline(corpus, ENDLESS)) as batches:
        touch(next(batches))
        first = perf_counter() - start
        consume_for(batches, WARM_UP_SECONDS)
        cpu = cpu_seconds()
        found = consume_for(batches, seconds)
        yield found | {"first": first, "cores": (cpu_seconds() - cpu) / found["seconds"]}


def empty_cache():
    """Gives shardstream a cache that it has never seen."""
    shutil.rmtree(os.environ["SHARDSTREAM_CACHE"], ignore_errors=True)
    os.environ["SHARDSTREAM_CACHE"] = tempfile.mkdtemp(dir=os.getcwd())


def whole(pipeline, corpus, seconds, count_start):
    """The medians of whole passes, each from nothing, start-up included."""

    def one_pass():  # A generator, so that building the pipeline is timed too.
        yield from pipeline(corpus, 1)

    passes, cpu = [], 0
    while sum(each["seconds"] for each in passes) < seconds:
        empty_cache()
        before = cpu_seconds()
        with closing(one_pass()) as batches:
            passes.append(consume_for(batches, LONGEST_PASS_SECONDS, count_start))
        cpu += cpu_seconds() - before
    keys = passes[0].keys() & {"rate", "seconds", "trainer"}
    yield {key: median(each[key] for each in passes) for key in keys} | {
        "first": passes[0]["first"],
        "cores": cpu / sum(each["seconds"] for each in passes),
        "counts": [each["count"] for each in passes if each["ended"]],
        "cut_short": not passes[-1]["ended"],
    }


def pipeline_of(entrant, function):
    for name in entrant.imports:
        import_module(name)
    module = import_module(f"benchmarks.contestants.{entrant.module}")
    return partial(getattr(module, function), **entrant.options)


def measure(entrant, function, corpus, seconds, checked):
    """Times an entrant, then sums up one epoch of the corpus `checked`, if there is one."""
    clock = partial(whole, count_start=entrant.count_start) if entrant.whole else steady
    yield from clock(pipeline_of(entrant, function), corpus, seconds)
    if checked:
        yield from sum_up(entrant, function, checked)


def begin(entrant, function, corpus):
    """Takes one batch, by when the pipeline has stored whatever it stores."""
    with closing(pipeline_of(entrant, function)(corpus, 1)) as batches:
        next(batches)
    yield {}


def sum_up(entrant, function, corpus):
    empty_cache()
    yield {"summary": summary(pipeline_of(entrant, function)(corpus, 1))}
