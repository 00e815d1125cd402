"""A length is exact, or an error that says which stage is in the way."""

from shardstream.errors import UnknownLengthError
from shardstream.stages.base import Stage, Trait
from shardstream.stages.chunked import Generated


def why_unknown(stage: Stage) -> str:
    while unknown := [inner for inner in stage.inputs if inner.length is None]:
        stage = unknown[0]
    if isinstance(stage, Generated):
        return f"The length of {stage.call} is unknown. Give it length=, or call counted()."
    first = "Move it before repeat or mix, and call" if Trait.ENDLESS in stage.traits else "Call"
    return (
        f"The length is unknown after {stage.call}, which can change the number of elements. "
        f"{first} counted() after it, which counts them in one parallel pass."
    )


def exact_length(stage: Stage, purpose: str = "") -> int:
    """`purpose` names what needs it."""
    needs = f"{purpose} needs a length. " if purpose else ""
    if Trait.ENDLESS in stage.traits:
        raise UnknownLengthError(
            f"{needs}The dataset is endless. Give repeat a count or mix a length, use take(n), or "
            "give the Loader steps=."
        )
    if stage.length is None:
        raise UnknownLengthError(needs + why_unknown(stage))
    return stage.length
