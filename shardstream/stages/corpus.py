"""`ss.open` and `ss.chunks`: the sources that are made from a manifest."""

import os
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, Dense, Indices, Objects, Struct, offsets_of
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError
from shardstream.manifest.manifest import StoredManifest
from shardstream.order.lanes import Layout
from shardstream.order.selections import restore
from shardstream.reading.reader import Reader
from shardstream.stages.base import Answers, Epoch, Request, Stage
from shardstream.stages.ordering import Part


class Indexed(Stage):
    """The base of the sources that have a manifest, by which a pipeline's files are found."""

    manifest: StoredManifest

    @property
    def files_text(self) -> str:
        """The file's name if there is one file, or else how many there are."""
        count = self.manifest.file_count
        one = count == 1
        return repr(os.path.basename(self.manifest.file_path(0))) if one else f"{count:,} files"

    @cached_property
    def element_bytes(self) -> float | None:
        return self.manifest.nbytes / max(self.manifest.records, 1)


class Corpus(Indexed):
    """`ss.open`: one element for each record, decoded by `reader`."""

    reader: Reader

    @property
    def call(self) -> str:
        return f"open({self.files_text})"

    @property
    def order_key(self) -> tuple[Any, ...]:
        return "corpus", self.manifest.digest

    @cached_property
    def length(self) -> int | None:
        return self.manifest.records

    @cached_property
    def spec(self) -> Spec | None:
        """The reader's spec, or None if no survey and no schema tells it."""
        if not self.manifest.format.surveyed:
            return None
        return self.reader.spec if self.length or self.manifest.spec else None

    @cached_property
    def layout(self) -> Layout | None:
        runs = self.manifest.runs
        return Layout(runs, self.shuffled_bytes).with_bounds(runs)

    @property
    def shuffled_bytes(self) -> int:
        """The size by which a shuffle chooses its windows."""
        return self.manifest.decoded_bytes

    def with_fields(self, names: Collection[Any]) -> Stage:
        if not (isinstance(self.spec, dict) and set(names) < set(self.spec)):
            return self
        return self.replace(reader=self.reader.with_fields(list(names)))

    def finish(self, request: Request, answers: Answers) -> Block:
        return self.reader.read(request.positions, request.destination)

    def locate(self, position: int, epoch: Epoch) -> str:
        path, record = self.reader.locate(position)
        return f"record {record} of {path}"


def opened(manifest: StoredManifest, reader: Reader) -> Stage:
    """The stage that reads a manifest: the whole corpus or, for a split's manifest, its part."""
    try:
        selections = restore(manifest.records, manifest.selection, manifest.members)
    except ValueError as error:
        raise BadFileError(f"{manifest.path} is damaged: {error}. Split again.") from error
    stage: Stage = Corpus(manifest, reader)
    for selection in selections:
        stage = Part(stage, selection)
    return stage


class FileChunks(Indexed):
    """`ss.chunks`: one element that describes each file range of `size` records. It reads none."""

    size: int

    @property
    def call(self) -> str:
        return f"chunks({self.files_text}, {self.size})"

    @property
    def order_key(self) -> tuple[Any, ...]:
        return "chunks", self.manifest.digest, self.size

    @cached_property
    def _firsts(self) -> Indices:
        """The position of each file's first range, and then the number of ranges."""
        self.manifest.fetch_paths()
        return offsets_of(-(-np.diff(self.manifest.file_starts) // self.size))

    @cached_property
    def length(self) -> int | None:
        return int(self._firsts[-1])

    @cached_property
    def spec(self) -> Spec | None:
        number = Field(np.dtype(np.int64))
        return {"path": Field(str), "index": number, "start": number, "stop": number}

    @cached_property
    def element_bytes(self) -> float | None:
        return self.manifest.nbytes / max(self.length or 0, 1)

    def finish(self, request: Request, answers: Answers) -> Block:
        files = np.searchsorted(self._firsts, request.positions, side="right") - 1
        index = request.positions - self._firsts[files]
        start = self.manifest.file_starts[files] + index * self.size
        stop = np.minimum(start + self.size, self.manifest.file_starts[files + 1])
        fields: dict[str, Block] = {
            "path": Objects([self.manifest.file_path(file) for file in files.tolist()]),
            "index": Dense(index, native=True),
            "start": Dense(start, native=True),
            "stop": Dense(stop, native=True),
        }
        return Struct(fields, len(files))

    def locate(self, position: int, epoch: Epoch) -> str:
        found = self.finish(Request(self, np.array([position]), epoch), []).elements()[0]
        return f"chunk {found['index']} of {found['path']}"
