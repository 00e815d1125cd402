"""Parquet files in memory, and what pyarrow says of them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def documents(number, rows, group_rows, **options):
    """File `number` of a corpus. Its long "text" lies between the other columns."""
    rng, first = np.random.default_rng(number), number * rows
    table = pa.table(
        {
            "id": np.arange(first, first + rows),
            "text": [rng.bytes(size).hex() for size in rng.integers(100, 400, rows)],
            "tokens": [rng.integers(0, 50_000, size) for size in rng.integers(0, 30, rows)],
            "source": [{"page": row, "site": f"s{row % 7}"} for row in range(rows)],
            "note": [None if row % 3 else rng.bytes(20).hex() for row in range(rows)],
        }
    )
    return stored(table, row_group_size=group_rows, **options)


def stored(table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **options)
    return sink.getvalue().to_pybytes()


def rows_of(files, fields=None):
    return [
        row
        for data in files
        for row in pq.ParquetFile(pa.BufferReader(data)).read(fields).to_pylist()
    ]


def needed_bytes(files, fields=None):
    """What any reader must download: each file's footer, and the pages of these columns."""
    total = 0
    for data in files:
        metadata = pq.read_metadata(pa.BufferReader(data))
        total += metadata.serialized_size + 8
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                if fields is None or chunk.path_in_schema.partition(".")[0] in fields:
                    total += chunk.total_compressed_size
    return total
