"""Loading into the shared cache the shards that cannot be mapped in place.

Those are the shards of remote, compressed or transcoded files, and of "packed" formats such as
Parquet, which compress their own contents. Each is loaded once, for all processes.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from itertools import pairwise
from threading import Event
from typing import Any
from weakref import WeakKeyDictionary

from shardstream._locks import KeyedLocks, RLock
from shardstream.blocks.spec import Spec
from shardstream.errors import BadFileError, ShardstreamWarning, StaleManifestError
from shardstream.formats.columnar import ColumnarFormat, Part
from shardstream.formats.interface import SHARD_BYTES, Section, TableFormat
from shardstream.manifest.entries import Shard
from shardstream.manifest.manifest import StoredManifest
from shardstream.reading.checked_parts import CheckedReader, read_parts
from shardstream.reading.data_file import DataFile
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.decoded_reader import DecodedReader
from shardstream.storage.filesystem import stale
from shardstream.storage.raw_reader import RangeReader, as_file

_UNPACKED_VERSION = 5
"""Raise it when a format unpacks to other bytes, since a cache outlives an upgrade."""
_MAX_DECODERS = 192
_MAX_KEEP_BYTES = 1 << 30
_SLOW_BYTES = 8 * SHARD_BYTES


class ShardLoader:
    """Downloads, decompresses or unpacks shards into the cache, checking them on the way.

    Threads may share a loader, if only one works on a run at a time. `spec` names the fields that a
    packed format unpacks. A remote file's shard that was last requested before the time `since` is
    used only once the file is known to be unchanged.
    """

    def __init__(self, manifest: StoredManifest, spec: Spec, since: int) -> None:
        self.stopped = Event()
        self._manifest = manifest
        self._spec = spec
        self._since = since
        self._fields_key = repr((_UNPACKED_VERSION, manifest.format, spec))
        self._packed: WeakKeyDictionary[DataFile, bool] = WeakKeyDictionary()
        self._decoders: dict[Any, DecodedReader] = {}
        self._locks = KeyedLocks(RLock)
        self._warned = self._has_entered = False

    @cached_property
    def cache(self) -> Cache:
        return Cache.configured()

    def uses_cache(self, source: DataFile) -> bool:
        """Whether the file's shards are read from the cache, rather than mapped in place."""
        return self._is_packed(source) or source.remote or bool(source.layers)

    def key(self, source: DataFile, shard: Shard) -> str:
        """The shard's name in the cache."""
        fields = self._fields_key if self._is_packed(source) else None
        return hashed_name(source.version, shard[:4], fields)

    def is_cached(self, source: DataFile, key: str, may_request: bool = True) -> bool:
        """Whether the cache has a usable copy of a shard. If so, it is marked as recently used.

        Without `may_request`, a copy that could only be confirmed by a remote request counts as
        missing.
        """
        when = self.cache.last_request(key)
        if when is None:
            return False
        if source.remote and when < self._since and not (may_request and source.is_indexed_version):
            return False
        self.cache.touch(key)
        return True

    def run_lock(self, source: DataFile, shard: Shard) -> AbstractContextManager[Any]:
        """A compressed run's lock. Without it, each thread would decode the run from its start."""
        if not source.layers:
            return nullcontext()
        return self._locks.get("run", (source.number, shard.entry_stored))

    def keep_bytes(self, shards: list[int]) -> int:
        """How many bytes before a shard are worth caching too, while `shards` are being read."""
        files = len(set(self._manifest.files_of(shards).tolist()))
        return min(self.cache.limit // 2, _MAX_KEEP_BYTES) // max(files, 1)

    def load(self, source: DataFile, number: int, keep_bytes: int, needed: int = 0) -> memoryview:
        """Puts shard `number` into the cache, and returns its bytes there.

        Earlier shards that are decoded on the way are cached too, up to `keep_bytes` before it.
        `needed` is the stored offset up to which the file will soon be wanted, so it can be read
        ahead.
        """
        shard = source.shard(number)
        try:
            if self._is_packed(source):
                return self.cache.put(self.key(source, shard), self._unpack(source, shard))
            if source.layers:
                return self._decode(source, number, shard, keep_bytes, needed)
            return self._put(source, shard, [source.stored().read(shard.start, shard.stop)])
        except BadFileError as error:
            raise stale(source.path, "has changed or been damaged", not source.touched) from error

    def _is_packed(self, source: DataFile) -> bool:
        """Whether the file's shards must be unpacked. A columnar format decides file by file."""
        format = self._manifest.format
        if not isinstance(format, ColumnarFormat):
            return isinstance(format, TableFormat) and format.packed
        if source not in self._packed:
            self._packed[source] = format.is_packed(source.context, self._spec)
        return self._packed[source]

    def _put(self, source: DataFile, shard: Shard, parts: Iterable[memoryview]) -> memoryview:
        return self.cache.put(self.key(source, shard), parts, partial(source.check_checksum, shard))

    def _unpack(self, source: DataFile, shard: Shard) -> Iterator[memoryview]:
        """The bytes to cache for a shard of a packed format, which hold only the wanted fields."""
        format = self._manifest.format
        assert isinstance(format, TableFormat)
        trusted = not (source.remote or source.touched or source.layers)
        data = source.stored() if trusted else self._checked(source, shard)
        arguments = as_file(data, source.plain_size), Section(*shard[:3]), self._spec
        if isinstance(format, ColumnarFormat):
            yield from format.unpack(*arguments, source.context)
        else:
            yield from format.unpack(*arguments)
        if source.changed():
            raise stale(source.path, "has changed")

    def _checked(self, source: DataFile, shard: Shard) -> CheckedReader:
        """Reads and checks what unpacking a shard takes: the wanted columns, or else all of it."""
        format, plain = self._manifest.format, source.plain()
        footer = parts = None
        if isinstance(format, ColumnarFormat) and (part := format.footer_part(source.context)):
            footer = part.ranges[0][0], partial(self._footer, source, plain, part)
        reader = CheckedReader(source, shard, plain, footer)
        if isinstance(format, ColumnarFormat) and source.remote and not source.layers:
            file = as_file(reader, source.plain_size)
            parts = format.column_parts(file, Section(*shard[:3]), self._spec, source.context)
        if parts is None:
            reader.load_shard()
        else:
            reader.load_parts(parts)
        return reader

    def _footer(self, source: DataFile, plain: RangeReader, part: Part) -> memoryview:
        """A file's footer, checked. The cache keeps a remote one for the file's other shards."""
        if not source.remote or len(self._manifest.shards_of(source.number)) == 1:
            return read_parts(source, plain, [part]).popitem()[1]
        key = hashed_name(source.version, part)
        with self._locks.get("footer", source.number):
            self.cache.touch(key)
            return self.cache.get(key) or self.cache.put(
                key, read_parts(source, plain, [part]).values()
            )

    def _decode(
        self, source: DataFile, number: int, shard: Shard, keep_bytes: int, needed: int
    ) -> memoryview:
        """Decompresses a shard into the cache: from a seek point, or else from its entry point."""
        decode = partial(self._decode_from, source, number, shard, keep_bytes, needed)
        if (seek_shard := source.seek_shard(number)) is None:
            return decode(None)
        with suppress(BadFileError, StaleManifestError):
            return decode(seek_shard)
        data = decode(None)  # If the fault is the file's, this raises it.
        self._warn_once(
            f"A seek point of {source.path} does not work, so the file is decoded from further "
            "back. The records are right. `shardstream index --rescan` makes the points again."
        )
        return data

    def _decode_from(
        self,
        source: DataFile,
        number: int,
        shard: Shard,
        keep_bytes: int,
        needed: int,
        seek_shard: int | None,
    ) -> memoryview:
        """Decompresses a shard with its stretch's last decoder, unless a new one starts nearer."""
        # A decoder is taken out of `_decoders` while it runs, so a failed one is never reused.
        decoder = self._decoders.pop(self._stretch(source, number), None)
        stored = decoder.stored if decoder else source.stored()
        stored.needed = max(shard.stored_stop, needed)
        nearest = shard.entry_plain if seek_shard is None else source.shard(seek_shard).start
        if decoder is None or not nearest <= decoder.start <= shard.start:
            decoder = source.decoder(stored, shard, seek_shard)
            far = shard.start - nearest > max(keep_bytes, _SLOW_BYTES)
            if far and source.seek_shard(number) is None:
                self._warn_of_slow_seek(source)
            if seek_shard is not None and not self._has_entered:
                # This may be a resumed job or a look at one record, which need nothing earlier.
                self._has_entered, keep_bytes = True, 0
        shards = self._manifest.shards_of(source.number)
        # The shards before this one must be decoded in any case. The nearest are cached too,
        # because they may be asked for next.
        first = max(decoder.start, shard.start - keep_bytes)
        on_the_way = [shard]
        for earlier in range(number - 1, shards.start - 1, -1):
            if (other := source.shard(earlier)).start < first:
                break
            on_the_way.append(other)
        for other, following in pairwise(reversed(on_the_way)):
            if other.records and not self.is_cached(source, self.key(source, other)):
                self._decode_shard(decoder, source, other, following)
        after = source.shard(number + 1) if number + 1 in shards else None
        data = self._decode_shard(decoder, source, shard, after)
        if after and after.entry_stored == shard.entry_stored:
            decoder.forget(after.start)
            # One that a seek point can replace is worth its memory only if it is needed next.
            replaceable = source.seek_shard(number + 1) is not None
            if not (replaceable and self.is_cached(source, self.key(source, after))):
                self._decoders[self._stretch(source, number + 1)] = decoder
            for oldest in list(self._decoders)[:-_MAX_DECODERS]:
                self._decoders.pop(oldest, None)
        return data

    def _stretch(self, source: DataFile, number: int) -> tuple[Any, ...]:
        return source.number, source.version, int(self._manifest.stretches_of(number))

    def _decode_shard(
        self, decoder: DecodedReader, source: DataFile, shard: Shard, after: Shard | None
    ) -> memoryview:
        """Advances `decoder` to a shard, and caches it. The next shard, `after`, may overlap it."""
        for position in range(decoder.start, shard.start + 1, SHARD_BYTES):
            if self.stopped.is_set():
                raise InterruptedError
            decoder.read(position, position)
        keep_from = after.start if after else shard.stop
        return self._put(source, shard, decoder.read_in_parts(shard.start, shard.stop, keep_from))

    def _warn_of_slow_seek(self, source: DataFile) -> None:
        self._warn_once(
            f"{source.path} can only be decoded from its start, so going back in it, or resuming "
            "there, is slow. `shardstream index --rescan` gives most gzip and zstd files seek "
            "points, and `shardstream convert` rewrites any corpus so that it can be entered "
            "anywhere. If an epoch was being read straight through, the cache is too small for "
            "it: raise SHARDSTREAM_CACHE_SIZE."
        )

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(message, ShardstreamWarning, stacklevel=1)
