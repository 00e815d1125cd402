"""Decides which shuffles and mixes keep their reads close, and whether the cache suffices.

A shuffle after `ds[mask]` can keep to the corpus's runs, as one after a split does. But that is
another order than a whole permutation, which people's results may rely on. So it is chosen only
where a whole permutation is too slow to use, and never for a shuffle that may serve as a split.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from shardstream.arguments import whole
from shardstream.order import lanes
from shardstream.order.interleave import Interleave
from shardstream.order.phases import Phase
from shardstream.stages.base import Stage, StageFlag, walk
from shardstream.stages.combining import Concat, Mix
from shardstream.stages.corpus import Corpus
from shardstream.stages.ordering import Picked, Shuffle
from shardstream.storage.cache import parse_size


def window_bytes_of(locality: str | int | None) -> int | None:
    """The size that a shuffle's `locality` gives, if it is one.

    >>> window_bytes_of("2KiB"), window_bytes_of(5000), window_bytes_of("auto")
    (2048, 5000, None)
    """
    if locality in ("auto", None):
        return None
    size = parse_size("locality", locality) if isinstance(locality, str) else locality
    return whole("locality, in bytes,", size)


def has_costly_picks(root: Stage) -> bool:
    """Whether a shuffle of `root` would read what a mask picks at random, and at great cost.

    It would if the picks are from more than a window of data that is read through the cache, or
    that is computed in chunks.
    """
    if StageFlag.PICKED not in root.flags:
        return False
    picked = [s.input for s in walk(root, stop_at=Shuffle) if isinstance(s, Picked) and s.ascends]
    computed = [s.layout.nbytes for s in set(picked) if s.layout and s.layout.chunk_bytes]
    return max(sum(_cached_corpora(picked).values()), sum(computed)) > lanes.WINDOW_BYTES


def ignoring_picks(root: Stage, stop_at: type | tuple[type, ...] = ()) -> Stage:
    """The pipeline with no shuffle that `follows_picks`, except before a stage of `stop_at`."""

    @cache
    def rebuilt(stage: Stage) -> Stage:
        if StageFlag.PICKED not in stage.flags or isinstance(stage, stop_at):
            return stage
        inputs = tuple(map(rebuilt, stage.inputs))
        if isinstance(stage, Shuffle) and stage.follows_picks:
            return stage.replace(input=inputs[0], follows_picks=False)
        if inputs == stage.inputs:
            return stage
        if isinstance(stage, Mix):
            return remixed(stage, inputs)
        return stage.with_inputs(inputs)

    return rebuilt(root)


class Weights(NamedTuple):
    """A phase as the user gave it: from `start` on, these `sources` have these `weights`."""

    start: int
    sources: tuple[int, ...]
    weights: tuple[float, ...]


def mix_of(parts: tuple[Stage, ...], phases: Sequence[Weights], length: int | None) -> Mix:
    """The mix of `parts`, which draws lane by lane if that keeps each rank on its own shards.

    Doing so changes a source's exact order a little. So it is done only from the first phase in
    which a source is shuffled in lanes anyway, and not for a small `locality`, whose few lanes
    every machine reads.
    """
    made, laned = [], False
    for start, sources, weights in phases:
        laned = laned or _wants_lanes(tuple(parts[source] for source in sources))
        rest = None if length is None else length - start
        interleave = Interleave(weights, lanes.LANES, rest) if laned else Interleave(weights)
        made.append(Phase(start, sources, interleave))
    return Mix(parts, made[0].interleave, length, tuple(made[1:]))


def remixed(mix: Mix, parts: tuple[Stage, ...]) -> Mix:
    """The same mix of other parts, whose shuffles decide anew whether it has lanes."""
    phases = [Weights(start, sources, one.weights) for start, sources, one in mix.phases]
    return mix_of(parts, phases, mix.limit).replace(names=mix.names)


def _wants_lanes(parts: tuple[Stage, ...]) -> bool:
    return all(part.length is not None for part in parts) and any(
        stage.lanes and (stage.window_bytes is None or stage.window_bytes >= lanes.WINDOW_BYTES)
        for stage in walk(Concat(parts))
        if isinstance(stage, Shuffle)
    )


def crowding(parts: tuple[Stage, ...], cache_bytes: int) -> str | None:
    """The warning for a mix of `parts`, if their shuffles need more of the cache than there is."""
    demands = list(_demands(parts))
    needed = _bytes_in_use(demands)
    if len(demands) < 2 or needed <= cache_bytes:
        return None
    # Half of the cache is left for shards that are fetched ahead, or that a window only touches.
    sizes = (1 << power for power in range(30, 9, -1))
    fitting = next((n for n in sizes if 2 * _bytes_in_use(demands, n) <= cache_bytes), None)
    remedy = (
        f'Give each shuffle locality="{_size_text(fitting)}", or raise'
        if fitting
        else "No locality= is small enough, since shards are read whole. Raise"
    )
    return (
        f"The {len(demands):,} shuffles in this mix use {_size_text(needed)} of shards at once, "
        f"but the cache holds {_size_text(cache_bytes)}, so the same shards will be fetched again "
        f"and again. {remedy} SHARDSTREAM_CACHE_SIZE."
    )


def scattering(root: Stage, cache_bytes: int) -> str | None:
    """The warning for a sample of `root`, if the cache cannot hold all the shards that it reads."""
    if (needed := sum(_cached_corpora([root]).values())) <= cache_bytes:
        return None
    return (
        f"sample draws from all over {_size_text(needed)} of shards, but the cache holds "
        f"{_size_text(cache_bytes)}, so the same shards will be fetched again and again. Raise "
        "SHARDSTREAM_CACHE_SIZE, or give ss.mix a shuffled dataset for each class."
    )


class _Demand(NamedTuple):
    """What one shuffle asks of the cache, in bytes."""

    corpora: frozenset[tuple[str, int]]
    """The digest and size of each corpus that it reads through the cache."""
    total: int
    window: int
    least: int
    """What it uses with the smallest window: a shard in each of two lanes."""


def _demands(parts: tuple[Stage, ...]) -> Iterator[_Demand]:
    """The demand of each shuffle that no other follows. Computed chunks wait in memory instead."""
    for stage in {inner for later in walk(Concat(parts), Shuffle) for inner in later.inputs}:
        if isinstance(stage, Shuffle) and (corpora := _cached_corpora([stage])):
            layouts = [one for one in _nearest_layouts(stage.laid_out) if not one.chunk_bytes]
            if total := sum(layout.nbytes for layout in layouts):
                window = (stage.window_bytes or lanes.WINDOW_BYTES) if stage.local else total
                least = 2 * max(layout.shard_bytes for layout in layouts)
                yield _Demand(frozenset(corpora.items()), total, window, least)


def _bytes_in_use(demands: Iterable[_Demand], window: int | None = None) -> int:
    """The bytes that shuffles use at once: as they are, or if each had this `window`."""
    used: Counter[frozenset[tuple[str, int]]] = Counter()
    for demand in demands:
        used[demand.corpora] += min(demand.total, max(window or demand.window, demand.least))
    # Shuffles of one corpus share its shards, so together they use no more than all of it.
    return sum(min(nbytes, sum(dict(corpora).values())) for corpora, nbytes in used.items())


def _nearest_layouts(stage: Stage) -> list[lanes.Layout]:
    """The stage's layout or, if it has none, those of the nearest stages before it that do."""
    if stage.layout:
        return [stage.layout]
    return [layout for inner in stage.inputs for layout in _nearest_layouts(inner)]


def _cached_corpora(roots: Iterable[Stage]) -> dict[str, int]:
    """The bytes of each corpus of these pipelines that is read through the cache, by its digest."""
    return {
        stage.manifest.digest: stage.layout.nbytes
        for stage in walk(Concat(tuple(roots)))
        if isinstance(stage, Corpus) and stage.reader.needs_fetching and stage.layout
    }


def _size_text(nbytes: int) -> str:
    """A size as `locality` takes it.

    >>> _size_text(64 << 20), _size_text(1500 << 20)
    ('64MiB', '1.465GiB')
    """
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.4g}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
