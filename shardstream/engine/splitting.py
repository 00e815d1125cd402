"""Splits: parts that are disjoint, cover a dataset and keep its order."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.engine.passes import Pass
from shardstream.errors import UsageError
from shardstream.order import assignment
from shardstream.order.arithmetic import key_of
from shardstream.order.selections import Around, Fold, Span, draw, listed
from shardstream.stages.base import Stage, Trait, walk
from shardstream.stages.keys import keys_of
from shardstream.stages.lengths import exact_length
from shardstream.stages.ordering import Part


@dataclass(frozen=True)
class Splitter:
    stage: Stage
    seed: int
    by: Any
    group: Any
    stratify: Any
    shuffle: bool
    how: Pass

    def __post_init__(self) -> None:
        traits, together = self.stage.traits, self.by is not None or self.group is not None
        if Trait.REPEATED in traits:
            raise UsageError(
                "A split after repeat or mix would put an element on both sides. Split first."
            )
        if Trait.RESHUFFLED in traits:
            raise UsageError(
                "This dataset's order changes with the epoch, so its parts would too. Split first, "
                "then shuffle."
            )
        if Trait.MULTIPLIED in traits and self.shuffle and not together:
            raise UsageError(
                "An earlier stage makes several elements of one, so a random split would leak "
                "between the parts. Split before it, or keep them together with by= or group=."
            )
        if self.by is not None and (self.group is not None or self.stratify is not None):
            raise UsageError("by= decides alone. To keep keys together and stratify, use group=.")
        if self._keyed and not self.shuffle:
            raise UsageError("shuffle=False cuts ranges, so it takes no by=, group= or stratify=.")
        exact_length(self.stage, "A split")

    def split(self, sizes: Mapping[Any, Any]) -> dict[Any, Stage]:
        total = self._total
        counts, fractions = _counts(sizes, total)
        if self.by is None:
            _require_members(dict(zip(sizes, counts, strict=True)), total)
        if self._keyed:
            parts = self._listed(self._assign(counts, fractions), list(sizes))
        elif self.shuffle:
            parts, rest = [], self.stage
            for number in range(len(counts) - 1, 0, -1):
                drawn, others = draw(rest.length or 0, counts[number], key_of(self._key, number))
                parts, rest = [Part(rest, drawn), *parts], Part(rest, others)
            parts = [rest, *parts]
        else:
            parts = [Part(self.stage, span) for span in self._spans(counts)]
        return dict(zip(sizes, parts, strict=True))

    def folds(self, k: int) -> list[tuple[Stage, Stage]]:
        total = self._total
        counts = [len(range(fold, total, k)) for fold in range(k)]
        _require_members(dict(enumerate(counts)), total)
        if self._keyed:
            folds = self._assign(counts, [1 / k] * k)
            tests = self._listed(folds, range(k))
            trains = [Part(self.stage, listed(total, np.flatnonzero(folds != n))) for n in range(k)]
            return list(zip(trains, tests, strict=True))
        pairs: list[Any] = [
            (Fold(total, total - n, self._key, k, f, True), Fold(total, n, self._key, k, f, False))
            if self.shuffle
            else (Around(total, total - n, span.start), span)
            for f, (n, span) in enumerate(zip(counts, self._spans(counts), strict=True))
        ]
        return [(Part(self.stage, train), Part(self.stage, test)) for train, test in pairs]

    @property
    def _total(self) -> int:
        return self.stage.length or 0

    @property
    def _keyed(self) -> bool:
        return any(option is not None for option in (self.by, self.group, self.stratify))

    @property
    def _key(self) -> int:
        """A part is split by other hashes than made it, or all its keys would fall on one side."""
        return key_of("split", self.seed, sum(isinstance(s, Part) for s in walk(self.stage)))

    def _spans(self, counts: Sequence[int]) -> list[Span]:
        starts = accumulate(counts, initial=0)
        return [Span(self._total, stop - start, start) for start, stop in pairwise(starts)]

    def _assign(self, counts: Sequence[int], fractions: Sequence[float] | None) -> Indices:
        if self.by is not None and fractions is None:
            raise UsageError("by= takes fractions, which still hold when the corpus grows.")
        options = [key for key in (self.by, self.group, self.stratify) if key is not None]
        blocks = self.how.blocks(keys_of(self.stage, options), alone=False)
        keys = np.concatenate([np.zeros((0, len(options)), np.uint64), *map(_array, blocks)]).T
        if self.by is not None:
            return assignment.by_hash(keys[0], fractions or (), self._key)
        if len(options) == 2:
            return assignment.by_group_and_stratum(keys[0], keys[1], counts, self._key)
        assign = assignment.by_stratum if self.group is None else assignment.by_group
        return assign(keys[0], counts, self._key)

    def _listed(self, parts: Indices, names: Sequence[Any]) -> list[Stage]:
        members = [np.flatnonzero(parts == number) for number in range(len(names))]
        for name, some in zip(names, members, strict=True):
            if not len(some):
                raise UsageError(
                    f"Part {name!r} would be empty: there are too few distinct keys for these "
                    "sizes. Make it larger, or use "
                    + ("a finer key." if self.by is None else "group=, which suits a few keys.")
                )
        return [Part(self.stage, listed(self._total, some)) for some in members]


def _array(block: Any) -> Any:
    return block.array


def _counts(sizes: Mapping[Any, Any], total: int) -> tuple[list[int], list[float] | None]:
    """The size of each part, and the fractions if that is what was given."""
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


def _require_members(counts: Mapping[Any, int], total: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise UsageError(f"Part {name!r} of {total:,} elements would be empty. Make it larger.")
