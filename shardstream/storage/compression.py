"""Recognizes compressed files, and decompresses them a bounded step at a time.

No decompressor puts out more than was asked for, so a small file cannot fill the memory. A file
that is cut short raises an error, and is never taken for a complete one.
"""

import re
import struct
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardstream.errors import BadFileError
from shardstream.storage.raw_reader import RawReader

T = TypeVar("T")

STEP = 256 << 10
"""How many bytes to decode at a time: few enough to be still in the CPU's cache when copied."""
COMPRESSIONS = (None, "gzip", "zlib", "zstd", "xz", "bz2")
"""The compressions that can be read. A manifest stores an index into this, so keep the order."""
MAX_WINDOW_BYTES = 1 << 31
MAX_PRIMER_BYTES = 48 << 20

_SEEK_POINT = struct.Struct("<QQII")
_FIRST_INPUT_BYTES = 32 << 10  # Input that a member leaves unused is copied, and BGZF's are short.
_GZIP = b"\x1f\x8b\x08"
_ZSTD = b"\x28\xb5\x2f\xfd"
_XZ = b"\xfd7zXZ\0"
_BZ2 = re.compile(rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)")  # Then the mark of a block, or of the end.
_SKIPPABLE = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
_BY_SUFFIX = {
    **dict.fromkeys(("gz", "gzip", "bgz", "bgzf", "tgz"), "gzip"),
    **dict.fromkeys(("zst", "zstd", "tzst"), "zstd"),
    **dict.fromkeys(("zlib", "zz"), "zlib"),
    **dict.fromkeys(("xz", "txz"), "xz"),
    **dict.fromkeys(("bz2", "bzip2", "tbz", "tbz2"), "bz2"),
    **{other: other for other in ("lzma", "lz4", "lzo", "br", "brotli", "snappy")},
    **{archive: archive for archive in ("zip", "7z", "rar")},
}


class DamagedError(BadFileError):
    """Compressed bytes that do not decode, or do not match their checksum."""


class EntryPoint(NamedTuple):
    """Where decompression can start, as an offset in the stored bytes and in the plain bytes."""

    stored: int = 0
    plain: int = 0


class SeekPoint(NamedTuple):
    """A place inside a member from which decompression can go on, if it is given `primer` first.

    The primer is the beginning of a made-up member. It leaves a new decompressor in the state that
    the true one had at this place: with the same window of recent bytes, and the same codes.
    """

    stored: int
    plain: int
    primed_bytes: int
    """How many bytes the primer decompresses to. They are thrown away."""
    trailer_bytes: int
    """The size of the true member's checksum, which cannot be checked from here."""
    primer: bytes

    def pack(self) -> bytes:
        import zstandard

        return _SEEK_POINT.pack(*self[:4]) + zstandard.compress(self.primer, 1)

    @classmethod
    def unpack(cls, data: memoryview) -> "SeekPoint":
        """The reverse of `pack`. It raises `DamagedError` for bytes that `pack` cannot give."""
        import zstandard

        try:
            stored, plain, primed_bytes, trailer_bytes = _SEEK_POINT.unpack_from(data)
            reader = zstandard.ZstdDecompressor().stream_reader(data[_SEEK_POINT.size :])
            size = zstandard.frame_content_size(data[_SEEK_POINT.size :])
            if 0 < size <= MAX_PRIMER_BYTES:
                return cls(stored, plain, primed_bytes, trailer_bytes, reader.read(size))
        except (struct.error, zstandard.ZstdError) as error:
            raise DamagedError(f"a seek point is damaged ({error}).") from None
        raise DamagedError("a seek point is damaged (its primer has an impossible size).")


def split_suffix(name: str) -> tuple[str, str | None]:
    """Splits a file name into the name without its compression suffix, and the compression.

    "a.tgz" gives `("a.tar", "gzip")`. Compressions that cannot be read, such as "lz4", are named
    too.
    """
    stem, dot, suffix = name.rpartition(".")
    compression = _BY_SUFFIX.get(suffix.lower()) if dot else None
    if compression is None:
        return name, None
    return f"{stem}.tar" if suffix.lower().startswith("t") else stem, compression


