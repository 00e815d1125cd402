"""Ascending subsets of `range(total)`, in constant memory but for `Listed`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from shardstream import _core
from shardstream.order.arithmetic import Positions, hashed_below, scale


@dataclass(frozen=True, eq=False)
class Selection(ABC):
    total: int
    count: int

    @abstractmethod
    def __call__(self, positions: Positions) -> Positions:
        """The members with these ranks."""

    def below(self, bounds: Positions) -> Positions:
        """How many members lie below each bound. This way needs them to be evenly spread."""
        ranks = scale(bounds, self.count, max(self.total, 1))
        for step, look in (1, 0), (-1, -1):
            moving = np.arange(len(bounds))
            while len(moving):
                probes = ranks[moving] + look
                moving = moving[(probes >= 0) & (probes < self.count)]
                moving = moving[(self(ranks[moving] + look) < bounds[moving]) == (step > 0)]
                ranks[moving] += step
        return ranks

    def stored(self) -> dict[str, Any]:
        return {"kind": type(self).__name__.lower(), **asdict(self)}


@dataclass(frozen=True, eq=False)
class Span(Selection):
    start: int
    step: int = 1

    def __call__(self, positions: Positions) -> Positions:
        return positions * self.step + self.start

    def below(self, bounds: Positions) -> Positions:
        return np.clip(-((self.start - bounds) // self.step), 0, self.count)


@dataclass(frozen=True, eq=False)
class Around(Selection):
    """Everything but a gap that begins at `gap`."""

    gap: int

    def __call__(self, positions: Positions) -> Positions:
        return positions + (positions >= self.gap) * (self.total - self.count)

    def below(self, bounds: Positions) -> Positions:
        return bounds - np.clip(bounds - self.gap, 0, self.total - self.count)


@dataclass(frozen=True, eq=False)
class Draw(Selection):
    """One position from each of `count` near-equal runs or, with `rest`, all the others."""

    key: int
    rest: bool

    def __call__(self, positions: Positions) -> Positions:
        if not self.rest:
            return self._drawn(positions)
        runs = self.total - self.count
        run = scale(positions, runs, self.count, addend=runs - 1)
        return positions + run + (positions + run >= self._drawn(run))

    def _drawn(self, run: Positions) -> Positions:
        runs = self.total - self.count if self.rest else self.count
        start = scale(run, self.total, runs)
        return start + hashed_below(self.key, run, scale(run + 1, self.total, runs) - start)


def draw(total: int, count: int, key: int) -> tuple[Draw, Draw]:
    """`count` positions from all over `range(total)`, and the others."""
    many = 2 * count > total  # The smaller side is the one drawn, so that no run is of one.
    return Draw(total, count, key, many), Draw(total, total - count, key, not many)


@dataclass(frozen=True, eq=False)
class Fold(Selection):
    """One position from each run of `folds` or, with `rest`, all the others."""

    key: int
    folds: int
    fold: int
    rest: bool

    def __call__(self, positions: Positions) -> Positions:
        run, within = np.divmod(positions, self.folds - 1 if self.rest else 1)
        turn = hashed_below(self.key, run, self.folds) * (run < self.total // self.folds)
        chosen = (self.fold + turn) % self.folds  # A short last run goes to the first folds.
        within = within + (within >= chosen) if self.rest else chosen
        members: Positions = run * self.folds + within
        return members


@dataclass(frozen=True, eq=False)
class Listed(Selection):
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
    """The chain of selections that gave `stored`. Raises ValueError if there is none."""
    kinds: dict[str, Any] = {"span": Span, "around": Around, "draw": Draw, "fold": Fold}
    chain: list[Selection] = []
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
        chain.append(selection)
        total = selection.count
    return chain
