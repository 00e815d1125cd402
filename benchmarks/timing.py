"""The clocks. These run in the contestant's own process, after its imports."""

from contextlib import closing
from functools import partial
from importlib import import_module
from statistics import median
from time import perf_counter

from benchmarks.consuming import summary, touch
from benchmarks.processes import cpu_seconds

ENDLESS = 1_000_000
WARM_UP_SECONDS = 0.3


def consume_for(batches, seconds):
    """Elements a second, over at least that long."""
    start, count = perf_counter(), 0
    while (elapsed := perf_counter() - start) < seconds:
        count += touch(next(batches))
    return count / elapsed


def steady(pipeline, corpus, seconds):
    """The rate once the first batch has come and what was prefetched meanwhile is used up."""
    start = perf_counter()
    with closing(pipeline(corpus, ENDLESS)) as batches:
        touch(next(batches))
        first = perf_counter() - start
        consume_for(batches, WARM_UP_SECONDS)
        cpu, start = cpu_seconds(), perf_counter()
        rate = consume_for(batches, seconds)
        cores = (cpu_seconds() - cpu) / (perf_counter() - start)
        yield {"rate": rate, "first": first, "cores": cores}


def whole(pipeline, corpus, seconds):
    """The median rate of whole passes, each from nothing, start-up included."""
    firsts, times, counts, cpu = [], [], [], cpu_seconds()
    while sum(times) < seconds:
        start = perf_counter()
        batches = pipeline(corpus, 1)
        count = touch(next(batches))
        firsts.append(perf_counter() - start)
        counts.append(count + sum(map(touch, batches)))
        times.append(perf_counter() - start)
    cores = (cpu_seconds() - cpu) / sum(times)
    yield {"rate": counts[0] / median(times), "first": firsts[0], "cores": cores, "counts": counts}


def pipeline_of(entrant, function):
    module = import_module(f"benchmarks.contestants.{entrant.module}")
    return partial(getattr(module, function), **entrant.options)


def measure(entrant, function, corpus, seconds, checked):
    """Times an entrant, then sums up one epoch of the corpus `checked`, if there is one."""
    clock = whole if entrant.whole else steady
    yield from clock(pipeline_of(entrant, function), corpus, seconds)
    if checked:
        yield from sum_up(entrant, function, checked)


def sum_up(entrant, function, corpus):
    yield {"summary": summary(pipeline_of(entrant, function)(corpus, 1))}
