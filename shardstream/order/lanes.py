"""The shuffle of a dataset that is too large to read in a fully random order.

It takes three steps:

- The runs (shards that must be read forward together) are shuffled and laid end to end.
- That sequence is cut into equal lanes, and position `p` comes from lane `p % lanes`.
- Each lane is permuted one window at a time, so only a window of each is needed at once.

Here four runs of four elements are shuffled in two lanes, with windows of four. Each column is a
lane. It gives all of one run, in a mixed order, and then all of another:

>>> lanes = Lanes(Layout(np.array([0, 4, 8, 12, 16]), nbytes=16), count=2, window=4)
>>> lanes(np.arange(16), key=1).reshape(-1, 2)
array([[ 4, 11],
       [ 7,  8],
       [ 6,  9],
       [ 5, 10],
       [ 3, 15],
       [ 2, 12],
       [ 0, 14],
       [ 1, 13]])

Two ranks that take every second position read one lane each, and so share no run. That holds
whenever the number of ranks divides the number of lanes.
"""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardstream.order.arithmetic import Positions, hashed, key_of, permutation, permute, runs_at

LANES = 64
WINDOW_BYTES = 1 << 30
COMPUTED_WINDOW_BYTES = 256 << 20
"""The window over a chain's output. It is smaller, because those chunks wait in memory."""
_SHARD_BYTES = 4 << 20
"""The usual size of a shard. Orders depend on it, so it does not follow the indexer's."""


