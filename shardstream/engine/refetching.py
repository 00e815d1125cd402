"""Warns of a job that would fetch or decompress the same shards on many of its machines.

Nothing is planned or read. The way in which the ranks are dealt is followed back, stage by stage,
to each shuffle or corpus. There it tells about how many machines read one shard: the **factor**.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from shardstream._launchers import ranks_on_machine
from shardstream.engine.chunk_order import ChunkOrder
from shardstream.engine.rank_share import per_rank_batch
from shardstream.engine.schedule import Schedule
from shardstream.order import lanes, local_dealing
from shardstream.order.dealing import Rank, lanes_at
from shardstream.stages.base import FOREVER, Stage, walk
from shardstream.stages.batching import Batch
from shardstream.stages.chain import ChainStage, OneToOne
from shardstream.stages.combining import Combining, Mix, Zip
from shardstream.stages.corpus import Corpus
from shardstream.stages.ordering import Picked, Repeat, Shuffle, Slice, Subset
from shardstream.stages.periods import lanes_to_deal_by
from shardstream.stages.planned_buckets import PlannedBuckets
from shardstream.stages.sampling import Sample

_MANY_MACHINES = 3
_WORTHWHILE = 2
"""A warning is due only if the factor could be so many times lower."""
_IN_ORDER = "Shuffle it, so that ranks can keep to shards of their own."
_SCATTERED = "A stage after its shuffle hides the lanes. Shuffle later."
_FEW_LANES = "Its shuffle has few lanes. Give that a locality= of 1GiB or more."
_NO_LANES = 'Its shuffle permutes everything at once. Give that locality="1GiB".'
_NO_RUNS = "Its shuffle cannot tell which elements lie together. Shuffle the corpus itself instead."
_PLANNED = (
    "bucket_batch(lengths=) fills each batch from all the shards in use. Leave out lengths=, and "
    "shuffle before it."
)
_UNLANED_MIX = (
    "Its mix does not keep ranks to shards of their own. Give one source's shuffle a locality= of "
    "1GiB or more, and do not put one mix of small sources into another."
)
_machines_in_lane = lru_cache(local_dealing.machines_in_lane)


class _Factor(NamedTuple):
    """About how many machines read each shard behind `stage`, and what would lower that."""

    factor: float
    stage: Stage
    remedy: str


class _Dealing(NamedTuple):
    """What is left, at some stage, of the way in which its elements go to the ranks."""

    elements: float
    """How many of the stage's elements are read."""
    lanes: int
    """The number of lanes that the ranks are dealt by, or 1 if a later stage has hidden them."""
    consecutive: float
    """How many consecutive elements go to one machine, or 0 if they are read in a random order."""
    remedy: str = ""
    """What to do about the stage that has hidden the lanes or the order, if one has."""


