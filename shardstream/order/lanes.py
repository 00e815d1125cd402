"""The shuffle, which keeps reads local once a dataset is larger than a window.

A dataset's runs are shuffled and laid end to end on a tape, which is cut into equal lanes. Each
lane is mixed a window at a time, and position `p` comes from lane `p % lanes`. So ranks that take
positions by stride read separate lanes whenever their number divides that of the lanes.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardstream.order.arithmetic import Positions, hashed, key_of, permutation, permute, runs_at

LANES = 64
WINDOW_BYTES = 1 << 30
COMPUTED_WINDOW_BYTES = 256 << 20
"""Smaller, because computed chunks wait in the trainer's own memory."""


@dataclass(frozen=True, eq=False)
class Layout:
    """The runs of positions that are best read together and forward.

    `nbytes` is what has to be read to get them all. Where elements are computed, `chunk_bytes` is
    the size of the chunks that they come in.
    """

    bounds: Positions
    nbytes: int
    chunk_bytes: int = 0

    @property
    def length(self) -> int:
        return int(self.bounds[-1])

    def moved(self, bounds: Positions, share: float = 1.0) -> "Layout":
        """With other bounds, of which some may coincide, over a `share` of the bytes."""
        distinct = np.append(True, bounds[1:] != bounds[:-1])
        return Layout(bounds[distinct], int(self.nbytes * share), self.chunk_bytes)


def end_to_end(layouts: list[Layout]) -> Layout:
    starts = np.cumsum([0, *(layout.length for layout in layouts[:-1])])
    ends = [layout.bounds[1:] + start for layout, start in zip(layouts, starts, strict=True)]
    return Layout(
        np.concatenate([np.zeros(1, np.int64), *ends]),
        sum(layout.nbytes for layout in layouts),
        max(layout.chunk_bytes for layout in layouts),
    )


class _Tape(NamedTuple):
    starts: Positions
    """Where each of the shuffled runs starts in the dataset."""
    bounds: Positions
    """Where they lie on the tape."""
    spanning: NDArray[np.bool_]
    """Whether a lane begins within each."""


@dataclass(frozen=True, eq=False)
class Lanes:
    """A windowed permutation. `window` counts the elements that each lane mixes at a time."""

    layout: Layout
    count: int
    window: int
    _tapes: dict[int, _Tape] = field(default_factory=dict)

    @classmethod
    def over(cls, layout: Layout | None) -> "Lanes | None":
        """None where a permutation of everything costs no more."""
        if layout is None or not layout.length:
            return None
        count, limit = LANES, COMPUTED_WINDOW_BYTES if layout.chunk_bytes else WINDOW_BYTES
        # Even a small computed dataset gains from lanes, if ranks can then share its chunks out.
        if layout.nbytes <= limit and not (layout.chunk_bytes and len(layout.bounds) > LANES):
            return None
        while count > 2 and count * layout.chunk_bytes > limit:
            count //= 2
        window = layout.length * limit // (max(layout.nbytes, limit) * count)
        return cls(layout, count, window + 1)

    def __call__(self, positions: Positions, key: int) -> Positions:
        depth, longer = divmod(self.layout.length, self.count)
        offset = positions // self.count
        lane, low = positions - offset * self.count, offset // self.window * self.window
        sizes = np.minimum(depth + (lane < longer) - low, self.window)
        first = self._start_of(lane) + low
        place = first + permute(offset - low, sizes, hashed(key_of(key, "window"), first))
        starts, tape, spanning = self._tape(key)
        run = runs_at(tape, place)
        rank = place - tape[run]
        # A run that spans lanes gives its elements to its places in order of window, then lane,
        # so that a file which can only be decoded forward is asked for forward.
        if len(at := spanning[run].nonzero()[0]):
            place, low, begin, end = place[at], low[at], tape[run[at]], tape[run[at] + 1]
            past = low + self.window
            counts = self._below(
                np.array([end, place, place, begin]), np.array([low, low, past, past])
            )
            rank[at] = counts[0] - counts[1] + counts[2] - counts[3]
        moved: Positions = starts[run] + rank
        return moved

    def _below(self, places: Positions, offsets: Positions) -> Positions:
        """How many of the places below each of these are within `offsets` of a lane's start."""
        depth, longer = divmod(self.layout.length, self.count)
        lanes = np.maximum(places // (depth + 1), (places - longer) // max(depth, 1))
        extra = np.minimum(lanes, longer)
        whole = lanes * np.minimum(offsets, depth) + extra * (offsets > depth)
        counted: Positions = whole + np.minimum(places - lanes * depth - extra, offsets)
        return counted

    def _tape(self, key: int) -> _Tape:
        if key not in self._tapes:
            if len(self._tapes) > 1:  # Two epochs meet at most.
                del self._tapes[next(iter(self._tapes))]
            bounds = self.layout.bounds
            order = permutation(len(bounds) - 1, key_of(key, "runs"))
            starts = bounds[order]
            tape = np.append(0, np.cumsum(bounds[order + 1] - starts))
            spanning = np.zeros(len(order), bool)
            lanes = np.arange(min(self.count, self.layout.length))
            spanning[runs_at(tape, self._start_of(lanes))] = True
            self._tapes[key] = _Tape(starts, tape, spanning)
        return self._tapes[key]

    def _start_of(self, lanes: Positions) -> Positions:
        depth, longer = divmod(self.layout.length, self.count)
        starts: Positions = lanes * depth + np.minimum(lanes, longer)
        return starts


def shuffled(positions: Positions, length: int, lanes: Lanes | None, key: int) -> Positions:
    return lanes(positions, key) if lanes else permute(positions, length, key)
