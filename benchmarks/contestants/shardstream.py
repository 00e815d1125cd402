"""shardstream, by its public interface alone."""

import os
import tempfile
from collections import deque
from itertools import pairwise

import numpy as np

import shardstream as ss
from benchmarks import functions

for public in ss.__all__:  # Names load at their first use, and no contestant's imports are timed.
    getattr(ss, public)


def prepare(corpus, folder):
    if corpus.kind == "signals":
        for name, path in zip(("mix", "pure"), corpus.paths, strict=True):
            ss.index(path, folder / f"{name}.manifest")
    elif corpus.kind == "windows":
        ss.index(corpus.paths, folder / "corpus.manifest", dtype="uint16", length=functions.WINDOW)
    elif corpus.files:
        ss.index(corpus.paths, folder / "corpus.manifest")
    yield {}


def manifest(corpus, name="corpus"):
    return corpus.kept_by("shardstream") / f"{name}.manifest"


def loaded(dataset, epochs, workers):
    with ss.Loader(dataset, workers=workers) as loader:
        for _ in range(epochs):
            yield from loader


def indexed(source):
    return len(ss.index(source, f"{tempfile.mkdtemp(dir=os.getcwd())}/corpus.manifest"))


def index(corpus, epochs):
    yield indexed(corpus.paths)


def index_folder(corpus, epochs):
    yield indexed(corpus.folder)


def mix_of_slices(records, sources):
    """The slices are equally long and equally weighted, so an epoch has each record once."""
    bounds = pairwise(range(0, len(records) + 1, len(records) // sources))
    slices = [records[start:stop].shuffle(seed=start) for start, stop in bounds]
    return ss.mix(slices, [1] * sources, length=len(records))


def lines(corpus, epochs, workers, sources=None):
    records = ss.open(manifest(corpus))
    shuffled = mix_of_slices(records, sources) if sources else records.shuffle(seed=0)
    return loaded(shuffled.batch(256), epochs, workers)


def token_batches(source):
    records = ss.open(source, fields=["id", "tokens", "label"])
    return records.shuffle(seed=0).pad(256, truncate="right").batch(256)


def tokens(corpus, epochs, workers):
    return loaded(token_batches(manifest(corpus)), epochs, workers)


def token_windows(corpus, epochs, workers):
    return loaded(ss.open(manifest(corpus)).shuffle(seed=0).batch(64), epochs, workers)


def packed(corpus, epochs, workers, after):
    """The written rows are not compressed, so that reading them is as little work as it can be."""
    rows = ss.open(manifest(corpus), fields=["tokens"]).pack(1024)
    path = corpus.kept_by("shardstream") / after
    rows = rows.counted(path) if after == "counted" else rows.write(path, compression=None)
    return loaded(rows.shuffle(seed=0).batch(8), epochs, workers)


def parquet_documents(corpus, epochs, workers):
    return loaded(shuffled_texts(corpus).batch(64), epochs, workers)


parquet_tokens = tokens


def parquet_table(corpus, epochs, workers):
    return loaded(ss.open(manifest(corpus)).shuffle(seed=0).batch(4096), epochs, workers)


def last_record(corpus, epochs):
    yield {"text": [ss.open(manifest(corpus))[-1]["text"]]}


def jpeg(corpus, epochs, workers):
    samples = ss.open(manifest(corpus)).shuffle(seed=0)
    size = functions.IMAGE_SHAPE[:2]
    images = samples.decode_image("jpg", size=size, crop="random", flip=True, seed=0)
    return loaded(images.batch(64), epochs, workers)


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
    return ss.open(manifest(corpus), fields=["text"]).shuffle(seed=0)


def documents(corpus, epochs, workers):
    return loaded(shuffled_texts(corpus).batch(256), epochs, workers)


def pretrain(corpus, epochs, workers, cached=False):
    texts = shuffled_texts(corpus)
    if cached:  # As in a second epoch, the shards are already decompressed.
        deque(loaded(texts.batch(256), 1, workers), 0)
    rows = texts.map_batches(functions.tokenize).pack(1024)
    return loaded(rows.batch(8), epochs, workers)
