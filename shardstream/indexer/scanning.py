"""Scanning one file into shards. Where they are cut depends on its bytes alone.

A large plain file is scanned in pieces of a fixed size, each from a guess at where its first record
begins. A guess counts only if the piece before it ends there.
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
from shardstream.formats.base import (
    HEAD_BYTES,
    SHARD_BYTES,
    Format,
    Header,
    RecordFormat,
    Scan,
    Section,
    TableFormat,
)
from shardstream.indexer.choosing import compression_of
from shardstream.manifest.container import pack
from shardstream.manifest.model import Indexed, Notes, Settings, Shard, Skipped
from shardstream.manifest.paths import name_of
from shardstream.storage.cache import Cache
from shardstream.storage.compression import DamagedError, split_suffix
from shardstream.storage.files import LOCAL, Storage
from shardstream.storage.plain import Forward
from shardstream.storage.store import File, is_url
from shardstream.storage.stored import Stored, as_file, streaming

PIECE_BYTES = 8 * SHARD_BYTES
_REASONS = 5
_LONGEST_RECORD = 2 << 30  # An offset in a shard has 32 bits.
_FRAMING = 16
_SURELY_AFFORDABLE = 256 << 20
_TABLE_GROWTH = 256
_NO_OFFSETS = np.empty(0, "<u4")


@dataclass
class Piece:
    stop: int
    """Where the next piece must begin."""
    joins: bool = False
    """Whether that is where the next piece guessed."""
    records: int = 0
    """Good and bad."""
    shards: list[Shard] = field(default_factory=list)
    offsets: list[Array] = field(default_factory=list)
    surveys: list[Any] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    refusal: tuple[int, int, str] | None = None
    """The record, offset and reason at which the scan gave up."""

    def extend(self, piece: "Piece", path: str) -> None:
        if piece.refusal:
            record, offset, reason = piece.refusal
            raise BadRecordError(path, self.records + record, offset, reason)
        self.skipped += [Skipped(self.records + n, offset) for n, offset in piece.skipped]
        self.stop, self.joins, self.records = piece.stop, piece.joins, self.records + piece.records
        self.shards += piece.shards
        self.offsets += piece.offsets
        self.surveys += piece.surveys
        self.reasons = (self.reasons + piece.reasons)[:_REASONS]


class Large(NamedTuple):
    """A file that is yet to be scanned, in pieces."""

    file: File
    header: Header

    @property
    def pieces(self) -> int:
        return self.file.size // PIECE_BYTES


def _ignore(_: int) -> None:
    pass


@dataclass
class Scanner:
    settings: Settings
    storage: Storage
    skip: bool
    tick: Callable[[int], None] = _ignore
    """Is told of stored bytes as they are done with. It may raise to stop the scan."""

    @cached_property
    def format(self) -> Format:
        return self.settings.create_format()

    def files(self, files: Sequence[File]) -> list[Indexed | Large]:
        return list(map(self._file, files))

    def piece(self, large: Large, number: int, start: int | None) -> Piece | None:
        """Without a `start` it guesses one, and gives None if it cannot."""
        file, header = large
        with _naming(file), streaming(Stored(self.storage[file.path], file)) as stored:
            if start is None:
                start = self._seam(stored, number * PIECE_BYTES, header)
            if start is None:
                return None
            if number == large.pieces - 1:
                return self._records(stored, header, start, None)
            seam = self._seam(stored, (number + 1) * PIECE_BYTES, header)
            piece = self._records(stored, header, start, seam or (number + 1) * PIECE_BYTES)
        piece.joins = piece.stop == seam
        return piece

    def finish(self, file: File, compression: str | None, header: Header, whole: Piece) -> Indexed:
        survey = self.format.merge(whole.surveys) if len(whole.surveys) > 1 else whole.surveys[0]
        notes = pack(Notes(header.context, survey, whole.reasons))
        offsets = np.concatenate([_NO_OFFSETS, *whole.offsets])
        if not is_url(file.path) and LOCAL.stat(file.path) != file:
            raise _being_written(file)
        return Indexed(file, compression, whole.stop, whole.shards, offsets, whole.skipped, notes)

    def _file(self, file: File) -> Indexed | Large:
        stored = Stored(self.storage[file.path], file)
        with _naming(file), ExitStack() as stack:
            stored.read(0, HEAD_BYTES)  # For most files this is the only request.
            compression = compression_of(stored, self.settings.format)
            layers = self.settings.layers(compression)
            plain = Forward(stored, layers) if layers else stack.enter_context(streaming(stored))
            whole = Piece(0)
            try:
                if isinstance(self.format, RecordFormat):
                    name, _ = split_suffix(name_of(file.path))
                    header = self.format.header(bytes(plain.read(0, HEAD_BYTES)), name)
                    if not layers and file.size >= 2 * PIECE_BYTES:
                        return Large(file, header)
                    whole.extend(self._records(plain, header, 0, None), file.path)
                else:
                    header, whole = self._table(plain)
            except DamagedError as error:
                if not self.skip:
                    raise
                # The damage may lie anywhere before the place where it showed.
                notes = pack(Notes(None, None, [f"the whole file is left out: {error}"]))
                return Indexed(file, compression, 0, [], _NO_OFFSETS, [Skipped(0, 0)], notes)
        return self.finish(file, compression, header, whole)

    def _seam(self, stored: Stored, position: int, header: Header) -> int | None:
        assert isinstance(self.format, RecordFormat)
        for size in (SHARD_BYTES // 64, SHARD_BYTES):
            found = self.format.resync(stored.read(position - 1, position + size), header.context)
            if found is not None:
                return position - 1 + found
        return None

    def _records(
        self, plain: Stored | Forward, header: Header, start: int, end: int | None
    ) -> Piece:
        """Scans from a record's `start` up to `end`, or to the end of the file."""
        format = self.format
        assert isinstance(format, RecordFormat)
        limit = min(format.max_record_bytes, _LONGEST_RECORD)
        piece, span, done = Piece(start), SHARD_BYTES, start
        while not piece.refusal:
            start = piece.stop
            first = max(start, header.start)
            stop = end if end is not None and end - first < 1.5 * span else first + span
            if isinstance(plain, Forward) and span == SHARD_BYTES:
                stop = self._stop_at_entry(plain, start, first, header) or stop
            data = plain.read(start, stop + 1)
            final = len(data) <= stop - start
            data = data[: stop - start]
            scan = format.scan(data[first - start :], header.context, final)
            if scan.consumed or final:
                consumed = len(data) if final else first - start + scan.consumed
                self._add(piece, plain, data[:consumed], first, scan)
                span = SHARD_BYTES
            elif len(data) - (first - start) > limit + _FRAMING:
                reason = f"it is longer than {limit:,} bytes. If it is meant to be, raise "
                piece.refusal = (piece.records, first, f"{reason}max_record_bytes=.")
            else:
                span = max(min(2 * span, limit + _FRAMING + 1), SHARD_BYTES + 1)
            reached = plain.stored_stop(piece.stop) if isinstance(plain, Forward) else piece.stop
            if isinstance(plain, Forward):
                _check_growth(piece, reached)
            self.tick(reached - done)
            done = reached
            if final or stop == end:
                break
        return piece

    def _stop_at_entry(self, plain: Forward, start: int, first: int, header: Header) -> int | None:
        """A shard ends just after an entry point if it can, so the next is cheap to reach."""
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

    def _add(
        self, piece: Piece, plain: Stored | Forward, data: memoryview, first: int, scan: Scan
    ) -> None:
        start, good = piece.stop, len(scan.starts)
        for count, (offset, reason) in enumerate(scan.bad):
            record = piece.records + count + int(scan.starts.searchsorted(offset))
            if not self.skip:
                advice = 'on_bad="skip" (--on-bad skip in a command) leaves bad records out.'
                piece.refusal = (record, first + offset, f"{reason.rstrip('.')}. {advice}")
                return
            piece.skipped.append(Skipped(record, first + offset))
            piece.reasons += [reason][: _REASONS - len(piece.reasons)]
        piece.records += good + len(scan.bad)
        piece.stop += len(data)
        piece.surveys.append(scan.survey)
        if data:
            offsets = scan.starts.astype("<u4")
            piece.offsets.append(offsets + np.uint32(first - start) if first > start else offsets)
            section = Section(start, piece.stop, good)
            piece.shards.append(_shard(plain, section, _core.crc32c(data)))

    def _table(self, plain: Stored | Forward) -> tuple[Header, Piece]:
        assert isinstance(self.format, TableFormat)
        with ExitStack() as stack:
            if isinstance(plain, Forward):
                file, size = self._spill(plain, stack)
            else:
                file, size = as_file(plain, plain.file.size), plain.file.size
            table = self.format.scan(file, size)
            whole = Piece(size, surveys=[table.survey])
            for section in _covering(table.sections, size):
                checksum = 0
                for start in range(section.start, section.stop, SHARD_BYTES):
                    stop = min(start + SHARD_BYTES, section.stop)
                    if isinstance(plain, Forward):
                        file.seek(start)
                        checksum = _core.crc32c(file.read(stop - start), checksum)
                    else:
                        checksum = _core.crc32c(plain.read(start, stop), checksum)
                    self.tick(0 if isinstance(plain, Forward) else stop - start)
                whole.shards.append(_shard(plain, section, checksum))
        return Header(context=table.context), whole

    def _spill(self, plain: Forward, stack: ExitStack) -> tuple[BinaryIO, int]:
        """A table's scan seeks, so the plain bytes go to a nameless file for its length."""
        from tempfile import TemporaryFile

        cache = Cache.configured()
        size = done = 0
        with cache.writing():
            file = stack.enter_context(TemporaryFile(dir=cache.prepare("shards")))  # noqa: SIM115
            while data := plain.read(size, size + SHARD_BYTES):
                cache.make_room(len(data))
                size += file.write(data)
                reached = plain.stored_stop(size + 1)
                if size > max(_SURELY_AFFORDABLE, _TABLE_GROWTH * reached):
                    raise _bomb(reached, f"{size:,}")
                self.tick(reached - done)
                done = reached
            file.seek(0)
        return file, size


