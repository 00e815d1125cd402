"""Positions to a block. A record that is given out is the record that was indexed."""

import copy
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from shardstream import _core
from shardstream.blocks.columns import Allocate, Block, Dense, Indices, Struct, as_bytes, row_bytes
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.joining import join, scatter
from shardstream.blocks.spec import Field
from shardstream.errors import (
    BadFileError,
    ElementError,
    UnknownFieldError,
    UsageError,
)
from shardstream.formats.base import Part, RecordFormat, Records, Section, TableFormat
from shardstream.manifest.container import MALFORMED
from shardstream.manifest.fields import ORIGIN, Plan, plan
from shardstream.manifest.fitting import Misfit, column
from shardstream.manifest.held import MAX_MAPPINGS, Held, Holder
from shardstream.manifest.manifest import Manifest, distinct
from shardstream.manifest.shards import Supply
from shardstream.storage.counters import counters

if TYPE_CHECKING:
    from shardstream.manifest.fetcher import Fetcher

T = TypeVar("T")


class Reader:
    def __init__(
        self,
        manifest: Manifest,
        *,
        fields: Any = None,
        defaults: Mapping[str, Any] | None = None,
        origin: bool = False,
    ) -> None:
        self.manifest = manifest
        try:
            self._plan: Plan = plan(manifest.spec, fields, defaults or {}, origin)
        except UsageError:
            if manifest.records:
                raise
            self._plan = plan(manifest.spec, None, {})  # No record is at odds with what was asked.
        self._origin = origin
        self._since = time.time_ns()
        self.spec = self._plan.spec
        if origin:
            named = self.spec if isinstance(self.spec, dict) else {"value": self.spec}
            self.spec = {**named, **ORIGIN}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_holder"}

    @property
    def needs_fetching(self) -> bool:
        format = self.manifest.format
        packed = isinstance(format, TableFormat) and format.packed
        return packed or self.manifest.layered or self.manifest.remote

    def fetcher(self, threads: int) -> "Fetcher":
        """Its shards serve this reader and its copies. Parquet's serve the same fields only."""
        from shardstream.manifest.fetcher import Fetcher

        return Fetcher(self.manifest, self._supply(), threads)

    def narrowed(self, names: Iterable[Any]) -> "Reader":
        """A reader of these top-level fields alone, in this order."""
        known = self.spec if isinstance(self.spec, dict) else {}
        narrow = copy.copy(self)
        narrow.spec = {}
        for name in names:
            if name not in known:
                raise UnknownFieldError.among(name, known)
            narrow.spec[name] = known[name]
        narrow._plan = self._plan.narrowed(narrow.spec)
        return narrow

    def locate(self, position: int) -> tuple[str, int]:
        files, records = self.manifest.origins(np.array([position]))
        return self.manifest.file_path(int(files[0])), int(records[0])

    def read(self, positions: Indices, destination: Destination = ANYWHERE) -> Block:
        positions = np.asarray(positions, np.int64)
        rooms = {path: room for path, room in destination.rooms.items() if self._plan.keeps(path)}

        def decode(visit: _Visit) -> Block:
            whole = len(visit.positions) == len(positions)
            return self._decode(visit, destination._replace(rooms=rooms) if whole else ANYWHERE)

        block = join(self._visit(positions, decode))
        try:
            block = self._plan.apply(block)
        except Misfit as misfit:
            path, record = self.locate(positions[misfit.index])
            raise ElementError(f"{path}: record {record}: {misfit}") from None
        return self._with_origin(block, positions) if self._origin else block

    def raw(self, positions: Indices) -> list[bytes]:
        """Each record's bytes, with its framing or line end and any blank lines after it."""
        if not isinstance(self.manifest.format, RecordFormat):
            raise UsageError(f"A {self.manifest.format.name} record has no bytes of its own.")
        parts = self._visit(np.asarray(positions, np.int64), self._copy)
        return [record for part in parts for record in part]

    @cached_property
    def _holder(self) -> Holder:
        return Holder(self.manifest, self._supply())

    def _supply(self) -> Supply:
        return Supply(self.manifest, self._plan.decoded, self._since)

    def _visit(self, positions: Indices, use: Callable[["_Visit"], T]) -> list[T]:
        """Maps the shards of `positions`, and uses them while their files stay as they are."""
        manifest = self.manifest
        shards = manifest.shards_at(positions)
        numbers, which = distinct(shards)
        if len(numbers) > MAX_MAPPINGS:
            parts = np.array_split(positions, -(-len(positions) // MAX_MAPPINGS))
            return [result for part in parts for result in self._visit(part, use)]
        # Records that seldom share a shard may be scattered over more than memory will hold.
        bulk = len(numbers) <= min(len(positions) // 2, 1024)
        while True:
            held = self._holder.hold(numbers, bulk)
            try:
                result = use(_Visit(manifest, positions, shards, which, held))
            except MALFORMED as error:
                raise self._diagnose(held, error) from error
            changed = [source for source in {shard.source for shard in held} if source.changed()]
            if not changed:
                return [result]
            self._holder.release(changed)

    def _diagnose(self, held: list[Held], error: Exception) -> BadFileError:
        """A decoder has refused bytes. Their file may have changed and kept its size and time."""
        for shard in held:
            if shard.key is None:
                shard.source.check(shard.shard, shard.data)
        return BadFileError(
            f"The manifest {self.manifest.path} does not describe its files: {error}. Delete it, "
            "and index the corpus again."
        )

    def _decode(self, visit: "_Visit", destination: Destination) -> Block:
        format, spec = self.manifest.format, self._plan.decoded
        if not visit.held:
            return column([], spec)
        if isinstance(format, RecordFormat):
            return format.decode(visit.records(), spec, destination)
        assert isinstance(format, TableFormat)
        rows = visit.positions - self.manifest.shard_starts[visit.shards]
        sources = {held.source for held in visit.held}
        stride, *others = {format.stride(source.context, spec) for source in sources}
        if stride and not others:
            return visit.copied(rows * stride, spec, destination.allocate)
        order = visit.which.argsort(kind="stable")
        bounds = visit.which[order].searchsorted(np.arange(len(visit.held) + 1)).tolist()
        rows, blocks = rows[order], []
        for held, (start, stop) in zip(visit.held, pairwise(bounds), strict=True):
            part = Part(held.data, Section(*held.shard[:3]), held.source.context, held.source.path)
            blocks.append(format.decode(part, rows[start:stop], spec))
            counters.read += len(held.data) * (stop - start) // held.shard.records
        return scatter(blocks, [order])

    def _copy(self, visit: "_Visit") -> list[bytes]:
        buffers, _, which, starts, stops = visit.records()
        for index, held in enumerate(visit.held if self.manifest.bad_records else ()):
            if skipped := self.manifest.skipped_in(held.source.number):
                ends = np.array([*(bad.offset for bad in skipped), held.shard.stop])
                ends = np.sort(ends) - held.shard.start
                here = which == index
                stops[here] = np.minimum(stops[here], ends[ends.searchsorted(starts[here])])
        spans = zip(which.tolist(), starts.tolist(), stops.tolist(), strict=True)
        return [bytes(buffers[index][start:stop]) for index, start, stop in spans]

    def _with_origin(self, block: Block, positions: Indices) -> Block:
        assert isinstance(self.spec, dict)
        files, records = self.manifest.origins(positions)
        numbers, which = distinct(files)
        paths = column(list(map(self.manifest.file_path, numbers)), Field(str))
        columns = (
            block.fields if isinstance(block, Struct) and block.kind is dict else {"value": block}
        )
        columns = {**columns, "__file__": paths.take(which), "__record__": Dense(records, True)}
        return Struct({name: columns[name] for name in self.spec}, len(positions))


class _Visit(NamedTuple):
    manifest: Manifest
    positions: Indices
    shards: Indices
    which: Indices
    """Each position's place in `held`."""
    held: list[Held]

    def records(self) -> Records:
        offsets, following = self.manifest.offsets.unchecked, self.positions + 1
        buffers = [shard.data for shard in self.held]
        starts = offsets.take(self.positions).astype(np.int64)
        stops = offsets.take(following).astype(np.int64)
        last = np.flatnonzero(following == self.manifest.shard_starts.take(self.shards + 1))
        if len(last):
            stops[last] = [len(buffers[index]) for index in self.which[last].tolist()]
        counters.read += int(stops.sum() - starts.sum())
        contexts = [shard.source.context for shard in self.held]
        return Records(buffers, contexts, self.which, starts, stops)

    def copied(self, starts: Indices, spec: Any, allocate: Allocate) -> Block:
        """The arrays of `spec` that begin at these bytes of their shards."""
        out = allocate((len(starts), *spec.shape), spec.dtype)
        buffers = tuple(shard.data for shard in self.held)
        _core.collect(buffers, self.which, starts, starts + row_bytes(out), as_bytes(out))
        counters.read += out.nbytes
        return Dense(out)