def refetching_warning(schedule: Schedule) -> str | None:
    """The warning, if the factor is high and a change to the job would at least halve it.

    Ranks that may not rotate must keep their order, so they have no such change to make.
    """
    rank = schedule.rank
    per_machine = ranks_on_machine(rank.world_size)
    machines = -(-rank.world_size // per_machine)
    if machines < _MANY_MACHINES or not rank.rotates or not _cached_corpora(schedule.root):
        return None
    least = _machines_in_lane(rank.world_size, per_machine, lanes.LANES, lanes.LANES)
    worst = _worst(schedule, per_machine)
    if worst is None or worst.factor < max(_MANY_MACHINES, _WORTHWHILE * least):
        return None
    remedy = worst.remedy + ' Also give the Loader sharding="local".' * (not rank.local)
    local = _worst(replace(schedule, rank=replace(rank, local=True)), per_machine)
    if local and _WORTHWHILE * local.factor <= worst.factor:
        remedy = f'Give the Loader sharding="local", which makes that {local.factor:.1f}.'
    corpus = max(_cached_corpora(worst.stage), key=lambda one: one.manifest.decoded_bytes)
    return (
        f"Each shard of {corpus.call} will be fetched or decompressed on about "
        f"{worst.factor:,.0f} of {machines:,} machines, with {per_machine} ranks on each. {remedy}"
    )


def _worst(schedule: Schedule, per_machine: int) -> _Factor | None:
    """The highest factor of any large corpus that is read through the cache, if there is one."""
    estimate, batch = _Estimate(schedule.rank, per_machine), per_rank_batch(schedule.root)
    if schedule.root.length is None:
        found = estimate.stream(schedule.root)
    else:
        size, count = batch.size if batch else 1, FOREVER
        if schedule.steps and not schedule.continuous:
            count = schedule.steps * size * schedule.rank.world_size
        found = estimate.dealt(batch.input if batch else schedule.root, size, count)
    return max(found, key=lambda one: one.factor, default=None)


class _Estimate:
    """Finds the factors of a pipeline, for ranks like `rank` with `per_machine` on each machine."""

    def __init__(self, rank: Rank, per_machine: int) -> None:
        self._rank, self._per_machine = rank, per_machine
        self._machines = -(-rank.world_size // per_machine)
        self._seen: set[tuple[Stage, _Dealing | None]] = set()

    def stream(self, stage: Stage) -> Iterator[_Factor]:
        """For a stage that is read from the front, as `engine.streams` reads it."""
        if (stage, None) in self._seen:
            return
        self._seen.add((stage, None))
        if stage.length is not None:
            yield from self.dealt(stage, 1)
        elif isinstance(stage, ChainStage) and stage.chain.base.length is not None:
            whole = ChunkOrder(stage).deals_whole_rounds(FOREVER)
            yield from self.dealt(stage.chain.base, stage.chain.size if whole else 1)
        elif isinstance(stage, Shuffle) and (order := ChunkOrder(stage)).exists:
            yield from self._shuffled_chunks(order)
        elif isinstance(stage, Slice | Zip):
            count = stage.stop if isinstance(stage, Slice) and stage.stop is not None else FOREVER
            remedy = f"Every rank reads all that comes before {stage.call} on a stream."
            yield from self._inputs(stage, _Dealing(count, 1, 0, f"{remedy} Call it earlier."))
        else:
            for inner in stage.inputs:
                yield from self.stream(inner)

    def dealt(self, stage: Stage, size: int, count: int = FOREVER) -> Iterator[_Factor]:
        """For a stage whose first `count` positions are dealt, `size` to each rank at a step."""
        kept = lanes_at(lanes_to_deal_by(stage), FOREVER)
        consecutive = self._per_machine * (size if self._rank.local and kept == 1 else 1)
        return self._follow(stage, _Dealing(count, kept, consecutive))

    def _shuffled_chunks(self, order: ChunkOrder) -> Iterator[_Factor]:
        """A machine reads whole chunks, if those are in lanes or the ranks are local."""
        kept = order.chunk_lanes.count if order.chunk_lanes else 1
        most = self._in_lanes(kept, kept) if kept > 1 else self._machines
        remedy = "Shuffle only once, before or after the stages that change the count."
        for chain in order.chains:
            consecutive = chain.size if kept > 1 or self._rank.local else 1
            for found in self._follow(chain.base, _Dealing(FOREVER, 1, consecutive, remedy)):
                if isinstance(found.stage, Corpus):
                    cause = _FEW_LANES if kept > 1 else _NO_LANES
                    yield _Factor(min(found.factor, most), found.stage, cause)
                else:
                    yield found

    def _follow(self, stage: Stage, dealing: _Dealing) -> Iterator[_Factor]:
        """Goes back through the stages until it meets a shuffle or a corpus."""
        if stage.length == 0 or (stage, dealing) in self._seen:
            return
        self._seen.add((stage, dealing))
        dealing = dealing._replace(elements=min(dealing.elements, stage.length or FOREVER))
        if isinstance(stage, Shuffle | Corpus):
            yield from self._factor(stage, dealing)
        else:
            yield from self._inputs(stage, _before(stage, dealing))

    def _inputs(self, stage: Stage, dealing: _Dealing) -> Iterator[_Factor]:
        shares = _largest_shares(stage) if isinstance(stage, Mix) else [1.0] * len(stage.inputs)
        for inner, share in zip(stage.inputs, shares, strict=True):
            yield from self._follow(inner, dealing._replace(elements=dealing.elements * share))

    def _factor(self, stage: Shuffle | Corpus, dealing: _Dealing) -> Iterator[_Factor]:
        """The factor, unless no more than a shuffle window is read, which any cache holds."""
        manifests = [corpus.manifest for corpus in _cached_corpora(stage)]
        nbytes = sum(manifest.decoded_bytes for manifest in manifests)
        shuffle = stage if isinstance(stage, Shuffle) else None
        if nbytes and shuffle and (layout := shuffle.laid_out.layout):
            nbytes = min(nbytes, layout.nbytes)
        share = min(dealing.elements / (stage.length or dealing.elements or 1), 1)
        if nbytes * share <= ((shuffle and shuffle.window_bytes) or lanes.WINDOW_BYTES):
            return
        records = share * sum(manifest.records for manifest in manifests)
        in_shard = records / sum(len(manifest.runs) - 1 for manifest in manifests)
        # This many machines get some of a shard's records, if each goes to one at random.
        factor = self._machines * (1 - (1 - 1 / self._machines) ** in_shard)
        remedy = dealing.remedy or _SCATTERED
        if shuffle is None and dealing.consecutive:
            factor = min(self._machines, 1 + (in_shard - 1) / dealing.consecutive)
            remedy = _IN_ORDER
        elif shuffle and not shuffle.lanes:
            remedy = _NO_LANES if shuffle.laid_out.layout or not shuffle.local else _NO_RUNS
        elif shuffle and shuffle.lanes:
            if any(isinstance(earlier, Shuffle) for earlier in walk(shuffle.input)):
                remedy = "It is shuffled twice, which scatters its reads. Shuffle it only once."
            elif dealing.lanes > 1:
                count = min(dealing.lanes, shuffle.lanes.count)
                factor, remedy = min(factor, self._in_lanes(count, dealing.lanes)), _FEW_LANES
        yield _Factor(factor, stage, remedy)

    def _in_lanes(self, count: int, dealt_lanes: int) -> float:
        world, local = self._rank.world_size, self._rank.local
        return _machines_in_lane(world, self._per_machine, count, dealt_lanes if local else None)


def _before(stage: Stage, dealing: _Dealing) -> _Dealing:
    """How the inputs of a stage go to the ranks, given how its own elements do."""
    count, kept, consecutive, remedy = dealing
    if isinstance(stage, Mix) and kept == 1:
        remedy = remedy or _UNLANED_MIX
    if isinstance(stage, OneToOne | Slice | Repeat | Combining):
        return dealing._replace(remedy=remedy)
    if isinstance(stage, Sample) or (isinstance(stage, Picked) and not stage.ascends):
        remedy = f"{stage.call} reads it in a random order. write() the result, and read that."
        return _Dealing(count, 1, 0, remedy)
    if stage.length and stage.inputs and not isinstance(stage, Subset):
        each = (stage.inputs[0].length or _base_length(stage)) / stage.length
        count, consecutive = count * each, consecutive * each
    if isinstance(stage, PlannedBuckets):
        return _Dealing(count, 1, 0, _PLANNED)
    if not remedy and any(isinstance(earlier, Shuffle) for earlier in walk(stage)):
        name = stage.call or stage.inputs[0].call
        advice = "Make it the last stage." if isinstance(stage, Batch) else "Shuffle after it."
        remedy = f"{name} hides the lanes of the shuffle before it. {advice}"
    return _Dealing(count, 1, consecutive, remedy)


def _largest_shares(mix: Mix) -> list[float]:
    """The most of the mix that each of its parts makes up in any phase."""
    shares = [0.0] * len(mix.parts)
    for _, sources, interleave in mix.phases:
        total = sum(interleave.weights)
        for source, weight in zip(sources, interleave.weights, strict=True):
            shares[source] = max(shares[source], weight / total)
    return shares


def _base_length(stage: Stage) -> int:
    """How many inputs a counted chain has."""
    (last,) = stage.inputs
    return (last.chain.base.length or 0) if isinstance(last, ChainStage) else 0


def _cached_corpora(root: Stage) -> list[Corpus]:
    """The pipeline's corpora that are read through the cache."""
    return [s for s in walk(root) if isinstance(s, Corpus) and s.reader.needs_fetching]
