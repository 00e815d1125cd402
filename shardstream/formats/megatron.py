"""The megatron format: tokens in `x.bin`, with an index of their documents in `x.idx`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import BinaryIO

import numpy as np

from shardstream.blocks.columns import Block, Dense, Indices, Lists, offsets_of, ranges
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Field, Spec
from shardstream.formats.indexed import (
    MAX_SECTION_RECORDS,
    IndexedFormat,
    SectionCutter,
    collected_lists,
    read_array,
)
from shardstream.formats.interface import Context, Records, SectionData, Survey, TableScan
from shardstream.formats.layout_groups import decode_by_layout
from shardstream.formats.megatron_index import HEADER, LENGTH, MODE, Layout, encode
from shardstream.formats.widening import length_stats_of, lengths_of, merge_length_stats
from shardstream.formats.windows import WindowedFormat, Windows, shared_dtype


@dataclass(frozen=True)
class Megatron(IndexedFormat, WindowedFormat):
    """Each record is a document's tokens or, with `length`, a window as `Windows` explains.

    For documents, a survey has the "dtypes" and the length stats of the "lengths". A context has
    the file's "dtype", its "size" and the index's "layout".
    """

    name = "megatron"

    @staticmethod
    def sidecar(name: str) -> str:
        stem, extension = name[:-4], name[-4:]
        return {".bin": f"{stem}.idx", ".BIN": f"{stem}.IDX"}.get(extension, f"{name}.idx")

    def scan_sidecar(self, sidecar: BinaryIO, sidecar_size: int, size: int) -> TableScan:
        """Checks the index against the file's size, and cuts sections, a part of it at a time."""
        layout = Layout.read(sidecar, sidecar_size)
        layout.check_sequences(sidecar, size)
        dtype = np.dtype(layout.dtype)
        if windows := self.length_and_step:
            return windows.scan(0, size // dtype.itemsize, dtype)
        context = {"dtype": layout.dtype, "size": size, "layout": list(layout)}
        cutter, stats = SectionCutter(), merge_length_stats([])
        for first in range(0, layout.documents or 1, MAX_SECTION_RECORDS):
            count = min(MAX_SECTION_RECORDS, layout.documents - first)
            cutter.add(bounds := self.bounds(sidecar, context, first, count))
            stats = merge_length_stats([stats, length_stats_of(np.diff(bounds) // dtype.itemsize)])
        survey = {"dtypes": [layout.dtype], "lengths": stats}
        return TableScan(cutter.sections, survey, context | {"bounds": bytes(cutter.checksums)})

    def merge(self, surveys: Sequence[Survey]) -> Survey:
        if self.length:
            return Windows.merge(surveys)
        return {
            "dtypes": sorted({dtype for survey in surveys for dtype in survey["dtypes"]}),
            "lengths": merge_length_stats(survey["lengths"] for survey in surveys),
        }

    def spec(self, survey: Survey) -> Spec:
        if windows := self.length_and_step:
            return windows.spec(survey, self.name)
        return Field(shared_dtype(survey["dtypes"]), (None,), lengths=lengths_of(survey["lengths"]))

    def bounds(self, index: BinaryIO, context: Context, first: int, count: int) -> Indices:
        layout = Layout(*context["layout"])
        sequences = layout.first_sequences(index, first, count)
        return layout.offsets_at(index, sequences, context["size"])

    def decode_records(
        self, records: Records, spec: Spec, destination: Destination = ANYWHERE
    ) -> Block:
        def decode(alike: Records, context: Context) -> Block:
            assert isinstance(spec, Field)
            tokens, offsets = collected_lists(alike, np.dtype(context["dtype"]))
            return Lists(Dense(tokens.astype(spec.dtype, copy=False)), offsets)

        return decode_by_layout(records, itemgetter("dtype"), decode)

    def decode(self, part: SectionData, rows: Indices, spec: Spec) -> Block:
        assert self.length_and_step
        return self.length_and_step.decode(part, rows, spec)

    def stride(self, context: Context, spec: Spec) -> int | None:
        assert self.length_and_step
        return self.length_and_step.stride(context, spec)

    def sidecar_subset(
        self, sidecar: BinaryIO, context: Context, groups: Iterable[Indices]
    ) -> Iterator[bytes]:
        """The index for a copy with only the records in `groups`, each a part of one section.

        Documents keep their sequences and modes. A window becomes a document of one sequence.
        """
        dtype = np.dtype(context["dtype"])
        if self.length:
            count = sum(map(len, groups))
            return encode(dtype, np.full(count, self.length), np.arange(count + 1))
        layout = Layout(*context["layout"])
        counts, lengths, modes = [], [], []
        for rows in groups:
            first = int(rows[0])
            bounds = layout.first_sequences(sidecar, first, int(rows[-1]) + 1 - first)
            start, span = int(bounds[0]), int(bounds[-1] - bounds[0])
            counts.append(np.diff(bounds)[rows - first])
            kept = ranges(bounds[rows - first] - start, counts[-1])
            at = HEADER.size + start * LENGTH.itemsize
            lengths.append(read_array(sidecar, at, span, LENGTH)[kept])
            if layout.multimodal:
                modes.append(read_array(sidecar, layout.modes_start + start, span, MODE)[kept])
        bounds = offsets_of(np.concatenate(counts))
        kept_modes = np.concatenate(modes) if modes else None
        return encode(dtype, np.concatenate(lengths), bounds, kept_modes)
