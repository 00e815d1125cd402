"""Checking every byte of a corpus against its manifest. The cache is never used."""

from functools import partial
from threading import Event
from typing import Any, NamedTuple

import numpy as np

from shardstream import _core
from shardstream._platform import usable_cores
from shardstream.errors import BadFileError, MissingFileError, StaleManifestError, StorageError
from shardstream.formats.interface import SHARD_BYTES
from shardstream.indexer.build import last_manifest
from shardstream.indexer.progress import progress
from shardstream.indexer.sidecar_checks import sidecar_of, sidecar_problem
from shardstream.manifest.manifest import StoredManifest
from shardstream.storage.decoded_reader import DecodedReader
from shardstream.storage.filesystem import File
from shardstream.storage.raw_reader import RawReader
from shardstream.storage.waiting import RequestThreads

_SHARDS_AT_ONCE = 16


class Difference(NamedTuple):
    """One way in which a file differs from its manifest, in words for the user."""

    path: str
    problem: str


class VerifyResult(NamedTuple):
    """What `verify` found, and the manifest that it compared the files with."""

    manifest: StoredManifest
    differences: list[Difference]
    """The differences in corpus order. There are none if the files are as they were indexed."""
    unnoticed: bool
    """Whether a file differs and has kept its size and time, so that indexing would trust it."""


def verify(source: Any, **how: Any) -> VerifyResult:
    """Compares `source` with its manifest as it was last written. `how` is as for `ss.open`."""
    manifest, unlisted = last_manifest(source, **how)
    manifest.container.check()
    tasks = []
    for number in range(manifest.file_count):
        shards = manifest.shards_of(number)
        layered = manifest.settings.layers(manifest.file(number)[1])
        step = max(len(shards), 1) if layered else _SHARDS_AT_ONCE
        tasks += [(number, shards[at : at + step]) for at in range(0, len(shards) or 1, step)]
    differences, changed = [], set()
    threads = max(usable_cores(), 16 * manifest.remote)
    with progress("Verifying", manifest.nbytes) as advance, RequestThreads(threads) as pool:
        found = pool.map(lambda task: _compare(manifest, task[0], task[1], pool.stopped), tasks)
        for (number, shards), problems in zip(tasks, found, strict=True):
            differences += [Difference(manifest.file_path(number), text) for text in problems]
            if problems:
                changed.add(manifest.file(number)[0])
            advance(manifest.nbytes * len(shards) // max(manifest.shard_count, 1))
    for sidecar in filter(None, map(partial(sidecar_of, manifest), range(manifest.file_count))):
        if problem := sidecar_problem(manifest.storage, sidecar):
            differences.append(Difference(sidecar.file.path, problem))
            changed.add(sidecar.file)
    differences += [Difference(path, "it is not in the manifest") for path in unlisted]
    unnoticed = any(_looks_unchanged(manifest, file) for file in changed)
    return VerifyResult(manifest, list(dict.fromkeys(differences)), unnoticed)


def _looks_unchanged(manifest: StoredManifest, file: File) -> bool:
    try:
        return manifest.storage[file.path].stat(file.path) == file
    except (MissingFileError, StorageError):
        return False


def _compare(manifest: StoredManifest, number: int, shards: range, stopped: Event) -> list[str]:
    """Checks some shards of file `number` against their checksums, and describes each problem."""
    file, compression, plain_size = manifest.file(number)
    store, layers = manifest.storage[file.path], manifest.settings.layers(compression)
    problems = []
    try:
        now = store.stat(file.path)
        if now is None or now.size != file.size:
            return [f"it has {now.size if now else 0:,} bytes, and had {file.size:,}"]
        plain = DecodedReader(RawReader(store, file), layers) if layers else RawReader(store, file)
        for index in shards:
            if stopped.is_set():
                break
            shard, checksum = manifest.shard(index, plain_size), 0
            step = shard.stop - shard.start if layers else SHARD_BYTES
            for start in range(shard.start, shard.stop, step or 1):
                checksum = _core.crc32c(plain.read(start, min(start + step, shard.stop)), checksum)
            if checksum != shard.checksum:
                problems.append(_describe(manifest, index, shard.start, shard.stop))
        # An archive's own checksum comes after its last byte.
        if layers and not stopped.is_set() and plain.read(plain_size, plain_size + 1) and shards:
            problems.append("it holds more than it did")
    except MissingFileError:
        problems.append("it is missing")
    except StaleManifestError:
        problems.append("it is being written")
    except (BadFileError, StorageError) as error:
        problems.append(str(error))
    return problems


def _describe(manifest: StoredManifest, shard: int, start: int, stop: int) -> str:
    """Says which bytes and records a changed shard covers."""
    text = f"bytes {start:,} to {stop:,} have changed"
    first, after = manifest.shard_starts[shard : shard + 2].tolist()
    if first == after:
        return text
    _, records = manifest.origins(np.array([first, after - 1]))
    return f"{text}: records {records[0]:,} to {records[1]:,}"
