"""What the clocks and counts behind `Loader.stats()` cost, which are always on.

One loader in this process takes short turns with and without them, so that noise cancels.
"""

from contextlib import ExitStack, closing
from itertools import islice
from statistics import median
from time import perf_counter
from unittest.mock import patch

from benchmarks import timing
from benchmarks.checks import harness
from benchmarks.consuming import touch
from benchmarks.contestants import shardstream as ours
from benchmarks.corpora import warm
from benchmarks.workloads import LINES, TOKENS

# Each stand-in is a built-in, and so nearly free.
STAND_INS = {
    "shardstream.loader.perf_counter": float,
    "shardstream.engine.meter.Meter.handed_over": abs,
    "shardstream.engine.meter.Meter.add_seconds": id,
    "shardstream.engine.tasks.bytes_moved": tuple,
    "shardstream.stages.evaluate.Evaluator._own_time": float,
    "shardstream.stages.evaluate.Evaluator._charge": slice,
}


def seconds_for(batches, steps, without):
    with ExitStack() as stack:
        for target, stand_in in STAND_INS.items() if without else ():
            stack.enter_context(patch(target, stand_in))
        start = perf_counter()
        sum(map(touch, islice(batches, steps)))
        return perf_counter() - start


def check(turns, steps):
    for name, pipeline, corpus in [
        ("lines", ours.lines, LINES),
        ("tokens-jsonl", ours.tokens, TOKENS),
    ]:
        harness.indexed(corpus)
        warm(corpus.folder)
        with closing(pipeline(corpus, timing.ENDLESS, workers=0)) as batches:
            timing.consume_for(batches, 2)
            ratios = []
            for turn in range(turns):
                order = (False, True) if turn % 2 else (True, False)
                seconds = {without: seconds_for(batches, steps, without) for without in order}
                ratios.append(seconds[False] / seconds[True])
        yield harness.at_most(name, 100 * (median(ratios) - 1), 2, "%")


if __name__ == "__main__":
    harness.run(check, __doc__, turns=200, steps=1000)
