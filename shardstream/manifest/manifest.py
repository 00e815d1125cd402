"""Looking things up in a manifest: which records a corpus has, and where each one is."""

import codecs
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardstream.blocks.columns import Array, Indices
from shardstream.blocks.spec import Spec
from shardstream.errors import BadRecordError, MissingFileError, PositionError, UsageError
from shardstream.formats.columnar import ColumnarFormat
from shardstream.formats.interface import RecordFormat, TableFormat
from shardstream.manifest.container import Container, ContainerRef, replaced, unpack
from shardstream.manifest.entries import FileIndex, FileRow, Notes, Settings, Shard, Skipped
from shardstream.manifest.labels import Doubt, Labels
from shardstream.manifest.paths import absolute, folder_of
from shardstream.manifest.seek_tables import SeekTables
from shardstream.manifest.writer import write_manifest
from shardstream.order.arithmetic import runs_at
from shardstream.plugins import Format
from shardstream.storage.cache import hashed_name
from shardstream.storage.compression import COMPRESSIONS
from shardstream.storage.filesystem import File, is_url
from shardstream.storage.local import Storage

_TABLES: dict[str, tuple[str, int | None]] = {
    "offsets": ("<u4", None),
    "files": ("<i8", len(FileRow._fields)),
    "shards": ("<i8", len(Shard._fields)),
    **dict.fromkeys(("paths", "notes"), ("u1", None)),
    **dict.fromkeys(("file_starts", "shard_starts", "runs"), ("<i8", None)),
    **dict.fromkeys(("skipped", "skipped_offsets"), ("<i8", None)),
}
"""The dtype and the number of columns of each table that every manifest has."""
_STRETCH_SHARDS = 16
"""About the fewest shards in a stretch, so that the bytes decoded twice at its start are few."""


