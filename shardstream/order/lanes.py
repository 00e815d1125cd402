"""The shuffle, which keeps reads local once a dataset is larger than a window.

A dataset's runs are shuffled and laid end to end on a tape, which is cut into equal lanes. Each
lane is mixed a window at a time, and position `p` comes from lane `p % lanes`. So ranks that take
positions by stride read separate lanes whenever their number divides that of the lanes.
"""

from dataclasses import dataclass, field

import numpy as np

from shardstream.order.arithmetic import Positions, hashed, key_of, permutation, permute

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


@dataclass(frozen=True, eq=False)
class Lanes:
    """A windowed permutation. `window` counts the elements that each lane mixes at a time."""

    layout: Layout
    count: int
    window: int
    _tapes: dict[int, tuple[Positions, Positions]] = field(default_factory=dict)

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
        length = self.layout.length
        depth, longer = divmod(length, self.count)
        offset, lane = np.divmod(positions, self.count)
        low = offset - offset % self.window
        high = np.minimum(low + self.window, depth + (lane < longer))
        begin = lane * depth + np.minimum(lane, longer)
        keys = hashed(key_of(key, "window"), begin + low)
        place = begin + low + permute(offset - low, high - low, keys)

        def earlier(before: Positions, offsets: Positions) -> Positions:
            """How many places on the tape below `before` are within `offsets` of a lane's start."""
            short = longer + (before - longer * (depth + 1)) // max(depth, 1)
            lanes = np.where(before < longer * (depth + 1), before // (depth + 1), short)
            extra = np.minimum(lanes, longer)
            whole = lanes * np.minimum(offsets, depth) + extra * (offsets > depth)
            counted: Positions = whole + np.minimum(before - lanes * depth - extra, offsets)
            return counted

        # A run that spans lanes gives its elements to its places in order of window, then lane,
        # so that a file which can only be decoded forward is asked for forward.
        starts, tape = self._tape(key)
        run = np.searchsorted(tape, place, side="right") - 1
        past = low + self.window
        rank = earlier(tape[run + 1], low) - earlier(place, low)
        rank += earlier(place, past) - earlier(tape[run], past)
        moved: Positions = starts[run] + rank
        return moved

    def _tape(self, key: int) -> tuple[Positions, Positions]:
        """Where each of the shuffled runs starts in the dataset, and their bounds on the tape."""
        if key not in self._tapes:
            if len(self._tapes) > 1:  # Two epochs meet at most.
                del self._tapes[next(iter(self._tapes))]
            bounds = self.layout.bounds
            order = permutation(len(bounds) - 1, key_of(key, "runs"))
            starts = bounds[order]
            self._tapes[key] = starts, np.append(0, np.cumsum(bounds[order + 1] - starts))
        return self._tapes[key]


def shuffled(positions: Positions, length: int, lanes: Lanes | None, key: int) -> Positions:
    return lanes(positions, key) if lanes else permute(positions, length, key)
