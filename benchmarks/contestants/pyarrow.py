"""pyarrow by hand, on all cores. It shuffles within a JSON file, or a row group of Parquet."""

import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
import pandas  # noqa: F401  # `to_numpy` imports it at its first use, and imports are not timed.
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from benchmarks.contestants import plain

CORES = len(os.sched_getaffinity(0))


def collate_tokens(table):
    lists = table["tokens"].combine_chunks()
    values, offsets = lists.values.to_numpy(), lists.offsets.to_numpy().tolist()
    rows = [values[start:stop] for start, stop in pairwise(offsets)]
    return {
        "id": table["id"].to_numpy(),
        "tokens": plain.padded(rows, 256),
        "label": table["label"].to_numpy(),
    }


def tokens(corpus, epochs):
    rng = np.random.default_rng(0)
    for _ in range(epochs):
        for path in corpus.paths:
            table = pa.json.read_json(path).select(["id", "tokens", "label"])
            table = table.take(rng.permutation(len(table)))
            for start in range(0, len(table), 256):
                yield collate_tokens(table.slice(start, 256))


def row_groups(corpus, epochs, permuted, threads, columns=None):
    """`permuted(table, order)` of each row group, in random order, made ahead of the consumer.

    With threads for "groups", each core takes a row group. With threads for "columns", one row
    group is read at a time, and pyarrow shares out its columns.
    """
    footers = {path: pq.read_metadata(path) for path in corpus.paths}
    groups = [(path, group) for path in footers for group in range(footers[path].num_row_groups)]

    def read(number):
        path, group = groups[number]
        file = pq.ParquetFile(path, metadata=footers[path], memory_map=True)
        table = file.read_row_group(group, columns, use_threads=threads == "columns")
        return permuted(table, np.random.default_rng(number).permutation(len(table)))

    with ThreadPoolExecutor(CORES if threads == "groups" else 1) as pool:
        ahead = deque()
        for epoch in range(epochs):
            for number in np.random.default_rng(epoch).permutation(len(groups)):
                ahead.append(pool.submit(read, number))
                if len(ahead) > 2 * CORES:
                    yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def sliced(groups, size):
    """Batches that are views of a row group's columns. The last of each row group may be short."""
    for columns in groups:
        for start in range(0, len(next(iter(columns.values()))), size):
            yield {name: column[start : start + size] for name, column in columns.items()}


def permuted_texts(table, order):
    """Only the pointers to the strings are permuted."""
    return {"text": table["text"].to_numpy()[order].tolist()}


def permuted_columns(table, order):
    return {name: table[name].to_numpy().take(order) for name in table.column_names}


def permuted_tokens(table, order):
    """Pads by one gather: 256 values from the start of each list, zeroed past its end."""
    lists = table["tokens"].chunk(0)
    offsets = lists.offsets.to_numpy()
    values = np.pad(lists.values.to_numpy(), (0, 256))
    rows = np.lib.stride_tricks.sliding_window_view(values, 256)[offsets[order]]
    rows *= np.arange(256, dtype=np.int32) < np.diff(offsets)[order, None]
    return permuted_columns(table.select(["id", "label"]), order) | {"tokens": rows}


def parquet_batches(permuted, size, corpus, epochs, threads, columns=None):
    return sliced(row_groups(corpus, epochs, permuted, threads, columns), size)


parquet_documents = partial(parquet_batches, permuted_texts, 64, columns=["text"])
parquet_tokens = partial(parquet_batches, permuted_tokens, 256)
parquet_table = partial(parquet_batches, permuted_columns, 4096)
