"""Decompressors that never put out more than was asked for, and never take a cut for an end."""

import re
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardstream.errors import BadFileError
from shardstream.storage.stored import Stored

T = TypeVar("T")

STEP = 256 << 10
"""Small enough to be copied on while it is still in the processor's cache."""
COMPRESSIONS = (None, "gzip", "zlib", "zstd")
"""A manifest stores the place in this list."""
MAX_WINDOW_BYTES = 1 << 31

_GZIP = b"\x1f\x8b\x08"
_ZSTD = b"\x28\xb5\x2f\xfd"
_SKIPPABLE = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
_BY_SUFFIX = {
    **dict.fromkeys(("gz", "gzip", "bgz", "bgzf", "tgz"), "gzip"),
    **dict.fromkeys(("zst", "zstd", "tzst"), "zstd"),
    **dict.fromkeys(("zlib", "zz"), "zlib"),
    **{other: other for other in ("bz2", "xz", "lzma", "lz4", "br", "zip", "7z", "rar")},
}


class DamagedError(BadFileError):
    """Compressed bytes that do not decode, or do not match their checksum."""


class EntryPoint(NamedTuple):
    """Where decompression can begin: in the stored bytes, and in the plain bytes."""

    stored: int = 0
    plain: int = 0


def split_suffix(name: str) -> tuple[str, str | None]:
    """A name less its compression suffix, and that compression, be it one that we read or not."""
    stem, dot, suffix = name.rpartition(".")
    compression = _BY_SUFFIX.get(suffix.lower()) if dot else None
    if compression is None:
        return name, None
    return f"{stem}.tar" if suffix.lower().startswith("t") else stem, compression


def by_signature(head: bytes) -> str | None:
    """Some text begins as zlib does, so "zlib" is only a guess."""
    if head.startswith(_GZIP):
        return "gzip"
    if head.startswith(_ZSTD) or _SKIPPABLE.match(head):
        return "zstd"
    deflated = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return "zlib" if deflated else None


class Decoder(ABC):
    @abstractmethod
    def read(self, size: int) -> bytes:
        """Between 1 and `size` bytes, or none at the end."""

    def read_into(self, out: NDArray[np.uint8]) -> int:
        """NumPy copies without the GIL, for which the threads that decode would else queue."""
        data = self.read(min(len(out), STEP))
        out[: len(data)] = np.frombuffer(data, np.uint8)
        return len(data)


class Decompressor(Decoder):
    def __init__(self, stored: Stored, entry: EntryPoint) -> None:
        self.position, self._plain = entry
        """How far the stored bytes have been taken in."""
        self.entries = deque([entry])
        """Those met so far, for the caller to consume."""
        self._stored = stored

    def read(self, size: int) -> bytes:
        while not (data := self._continue(size)):
            if not self._begin():
                break
        self._plain += len(data)
        return data

    @abstractmethod
    def _continue(self, size: int) -> bytes:
        """More of the member or frame that was begun, if it has any."""

    @abstractmethod
    def _begin(self) -> bool:
        """Begins the next member or frame, if there is one."""

    def _note_entry(self) -> None:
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


class Inflater(Decompressor):
    """Any number of gzip members, or of zlib streams, perhaps with zeros after each."""

    _NOT_ZERO = re.compile(rb"[^\0]")

    def __init__(self, stored: Stored, entry: EntryPoint, compression: str) -> None:
        from isal import igzip_lib

        super().__init__(stored, entry)
        self._isal: Any = igzip_lib
        self._flag = igzip_lib.DECOMP_GZIP if compression == "gzip" else igzip_lib.DECOMP_ZLIB
        self._member: Any = None
        self._feed = 0

    def _begin(self) -> bool:
        while data := self._stored.onward(self.position):
            if found := self._NOT_ZERO.search(data):
                self.position += found.start()
                self._note_entry()
                self._member = self._isal.IgzipDecompressor(self._flag)
                # What a member leaves unused is copied, and BGZF's are small.
                self._feed = 32 << 10
                return True
            self.position += len(data)
        return False

    def _continue(self, size: int) -> bytes:
        while member := self._member:
            data = memoryview(b"")
            if member.needs_input:
                data = self._stored.onward(self.position)[: self._feed]
                self.position += len(data)
                self._feed = min(4 * self._feed, 512 << 10)
            starved = member.needs_input and not data
            try:
                plain: bytes = member.decompress(data, size)
            except self._isal.IsalError as error:
                raise self._damaged(error) from None
            if member.eof:
                self.position -= len(member.unused_data)
                self._member = None
            elif starved and not plain:
                raise self._cut_short()
            if plain:
                return plain
        return b""


class Unzstd(Decompressor):
    """Any number of frames.

    The library's bounded reader does not say where a frame ends, or whether it did. So the frame's
    blocks are walked here, and the reader is fed exactly one frame.
    """

    def __init__(self, stored: Stored, entry: EntryPoint, max_window_bytes: int) -> None:
        import zstandard

        super().__init__(stored, entry)
        self._zstd = zstandard
        self._max_window_bytes = max_window_bytes
        self._context = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)
        self._frame: Any = None
        self._walked = 0  # The next block's header or, after the last block, the frame's end.
        self._last = False
        self._checksum_bytes = 0

    def _begin(self) -> bool:
        while head := bytes(self._stored.onward(self.position, 18)[:18]):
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
        self._walked = self.position + self._zstd.frame_header_size(head)
        self._last, self._checksum_bytes = False, 4 * frame.has_checksum
        # A cycle would keep the window's memory until the next collection.
        this = weakref.proxy(self)
        feed: Any = SimpleNamespace(read=lambda size: this._feed(size))
        self._frame = self._context.stream_reader(feed, 512 << 10, closefd=False)

    def _feed(self, size: int) -> bytes:
        data = self._stored.onward(self.position)[:size]
        while not self._last and self._walked < self.position + len(data):
            head = self._stored.onward(self._walked, 3)[:3]
            if len(head) < 3:
                raise self._cut_short()
            block = int.from_bytes(head, "little")
            repeated = block >> 1 & 3 == 1  # Such a block stores one byte, whatever its size.
            self._last = bool(block & 1)
            self._walked += 3 + (1 if repeated else block >> 3) + self._last * self._checksum_bytes
        if not data and not (self._last and self._walked == self.position):
            raise self._cut_short()
        data = data[: self._walked - self.position]
        self.position += len(data)
        return bytes(data)  # The reader keeps it, and a view would keep all that was read ahead.

    def read_into(self, out: NDArray[np.uint8]) -> int:
        while not (count := self._decode(lambda frame: int(frame.readinto(out))) or 0):
            if not self._begin():
                break
        self._plain += count
        return count

    def _continue(self, size: int) -> bytes:
        return self._decode(lambda frame: frame.read(size)) or b""

    def _decode(self, read: Callable[[Any], T]) -> T | None:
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
