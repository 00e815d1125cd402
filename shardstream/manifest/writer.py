"""Writing a manifest, in memory that grows with files and shards but not with records."""

import os
from array import array
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.manifest.container import ContainerWriter, pack, unpack
from shardstream.manifest.model import FileRow, Indexed, Notes, Settings
from shardstream.manifest.paths import folder_of, relative
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.compression import COMPRESSIONS
from shardstream.storage.files import Storage
from shardstream.storage.store import is_url
from shardstream.storage.writing import Draft, writing

_SURVEYS_AT_ONCE = 1024


def write_manifest(
    path: str,
    storage: Storage,
    settings: Settings,
    files: Iterable[Indexed],
    *,
    chosen: bool = False,
    selection: Sequence[dict[str, Any]] = (),
    members: Indices | None = None,
) -> None:
    """`chosen` says that the user named the format, so it also decides which files belong."""
    cache = Cache.configured()
    # The cache does not move with a corpus, so its manifests keep whole paths.
    folder = "" if path.startswith(cache.path("manifests")) else folder_of(path)
    remedy = "Choose a place that is writable and has room."
    with writing(f"The manifest {path}", remedy), ExitStack() as stack:
        local_path = path
        if is_url(path):
            from tempfile import TemporaryDirectory

            local_path = os.path.join(stack.enter_context(TemporaryDirectory()), "manifest")
        with suppress(FileExistsError):
            os.makedirs(os.path.dirname(local_path))
        draft = stack.enter_context(Draft(local_path))
        tables = _Tables(draft.file, settings, folder)
        for indexed in files:
            tables.add(indexed)
        tables.finish(chosen, selection, members)
        draft.publish()
        if is_url(path):
            storage[path].upload(local_path, path)


class _Tables:
    def __init__(self, file: BinaryIO, settings: Settings, folder: str) -> None:
        from hashlib import blake2b

        self._out = ContainerWriter(file)
        self._settings = settings
        self._format = settings.create_format()
        self._folder = folder
        self._digest = blake2b(pack(settings[:3]), digest_size=16)
        self._records = self._plain_bytes = self._stored_bytes = 0
        self._layered = self._urls = False
        self._surveys: list[Any] = []
        self._paths, self._notes = bytearray(), bytearray()
        self._files, self._file_starts = array("q"), array("q")
        self._shards, self._shard_starts, self._runs = array("q"), array("q"), array("q")
        self._skipped, self._skipped_offsets = array("q"), array("q")

    def add(self, indexed: Indexed) -> None:
        path, size, stamp = indexed.file
        self._begin_file(size, stamp, COMPRESSIONS.index(indexed.compression), indexed.plain_size)
        path = relative(path, self._folder)
        self._paths += os.fsencode(path)
        self._urls |= is_url(path)
        self._notes += indexed.notes
        self._out.append("offsets", indexed.offsets)
        first = self._records + len(self._skipped)
        for record, offset in indexed.skipped:
            self._skipped.append(first + record)
            self._skipped_offsets.append(offset)
        entry = None
        for shard in indexed.shards:
            if shard.records and shard.entry_stored != entry:
                entry = shard.entry_stored
                self._runs.append(self._records)
            self._shards.extend(shard)
            self._shard_starts.append(self._records)
            self._records += shard.records
            self._digest.update(array("q", (*shard[:4], shard.entry_plain)))
        self._plain_bytes += indexed.plain_size
        self._stored_bytes += size
        self._layered |= bool(self._settings.layers(indexed.compression))
        if (survey := Notes(*unpack(indexed.notes)).survey) is not None:
            self._surveys.append(survey)
        if len(self._surveys) == _SURVEYS_AT_ONCE:
            self._surveys = [self._format.merge(self._surveys)]

    def _begin_file(self, size: int, stamp: int, compression: int, plain_size: int) -> None:
        starts = len(self._paths), len(self._notes), len(self._shard_starts), len(self._skipped)
        self._files.extend(FileRow(size, stamp, compression, plain_size, *starts))
        self._file_starts.append(self._records)

    def finish(
        self, chosen: bool, selection: Sequence[dict[str, Any]], members: Indices | None
    ) -> None:
        self._begin_file(0, 0, 0, 0)
        self._shard_starts.append(self._records)
        self._runs.append(self._records)
        self._out.append("offsets", bytes(4))  # So that every record has one after its own.
        tables = {
            "file_starts": self._file_starts,
            "shard_starts": self._shard_starts,
            "runs": self._runs,
            "skipped": self._skipped,
            "skipped_offsets": self._skipped_offsets,
            "files": self._files,
            "shards": self._shards,
            "paths": self._paths,
            "notes": self._notes,
        }
        for name, table in tables.items():
            self._out.append(name, table)
        self._digest.update(pack(list(selection)))
        if members is not None:
            stored = np.asarray(members, "<i8").tobytes()
            self._out.append("members", stored)
            self._digest.update(stored)
        self._out.finish(
            {
                "settings": self._settings._asdict(),
                "chosen": chosen,
                "digest": self._digest.hexdigest(),
                "home": hashed_name(self._folder),
                "records": self._records,
                "plain_bytes": self._plain_bytes,
                "stored_bytes": self._stored_bytes,
                "layered": self._layered,
                "urls": self._urls,
                "survey": self._format.merge(self._surveys),
                "selection": list(selection),
            }
        )
