"""Splitting a dataset into parts that are disjoint, cover it and keep its order."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

from shardstream.arguments import whole, worker_count
from shardstream.blocks.columns import Indices
from shardstream.errors import UsageError
from shardstream.order import assignment
from shardstream.order.arithmetic import key_of
from shardstream.order.selections import Around, Fold, Selection, Span, draw, listed
from shardstream.passes.key_hashes import key_hashes
from shardstream.passes.overlap import warn_of_overlap
from shardstream.passes.run import Pass
from shardstream.stages.base import Stage, StageFlag, walk
from shardstream.stages.keys import SplitKeys
from shardstream.stages.lengths import exact_length
from shardstream.stages.on_error import refuse_replacing
from shardstream.stages.ordering import Part


@dataclass
class Splitter:
    """Splits one dataset into named parts or into folds, with the options of `Dataset.split`.

    With `by`, `group` or `stratify`, it makes a pass to read each element's keys. Without, the
    parts follow from the positions and the seed, and nothing is read.
    """

    stage: Stage
    seed: int = 0
    by: Any = None
    group: Any = None
    stratify: Any = None
    shuffle: bool = True
    workers: int | str = "auto"
    executor: Any = None

    def __post_init__(self) -> None:
        """Refuses options that conflict, and datasets whose parts would leak into each other."""
        self._pass = Pass(worker_count(self.workers), self.executor)
        self.seed = whole("seed", self.seed, None)
        self._keys = [key for key in (self.by, self.group, self.stratify) if key is not None]
        """What must be read of each element to assign it to a part."""
        self._grouped = self.by is not None or self.group is not None
        """Whether elements of one key stay in one part."""
        refuse_replacing(self.stage, "could be in another part of the split", "Split")
        flags = self.stage.flags
        if StageFlag.REPEATED in flags:
            raise UsageError(
                "A split after sample, repeat or mix would put an element on both sides. "
                "Split first."
            )
        if StageFlag.RESHUFFLED in flags:
            raise UsageError(
                "This dataset's order changes with the epoch, so its parts would too. Split first, "
                "then shuffle."
            )
        if StageFlag.MULTIPLIED in flags and self.shuffle and not self._grouped:
            raise UsageError(
                "An earlier stage makes several elements of one, so a random split would leak "
                "between the parts. Split before it, or keep them together with by= or group=."
            )
        if self.by is not None and (self.group is not None or self.stratify is not None):
            raise UsageError("by= decides alone. To keep keys together and stratify, use group=.")
        if self._keys and not self.shuffle:
            raise UsageError("shuffle=False cuts ranges, so it takes no by=, group= or stratify=.")
        self._total = exact_length(self.stage, "A split")

    def split(self, sizes: Mapping[Any, Any]) -> dict[Any, Stage]:
        """Returns a part for each name in `sizes`, whose values are fractions or counts."""
        total = self._total
        counts, fractions = _part_sizes(sizes, total)
        if self.by is None:
            _check_not_empty(dict(zip(sizes, counts, strict=True)), total)
        assigned = self._assign(counts, fractions) if self._keys else None
        if assigned is not None:
            parts = self._parts_from(assigned, list(sizes))
        elif self.shuffle:
            parts, rest = [], self.stage
            for number in range(len(counts) - 1, 0, -1):
                drawn, others = draw(rest.length or 0, counts[number], key_of(self._salt, number))
                parts, rest = [Part(rest, drawn), *parts], Part(rest, others)
            parts = [rest, *parts]
        else:
            parts = [Part(self.stage, span) for span in self._spans(counts)]
        warn_of_overlap(self.stage, self.shuffle, assigned if self._grouped else None)
        return dict(zip(sizes, parts, strict=True))

    def folds(self, k: int) -> list[tuple[Stage, Stage]]:
        """Returns `k` (train, test) pairs. Each element is in the test part of exactly one."""
        total = self._total
        counts = [len(range(fold, total, k)) for fold in range(k)]
        _check_not_empty(dict(enumerate(counts)), total)
        folds = self._assign(counts, [1 / k] * k) if self._keys else None
        warn_of_overlap(self.stage, self.shuffle, folds if self._grouped else None)
        if folds is not None:
            tests = self._parts_from(folds, range(k))
            trains = [Part(self.stage, listed(total, np.flatnonzero(folds != n))) for n in range(k)]
            return list(zip(trains, tests, strict=True))
        pairs: list[tuple[Stage, Stage]] = []
        for fold, span in enumerate(self._spans(counts)):
            train: Selection = Around(total, total - span.count, span.start)
            test: Selection = span
            if self.shuffle:
                train = Fold(total, train.count, self._salt, k, fold, rest=True)
                test = Fold(total, test.count, self._salt, k, fold, rest=False)
            pairs.append((Part(self.stage, train), Part(self.stage, test)))
        return pairs

    @property
    def _salt(self) -> int:
        """The key of the split's hashes, from the seed and the number of earlier splits.

        If a part were split by the hashes that made it, all its keys would fall on one side.
        """
        return key_of("split", self.seed, sum(isinstance(s, Part) for s in walk(self.stage)))

    def _spans(self, counts: Sequence[int]) -> list[Span]:
        """Consecutive ranges of positions with these sizes."""
        starts = accumulate(counts, initial=0)
        return [Span(self._total, stop - start, start) for start, stop in pairwise(starts)]

    def _assign(self, counts: Sequence[int], fractions: Sequence[float] | None) -> Indices:
        """Reads every element's keys, and returns the number of each element's part."""
        if self.by is not None and fractions is None:
            raise UsageError("by= takes fractions, which still hold when the corpus grows.")
        keys = key_hashes(SplitKeys.over(self.stage, self._keys), len(self._keys), self._pass)
        if self.by is not None:
            return assignment.by_hash(keys[0], fractions or (), self._salt)
        if len(self._keys) == 2:
            return assignment.by_group_and_stratum(keys[0], keys[1], counts, self._salt)
        assign = assignment.by_stratum if self.group is None else assignment.by_group
        return assign(keys[0], counts, self._salt)

    def _parts_from(self, parts: Indices, names: Sequence[Any]) -> list[Stage]:
        """Makes a stage for each part, given each element's part number. None may be empty."""
        members = [np.flatnonzero(parts == number) for number in range(len(names))]
        for name, some in zip(names, members, strict=True):
            if not len(some):
                raise UsageError(
                    f"Part {name!r} would be empty: there are too few distinct keys for these "
                    "sizes. Make it larger, or use "
                    + ("a finer key." if self.by is None else "group=, which suits a few keys.")
                )
        return [Part(self.stage, listed(self._total, some)) for some in members]