@dataclass(frozen=True, eq=False)
class Layout:
    """How a stage's positions fall into runs, each of which is best read together and forward.

    `bounds` has each run's first position, and then the length. `nbytes` is what has to be read to
    get all the elements. If they are made in chunks, `chunk_bytes` is the size of one chunk.
    """

    bounds: Positions
    nbytes: int
    chunk_bytes: int = 0

    @property
    def length(self) -> int:
        return int(self.bounds[-1])

    @property
    def shard_bytes(self) -> int:
        """About how much is brought in to read one element: a shard, or a run if that is less."""
        return min(self.nbytes // max(len(self.bounds) - 1, 1), _SHARD_BYTES)

    def with_bounds(self, bounds: Positions, share: float = 1.0) -> "Layout":
        """A layout with these bounds and a `share` of the bytes. Empty runs are dropped.

        >>> Layout(np.array([0, 4, 8]), nbytes=80).with_bounds(np.array([0, 0, 2]), share=0.25)
        Layout(bounds=array([0, 2]), nbytes=20, chunk_bytes=0)
        """
        distinct = np.append(True, bounds[1:] != bounds[:-1])
        return Layout(bounds[distinct], int(self.nbytes * share), self.chunk_bytes)


def end_to_end(layouts: list[Layout]) -> Layout:
    """The layout of several datasets that follow one another.

    >>> end_to_end([Layout(np.array([0, 2, 5]), 50), Layout(np.array([0, 3]), 30)])
    Layout(bounds=array([0, 2, 5, 8]), nbytes=80, chunk_bytes=0)
    """
    starts = np.cumsum([0, *(layout.length for layout in layouts[:-1])])
    ends = [layout.bounds[1:] + start for layout, start in zip(layouts, starts, strict=True)]
    return Layout(
        np.concatenate([np.zeros(1, np.int64), *ends]),
        sum(layout.nbytes for layout in layouts),
        max(layout.chunk_bytes for layout in layouts),
    )


ShuffledRuns: TypeAlias = tuple[Positions, Positions, NDArray[np.bool_]]
"""A layout's runs in one epoch's order, laid end to end: where each starts in the dataset, their
bounds in that sequence, and whether a lane begins within each."""


@dataclass(frozen=True, eq=False)
class Lanes:
    """A permutation in `count` lanes, each of which mixes `window` elements at a time."""

    layout: Layout
    count: int
    window: int
    _runs_by_key: dict[int, ShuffledRuns] = field(default_factory=dict)

    @classmethod
    def over(cls, layout: Layout | None, nbytes: int | None = None) -> "Lanes | None":
        """Lanes whose windows together hold about `nbytes`, or None if everything fits in that.

        Without lanes, everything is permuted at once. `nbytes` is `WINDOW_BYTES` by default. So in
        a dataset of 4 GiB, a window is a quarter of a lane, and one element more:

        >>> lanes = Lanes.over(Layout(np.array([0, 6400]), nbytes=4 << 30))
        >>> lanes.count, lanes.window
        (64, 26)
        >>> Lanes.over(Layout(np.array([0, 6400]), nbytes=1 << 30)) is None
        True

        Shards are read whole, so a small `nbytes` has fewer lanes, with two shards in a window:

        >>> Lanes.over(Layout(np.array([0, 6400]), nbytes=4 << 30), 64 << 20).count
        8
        """
        if layout is None or not layout.length:
            return None
        count, limit = LANES, COMPUTED_WINDOW_BYTES if layout.chunk_bytes else WINDOW_BYTES
        least = layout.chunk_bytes  # The bytes that one lane needs.
        if nbytes is not None:
            limit = min(nbytes, limit) if layout.chunk_bytes else nbytes
            least = least or 2 * layout.shard_bytes
        # Even a small computed dataset gains from lanes, if ranks can then share its chunks out.
        if layout.nbytes <= limit and not (layout.chunk_bytes and len(layout.bounds) > LANES):
            return None
        while count > 2 and count * least > limit:
            count //= 2
        window = layout.length * limit // (max(layout.nbytes, limit) * count)
        return cls(layout, count, window + 1)

    def __call__(self, positions: Positions, key: int) -> Positions:
        """The input's position for each shuffled position, in the order that `key` chooses."""
        depth, longer = divmod(self.layout.length, self.count)  # The first `longer` have one more.
        offset = positions // self.count
        lane, low = positions - offset * self.count, offset // self.window * self.window
        # `low` is the offset in the lane at which the position's window begins.
        sizes = np.minimum(depth + (lane < longer) - low, self.window)
        first = self._start_of(lane) + low
        # `index` counts along the sequence of shuffled runs.
        index = first + permute(offset - low, sizes, hashed(key_of(key, "window"), first))
        starts, bounds, spanning = self._shuffled_runs(key)
        run = runs_at(bounds, index)
        within = index - bounds[run]
        # A run that lies in several lanes is read by all of them at once. Its elements are handed
        # out in order of window, then lane, so that a compressed file is still read forward.
        if len(at := spanning[run].nonzero()[0]):
            index, low, begin, end = index[at], low[at], bounds[run[at]], bounds[run[at] + 1]
            past = low + self.window
            counts = self._below(
                np.array([end, index, index, begin]), np.array([low, low, past, past])
            )
            within[at] = counts[0] - counts[1] + counts[2] - counts[3]
        moved: Positions = starts[run] + within
        return moved

    def _below(self, indices: Positions, offsets: Positions) -> Positions:
        """For each index, how many smaller indices lie among the first `offsets` of their lanes."""
        depth, longer = divmod(self.layout.length, self.count)
        lanes = np.maximum(indices // (depth + 1), (indices - longer) // max(depth, 1))
        extra = np.minimum(lanes, longer)
        whole = lanes * np.minimum(offsets, depth) + extra * (offsets > depth)
        counted: Positions = whole + np.minimum(indices - lanes * depth - extra, offsets)
        return counted

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the tables out. They suit one epoch, and a pickle for workers lasts for all."""
        return vars(self) | {"_runs_by_key": {}}

    def _shuffled_runs(self, key: int) -> ShuffledRuns:
        """The order of the runs for this key, which is worked out once and cached."""
        if (known := self._runs_by_key.get(key)) is not None:
            return known
        made = self._make_runs(key)
        # At most two epochs are read at once, so two keys are kept. Other threads may be using
        # the dict, so it is replaced and not changed.
        latest = list(self._runs_by_key.items())[-1:]
        object.__setattr__(self, "_runs_by_key", dict([*latest, (key, made)]))
        return made

    def _make_runs(self, key: int) -> ShuffledRuns:
        """Works the table out. `stages/shared_tables.py` overrides this, to share a large one."""
        bounds = self.layout.bounds
        order = permutation(len(bounds) - 1, key_of(key, "runs"))
        starts = bounds[order]
        new_bounds = np.append(0, np.cumsum(bounds[order + 1] - starts))
        spanning = np.zeros(len(order), bool)
        lanes = np.arange(min(self.count, self.layout.length))
        spanning[runs_at(new_bounds, self._start_of(lanes))] = True
        return starts, new_bounds, spanning

    def _start_of(self, lanes: Positions) -> Positions:
        """The index in the sequence of shuffled runs at which each of these lanes begins."""
        depth, longer = divmod(self.layout.length, self.count)
        starts: Positions = lanes * depth + np.minimum(lanes, longer)
        return starts


def shuffled(positions: Positions, length: int, lanes: Lanes | None, key: int) -> Positions:
    """The input's position for each shuffled position: by `lanes`, or by one whole permutation."""
    if lanes is None:
        return permute(positions, length, key)
    # Lanes make many arrays on the way. Short ones stay in the processor's cache.
    parts = range(0, len(positions) or 1, 8192)
    return np.concatenate([lanes(positions[at : at + 8192], key) for at in parts])
