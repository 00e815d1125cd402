"""Reading records by position, as a block. A record that is returned is the one indexed."""

import copy
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from shardstream.blocks.columns import Block, Dense, Indices, Objects, Struct
from shardstream.blocks.concatenate import join
from shardstream.blocks.destination import ANYWHERE, Destination
from shardstream.blocks.spec import Field, Spec
from shardstream.errors import ElementError, ShardstreamError, UnknownFieldError, UsageError
from shardstream.formats.indexed import IndexedFormat
from shardstream.formats.interface import SHARD_BYTES, RecordFormat
from shardstream.manifest.container import MALFORMED
from shardstream.manifest.manifest import StoredManifest
from shardstream.reading.casting import CastError, as_struct, column
from shardstream.reading.decoding import copy_bytes, decode, distinct
from shardstream.reading.open_shards import MAX_MAPPINGS, MappedShard, OpenShards
from shardstream.reading.partition_fields import (
    fill_objects,
    fills_objects,
    partition_fields,
    values_block,
    with_partitions,
)
from shardstream.reading.projection import ORIGIN, Projection, assumed_spec, project
from shardstream.reading.shard_loader import ShardLoader
from shardstream.reading.whole_files import has_many_small_files, read_whole_files
from shardstream.storage import address_space

if TYPE_CHECKING:
    from shardstream.reading.fetcher import Fetcher

T = TypeVar("T")
_ShardUser = Callable[[Indices, Indices, Indices, list[MappedShard]], T]
"""A function of `positions`, `shards`, `which` and `mapped`, which `decoding.py` explains."""


