"""Parquet's pages. A row group that we decode is what pyarrow reads, and damage never crashes."""

import io
from contextlib import suppress
from random import Random
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq

from shardstream.formats import parquet_pages
from tools.fuzzers._mutation import size
from tools.fuzzers.arrow import overwritten

ITEMS = [
    (pa.int8(), lambda rng: rng.randrange(-128, 128)),
    (pa.uint16(), lambda rng: rng.randrange(1 << 16)),
    (pa.int32(), lambda rng: rng.choice([7] * 20 + [-1])),
    (pa.uint32(), lambda rng: rng.randrange(1 << 32)),
    (pa.int64(), lambda rng: rng.randrange(-9, 300)),
    (pa.uint64(), lambda rng: rng.randrange(1 << 64)),
    (pa.float32(), lambda rng: rng.choice([0.5, -0.0, 0.0, float("inf")])),
    (pa.float64(), Random.random),
    (pa.string(), lambda rng: "é" * rng.randrange(9)),
    (pa.large_binary(), lambda rng: rng.randbytes(rng.randrange(20))),
]


def column(rng: Random, name: str, rows: int) -> tuple[pa.Field, list]:
    """A field of numbers or strings, or of lists of those, and its values."""
    kind, draw = rng.choice(ITEMS)
    item, length = pa.field("element", kind, rng.random() < 0.5), rng.randint(1, 3)
    kind, lengths = rng.choice(
        [
            (kind, None),
            (kind, None),
            (pa.list_(item), range(30)),
            (pa.large_list(item), range(2)),
            (pa.list_(item, length), [length]),
        ]
    )
    values = [
        [draw(rng) for _ in range(rng.choice(lengths))] if lengths else draw(rng)
        for _ in range(rows)
    ]
    return pa.field(name, kind, rng.random() < 0.5), values


def written(rng: Random) -> bytes:
    rows, out = size(rng) + 1, io.BytesIO()
    fields, values = zip(*(column(rng, name, rows) for name in "ab"), strict=True)
    pq.write_table(
        pa.table(list(values), schema=pa.schema(fields)),
        out,
        compression=rng.choice(["none", "none", "snappy", "zstd", "gzip"]),
        use_dictionary=rng.random() < 0.7,
        dictionary_pagesize_limit=rng.choice([32, 1 << 20]),
        data_page_size=rng.choice([16, 1 << 20]),
        write_batch_size=rng.choice([7, 1024]),
        data_page_version=rng.choice(["1.0", "2.0"]),
        version=rng.choice(["1.0", "2.6"]),
        write_page_checksum=rng.random() < 0.2,
    )
    return out.getvalue()


def decoded(data: bytes, reader: pq.ParquetFile):
    """The first row group of `data`, whose schema is that of `reader`, or None."""
    footer = data[-8 - reader.metadata.serialized_size : -8]
    pages = parquet_pages.PageReader(io.BytesIO(data), footer, reader, ["a", "b"], numbers=True)
    with patch.object(parquet_pages, "MIN_CHUNK_BYTES", 0):
        return pages.read(0)


def trial(rng: Random) -> None:
    whole = written(rng)
    reader = pq.ParquetFile(pa.BufferReader(whole))
    assert repr(decoded(whole, reader).to_pylist()) == repr(reader.read().to_pylist())
    for _ in range(4):
        data, stop = overwritten(rng, whole), len(whole) - 8 - reader.metadata.serialized_size
        # pyarrow is given no damaged footer, since some make it end the process.
        if (batch := decoded(data, reader)) is not None and data[stop:] == whole[stop:]:
            with suppress(pa.ArrowException, OSError, UnicodeError):
                theirs = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
                assert repr(batch.to_pylist()) == repr(theirs.to_pylist())
