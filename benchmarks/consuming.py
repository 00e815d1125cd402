"""What is done with a batch: a list of texts, an array, or a dict of those.

A contestant that hands nothing over, such as an indexer, yields the count of what it has done.
"""

from zlib import crc32

import numpy as np

PAGE = 4096


def columns(batch):
    return batch if isinstance(batch, dict) else {"": batch}


def touch(batch):
    """Reads from every page of every array, and gives the number of elements (or packed tokens)."""
    if isinstance(batch, int):
        return batch
    fields = columns(batch)
    for column in fields.values():
        if isinstance(column, list):
            column[-1].isascii()
        else:
            column.ravel()[:: PAGE // column.itemsize].tobytes()
    return int(np.count_nonzero(fields["segment_ids"])) if "segment_ids" in fields else len(column)


def checksum(batch):
    """A sum over elements, so that neither their order nor their grouping matters."""
    fields = columns(batch)
    if "segment_ids" in fields:
        tokens = fields["tokens"][fields["segment_ids"] > 0].astype(np.int64)
        return int((tokens * (tokens + 1)).sum())
    crcs = [0] * touch(batch)
    for _, column in sorted(fields.items()):
        if isinstance(column, list):
            rows = map(str.encode, column)
        else:  # Contestants differ on the width of a scalar, and on nothing else.
            rows = column.astype(np.float64)[:, None] if column.ndim == 1 else column
        crcs = list(map(crc32, rows, crcs))
    return sum(crcs)


def summary(batches):
    """The count and the checksum. The latter is None where nothing is handed over."""
    count = total = 0
    for batch in batches:
        count += touch(batch)
        total = None if isinstance(batch, int) else total + checksum(batch)
    return [count, total]
