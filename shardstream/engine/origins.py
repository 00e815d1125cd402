"""`Loader.origins`: the records behind a step, found by following plans. No record is read."""

from itertools import chain
from typing import TypeAlias

import numpy as np

from shardstream.blocks.columns import Indices, offsets_of
from shardstream.engine.schedule import KnownLength, Schedule
from shardstream.engine.state import Checkpoint
from shardstream.errors import UnknownLengthError, UsageError
from shardstream.manifest.manifest import StoredManifest
from shardstream.order.arithmetic import groups_of, positions_of
from shardstream.stages.base import Request
from shardstream.stages.combining import Concat
from shardstream.stages.corpus import Corpus, FileChunks
from shardstream.stages.lengths import why_unknown
from shardstream.stages.precomputed import Counted, Sized
from shardstream.stages.sliding import Sliding

Origin: TypeAlias = tuple[str | None, int]
"""A file's path and a record's number in it, or None and a position in a source with no files."""


def origins_at(schedule: Schedule, start: Checkpoint, step: int) -> list[Origin]:
    """The records behind this rank's batch at a step of the epoch that is read from `start`."""
    if not isinstance(schedule, KnownLength):
        raise UnknownLengthError(
            f"origins needs a length. {why_unknown(schedule.root)} Or open the files with "
            "origin=True, and keep those fields."
        )
    share, first = schedule.share(start), schedule.step_at(start)
    if step < first:
        if start.position % share.step_size and share.batches:
            raise UsageError(
                f"The steps before {first} had another batch size or world size. Ask a Loader that "
                "has those."
            )
        share, first = schedule.share(start._replace(position=0)), 0
    if step >= (steps := first + len(share.batches)):
        raise UsageError(f"There is no step {step} in an epoch of {steps}. Steps count from 0.")
    batch = np.array([share.batches[step - first]])
    return _traced(Request(share.applied_to(schedule.root), batch, schedule.data_epoch(start)))[0]


def _traced(request: Request) -> list[list[Origin]]:
    """The records behind each of the requested elements."""
    stage, positions = request.stage, request.positions
    match stage:
        case Corpus():
            return [[origin] for origin in _records(stage.manifest, positions)]
        case FileChunks():
            spans = stage.finish(request, [])
            return [_records(stage.manifest, np.arange(s["start"], s["stop"])) for s in spans]
        case Sized():
            return _traced(request.to(stage.input.input, positions // stage.outputs_per_input))
        case Counted():
            return _whole_chunks(stage, request)
        case Sliding(size=size):
            rows = np.arange(len(positions)).repeat(size)
            return _gathered(request, [stage.members(request)._replace(output_rows=rows)])
        case Concat():  # Its own plan merges small parts, which renumbers their elements.
            starts = offsets_of([part.length or 0 for part in stage.parts])
            parts = [
                request.to(stage.parts[number], positions[rows] - starts[number], rows)
                for number, rows in groups_of(starts.searchsorted(positions, "right") - 1)
            ]
            return _gathered(request, parts)
    if not stage.inputs:
        return [[(None, position)] for position in positions.tolist()]
    return _gathered(request, stage.plan(request))


def _gathered(request: Request, parts: list[Request]) -> list[list[Origin]]:
    """The records behind each element, given the requests that its stage makes of its inputs."""
    count = len(request.positions)
    if count > 1 and any(p.output_rows is None and len(p.positions) != count for p in parts):
        # As with batches, an element has several inputs. Only its own plan tells which.
        return [_traced(request._replace(positions=one))[0] for one in request.positions[:, None]]
    found: list[list[Origin]] = [[] for _ in range(count)]
    for part in parts:
        rows = (
            np.arange(len(part.positions)) % count if part.output_rows is None else part.output_rows
        )
        for row, origins in zip(rows.tolist(), _traced(part), strict=True):
            found[row] += origins
    return found


def _whole_chunks(stage: Counted, request: Request) -> list[list[Origin]]:
    """All the records of each chunk, listed with the first of the elements that come from it."""
    chunks = stage.input.chain
    found: list[list[Origin]] = [[] for _ in request.positions]
    for number, rows in groups_of(stage.numbers(request.positions)):
        inputs = Request(chunks.base, positions_of(chunks.span(number, number + 1)), request.epoch)
        found[rows[0]] = list(chain.from_iterable(_traced(inputs)))
    return found


def _records(manifest: StoredManifest, positions: Indices) -> list[Origin]:
    files, records = (numbers.tolist() for numbers in manifest.origins(positions))
    paths = {file: manifest.file_path(file) for file in set(files)}
    return [(paths[file], record) for file, record in zip(files, records, strict=True)]
