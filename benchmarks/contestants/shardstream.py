"""shardstream, by its public interface alone."""

import os
import tempfile
from collections import deque

import numpy as np

import shardstream as ss
from benchmarks import functions

for public in ss.__all__:  # Names load at their first use, and no contestant's imports are timed.
    getattr(ss, public)


def prepare(corpus, folder):
    if corpus.kind == "signals":
        for name, path in zip(("mix", "pure"), corpus.paths, strict=True):
            ss.index(path, folder / f"{name}.manifest")
    elif corpus.files:
        ss.index(corpus.paths, folder / "corpus.manifest")
    yield {}


def manifest(corpus, name="corpus"):
    return corpus.derived("shardstream") / f"{name}.manifest"


def loaded(dataset, epochs, workers):
    with ss.Loader(dataset, workers=workers) as loader:
        for _ in range(epochs):
            yield from loader


def empty_cache():
    os.environ["SHARDSTREAM_CACHE"] = tempfile.mkdtemp(dir=os.getcwd())


def index(corpus, epochs):
    yield len(ss.index(corpus.paths, f"{tempfile.mkdtemp(dir=os.getcwd())}/corpus.manifest"))


def lines(corpus, epochs, workers):
    return loaded(ss.open(manifest(corpus)).shuffle(seed=0).batch(256), epochs, workers)


def token_batches(source):
    records = ss.open(source, fields=["id", "tokens", "label"])
    return records.shuffle(seed=0).pad(256, truncate="right").batch(256)


def tokens(corpus, epochs, workers):
    return loaded(token_batches(manifest(corpus)), epochs, workers)


def windows(corpus, epochs, workers, source, size=None):
    paths = dict(zip(("mix", "pure"), corpus.paths, strict=True))
    if source == "arrays":
        rows = ss.from_arrays({name: np.load(path) for name, path in paths.items()})
    else:
        rows = ss.zip({name: ss.open(manifest(corpus, name)) for name in paths})
    return loaded(rows.map(functions.frames).unbatch(size).batch(512), epochs, workers)


def python_map(corpus, epochs, workers):
    hashed = ss.open(manifest(corpus)).map(functions.hash_words)
    return loaded(hashed.pad(128, truncate="right").batch(64), epochs, workers)


def transport(corpus, epochs, workers):
    images = ss.from_items(range(corpus.records)).map(functions.image)
    return loaded(images.batch(64), epochs, workers)


def shuffled_texts(corpus):
    empty_cache()
    return ss.open(manifest(corpus), fields=["text"]).shuffle(seed=0)


def documents(corpus, epochs, workers):
    return loaded(shuffled_texts(corpus).batch(256), epochs, workers)


def pretrain(corpus, epochs, workers, cached=False):
    texts = shuffled_texts(corpus)
    if cached:  # As in a second epoch, the shards are already decompressed.
        deque(loaded(texts.batch(256), 1, workers), 0)
    rows = texts.map_batches(functions.tokenize).pack(1024)
    return loaded(rows.batch(8), epochs, workers)
