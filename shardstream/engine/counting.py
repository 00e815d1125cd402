"""Giving a dataset its length back, by counting what each chunk of its chains makes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardstream.blocks.columns import Dense
from shardstream.engine.counts import Counts, read_counts, write_counts
from shardstream.engine.passes import Pass
from shardstream.errors import UsageError
from shardstream.stages.base import FIRST, Epoch, Stage, Trait, fingerprint
from shardstream.stages.chunked import Counted, Generated
from shardstream.stages.local import Expansion, Local, Piece
from shardstream.stages.ordering import Shuffle, Subset
from shardstream.stages.reading import Reading
from shardstream.storage.store import is_url
from shardstream.storage.writing import alone, writing

_ORDER = "Order the stages as open → map → filter → pack → counted → shuffle → random_map → batch."
_SPOT_CHECKS = 8


class _Tally(Local):
    """One element for each chunk: how many it has, and their bytes."""

    @property
    def call(self) -> str:
        return "counted()"

    @property
    def seamless(self) -> bool:
        return False

    def flow(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        tally = np.zeros((1, 2), np.int64)
        for block, _ in pieces:
            tally += len(block), block.nbytes
        yield Piece(Dense(tally), np.zeros(1, np.int64))


@dataclass
class _Counter:
    how: Pass
    key: str
    stored: dict[str, Counts] | None
    used: dict[str, Counts] = field(default_factory=dict)

    def rebuilt(self, stage: Stage, pinned: bool = False) -> Stage:
        """The same elements in the same order, with a length."""
        if stage.length is not None:
            return stage
        if isinstance(stage, Shuffle):
            raise UsageError(f"counted() must come before {stage.call}, not after it. {_ORDER}")
        if isinstance(stage, Generated):
            return Generated(stage.fn, int(self._counts(stage).counts.sum()))
        pinned = pinned or (isinstance(stage, Subset) and stage.pins)
        if not isinstance(stage, Local):
            return stage.over([self.rebuilt(inner, pinned) for inner in stage.inputs])
        top = self.rebuilt(stage.chunks.base, pinned)
        for link in stage.chunks.chain:
            if isinstance(link, Expansion):
                _check_steady(link, top, pinned)
            top = link.over([top])
        assert isinstance(top, Local)
        return top if top.length is not None else Counted(top, *self._counts(top))

    def _counts(self, stage: Local | Generated) -> Counts:
        size = stage.chunks.size if isinstance(stage, Local) else None
        name = fingerprint(stage, size, self.key)
        counts = self.used.get(name) or (self.stored or {}).get(name)
        if counts is None or (isinstance(stage, Local) and not _agrees(stage, counts)):
            counts = self._count(stage)
        self.used[name] = counts
        return counts

    def _count(self, stage: Local | Generated) -> Counts:
        if isinstance(stage, Generated):
            return Counts(np.array([sum(1 for _ in stage.elements())]), 0)
        blocks = self.how.blocks(_Tally(stage), alone=self.stored is not None)
        tallies = np.array([block.elements()[0] for block in blocks], np.int64).reshape(-1, 2)
        return Counts(tallies[:, 0].copy(), int(tallies[:, 1].sum()))


def _check_steady(stage: Expansion, before: Stage, pinned: bool) -> None:
    if Trait.ENDLESS in before.traits:
        raise UsageError(f"counted() cannot count {stage.call} on an endless dataset. Repeat last.")
    reshuffled = Trait.RESHUFFLED in before.traits and not pinned
    if reshuffled or Trait.RANDOM in before.traits:
        cause = "shuffle" if reshuffled else "random_map"
        raise UsageError(
            f"counted() cannot count {stage.call} after {cause}, since the counts would "
            f"change with the epoch. {_ORDER}"
        )


def _agrees(stage: Local, stored: Counts) -> bool:
    """Functions cannot be compared, so a few chunks are made again."""
    chunks = stage.chunks
    if len(stored.counts) != chunks.count:
        return False
    checks = min(_SPOT_CHECKS, -(-chunks.count // 16))
    return all(
        sum(map(len, Reading().chunk(chunks, number, FIRST))) == stored.counts[number]
        for number in _spots(stage, checks)
    )


def _spots(stage: Local, checks: int) -> list[int]:
    """The first chunks of runs from all over, since a run may only be readable from its start."""
    chunks = stage.chunks
    starts = chunks.layout.bounds[:-1] if chunks.layout else np.arange(chunks.count)
    if len(starts) < checks:
        return list(range(checks))
    return [int(starts[k * len(starts) // checks]) for k in range(checks)]


def counted(root: Stage, path: Any, key: Any, how: Pass) -> Stage:
    if root.length is not None or path is None:
        return _Counter(how, str(key), None).rebuilt(root)
    if is_url(os.fspath(path)):
        raise UsageError(f"Counts cannot be kept at a URL, {path}. Give a path that ranks share.")
    path = os.path.abspath(os.path.expanduser(path))
    saving = f"The counts {path}", "Give counted() another path, or none."
    with ExitStack() as stack:
        stored = read_counts(path)
        folder, name = os.path.split(path)
        if stored is None or os.access(folder, os.W_OK):
            with writing(*saving):  # Of several ranks, the first counts and the others wait here.
                stack.enter_context(alone(os.path.join(folder, f".{name}.lock")))
            stored = read_counts(path)
        counter = _Counter(how, str(key), stored or {})
        stage = counter.rebuilt(root)
        if any(counts is not (stored or {}).get(name) for name, counts in counter.used.items()):
            with writing(*saving):
                write_counts(path, counter.used)
        return stage
