"""The manifest: which records a corpus has, and where. It is mapped, and never loaded whole."""

import codecs
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardstream.blocks.columns import Array, Indices
from shardstream.blocks.spec import Spec
from shardstream.errors import BadRecordError, MissingFileError, PositionError, StaleManifestError
from shardstream.formats.base import RecordFormat
from shardstream.manifest.container import Container, Table, unpack
from shardstream.manifest.model import FileRow, Indexed, Notes, Settings, Shard, Skipped
from shardstream.manifest.paths import absolute, folder_of
from shardstream.manifest.writer import write_manifest
from shardstream.order.arithmetic import runs_at
from shardstream.storage.cache import hashed_name
from shardstream.storage.compression import COMPRESSIONS
from shardstream.storage.files import Storage
from shardstream.storage.store import File, is_url


class Manifest:
    def __init__(self, path: str, storage: Storage | None = None) -> None:
        self.storage = storage or Storage()
        self.path = path
        self.passed_over: list[str] = []
        """What lay among the files when they were looked for, and is not data."""
        self.searched: list[str] = []
        """The folders and patterns in which they were looked for."""
        self._container = container = Container(path, self.storage)
        header = container.header
        with container.checking():
            self.settings = Settings(**header["settings"])
            self.format = self.settings.create_format()
            self.chosen = bool(header["chosen"])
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
            self.offsets = container.table("offsets", "<u4")
            self._files = container.table("files", "<i8", len(FileRow._fields))
            self._shards = container.table("shards", "<i8", len(Shard._fields))
            self._paths, self._notes = (container.table(name, "u1") for name in ("paths", "notes"))
            self.file_count = len(self._files) - 1
            self.shard_count = len(self._shards)
            self.bad_records = len(self._integers("skipped"))
            container.require(
                0 <= self._length <= self.records
                and codecs.lookup(self.settings.encoding)
                and self.settings.max_window_bytes > 0
                and len(self.offsets) == 1 + self.records * isinstance(self.format, RecordFormat)
                and len(self._integers("file_starts")) == self.file_count + 1
                and len(self._integers("shard_starts")) == self.shard_count + 1
                and len(self._integers("skipped_offsets")) == self.bad_records
            )

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.digest, self.storage)

    @cached_property
    def spec(self) -> Spec:
        with self._container.checking():
            return self.format.spec(self._survey)

    @cached_property
    def file_starts(self) -> Indices:
        return self._bounds("file_starts")

    @cached_property
    def shard_starts(self) -> Indices:
        return self._bounds("shard_starts")

    @cached_property
    def runs(self) -> Indices:
        """The bounds of the runs of positions that are best read forward."""
        return self._bounds("runs")

    @cached_property
    def skipped(self) -> Indices:
        """The records that were left out, counted over the corpus with the good ones."""
        return self._integers("skipped").whole()

    @cached_property
    def members(self) -> Indices | None:
        if "members" not in self._container.header["tables"]:
            return None
        return self._integers("members").whole()

    @property
    def moved(self) -> bool:
        """Whether it is no longer in the folder that it was written in."""
        return bool(self._home != hashed_name(folder_of(self.path)))

    def file_path(self, number: int) -> str:
        row, after = self._file_rows(number)
        path = self._paths.rows(row.path, after.path).tobytes()
        self._container.require(b"\0" not in path)
        return absolute(os.fsdecode(path), folder_of(self.path))

    def file(self, number: int) -> tuple[File, str | None, int]:
        """The file as it was indexed, its compression and its plain size."""
        row, _ = self._file_rows(number)
        self._container.require(0 <= row.compression < len(COMPRESSIONS))
        file = File(self.file_path(number), row.size, row.stamp)
        return file, COMPRESSIONS[row.compression], row.plain_size

    @cached_property
    def files(self) -> list[File]:
        """All of them, which takes time and memory in their number."""
        rows, folder = self._files.whole(), folder_of(self.path)
        sizes, stamps, starts = (
            rows[:, FileRow._fields.index(name)].tolist() for name in ("size", "stamp", "path")
        )
        text = self._paths.whole().tobytes()
        self._container.require(b"\0" not in text)
        paths = [absolute(os.fsdecode(text[a:b]), folder) for a, b in pairwise(starts)]
        return list(map(File, paths, sizes, stamps))

    def notes(self, number: int) -> Notes:
        row, after = self._file_rows(number)
        with self._container.checking():
            return Notes(*unpack(self._notes.rows(row.notes, after.notes).data))

    def skipped_in(self, number: int) -> list[Skipped]:
        row, after = self._file_rows(number)
        if row.skipped == after.skipped:
            return []
        records = self._integers("skipped").rows(row.skipped, after.skipped)
        records = records - (self.file_starts[number] + row.skipped)
        offsets = self._integers("skipped_offsets").rows(row.skipped, after.skipped)
        return list(map(Skipped, records.tolist(), offsets.tolist()))

    def problems(self) -> Iterator[BadRecordError]:
        """The first few records that were skipped in each file."""
        starts = self._files.whole()[:, FileRow._fields.index("skipped")]
        for number in np.flatnonzero(np.diff(starts)).tolist():
            for bad, reason in zip(
                self.skipped_in(number), self.notes(number).reasons, strict=False
            ):
                yield BadRecordError(self.file_path(number), bad.record, bad.offset, reason)

    def origins(self, positions: Indices) -> tuple[Indices, Indices]:
        """Each position's file, and its number there among good and bad records."""
        files = self.file_starts.searchsorted(positions, "right") - 1
        records = positions - self.file_starts[files]
        if self.bad_records:
            earlier = self._files.whole()[files, FileRow._fields.index("skipped")]
            records += self._good_before_skipped.searchsorted(positions, "right") - earlier
        return files, records

    def shards_at(self, positions: Indices) -> Indices:
        bounds = self.shard_starts
        try:
            return runs_at(bounds, positions)
        except ValueError:
            raise PositionError(f"Positions must be from 0 to {self.records - 1:,}.") from None

    def shards_of(self, number: int) -> range:
        row, after = self._file_rows(number)
        return range(row.shard, after.shard)

    def file_of(self, shard: int) -> int:
        """The shard must have records."""
        return int(self.file_starts.searchsorted(self.shard_starts[shard], "right")) - 1

    def shard(self, number: int, plain_size: int) -> Shard:
        shard = Shard(*self._shards.rows(number, number + 1)[0].tolist())
        first, stop = self.shard_starts[number : number + 2].tolist()
        self._container.require(
            0 <= shard.entry_plain <= shard.start <= shard.stop <= plain_size
            and shard.entry_stored >= 0
            and shard.records == stop - first
        )
        return shard

    def offsets_of(self, start: int, stop: int) -> Array:
        """Those of the records of shards `start` to `stop`. Tables have none."""
        first, last = int(self.shard_starts[start]), int(self.shard_starts[stop])
        return self.offsets.rows(first, last) if len(self.offsets) > 1 else self.offsets.rows(0, 0)

    def indexed(self, number: int) -> Indexed:
        row, after = self._file_rows(number)
        return Indexed(
            *self.file(number),
            shards=list(map(Shard._make, self._shards.rows(row.shard, after.shard).tolist())),
            offsets=self.offsets_of(row.shard, after.shard),
            skipped=self.skipped_in(number),
            notes=self._notes.rows(row.notes, after.notes).tobytes(),
        )

    def check(self) -> None:
        """Raises if any byte of the manifest itself is damaged."""
        self._container.check()

    def with_selection(
        self,
        path: str | os.PathLike[str],
        selection: Sequence[dict[str, Any]],
        members: Indices | None = None,
    ) -> "Manifest":
        """Writes a manifest that stands alone and gives only the records selected."""
        path = self.storage[os.fspath(path)].resolve(os.fspath(path))
        files = map(self.indexed, range(self.file_count))
        write_manifest(
            path,
            self.storage,
            self.settings,
            files,
            chosen=self.chosen,
            selection=selection,
            members=members,
        )
        return Manifest(path, self.storage)

    @cached_property
    def _good_before_skipped(self) -> Indices:
        return self.skipped - np.arange(self.bad_records)

    def _file_rows(self, number: int) -> tuple[FileRow, FileRow]:
        row, after = map(FileRow._make, self._files.rows(number, number + 2).tolist())
        self._container.require(0 <= row.shard <= after.shard <= self.shard_count)
        return row, after

    def _integers(self, name: str) -> Table:
        with self._container.checking():
            return self._container.table(name, "<i8")

    def _bounds(self, name: str) -> Indices:
        bounds = self._integers(name).whole()
        ends = bounds[:1].tolist() + bounds[-1:].tolist()
        self._container.require(ends == [0, self.records] and (bounds[:-1] <= bounds[1:]).all())
        return bounds


def distinct(values: Indices) -> tuple[list[int], Indices]:
    """The values that occur, in ascending order, and the place of each value among them."""
    if len(values):
        least = values.min()
        if (span := values.max() - least + 1) <= 4 * len(values):  # Then no sort is needed.
            shifted, seen = values - least, np.zeros(span, np.int64)
            seen[shifted] = 1
            return (seen.nonzero()[0] + least).tolist(), (seen.cumsum() - 1).take(shifted)
    found, which = np.unique(values, return_inverse=True)
    return found.tolist(), which


def _reopen(path: str, digest: str, storage: Storage) -> Manifest:
    try:
        manifest = Manifest(path, storage)
    except MissingFileError:
        change = "has gone"
    else:
        if manifest.digest == digest:
            return manifest
        change = "has been made again, from other records,"
    raise StaleManifestError(
        f"The manifest {path} {change} since the dataset was opened. Open the dataset again."
    )
