"""Hugging Face datasets, streaming the raw files. Batches stay in Arrow until they are collated."""

import os
import tempfile
from functools import partial

import datasets

from benchmarks.contestants import plain
from benchmarks.contestants.pyarrow import collate_tokens
from benchmarks.contestants.torch import served


def load(corpus, part=plain.ALL, **options):
    builder = "text" if corpus.suffix == ".txt" else "json"
    return datasets.load_dataset(builder, data_files=corpus.paths[part], split="train", **options)


def index(corpus, epochs):
    """It learns a corpus's length by converting it to Arrow."""
    yield len(load(corpus, cache_dir=tempfile.mkdtemp(dir=os.getcwd()), num_proc=2))


def streamed(collate, corpus, epochs, part):
    dataset = load(corpus, part, streaming=True).with_format("arrow")
    dataset = dataset.shuffle(seed=0, buffer_size=plain.BUFFER)
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        yield from map(collate, dataset.iter(256))


lines = partial(served, partial(streamed, lambda table: table["text"].to_pylist()))
tokens = partial(served, partial(streamed, collate_tokens))
documents = partial(served, partial(streamed, lambda table: {"text": table["text"].to_pylist()}))
