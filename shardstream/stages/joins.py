"""What must hold before datasets are put together."""

from collections.abc import Mapping, Sequence
from itertools import chain, combinations, product
from typing import Any

import numpy as np

from shardstream.errors import UsageError
from shardstream.order.interleave import Interleave
from shardstream.order.lanes import LANES
from shardstream.stages.base import Stage, Trait, walk
from shardstream.stages.combining import Concat, Mix, Zip
from shardstream.stages.files import Corpus
from shardstream.stages.memory import Items
from shardstream.stages.ordering import Shuffle


def concatenated(stages: Sequence[Stage]) -> Stage:
    """Always flat, so that joining one at a time builds no deep tree."""
    runs = [stage.parts if isinstance(stage, Concat) else (stage,) for stage in stages]
    if any(Trait.ENDLESS in run[-1].traits for run in runs[:-1]):
        raise UsageError("Nothing can follow an endless dataset. To interleave them, use mix.")
    return Concat(tuple(chain.from_iterable(runs))) if runs else Items([])


def zipped(parts: Mapping[Any, Stage], kind: type) -> Stage:
    for (name, first), (other, second) in combinations(parts.items(), 2):
        if len(left := _of(Corpus, first)) == len(right := _of(Corpus, second)) == 1:
            _check_skipped(left[0], right[0])
        for one, two in product(_of(Shuffle, first), _of(Shuffle, second)):
            if (one.seed, one.length) == (two.seed, two.length) and one.settings != two.settings:
                raise UsageError(
                    f"Parts {name!r} and {other!r} have one seed but not one order. Zip first, "
                    "then shuffle; or, if they need not be pairs, use two seeds."
                )
    stage = Zip(tuple(parts.values()), tuple(parts), kind)
    _ = stage.length  # It raises if they differ.
    return stage


def _check_skipped(one: Corpus, other: Corpus) -> None:
    if not np.array_equal(one.manifest.skipped, other.manifest.skipped):
        raise UsageError(
            f"{one.call} and {other.call} skipped different bad records, so their elements would "
            "not be pairs. Mend the files, or remove the same records from both."
        )


def mixed(pairs: Sequence[tuple[Stage, float]], length: int | None) -> Stage:
    parts, weights = zip(*pairs, strict=True)
    if any(part.length == 0 for part in parts):
        raise UsageError("An empty dataset cannot be mixed. Leave it out, or give it weight 0.")
    # Drawing lane by lane keeps ranks on their own shards, but not a source in its exact order.
    known = all(part.length is not None for part in parts)
    laned = known and any(shuffle.lanes for part in parts for shuffle in _of(Shuffle, part))
    return Mix(parts, Interleave(weights, LANES if laned else 1), length)


def _of(kind: type, root: Stage) -> list[Any]:
    return [stage for stage in walk(root) if isinstance(stage, kind)]
