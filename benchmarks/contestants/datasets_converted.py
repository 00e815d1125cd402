"""Hugging Face datasets, reading its own Arrow copy of the corpus, fully shuffled."""

from functools import partial

import numpy as np

from benchmarks.contestants.datasets import load
from benchmarks.contestants.pyarrow import collate_tokens
from benchmarks.contestants.torch import served


def prepare(corpus, folder):
    load(corpus, cache_dir=str(folder))
    yield {}


def shuffled_tokens(corpus, epochs, part):
    dataset = load(corpus, cache_dir=str(corpus.derived("datasets_converted")))
    dataset = dataset.with_format("arrow", columns=["id", "tokens", "label"])
    for epoch in range(epochs):
        order = np.random.default_rng(epoch).permutation(len(dataset))[part]
        for start in range(0, len(order), 256):
            yield collate_tokens(dataset[order[start : start + 256]])


tokens = partial(served, shuffled_tokens)
