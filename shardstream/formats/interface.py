"""The interface that a file format implements. Start here to add a built-in format.

A format has four jobs. The first two are done while indexing, and the others when reading:

- `scan` finds the records in a file and checks them. It also returns a survey: what it learnt about
  their fields.
- `merge` combines the surveys of several scans into one, which the manifest stores.
- `spec` turns the survey of the whole corpus into the fields that every element has.
- `decode` turns chosen records into a block (elements as columns, see `blocks/columns.py`).

A format sees only plain bytes. Compression, text encodings, remote storage, workers and shuffling
are dealt with elsewhere. If a file cannot be read, raise `BadFileError` with the cause and a
remedy. The caller puts the file's name in front, so start in lower case: "it is cut short. ...".

A format from outside the package is a `ss.Format`, which `custom.py` fits to this interface. To add
a built-in format called NAME:

1. In `formats/NAME.py`, subclass `RecordFormat` if the records must be read to find where each
   begins (see `lines.py` for lines, and `files.py` for a block of dicts), or
   `TableFormat` if a header, a footer or the file's size tells (see `files.py` and `npy.py`).
2. Add the class and its file extensions to `_FORMATS` in `formats/__init__.py`. If its files begin
   with a signature, also write `recognises` and add NAME to `_WITH_SIGNATURE` there. If they
   are text, set `textual` and add NAME to `TEXTUAL` there.
3. `shardstream split --export` copies the header and the records of a `RecordFormat` as they are.
   If that does not make a valid file, or for a `TableFormat`, add a case to `formats/subsets.py`
   and `export/copies.py`.

Here is a whole format, in which every `width` bytes are one record:

>>> import numpy as np
>>> from shardstream.blocks.columns import Dense
>>> from shardstream.blocks.spec import Field
>>> @dataclass(frozen=True)
... class Fixed(RecordFormat):
...     name = "fixed"
...     width: int = 2  # An option: ss.open(path, format="fixed", width=3).
...
...     def scan(self, data, context, final):
...         whole = len(data) - len(data) % self.width
...         starts = np.arange(0, whole, self.width, dtype=np.int64)
...         if final and whole < len(data):
...             return Scan(starts, len(data), None, [BadRecord(whole, "it is cut short.")])
...         return Scan(starts, whole, None)
...
...     def merge(self, surveys):
...         return None
...
...     def spec(self, survey):
...         return Field(np.dtype(np.uint8), (self.width,))
...
...     def decode(self, records, spec, destination=ANYWHERE):
...         rows = np.empty((len(records.starts), self.width), np.uint8)
...         for row, which, start in zip(rows, records.which, records.starts):
...             row[:] = records.buffers[which][start : start + self.width]
...         return Dense(rows)
>>> scan = Fixed().scan(memoryview(b"abcde"), None, final=False)
>>> scan.starts.tolist(), scan.consumed
([0, 2], 4)
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, NamedTuple, TypeAlias

from shardstream.blocks.columns import Block, Indices
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Spec
from shardstream.errors import ShardstreamWarning, UsageError

if TYPE_CHECKING:
    from shardstream.plugins import Format

SHARD_BYTES = 4 << 20
"""The size that a shard aims for, in plain (decompressed) bytes."""

HEAD_BYTES = 1 << 20
"""How much of the start of a file `RecordFormat.header` is given."""

Survey: TypeAlias = Any
"""What a scan learnt about the fields of the good records: their names, types and lengths.

Each format chooses its own structure, or None if its fields are always the same. Surveys are stored
in manifests, so they hold only None, bools, numbers, text, bytes, lists and dicts.
"""

Context: TypeAlias = Any
"""What a format must remember about one file to decode it, such as a CSV file's column names.

