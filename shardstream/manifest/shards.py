"""A shard's plain bytes: mapped in place, or made once into the shared cache and mapped there.

Bytes are given out only if their file has the size and time that were indexed, or if they have the
checksum that was indexed.
"""

import mmap
import os
import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import pairwise
from threading import Event
from typing import Any

from shardstream import _core
from shardstream.blocks.spec import Spec
from shardstream.errors import BadFileError, MissingFileError, ShardstreamWarning
from shardstream.formats.base import SHARD_BYTES, Context, Section, TableFormat
from shardstream.manifest.manifest import Manifest
from shardstream.manifest.model import Shard
from shardstream.storage.cache import Cache, hashed_name
from shardstream.storage.compression import EntryPoint
from shardstream.storage.files import unreadable
from shardstream.storage.plain import Forward
from shardstream.storage.store import is_url, stale
from shardstream.storage.stored import Stored, as_file

_MAX_DECODERS = 192
_MAX_REACH = 1 << 30
_SLOW_BYTES = 8 * SHARD_BYTES


class Source:
    """One file of a manifest, as it was when this was made."""

    def __init__(self, manifest: Manifest, number: int) -> None:
        self.number = number
        self.file, compression, self.plain_size = manifest.file(number)
        self.path = self.file.path
        self.layers = manifest.settings.layers(compression)
        self.remote = is_url(self.path)
        self._manifest = manifest
        self._stamp = self._look()
        self.touched = self._stamp != self.file.stamp
        """Whether it has been written or copied, so that only checksums can vouch for it."""
        self.version = (self.path, self.file.size, self._stamp, self.layers[:2])

    @cached_property
    def context(self) -> Context:
        return self._manifest.notes(self.number).context

    @cached_property
    def confirmed(self) -> bool:
        """Whether a remote file is the version that was indexed. It is asked once."""
        try:
            now = self._manifest.storage[self.path].stat(self.path)
        except MissingFileError:
            raise stale(self.path, "has gone") from None
        if now is None or now.size != self.file.size:
            raise stale(self.path, "has changed in size")
        return now.stamp == self.file.stamp

    def changed(self) -> bool:
        return self._look() != self._stamp

    def stored(self) -> Stored:
        return Stored(self._manifest.storage[self.path], self.file)

    def check(self, shard: Shard, data: memoryview) -> memoryview:
        self.vouch(shard, len(data), _core.crc32c(data))
        return data

    def vouch(self, shard: Shard, size: int, checksum: int) -> None:
        if (size, checksum) != (shard.stop - shard.start, shard.checksum):
            raise stale(self.path, "has changed", unnoticed=not self.touched)

    def map(self, shard: Shard) -> _core.Mapping:
        """The file must be plain and local."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size < shard.stop:
                    raise stale(self.path, "has changed in size")
                mapping = _core.Mapping(file.fileno(), shard.start, shard.stop - shard.start, False)
        except OSError as error:
            raise unreadable(self.path, error) from None
        if self.touched:
            prefetch(mapping)
            self.check(shard, memoryview(mapping))
        return mapping

    def _look(self) -> int:
        if self.remote:
            return self.file.stamp
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            raise stale(self.path, "has gone") from None
        except OSError as error:
            raise unreadable(self.path, error) from None
        if status.st_size != self.file.size:
            raise stale(self.path, "has changed in size")
        return status.st_mtime_ns


def prefetch(mapping: _core.Mapping) -> None:
    step = 128 << 10  # One call reads no more than the disk's read-ahead, which may be this small.
    for start in range(0, len(mapping), step):
        mapping.advise(mmap.MADV_WILLNEED, start, min(step, len(mapping) - start))


class Supply:
    """Brings shards into the cache. Threads may share it, if each works on a run of its own.

    `since` is the time before which a cached shard says nothing of a remote file.
    """

    def __init__(self, manifest: Manifest, spec: Spec, since: int) -> None:
        self.stopped = Event()
        self._manifest = manifest
        self._spec = spec
        self._since = since
        self._packed = isinstance(manifest.format, TableFormat) and manifest.format.packed
        self._form = repr((manifest.format, spec)) if self._packed else None
        self._decoders: dict[Any, Forward] = {}
        self._warned = False

    @cached_property
    def cache(self) -> Cache:
        return Cache.configured()

    def needed_for(self, source: Source) -> bool:
        return self._packed or source.remote or bool(source.layers)

    def key(self, source: Source, shard: Shard) -> str:
        return hashed_name(source.version, shard[:4], self._form)

    def has(self, source: Source, key: str, ask: bool = True) -> bool:
        """Whether the shard is cached, where it then stays longest. `ask` allows a request."""
        when = self.cache.last_request(key)
        if when is None or (
            source.remote and when < self._since and not (ask and source.confirmed)
        ):
            return False
        self.cache.touch(key)
        return True

    def reach(self, files: int) -> int:
        """How many bytes before a shard are worth keeping, when so many files are being read."""
        return min(self.cache.limit // 2, _MAX_REACH) // files

    def make(self, source: Source, number: int, reach: int, needed: int = 0) -> memoryview:
        """Caches a shard. `needed` is how far the stored bytes will soon be wanted."""
        shard = self._manifest.shard(number, source.plain_size)
        try:
            if self._packed:
                return self.cache.put(self.key(source, shard), self._unpack(source, shard))
            if source.layers:
                return self._decode(source, number, shard, reach, needed)
            return self._put(source, shard, [source.stored().read(shard.start, shard.stop)])
        except BadFileError as error:
            raise stale(source.path, "has changed or been damaged", not source.touched) from error

    def _put(self, source: Source, shard: Shard, parts: Iterable[memoryview]) -> memoryview:
        return self.cache.put(self.key(source, shard), parts, partial(source.vouch, shard))

    def _unpack(self, source: Source, shard: Shard) -> Iterator[memoryview]:
        format = self._manifest.format
        assert isinstance(format, TableFormat)
        stored = source.stored()
        plain = Forward(stored, source.layers) if source.layers else stored
        section = None
        if source.remote or source.touched or source.layers:
            section = source.check(shard, plain.read(shard.start, shard.stop))
        file = as_file(
            _Overlay(plain, shard.start, section) if section else plain, source.plain_size
        )
        yield from format.unpack(file, Section(*shard[:3]), self._spec)
        if source.changed():
            raise stale(source.path, "has changed")

    def _decode(
        self, source: Source, number: int, shard: Shard, reach: int, needed: int
    ) -> memoryview:
        # A decoder is out of the table while it runs, so one that fails is never used again.
        run = source.number, source.version, shard.entry_stored
        decoder = self._decoders.pop(run, None)
        if decoder is None or decoder.start > shard.start:
            entry = EntryPoint(shard.entry_stored, shard.entry_plain)
            decoder = Forward(source.stored(), source.layers, entry)
            if shard.start - entry.plain > max(reach, _SLOW_BYTES):
                self._warn(source)
        decoder.stored.needed = max(shard.stored_stop, needed)
        shards = self._manifest.shards_of(source.number)
        # The shards on the way are made in any case. The nearer ones may be asked for next.
        first = max(decoder.start, shard.start - reach)
        way = [shard]
        for earlier in range(number - 1, shards.start - 1, -1):
            if (other := self._manifest.shard(earlier, source.plain_size)).start < first:
                break
            way.append(other)
        for other, following in pairwise(reversed(way)):
            if other.records and not self.has(source, self.key(source, other)):
                self._advance(decoder, source, other, following)
        after = (
            self._manifest.shard(number + 1, source.plain_size) if number + 1 in shards else None
        )
        data = self._advance(decoder, source, shard, after)
        if after and after.entry_stored == shard.entry_stored:
            decoder.forget(after.start)
            self._decoders[run] = decoder
            for oldest in list(self._decoders)[:-_MAX_DECODERS]:
                self._decoders.pop(oldest, None)
        return data

    def _advance(
        self, decoder: Forward, source: Source, shard: Shard, after: Shard | None
    ) -> memoryview:
        """Caches a shard. The one `after` it may overlap it."""
        for position in range(decoder.start, shard.start + 1, SHARD_BYTES):
            if self.stopped.is_set():
                raise InterruptedError
            decoder.read(position, position)
        again = after.start if after else shard.stop
        return self._put(source, shard, decoder.pieces(shard.start, shard.stop, again))

    def _warn(self, source: Source) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{source.path} can only be decoded from its start, so going back in it, or "
                "resuming there, is slow. `shardstream convert` rewrites a corpus so that it can "
                "be entered anywhere. If an epoch was being read straight through, the cache is "
                "too small for it: raise SHARDSTREAM_CACHE_SIZE.",
                ShardstreamWarning,
                stacklevel=1,
            )


class _Overlay:
    """Plain bytes, of which a checked section is at hand."""

    def __init__(self, plain: Forward | Stored, start: int, section: memoryview) -> None:
        self._plain, self._start, self._section = plain, start, section

    def read(self, start: int, stop: int) -> memoryview:
        if 0 <= start - self._start < len(self._section):
            head = self._section[start - self._start : stop - self._start]
            if len(head) == stop - start:
                return head
            return memoryview(b"".join((head, self._plain.read(start + len(head), stop))))
        return self._plain.read(start, stop)
