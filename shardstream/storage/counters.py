"""Counts the bytes that this process reads, decodes and downloads, for the Loader's statistics."""

from dataclasses import dataclass


@dataclass
class Counters:
    """Running totals of bytes. They only grow, so callers take differences."""

    read: int = 0
    """Bytes of records that were handed to a format."""
    decoded: int = 0
    """Bytes that a decompressor put out."""
    fetched: int = 0
    """Bytes received from remote storage."""


counters = Counters()
