"""Turning mapped shards into a block, by handing the wanted records' bytes to their format.

The functions here share four arguments. `positions` are the records wanted, and `shards` has the
number of each one's shard. `mapped` lists the distinct shards, and `which` has each position's
index in that list.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Block, Dense, Indices, as_bytes, row_bytes
from shardstream.blocks.concatenate import scatter
from shardstream.blocks.destination import Destination
from shardstream.formats.columnar import ColumnarFormat
from shardstream.formats.indexed import IndexedFormat
from shardstream.formats.interface import RecordFormat, Records, Section, SectionData, TableFormat
from shardstream.manifest.manifest import StoredManifest
from shardstream.reading.casting import column
from shardstream.reading.open_shards import MappedShard
from shardstream.storage.counters import counters


def decode(
    manifest: StoredManifest,
    spec: Any,
    destination: Destination,
    positions: Indices,
    shards: Indices,
    which: Indices,
    mapped: list[MappedShard],
) -> Block:
    """Decodes the fields in `spec` of the records at `positions`, in that order.

    A record format decodes all the records in one call, and so does a columnar one. Any other
    table's rows are copied directly if they are plain arrays of one size, and are otherwise decoded
    a shard at a time.
    """
    format = manifest.format
    if not mapped:
        return column([], spec)
    if isinstance(format, RecordFormat):
        records = _spans(manifest, positions, shards, which, mapped)
        if format.exact_stops:
            _stop_at_skipped(manifest, records, mapped)
        return format.decode(records, spec, destination)
    if isinstance(format, IndexedFormat) and mapped[0].bounds:
        records = _spans(manifest, positions, shards, which, mapped)
        return format.decode_records(records, spec, destination)
    assert isinstance(format, TableFormat)
    rows = positions - manifest.shard_starts[shards]
    if isinstance(format, ColumnarFormat):
        for one in mapped:
            if one.opened is None:
                one.opened = format.open(_section_data(one), spec)
        block = format.gather([one.opened for one in mapped], which, rows, spec, destination)
        counters.read += block.nbytes
        return block
    sources = {one.source for one in mapped}
    stride, *others = {format.stride(source.context, spec) for source in sources}
    if stride and not others:
        out, starts = destination.allocate((len(rows), *spec.shape), spec.dtype), rows * stride
        buffers = tuple(one.data for one in mapped)
        _core.collect(buffers, which, starts, starts + row_bytes(out), as_bytes(out))
        counters.read += out.nbytes
        return Dense(out)
    order = which.argsort(kind="stable")
    bounds = which[order].searchsorted(np.arange(len(mapped) + 1)).tolist()
    rows, blocks = rows[order], []
    for one, (start, stop) in zip(mapped, pairwise(bounds), strict=True):
        blocks.append(format.decode(_section_data(one), rows[start:stop], spec))
        counters.read += len(one.data) * (stop - start) // one.shard.records
    return scatter(blocks, [order])


def _section_data(one: MappedShard) -> SectionData:
    return SectionData(one.data, Section(*one.shard[:3]), one.source.context, one.source.path)


def copy_bytes(
    manifest: StoredManifest,
    positions: Indices,
    shards: Indices,
    which: Indices,
    mapped: list[MappedShard],
) -> list[bytes]:
    """Each record's bytes, up to where the next record begins, whether that is good or skipped."""
    buffers, _, _, starts, stops = records = _spans(manifest, positions, shards, which, mapped)
    _stop_at_skipped(manifest, records, mapped)
    spans = zip(which.tolist(), starts.tolist(), stops.tolist(), strict=True)
    return [bytes(buffers[index][start:stop]) for index, start, stop in spans]


def _stop_at_skipped(manifest: StoredManifest, records: Records, mapped: list[MappedShard]) -> None:
    """Moves each record's stop back to the start of any skipped record that follows it."""
    _, _, which, starts, stops = records
    for index, one in enumerate(mapped if manifest.bad_records else ()):
        if skipped := manifest.skipped_in(one.source.number):
            ends = np.sort([*(bad.offset for bad in skipped), one.shard.stop]) - one.shard.start
            here = which == index
            stops[here] = np.minimum(stops[here], ends[ends.searchsorted(starts[here])])


def _spans(
    manifest: StoredManifest,
    positions: Indices,
    shards: Indices,
    which: Indices,
    mapped: list[MappedShard],
) -> Records:
    """Where each record lies in its shard: from its offset to the next, or to the shard's end."""
    offsets, following = manifest.unchecked_offsets, positions + 1
    buffers = [one.data for one in mapped]
    if mapped and mapped[0].bounds:  # The files' own indexes have the offsets.
        pairs = np.empty((len(positions), 2), "<u4")
        at = (positions - manifest.shard_starts.take(shards)) * 4
        _core.collect(tuple(one.bounds or b"" for one in mapped), which, at, at + 8, pairs)
        starts, stops = np.ascontiguousarray(pairs.T, np.int64)
    else:
        starts = offsets.take(positions).astype(np.int64)
        stops = offsets.take(following).astype(np.int64)
        last = np.flatnonzero(following == manifest.shard_starts.take(shards + 1))
        if len(last):
            stops[last] = [len(buffers[index]) for index in which[last].tolist()]
    counters.read += int(stops.sum() - starts.sum())
    return Records(buffers, [one.source.context for one in mapped], which, starts, stops)


def distinct(values: Indices) -> tuple[list[int], Indices]:
    """The values that occur, in ascending order, and the index of each value among them."""
    if len(values):
        least = values.min()
        if (span := values.max() - least + 1) <= 4 * len(values):  # Then no sort is needed.
            shifted, seen = values - least, np.zeros(span, np.int64)
            seen[shifted] = 1
            return (seen.nonzero()[0] + least).tolist(), (seen.cumsum() - 1).take(shifted)
    found, which = np.unique(values, return_inverse=True)
    return found.tolist(), which
