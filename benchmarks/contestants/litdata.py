"""litdata, reading its own chunked copy of the corpus."""

import os
import tempfile

import litdata
import numpy as np
import orjson

from benchmarks.contestants import plain


def records(path):
    for record in map(orjson.loads, plain.records_of(path)):
        tokens = np.array(record["tokens"], np.int32)
        yield {"id": record["id"], "tokens": tokens, "label": record["label"]}


def convert(corpus, folder):
    litdata.optimize(
        records, corpus.paths, str(folder), chunk_bytes="16MB", num_workers=2, start_method="fork"
    )
    return len(litdata.StreamingDataset(str(folder)))


def prepare(corpus, folder):
    convert(corpus, folder)
    yield {}


def index(corpus, epochs):
    yield convert(corpus, tempfile.mkdtemp(dir=os.getcwd()))


def tokens(corpus, epochs, workers):
    loader = litdata.StreamingDataLoader(
        litdata.StreamingDataset(str(corpus.derived("litdata")), shuffle=True, drop_last=False),
        batch_size=256,
        num_workers=workers,
        collate_fn=plain.collate_tokens,
        persistent_workers=workers > 0,
    )
    for _ in range(epochs):
        yield from loader
