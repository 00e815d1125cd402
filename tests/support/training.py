"""A tiny regression task, whose elements carry their own numbers."""

import numpy as np

import shardstream as ss


def examples(count):
    ids = np.arange(count)
    x = np.stack([np.sin(ids), np.cos(ids)], axis=1).astype(np.float32)
    return ss.from_arrays({"ids": ids, "x": x, "y": x.sum(axis=1, keepdims=True)})


def without_length(ds):
    return ds.filter(lambda _: True)


def planned(ds, epochs, **options):
    """The ids of every step, as the plain Loader gives them."""
    loader = ss.Loader(ds, workers=0, **options)
    return [batch["ids"].tolist() for _ in range(epochs) for batch in loader]


def check_two_epochs(ranks, count, steps):
    """Given each rank's ids at each step: both epochs are whole, and in different orders."""
    assert [len(rank) for rank in ranks] == [2 * steps] * len(ranks)
    first, second = (
        [n for rank in ranks for step in rank[start : start + steps] for n in step]
        for start in (0, steps)
    )
    assert sorted(first) == sorted(second) == list(range(count))
    assert first != second


def stream(count):
    """Batches of four, of a length that is not known, for ranks that may take uneven steps."""
    return without_length(examples(count).shuffle()).batch(4)


def check_resumed_stream(before, after, count):
    """Given each rank's ids at each step of two runs: between them they hold each id once."""
    first, second = ([n for rank in run for step in rank for n in step] for run in (before, after))
    assert first
    assert second
    assert sorted(first + second) == list(range(count))
