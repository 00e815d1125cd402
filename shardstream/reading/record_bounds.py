"""Reading where a shard's records begin, from the index that its file comes with.

The index may have changed since the manifest was made, so what is read of it is always checked.
"""

from shardstream import _core
from shardstream.errors import BadFileError
from shardstream.formats.indexed import IndexedFormat, bounds_checksum, packed_bounds
from shardstream.manifest.entries import Shard
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.sidecars import indexed_sidecar
from shardstream.reading.data_file import DataFile
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.decoded_reader import DecodedReader
from shardstream.storage.filesystem import stale
from shardstream.storage.local import LOCAL
from shardstream.storage.raw_reader import RangeReader, RawReader, as_file


def record_bounds(manifest: StoredManifest, source: DataFile, number: int) -> bytes | None:
    """The `packed_bounds` of shard `number`, or None if its file has no index of records.

    Those of a remote or compressed file are kept in the cache, for all processes.
    """
    if not isinstance(manifest.format, IndexedFormat) or "bounds" not in source.context:
        return None
    shard = source.shard(number)
    first = int(manifest.shard_starts[number] - manifest.file_starts[source.number])
    checksum = bounds_checksum(source.context, first)
    if not (source.remote or source.layers):
        return _read(manifest, source, shard, first, checksum)
    cache, key = Cache.configured(), hashed_name("bounds", source.version, shard[:4], checksum)
    if (kept := cache.get(key)) is not None:
        cache.touch(key)
        return bytes(kept)
    bounds = _read(manifest, source, shard, first, checksum)
    cache.put(key, [memoryview(bounds)])
    return bounds


def _read(
    manifest: StoredManifest, source: DataFile, shard: Shard, first: int, checksum: int
) -> bytes:
    """Reads the bounds of a shard that begins with record `first`. They must have `checksum`."""
    assert isinstance(manifest.format, IndexedFormat)
    index: RangeReader
    if sidecar := indexed_sidecar(manifest.format, source.path, source.context):
        file, size = sidecar.file, sidecar.file.size
        index = RawReader(manifest.storage[file.path], file)
    else:
        file, size, stored = source.file, source.plain_size, source.stored()
        stored.needed = 0  # The index is at the file's start, so there is no use in reading ahead.
        index = DecodedReader(stored, source.layers) if source.layers else stored
    try:
        found = manifest.format.bounds(as_file(index, size), source.context, first, shard.records)
        if _core.crc32c(bounds := packed_bounds(found)) == checksum:
            return bounds
    except BadFileError:
        pass
    unnoticed = not source.remote and LOCAL.stat(file.path) == file
    raise stale(file.path, "has changed", unnoticed)
