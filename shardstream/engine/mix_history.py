"""What a state says of a mix: only what lies before it, so that the rest may still be changed.

A state's fingerprint is that of the pipeline as it began, in which the last mix has only its first
weights and their sources. The later phases that have been begun are recorded beside it.
"""

import hashlib
import json
from typing import Any
from weakref import WeakKeyDictionary

from shardstream.engine.mix_progress import Progress
from shardstream.engine.outline import outline_of, what_changed
from shardstream.errors import UsageError
from shardstream.order.phases import Phase
from shardstream.stages.base import FOREVER, Stage, Unary, fingerprint, walk
from shardstream.stages.chain import ChainStage
from shardstream.stages.combining import Mix
from shardstream.stages.precomputed import Counted

_LISTED_STARTS = 8

_records: "WeakKeyDictionary[Mix, dict[int, str]]" = WeakKeyDictionary()
"""Each mix's `record_of_phases`, by how many are begun. A framework may save at every step."""


def last_mix(root: Stage) -> Mix | None:
    return next((stage for stage in reversed(walk(root)) if isinstance(stage, Mix)), None)


class _Recounted(Counted):
    """A count of what a mix gives. Its total depends on the phases to come, so is left out.

    A state notes the count of the chunks that are begun instead: see `check_counted`.
    """

    @property
    def order_key(self) -> tuple[Any, ...]:
        return ("counted",)


def as_begun(root: Stage, order_version: int) -> Stage:
    """The pipeline without the later phases of its last mix. It is to be hashed, and not run."""
    if (mix := last_mix(root)) is None:
        return root
    rebuilt: dict[Stage, Stage] = {mix: mix.during(mix.phases[0])}
    for stage in walk(root):
        if any(inner in rebuilt for inner in stage.inputs):
            inputs = [rebuilt.get(inner, inner) for inner in stage.inputs]
            if isinstance(stage, Counted) and order_version > 1:
                rebuilt[stage] = _Recounted(**stage.settings()).replace(input=inputs[0])
            elif isinstance(stage, Unary):
                rebuilt[stage] = stage.replace(input=inputs[0])
            else:
                rebuilt[stage] = stage.with_inputs(inputs)
    return rebuilt[root]


def stream_shape(root: Stage) -> list[int]:
    """What a cursor depends on besides the order: which stages are streams, and their chunks."""
    streams = [stage for stage in walk(root) if stage.length is None]
    return [stage.chain.size if isinstance(stage, ChainStage) else 0 for stage in streams]


def loses_length_later(mix: Mix | None) -> bool:
    """Whether a mix is a stream only because of a source that joins it in a later phase."""
    return bool(mix and mix.length is None and mix.during(mix.phases[0]).length is not None)


def record_of_phases(mix: Mix, position: int | None) -> str:
    """The later phases that begin before `position`, or all if it is None. "" if there are none.

    That is their hash and count and, for messages, the last few starts and the last one's outline.
    """
    begun, known = _begun(mix, position), _records.setdefault(mix, {0: ""})
    if len(begun) not in known:
        drawn = mix.parts[: 1 + max(max(phase.sources) for phase in begun)]
        sources = [fingerprint(part, stream_shape(part)) for part in drawn]
        orders = [(start, used, one.weights, one.lanes) for start, used, one in begun]
        digest = hashlib.sha256(ascii((sources, orders)).encode()).hexdigest()[:32]
        starts = [phase.start for phase in begun[-_LISTED_STARTS:]]
        record = digest, len(begun), starts, outline_of(mix.during(begun[-1]))
        known[len(begun)] = json.dumps(record, separators=(",", ":"))
    return known[len(begun)]


def has_phases(mix: Mix, saved: str, position: int | None) -> bool:
    """Whether the mix's phases before `position` are those of the `saved` record."""
    return bool(_read(record_of_phases(mix, position))[0] == _read(saved)[0])


def past_last_start(saved: str) -> int:
    """The first position by which all the phases of a record have been begun."""
    return int(max(_read(saved)[2], default=-1) + 1)


def check_phases(mix: Mix, saved: str, position: int, earliest: int) -> None:
    """Refuses a mix whose phases before `position` are not those of the `saved` record.

    `earliest` is the largest position among the ranks' states.
    """
    if has_phases(mix, saved, position):
        return
    _, count, starts, outline = _read(saved)
    begun = _begun(mix, position)
    now = [phase.start for phase in begun]
    listed_from = starts[0] if count > len(starts) else 0
    if added := [start for start in now if start >= listed_from and start not in starts]:
        change = f"The phase at {added[0]:,} would rewrite the past"
    elif missing := [start for start in starts if start not in now]:
        change = f"The phase at {missing[0]:,} is missing, which would rewrite the past"
    elif changes := what_changed(outline, mix.during(begun[-1])):
        change = f"The phase at {now[-1]:,} has changed, which would rewrite the past: {changes}"
    else:
        change = f"A phase up to the one at {now[-1]:,} has changed, which would rewrite the past"
    raise UsageError(f"{change}. {how_to_change(mix, earliest)}")


def check_counted(count: int, position: int, now: Progress) -> None:
    """Refuses a state unless the mix up to `position` still gives `count` elements in chunks."""
    if (count, position) != (now.made, now.position):
        raise UsageError(
            "This state is from another order of stages, so its position means nothing here. What "
            f"changed: counted() had {count:,} elements from the mix's first {position:,}, now "
            f"{now.made:,} from its first {now.position:,}. Keep the functions before it as they "
            "were, or start an epoch with set_epoch."
        )


def how_to_change(mix: Mix, earliest: int) -> str:
    """The advice for a run that is to go on with other weights or sources."""
    if earliest >= (mix.limit or FOREVER):
        return (
            "This run has begun all of the mix, as a shuffle or repeat after it does, or a rank "
            "that ends early. So only the states from the end of an epoch take other phases."
        )
    return (
        "Keep the weights and phases that the run has had. The earliest position at which a new "
        f"phase can begin is {earliest}."
    )


def _read(record: str) -> Any:
    return json.loads(record) if record else ["", 0, [], None]


def _begun(mix: Mix, position: int | None) -> list[Phase]:
    return [phase for phase in mix.later if position is None or phase.start < position]