class StoredManifest:
    """An open manifest file, which maps positions to shards and shards to files.

    Files, shards and good records are each numbered from 0 across the corpus. The tables are mapped
    and checked as they are used, and never loaded whole. Users see only the wrapper `ss.Manifest`.

    The manifest of one part of a split describes the whole corpus, and adds a `selection`. Then
    `len()` counts the selected records, while `records` and all positions refer to the whole
    corpus.
    """

    def __init__(
        self,
        path: str,
        storage: Storage | None = None,
        ref: ContainerRef | None = None,
        plugin: type[Format] | None = None,
    ) -> None:
        """Reads the header, and checks that the sizes of the tables agree with it."""
        self.storage = storage or Storage()
        self.path = path
        self.plugin = plugin
        """The class of a custom format, if it was given. Otherwise the installed one is used."""
        self.passed_over: dict[str, str] = {}
        """The paths that the search for files found and left out, and why. The indexer sets this;
        it is not stored.
        """
        self.split_sizes: dict[str, int] = {}
        """How many files each split of the source has. The indexer sets this too."""
        self.searched: list[str] = []
        """The folders and patterns that were searched. The indexer sets this too."""
        self.container = container = Container(path, self.storage, ref)
        header = container.header
        with container.checking():
            self.settings = Settings(**header["settings"])
            self.format = self.settings.create_format(plugin)
            _check_encoding(path, self.settings.encoding)
            self._has_offsets = isinstance(self.format, RecordFormat)
            self.chosen = bool(header["chosen"])
            """Whether the user named the format, which then also decides which files belong."""
            self.digest = str(header["digest"])
            self.records = int(header["records"])
            self.nbytes = int(header["plain_bytes"])
            self.stored_bytes = int(header["stored_bytes"])
            self.layered = bool(header["layered"])
            """Whether any file is compressed, or is text in another encoding than UTF-8."""
            self.remote = bool(header["urls"]) or is_url(path)
            self.selection: list[dict[str, Any]] = list(header["selection"])
            self._length = int(self.selection[-1]["count"]) if self.selection else self.records
            self._home, self._survey = header["home"], header["survey"]
            tables = {name: container.table(name, *kind) for name, kind in _TABLES.items()}
            if "members" in header["tables"]:
                container.table("members", "<i8")
            self.split_names: list[str | None] = list(header.get("splits", ()))
            self.partition_values = {
                name: list(values) for name, values in header.get("partitions", {}).items()
            }
            """The distinct values of each partition column, which `partition_codes` indexes."""
            self.doubts = [Doubt(*doubt) for doubt in header.get("doubts", ())]
            """The doubts about the files. The indexer takes out those that the user settles."""
            if self.split_names:
                container.table("labels", "<i8")
            self.seek_tables = SeekTables(container)
            self.unchecked_offsets = tables["offsets"]
            """Each record's offset in its shard. Read only the parts that `offsets_of` has checked.
            """
            self.file_count = len(tables["files"]) - 1
            self.shard_count = len(tables["shards"])
            self.bad_records = len(tables["skipped"])
            container.require(
                0 <= self._length <= self.records
                and self.settings.max_window_bytes > 0
                and len(tables["offsets"]) == 1 + self.records * self._has_offsets
                and len(tables["file_starts"]) == self.file_count + 1
                and len(tables["shard_starts"]) == self.shard_count + 1
                and len(tables["skipped_offsets"]) == self.bad_records
            )

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        ref = self.container.make_ref()
        return _reopen, (self.path, self.digest, self.storage, ref, self.format.plugin)

    def with_plugin(self, plugin: type[Format] | None) -> "StoredManifest":
        """The same manifest, with its records decoded by this class of a custom format."""
        if plugin in (None, self.plugin):
            return self
        return _reopen(self.path, self.digest, self.storage, self.container.make_ref(), plugin)

    @property
    def checked_all(self) -> bool:
        """Whether indexing looked at every record, so that none but the skipped ones is bad."""
        return self.format.checked_all(self._survey)

    @cached_property
    def spec(self) -> Spec:
        with self.container.checking():
            return self.format.spec(self._survey)

    @property
    def packed(self) -> bool:
        """Whether the format has to unpack any file's shards before they can be read."""
        if isinstance(self.format, ColumnarFormat):
            return not self.format.all_in_place(self._survey)
        return isinstance(self.format, TableFormat) and self.format.packed

    @cached_property
    def decoded_bytes(self) -> int:
        """The size of the records as they are read. A table's may be many times its `nbytes`."""
        if not isinstance(self.format, ColumnarFormat):
            return self.nbytes
        with self.container.checking():
            return max(self.nbytes, self.format.decoded_bytes(self._survey))

    @cached_property
    def file_starts(self) -> Indices:
        """The position of each file's first record, followed by the number of records."""
        return self._bounds("file_starts")

    @cached_property
    def shard_starts(self) -> Indices:
        """The position of each shard's first record, followed by the number of records."""
        return self._bounds("shard_starts")

    @cached_property
    def runs(self) -> Indices:
        """The first position of each run (shards that share an entry point), and then the end."""
        return self._bounds("runs")

    @cached_property
    def stretches(self) -> Indices:
        """Like `runs`, but long runs are cut at seek points, so that threads can share them.

        No order may depend on these, since indexing again may give other seek points.
        """
        shards = self.seek_tables.shards
        self.container.require((shards < self.shard_count).all())
        shards = shards[np.diff(shards // _STRETCH_SHARDS, prepend=0) > 0]
        starts = np.sort(np.append(self.runs, self.shard_starts[shards]), kind="stable")
        return starts[np.diff(starts, prepend=-1) > 0]

    @cached_property
    def skipped(self) -> Indices:
        """The numbers of the skipped records, counting good and bad ones across the corpus."""
        return self.container.rows("skipped")

    @cached_property
    def members(self) -> Indices | None:
        """The list of members that goes with `selection`, for a split that needs one."""
        if "members" not in self.container.header["tables"]:
            return None
        return self.container.rows("members")

    @property
    def moved(self) -> bool:
        """Whether the manifest is now in a different folder from the one it was written in."""
        return bool(self._home != hashed_name(folder_of(self.path)))

    def file_path(self, number: int) -> str:
        row, after = self._file_rows(number)
        path = self.container.rows("paths", row.path, after.path).tobytes()
        self.container.require(b"\0" not in path)
        return absolute(os.fsdecode(path), folder_of(self.path))

    def file(self, number: int) -> tuple[File, str | None, int]:
        """The file as it was indexed, its compression and its plain size."""
        row, _ = self._file_rows(number)
        self.container.require(0 <= row.compression < len(COMPRESSIONS))
        file = File(self.file_path(number), row.size, row.stamp)
        return file, COMPRESSIONS[row.compression], row.plain_size

    @cached_property
    def files(self) -> list[File]:
        """Every file as it was indexed. This takes time and memory for each of them."""
        folder = folder_of(self.path)
        sizes, stamps, starts = (self._file_column(n).tolist() for n in ("size", "stamp", "path"))
        text = self.container.rows("paths").tobytes()
        self.container.require(b"\0" not in text)
        paths = [absolute(os.fsdecode(text[a:b]), folder) for a, b in pairwise(starts)]
        return list(map(File, paths, sizes, stamps))

    @cached_property
    def labels(self) -> Labels:
        """Every file's split and partition values. This takes time and memory for each file."""
        if not self.split_names:
            return Labels([None] * self.file_count, {}, self.doubts)
        splits = [self.split_names[code] for code in self._codes(0, self.split_names).tolist()]
        partitions = {
            name: [values[code] for code in self.partition_codes(name).tolist()]
            for name, values in self.partition_values.items()
        }
        return Labels(splits, partitions, self.doubts)

    def partition_codes(self, name: str) -> Indices:
        """For each file, the index of its value in `partition_values[name]`."""
        return self._codes(1 + list(self.partition_values).index(name), self.partition_values[name])

    def _codes(self, column: int, values: list[Any]) -> Indices:
        start = column * self.file_count
        codes = self.container.rows("labels", start, start + self.file_count)
        self.container.require(0 <= codes.min(initial=0) <= codes.max(initial=0) < len(values))
        return codes

    def notes(self, number: int) -> Notes:
        row, after = self._file_rows(number)
        with self.container.checking():
            return Notes(*unpack(self.container.rows("notes", row.notes, after.notes).data))

    def skipped_in(self, number: int) -> list[Skipped]:
        """The bad records that were left out of file `number`."""
        row, after = self._file_rows(number)
        if row.skipped == after.skipped:
            return []
        records = self.container.rows("skipped", row.skipped, after.skipped)
        records = records - (self.file_starts[number] + row.skipped)
        offsets = self.container.rows("skipped_offsets", row.skipped, after.skipped)
        return list(map(Skipped, records.tolist(), offsets.tolist()))

    def problems(self) -> Iterator[BadRecordError]:
        """An error for each of the first few records that were skipped in each file."""
        starts = self._file_column("skipped")
        for number in np.flatnonzero(np.diff(starts)).tolist():
            skipped, reasons = self.skipped_in(number), self.notes(number).reasons
            for bad, reason in zip(skipped, reasons, strict=False):
                yield BadRecordError(self.file_path(number), bad.record, bad.offset, reason)

    def origins(self, positions: Indices) -> tuple[Indices, Indices]:
        """Each position's file, and its record's number in that file, counting skipped ones too."""
        if len(positions) and not 0 <= positions.min() <= positions.max() < self.records:
            raise self._out_of_range()
        files = self.file_starts.searchsorted(positions, "right") - 1
        records = positions - self.file_starts[files]
        if self.bad_records:
            earlier = self._file_column("skipped")[files]
            records += self._good_before_skipped.searchsorted(positions, "right") - earlier
        return files, records

    def shards_at(self, positions: Indices) -> Indices:
        """The number of the shard that holds each position."""
        bounds = self.shard_starts
        try:
            return runs_at(bounds, positions)
        except ValueError:
            raise self._out_of_range() from None

    def stretches_of(self, shards: int | list[int]) -> Indices:
        """The number of the stretch that holds each shard."""
        return self.stretches.searchsorted(self.shard_starts[shards], "right") - 1

    def shards_of(self, number: int) -> range:
        """The numbers of the shards of file `number`."""
        row, after = self._file_rows(number)
        return range(row.shard, after.shard)

    def files_of(self, shards: int | list[int]) -> Indices:
        """The number of the file that holds each shard. The shards must have records."""
        return self.file_starts.searchsorted(self.shard_starts[shards], "right") - 1

    def shard(self, number: int, plain_size: int) -> Shard:
        """One shard, after checking that it lies within its file's `plain_size` bytes."""
        shard = Shard(*self.container.rows("shards", number, number + 1)[0].tolist())
        first, stop = self.shard_starts[number : number + 2].tolist()
        self.container.require(
            0 <= shard.entry_plain <= shard.start <= shard.stop <= plain_size
            and shard.entry_stored >= 0
            and shard.records == stop - first
        )
        return shard

    def offsets_of(self, start: int, stop: int) -> Array:
        """The checked record offsets of shards `start` to `stop`. Table formats have none."""
        first, last = int(self.shard_starts[start]), int(self.shard_starts[stop])
        return self.container.rows("offsets", *((first, last) if self._has_offsets else (0, 0)))

    def indexed(self, number: int) -> FileIndex:
        """All that is stored about file `number`, in the form that `write_manifest` takes."""
        row, after = self._file_rows(number)
        rows = self.container.rows("shards", row.shard, after.shard).tolist()
        shards, offsets = list(map(Shard._make, rows)), self.offsets_of(row.shard, after.shard)
        notes = self.container.rows("notes", row.notes, after.notes).tobytes()
        entered = self.seek_tables.among(range(row.shard, after.shard)).tolist()
        points = {shard - row.shard: self.seek_tables.packed(shard) for shard in entered}
        skipped = self.skipped_in(number)
        return FileIndex(*self.file(number), shards, offsets, skipped, notes, points)

    def fetch_paths(self) -> None:
        """Downloads the files' paths from a remote manifest, before a new index can replace it."""
        if is_url(self.path):
            self.container.rows("files")
            self.container.rows("paths")

    def with_selection(
        self,
        path: str | os.PathLike[str],
        selection: Sequence[dict[str, Any]],
        members: Indices | None = None,
    ) -> "StoredManifest":
        """Writes and opens the manifest of one part of a split. It does not depend on this one."""
        path = self.storage[os.fspath(path)].resolve(os.fspath(path))
        files = map(self.indexed, range(self.file_count))
        labels = self.labels._replace(doubts=self.doubts)
        write_manifest(
            path, self.storage, self.settings, files, self.chosen, selection, members, labels
        )
        return StoredManifest(path, self.storage, plugin=self.plugin)

    @cached_property
    def _good_before_skipped(self) -> Indices:
        """For each skipped record, how many good records come before it."""
        return self.skipped - np.arange(self.bad_records)

    def _out_of_range(self) -> PositionError:
        return PositionError(f"Positions must be from 0 to {self.records - 1:,}.")

    def _file_rows(self, number: int) -> tuple[FileRow, FileRow]:
        """A file's row, and the next row, which says where the file's entries end."""
        if not 0 <= number < self.file_count:
            raise PositionError(f"There is no file {number} among {self.file_count:,}.")
        row, after = map(FileRow._make, self.container.rows("files", number, number + 2).tolist())
        self.container.require(0 <= row.shard <= after.shard <= self.shard_count)
        return row, after

    def _file_column(self, name: str) -> Indices:
        return self.container.rows("files")[:, FileRow._fields.index(name)]

    def _bounds(self, name: str) -> Indices:
        """A table of positions, after checking that it rises from 0 to the number of records."""
        bounds = self.container.rows(name)
        ends = bounds[:1].tolist() + bounds[-1:].tolist()
        self.container.require(ends == [0, self.records] and (bounds[:-1] <= bounds[1:]).all())
        return bounds


def _check_encoding(path: str, encoding: str) -> None:
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise UsageError(
            f"The files of {path} are in the encoding {encoding!r}, which this process does not "
            "know. Import the package that registers it."
        ) from None


def _reopen(
    path: str,
    digest: str,
    storage: Storage,
    ref: ContainerRef | None = None,
    plugin: type[Format] | None = None,
) -> StoredManifest:
    """Unpickles a manifest, and refuses one that has been replaced by a different one."""
    try:
        manifest = StoredManifest(path, storage, ref, plugin)
    except MissingFileError:
        raise replaced(path, gone=True) from None
    if manifest.digest != digest:
        raise replaced(path, gone=False)
    return manifest