def by_signature(head: bytes) -> str | None:
    """The compression that a file's first bytes show. "zlib" is a guess: text can begin alike."""
    if head.startswith(_GZIP):
        return "gzip"
    if head.startswith(_ZSTD) or _SKIPPABLE.match(head):
        return "zstd"
    if head.startswith(_XZ):
        return "xz"
    if _BZ2.match(head):
        return "bz2"
    deflated = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return "zlib" if deflated else None


class Decoder(ABC):
    """A source of plain bytes, which is read from front to back."""

    @abstractmethod
    def read(self, size: int) -> bytes:
        """Returns between 1 and `size` bytes, or no bytes at the end."""

    def read_into(self, out: NDArray[np.uint8]) -> int:
        """Like `read`, but fills the start of `out` and returns the count.

        NumPy copies without the GIL, for which the decoding threads would otherwise queue.
        """
        data = self.read(min(len(out), STEP))
        out[: len(data)] = np.frombuffer(data, np.uint8)
        return len(data)


class Decompressor(Decoder):
    """Decodes a file from an entry point on, and notes the later entry points.

    A file is a series of members (frames in zstd, streams in xz and bz2), each of which can be
    decoded alone.
    """

    def __init__(self, stored: RawReader, entry: EntryPoint) -> None:
        self.position, self._plain = entry
        """`position` is the offset of the next stored byte to be decompressed."""
        self.entries = deque([entry])
        """The entry points met so far. The caller removes those that it no longer needs."""
        self._stored = stored
        self._primer = memoryview(b"")  # What is left of it, to be fed before the stored bytes.
        self._passed_over = 0  # The bytes after the current member that it leaves unread.

    def prime(self, point: SeekPoint) -> None:
        """Prepares a new decompressor, made with the offsets of `point`, to go on from there."""
        self._primer, self._passed_over = memoryview(point.primer), point.trailer_bytes
        self._begin_primed_member()
        left = point.primed_bytes
        while left:
            if not (data := self._read_member(min(left, STEP))):
                raise self._damaged("its seek point does not fit it")
            left -= len(data)
        self._primer = memoryview(b"")  # An empty slice of it would keep all its memory.

    def read(self, size: int) -> bytes:
        while not (data := self._read_member(size)):
            if not self._leave_member():
                break
        self._plain += len(data)
        return data

    @abstractmethod
    def _read_member(self, size: int) -> bytes:
        """Up to `size` more bytes of the current member, or none if it has ended."""

    @abstractmethod
    def _next_member(self) -> bool:
        """Starts on the next member, and returns whether there is one."""

    def _begin_primed_member(self) -> None:
        raise self._damaged("its compression has no seek points")

    def _leave_member(self) -> bool:
        """Moves past the member that has ended, and returns whether another follows."""
        self.position += self._passed_over
        self._passed_over = 0
        return self._next_member()

    def _note_entry(self) -> None:
        """Notes an entry point here. It replaces that of an empty member just before."""
        if self.entries and self.entries[-1].plain == self._plain:
            self.entries.pop()
        self.entries.append(EntryPoint(self.position, self._plain))

    def _cut_short(self) -> BadFileError:
        return BadFileError(
            f"it is cut short: its compressed data breaks off at byte {self._stored.file.size:,}. "
            "Download or copy it again."
        )

    def _damaged(self, cause: object) -> DamagedError:
        return DamagedError(
            f"its compressed data is damaged before byte {self.position:,} ({cause}). "
            "Download or copy it again."
        )


