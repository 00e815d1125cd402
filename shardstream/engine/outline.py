"""A pipeline in a few hundred characters, by which a state that does not fit says what changed.

An outline is a list of steps, one for each stage that decides the order. A step is the stage's
method, a short hash of its settings, and the numbers that a message would quote. It holds no path,
URL or name. Whether a state fits is decided by its fingerprint, and never by this.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from shardstream.stages.base import Stage, fingerprint, walk
from shardstream.stages.combining import Combining, Mix, Zip
from shardstream.stages.corpus import Indexed
from shardstream.stages.ordering import Shuffle
from shardstream.stages.precomputed import Counted

Outline: TypeAlias = list[list[Any]]

_MOST_CHARACTERS = 1500
_MOST_PARTS = 16
_MOST_CHANGES = 5
_PRIME = 2**31 - 1


def outline_of(root: Stage) -> tuple[int, Outline]:
    """The outline that follows the inputs of mixes and the like as deep as fits, and that depth."""
    for depth in 2, 1:
        if len(json.dumps(outline := _outline(root, depth))) <= _MOST_CHARACTERS:
            return depth, outline
    return 0, _outline(root, 0)


def what_changed(saved: Sequence[Any], root: Stage) -> str:
    """How `root` differs from the pipeline that `outline_of` gave `saved` for, or else ""."""
    depth, outline = saved
    changes = list(_changes(outline, _outline(root, depth), root))
    return "; ".join(changes[:_MOST_CHANGES] + ["and more"] * (len(changes) > _MOST_CHANGES))


def _steps(stage: Stage) -> list[Stage]:
    """The stages that decide the order, from the last source, mix, concat or zip on."""
    line = [stage]
    while line[-1].inputs and not isinstance(line[-1], Combining):
        line.append(line[-1].inputs[0])
    return [step for step in reversed(line) if step.order_key and step.call]


def _outline(root: Stage, depth: int) -> Outline:
    return [
        [step.call.partition("(")[0], _hash(step.order_key) % 10**5, *_facts(step, depth)]
        for step in _steps(root)
    ]


def _facts(stage: Stage, depth: int) -> list[Any]:
    """What `_step_changes` compares, for each kind of stage."""
    if isinstance(stage, Combining):
        detailed = depth and len(stage.parts) <= _MOST_PARTS
        weights = list(stage.interleave.weights) if isinstance(stage, Mix) else []
        limit = stage.limit if isinstance(stage, Mix) else None
        if detailed:
            parts: Any = [_outline(part, depth - 1) for part in stage.parts]
        else:
            parts = {"sketch": _sketch(list(map(fingerprint, stage.parts))), "size": _size(stage)}
        return [len(stage.parts), limit, weights if detailed else _sketch(weights), parts]
    if isinstance(stage, Indexed):
        return _size(stage)
    if isinstance(stage, Shuffle):
        return [stage.seed]
    if isinstance(stage, Counted):
        return [stage.order_key[1:]]  # The length, unless `as_begun` has left it out.
    if not stage.inputs:
        return [[stage.length]]
    return [None if hasattr(stage, "fn") else stage.call]


def _changes(saved: Outline, now: Outline, root: Stage) -> Iterator[str]:
    """Each difference between two outlines, in words. `now` is that of `root`."""
    before, after = (".".join(step[0] for step in outline) for outline in (saved, now))
    if before != after:
        yield f"the stages {before}, now {after}"
        return
    explained = False
    for (method, old_hash, *old), (_, new_hash, *new), stage in zip(
        saved, json.loads(json.dumps(now)), _steps(root), strict=True
    ):
        changes = list(_step_changes(old, new, stage)) if old != new else []
        # A stage's hash may follow from its input, as that of a large shuffle does.
        if old_hash != new_hash and not changes and not explained:
            changes = [f"the {'settings' if stage.inputs else 'contents'} of {method}"]
        explained = explained or bool(changes)
        yield from changes


def _step_changes(old: list[Any], new: list[Any], stage: Stage) -> Iterator[str]:
    if isinstance(stage, Combining):
        yield from _part_changes(old, new, stage)
    elif isinstance(stage, Indexed):
        yield _growth(old, new)
    elif isinstance(stage, Shuffle):
        yield f"seed {old[0]}, now {new[0]}"
    elif isinstance(old[0], list):
        yield f"{_number(*old[0])} elements, now {_number(*new[0])}"
    else:
        yield f"{old[0]}, now {new[0]}"


def _part_changes(old: list[Any], new: list[Any], stage: Combining) -> Iterator[str]:
    """The changes to a mix, concat or zip, and to its inputs."""
    (count, limit, weights, parts), (new_count, new_limit, new_weights, new_parts) = old, new
    if limit != new_limit:
        yield f"the mix's length {_number(limit)}, now {_number(new_limit)}"
    if count != new_count:
        yield f"{count:,} sources, now {new_count:,}"
        return
    names = _names(stage)
    if isinstance(parts, dict):
        if weights != new_weights:
            yield f"the weights of {_odd_one(weights, new_weights, names)}"
        if parts != new_parts:
            name = _odd_one(parts["sketch"], new_parts["sketch"], names)
            yield f"in {name}, {_growth(parts['size'], new_parts['size']) or 'the data or order'}"
        return
    for name, weight, new_weight in zip(names, weights, new_weights, strict=False):
        if weight != new_weight:
            yield f"the weights of {name} ({weight:g}, now {new_weight:g})"
    for name, part, new_part, inner in zip(names, parts, new_parts, stage.parts, strict=True):
        yield from (f"in {name}, {change}" for change in _changes(part, new_part, inner))


def _names(stage: Combining) -> list[str]:
    keys: Sequence[Any] = stage.part_names if isinstance(stage, Mix) else range(len(stage.parts))
    keys = stage.keys if isinstance(stage, Zip) else keys
    return [f"source {key}" if isinstance(key, int) else f"`{key}`" for key in keys]


def _size(root: Stage) -> list[int]:
    """The files and the records of a pipeline's corpora."""
    found = {s.manifest.digest: s.manifest for s in walk(root) if isinstance(s, Indexed)}.values()
    return [sum(one.file_count for one in found), sum(one.records for one in found)]


