"""Reading the bytes that a packed shard is unpacked from, each checked against the manifest.

Of a remote file that is stored by column, only the footer and the wanted columns are downloaded.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import pairwise

from shardstream import _core
from shardstream.formats.columnar import Part
from shardstream.manifest.entries import Shard
from shardstream.reading.data_file import DataFile
from shardstream.storage.filesystem import stale
from shardstream.storage.raw_reader import RangeReader

_SPARE_SHARE = 1 / 16
"""To save requests, this share of the wanted bytes may be downloaded besides, from between them."""
_MANY_REQUESTS = 64
_SMALL_GAP_BYTES = 64 << 10
"""A shard that would take many requests is worth any gaps of up to this size."""


class CheckedReader:
    """Reads the `plain` bytes of `source`, from checked copies of a shard or of its parts.

    A read within the shard that no part covers loads the whole shard, so a format that reads more
    than it announced is slower but never wrong. `footer` is the offset of the file's footer, and a
    function that gives it checked. A read may stop short where a copy ends, as a raw file's may.
    """

    def __init__(
        self,
        source: DataFile,
        shard: Shard,
        plain: RangeReader,
        footer: tuple[int, Callable[[], memoryview]] | None = None,
    ) -> None:
        self._source, self._shard, self._plain, self._footer = source, shard, plain, footer
        self._whole: memoryview | None = None
        self._copies: dict[int, memoryview] = {}
        self._starts: list[int] = []

    def load_shard(self) -> memoryview:
        if self._whole is None:
            start, stop = self._shard[:2]
            self._whole = self._source.check(self._shard, self._plain.read(start, stop))
        return self._whole

    def load_parts(self, parts: list[Part]) -> None:
        self._add(read_parts(self._source, self._plain, parts))

    def read(self, start: int, stop: int) -> memoryview:
        """Reads from a part, the footer or the shard. Other bytes are the format's to check."""
        if index := bisect_right(self._starts, start):
            first = self._starts[index - 1]
            if data := self._copies[first][start - first : stop - first]:
                return data
        in_shard = self._shard.start <= start < self._shard.stop
        if self._footer and start >= self._footer[0] and not (in_shard and self._whole):
            (first, load), self._footer = self._footer, None
            self._add({first: load()})
            return self.read(start, stop)
        if in_shard:
            return self.load_shard()[start - self._shard.start : stop - self._shard.start]
        return self._plain.read(start, stop)

    def _add(self, copies: dict[int, memoryview]) -> None:
        self._copies |= copies
        self._starts = sorted(self._copies)


def read_parts(source: DataFile, plain: RangeReader, parts: list[Part]) -> dict[int, memoryview]:
    """The bytes of each range of the parts, by offset. It raises unless they are as indexed."""
    requests = joined_ranges(one for part in parts for one in part.ranges)
    starts, answers = [start for start, _ in requests], [plain.read(*one) for one in requests]
    copies = {}
    for ranges, indexed in parts:
        checksum = 0
        for start, stop in ranges:
            if start < stop:
                index = bisect_right(starts, start) - 1
                copies[start] = answers[index][start - starts[index] : stop - starts[index]]
                checksum = _core.crc32c(copies[start], checksum)
        if checksum != indexed:
            raise stale(source.path, "has changed", unnoticed=not source.touched)
    return copies


def joined_ranges(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Ascending ranges that cover these, and also the smallest gaps if that saves enough."""
    apart: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if apart and start <= apart[-1][1]:
            apart[-1] = apart[-1][0], max(apart[-1][1], stop)
        elif start < stop:
            apart.append((start, stop))
    spare = _SPARE_SHARE * sum(stop - start for start, stop in apart)
    gaps = sorted((after[0] - before[1], after[0]) for before, after in pairwise(apart))
    bridged: set[int] = set()
    for size, end in gaps:
        many = len(apart) - len(bridged) > _MANY_REQUESTS
        if size > spare and not (many and size <= _SMALL_GAP_BYTES):
            break
        spare -= size
        bridged.add(end)
    joined: list[tuple[int, int]] = []
    for start, stop in apart:
        joined.append((joined.pop()[0] if start in bridged else start, stop))
    return joined
