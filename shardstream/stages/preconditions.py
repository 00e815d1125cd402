"""Builds the stages of `concat`, `zip` and `mix`, after checking that their inputs fit together."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import chain, combinations, product
from typing import Any

import numpy as np

from shardstream.errors import ShardstreamWarning, UsageError
from shardstream.stages.base import Stage, StageFlag, fingerprint, walk
from shardstream.stages.combining import Concat, Mix, Zip
from shardstream.stages.corpus import Corpus
from shardstream.stages.in_memory import Items
from shardstream.stages.locality import crowding, ignoring_picks
from shardstream.stages.mix_arguments import checked_mix
from shardstream.stages.on_error import refuse_replacing
from shardstream.stages.ordering import Shuffle
from shardstream.stages.periods import unshuffled_mixes
from shardstream.storage.cache import Cache


def concatenated(stages: Sequence[Stage]) -> Stage:
    """The concat of the stages. Nested concats are flattened, so the pipeline never gets deep."""
    part_lists = [stage.parts if isinstance(stage, Concat) else (stage,) for stage in stages]
    if any(StageFlag.ENDLESS in parts[-1].flags for parts in part_lists[:-1]):
        raise UsageError("Nothing can follow an endless dataset. To interleave them, use mix.")
    _warn_of_replays(part_lists)
    return Concat(tuple(chain.from_iterable(part_lists))) if part_lists else Items([])


def _warn_of_replays(part_lists: Sequence[tuple[Stage, ...]]) -> None:
    """Warns if mixes in two different arguments of a concat have the same source.

    Each mix begins at the start of its sources, so the second would repeat the first's elements and
    not go on from them. `part_lists` has the parts of each argument.
    """
    # Joining datasets one at a time must not look through all the earlier ones each time.
    if not any(map(_mixes_in, sorted(part_lists, key=len)[:-1])):
        return
    first_use: dict[str, tuple[int, Mix, int]] = {}
    for number, parts in enumerate(part_lists):
        for mix, index in ((m, k) for m in _mixes_in(parts) for k in range(len(m.parts))):
            use = number, mix, index
            earlier, other, at = first_use.setdefault(fingerprint(mix.parts[index]), use)
            if earlier != number and other is not mix:
                used = other.quotas[at] if other.limit else "n"
                warnings.warn(
                    f"Two mixes in this concat have the same source, number {index} of {mix.call}. "
                    "Each starts it from the beginning, so the second gives the first's elements "
                    "again. To go on where the first stopped, give the second "
                    f"source.repeat().skip({used}); or shuffle it with another seed.",
                    ShardstreamWarning,
                    stacklevel=4,
                )
                return


def _mixes_in(parts: Sequence[Stage]) -> list[Mix]:
    return [mix for part in parts for mix in unshuffled_mixes(part)]


def zipped(parts: Mapping[Any, Stage], kind: type) -> Stage:
    """The zip of the parts. Raises if their lengths differ, or if they would not pair up."""
    for part in parts.values():
        refuse_replacing(part, "would not match the other parts of the zip", "Zip")
    for (name, first), (other, second) in combinations(parts.items(), 2):
        if len(left := _find_all(Corpus, first)) == len(right := _find_all(Corpus, second)) == 1:
            _check_skipped(left[0], right[0])
        for one, two in product(_find_all(Shuffle, first), _find_all(Shuffle, second)):
            if (one.seed, one.length) == (two.seed, two.length) and one.order_key != two.order_key:
                if one.follows_picks or two.follows_picks:  # As whole permutations they may agree.
                    return zipped({key: ignoring_picks(part) for key, part in parts.items()}, kind)
                raise UsageError(
                    f"Parts {name!r} and {other!r} have one seed but not one order. Zip first, "
                    "then shuffle; or, if they need not be pairs, use two seeds."
                )
    stage = Zip(tuple(parts.values()), tuple(parts), kind)
    _ = stage.length  # It raises if they differ.
    return stage


def _check_skipped(one: Corpus, other: Corpus) -> None:
    """Raises if two corpora that are zipped have not left out the same bad records."""
    if not np.array_equal(one.manifest.skipped, other.manifest.skipped):
        raise UsageError(
            f"{one.call} and {other.call} skipped different bad records, so their elements would "
            "not be pairs. Mend the files, or remove the same records from both."
        )


def mixed(sources: dict[Any, Stage], weights: Any, phases: Any, length: int | None) -> Stage:
    """The mix of some stages, which are given by name."""
    mix = checked_mix(sources, weights, phases, length)
    if warning := crowding(mix.parts, Cache.configured().limit):
        warnings.warn(warning, ShardstreamWarning, stacklevel=3)
    return mix


def _find_all(kind: type, root: Stage) -> list[Any]:
    return [stage for stage in walk(root) if isinstance(stage, kind)]