def _check_growth(piece: Piece, stored_bytes: int) -> None:
    """Kilobytes of an archive can hold more records than there is memory to list."""
    needed = 4 * piece.records + 128 * len(piece.skipped)
    if needed > max(_SURELY_AFFORDABLE, 64 * stored_bytes):
        raise _bomb(stored_bytes, f"{piece.records:,} records")


def _bomb(stored_bytes: int, result: str) -> BadFileError:
    return BadFileError(
        f"its first {stored_bytes:,} bytes expand to {result}, as those of a decompression bomb "
        "do. If they are meant to, decompress it and open the result."
    )


def _shard(plain: Stored | Forward, section: Section, checksum: int) -> Shard:
    start, stop, _ = section
    if isinstance(plain, Stored):
        return Shard(*section, checksum, start, start, stop)
    return Shard(*section, checksum, *plain.entry_before(start), plain.stored_stop(stop))


def _covering(sections: Sequence[Section], size: int) -> Iterator[Section]:
    """The sections, with empty ones for the bytes between them."""
    covered = 0
    for section in (*sections, None):
        stop = section.start if section else size
        for start in range(covered, stop, SHARD_BYTES):
            yield Section(start, min(start + SHARD_BYTES, stop), 0)
        if section:
            yield Section(*map(int, section))
            covered = max(covered, section.stop)


@contextmanager
def _naming(file: File) -> Iterator[None]:
    try:
        yield
    except BadRecordError:
        raise
    except BadFileError as error:
        raise BadFileError(f"{file.path}: {error}") from None
    except StaleManifestError:
        raise _being_written(file) from None


def _being_written(file: File) -> StaleManifestError:
    return StaleManifestError(
        f"{file.path} changed while it was being indexed. Wait until it is written, and try again."
    )
