"""The interface of a table format that gathers a block's rows from all its sections in one call.

Parquet and Arrow implement it. This module is apart from them so that it needs no pyarrow.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardstream.blocks.columns import Block, Indices
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Spec
from shardstream.formats.interface import Context, Section, SectionData, Survey, TableFormat


class Part(NamedTuple):
    """Ranges of a file that can be read without the rest, and the checksum of them end to end."""

    ranges: list[tuple[int, int]]
    checksum: int


@dataclass(frozen=True)
class ColumnarFormat(TableFormat):
    """A table that is stored by column.

    A shuffled batch has a few rows from each of many sections, and to decode them a section at a
    time would take a call for every column of every section. So the reader calls `open` once for
    each section that it maps, keeps the result, and calls `gather` once for each block.
    """

    packed = True

    def all_in_place(self, survey: Survey) -> bool:
        """Whether a corpus's survey shows that none of its files is packed."""
        return False

    def is_packed(self, context: Context, spec: Spec) -> bool:
        """Whether a file's sections must go through `unpack`, or can be opened as they are."""
        return True

    def footer_part(self, context: Context) -> Part | None:
        """The one range at a file's end that `unpack` reads for every section, if there is one."""
        return None

    def column_parts(
        self, file: BinaryIO, section: Section, spec: Spec, context: Context
    ) -> list[Part] | None:
        """What `unpack` will read of a section for `spec`, or None if it needs the whole section.

        It may read the footer of `file`, and nothing else.
        """
        return None

    @abstractmethod
    def decoded_bytes(self, survey: Survey) -> int:
        """The size of all the values once decoded, or 0 if the survey does not tell it."""

    @abstractmethod
    def unpack(
        self, file: BinaryIO, section: Section, spec: Spec, context: Context = None
    ) -> Iterator[memoryview]:
        """As `TableFormat.unpack`, but is also given the file's context."""

    @abstractmethod
    def open(self, part: SectionData, spec: Spec) -> Any:
        """Finds the columns of `spec` in a section. The result may refer to its memory."""

    @abstractmethod
    def gather(
        self,
        opened: Sequence[Any],
        which: Indices,
        rows: Indices,
        spec: Spec,
        destination: Destination,
    ) -> Block:
        """The block whose element i is row `rows[i]` of the section `opened[which[i]]`."""

    @abstractmethod
    def subset(self, file: BinaryIO, context: Context, rows: Indices) -> Iterator[bytes]:
        """Yields the bytes of a new file that has only these rows, which must ascend."""

    def decode(self, part: SectionData, rows: Indices, spec: Spec) -> Block:
        return self.gather([self.open(part, spec)], np.zeros_like(rows), rows, spec, ANYWHERE)
