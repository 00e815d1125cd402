"""What text and JSON Lines share. A line ends at LF or CRLF, and nowhere else."""

import codecs
import re

from shardstream.errors import BadFileError

_LINE_END = re.compile(b"\n")
_SMALL_BYTE = re.compile(b"[\0-\7]")


def text_start(head: bytes) -> int:
    """Where a file's text begins. Refuses UTF-16 and UTF-32, which can pass for UTF-8."""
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
    found = _LINE_END.search(data)
    return found.end() if found else None


def _wide_encoding(sample: bytes) -> str | None:
    if sample.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark it shows in the high bytes: zero for a line end, and small for any alphabet.
    if not _SMALL_BYTE.search(sample):
        return None
    feeds = sample.count(b"\n")
    for encoding in "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be":
        text = sample.decode(encoding, "replace")
        alphabetic = sum(character < "\u0800" for character in text) > 0.75 * len(text)
        if 2 * text.count("\n") > feeds or (alphabetic and (not feeds or b"\0" in sample)):
            return encoding
    return None
