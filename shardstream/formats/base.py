"""What a format is: it scans plain bytes into records and a survey, and decodes records.

A format is a frozen dataclass whose fields are its options, all plain MessagePack values, whose
types the registry checks. It sees neither compression nor where the bytes are kept, and text
reaches it as UTF-8. It raises `BadFileError` with a cause and a remedy; the caller adds the file's
name.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, NamedTuple, TypeAlias

from shardstream.blocks.columns import Block, Indices
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Spec
from shardstream.errors import UsageError

SHARD_BYTES = 4 << 20
HEAD_BYTES = 1 << 20

Survey: TypeAlias = Any
"""What a scan learnt of the fields of the good records, as plain MessagePack values."""

Context: TypeAlias = Any
"""What a file's header says about reading the rest of it, as plain MessagePack values."""


@dataclass(frozen=True)
class Format(ABC):
    name: ClassVar[str]
    textual: ClassVar[bool] = False
    """Whether `encoding=` applies."""

    @staticmethod
    def recognises(head: bytes) -> bool:
        """Whether a file's first bytes carry this format's signature."""
        return False

    @abstractmethod
    def merge(self, surveys: Sequence[Survey]) -> Survey:
        """One survey of all of these, given in corpus order. Grouping must not matter."""

    @abstractmethod
    def spec(self, survey: Survey) -> Spec:
        """What every element looks like. Warnings about the whole corpus are given here."""


class Header(NamedTuple):
    start: int = 0
    """Where the first record may begin."""
    context: Context = None


class Bad(NamedTuple):
    """A record that was left out."""

    offset: int
    reason: str
    """The cause and, if there is one, the remedy."""


class Scan(NamedTuple):
    starts: Indices
    """Where each good record begins."""
    consumed: int
    """Where the next scan must begin: the bytes from here on are not yet a whole record."""
    survey: Survey
    bad: Sequence[Bad] = ()


class Records(NamedTuple):
    """Record i begins at `buffers[which[i]][starts[i]]` and ends at `stops[i]` or before.

    Blank lines and skipped records may follow it, so a decoder finds the record's own end.
    """

    buffers: Sequence[memoryview]
    contexts: Sequence[Context]
    """One for each buffer."""
    which: Indices
    starts: Indices
    stops: Indices


@dataclass(frozen=True)
class RecordFormat(Format):
    """Records follow one another, and only reading them tells where each begins."""

    max_record_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        if not self.max_record_bytes:
            raise UsageError("max_record_bytes= must be at least 1.")

    def header(self, head: bytes, name: str) -> Header:
        """Reads the first `HEAD_BYTES` of the file called `name`, or all of a shorter one."""
        return Header()

    def resync(self, data: memoryview, context: Context) -> int | None:
        """The first place after `data[0]` where a record seems to begin, or None.

        It lets one large file be scanned in parallel. It may guess: the indexer trusts it only if
        the scan of the bytes before ends in the same place.
        """
        return None

    @abstractmethod
    def scan(self, data: memoryview, context: Context, final: bool) -> Scan:
        """Checks and surveys the whole records of `data`, which begins at a record.

        If nothing is consumed the caller comes back with more bytes, up to `max_record_bytes`.
        `final` says that the file ends here, so everything must be consumed.
        """

    @abstractmethod
    def decode(self, records: Records, spec: Spec, destination: Destination = ANYWHERE) -> Block:
        """A copy of the records. `spec` is this format's, perhaps less some top-level fields.

        Raises `BadFileError` if the bytes are not what was surveyed.
        """


class Section(NamedTuple):
    """The bytes that hold `rows` records of a table. Sections may overlap or leave gaps."""

    start: int
    stop: int
    rows: int


class Table(NamedTuple):
    sections: Sequence[Section]
    """In ascending order, of about `SHARD_BYTES` where the format allows."""
    survey: Survey
    context: Context = None


class Part(NamedTuple):
    """One section of a table, as a decoder gets it."""

    data: memoryview
    section: Section
    context: Context
    path: str


@dataclass(frozen=True)
class TableFormat(Format):
    """A header, a footer or the file's size tells where the records are."""

    packed: ClassVar[bool] = False
    """Whether a section has to go through `unpack` before rows can be picked from it."""

    @abstractmethod
    def scan(self, file: BinaryIO, size: int) -> Table:
        """Checks and surveys a seekable file of `size` plain bytes."""

    def unpack(self, file: BinaryIO, section: Section, spec: Spec) -> Iterator[memoryview]:
        """A form of the section that is cheap to pick rows from, in parts, for the shared cache."""
        raise NotImplementedError

    @abstractmethod
    def decode(self, part: Part, rows: Indices, spec: Spec) -> Block:
        """These rows of one section, in new memory. `spec` is as for `RecordFormat.decode`."""

    def stride(self, context: Context, spec: Spec) -> int | None:
        """The bytes from one row to the next, if each is stored just as an array of `spec`.

        The reader then copies the rows of all sections at once, and `decode` is not called.
        """
        return None
