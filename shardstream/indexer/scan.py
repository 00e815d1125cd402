"""Scanning one file to find its records and cut it into shards. The cuts depend only on its bytes.

A large plain file is divided into segments of a fixed size, so that they can be scanned in
parallel. Each starts from a guess at where its first record begins, and the guess is accepted only
if the previous segment ends there.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Array
from shardstream.errors import BadFileError, BadRecordError, StaleManifestError
from shardstream.formats.columnar import ColumnarFormat
from shardstream.formats.interface import (
    HEAD_BYTES,
    SHARD_BYTES,
    BaseFormat,
    Header,
    RecordFormat,
    Scan,
    Section,
    TableFormat,
)
from shardstream.indexer.compression_check import compression_of
from shardstream.indexer.downloads import downloaded
from shardstream.indexer.seek_points import IndexingReader
from shardstream.indexer.sidecar_checks import scan_sidecar
from shardstream.manifest.container import pack
from shardstream.manifest.entries import FileIndex, Notes, Settings, Shard, Skipped
from shardstream.manifest.paths import name_of
from shardstream.plugins import Format
from shardstream.storage.cache import Cache
from shardstream.storage.compression import DamagedError, split_suffix
from shardstream.storage.filesystem import File, is_url
from shardstream.storage.local import LOCAL, Storage
from shardstream.storage.raw_reader import RawReader, as_file, streaming

SEGMENT_BYTES = 8 * SHARD_BYTES
_MAX_REASONS = 5
_LONGEST_RECORD = 2 << 30  # An offset in a shard has 32 bits.
_FRAMING = 16
_SURELY_AFFORDABLE = 256 << 20
_TABLE_GROWTH = 256
_RECORDS_GROWTH = 1 << 16  # Only bz2 can expand more than this, and only runs of one byte.
_NO_OFFSETS = np.empty(0, "<u4")


@dataclass
class Segment:
    """What a scan found in one range of a file, or in consecutive ranges joined together."""

    stop: int
    """The plain offset that the scan has reached, where the next segment must begin."""
    meets_next: bool = False
    """Whether `stop` is where the next segment guessed that it begins."""
    records: int = 0
    """The number of records so far, both good and bad."""
    shards: list[Shard] = field(default_factory=list)
    offsets: list[Array] = field(default_factory=list)
    surveys: list[Any] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    failure: tuple[int, int, str] | None = None
    """The record, offset and reason at which the scan gave up."""
    context: Any = None
    """What the format needs to scan on from `stop`."""

    def extend(self, segment: "Segment", path: str) -> None:
        """Appends the next segment of the file `path`, or raises the error that ended its scan."""
        if segment.failure:
            record, offset, reason = segment.failure
            raise BadRecordError(path, self.records + record, offset, reason)
        self.skipped += [Skipped(self.records + n, offset) for n, offset in segment.skipped]
        self.stop, self.meets_next = segment.stop, segment.meets_next
        self.context = segment.context
        self.records += segment.records
        self.shards += segment.shards
        self.offsets += segment.offsets
        self.surveys += segment.surveys
        self.reasons = (self.reasons + segment.reasons)[:_MAX_REASONS]


class LargeFile(NamedTuple):
    """A file whose header has been read, and whose records are still to be scanned in segments."""

    file: File
    header: Header

    @property
    def segments(self) -> int:
        return self.file.size // SEGMENT_BYTES

    def after(self, segment: Segment) -> "LargeFile":
        """The file as a scan that goes on from the end of `segment` needs it."""
        return self._replace(header=self.header._replace(context=segment.context))


def _ignore(_: int) -> None:
    pass


@dataclass
class Scanner:
    """Scans files under given settings. It can be pickled, so an executor can run its methods.

    With `skip`, bad records are left out instead of raising an error.
    """

    settings: Settings
    storage: Storage
    skip: bool
    plugin: type[Format] | None = None
    report: Callable[[int], None] = _ignore
    """Called with each further count of stored bytes scanned. It may raise to stop the scan."""

    @cached_property
    def format(self) -> BaseFormat:
        format = self.settings.create_format(self.plugin)
        return format.for_skipping() if self.skip else format

    def scan_segment(self, large: LargeFile, number: int, start: int | None) -> Segment | None:
        """Scans segment `number` of a large file, from the record at offset `start`.

        If `start` is None it is guessed, and the result is None if no guess can be made.
        """
        file, header = large
        with _errors_naming(file), streaming(RawReader(self.storage[file.path], file)) as stored:
            if start is None:
                start = self._guess_boundary(stored, number * SEGMENT_BYTES, header)
            if start is None:
                return None
            if number == large.segments - 1:
                return self._scan_records(stored, header, start, None)
            boundary = self._guess_boundary(stored, end := (number + 1) * SEGMENT_BYTES, header)
            segment = self._scan_records(stored, header, start, boundary or end)
        segment.meets_next = segment.stop == boundary
        return segment

    def finish(
        self, file: File, compression: str | None, header: Header, whole: Segment
    ) -> FileIndex:
        """Makes a file's index from its whole scan, and checks that it did not change meanwhile."""
        survey = self.format.merge(whole.surveys) if len(whole.surveys) > 1 else whole.surveys[0]
        if isinstance(self.format, RecordFormat):
            survey = self.format.conclude(survey, header.context)
        notes = pack(Notes(header.context, survey, whole.reasons))
        offsets = np.concatenate([_NO_OFFSETS, *whole.offsets])
        if not is_url(file.path) and LOCAL.stat(file.path) != file:
            raise _changed_error(file)
        return FileIndex(file, compression, whole.stop, whole.shards, offsets, whole.skipped, notes)

    def scan_file(self, file: File) -> FileIndex | LargeFile:
        """Scans a whole file. For a large plain file it reads only the header, as a `LargeFile`."""
        stored = RawReader(self.storage[file.path], file)
        with _errors_naming(file), ExitStack() as stack:
            stored.read(0, HEAD_BYTES)  # For most files this is the only request.
            compression = compression_of(stored, self.settings.format)
            layers = self.settings.layers(compression)
            plain = (
                IndexingReader(stored, layers, SHARD_BYTES)
                if layers
                else stack.enter_context(streaming(stored))
            )
            whole = Segment(0)
            try:
                if isinstance(self.format, RecordFormat):
                    name, _ = split_suffix(name_of(file.path))
                    header = self.format.read_header(plain.read, name)
                    if not layers and file.size >= 2 * SEGMENT_BYTES:
                        return LargeFile(file, header)
                    whole.extend(self._scan_records(plain, header, 0, None), file.path)
                else:
                    header, whole = self._scan_table(plain)
            except DamagedError as error:
                if not self.skip:
                    raise
                # The damage may lie anywhere before the point where it was noticed.
                notes = pack(Notes(None, None, [f"the whole file is left out: {error}"]))
                return FileIndex(file, compression, 0, [], _NO_OFFSETS, [Skipped(0, 0)], notes)
        indexed = self.finish(file, compression, header, whole)
        if isinstance(plain, IndexingReader):
            return indexed._replace(seek_points=plain.seek_points(whole.shards))
        return indexed

    def _guess_boundary(self, stored: RawReader, position: int, header: Header) -> int | None:
        """Guesses where the first record from offset `position` on begins, if the format can."""
        assert isinstance(self.format, RecordFormat)
        for size in (SHARD_BYTES // 64, SHARD_BYTES):
            found = self.format.resync(stored.read(position - 1, position + size), header.context)
            if found is not None:
                return position - 1 + found
        return None

    def _scan_records(
        self, plain: RawReader | IndexingReader, header: Header, start: int, end: int | None
    ) -> Segment:
        """Scans from the record at `start` up to `end`, or to the end of the file, a shard at a
        time.

        If no record ends within a shard's worth of bytes, the range is doubled, up to the limit on
        a record's size.
        """
        format = self.format
        assert isinstance(format, RecordFormat)
        limit = min(format.max_record_bytes, _LONGEST_RECORD)
        segment, span, done = Segment(start, context=header.context), SHARD_BYTES, start
        while not segment.failure:
            start = segment.stop
            first = max(start, header.start)
            stop = end if end is not None and end - first < 1.5 * span else first + span
            if isinstance(plain, IndexingReader) and span == SHARD_BYTES:
                plain.finder.aim(stop)
                stop = self._stop_at_entry(plain, start, first, header) or stop
            data = plain.read(start, stop + 1)
            final = len(data) <= stop - start
            data = data[: stop - start]
            scan = format.scan(data[first - start :], segment.context, final)
            if scan.consumed or final:
                consumed = len(data) if final else first - start + scan.consumed
                self._add_shard(segment, plain, data[:consumed], first, scan)
                if scan.resume is not None:
                    segment.context = scan.resume
                span = SHARD_BYTES
            elif len(data) - (first - start) > limit + _FRAMING:
                reason = f"it is longer than {limit:,} bytes. If it is meant to be, raise "
                reason += f"max_record_bytes=. {format.long_record_advice}"
                segment.failure = (segment.records, first, reason.rstrip())
            else:
                span = max(min(2 * span, limit + _FRAMING + 1), SHARD_BYTES + 1)
            reached = segment.stop
            if isinstance(plain, IndexingReader):
                reached = plain.stored_stop(reached)
                _check_growth(segment, reached)
            self.report(reached - done)
            done = reached
            if final or stop == end:
                break
        return segment

    def _stop_at_entry(
        self, plain: IndexingReader, start: int, first: int, header: Header
    ) -> int | None:
        """Where to end a shard just after an entry point, so that the next is cheap to reach."""
        assert isinstance(self.format, RecordFormat)
        data = plain.read(start, first + SHARD_BYTES * 9 // 8)
        near = [
            e.plain for e in plain.entries_after(first) if e.plain - first < SHARD_BYTES * 17 // 16
        ]
        if near and near[-1] - start < len(data):
            found = self.format.resync(data[near[-1] - 1 - start :], header.context)
            if found is not None:
                return near[-1] - 1 + found
        return None

    def _add_shard(
        self,
        segment: Segment,
        plain: RawReader | IndexingReader,
        data: memoryview,
        first: int,
        scan: Scan,
    ) -> None:
        """Appends `data` to `segment` as a shard. `scan`'s offsets count from offset `first`."""
        start, good = segment.stop, len(scan.starts)
        for count, (offset, reason) in enumerate(scan.bad):
            record = segment.records + count + int(scan.starts.searchsorted(offset))
            if not self.skip:
                advice = 'on_bad="skip" (--on-bad skip in a command) leaves bad records out.'
                segment.failure = (record, first + offset, f"{reason.rstrip('.')}. {advice}")
                return
            segment.skipped.append(Skipped(record, first + offset))
            segment.reasons += [reason][: _MAX_REASONS - len(segment.reasons)]
        segment.records += good + len(scan.bad)
        segment.stop += len(data)
        segment.surveys.append(scan.survey)
        if data:
            offsets = scan.starts.astype("<u4")
            segment.offsets.append(offsets + np.uint32(first - start) if first > start else offsets)
            section = Section(start, segment.stop, good)
            checksum = scan.checksum if scan.consumed == len(data) else None
            checksum = _core.crc32c(data) if checksum is None else checksum
            segment.shards.append(_make_shard(plain, section, checksum))

    def _scan_table(self, plain: RawReader | IndexingReader) -> tuple[Header, Segment]:
        """Scans a file of a table format, which lists its own sections. Each becomes a shard."""
        assert isinstance(self.format, TableFormat)
        with ExitStack() as stack:
            copy = None
            if isinstance(plain, IndexingReader):
                copy, size = self._spill(plain, stack)
                file = copy
            else:
                size = plain.file.size
                # Such a scan reads every value, and the checksums then read them again.
                if isinstance(self.format, ColumnarFormat) and is_url(plain.file.path):
                    copy = stack.enter_context(downloaded(plain, self.report))
                file = copy or as_file(plain, size)
            path = plain.stored.file.path if isinstance(plain, IndexingReader) else plain.file.path
            by_sidecar = scan_sidecar(self.format, self.storage, path, size)
            table = by_sidecar or self.format.scan(file, size)
            whole = Segment(size, surveys=[table.survey])
            for section in _fill_gaps(table.sections, size):
                checksum = 0
                for start in range(section.start, section.stop, SHARD_BYTES):
                    stop = min(start + SHARD_BYTES, section.stop)
                    if copy:
                        copy.seek(start)
                        checksum = _core.crc32c(copy.read(stop - start), checksum)
                    else:
                        checksum = _core.crc32c(plain.read(start, stop), checksum)
                    self.report(0 if copy else stop - start)
                whole.shards.append(_make_shard(plain, section, checksum))
        return Header(context=table.context), whole

    def _spill(self, plain: IndexingReader, stack: ExitStack) -> tuple[BinaryIO, int]:
        """Decompresses to a temporary file, since table formats seek. Gives it and its size."""
        from tempfile import TemporaryFile

        cache = Cache.configured()
        size = done = 0
        with cache.writing():
            file = stack.enter_context(TemporaryFile(dir=cache.prepare("shards")))  # noqa: SIM115
            while data := plain.read(size, size + SHARD_BYTES):
                cache.free_disk_space(len(data))
                size += file.write(data)
                reached = plain.stored_stop(size + 1)
                if size > max(_SURELY_AFFORDABLE, _TABLE_GROWTH * reached):
                    raise _bomb_error(reached, f"{size:,}")
                self.report(reached - done)
                done = reached
            file.seek(0)
        return file, size


def _check_growth(segment: Segment, stored_bytes: int) -> None:
    """Refuses a decompression bomb, whose kilobytes hold endless bytes, or too many records."""
    needed = 4 * segment.records + 128 * len(segment.skipped)
    if needed > max(_SURELY_AFFORDABLE, 64 * stored_bytes):
        raise _bomb_error(stored_bytes, f"{segment.records:,} records")
    if segment.stop > max(_SURELY_AFFORDABLE, _RECORDS_GROWTH * stored_bytes):
        raise _bomb_error(stored_bytes, f"{segment.stop:,}")


def _bomb_error(stored_bytes: int, result: str) -> BadFileError:
    return BadFileError(
        f"its first {stored_bytes:,} bytes expand to {result}, as those of a decompression bomb "
        "do. If they are meant to, decompress it and open the result."
    )


def _make_shard(plain: RawReader | IndexingReader, section: Section, checksum: int) -> Shard:
    start, stop, _ = section
    if isinstance(plain, RawReader):
        return Shard(*section, checksum, start, start, stop)
    return Shard(*section, checksum, *plain.entry_before(start), plain.stored_stop(stop))


def _fill_gaps(sections: Sequence[Section], size: int) -> Iterator[Section]:
    """Yields the sections, and sections without records for the bytes between them."""
    covered = 0
    for section in (*sections, None):
        stop = section.start if section else size
        for start in range(covered, stop, SHARD_BYTES):
            yield Section(start, min(start + SHARD_BYTES, stop), 0)
        if section:
            yield Section(*map(int, section))
            covered = max(covered, section.stop)


@contextmanager
def _errors_naming(file: File) -> Iterator[None]:
    """Adds the file's path to the errors that scanning it raises."""
    try:
        yield
    except BadRecordError:
        raise
    except BadFileError as error:
        raise BadFileError(f"{file.path}: {error}") from None
    except StaleManifestError:
        raise _changed_error(file) from None


def is_small(file: File) -> bool:
    """Whether a file has bytes, but so few that a scan would make one shard of them if plain."""
    return 0 < file.size <= SHARD_BYTES // 16


def _changed_error(file: File) -> StaleManifestError:
    return StaleManifestError(
        f"{file.path} changed while it was being indexed. Wait until it is written, and try again."
    )
