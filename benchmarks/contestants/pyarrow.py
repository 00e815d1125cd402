"""pyarrow's JSON reader, on all cores, a file at a time. Each file is shuffled whole."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.json

from benchmarks.contestants import plain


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
