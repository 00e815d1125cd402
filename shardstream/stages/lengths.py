"""Gives a stage's exact length, or an error that says why there is none and how to get one."""

from shardstream.errors import UnknownLengthError
from shardstream.stages.base import Stage, StageFlag
from shardstream.stages.precomputed import Generated


def why_unknown(stage: Stage) -> str:
    """A message that names the stage at which the length is lost, and the remedy."""
    while unknown := [inner for inner in stage.inputs if inner.length is None]:
        stage = unknown[0]
    if isinstance(stage, Generated):
        return f"The length of {stage.call} is unknown. Give it length=, or call counted()."
    first = "Move it before repeat or mix, and call" if StageFlag.ENDLESS in stage.flags else "Call"
    return (
        f"The length is unknown after {stage.call}, which can change the number of elements. "
        f"{first} counted() after it, which counts them in one parallel pass."
    )


def require_finite(stage: Stage, purpose: str) -> None:
    """Raises, naming the `purpose`, if the stage is endless. An unknown length is accepted."""
    if StageFlag.ENDLESS in stage.flags:
        exact_length(stage, purpose)


def exact_length(stage: Stage, purpose: str = "") -> int:
    """The stage's length. If it is unknown or endless, the error names the `purpose`."""
    needs = f"{purpose} needs a length. " if purpose else ""
    if StageFlag.ENDLESS in stage.flags:
        raise UnknownLengthError(
            f"{needs}The dataset is endless. Give repeat a count or mix a length, use take(n), or "
            "give the Loader steps=."
        )
    if stage.length is None:
        raise UnknownLengthError(needs + why_unknown(stage))
    return stage.length
