"""What is done with a batch: a list of texts, an array, or a dict of those.

A contestant that hands nothing over, such as an indexer, yields the count of what it has done.
"""

from zlib import crc32

import numpy as np

PAGE = 4096
ODD = np.uint64(0x9E3779B97F4A7C15)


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


def fingerprints(name, column):
    """A number for each row. Contestants may differ on the width of a scalar or of a token."""
    if isinstance(column, list):
        rows = map(str.encode, column)
    elif name == "jpg":  # Crops are random, so only this much is the same for everyone.
        rows = (f"{image.shape} {image.dtype} {image.any()}".encode() for image in column)
    elif column.ndim == 1:
        return column.astype(np.float64).view(np.uint64)
    else:
        rows = np.ascontiguousarray(column, np.int64 if column.dtype == np.int32 else None)
    return np.fromiter(map(crc32, rows), np.uint64)


def checksum(batch):
    """A sum over elements, so that neither their order nor their grouping matters."""
    fields = columns(batch)
    if "segment_ids" in fields:
        tokens = fields["tokens"][fields["segment_ids"] > 0].astype(np.int64)
        return int((tokens * (tokens + 1)).sum())
    mixed = np.zeros(touch(batch), np.uint64)
    for name, column in sorted(fields.items()):
        mixed = (mixed ^ fingerprints(name, column)) * ODD
        mixed ^= mixed >> np.uint64(32)
    return int((mixed >> np.uint64(32)).sum())


def summary(batches):
    """The count and the checksum. The latter is None where nothing is handed over."""
    count = total = 0
    for batch in batches:
        count += touch(batch)
        total = None if isinstance(batch, int) else total + checksum(batch)
    return [count, total]
