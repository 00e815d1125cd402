"""Finds the patterns that repeat along an order: a shuffle's lanes, a mix's sources, and passes.

Dealing to ranks must follow the lanes, so that each rank has its own shards. It must not follow a
mix's pattern, or a rank would get only some sources. And `bucket_batch` must not sort two passes of
a repeat together.
"""

import math
from dataclasses import replace

import numpy as np

from shardstream.blocks.columns import Indices
from shardstream.order.dealing import KeptLanes, Rank
from shardstream.order.local_dealing import could_starve
from shardstream.stages.base import FIRST, Request, Stage, walk
from shardstream.stages.chain import OneToOne
from shardstream.stages.combining import Concat, Mix, Zip, first_stages
from shardstream.stages.ordering import Repeat, Shuffle, Slice
from shardstream.stages.precomputed import Sized


def unshuffled_mixes(stage: Stage) -> list[Mix]:
    """The mixes whose pattern of sources still shows in the stage's order."""
    return [found for found in reversed(walk(stage, stop_at=Shuffle)) if isinstance(found, Mix)]


def lanes_to_keep(stage: Stage) -> int:
    """The number of lanes in the stage's order, such that position `p` is in lane `p % lanes`.

    It is 1 if there are none. It is also 1 if there is a mix that does not draw lane by lane, whose
    pattern could coincide with the lanes. That each rank gets its share of every source matters
    more than that it has shards of its own. Of a mix with phases, only the first counts.
    """
    return _lanes(stage) if all(mix.interleave.lanes > 1 for mix in _first_mixes(stage)) else 1


def lanes_to_deal_by(stage: Stage) -> KeptLanes:
    """`lanes_to_keep`, but phase by phase where the stage's positions are those of a mix.

    So ranks keep to their own shards of a large source that joins later, and the positions before
    its phase are dealt as they were without it.
    """
    phases = tuple((start, lanes_to_keep(one)) for start, one in _by_phase(stage))
    return phases if len(phases) > 1 else phases[0][1]


def with_trading(rank: Rank, stage: Stage, size: int) -> Rank:
    """The rank, set to trade with its neighbours if it could miss a source of the stage's mixes.

    It takes `size` positions at a step. Trading begins with the first phase that needs it, so a new
    phase does not change how the positions before it were dealt.
    """
    for start, one in _by_phase(stage) if rank.local and rank.rotates else ():
        shares = (share for mix in _first_mixes(one) for share in mix.interleave.shares)
        if could_starve(shares, rank.world_size, size, lanes_to_keep(one)):
            return replace(rank, trades_from=start)
    return rank


def _first_mixes(stage: Stage) -> list[Mix]:
    """`unshuffled_mixes`, less those that only a later phase reads."""
    return [found for found in first_stages(stage, stop_at=Shuffle) if isinstance(found, Mix)]


def _by_phase(stage: Stage) -> list[tuple[int, Stage]]:
    """Each phase's start and mix, if the stage's positions are a phased mix's. Else the stage."""
    mix = stage
    while isinstance(mix, OneToOne) or (isinstance(mix, Slice) and (mix.start, mix.step) == (0, 1)):
        mix = mix.input
    if not (isinstance(mix, Mix) and mix.later):
        return [(0, stage)]
    return [(phase.start, mix.during(phase)) for phase in mix.phases]


def _lanes(stage: Stage) -> int:
    """The number of lanes that still show in the stage's order, or 1."""
    if isinstance(stage, Shuffle):
        return stage.lanes.count if stage.lanes else 1
    if isinstance(stage, Mix):
        return stage.interleave.lanes
    if isinstance(stage, Slice):
        lanes = _lanes(stage.input)
        return lanes // math.gcd(lanes, stage.step)
    if isinstance(stage, OneToOne | Repeat | Concat | Zip):
        return max(map(_lanes, stage.inputs))
    return 1


def has_passes(stage: Stage) -> bool:
    """Whether a repeat's passes still follow one another in the stage's order."""
    return isinstance(stage, Repeat) or any(map(has_passes, _ordered_inputs(stage)))


def pass_starts(stage: Stage, positions: Indices) -> Indices:
    """The indices into the ascending `positions` at which a repeat begins another pass."""
    starts = [np.zeros(0, np.int64)]
    if isinstance(stage, Sized):
        return pass_starts(stage.input.input, positions // stage.outputs_per_input)
    if isinstance(stage, Repeat):
        starts.append(np.flatnonzero(np.diff(positions // (stage.input.length or 1))) + 1)
    for part in stage.plan(Request(stage, positions, FIRST)) if _ordered_inputs(stage) else ():
        inner = pass_starts(part.stage, part.positions)
        starts.append(inner if part.output_rows is None else part.output_rows[inner])
    return np.unique(np.concatenate(starts))


def _ordered_inputs(stage: Stage) -> tuple[Stage, ...]:
    """The inputs whose order the stage keeps."""
    if isinstance(stage, Sized):
        return (stage.input.input,)
    return stage.inputs if isinstance(stage, OneToOne | Slice | Repeat | Concat | Zip) else ()