class Reader:
    """Reads the records of one corpus by position. Threads may share it, and it can be pickled.

    `fields`, `defaults` and `origin` are the arguments of `ss.open`, and `spec` describes the
    result.
    """

    def __init__(
        self,
        manifest: StoredManifest,
        *,
        fields: Any = None,
        defaults: Mapping[str, Any] | None = None,
        origin: bool = False,
    ) -> None:
        """Checks the arguments against the corpus's spec. No data file is opened until a read."""
        self.manifest = manifest
        self._partitions = partition_fields(manifest)
        self._fills_objects = fills_objects(manifest)
        found = with_partitions(manifest.spec, self._partitions)
        if not manifest.format.surveyed:
            found = assumed_spec(fields, defaults or {})
        try:
            self.projection: Projection = project(found, fields, defaults or {}, origin)
        except UsageError:
            if manifest.records:
                raise
            # An empty corpus has no record that could disagree with `fields` or `defaults`.
            self.projection = project(found, None, {})
        self._origin = origin
        self._since = time.time_ns()
        self.spec = self.projection.spec
        if origin:
            named = self.spec if isinstance(self.spec, dict) else {"value": self.spec}
            self.spec = {**named, **ORIGIN}

    def __getstate__(self) -> dict[str, Any]:
        cached = ("_open_shards", "_partition_columns")
        return {key: value for key, value in vars(self).copy().items() if key not in cached}

    @property
    def partitioned(self) -> bool:
        """Whether a field that is read comes from the names of folders."""
        return self._fills_objects or self._stored is not self.projection.decoded

    @property
    def needs_fetching(self) -> bool:
        """Whether some shards are read through the cache, so that a `Fetcher` would help."""
        return self.manifest.packed or self.manifest.layered or self.manifest.remote

    def fetcher(self, threads: int) -> "Fetcher":
        """A new `Fetcher` for this reader's copies too (for Parquet, those of the same fields)."""
        from shardstream.reading.fetcher import Fetcher

        if self.manifest.remote and self.manifest.file_count:  # Workers then read what we read.
            path = self.manifest.file_path(0)
            self.manifest.storage[path].pin(path)
        return Fetcher(self.manifest, self._new_loader(), threads)

    def with_fields(self, names: Iterable[Any]) -> "Reader":
        """A reader of these top-level fields alone, in this order."""
        known = self.spec if isinstance(self.spec, dict) else {}
        narrow = copy.copy(self)
        narrow.spec = {}
        for name in names:
            if name not in known:
                raise UnknownFieldError.among(name, known)
            narrow.spec[name] = known[name]
        narrow.projection = self.projection.with_fields(narrow.spec)
        return narrow

    def locate(self, position: int) -> tuple[str, int]:
        """The path of a position's file, and the record's number in it, for error messages."""
        files, records = self.manifest.origins(np.array([position]))
        return self.manifest.file_path(int(files[0])), int(records[0])

    def read(self, positions: Indices, destination: Destination = ANYWHERE) -> Block:
        """The records at `positions`, in that order.

        `destination` says where the decoder may write its output, and which fields it may pad. A
        field that still has to be cast or filled is left unpadded.
        """
        positions = np.asarray(positions, np.int64)
        stored = self._stored
        kept = {
            path: to for path, to in destination.pad_targets.items() if self.projection.keeps(path)
        }

        def decode_part(part: Indices, *shards: Any) -> Block:
            # Parts are joined afterwards, so only a whole read can go straight to its destination.
            target = (
                destination._replace(pad_targets=kept) if len(part) == len(positions) else ANYWHERE
            )
            return decode(self.manifest, stored, target, part, *shards)

        def by_mapping(part: Indices) -> Block:
            most = address_space.most_mappings(SHARD_BYTES)
            if len(part) <= most or len(distinct(self.manifest.shards_at(part))[0]) <= most:
                return join(self._with_shards(part, decode_part))
            order = np.argsort(part)  # The shards cannot all stay mapped, so each is visited once.
            return join(self._with_shards(part[order], decode_part)).take(np.argsort(order))

        if len(positions) and has_many_small_files(self.manifest):
            target = destination._replace(pad_targets=kept)
            block = read_whole_files(self.manifest, positions, stored, target, by_mapping)
        else:
            block = by_mapping(positions)
        if self.partitioned:
            block = self._with_partitions(block, positions)
        try:
            block = self.projection.apply(block)
        except CastError as error:
            path, record = self.locate(positions[error.index])
            raise ElementError(f"{path}: record {record}: {error}") from None
        return self._with_origin(block, positions) if self._origin else block

    def raw(self, positions: Indices) -> list[bytes]:
        """Each record's bytes, with its framing or line end and any blank lines after it."""
        if not isinstance(self.manifest.format, RecordFormat | IndexedFormat):
            raise UsageError(f"A {self.manifest.format.name} record has no bytes of its own.")
        positions = np.asarray(positions, np.int64)
        parts = self._with_shards(positions, partial(copy_bytes, self.manifest))
        return [record for part in parts for record in part]

    @cached_property
    def _open_shards(self) -> OpenShards:
        return OpenShards(self.manifest, self._new_loader())

    def _new_loader(self) -> ShardLoader:
        return ShardLoader(self.manifest, self._stored, self._since)

    @property
    def _stored(self) -> Spec:
        """The fields that are decoded from the files, and not taken from their folders' names."""
        decoded = self.projection.decoded
        if isinstance(decoded, dict) and self._fills_objects:  # A record need not have them.
            optional = decoded.keys() & self.manifest.partition_values.keys()
            return decoded | dict.fromkeys(optional, Field(object, nullable=True))
        if not isinstance(decoded, dict) or decoded.keys().isdisjoint(self._partitions):
            return decoded
        return {name: spec for name, spec in decoded.items() if name not in self._partitions}

    @cached_property
    def _partition_columns(self) -> dict[str, tuple[Block, Indices]]:
        """Each partition field's distinct values, and the index among them of each file's."""
        values, codes = self.manifest.partition_values, self.manifest.partition_codes
        if self._fills_objects:
            return {name: (Objects(its), codes(name)) for name, its in values.items()}
        fields = self._partitions.items()
        return {name: (values_block(values[name], field), codes(name)) for name, field in fields}

    def _with_partitions(self, block: Block, positions: Indices) -> Block:
        """Adds the partition fields that are wanted to a decoded block."""
        decoded, (files, _) = self.projection.decoded, self.manifest.origins(positions)
        added = {
            name: values.take(codes[files])
            for name, (values, codes) in self._partition_columns.items()
            if not isinstance(decoded, dict) or name in decoded
        }
        if self._fills_objects:
            return fill_objects(block, added, decoded)
        assert isinstance(decoded, dict)
        return Struct(as_struct(block, list(decoded)).fields | added, len(positions))

    def _with_shards(self, positions: Indices, use: _ShardUser[T]) -> list[T]:
        """Maps the shards of `positions`, and calls `use` on them.

        There is one result, unless the shards are too many to map at once. If a file changes during
        the call, its shards are mapped and checked again, and the call is repeated.
        """
        shards = self.manifest.shards_at(positions)
        numbers, which = distinct(shards)
        if len(numbers) > min(MAX_MAPPINGS, address_space.most_mappings(SHARD_BYTES)):
            parts = np.array_split(positions, max(-(-len(positions) // MAX_MAPPINGS), 2))
            return [result for part in parts for result in self._with_shards(part, use)]
        # Records that seldom share a shard may be scattered over more than memory will hold.
        bulk = len(numbers) <= min(len(positions) // 2, 1024)
        while True:
            mapped = self._open_shards.get(numbers, bulk)
            try:
                result = use(positions, shards, which, mapped)
            except MALFORMED as error:
                self._diagnose(error, use, positions, mapped)
                raise
            changed = [source for source in {one.source for one in mapped} if source.changed()]
            if not changed:
                return [result]
            self._open_shards.release(changed)

    def _diagnose(
        self, error: Exception, use: _ShardUser[Any], positions: Indices, mapped: list[MappedShard]
    ) -> None:
        """Raises a better error than `error`, if a changed file or one record is its cause.

        The record is found by halving `positions`. The manifest is never reported as the cause,
        because what was read of it has agreed with its checksums.
        """
        for one in mapped:
            if one.key is None:  # Its file may have changed and kept its size and time.
                one.source.check(one.shard, one.data)
        if isinstance(error, ShardstreamError):
            return
        by_number = dict(zip(distinct(self.manifest.shards_at(positions))[0], mapped, strict=True))

        def fails(part: Indices) -> bool:
            numbers, which = distinct(shards := self.manifest.shards_at(part))
            try:
                use(part, shards, which, [by_number[number] for number in numbers])
            except MALFORMED:
                return True
            return False

        while len(positions) > 1:
            failing = next(filter(fails, np.split(positions, [len(positions) // 2])), None)
            if failing is None:
                return
            positions = failing
        if len(positions):
            path, record = self.locate(int(positions[0]))
            raise ElementError(
                f"{path}: record {record} cannot be decoded, though its bytes are those that were "
                f"indexed: {type(error).__name__}: {error}"
            ) from error

    def _with_origin(self, block: Block, positions: Indices) -> Block:
        """Adds the columns `__file__` and `__record__` to a block."""
        assert isinstance(self.spec, dict)
        files, records = self.manifest.origins(positions)
        numbers, which = distinct(files)
        paths = column(list(map(self.manifest.file_path, numbers)), Field(str))
        columns = (
            block.fields if isinstance(block, Struct) and block.kind is dict else {"value": block}
        )
        columns = {**columns, "__file__": paths.take(which), "__record__": Dense(records, True)}
        return Struct({name: columns[name] for name in self.spec}, len(positions))
