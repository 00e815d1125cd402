"""`Dataset.counted`: giving a dataset a length again after `filter`, `pack` and the like.

Each chain that changes the number of elements is run once, and the number that each of its chunks
makes is kept. With those counts, any position can be traced to the chunk that makes it.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from shardstream.blocks.columns import Dense
from shardstream.errors import UsageError
from shardstream.export.lease import hold_shared_lock
from shardstream.indexer.progress import notebook_progress
from shardstream.passes.cloning import cloned
from shardstream.passes.counts_file import Counts, read_counts, write_counts
from shardstream.passes.reuse import Reuse
from shardstream.passes.run import Pass
from shardstream.stages.base import FIRST, Epoch, Stage, StageFlag, fingerprint
from shardstream.stages.chain import ChainStage, OneToMany, Piece
from shardstream.stages.evaluate import Evaluator
from shardstream.stages.ordering import Shuffle, Subset
from shardstream.stages.precomputed import Counted, Generated
from shardstream.storage.atomic import writing
from shardstream.storage.filesystem import is_url

_ADVICE = "Order the stages as open → map → filter → pack → counted → shuffle → random_map → batch."
_MAX_CHECKED_CHUNKS = 8


class _CountChunk(ChainStage):
    """Ends a chain, and turns each chunk into one element: [its element count, its bytes]."""

    call = "counted()"
    ignores_chunk_ends = False

    def process(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        totals = np.zeros((1, 2), np.int64)
        for block, _ in pieces:
            totals += len(block), block.nbytes
        yield Piece(Dense(totals), np.zeros(1, np.int64))


@dataclass
class _ChainCounter:
    """Counts the chains of a pipeline, and rebuilds the pipeline around the counts.

    `stored` is what the counts file holds, and `reuse` decides which of those still apply. `used`
    collects the counts that the pipeline ends up with, to be saved.
    """

    data_pass: Pass
    reuse: Reuse | None = None
    stored: dict[str, Counts] = field(default_factory=dict)
    used: dict[str, Counts] = field(default_factory=dict)
    _known: dict[Stage, Counts] = field(default_factory=dict)

    def with_length(self, stage: Stage, pinned: bool = False) -> Stage:
        """Returns a stage with the same elements in the same order, whose length is known.

        `pinned` says that a later stage, such as `take`, keeps shuffles at their first order.
        """
        if stage.length is not None:
            return stage
        if isinstance(stage, Shuffle):
            raise UsageError(f"counted() must come before {stage.call}, not after it. {_ADVICE}")
        if isinstance(stage, Generated):
            return Generated(stage.fn, int(self._counts_once(stage, stage).counts.sum()))
        pinned = pinned or (isinstance(stage, Subset) and stage.pins)
        if not isinstance(stage, ChainStage):
            return stage.with_inputs([self.with_length(inner, pinned) for inner in stage.inputs])
        top = self.with_length(stage.chain.base, pinned)
        for member in stage.chain.stages:
            if isinstance(member, OneToMany):
                _check_same_every_epoch(member, top, pinned)
            top = member.with_inputs([top])
        assert isinstance(top, ChainStage)
        if top.length is not None:
            return top
        counts = self._counts_once(stage, top)
        return Counted(top, counts.counts, counts.nbytes)

    def _counts_once(self, original: Stage, rebuilt: ChainStage | Generated) -> Counts:
        """The counts of a chain. One that the pipeline uses twice is counted only once."""
        if original not in self._known:
            self._known[original] = self._stored_or_new(rebuilt)
        return self._known[original]

    def _stored_or_new(self, stage: ChainStage | Generated) -> Counts:
        """The stored counts of a chain if they may be reused, and else new ones."""
        if (reuse := self.reuse) is None:
            return self._count(stage)
        size = stage.chain.size if isinstance(stage, ChainStage) else None
        now = reuse.recipe(stage, size)
        # Chains that differ only in their functions are told apart by their order.
        name = f"{now.settings}/{sum(used.startswith(now.settings) for used in self.used)}"
        name_in_version_1 = fingerprint(stage, size, str(reuse.key))
        found = name if name in self.stored else name_in_version_1
        if (counts := self.stored.get(found)) is not None:
            if reuse.allows(stage, now, counts.recipe, partial(_agrees, counts)):
                self.used[found] = counts
                return counts
        elif self.stored:
            reuse.refuse("it has no counts for this corpus with these stages, settings and key=")
        counts = self._count(stage)
        self.used[name] = counts._replace(recipe=reuse.recipe(stage, size, ran=True))
        return counts

    def _count(self, stage: Stage) -> Counts:
        """Runs a chain or a generator to its end, and counts its elements.

        In this process it runs on copies of the functions, as it would on workers, so that a
        function with state starts afresh in the first epoch.
        """
        if isinstance(stage, Generated) or (
            self.data_pass.workers == 0 and self.data_pass.executor is None
        ):
            stage = cloned(stage)[0]
        if isinstance(stage, Generated):
            with notebook_progress("Counting", None):
                return Counts(np.array([sum(1 for _ in stage.elements())]), 0)
        counter, rows = _CountChunk(stage), []
        with notebook_progress("Counting", counter.chain.count) as advance:
            for block in self.data_pass.blocks(counter, alone=self.reuse is not None):
                rows.append(block.elements()[0])
                advance(1)
        totals = np.array(rows, np.int64).reshape(-1, 2)
        return Counts(totals[:, 0].copy(), int(totals[:, 1].sum()))


def _check_same_every_epoch(stage: OneToMany, before: Stage, pinned: bool) -> None:
    """Raises unless the input of `stage` is finite and the same in every epoch."""
    if StageFlag.ENDLESS in before.flags:
        raise UsageError(f"counted() cannot count {stage.call} on an endless dataset. Repeat last.")
    reshuffled = StageFlag.RESHUFFLED in before.flags and not pinned
    if reshuffled or StageFlag.RANDOM in before.flags:
        drawing = "random_map, map(seed=), collate= or a random crop"
        cause = "shuffle or sample" if reshuffled else drawing
        raise UsageError(
            f"counted() cannot count {stage.call} after {cause}, since the counts would "
            f"change with the epoch. {_ADVICE}"
        )


def _agrees(stored: Counts, copy: Stage) -> bool:
    """Whether a few chunks, made again with this copy of the chain, have the stored counts."""
    assert isinstance(copy, ChainStage)
    if len(stored.counts) != copy.chain.count:
        return False
    checks = min(_MAX_CHECKED_CHUNKS, -(-copy.chain.count // 16))
    spare, _ = cloned(copy)
    for number in _chunks_to_check(copy, checks):
        if (count := _count_of(copy, number)) != stored.counts[number]:
            # A function with state gives the same counts only from the start, in order.
            stateful = _count_of(copy, number) != count
            return stateful and all(_count_of(spare, n) == stored.counts[n] for n in range(checks))
    return True


def _count_of(stage: Stage, number: int) -> int:
    assert isinstance(stage, ChainStage)
    return sum(map(len, Evaluator().chunk(stage.chain, number, FIRST)))


def _chunks_to_check(stage: ChainStage, checks: int) -> list[int]:
    """Picks `checks` chunks from all over the chain, to be counted again.

    Each is the first of a run, since a run may only be readable from its start.
    """
    chunks = stage.chain
    starts = chunks.layout.bounds[:-1] if chunks.layout else np.arange(chunks.count)
    if len(starts) < checks:
        return list(range(checks))
    return [int(starts[k * len(starts) // checks]) for k in range(checks)]


def counted(root: Stage, path: Any, key: Any, data_pass: Pass) -> Stage:
    """Returns `root` with a length. With a path, the counts are read from there or stored there."""
    if root.length is not None or path is None:
        return _ChainCounter(data_pass).with_length(root)
    if is_url(os.fspath(path)):
        raise UsageError(f"Counts cannot be kept at a URL, {path}. Give a path that ranks share.")
    path = os.path.abspath(os.path.expanduser(path))
    saving = f"The counts {path}", "Give counted() another path, or none."
    reuse = Reuse(root, key, path)
    with ExitStack() as stack:
        stored = read_counts(path)
        folder, name = os.path.split(path)
        if stored is None or os.access(folder, os.W_OK):
            with writing(*saving):  # Of several ranks, the first counts and the others wait here.
                stack.enter_context(hold_shared_lock(os.path.join(folder, f".{name}.lock")))
            stored = read_counts(path)
        counter = _ChainCounter(data_pass, reuse, stored or {})
        stage = counter.with_length(root)
        if any(counts is not (stored or {}).get(name) for name, counts in counter.used.items()):
            with writing(*saving):
                write_counts(path, counter.used)
        reuse.mark_taken()
        return stage