class _FedDecompressor(Decompressor):
    """Decodes any number of members, each perhaps followed by zeros, by feeding a library's object.

    `errors` are what that object raises on bad input.
    """

    _NOT_ZERO = re.compile(rb"[^\0]")
    _new_member: Callable[[], Any]
    """Makes the object for one member, which behaves as `bz2.BZ2Decompressor` does."""

    def __init__(self, stored: RawReader, entry: EntryPoint, *errors: type[Exception]) -> None:
        super().__init__(stored, entry)
        self._errors = errors
        self._member: Any = None
        self._input_bytes = _FIRST_INPUT_BYTES

    def _explain(self, error: Exception) -> BadFileError:
        return self._damaged(error)

    def _next_member(self) -> bool:
        while data := self._stored.read_ahead(self.position):
            if found := self._NOT_ZERO.search(data):
                self.position += found.start()
                self._note_entry()
                self._member = self._new_member()
                self._input_bytes = _FIRST_INPUT_BYTES
                return True
            self.position += len(data)
        return False

    def _next_input(self) -> memoryview:
        return self._stored.read_ahead(self.position)[: self._input_bytes]

    def _read_member(self, size: int) -> bytes:
        """Feeds the member ever larger inputs until it gives bytes or ends."""
        while member := self._member:
            data, self._primer = self._primer, self._primer[:0]
            if member.needs_input and not data:
                data = self._next_input()
                self.position += len(data)
                self._input_bytes = min(4 * self._input_bytes, 512 << 10)
            starved = member.needs_input and not data
            try:
                plain: bytes = member.decompress(data, size)
            except self._errors as error:
                raise self._explain(error) from None
            if member.eof:
                self.position -= len(member.unused_data)
                self._member = None
            elif starved and not plain:
                raise self._cut_short()
            if plain:
                return plain
        return b""


class GzipDecompressor(_FedDecompressor):
    """Decodes gzip members or zlib streams."""

    def __init__(self, stored: RawReader, entry: EntryPoint, compression: str) -> None:
        from isal import igzip_lib

        error: Any = igzip_lib.IsalError  # The library's stubs call it an instance.
        super().__init__(stored, entry, error)
        flag = igzip_lib.DECOMP_GZIP if compression == "gzip" else igzip_lib.DECOMP_ZLIB
        self._new_member = partial(igzip_lib.IgzipDecompressor, flag)
        self._new_bare_member = partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_DEFLATE)

    def _begin_primed_member(self) -> None:
        self._member = self._new_bare_member()


class Bz2Decompressor(_FedDecompressor):
    """Decodes bz2 streams, which need under 4 MB of memory whatever they hold."""

    def __init__(self, stored: RawReader, entry: EntryPoint) -> None:
        import bz2

        super().__init__(stored, entry, OSError)
        self._new_member = bz2.BZ2Decompressor


class XzDecompressor(_FedDecompressor):
    """Decodes xz streams whose window, which xz calls the dictionary, is within the limit."""

    _STATE_BYTES = 1 << 20  # The library's limit also counts its own state.

    def __init__(self, stored: RawReader, entry: EntryPoint, max_window_bytes: int) -> None:
        import lzma

        super().__init__(stored, entry, lzma.LZMAError, MemoryError)
        self._max_window_bytes = max_window_bytes
        memory = max_window_bytes + self._STATE_BYTES
        self._new_member = partial(lzma.LZMADecompressor, lzma.FORMAT_XZ, memory)

    def _explain(self, error: Exception) -> BadFileError:
        if isinstance(error, MemoryError):
            return BadFileError(
                "there is not enough memory for its xz window. Compress it again with xz -6."
            )
        if "limit" in str(error):
            return BadFileError(
                f"its xz window is over the limit of {self._max_window_bytes:,} bytes. Raise "
                "max_window_bytes=, or compress it again at a lower level."
            )
        return self._damaged(error)