def _growth(old: Sequence[int], new: Sequence[int]) -> str:
    """The change in the numbers of files and records.

    >>> _growth([2, 800], [5, 2000]), _growth([2, 800], [3, 799])
    ('3 files and 1,200 records more', '1 file more and 1 record fewer')
    """
    changes = [
        (
            f"{abs(now - was):,} {unit}{'s' * (abs(now - was) > 1)}",
            " more" if now > was else " fewer",
        )
        for was, now, unit in zip(old, new, ("file", "record"), strict=True)
        if now != was
    ]
    if len(changes) == 2 and changes[0][1] == changes[1][1]:
        changes[0] = changes[0][0], ""
    return " and ".join(map("".join, changes))


def _sketch(values: Sequence[Any]) -> list[int]:
    """Two sums that tell which of any number of values has changed, if just one has.

    One adds up their hashes, and the other each hash times its place. So the second changes by the
    place times the change in the first.
    """
    hashes = list(map(_hash, values))
    return [sum(hashes) % _PRIME, sum(place * one for place, one in enumerate(hashes)) % _PRIME]


def _odd_one(old: Sequence[int], new: Sequence[int], names: Sequence[str]) -> str:
    """The name of the value by which two sketches differ.

    >>> _odd_one(_sketch([1, 2, 3]), _sketch([1, 2, 4]), "abc")
    'c'
    """
    change, weighted = new[0] - old[0], new[1] - old[1]
    fitting = (name for place, name in enumerate(names) if not (place * change - weighted) % _PRIME)
    return next(fitting, "several sources")


def _hash(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())


def _number(count: int | None = None) -> str:
    return "none" if count is None else f"{count:,}"
