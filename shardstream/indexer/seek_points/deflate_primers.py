"""Proposing seek points in deflate streams (RFC 1951), which gzip and zlib files hold.

A block depends on earlier ones only through the last 32 KiB of output, but may begin at any bit.
The bits that follow cannot be shifted, because stored blocks align themselves to bytes. So a
primer is the window as a stored block, then empty blocks that end at the right bit of a byte, and
then the rest of that byte from the file.

Some fast compressors write a whole member as one block. A point in the middle of it has that
block's header in its primer too.
"""

from typing import NamedTuple

import numpy as np

from shardstream import _core
from shardstream.indexer.seek_points.point_finder import Limits, PointFinder
from shardstream.storage.compression import EntryPoint, GzipDecompressor, SeekPoint
from shardstream.storage.decoded_reader import DecodedReader, Layers
from shardstream.storage.raw_reader import RawReader

_WINDOW = 32 << 10
_CHECK_BYTES = 1 << 16  # No stored block is as long, so a final one cannot pass for another.
_SHARE = 0.009  # Of the file's stored size, that its seek points may take.
_WINDOW_HEADER = b"\x00\x00\x80\xff\x7f"  # A stored block, its size and the size's complement.
_SEARCH_BYTES = 32 << 10
_LONGEST_HEADER = 600
_LONGEST_SYMBOL = 48  # In bits: a length and a distance, with their extra bits.
_LONG_BLOCK = 256 << 10
"""If this many stored bytes hold no start of a block, the member is taken to be one block."""


class _Bits(NamedTuple):
    """A string of bits. The first is the lowest bit of `value`, as deflate has it."""

    value: int = 0
    length: int = 0

    def then(self, *others: tuple[int, int]) -> "_Bits":
        value, length = self
        for more, count in others:
            value, length = value | (more & (1 << count) - 1) << length, length + count
        return _Bits(value, length)


_EMPTY_BLOCK = _Bits().then(
    *[(0, 1), (2, 2)],  # It is not final, and has dynamic codes:
    *[(0, 5), (0, 5), (14, 4)],  # 257 for literals, 1 for distances, and 18 for their lengths.
    *[(symbol in (2, 17), 3) for symbol in range(18)],  # "0" is the length 1, and "1" many zeros.
    *[(0, 1), (1, 1), (127, 7), (1, 1), (106, 7), (0, 1), (0, 1)],  # 1, 255 zeros, 1 and 1.
    (1, 1),  # The end of the block.
)
"""Its length is odd, so fewer than eight of them reach any bit of a byte."""


