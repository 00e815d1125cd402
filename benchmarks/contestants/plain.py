"""Plain Python, with NumPy, orjson, protobuf, isal and zstandard, in one process.

The frameworks that leave reading to their user are given these readers too.
"""

import io
import mmap
import os
import random
from array import array
from collections import deque
from functools import cached_property, partial
from itertools import chain, islice

import numpy as np
import orjson
import zstandard
from isal import igzip

from benchmarks import functions, tfrecords

BUFFER = 10_000
"""Records in a shuffle buffer, for every peer that has one."""
ALL = slice(None)


def opened(path):
    opener = {"zst": zstandard.open, "gz": igzip.open}.get(path.rpartition(".")[2], io.FileIO)
    return opener(path, "rb")


def records_of(path):
    if path.endswith(".tfrecord"):
        yield from tfrecords.payloads(path)
    elif path.endswith(".txt"):
        with open(path, encoding="utf-8", newline="\n", buffering=1 << 20) as file:
            yield from file
    else:
        with io.BufferedReader(opened(path), 1 << 18) as file:
            yield from file


def streamed(corpus, epochs, part=ALL):
    """The undecoded records of the files `part`."""
    return chain.from_iterable(
        records_of(path) for _ in range(epochs) for path in corpus.paths[part]
    )


def shuffled(items):
    rng = random.Random(0)
    buffer, draw = list(islice(items, BUFFER)), rng.random
    for item in items:
        slot = int(draw() * BUFFER)
        yield buffer[slot]
        buffer[slot] = item
    rng.shuffle(buffer)
    yield from buffer


def batched(items, size):
    return iter(lambda: list(islice(items, size)), [])


def prepare(corpus, folder):
    """The file, start and stop of every line: what a manifest is to shardstream."""
    if corpus.suffix in (".txt", ".jsonl"):
        tables = []
        for number, path in enumerate(corpus.paths):
            stops = np.flatnonzero(np.fromfile(path, np.uint8) == ord("\n"))
            tables.append(np.c_[np.full(len(stops), number), np.r_[0, stops[:-1] + 1], stops])
        np.save(folder / "lines.npy", np.concatenate(tables))
    yield {}


class MappedLines:
    """The lines of a corpus by number, as bytes."""

    def __init__(self, corpus):
        self.corpus = corpus

    def __reduce__(self):
        return MappedLines, (self.corpus,)

    @cached_property
    def table(self):
        return np.asarray(np.load(self.corpus.kept_by("plain") / "lines.npy", mmap_mode="r"))

    @cached_property
    def maps(self):
        def mapped(path):
            with open(path, "rb") as file:
                return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

        return [mapped(path) for path in self.corpus.paths]

    def __len__(self):
        return len(self.table)

    def __getitem__(self, number):
        file, start, stop = self.table[number].tolist()
        return self.maps[file][start:stop]

    def __getitems__(self, numbers):
        maps, columns = self.maps, self.table[numbers].T.tolist()
        return [maps[file][start:stop] for file, start, stop in zip(*columns, strict=True)]


def padded(rows, length):
    out = np.zeros((len(rows), length), np.int64)
    for target, row in zip(out, rows, strict=True):
        row = row[:length]
        target[: len(row)] = row
    return out


def collate_tokens(records):
    return {
        "id": np.array([record["id"] for record in records]),
        "tokens": padded([record["tokens"] for record in records], 256),
        "label": np.array([record["label"] for record in records]),
    }


def decode_json(line):
    """Nearly twice as fast as keeping the lists until the batch is collated."""
    record = orjson.loads(line)
    record["tokens"] = array("Q", record["tokens"][:256])
    return record


def decode_tokens(corpus, records):
    decode = tfrecords.decode if corpus.suffix == ".tfrecord" else decode_json
    return collate_tokens([decode(record) for record in records])


def hash_lines(lines):
    return padded([functions.hash_words(line) for line in lines], 128)


def index(corpus, epochs):
    count = 0
    for path in corpus.paths:
        with open(path, "rb", buffering=1 << 20) as file:
            count += sum(1 for _ in file)
    yield count


