"""Writing a manifest. The memory used grows with the files and shards, but not with the records."""

import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np

from shardstream.blocks.columns import Indices, offsets_of
from shardstream.manifest.container import ContainerWriter, pack, unpack
from shardstream.manifest.entries import FileIndex, FileRow, Notes, Settings, SmallFiles
from shardstream.manifest.labels import UNLIKE_FIELDS, Labels
from shardstream.manifest.paths import folder_of, name_of, relative
from shardstream.manifest.seek_tables import SeekTablesWriter
from shardstream.manifest.sidecars import indexed_sidecar
from shardstream.manifest.unlike_fields import field_doubts
from shardstream.storage.atomic import TempFile, writing
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.compression import COMPRESSIONS
from shardstream.storage.filesystem import is_url
from shardstream.storage.local import Storage

_SURVEYS_AT_ONCE = 1024


def write_manifest(
    path: str,
    storage: Storage,
    settings: Settings,
    files: Iterable[FileIndex | SmallFiles],
    chosen: bool = False,
    selection: Sequence[dict[str, Any]] = (),
    members: Indices | None = None,
    labels: Labels | None = None,
) -> None:
    """Writes the manifest of `files` to a path or URL. It appears complete or not at all.

    `chosen` says that the user named the format, which then also decides which files belong.
    `selection` and `members` make it the manifest of one part of a split.
    """
    from tempfile import SpooledTemporaryFile, TemporaryDirectory

    cache = Cache.configured()
    # The cache does not move with a corpus, so a manifest there keeps absolute paths.
    folder = "" if path.startswith(cache.path("manifests")) else folder_of(path)
    remedy = "Choose a place that is writable and has room."
    with writing(f"The manifest {path}", remedy), ExitStack() as stack:
        local_path = path
        if is_url(path):
            local_path = os.path.join(stack.enter_context(TemporaryDirectory()), "manifest")
        with suppress(FileExistsError):
            os.makedirs(os.path.dirname(local_path))
        temporary = stack.enter_context(TempFile(local_path))
        spool = stack.enter_context(SpooledTemporaryFile(1 << 20, dir=os.path.dirname(local_path)))
        tables = _TableWriter(temporary.file, SeekTablesWriter(spool), settings, folder)
        for indexed in files:
            if isinstance(indexed, SmallFiles):
                tables.add_small(indexed)
            else:
                tables.add(indexed)
        tables.finish(chosen, selection, members, labels or Labels([], {}))
        temporary.publish()
        if is_url(path):
            storage[path].upload(local_path, path)


def _rows(*columns: Any) -> bytes:
    """The bytes of a table of int64 with these columns. A single number fills its column."""
    return np.stack(np.broadcast_arrays(*columns), axis=1, dtype=np.int64).tobytes()


