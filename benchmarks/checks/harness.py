"""What the checks share: their arguments, their table and their exit status."""

import argparse
import sys
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks import racing
from benchmarks.contestants.shardstream import manifest
from benchmarks.corpora import Corpus
from benchmarks.environments import use_checkout
from benchmarks.processes import stop_cleanly
from benchmarks.report import spread, table, verdict
from benchmarks.workloads import OURS

RECORD_BYTES = 3100
"""A little under the mean size of a document's record."""


class Row(NamedTuple):
    name: str
    measured: str
    required: str = ""
    met: bool = True


def at_most(name, value, limit, unit):
    return Row(
        name,
        f"{value:,.{2 if value < 100 else 0}f}{unit}",
        f"at most {limit}{unit}",
        value <= limit,
    )


def at_least(name, values, limit, unit):
    """By the median of the values."""
    return Row(name, spread(values, unit), f"at least {limit}{unit}", median(values) >= limit)


def equal(name, value, wanted):
    return Row(name, f"{value:,}", f"{wanted:,}", value == wanted)


def documents(size, suffix, files):
    """A corpus of a little over `size` plain bytes."""
    return Corpus("documents", int(size / RECORD_BYTES), suffix, files)


@contextmanager
def temporary(corpus, keep):
    try:
        yield corpus.make()
    finally:
        if not keep:
            corpus.delete()


def indexed(corpus):
    racing.derive(OURS, corpus.make())
    return manifest(corpus)


def seen_once(ids, records):
    """How many of the records are among these arrays of ids exactly once."""
    return int(np.count_nonzero(np.bincount(np.concatenate(ids), minlength=records) == 1))


def run(check, description, **defaults):
    """Prints the rows of `check(**options)`. Each keyword is an option, with its default.

    A check that measures only through `call` may offer `checkout=""`, which is handled here.
    """
    parser = argparse.ArgumentParser(description=description)
    for name, default in defaults.items():
        kind = {"action": "store_true"} if default is False else {"type": type(default)}
        parser.add_argument(f"--{name}", default=default, help=f"default: {default}", **kind)
    options = vars(parser.parse_args())
    if folder := options.pop("checkout", ""):
        use_checkout(folder)
    stop_cleanly()
    print(table(["Figure", "Measured", "Required", ""], []), flush=True)
    missed = False
    for row in check(**options):
        print(f"| {' | '.join(row[:3])} | {verdict(row.met) if row.required else ''} |", flush=True)
        missed |= not row.met
    sys.exit(missed)
