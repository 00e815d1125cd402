"""Hints that let a decoder write its output where, and how, the later stages want it.

They only save a copy, so a decoder may ignore them.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from shardstream.blocks.columns import Allocate, Array, Lists
from shardstream.blocks.spec import Path


class PadTarget(NamedTuple):
    """How a later `pad` stage will bring a field to its length, so a decoder can do it at once."""

    length: int
    fill: Array
    pad_left: bool
    cut_left: bool


class Destination(NamedTuple):
    """Where a stage should allocate its output, and which fields it may pad in advance."""

    allocate: Allocate = np.empty
    pad_targets: Mapping[Path, PadTarget] = MappingProxyType({})


ANYWHERE = Destination()
"""No hints: ordinary memory, and no padding."""


class Prepadded(Lists):
    """A field that the decoder has padded to its `PadTarget`.

    Only the `pad` stage that asked for it ever sees it. Unlike in other `Lists`, `items` has one
    padded row for each element, and `offsets` give the lengths before padding or cutting.
    """

    def slice(self, start: int, stop: int) -> "Prepadded":
        return Prepadded(self.items.slice(start, stop), self.offsets[start : stop + 1])
