"""Checks the arguments of `ss.mix`, and numbers its sources."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from shardstream.arguments import whole
from shardstream.errors import UsageError
from shardstream.stages.base import Stage
from shardstream.stages.combining import Mix
from shardstream.stages.locality import Weights, mix_of


def checked_mix(sources: dict[Any, Stage], weights: Any, phases: Any, length: int | None) -> Mix:
    """The mix of `sources`, which are given by name.

    They are numbered in the order in which the phases first draw on them. So one that joins later
    changes no other's number, and one that is never drawn on plays no part.
    """
    if not isinstance(phases, Mapping | None):
        raise UsageError(
            f"phases takes a dict of weights by the position at which they begin, not {phases!r}."
        )
    later = {whole("The position of a phase", at, 0): given for at, given in (phases or {}).items()}
    if later and length is not None and max(later) >= length:
        raise UsageError(
            f"The phase at {max(later):,} would never begin, since the mix ends at {length:,}. "
            "Positions count the elements of the mix."
        )
    numbers: dict[Any, int] = {}
    weighed: list[Weights] = []
    for start, given in [(0, weights), *sorted(later.items())]:
        by_name = _by_name(given, sources, f"The phase at {start:,}" if weighed else "mix")
        drawn = tuple(numbers.setdefault(name, len(numbers)) for name in by_name)
        weighed.append(Weights(start, drawn, tuple(by_name.values())))
    if empty := [name for name in numbers if sources[name].length == 0]:
        raise UsageError(
            f"An empty dataset cannot be mixed. Leave source {empty[0]!r} out, or give it weight 0."
        )
    mix = mix_of(tuple(sources[name] for name in numbers), weighed, length)
    names = {name: numbers.get(name) for name in sources}
    return mix if names == mix.numbers else mix.replace(names=names)


def _by_name(given: Any, sources: dict[Any, Stage], caller: str) -> dict[Any, float]:
    """Checks one phase's weights, and gives those above 0 by name, in the order of the sources."""
    if isinstance(given, Mapping):
        if unknown := [name for name in given if name not in sources]:
            raise UsageError(
                f"{caller} gives a weight to {unknown[0]!r}, which is not among the datasets: "
                f"{', '.join(map(repr, list(sources)[:20]))}{', ...' * (len(sources) > 20)}."
            )
        given = [given.get(name, 0) for name in sources]
    if not isinstance(given, Iterable):
        raise UsageError(
            f"{caller} takes its weights as a list, one for each dataset, or as a dict by name, "
            f"not {given!r}."
        )
    weights = list(map(float, given))
    valid = all(0 <= weight < math.inf for weight in weights) and any(weights)
    if len(weights) != len(sources) or not valid:
        raise UsageError(
            f"{caller} needs a weight of 0 or more for each of its {len(sources)} datasets, and "
            f"one above 0, not {weights}."
        )
    return {name: weight for name, weight in zip(sources, weights, strict=True) if weight}
