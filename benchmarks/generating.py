"""Writes the corpora, with other libraries than the one under test.

The second spelling has another key order in every file (in TFRecord, in every record), JSON as
`json.dumps` spaces it, labels that are floats, fields that nobody asks for, and non-ASCII text.
"""

import gzip
import io
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from benchmarks import tfrecords
from benchmarks.corpora import DOCUMENT_BYTES
from benchmarks.functions import WINDOW
from benchmarks.real_text import one_line, pieces, prose, token_ids

LABELS = 100
ROW_GROUPS = {"documents": 1000, "tokens": 10_000, "table": 100_000}
"""Rows in a row group of Parquet, for each kind of corpus."""


def lines(corpus, ids, rng):
    for line in pieces(one_line(corpus.spelling), rng.integers(100, 299, len(ids)), rng):
        yield f"{line}\n".encode()


def tokens(corpus, ids, rng):
    lengths = rng.lognormal(np.log(200), 0.6, len(ids)).astype(int) + 1

    def record(number, values):
        values = values.astype(np.int32) if corpus.suffix == ".parquet" else values.tolist()
        fields = {"id": number, "tokens": values, "label": int(rng.integers(LABELS))}
        if corpus.spelling == "second":  # The label is exact in TFRecord's float32 too.
            title = f"Café 語 №{number}"
            fields |= {"label": fields["label"] / 64, "score": rng.random(), "title": title}
        return fields

    sequences = pieces(token_ids(corpus.spelling), lengths, rng)
    return serialised(corpus, map(record, ids, sequences), rng)


def documents(corpus, ids, rng):
    """The labels ascend through the corpus, as when a crawl is sorted by site."""
    lengths = rng.lognormal(np.log(DOCUMENT_BYTES) - 0.8**2 / 2, 0.8, len(ids)).astype(int) + 1

    def record(number, text):
        meta = {"url": f"https://example.org/page/{number}", "language": "en"}
        fields = {"id": number, "text": text, "label": number * LABELS // corpus.records}
        if corpus.spelling == "second":
            meta |= {"quality": rng.random(), "tags": ["actualité", "新闻"]}
        return fields | {"meta": meta}

    texts = pieces(prose(corpus.spelling), lengths, rng)
    return serialised(corpus, map(record, ids, texts), rng)


def table(corpus, ids, rng):
    """Shaped like a click log: 13 counts, and 26 hashed categories of 10 to 10 million values."""
    columns = {
        f"count_{number}": rng.lognormal(number / 2, 1.5, len(ids)).round().astype(np.float32)
        for number in range(13)
    }
    for number, categories in enumerate(np.geomspace(10, 1e7, 26)):
        ranks = (categories ** rng.random(len(ids))).astype(np.int64)  # Zipf's frequencies.
        columns[f"category_{number}"] = ranks * 2_654_435_761 % 2**32
    yield parquet(corpus, pa.table(columns))


def windows(corpus, ids, rng):
    for window in pieces(token_ids(corpus.spelling), np.full(len(ids), WINDOW), rng):
        yield window.tobytes()


def signals(corpus, ids, rng):
    file = io.BytesIO()
    np.save(file, rng.standard_normal((len(ids), 24_576), np.float32))
    yield file.getvalue()


def parquet(corpus, rows):
    file = io.BytesIO()
    pq.write_table(rows, file, row_group_size=ROW_GROUPS[corpus.kind], compression="snappy")
    return file.getvalue()


def serialised(corpus, records, rng):
    """The bytes of a file of these dicts, piece by piece, in the format of the corpus's suffix."""
    if corpus.suffix == ".parquet":
        yield parquet(corpus, pa.Table.from_pylist(list(records)))
        return
    tfrecord, second = corpus.suffix == ".tfrecord", corpus.spelling == "second"
    order, escaped = None, bool(rng.integers(2))
    for record in records:
        if second:
            if order is None or tfrecord:
                order = rng.permutation(list(record)).tolist()
            record = {name: record[name] for name in order}
        if tfrecord:
            yield tfrecords.encode(record)
        elif second:
            yield f"{json.dumps(record, ensure_ascii=escaped)}\n".encode()
        else:
            yield orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)


def write_file(corpus, folder, path, ids):
    """A compressed file is one zstd frame or one gzip member, at its command's default level."""
    openers = {".zst": zstandard.open, ".gz": partial(gzip.open, compresslevel=6)}
    opener = openers.get(Path(path).suffix, open)
    kinds = {kind.__name__: kind for kind in (lines, tokens, documents, table, windows, signals)}
    records = kinds[corpus.kind](corpus, ids, np.random.default_rng(ids.start))
    with opener(folder / Path(path).name, "wb") as file:
        while data := b"".join(islice(records, 1024)):
            file.write(data)


def write(corpus, folder):
    with ProcessPoolExecutor() as pool:
        jobs = partial(write_file, corpus, folder)
        list(pool.map(jobs, corpus.paths, corpus.ids, chunksize=1 + corpus.files // 100))
    yield {}