It is stored in the manifest, so it holds only the types that a `Survey` may hold.
"""


def later_option(default: Any) -> Any:
    """Declares an option that is added to a released format, as `escape: str = later_option("")`.

    It is stored only if it is given, so a corpus keeps its digest, and saved states still fit it.
    """
    return field(default=default, metadata={"later": True})


@dataclass(frozen=True)
class BaseFormat(ABC):
    """What all formats share. Subclass `RecordFormat` or `TableFormat`, and not this class.

    A format is a frozen dataclass, and its fields are the options that users pass to `ss.open`.
    Give each a default, and annotate it as `bool`, `int`, `str` or `Sequence[str]`, perhaps with `|
    None`: `formats.create` then checks the value's type. Check anything else in `__post_init__`,
    and raise `UsageError`. Options are stored in manifests by name, so renaming one breaks existing
    manifests.
    """

    name: ClassVar[str]
    """What users give as `format=`. It is also the name of the module that holds the class."""
    version: ClassVar[int] = 1
    """Raise it when a scan of the same file would give other records, fields or warnings.

    `ss.index` then scans again. A manifest of an earlier version, named or in its folder, must
    still give what it gave, so `spec` and `decode` go on accepting the old surveys and contexts.
    """
    textual: ClassVar[bool] = False
    """Whether the files are text, so that `encoding=` applies. The format always gets UTF-8."""
    surveyed: ClassVar[bool] = True
    """Whether a scan learns the fields. If not, they are whatever `decode` turns out to give."""

    @property
    def plugin(self) -> "type[Format] | None":
        """For a custom format, the user's class. No manifest stores it, so it goes beside them."""
        return None

    def for_skipping(self) -> "BaseFormat":
        """The format to scan with under `on_bad="skip"`, which must find every bad record."""
        return self

    def checked_all(self, survey: Survey) -> bool:
        """Whether the scans that made `survey` would have found every bad record."""
        return True

    @property
    def stored_options(self) -> dict[str, Any]:
        """The options as a manifest stores them."""
        later = {option.name: option.default for option in fields(self) if option.metadata}
        return {k: v for k, v in asdict(self).items() if k not in later or later[k] != v}

    @staticmethod
    def recognises(head: bytes) -> bool:
        """Whether `head`, a file's first plain bytes, begins with this format's signature."""
        return False

    @property
    def length_and_step(self) -> tuple[int, int] | None:
        """For records that are sequence windows over a file's values, their length and step.

        A split uses this to warn that its parts share values, since such windows may overlap.
        """
        return None

    @abstractmethod
    def merge(self, surveys: Sequence[Survey]) -> Survey:
        """Combines the surveys of several scans, given in corpus order, into one.

        Merged surveys are merged again, so the grouping must not matter: `merge([merge([a, b]),
        c])` must equal `merge([a, b, c])`.
        """

    @abstractmethod
    def spec(self, survey: Survey) -> Spec:
        """The fields that every element has, given the merged survey of the whole corpus.

        Return a `Field`, or a dict or tuple of specs. This is also where to `warn` about the corpus
        as a whole, such as a column that only some files have.
        """


class Header(NamedTuple):
    """What `RecordFormat.header` found at the start of a file."""

    start: int = 0
    """The offset in the file at which scanning for records starts."""
    context: Context = None


class BadRecord(NamedTuple):
    """A record that a scan could not parse. Indexing stops at it, unless `on_bad="skip"`."""

    offset: int
    """Where the record begins in the scanned `data`."""
    reason: str
    """A message for the user: what is wrong and, if possible, how to mend it."""


class Scan(NamedTuple):
    """What `RecordFormat.scan` found in the `data` that it was given."""

    starts: Indices
    """The offset in `data` of each good record, as an ascending int64 array."""
    consumed: int
    """How many bytes were dealt with. The rest is an unfinished record, and is scanned again."""
    survey: Survey
    bad: Sequence[BadRecord] = ()
    """The records that could not be parsed, in the order of their offsets."""
    resume: Any = None
    """What the scan of the bytes that follow gets in place of the file's context, if anything.

    It is not stored. A format that gives it must not `resync` in that file.
    """
    checksum: int | None = None
    """The CRC-32C of the consumed bytes, if the scan took it while they were in the CPU's cache."""


class Records(NamedTuple):
    """The records that `RecordFormat.decode` is to decode, in any order and from any shards.

    Record `i` begins at `buffers[which[i]][starts[i]]`, and ends at offset `stops[i]` or before.
    Blank lines and skipped records may follow it, so the decoder must find the record's own end,
    unless its format asks for `exact_stops`.
    """

    buffers: Sequence[memoryview]
    """The plain bytes of the shards that the records are in."""
    contexts: Sequence[Context]
    """The context of each buffer's file."""
    which: Indices
    """For each record, the index of its buffer."""
    starts: Indices
    stops: Indices