def index_folder(corpus, epochs):
    count = 0
    for entry in os.scandir(corpus.folder):
        with open(entry.path, "rb", buffering=0) as file:
            count += file.read().count(b"\n")
    yield count


def last_record(corpus, epochs):
    """Decompresses the whole file, and looks only at the last two blocks."""
    with opened(corpus.paths[0]) as file:
        tail = b"".join(deque(iter(partial(file.read, 1 << 20), b""), maxlen=2))
    yield {"text": [orjson.loads(tail.rsplit(b"\n", 2)[-2])["text"]]}


def lines(corpus, epochs, part=ALL, shuffle="buffer"):
    if shuffle == "buffer":
        for batch in batched(shuffled(streamed(corpus, epochs, part)), 256):
            yield [line[:-1] for line in batch]
        return
    source = MappedLines(corpus)
    for epoch in range(epochs):
        order = np.random.default_rng(epoch).permutation(len(source))
        for start in range(0, len(order), 256):
            yield [line.decode() for line in source.__getitems__(order[start : start + 256])]


def tokens(corpus, epochs, part=ALL):
    for records in batched(shuffled(streamed(corpus, epochs, part)), 256):
        yield decode_tokens(corpus, records)


def token_windows(corpus, epochs, by="take"):
    """One gather for a batch. The rows are a plain array, since `np.memmap` wraps every result."""
    rows = np.asarray(np.memmap(corpus.paths[0], np.uint16, "r")).reshape(-1, functions.WINDOW)
    gather = partial(rows.take, axis=0) if by == "take" else rows.__getitem__
    for epoch in range(epochs):
        order = np.random.default_rng(epoch).permutation(len(rows))
        for start in range(0, len(order), 64):
            yield gather(order[start : start + 64])


def packed(corpus, epochs):
    for records in batched(streamed(corpus, epochs), 256):
        yield pack([orjson.loads(record)["tokens"] for record in records], 1024)


def signals(corpus):
    return dict(zip(("mix", "pure"), map(np.load, corpus.paths), strict=True))


def windows(corpus, epochs):
    arrays = signals(corpus)
    held = {name: np.empty((0, 32), np.float32) for name in arrays}
    for _ in range(epochs):
        for number in range(len(arrays["mix"])):
            cut = functions.frames({name: rows[number] for name, rows in arrays.items()})
            held = {name: np.concatenate([held[name], cut[name]]) for name in held}
            while len(held["mix"]) >= 512:
                yield {name: rows[:512] for name, rows in held.items()}
                held = {name: rows[512:] for name, rows in held.items()}
    if len(held["mix"]):
        yield held


def python_map(corpus, epochs, part=ALL):
    for batch in batched(streamed(corpus, epochs, part), 64):
        yield hash_lines(batch)


def documents(corpus, epochs, part=ALL):
    for records in batched(shuffled(streamed(corpus, epochs, part)), 256):
        yield {"text": [orjson.loads(record)["text"] for record in records]}


def pretrain(corpus, epochs, part=ALL):
    """Packs 256 documents at a time, and pads their last row."""
    held = {}
    for batch in documents(corpus, epochs, part):
        packed = pack(functions.tokenize(batch)["tokens"], 1024)
        held = {name: np.concatenate([held[name], packed[name]]) for name in held} or packed
        while len(held["tokens"]) >= 8:
            yield {name: rows[:8] for name, rows in held.items()}
            held = {name: rows[8:] for name, rows in held.items()}
    if len(held["tokens"]):
        yield held


def pack(sequences, length):
    lengths = np.array([len(sequence) for sequence in sequences])
    total = lengths.sum()
    starts = np.union1d(lengths.cumsum() - lengths, np.arange(0, total, length))
    sizes = np.diff(starts, append=total)
    first_in_row = np.searchsorted(starts, starts // length * length)
    fields = {
        "tokens": np.concatenate(sequences),
        "segment_ids": np.repeat(np.arange(len(starts)) - first_in_row + 1, sizes),
        "position_ids": np.arange(total) - np.repeat(starts, sizes),
    }
    padding = (0, -total % length)
    return {name: np.pad(values, padding).reshape(-1, length) for name, values in fields.items()}
