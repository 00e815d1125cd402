"""The orders that go with states of version 1. A run that resumes from one keeps to them.

They differ from the default orders in these ways, and every difference is made here:

- A stream's chunks go to the ranks whole, in turn, and all ranks mix streams in the same phase.
- Ranks never rotate, so each may see only some sources of a mix.
- The lanes of a mix with a length do not end together.
- `bucket_batch` sorts several passes of a repeat together.
- A shuffle after `ds[mask]` permutes everything at once, whatever it costs.
- A shuffle's windows are sized by a table's bytes as stored, and not as decoded.

A shuffle is pinned when a later stage, such as `take`, holds it to its first epoch's order. People
use a pinned shuffle, or one with `reshuffle=False`, as a split, whose members must never change. So
those keep the last two of these differences in every version.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Self

from shardstream.errors import ShardstreamWarning
from shardstream.order.dealing import Rank
from shardstream.passes.count import counted
from shardstream.passes.run import Pass
from shardstream.stages.base import Stage, StageFlag, fingerprint, walk
from shardstream.stages.bucketing import BucketBatch
from shardstream.stages.combining import Mix
from shardstream.stages.corpus import Corpus
from shardstream.stages.locality import has_costly_picks, ignoring_picks, remixed
from shardstream.stages.ordering import Repeat, Shuffle
from shardstream.stages.precomputed import ChainOutput, Counted


@dataclass(frozen=True)
class ReleasedRank(Rank):
    """A rank that is dealt positions as in version 1."""

    rotates: bool = False

    @property
    def shares_streams(self) -> bool:
        return False

    def for_part(self, number: int) -> Self:
        return self


class _StoredSizeCorpus(Corpus):
    """A corpus whose shuffles are sized by its bytes as stored."""

    @property
    def shuffled_bytes(self) -> int:
        return self.manifest.nbytes


def sized_as_stored(root: Stage, *, through_repeats: bool = False) -> Stage:
    """The pipeline with windows sized as in version 1.

    A shuffle with a size as its `locality` has no such order, so it stays as it is. So does a
    repeat of a shuffle, unless `through_repeats`: counts or picks after it may rest on its order.
    """
    rebuilt: dict[Stage, Stage] = {}
    for stage in walk(root):
        new, inputs = stage, tuple(rebuilt[inner] for inner in stage.inputs)
        repeats_shuffle = isinstance(stage, Repeat) and StageFlag.RESHUFFLED in stage.flags
        has_own_size = isinstance(stage, Shuffle) and stage.window_bytes
        stays = has_own_size or (repeats_shuffle and not through_repeats)
        if isinstance(stage, Corpus) and stage.shuffled_bytes != stage.manifest.nbytes:
            new = _StoredSizeCorpus(**stage.settings())
        elif inputs != stage.inputs and not stays:
            stale = isinstance(stage, Counted) and fingerprint(*inputs) != fingerprint(stage.input)
            new = _recounted_on(stage, inputs) if stale else _rebuilt_on(stage, inputs)
        rebuilt[stage] = new
    return rebuilt[root]


def shuffle_stage(
    root: Stage, seed: int, reshuffle: bool, local: bool, window_bytes: int | None
) -> Shuffle:
    """The stage for `ds.shuffle`. With `reshuffle=False` and no size, its order is version 1's."""
    if local and reshuffle and not window_bytes:
        return Shuffle(root, seed, reshuffle, local, None, has_costly_picks(root))
    stage = root if reshuffle or window_bytes else sized_as_stored(root)
    return Shuffle(stage, seed, reshuffle, local, window_bytes, False)


def input_for_pinning(root: Stage) -> Stage:
    """The input for a stage that pins the shuffles of `root`, such as `take`.

    A repeat of a shuffle is left as it is, so that `source.repeat().skip(n)` goes on in the order
    of `source`.
    """
    if StageFlag.RESHUFFLED not in root.flags:
        return root
    return sized_as_stored(ignoring_picks(root, Repeat))


_read_as_pinned: set[str] = set()
"""The fingerprints of the pipelines that `column` has read in another order than their own."""


def input_for_column(root: Stage) -> Stage:
    """The pipeline that `column` reads: the pinned one, whose order a mask or weights must have.

    It notes `root`, so that `input_for_picking` does not warn about a mask made from the result.
    """
    if (pinned := input_for_pinning(root)) is not root:
        _read_as_pinned.add(fingerprint(root))
    return pinned


def input_for_picking(root: Stage) -> Stage:
    """The input for `ds[positions]`, `ds[mask]` or `sample`, which pin the shuffles of `root`.

    If that changes the order, positions that were found by iterating over `root` are wrong, and it
    warns. It does not once `column` has read `root`, since they are then taken to come from that.
    """
    pinned = input_for_pinning(root)
    if pinned is not root and fingerprint(root) not in {fingerprint(pinned)} | _read_as_pinned:
        warnings.warn(
            "Positions, a mask or weights pin the shuffle before them, and this corpus of over "
            "1 GiB is then in another order than when it is read unpinned. Work them out with "
            "column, or give that shuffle reshuffle=False, so that both orders are the same.",
            ShardstreamWarning,
            stacklevel=3,
        )
    return pinned


def released_pipeline(root: Stage) -> Stage:
    """The pipeline in the order of version 1. It is `root` itself if that is the same."""
    if root.flags & (StageFlag.RESHUFFLED | StageFlag.PINNED):
        root = sized_as_stored(root, through_repeats=True)
    rebuilt: dict[Stage, Stage] = {}
    for stage in walk(root):
        new, inputs = stage, tuple(rebuilt[inner] for inner in stage.inputs)
        if inputs != stage.inputs:
            new = _recounted_on(stage, inputs)
        if isinstance(new, Mix) and new.interleave.length is not None:
            new = new.replace(interleave=replace(new.interleave, length=None))
        if isinstance(new, BucketBatch) and new.by_pass:
            new = new.replace(separates_passes=False)
        if isinstance(new, Shuffle) and new.follows_picks:
            new = new.replace(follows_picks=False)
        rebuilt[stage] = new
    return rebuilt[root]


def _recounted_on(stage: Stage, inputs: tuple[Stage, ...]) -> Stage:
    """The stage on inputs that come in another order. A `Counted` is counted again."""
    if isinstance(stage, Counted):  # Other chunks have other counts.
        return counted(inputs[0], None, None, Pass("auto"))
    return _rebuilt_on(stage, inputs)


def _rebuilt_on(stage: Stage, inputs: tuple[Stage, ...]) -> Stage:
    """The stage on other inputs. A `Counted` keeps its counts, so their order must be the same."""
    if isinstance(stage, Mix):  # Whether it has lanes depends on its sources' shuffles.
        return remixed(stage, inputs)
    if isinstance(stage, ChainOutput):
        return stage.replace(input=inputs[0])
    return stage.with_inputs(inputs)