class _TableWriter:
    """Builds a manifest's tables and header from its files, which are added in corpus order.

    Record offsets go straight to the output, and the smaller tables are kept until `finish`. File
    paths are stored relative to `folder`.
    """

    def __init__(
        self, file: BinaryIO, seek_tables: SeekTablesWriter, settings: Settings, folder: str
    ) -> None:
        """Starts with empty tables, and a digest of the settings that decide the records."""
        from hashlib import blake2b

        self._out = ContainerWriter(file)
        self._seek_tables = seek_tables
        self._settings = settings
        self._format = settings.create_format()
        self._folder = folder
        self._digest = blake2b(pack(settings[:3]), digest_size=16)
        self._records = self._plain_bytes = self._stored_bytes = 0
        self._layered = self._urls = False
        self._transcoded = bool(settings.layers(None))
        self._surveys: list[Any] = []
        self._paths, self._notes = bytearray(), bytearray()
        self._files, self._file_starts = array("q"), array("q")
        self._shards, self._shard_starts, self._runs = array("q"), array("q"), array("q")
        self._skipped, self._skipped_offsets = array("q"), array("q")

    def add(self, indexed: FileIndex) -> None:
        """Appends one file to every table, and adds its shards to the corpus's digest."""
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
        self._seek_tables.add(len(self._shard_starts), indexed.seek_points)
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
        self._layered |= indexed.compression is not None or self._transcoded
        context, survey, _ = unpack(indexed.notes)
        if sidecar := indexed_sidecar(self._format, path, context):
            self._digest.update(pack(sidecar.checksum))
        self._add_survey(survey)

    def add_small(self, small: SmallFiles) -> None:
        """Does what `add` would do for each of these files, a column at a time."""
        names, sizes, stamps = zip(*small.files, strict=True)
        paths = [os.fsencode(relative(name, self._folder)) for name in names]
        path_starts = len(self._paths) + offsets_of(list(map(len, paths)))[:-1]
        note_starts = len(self._notes) + offsets_of(list(map(len, small.notes)))[:-1]
        shard_numbers = len(self._shard_starts) + np.arange(len(paths))
        starts = path_starts, note_starts, shard_numbers, len(self._skipped)
        self._files.frombytes(_rows(sizes, stamps, COMPRESSIONS.index(None), sizes, *starts))
        self._paths += b"".join(paths)
        self._notes += b"".join(small.notes)
        self._out.append("offsets", small.offsets)
        bounds = self._records + offsets_of(small.records)
        self._file_starts.frombytes(bounds[:-1].tobytes())
        self._shard_starts.frombytes(bounds[:-1].tobytes())
        self._runs.frombytes(bounds[:-1][np.diff(bounds) > 0].tobytes())
        self._shards.frombytes(_rows(0, sizes, small.records, small.checksums, 0, 0, sizes))
        self._digest.update(_rows(0, sizes, small.records, small.checksums, 0))
        self._records = int(bounds[-1])
        self._plain_bytes += sum(sizes)
        self._stored_bytes += sum(sizes)
        self._add_survey(small.survey)

    def _add_survey(self, survey: Any) -> None:
        if survey is not None:
            self._surveys.append(survey)
        if len(self._surveys) == _SURVEYS_AT_ONCE:
            self._surveys = [self._format.merge(self._surveys)]

    def _begin_file(self, size: int, stamp: int, compression: int, plain_size: int) -> None:
        starts = len(self._paths), len(self._notes), len(self._shard_starts), len(self._skipped)
        self._files.extend((size, stamp, compression, plain_size, *starts))  # A FileRow.
        self._file_starts.append(self._records)

    def finish(
        self,
        chosen: bool,
        selection: Sequence[dict[str, Any]],
        members: Indices | None,
        labels: Labels,
    ) -> None:
        """Ends each table with its closing entry, and writes the tables and the header."""
        self._begin_file(0, 0, 0, 0)
        self._shard_starts.append(self._records)
        self._runs.append(self._records)
        self._out.append("offsets", bytes(4))  # So that offsets[position + 1] always exists.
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
        splits, *partitions = self._append_labels([labels.splits, *labels.partitions.values()])
        survey, doubts = self._format.merge(self._surveys), list(labels.doubts)
        if not selection:  # A part has the doubts that were left when its corpus was split.
            doubts = [doubt for doubt in doubts if doubt.kind != UNLIKE_FIELDS]
            doubts += field_doubts(self._format, survey, self._file_surveys())
        self._out.finish(
            {
                **self._seek_tables.finish(self._out),
                "settings": self._settings._asdict(),
                "chosen": chosen,
                "digest": self._digest.hexdigest(),
                "home": hashed_name(self._folder),
                "records": self._records,
                "plain_bytes": self._plain_bytes,
                "stored_bytes": self._stored_bytes,
                "layered": self._layered,
                "urls": self._urls,
                "survey": survey,
                "selection": list(selection),
                "splits": splits,
                "partitions": dict(zip(labels.partitions, partitions, strict=True)),
                "doubts": doubts,
            }
        )

    def _append_labels(self, columns: list[Sequence[Any]]) -> list[list[Any]]:
        """Writes each file's code in each column, and returns the values that the codes index."""
        if len(columns) == 1 and not any(columns[0]):
            return [[]]
        distinct = []
        for values in columns:
            codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
            self._out.append("labels", array("q", map(codes.__getitem__, values)))
            distinct.append(list(codes))
        return distinct

    def _file_surveys(self) -> Iterator[tuple[str, Any]]:
        """Yields each file's name and survey, from the tables."""
        rows = np.reshape(self._files, (-1, len(FileRow._fields))).tolist()
        for row, after in pairwise(map(FileRow._make, rows)):
            name = name_of(os.fsdecode(bytes(self._paths[row.path : after.path])))
            yield name, Notes(*unpack(bytes(self._notes[row.notes : after.notes]))).survey
