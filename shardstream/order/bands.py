"""Plans batches of similar lengths, whose number is the same however the elements are shuffled.

The elements are sorted once into bands of similar length. A band's batches have as many rows as
its longest element allows, so any of its elements can share a batch. Each epoch then takes every
band's elements in that epoch's shuffled order, and cuts them into batches.

>>> bands = Bands.of(np.array([8, 1, 7, 2, 8, 6, 1]), size=None, max_tokens=16)
>>> bands.numbers.tolist(), bands.batch_sizes.tolist()
([0, 1, 0, 1, 0, 0, 1], [2, 2, 3])
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardstream.order.arithmetic import Positions

_WIDTH = 16
"""A band reaches down by this part of its longest length. Orders depend on it."""
_LEAST_BATCHES = 2
"""A band of a single batch would have the same members in every epoch. Orders depend on it."""


class Bands(NamedTuple):
    """Each element's band, and the sizes of all the batches, from the longest band's on."""

    numbers: NDArray[Any]
    batch_sizes: Positions

    @classmethod
    def of(
        cls, lengths: Positions, size: int | None, max_tokens: int | None, windows: int = 1
    ) -> "Bands":
        """The bands of these padded lengths, none of which may be past `max_tokens`.

        `windows` is the number of the shuffle's windows. Every band has batches for each, or one of
        rare lengths would gather its members from shards that were read long before.
        """
        order = np.argsort(-lengths, kind="stable")
        rising, total, least = -lengths[order], len(order), _LEAST_BATCHES * windows
        # Each band begins `1 / _WIDTH` below the one before the last, so 16 bits number them all.
        numbers, sizes, start = np.empty(total, np.uint16), [np.zeros(0, np.int64)], 0
        while start < total:
            longest = -int(rising[start])
            rows = min(size or total, max_tokens // max(longest, 1) if max_tokens else total)
            if windows > 1:  # The last band cannot widen, so its batches are made smaller.
                rows = min(rows, -(-(total - start) // least))
            similar = int(rising.searchsorted(longest // _WIDTH - longest, "right")) - start
            count = min(max(similar // rows, least) * rows, total - start)
            numbers[order[start : start + count]] = len(sizes) - 1
            sizes.append(np.minimum(np.arange(count, 0, -rows), rows))
            start += count
        return cls(numbers, np.concatenate(sizes))

    def members(self, shuffled: Positions) -> Positions:
        """The batches' members end to end, as indices into `shuffled`, an order of the elements."""
        return np.argsort(self.numbers[shuffled], kind="stable")
