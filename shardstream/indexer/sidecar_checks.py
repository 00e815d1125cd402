"""Scanning a data file's sidecar, and telling later whether it has changed."""

from collections.abc import Iterator

from shardstream import _core
from shardstream.errors import BadFileError, MissingFileError, StaleManifestError
from shardstream.formats.indexed import IndexedFormat
from shardstream.formats.interface import SHARD_BYTES, TableScan
from shardstream.formats.megatron_index import MAGIC
from shardstream.manifest.manifest import StoredManifest
from shardstream.manifest.paths import name_of
from shardstream.manifest.sidecars import Sidecar, indexed_sidecar, sidecar_path
from shardstream.storage.filesystem import File, stale
from shardstream.storage.local import Storage
from shardstream.storage.raw_reader import RawReader, as_file
from shardstream.storage.waiting import RequestThreads


def megatron_data_file(path: str, storage: Storage) -> File | None:
    """The `x.bin` of a pair of Megatron files, if `path` is its `x.idx` or their prefix `x`."""
    prefix = path.removesuffix(".idx")
    index = _stat(storage, f"{prefix}.idx")
    if not (index and index.size and storage[path].read(index.path, 0, len(MAGIC)) == MAGIC):
        return None
    return _stat(storage, f"{prefix}.bin")


def scan_sidecar(format: object, storage: Storage, path: str, size: int) -> TableScan | None:
    """Scans the data file `path`, of `size` plain bytes, by its sidecar, if the format has them."""
    if not (found := sidecar_path(format, path)):
        return None
    assert isinstance(format, IndexedFormat)
    if not (file := _stat(storage, found)):
        raise BadFileError(
            f"its index, {name_of(found)}, is not beside it. Put it there or, to read bare values, "
            'give format="bin", dtype= and length=.'
        )
    index = as_file(RawReader(storage[found], file), file.size)
    scan = format.scan_sidecar(index, file.size, size)
    sidecar = [file.size, file.stamp, _checksum(storage, file)]
    if _stat(storage, found) != file:
        raise stale(found, "has changed")
    return scan._replace(context=scan.context | {"sidecar": sidecar})


def with_changed_sidecars(manifest: StoredManifest) -> set[int]:
    """The numbers of the files whose sidecars no longer have the size and stamp that were indexed.

    Copying a corpus gives every file a new stamp, so a sidecar that was copied together with its
    data file and the manifest need only have kept its size. It is checked as it is read.
    """
    if not manifest.file_count or not sidecar_path(manifest.format, manifest.file_path(0)):
        return set()

    def changed(number: int) -> bool:
        if not (sidecar := sidecar_of(manifest, number)):
            return False
        now = _stat(manifest.storage, sidecar.file.path)
        if now == sidecar.file or not now or now.size != sidecar.file.size:
            return now != sidecar.file
        data = manifest.file(number)[0]
        return not manifest.moved or _stat(manifest.storage, data.path) == data

    numbers = range(manifest.file_count)
    with RequestThreads(32 if manifest.remote else 1) as threads:
        return {n for n, found in enumerate(threads.map(changed, numbers)) if found}


def sidecar_of(manifest: StoredManifest, number: int) -> Sidecar | None:
    path = manifest.file_path(number)
    if not sidecar_path(manifest.format, path):
        return None
    return indexed_sidecar(manifest.format, path, manifest.notes(number).context)


def verified_bytes(storage: Storage, sidecar: Sidecar) -> Iterator[memoryview]:
    """Yields a sidecar's bytes. At their end, it raises unless they are those that were indexed."""
    checksum = 0
    for part in _parts(storage, sidecar.file):
        checksum = _core.crc32c(part, checksum)
        yield part
    if checksum != sidecar.checksum:
        raise stale(sidecar.file.path, "has changed")


def sidecar_problem(storage: Storage, sidecar: Sidecar) -> str | None:
    """How a sidecar differs from the one that was indexed, in words for the user, if it does."""
    if not (now := _stat(storage, sidecar.file.path)):
        return "it is missing"
    if now.size != sidecar.file.size:
        return f"it has {now.size:,} bytes, and had {sidecar.file.size:,}"
    try:
        return None if _checksum(storage, now) == sidecar.checksum else "its bytes have changed"
    except StaleManifestError:
        return "it is being written"


def _stat(storage: Storage, path: str) -> File | None:
    try:
        return storage[path].stat(path)
    except MissingFileError:
        return None


def _parts(storage: Storage, file: File) -> Iterator[memoryview]:
    reader = RawReader(storage[file.path], file)
    return (reader.read(at, at + SHARD_BYTES) for at in range(0, file.size, SHARD_BYTES))


def _checksum(storage: Storage, file: File) -> int:
    checksum = 0
    for part in _parts(storage, file):
        checksum = _core.crc32c(part, checksum)
    return checksum
