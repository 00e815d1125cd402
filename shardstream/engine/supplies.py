"""What tasks need at hand before they start: shards in the cache, and computed chunks.

Plans tell both in advance, so they are asked for a window ahead and each is made once.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.engine.store import ChunkStore
from shardstream.engine.tasks import Compute, Job, Output, Read, Task
from shardstream.stages.base import Epoch, Stage, Trait, sources_of
from shardstream.stages.chunked import Chunked
from shardstream.stages.files import Corpus
from shardstream.stages.ordering import Picked, Shuffle
from shardstream.stages.reading import Given

Ranged = TypeVar("Ranged", Read, Compute)

_STRETCH_BYTES = 64 << 20
_STRETCHES = 8


class Supplies:
    """`start` begins a task whose shards are in the cache, and `depth` says how many may wait."""

    def __init__(
        self, job: Job, start: Callable[[Task], Iterator[Output]], depth: int, threads: int
    ) -> None:
        self._job = job
        self._start = start
        scattered = _before(job.stages, lambda stage: isinstance(stage, Shuffle | Picked))
        self._exposed = _before(job.stages, lambda stage: Trait.USER in stage.adds)
        """The stages whose elements a user's function may change."""
        self._stores: dict[Stage, ChunkStore] = {
            stage: ChunkStore(stage, self._compute, stage in scattered, depth)
            for stage in job.stages
            if isinstance(stage, Chunked)
        }
        self._fetchers: dict[Stage, Any] = {
            stage: stage.reader.fetcher(threads)
            for stage in job.stages
            if isinstance(stage, Corpus) and stage.reader.needs_fetching
        }

    def __bool__(self) -> bool:
        return bool(self._stores or self._fetchers)

    def stretches(self, whole: Ranged, world: int) -> Iterator[range]:
        """The task's units a stretch at a time, each given once its shards are in the cache."""
        units, size, held = whole.units, 1, 0.0
        ahead: deque[tuple[range, float, list[Any]]] = deque()
        while units or ahead:
            for _ in range(2):  # The lead grows a stretch at a time, so the first is not delayed.
                if units and held < 1:
                    stretch, units = units[:size], units[size:]
                    cost, share, handles = self._announce(replace(whole, units=stretch))
                    # Ranks share a window, so each gets through it `world` times as fast.
                    ahead.append((stretch, cost * world, handles))
                    held += cost * world
                    size = max(1, min(4 * size, int(size / max(share * world, 1e-9)), 1 << 16))
            stretch, cost, handles = ahead.popleft()
            for handle in handles:
                handle.wait()
            yield stretch
            held -= cost

    def given(self, task: Task) -> dict[tuple[int, Epoch], Given]:
        """The task's elements of chunked stages."""
        if not self._stores:
            return {}
        return {
            (self._job.numbers[stage], epoch): self._stores[stage].given(
                positions, epoch, lendable=stage not in self._exposed
            )
            for (stage, epoch), positions in self._needs(task).items()
            if stage in self._stores
        }

    def forget(self) -> None:
        for store in self._stores.values():
            store.clear()

    def close(self) -> None:
        self.forget()
        for fetcher in self._fetchers.values():
            fetcher.close()

    def _announce(self, task: Task) -> tuple[float, float, list[Any]]:
        """Asks for the task's needs. Gives their share of the lead, and of one stretch."""
        cost, fetched, handles = 0.0, 0.0, []
        for (stage, epoch), positions in self._needs(task).items():
            if store := self._stores.get(stage):
                store.expect(positions, epoch)
                cost += len(positions) / store.lead
            elif fetcher := self._fetchers.get(stage):
                handles.append(fetcher.request(positions))
                nbytes = len(positions) * (stage.weight or 1)
                cost, fetched = cost + nbytes / max(fetcher.room, 1), fetched + nbytes
        return cost, max(cost * _STRETCHES, fetched / _STRETCH_BYTES), handles

    def _needs(self, task: Task) -> dict[tuple[Stage, Epoch], Indices]:
        needs: dict[tuple[Stage, Epoch], list[Indices]] = {}
        for request in task.requests(self._job):
            for source in sources_of(request):
                needs.setdefault((source.stage, source.epoch), []).append(source.positions)
        return {key: np.concatenate(parts) for key, parts in needs.items()}

    def _compute(
        self, chain: Stage, numbers: Iterable[int], epoch: Epoch
    ) -> list[Iterator[Output]]:
        tasks = [Compute(self._job.numbers[chain], epoch, range(n, n + 1)) for n in numbers]
        started = []
        for task, (_, _, handles) in zip(tasks, list(map(self._announce, tasks)), strict=True):
            for handle in handles:
                handle.wait()
            started.append(self._start(task))
        return started


def _before(stages: list[Stage], matches: Callable[[Stage], bool]) -> set[Stage]:
    """The stages that lead to one that matches."""
    found: set[Stage] = set()
    for stage in reversed(stages):
        if stage in found or matches(stage):
            found.update(stage.inputs)
    return found