@dataclass(frozen=True)
class RecordFormat(BaseFormat):
    """A format whose records follow one another, so that only reading them tells where each begins.

    The indexer calls `header` once for each file, and then `scan` on about `SHARD_BYTES` at a time.
    It stores where each record starts, so `decode` can later be given any of them directly. Write
    `scan`, `merge`, `spec` and `decode`. `header` and `resync` are optional.
    """

    exact_stops: ClassVar[bool] = False
    """Whether `decode` needs each record to stop before any skipped record that follows it."""
    long_record_advice: ClassVar[str] = ""
    """What to try, other than a higher limit, when a record is longer than `max_record_bytes`."""

    max_record_bytes: int = 256 << 20
    """The largest record to accept. It keeps a damaged file from filling the memory."""

    def __post_init__(self) -> None:
        if not self.max_record_bytes:
            raise UsageError("max_record_bytes= must be at least 1.")

    def read_header(self, read: Callable[[int, int], memoryview], name: str) -> Header:
        """Calls `header`. Override this instead if a header may be longer than `HEAD_BYTES`."""
        return self.header(bytes(read(0, HEAD_BYTES)), name)

    def header(self, head: bytes, name: str) -> Header:
        """Finds where a file's records start, and the context that is needed to parse them.

        `head` is the file's first `HEAD_BYTES`, or all of a shorter file. `name` is the file's name
        without its compression suffix.
        """
        return Header()

    def resync(self, data: memoryview, context: Context) -> int | None:
        """The first offset above 0 in `data` at which a record seems to begin, or None.

        `data` starts anywhere in a file. Writing this method lets several workers scan one large
        file. It may guess: the indexer trusts the offset only if the scan of the bytes before it
        ends exactly there.
        """
        return None

    @abstractmethod
    def scan(self, data: memoryview, context: Context, final: bool) -> Scan:
        """Finds, checks and surveys the whole records in `data`, which starts where a record does.

        `data` may end in the middle of a record: leave that one unconsumed. If nothing is consumed,
        the caller tries again with more bytes, up to `max_record_bytes`. `final` says that the file
        ends here, so everything must be consumed and an unfinished record is a bad one.
        """

    def conclude(self, survey: Survey, context: Context) -> Survey:
        """The survey to store for a file, given that of all its scans, merged.

        This is where to note what shows only in a whole file, such as that it has one record.
        """
        return survey

    @abstractmethod
    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        """Decodes the records into a block, in the order given.

        The block must not refer to the buffers' memory. `spec` is what `self.spec` returned,
        perhaps without the top-level fields that are not needed, and the block has just those in
        it. `destination` offers ways to save later stages a copy, and may be ignored.

        Raises `BadFileError` if the bytes no longer agree with the spec.
        """


class Section(NamedTuple):
    """The range of a table file's bytes that holds `rows` records. Each becomes one shard.

    Sections may overlap, and may leave gaps for a header or a footer.
    """

    start: int
    stop: int
    rows: int


class TableScan(NamedTuple):
    """What `TableFormat.scan` found in one file."""

    sections: Sequence[Section]
    """In ascending order, each of about `SHARD_BYTES` where the format allows."""
    survey: Survey
    context: Context = None


class SectionData(NamedTuple):
    """One section of a table file with its bytes loaded, for `TableFormat.decode`."""

    data: memoryview
    """The bytes from `section.start` to `section.stop`, or what `unpack` made of them."""
    section: Section
    context: Context
    path: str
    """The path or URL of the section's file."""


@dataclass(frozen=True)
class TableFormat(BaseFormat):
    """A format whose header, footer or file size tells where the records (the rows) are.

    The indexer calls `scan` once for each file, and stores only its sections: no offset is kept for
    each row. Write `scan`, `merge`, `spec` and `decode`. `unpack` and `stride` are optional.
    """

    packed: ClassVar[bool] = False
    """Whether a section has to go through `unpack` before rows can be picked from it."""

    @abstractmethod
    def scan(self, file: BinaryIO, size: int) -> TableScan:
        """Checks and surveys a seekable file of `size` bytes, and divides it into sections."""

    def unpack(self, file: BinaryIO, section: Section, spec: Spec) -> Iterator[memoryview]:
        """Converts a section to bytes from which `decode` can cheaply pick rows.

        This is called only if `packed` is true. What it yields is joined and kept in the cache that
        all workers share, so a compressed section need not be decompressed for every batch.
        """
        raise NotImplementedError

    @abstractmethod
    def decode(self, part: SectionData, rows: Indices, spec: Spec) -> Block:
        """Decodes `rows`, which count from the start of the section, into a block.

        The rules for `spec` and for the block's memory are those of `RecordFormat.decode`.
        """

    def stride(self, context: Context, spec: Spec) -> int | None:
        """The bytes from one row to the next, if rows are stored exactly as arrays of `spec` are.

        The reader then copies rows straight out of all the sections, and does not call `decode`.
        Return None if rows need any conversion.
        """
        return None


def even_sections(start: int, count: int, rows: int, width: int, stride: int) -> list[Section]:
    """Divides `count` evenly spaced records into sections of up to `rows` records each.

    The first record is at the offset `start`. Each has `width` bytes, and the next begins `stride`
    bytes after it does.
    """
    bounds = [(first, min(first + rows, count)) for first in range(0, count, rows)]
    return [Section(start + a * stride, start + (b - 1) * stride + width, b - a) for a, b in bounds]


def warn(message: str) -> None:
    """Warns the user about the corpus, from `spec`. Say the cause and how to settle it."""
    warnings.warn(message, ShardstreamWarning, stacklevel=3)
