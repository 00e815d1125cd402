"""Sources that read an indexed corpus."""

import os
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, Dense, Indices, Objects, Struct, offsets_of
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import BadFileError
from shardstream.manifest.manifest import Manifest
from shardstream.manifest.reader import Reader
from shardstream.order.lanes import Layout
from shardstream.order.selections import restore
from shardstream.stages.base import Answers, Epoch, Request, Stage
from shardstream.stages.ordering import Part


class Indexed(Stage):
    manifest: Manifest

    @property
    def files(self) -> str:
        count = self.manifest.file_count
        one = count == 1
        return repr(os.path.basename(self.manifest.file_path(0))) if one else f"{count:,} files"

    @cached_property
    def weight(self) -> float | None:
        return self.manifest.nbytes / max(self.manifest.records, 1)


class Corpus(Indexed):
    reader: Reader

    @property
    def call(self) -> str:
        return f"open({self.files})"

    @property
    def settings(self) -> tuple[Any, ...]:
        return "corpus", self.manifest.digest

    @cached_property
    def length(self) -> int | None:
        return self.manifest.records

    @cached_property
    def spec(self) -> Spec | None:
        """Files with no records may tell nothing of their fields."""
        return self.reader.spec if self.length or self.manifest.spec else None

    @cached_property
    def layout(self) -> Layout | None:
        runs = self.manifest.runs
        return Layout(runs, self.manifest.nbytes).moved(runs)

    def narrowed(self, names: Collection[Any]) -> Stage:
        if not (isinstance(self.spec, dict) and set(names) < set(self.spec)):
            return self
        return Corpus(self.manifest, self.reader.narrowed(list(names)))

    def finish(self, request: Request, answers: Answers) -> Block:
        return self.reader.read(request.positions, request.destination)

    def locate(self, position: int, epoch: Epoch) -> str:
        path, record = self.reader.locate(position)
        return f"record {record} of {path}"


def opened(manifest: Manifest, reader: Reader) -> Stage:
    """The corpus or, for a split's manifest, its part."""
    try:
        selections = restore(manifest.records, manifest.selection, manifest.members)
    except ValueError as error:
        raise BadFileError(f"{manifest.path} is damaged: {error}. Split again.") from error
    stage: Stage = Corpus(manifest, reader)
    for selection in selections:
        stage = Part(stage, selection)
    return stage


class FileChunks(Indexed):
    size: int

    @property
    def call(self) -> str:
        return f"chunks({self.files}, {self.size})"

    @property
    def settings(self) -> tuple[Any, ...]:
        return "chunks", self.manifest.digest, self.size

    @cached_property
    def _firsts(self) -> Indices:
        """The number of each file's first chunk."""
        return offsets_of(-(-np.diff(self.manifest.file_starts) // self.size))

    @cached_property
    def length(self) -> int | None:
        return int(self._firsts[-1])

    @cached_property
    def spec(self) -> Spec | None:
        number = Field(np.dtype(np.int64))
        return {"path": Field(str), "index": number, "start": number, "stop": number}

    @cached_property
    def weight(self) -> float | None:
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
        chunk = self.finish(Request(self, np.array([position]), epoch), []).elements()[0]
        return f"chunk {chunk['index']} of {chunk['path']}"
