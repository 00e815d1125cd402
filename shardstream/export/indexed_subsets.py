"""The parts of a copy that are particular to formats with an index: sidecars, and MDS files."""

from collections import deque
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.formats import mds
from shardstream.formats.megatron import Megatron
from shardstream.indexer.sidecar_checks import verified_bytes
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.sidecars import indexed_sidecar, sidecar_path
from shardstream.reading.data_file import DataFile
from shardstream.reading.reader import Reader
from shardstream.reading.record_bounds import record_bounds
from shardstream.storage.raw_reader import RawReader, as_file


def copy_sidecar(
    manifest: StoredManifest, source: DataFile, copy: Path, groups: list[Indices] | None = None
) -> None:
    """Writes the sidecar of `copy`, if `source` has one.

    `groups` are the positions that the copy has, shard by shard. By default it has all.
    """
    format = manifest.format
    if not (sidecar := indexed_sidecar(format, source.path, source.context)):
        return
    parts: Iterable[bytes | memoryview] = verified_bytes(manifest.storage, sidecar)
    if groups is not None:
        assert isinstance(format, Megatron)
        deque(parts, maxlen=0)  # Reads it all, for the checksum.
        index = as_file(RawReader(manifest.storage[source.path], sidecar.file), sidecar.file.size)
        first = manifest.file_starts[source.number]
        parts = format.sidecar_subset(index, source.context, (group - first for group in groups))
    with open(str(sidecar_path(format, str(copy))), "xb") as file:
        file.writelines(parts)


def indexed_subset(reader: Reader, source: DataFile, groups: list[Indices]) -> Iterable[bytes]:
    """The bytes of a file like `source` with only the positions in `groups`, one for each shard."""
    manifest = reader.manifest
    records = (b"".join(reader.raw(group)) for group in groups)
    if not isinstance(manifest.format, mds.Mds):
        return records
    sizes = []
    for group in groups:
        shard = int(manifest.shards_at(group[:1])[0])
        bounds = np.frombuffer(record_bounds(manifest, source, shard) or b"", "<u4")
        sizes.append(np.diff(bounds)[group - manifest.shard_starts[shard]])
    return mds.subset(source.context, np.concatenate(sizes), records)
