"""Selections: the ascending subsets of `range(total)` that the parts of a split are made of.

All but `Listed` are a few numbers, from which any member can be computed. A split's manifest stores
them by their classes' and fields' names, so those must not change.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.order.arithmetic import Positions, hashed_below, scale


@dataclass(frozen=True, eq=False)
class Selection(ABC):
    """`count` of the positions in `range(total)`. Calling it gives the members by their indices."""

    total: int
    count: int

    @abstractmethod
    def __call__(self, positions: Positions) -> Positions:
        """The members at these indices, where index 0 is the smallest member."""

    def below(self, bounds: Positions) -> Positions:
        """How many members lie below each bound.

        This default guesses from the proportion and corrects the guess step by step, so it is quick
        only if the members are evenly spread.
        """
        counts = scale(bounds, self.count, max(self.total, 1))
        for step, look in (1, 0), (-1, -1):
            moving = np.arange(len(bounds))
            while len(moving):
                probes = counts[moving] + look
                moving = moving[(probes >= 0) & (probes < self.count)]
                moving = moving[(self(counts[moving] + look) < bounds[moving]) == (step > 0)]
                counts[moving] += step
        return counts

    def stored(self) -> dict[str, Any]:
        """The selection as a manifest stores it. `restore` reads it back."""
        return {"kind": type(self).__name__.lower(), **asdict(self)}


@dataclass(frozen=True, eq=False)
class Span(Selection):
    """Every `step`th position from `start`.

    >>> span = Span(total=10, count=3, start=2, step=3)
    >>> span(np.arange(3)), span.below(np.array([2, 6, 10]))
    (array([2, 5, 8]), array([0, 2, 3]))
    """

    start: int
    step: int = 1

    def __call__(self, positions: Positions) -> Positions:
        return positions * self.step + self.start

    def below(self, bounds: Positions) -> Positions:
        return np.clip(-((self.start - bounds) // self.step), 0, self.count)


@dataclass(frozen=True, eq=False)
class Around(Selection):
    """Every position but `total - count` consecutive ones, which begin at `gap`.

    >>> Around(total=6, count=4, gap=1)(np.arange(4))
    array([0, 3, 4, 5])
    """

    gap: int

    def __call__(self, positions: Positions) -> Positions:
        return positions + (positions >= self.gap) * (self.total - self.count)

    def below(self, bounds: Positions) -> Positions:
        return bounds - np.clip(bounds - self.gap, 0, self.total - self.count)


@dataclass(frozen=True, eq=False)
class Draw(Selection):
    """A random sample that is spread evenly: one position from each of `count` near-equal groups.

    With `rest`, it is all the positions that such a sample leaves.
    """

    key: int
    rest: bool

    def __call__(self, positions: Positions) -> Positions:
        if not self.rest:
            return self._drawn(positions)
        groups = self.total - self.count
        group = scale(positions, groups, self.count, addend=groups - 1)
        return positions + group + (positions + group >= self._drawn(group))

    def _drawn(self, group: Positions) -> Positions:
        """The position that is drawn from each of these groups."""
        groups = self.total - self.count if self.rest else self.count
        start = scale(group, self.total, groups)
        return start + hashed_below(self.key, group, scale(group + 1, self.total, groups) - start)


def draw(total: int, count: int, key: int) -> tuple[Draw, Draw]:
    """Selections of `count` positions from all over `range(total)`, and of all the others.

    Three of nine are one of 0 to 2, one of 3 to 5, and one of 6 to 8:

    >>> drawn, others = draw(total=9, count=3, key=1)
    >>> drawn(np.arange(3)), others(np.arange(6))
    (array([1, 5, 7]), array([0, 2, 3, 4, 6, 8]))
    """
    many = 2 * count > total  # Drawing the smaller side gives each group two or more.
    return Draw(total, count, key, many), Draw(total, total - count, key, not many)


@dataclass(frozen=True, eq=False)
class Fold(Selection):
    """The test set of fold number `fold`, or with `rest` its training set.

    The test set has one position from each group of `folds` consecutive ones. So the test sets of
    all the folds cover every position once:

    >>> [Fold(6, 2, key=1, folds=3, fold=k, rest=False)(np.arange(2)) for k in range(3)]
    [array([1, 5]), array([2, 3]), array([0, 4])]
    """

    key: int
    folds: int
    fold: int
    rest: bool

    def __call__(self, positions: Positions) -> Positions:
        group, within = np.divmod(positions, self.folds - 1 if self.rest else 1)
        turn = hashed_below(self.key, group, self.folds) * (group < self.total // self.folds)
        chosen = (self.fold + turn) % self.folds  # A short last group goes to the first folds.
        within = within + (within >= chosen) if self.rest else chosen
        members: Positions = group * self.folds + within
        return members


@dataclass(frozen=True, eq=False)
class Listed(Selection):
    """Any ascending `members`, held as an array. A manifest stores the array apart."""

    members: Positions

    def __call__(self, positions: Positions) -> Positions:
        return self.members[positions]

    def below(self, bounds: Positions) -> Positions:
        return np.searchsorted(self.members, bounds)

    def stored(self) -> dict[str, Any]:
        checksum = _core.crc32c(np.ascontiguousarray(self.members))
        return {"kind": "listed", "total": self.total, "count": self.count, "checksum": checksum}


def listed(total: int, members: Positions) -> Listed:
    return Listed(total, len(members), members)


def restore(total: int, stored: Sequence[Any], members: Positions | None) -> list[Selection]:
    """Rebuilds the selections that a manifest stores. Each selects from the one before it.

    `members` is the array of a `Listed`. Raises ValueError if an entry is unknown or does not fit.

    >>> restore(10, [{"kind": "span", "total": 10, "count": 3, "start": 2, "step": 1}], None)
    [Span(total=10, count=3, start=2, step=1)]
    """
    kinds: dict[str, Any] = {"span": Span, "around": Around, "draw": Draw, "fold": Fold}
    selections: list[Selection] = []
    for entry in stored:
        try:
            if entry["kind"] == "listed" and members is not None:
                selection: Selection = listed(total, members)
            else:
                selection = kinds[entry["kind"]](**{k: v for k, v in entry.items() if k != "kind"})
            first, last = selection(np.array([0, selection.count - 1]))
        except (LookupError, TypeError, ArithmeticError) as error:
            raise ValueError(f"unknown selection {entry!r}") from error
        if selection.stored() != entry or not 0 <= first <= last < selection.total == total:
            raise ValueError(f"selection {entry!r} does not fit {total} records")
        selections.append(selection)
        total = selection.count
    return selections
