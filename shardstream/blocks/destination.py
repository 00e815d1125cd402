"""What a decoder can be told of the stages after it, to spare them a copy. It may ignore it all."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from shardstream.blocks.columns import Allocate, Array, Lists
from shardstream.blocks.spec import Path


class Room(NamedTuple):
    """How `pad` is going to bring a field to its length."""

    length: int
    fill: Array
    pad_left: bool
    cut_left: bool


class Destination(NamedTuple):
    allocate: Allocate = np.empty
    rooms: Mapping[Path, Room] = MappingProxyType({})


ANYWHERE = Destination()


class Prepadded(Lists):
    """A field that was decoded into its `Room`. Only the `pad` that asked for it ever sees it.

    `items` has a row for each element, and `offsets` tell the lengths that those had before.
    """

    def slice(self, start: int, stop: int) -> "Prepadded":
        return Prepadded(self.items.slice(start, stop), self.offsets[start : stop + 1])
