"""`ds.describe()`: a pipeline's stages and lengths, and what a mix takes of each source."""

from collections.abc import Iterator, Sequence

from shardstream.stages.base import Stage, StageFlag
from shardstream.stages.combining import Concat, Mix, Zip

_MOST_PARTS = 20
"""A concat of more parts is shown without them."""


class Description(str):
    """Text that a prompt or a notebook shows as it is printed."""

    def __repr__(self) -> str:
        return str(self)


def summary(root: Stage) -> str:
    """One line: the calls since the source or the last concat, zip or mix, and the length."""
    calls, stage = [root.call], root
    while len(stage.inputs) == 1:
        calls.append((stage := stage.inputs[0]).call)
    size = "unknown length" if root.length is None else f"{root.length:,} elements"
    size = "endless" if StageFlag.ENDLESS in root.flags else size
    return f"{'.'.join(filter(None, reversed(calls)))}: {size}"


def description(root: Stage) -> Description:
    """A line for each stage, after its inputs, and then a table for each mix."""
    shown: dict[Stage, None] = {}
    tables = [[("stage", "length"), *_stage_rows(root, "", shown)]]
    tables += [_source_rows(stage) for stage in shown if isinstance(stage, Mix)]
    return Description("\n\n".join(map(_aligned, tables)))


def _stage_rows(last: Stage, indent: str, shown: dict[Stage, None]) -> Iterator[tuple[str, ...]]:
    """The stages that lead to `last`. Where one has several inputs, each is indented."""
    line = [last]
    while line[-1] not in shown and line[-1].inputs and not _named_inputs(line[-1]):
        if isinstance(line[-1], Concat):
            break
        line.append(line[-1].inputs[0])
    for stage in reversed(line):
        again = stage in shown and stage.inputs
        for name, part in {} if again else _named_inputs(stage).items():
            yield f"{indent}{name}:", ""
            yield from _stage_rows(part, indent + "  ", shown)
        shown[stage] = None
        call = f"mix({len(stage.numbers):,} sources)" if isinstance(stage, Mix) else stage.call
        if call:
            yield indent + call + (", as above" if again else ""), _length_text(stage)


def _named_inputs(stage: Stage) -> dict[object, Stage]:
    if isinstance(stage, Mix):
        return {name: stage.parts[n] for name, n in stage.numbers.items() if n is not None}
    if isinstance(stage, Zip):
        return dict(zip(stage.keys, stage.parts, strict=True))
    if isinstance(stage, Concat) and len(stage.parts) <= _MOST_PARTS:
        return dict(enumerate(stage.parts))
    return {}


def _source_rows(mix: Mix) -> list[tuple[str, ...]]:
    """Each source's share in each phase and, if the mix has a length, its elements and passes."""
    phases = {phase.start: phase for phase in mix.phases}
    shares: list[dict[int | None, float]] = []
    for _, sources, interleave in phases.values():
        total = sum(interleave.weights)
        shares.append({n: w / total for n, w in zip(sources, interleave.weights, strict=True)})
    ends = mix.limit is not None
    rows = [("source", *(f"from {start:,}" for start in phases), *("elements", "passes") * ends)]
    for name, number in mix.numbers.items():
        cells = [f"{100 * share.get(number, 0):.3g}%" for share in shares]
        if ends:
            cells += (
                ["0", "0.00"]
                if number is None
                else _usage_cells(mix.parts[number], mix.quotas[number])
            )
        rows.append((str(name), *cells))
    return rows


def _usage_cells(source: Stage, count: int) -> list[str]:
    """The `count` of elements that a mix takes of a source, and how many passes that is."""
    endless = StageFlag.ENDLESS in source.flags
    passes = f"{count / source.length:,.2f}" if source.length and not endless else "unknown"
    return [f"{count:,}", passes]


def _length_text(stage: Stage) -> str:
    if StageFlag.ENDLESS in stage.flags:
        return "endless"
    return "unknown" if stage.length is None else f"{stage.length:,}"


def _aligned(rows: Sequence[tuple[str, ...]]) -> str:
    """The rows as a table. The first column is aligned left, and the others right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = (
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )
    return "\n".join(map(str.rstrip, lines))
