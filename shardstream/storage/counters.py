"""How many bytes this process has moved. The counts only grow, so callers take differences."""

from dataclasses import dataclass


@dataclass
class Counters:
    read: int = 0
    """Of records, handed to a format."""
    decoded: int = 0
    """Put out by a decompressor."""
    fetched: int = 0
    """Received from remote storage."""


counters = Counters()
