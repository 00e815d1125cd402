"""Reading records from a corpus of many small files, without mapping them.

A process can keep only so many files mapped, and mapping one costs several times more than reading
it. So each file is read whole whenever it is needed, and nothing is kept.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Block, Indices
from shardstream.blocks.concatenate import scatter
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Spec
from shardstream.formats.interface import RecordFormat, Records
from shardstream.manifest.container import MALFORMED, PAGE, unpack
from shardstream.manifest.entries import FileRow
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.paths import absolute, folder_of
from shardstream.storage.counters import counters

MANY_FILES = 1024
_SMALL_BYTES = 64 << 10
"""Of larger files, a shuffle's window holds no more than can stay mapped."""
_FILES_AT_ONCE = 1024


def has_many_small_files(manifest: StoredManifest) -> bool:
    """Whether `read_whole_files` applies: the corpus is of plain, local files of records."""
    if manifest.file_count < MANY_FILES or manifest.layered or manifest.remote:
        return False
    small = manifest.nbytes <= 4 * _SMALL_BYTES * manifest.file_count
    return small and isinstance(manifest.format, RecordFormat)


def read_whole_files(
    manifest: StoredManifest,
    positions: Indices,
    spec: Spec,
    destination: Destination,
    by_mapping: Callable[[Indices], Block],
) -> Block:
    """The records at `positions`. Those of large or changed files are read `by_mapping`."""
    parts = list(_decode_small_files(manifest, positions, spec, destination))
    left = np.ones(len(positions), bool)
    for _, indices in parts:
        left[indices] = False
    if left.any():
        parts.append((by_mapping(positions[left]), np.flatnonzero(left)))
    return scatter(*zip(*parts, strict=True))


def _decode_small_files(
    manifest: StoredManifest, positions: Indices, spec: Spec, destination: Destination
) -> Iterator[tuple[Block, Indices]]:
    """Yields blocks of the records that are in small files, each with its indices in `positions`.

    It leaves out the files that have changed or fail to decode. Mapping them will find the cause.
    """
    format, rows = manifest.format, manifest.container.rows("files")
    assert isinstance(format, RecordFormat)
    files, _ = manifest.origins(positions)
    row, after = _columns(rows[files]), _columns(rows[files + 1])
    simple = (after["shard"] == row["shard"] + 1) & (after["skipped"] == row["skipped"])
    small = np.flatnonzero(simple & (row["size"] <= _SMALL_BYTES))
    numbers, which = np.unique(files[small], return_inverse=True)
    for first in range(0, len(numbers), _FILES_AT_ONCE):
        with suppress(*MALFORMED):
            buffers, contexts = _read(manifest, numbers[first : first + _FILES_AT_ONCE])
            sizes = np.zeros(len(numbers), np.int64)
            sizes[first : first + len(buffers)] = list(map(len, buffers))
            here = np.flatnonzero(sizes[which])
            if len(indices := small[here]):
                spans = _spans(manifest, positions[indices], files[indices], sizes[which[here]])
                records = Records(buffers, contexts, which[here] - first, *spans)
                # Only a whole read can go straight to its destination.
                target = destination if len(indices) == len(positions) else ANYWHERE
                yield format.decode(records, spec, target), indices


def _columns(rows: Indices) -> dict[str, Indices]:
    return dict(zip(FileRow._fields, rows.T, strict=True))


def _read(manifest: StoredManifest, numbers: Indices) -> tuple[list[memoryview], list[object]]:
    """Each file's bytes, which are empty if it is not as it was indexed, and its context."""
    rows, folder = manifest.container.rows("files"), folder_of(manifest.path)
    row, after = _columns(rows[numbers]), _columns(rows[numbers + 1])

    def entries(table: str, column: str) -> Iterator[memoryview]:
        starts, stops = row[column].tolist(), after[column].tolist()
        first = starts[0]
        data = manifest.container.rows(table, first, stops[-1]).data
        return (
            data[start - first : stop - first] for start, stop in zip(starts, stops, strict=True)
        )

    names = entries("paths", "path")
    paths = [absolute(os.fsdecode(name.tobytes()), folder) for name in names]
    contents = _core.read_files(
        zip(paths, row["size"].tolist(), row["stamp"].tolist(), strict=True)
    )
    contexts = [unpack(notes)[0] for notes in entries("notes", "notes")]
    return [memoryview(data or b"") for data in contents], contexts


def _spans(
    manifest: StoredManifest, positions: Indices, files: Indices, sizes: Indices
) -> tuple[Indices, Indices]:
    """Where each record starts and stops, given its file's number and size."""
    step = PAGE // 4
    for start in (np.unique(positions // step) * step).tolist():  # This checks their pages.
        manifest.container.rows("offsets", start, min(start + step, manifest.records) + 1)
    starts = manifest.unchecked_offsets[positions].astype(np.int64)
    last = positions + 1 == manifest.file_starts[files + 1]
    stops = np.where(last, sizes, manifest.unchecked_offsets[positions + 1])
    counters.read += int(stops.sum() - starts.sum())
    return starts, stops