class ZstdDecompressor(Decompressor):
    """Decodes any number of zstd frames.

    The library's bounded reader does not say where a frame ends, or whether it did. So this class
    follows the frame's block headers itself, and feeds the reader exactly one frame.
    """

    def __init__(self, stored: RawReader, entry: EntryPoint, max_window_bytes: int) -> None:
        import zstandard

        super().__init__(stored, entry)
        self._zstd = zstandard
        self._max_window_bytes = max_window_bytes
        self._context = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)
        self._frame: Any = None
        self._window_bytes = 0
        self._next_block = 0  # The next block's header or, after the last block, the frame's end.
        self._last_block = False  # Whether the frame's last block has been met.
        self._trailer_bytes = 0  # The size of the checksum after the last block.

    def _next_member(self) -> bool:
        while head := bytes(self._stored.read_ahead(self.position, 18)[:18]):
            if len(head) < 8:
                raise self._cut_short()
            if not _SKIPPABLE.match(head):
                self._begin_frame(head)
                return True
            self.position += 8 + int.from_bytes(head[4:8], "little")
        if self.position > self._stored.file.size:
            raise self._cut_short()
        return False

    def _begin_frame(self, head: bytes) -> None:
        """Checks a frame's header, and opens the library's reader on the frame."""
        try:
            frame = self._zstd.get_frame_parameters(head.ljust(18, b"\0"))
        except self._zstd.ZstdError as error:
            raise self._damaged(error) from None
        if frame.dict_id:
            raise BadFileError("it needs a zstd dictionary. Compress it again without one.")
        if frame.window_size > self._max_window_bytes:
            raise BadFileError(
                f"its zstd window of {frame.window_size:,} bytes is over the limit of "
                f"{self._max_window_bytes:,}. Raise max_window_bytes=, or compress it again "
                "without --long."
            )
        self._note_entry()
        self._window_bytes = frame.window_size
        self._open_reader(self._zstd.frame_header_size(head), 4 * frame.has_checksum)

    def _begin_primed_member(self) -> None:
        self._open_reader(0, 0)

    def _open_reader(self, header_bytes: int, trailer_bytes: int) -> None:
        self._next_block = self.position + header_bytes
        self._last_block, self._trailer_bytes = False, trailer_bytes
        # A cycle would keep the window's memory until the next collection.
        this = weakref.proxy(self)
        feed: Any = SimpleNamespace(read=lambda size: this._feed(size))
        self._frame = self._context.stream_reader(feed, 512 << 10, closefd=False)

    def _feed(self, size: int) -> bytes:
        """Gives the library up to `size` stored bytes, and none past the end of the frame."""
        if self._primer:
            data, self._primer = self._primer[:size], self._primer[size:]
            return bytes(data)
        data = self._stored.read_ahead(self.position)[:size]
        while not self._last_block and self._next_block < self.position + len(data):
            self._pass_block()
        if not data and not (self._last_block and self._next_block == self.position):
            raise self._cut_short()
        data = data[: self._next_block - self.position]
        self.position += len(data)
        return bytes(data)  # The reader keeps it, and a view would keep all that was read ahead.

    def _pass_block(self) -> int:
        """Reads the next block's header, to learn where the block ends. Returns its type."""
        head = self._stored.read_ahead(self._next_block, 3)[:3]
        if len(head) < 3:
            raise self._cut_short()
        block = int.from_bytes(head, "little")
        kind = block >> 1 & 3
        self._last_block = bool(block & 1)
        content_bytes = 1 if kind == 1 else block >> 3  # Type 1 repeats one byte.
        self._next_block += 3 + content_bytes + self._last_block * self._trailer_bytes
        return kind

    def read_into(self, out: NDArray[np.uint8]) -> int:
        while not (count := self._decode(lambda frame: int(frame.readinto(out))) or 0):
            if not self._leave_member():
                break
        self._plain += count
        return count

    def _read_member(self, size: int) -> bytes:
        return self._decode(lambda frame: frame.read(size)) or b""

    def _decode(self, read: Callable[[Any], T]) -> T | None:
        """Calls `read` on the current frame's reader, if any, and explains the library's errors."""
        try:
            plain = read(self._frame) if self._frame else None
        except self._zstd.ZstdError as error:
            if "Allocation" not in str(error):
                raise self._damaged(error) from None
            raise BadFileError(
                "there is not enough memory for its zstd window. Compress it again without --long."
            ) from None
        if not plain:
            self._frame = None
        return plain
