"""Giving a warning the first time that its cause is met, and not for every batch after that."""

import warnings

from shardstream.errors import ShardstreamWarning


class WarnOnce:
    """Call it like `warnings.warn`. It remembers its messages, and gives each only once."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, message: str, stacklevel: int = 1) -> None:
        if self.is_new(message):
            warnings.warn(message, ShardstreamWarning, stacklevel=stacklevel + 1)

    def is_new(self, message: str) -> bool:
        """Whether this is the message's first time. Use it for one that is logged instead."""
        new = message not in self._said
        self._said.add(message)
        return new
