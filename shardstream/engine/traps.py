"""Pipelines that work as documented, but probably not as their user meant. The Loader warns."""

from collections.abc import Iterator

from shardstream.engine.rank_share import per_rank_batch
from shardstream.engine.refetching import refetching_warning
from shardstream.engine.schedule import Schedule
from shardstream.engine.state import Checkpoint
from shardstream.stages.base import Stage, StageFlag
from shardstream.stages.combining import Mix
from shardstream.stages.ordering import Repeat
from shardstream.stages.precomputed import Counted

_PINNED = (
    "Every epoch has the same order, because a shuffle before take, skip or a slice keeps its "
    "first. Shuffle again after it, give the Loader steps= for take, or say reshuffle=False."
)
_LEAST_REACHED = 0.9


def traps(schedule: Schedule, start: Checkpoint) -> Iterator[str]:
    """The warnings that are due as an epoch begins at `start`."""
    again = start.epoch > 0 and not schedule.continuous
    if again and StageFlag.PINNED in schedule.root.flags:
        yield _PINNED
    if StageFlag.REPEATED in schedule.root.flags:
        yield from _unreached(schedule.root, again, set())
    if warning := refetching_warning(schedule):
        yield warning


def empty_epoch(schedule: Schedule) -> str | None:
    """The warning for an epoch that gave no step, unless the dataset has no elements at all."""
    batch, world = per_rank_batch(schedule.root), schedule.rank.world_size
    count = (batch.input if batch else schedule.root).length
    if count == 0 or (schedule.remainder == "uneven" and world > 1):
        return None
    if batch and batch.drop_last:
        return (
            f"The epoch has no steps, since {'its' if count is None else count} elements do not "
            f"fill a batch of {batch.size} on {world} rank{'s' * (world > 1)}, and drop_last=True "
            "leaves them out. Use a smaller batch, or drop_last=False."
        )
    if count is None:
        return None
    return (
        f"The epoch has no steps, since {count} elements are too few for {world} ranks. "
        "remainder='pad' keeps them."
    )


def _unreached(stage: Stage, again: bool, seen: set[tuple[Stage, bool]]) -> Iterator[str]:
    """Mixes that start `again` with the same few elements of a source."""
    if (stage, again) in seen or isinstance(stage, Counted):  # That is a corpus, fixed on purpose.
        return
    seen.add((stage, again))
    if again and isinstance(stage, Mix) and stage.limit is not None:
        for name, source, quota in zip(stage.part_names, stage.parts, stage.quotas, strict=True):
            fixed = not source.flags & (
                StageFlag.RESHUFFLED | StageFlag.ENDLESS | StageFlag.GENERATED
            )
            if fixed and quota < _LEAST_REACHED * (source.length or 0):
                yield (
                    f"{stage.call} gives the same {quota:,} of the {source.length:,} elements of "
                    f"source {name!r} in every epoch, and never the others. shuffle() that source "
                    f"before the mix or, if this is meant, take({quota}) of it."
                )
    for inner in stage.inputs:
        yield from _unreached(inner, again or isinstance(stage, Repeat), seen)