def _part_sizes(sizes: Mapping[Any, Any], total: int) -> tuple[list[int], list[float] | None]:
    """Checks `sizes`, and returns each part's count, and the fractions if those were given."""
    values = list(sizes.values()) if isinstance(sizes, Mapping) else []
    given = [value for value in values if value is not None]
    numbers = all(isinstance(v, Real) and not isinstance(v, bool) and not v < 0 for v in given)
    if numbers and given and len(values) > 1 and len(values) - len(given) <= 1:
        in_counts = all(isinstance(value, Integral) for value in given)
        rest = (total if in_counts else 1) - sum(given)
        filled = [rest if value is None else value for value in values]
        if rest >= -1e-9 and (None in values or math.isclose(rest, 0, abs_tol=1e-9)):
            if in_counts:
                return list(map(int, filled)), None
            # Rounding from the end gives the last part, the test part, its own nearest size.
            tails = [
                round(total * tail) for tail in accumulate(map(float, filled[:0:-1]), initial=0.0)
            ]
            return [b - a for a, b in pairwise([*tails, total])][::-1], list(map(float, filled))
    raise UsageError(
        f"Cannot split {total:,} elements as {sizes}. Give two or more parts, as fractions that "
        "sum to 1, or as counts with one None for the rest."
    )


def _check_not_empty(counts: Mapping[Any, int], total: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise UsageError(f"Part {name!r} of {total:,} elements would be empty. Make it larger.")
