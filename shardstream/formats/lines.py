"""Helpers for the formats made of lines of text. A line ends at LF or CRLF, and nowhere else."""

import codecs
import re

from shardstream.errors import BadFileError

_LINE_END = re.compile(b"\n")
_SMALL_BYTES = bytes(range(8))


def text_start(head: bytes) -> int:
    """The offset at which a file's text begins, after any UTF-8 byte-order mark.

    Raises `BadFileError` for UTF-16 and UTF-32, which could otherwise pass for UTF-8.
    """
    if head.startswith(codecs.BOM_UTF8):
        return len(codecs.BOM_UTF8)
    if encoding := _wide_encoding(head[:4096]):
        raise BadFileError(f'it is not UTF-8 text. It looks like encoding="{encoding}": give that.')
    return 0


def check_line_ends(head: bytes) -> None:
    """Refuses a file whose lines end in CR alone, though an editor may have added a last LF."""
    text = head.removesuffix(b"\n")
    if b"\n" not in text and text.count(b"\r") > (0 if text == head else 1 + text.endswith(b"\r")):
        raise BadFileError(
            "its lines end in a carriage return (CR) alone, so it would be read as one line. "
            r"Save it with LF or CRLF line ends, or convert it with tr '\r' '\n'."
        )


def next_line(data: memoryview) -> int | None:
    """The offset just after the first line end in `data`, or None if it has none."""
    found = _LINE_END.search(data)
    return found.end() if found else None


def _wide_encoding(sample: bytes) -> str | None:
    """The UTF-16 or UTF-32 encoding that a file's first bytes seem to be in, or None."""
    if sample.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no byte-order mark, look at the high byte of each character: it is zero for a line end,
    # and small for the letters of any alphabet.
    if len(sample.translate(None, _SMALL_BYTES)) == len(sample):
        return None
    feeds = sample.count(b"\n")
    for encoding in "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be":
        text = sample.decode(encoding, "replace")
        alphabetic = sum(character < "\u0800" for character in text) > 0.75 * len(text)
        if 2 * text.count("\n") > feeds or (alphabetic and (not feeds or b"\0" in sample)):
            return encoding
    return None
