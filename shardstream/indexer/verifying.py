"""Checking every byte of a corpus against its manifest. No cache is believed."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any, NamedTuple

import numpy as np

from shardstream import _core
from shardstream.errors import BadFileError, MissingFileError, StaleManifestError, StorageError
from shardstream.formats.base import SHARD_BYTES
from shardstream.indexer.indexing import last_manifest
from shardstream.indexer.progress import progress
from shardstream.manifest.manifest import Manifest
from shardstream.storage.plain import Forward
from shardstream.storage.store import File
from shardstream.storage.stored import Stored
from shardstream.workers.cores import usable_cores

_SHARDS_AT_ONCE = 16


class Difference(NamedTuple):
    path: str
    problem: str


class Verdict(NamedTuple):
    manifest: Manifest
    differences: list[Difference]
    """In corpus order. There are none if the files are as they were indexed."""
    unnoticed: bool
    """Whether a file differs and has kept its size and time, so that indexing would trust it."""


def verify(source: Any, **how: Any) -> Verdict:
    """Compares `source` with its manifest as it was last written. `how` is as for `ss.open`."""
    manifest, unlisted = last_manifest(source, **how)
    manifest.check()
    tasks = []
    for number in range(manifest.file_count):
        shards = manifest.shards_of(number)
        layered = manifest.settings.layers(manifest.file(number)[1])
        step = max(len(shards), 1) if layered else _SHARDS_AT_ONCE
        tasks += [(number, shards[at : at + step]) for at in range(0, len(shards) or 1, step)]
    stopped, differences, changed = Event(), [], set()
    threads = max(usable_cores(), 16 * manifest.remote)
    with progress("Verifying", manifest.nbytes) as advance:
        pool = ThreadPoolExecutor(threads)
        try:
            found = pool.map(lambda task: _compare(manifest, task[0], task[1], stopped), tasks)
            for (number, shards), problems in zip(tasks, found, strict=True):
                differences += [Difference(manifest.file_path(number), text) for text in problems]
                if problems:
                    changed.add(manifest.file(number)[0])
                advance(manifest.nbytes * len(shards) // max(manifest.shard_count, 1))
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)
    differences += [Difference(path, "it is not in the manifest") for path in unlisted]
    unnoticed = any(_looks_unchanged(manifest, file) for file in changed)
    return Verdict(manifest, list(dict.fromkeys(differences)), unnoticed)


def _looks_unchanged(manifest: Manifest, file: File) -> bool:
    try:
        return manifest.storage[file.path].stat(file.path) == file
    except (MissingFileError, StorageError):
        return False


def _compare(manifest: Manifest, number: int, shards: range, stopped: Event) -> list[str]:
    file, compression, plain_size = manifest.file(number)
    store, layers = manifest.storage[file.path], manifest.settings.layers(compression)
    problems = []
    try:
        now = store.stat(file.path)
        if now is None or now.size != file.size:
            return [f"it has {now.size if now else 0:,} bytes, and had {file.size:,}"]
        plain = Forward(Stored(store, file), layers) if layers else Stored(store, file)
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


def _describe(manifest: Manifest, shard: int, start: int, stop: int) -> str:
    text = f"bytes {start:,} to {stop:,} have changed"
    first, after = manifest.shard_starts[shard : shard + 2].tolist()
    if first == after:
        return text
    _, records = manifest.origins(np.array([first, after - 1]))
    return f"{text}: records {records[0]:,} to {records[1]:,}"