class GzipProposer(GzipDecompressor):
    """Decompresses a file from its start, and proposes seek points to `finder` on the way.

    The library does not say where blocks begin. So the input is searched for what looks like a
    header, and is fed only up to there. The output has then reached that block's plain offset.
    """

    def __init__(self, stored: RawReader, compression: str, finder: PointFinder) -> None:
        super().__init__(stored, EntryPoint(), compression)
        self._finder, self._is_gzip = finder, compression == "gzip"
        finder.shrink = _without_unused_bytes
        self._drained = False  # Whether the library has put out all that its input so far holds.

    def _next_member(self) -> bool:
        if found := super()._next_member():
            self._finder.begin(Limits(_WINDOW, _CHECK_BYTES, _SHARE))
            self._head = bytes(self._stored.read_ahead(self.position)[: 2 * _LONGEST_HEADER])
            self._last_input = b""
            self._block: int | None = None  # The bit at which the last input was cut, if it was.
            self._searched = 0  # The bytes that were searched since a block was last found.
        return found

    def _read_member(self, size: int) -> bytes:
        data = super()._read_member(size)
        self._drained = len(data) < size
        self._finder.add_output(data, self.position)
        return data

    def _next_input(self) -> memoryview:
        """Proposes points if the last input ended at one, and ends the next one at a block."""
        block, self._block = self._block, None
        if self._finder.ready and self._drained:
            if block is not None:
                self._propose(range(block, block + 1), _Bits())
            elif self._searched >= _LONG_BLOCK and (header := self._first_header()):
                end = 8 * self.position
                self._propose(range(end, end - _LONGEST_SYMBOL, -1), header)
        # Inputs shrink as a point comes due, so that the output does not run far past it.
        stored_until_due = self._finder.bytes_until_due * self.position // (self._plain + 1)
        size = max(min(stored_until_due // 2, self._input_bytes), _SEARCH_BYTES)
        data = self._stored.read_ahead(self.position)
        if self._finder.ready:
            bit = _core.find_deflate_block(data[: size + _LONGEST_HEADER])
            self._searched += size
            if bit is not None:
                self._block, self._searched, size = 8 * self.position + bit, 0, -(-bit // 8)
        self._last_input = (self._last_input + data[:size][-8:])[-8:]
        return data[:size]

    def _propose(self, starts: range, header: _Bits) -> None:
        """Proposes a point at each of these bits of the last input, in a block with `header`."""
        window, position, plain = _WINDOW_HEADER + self._finder.window(), self.position, self._plain
        last, trailer_bytes = self._last_input, 8 if self._is_gzip else 4

        def point(start: int) -> SeekPoint:
            count = 8 * position - start
            bits = header.then((int.from_bytes(last, "little") >> 8 * len(last) - count, count))
            while bits.length % 8:
                bits = _EMPTY_BLOCK.then(bits)
            primer = window + bits.value.to_bytes(bits.length // 8, "little")
            return SeekPoint(position, plain, _WINDOW, trailer_bytes, primer)

        self._finder.propose(position, map(point, starts))

    def _first_header(self) -> _Bits | None:
        """The header of the member's first block, if that has Huffman codes."""
        data = _after_gzip_header(self._head) if self._is_gzip else self._head[2:]
        length = _core.deflate_header_bits(data)
        return _Bits().then((int.from_bytes(data, "little"), length)) if length else None


def _after_gzip_header(head: bytes) -> bytes:
    """What follows the header that `head` begins with, and its optional parts (RFC 1952)."""
    flags, rest = int.from_bytes(head[3:4]), head[10:]
    if flags & 4:
        rest = rest[2 + int.from_bytes(rest[:2], "little") :]
    for name_or_comment in (8, 16):
        if flags & name_or_comment:
            rest = rest.partition(b"\0")[2]
    return rest[flags & 2 :]


_OFFSETS = np.arange(_WINDOW)
_MARKED = [_OFFSETS.astype(np.uint8), (_OFFSETS + 1 + (_OFFSETS >> 8)).astype(np.uint8)]
"""Two windows that differ in every byte, and whose two bytes at an offset tell that offset."""


def _without_unused_bytes(stored: RawReader, point: SeekPoint) -> SeekPoint:
    """The same point with zeros for the window's bytes that are never copied, so it packs well.

    The data is decoded with each of two marked windows. Where the outputs differ, they were copied
    from the window, and they tell from where.
    """

    def with_window(window: bytes) -> SeekPoint:
        rest = point.primer[len(_WINDOW_HEADER) + _WINDOW :]
        return point._replace(primer=_WINDOW_HEADER + window + rest)

    def output(window: bytes) -> memoryview:
        reader = DecodedReader(stored, Layers("gzip"), with_window(window))
        return reader.read(point.plain, point.plain + _WINDOW)

    low, other = (np.asarray(output(window.tobytes())) for window in _MARKED)
    copied = (low != other).nonzero()[0]
    used = (other[copied] - low[copied] - 1).astype(np.intp) << 8 | low[copied]
    window = np.zeros(_WINDOW, np.uint8)
    window[used] = np.frombuffer(point.primer, np.uint8, _WINDOW, len(_WINDOW_HEADER))[used]
    return with_window(window.tobytes())
