"""Proposing seek points in zstd frames (RFC 8878).

A block depends on earlier ones through the window, through four tables of codes that it may take
over, and through the last three distances. So a primer is a frame of four parts: a header; filler,
for the next part to copy from; the earlier blocks that set the tables and distances, whose output
is nonsense; and the true window, in raw blocks, which leave the tables and distances alone.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardstream.indexer.seek_points.point_finder import Limits, PointFinder
from shardstream.storage.compression import EntryPoint, SeekPoint, ZstdDecompressor
from shardstream.storage.raw_reader import RawReader

_BLOCK_BYTES = 128 << 10
_RAW, _REPEATED, _COMPRESSED = range(3)
_EMPTY_LAST_BLOCK = b"\1\0\0"
_SHARE = 0.038  # Of the file's stored size, that its seek points may take.
_LARGEST_WINDOW = 32 << 20
_MAX_BLOCKS = 32
_MAX_INPUTS = 4
_HUFFMAN, _SEQUENCE_TABLES = 1, (2, 4, 8)


class _Block(NamedTuple):
    """A compressed block, and the tables that it sets and those that it takes over, as bits."""

    data: bytes
    sets: int
    takes: int


def _parse_block(data: bytes) -> _Block:
    """Reads the modes of a block's literals and sequences. Damage is the library's to find."""
    head = int.from_bytes(data[3:8], "little")
    kind, layout = head & 3, head >> 2 & 3
    if kind < _COMPRESSED:
        head_bytes = (1, 2, 1, 3)[layout]
        size = (head & (1 << 8 * head_bytes) - 1) >> 3 + layout % 2 if kind == _RAW else 1
    else:
        head_bytes, bits = ((3, 10), (3, 10), (4, 14), (5, 18))[layout]
        size = head >> 4 + bits & (1 << bits) - 1
    sets, takes = _HUFFMAN * (kind == 2), _HUFFMAN * (kind == 3)
    sequences = data[3 + head_bytes + size : 7 + head_bytes + size].ljust(4, b"\0")
    if count := sequences[0]:
        modes = sequences[1 + (count >= 128) + (count == 255)]
        for table, shift in zip(_SEQUENCE_TABLES, (2, 4, 6), strict=True):
            if modes >> shift & 3 == 3:
                takes |= table
            else:
                sets |= table
    return _Block(data, sets, takes)


def _still_needed(latest_first: Iterable[_Block]) -> list[_Block]:
    """The blocks that set the current tables and distances, and those that they depend on."""
    needed, wanted, with_sequences = [], _HUFFMAN + sum(_SEQUENCE_TABLES), 0
    for block in latest_first:
        has_sequences = (block.sets | block.takes) > _HUFFMAN
        with_sequences += has_sequences
        if block.sets & wanted or (has_sequences and with_sequences <= 2):
            needed.append(block)
            wanted = wanted & ~block.sets | block.takes
        if len(needed) == _MAX_BLOCKS or (not wanted and with_sequences >= 2):
            break
    return needed


def _block_header(kind: int, size: int) -> bytes:
    return (size << 3 | kind << 1).to_bytes(3, "little")


class ZstdProposer(ZstdDecompressor):
    """Decompresses a file from its start, and proposes seek points to `finder` on the way.

    When a point is due, the library is fed only up to the first byte of a block. It takes that byte
    once it has put out all the earlier blocks, and is read so that it returns those before it asks
    for more. So when it does ask, the output has reached that block's plain offset.
    """

    def __init__(self, stored: RawReader, max_window_bytes: int, finder: PointFinder) -> None:
        super().__init__(stored, EntryPoint(), max_window_bytes)
        self._finder = finder
        self._cut = 0  # The stored offset of the last block at which the input was cut.

    def _begin_frame(self, head: bytes) -> None:
        super()._begin_frame(head)
        window = self._window_bytes
        share = _SHARE if window <= _LARGEST_WINDOW else 0
        # The window compresses no better than the file does.
        self._finder.begin(Limits(window, 2 * _BLOCK_BYTES, share, gap=int(window / _SHARE)))
        self._needed: list[_Block] = []  # Of the blocks before `_spans`, the latest first.
        self._spans: list[tuple[int, int]] = []  # Where the later compressed blocks are stored.
        self._inputs: list[tuple[int, bytes]] = []  # The inputs that hold them, with their offsets.

    def read_into(self, out: NDArray[np.uint8]) -> int:
        while not (count := self._decode(lambda frame: int(frame.readinto1(out))) or 0):
            if not self._leave_member():
                break
        self._plain += count
        self._finder.add_output(out[:count].data, self.position)
        return count

    def _read_member(self, size: int) -> bytes:
        data: bytes = self._decode(lambda frame: frame.read1(size)) or b""
        self._finder.add_output(data, self.position)
        return data

    def _feed(self, size: int) -> bytes:
        """Proposes a point if one is due, and keeps the input that a later primer may need."""
        if self._finder.ready and not self._last_block:
            if self.position == self._cut + 1:
                self._propose()
            else:
                self._cut = self._next_block
                size = min(size, self._cut + 1 - self.position)
        if len(self._inputs) > _MAX_INPUTS:
            self._drop_unneeded()
        start, data = self.position, super()._feed(size)
        self._inputs.append((start, data))
        return data

    def _pass_block(self) -> int:
        start, kind = self._next_block, super()._pass_block()
        if kind == _COMPRESSED:
            self._spans.append((start, self._next_block))
        return kind

    def _drop_unneeded(self) -> None:
        """Of the blocks that have been fed whole, keeps only those that a primer needs."""

        def block(start: int, stop: int) -> _Block:
            parts = (data[max(start - at, 0) : max(stop - at, 0)] for at, data in self._inputs)
            return _parse_block(b"".join(parts))

        whole = [span for span in self._spans if span[1] <= self.position]
        self._needed = _still_needed(chain(starmap(block, reversed(whole)), self._needed))
        del self._spans[: len(whole)]
        first = self._spans[0][0] if self._spans else self.position
        self._inputs = [(at, data) for at, data in self._inputs if at + len(data) > first]

    def _propose(self) -> None:
        """Proposes a point at the block where the input was cut."""
        window = memoryview(self._finder.window())
        exponent = max(len(window) - 1, _BLOCK_BYTES - 1).bit_length()
        starts = range(0, len(window), _BLOCK_BYTES)
        parts: list[bytes | memoryview] = [self._zstd.FRAME_HEADER, bytes([0, exponent - 10 << 3])]
        parts += [_block_header(_REPEATED, _BLOCK_BYTES) + b"\0"] * len(starts)
        self._drop_unneeded()
        parts += [block.data for block in reversed(self._needed)]
        primed_bytes = self._plain_size(b"".join(parts))
        for start in starts:
            part = window[start : start + _BLOCK_BYTES]
            parts += [_block_header(_RAW, len(part)), part]
        where = self._cut, self._plain, primed_bytes + len(window), self._trailer_bytes
        self._finder.propose(self._cut, [SeekPoint(*where, b"".join(parts))])

    def _plain_size(self, frame: bytes) -> int:
        """How many bytes the beginning of a frame decodes to, before any error."""
        size, scratch = 0, bytearray(_BLOCK_BYTES)
        reader = self._zstd.ZstdDecompressor().stream_reader(frame + _EMPTY_LAST_BLOCK)
        with suppress(self._zstd.ZstdError):  # The finder's check then meets the same error.
            while count := reader.readinto(scratch):
                size += count
        return size
