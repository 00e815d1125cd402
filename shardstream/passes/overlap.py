"""The warning for a split that puts overlapping sequence windows of one text in several parts."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.errors import ShardstreamWarning
from shardstream.stages.base import Stage
from shardstream.stages.corpus import Corpus
from shardstream.stages.cutting import Window
from shardstream.stages.ordering import Picked, Shuffle, Slice
from shardstream.stages.sliding import Sliding


class _Windows(NamedTuple):
    """Describes elements that are sequence windows of `length` values, `step` values apart."""

    length: int
    step: int
    files: int | None
    """How many files they are cut from, or None if they are cut from other elements."""
    in_order: bool = True


def warn_of_overlap(stage: Stage, shuffle: bool, keyed_parts: Indices | None = None) -> None:
    """Warns if the parts of a split of `stage` share many values.

    `keyed_parts` has each element's part, where `by=` or `group=` chose it. Consecutive ranges
    share values only at their ends, and windows that share one value (the usual shift between
    inputs and labels) share no prediction. Neither counts.
    """
    for windows in _windows_of(stage):
        if windows.length - windows.step > 1 and _are_scattered(windows, shuffle, keyed_parts):
            warnings.warn(
                f"The elements are windows of {windows.length:,} values that overlap by "
                f"{windows.length - windows.step:,}, so this split puts the same values in several "
                "parts. Split into ranges with shuffle=False, before any shuffle, or raise step= "
                "until the windows are apart.",
                ShardstreamWarning,
                stacklevel=4,
            )
            return


def _are_scattered(windows: _Windows, shuffle: bool, parts: Indices | None) -> bool:
    """Whether neighbouring windows often fall in different parts."""
    if parts is None:
        return shuffle or not windows.in_order
    if windows.files is None or not windows.in_order:
        return False  # Which elements are neighbours is not known, so the key is trusted.
    sizes = np.bincount(parts)
    # No window spans two files, and ranges too have a border for each part.
    borders = np.count_nonzero(parts[1:] != parts[:-1]) - windows.files - len(sizes)
    reach = (windows.length - 1) // windows.step
    return bool(4 * borders * reach > sizes.min())


def _windows_of(stage: Stage) -> Iterator[_Windows]:
    """Yields the geometry of each source of sequence windows among the stage's elements.

    A slice or a list of positions spreads the windows out, and a shuffle loses their order.
    """
    if isinstance(stage, Window | Sliding):
        yield _Windows(stage.size, stage.step, None)
    if isinstance(stage, Corpus) and (window := stage.manifest.format.length_and_step):
        records = np.diff(stage.manifest.file_starts)
        if records.max(initial=0) > 1:
            yield _Windows(*window, len(records))
    for windows in (found for earlier in stage.inputs for found in _windows_of(earlier)):
        if isinstance(stage, Slice) and windows.in_order:
            yield windows._replace(step=windows.step * abs(stage.step))
        elif isinstance(stage, Picked) and windows.in_order and len(stage.indices) > 1:
            gap = int(np.median(np.diff(np.sort(stage.indices)).tolist()))
            in_order = bool((np.diff(stage.indices) >= 0).all())
            yield windows._replace(step=windows.step * max(gap, 1), in_order=in_order)
        else:
            yield windows._replace(in_order=False) if isinstance(stage, Shuffle) else windows
