"""Making the parts of a written result. Whoever runs a part's stages also writes its files."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardstream.blocks.columns import Allocate, Block, Objects
from shardstream.engine.tasks import Job, Output, Task
from shardstream.export.part_files import FileKind
from shardstream.export.staging import Part, Staging, new_id
from shardstream.formats import msgpack_values
from shardstream.order.arithmetic import positions_of
from shardstream.passes.digests import Digester
from shardstream.stages.base import FIRST, Request, Stage
from shardstream.stages.chain import CHUNK_BYTES, Chain, ChainStage, Piece, regrouped
from shardstream.stages.evaluate import Evaluator

SAMPLE_SIZE = 256


class SampleDigest:
    """A digest of the first `SAMPLE_SIZE` elements that it is given, or fewer if they are large."""

    def __init__(self) -> None:
        self.count = self._nbytes = 0
        self._hash = hashlib.sha256()

    def add(self, block: Block) -> None:
        while len(block) and not self._full:  # A few at a time, in case they are large.
            step = min(len(block), 1 + self.count)
            for element in block.slice(0, step):
                if not self._full:
                    self._add(element)
            block = block.slice(step, min(len(block), SAMPLE_SIZE))

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:32]

    @property
    def _full(self) -> bool:
        return self.count == SAMPLE_SIZE or self._nbytes > 4 * CHUNK_BYTES

    def _add(self, element: Any) -> None:
        try:
            data = msgpack_values.pack([element])
        except (TypeError, ValueError):  # Parquet holds more, such as dates.
            data = Digester().digest(element)
        self._hash.update(data)
        self.count += 1
        self._nbytes += len(data)


class PartSpan(NamedTuple):
    """The positions of a part that is still to be made, and the `source` that it will record."""

    start: int
    stop: int
    source: Any


class WriteParts(ChainStage):
    """Ends a pipeline, and writes its elements as parts. A task names `spans` by their indices."""

    kind: FileKind
    staging: Staging
    token: str
    spans: list[PartSpan]

    @property
    def call(self) -> str:
        return f"write(format={self.kind.format!r})"

    def write(self, pieces: Iterable[Piece], span: Callable[[], PartSpan]) -> Part:
        """Writes one part. Its span is asked for last, since a stream's is not known before."""
        sample, records, schema = SampleDigest(), 0, None
        with self.staging.workspace() as folder:
            with self.kind.create(stem := f"{folder}/part") as append:
                for piece in regrouped(pieces, CHUNK_BYTES):
                    *_, (schema, _) = self.apply_or_bisect(append, piece, FIRST)
                    sample.add(piece.block)
                    records += len(piece.block)
            start, stop, source = span()
            sizes = dict.fromkeys(self.kind.suffixes if records else (), 0)
            facts = new_id(), sizes, schema, sample.count, sample.digest, source
            return self.staging.add(self.token, Part(start, stop, records, "", *facts), stem)


def chain_of(root: Stage) -> Chain:
    """The chain that ends at `root`, which has no stages if `root` is not a chain's."""
    return root.chain if isinstance(root, ChainStage) else Chain(root, ())


def aligned_spans(start: int, stop: int, size: int) -> Iterable[tuple[int, int]]:
    """Cuts a range at the multiples of `size`: 3 to 9 by 4 gives (3, 4), (4, 8) and (8, 9)."""
    cuts = [start, *range(start - start % size + size, stop, size), stop]
    return pairwise(cuts) if start < stop else ()


def pieces_between(chain: Chain, start: int, stop: int, evaluator: Evaluator) -> Iterator[Piece]:
    """The chain's output for these positions of its base, a chunk at a time."""
    for first, end in aligned_spans(start, stop, chain.size):
        yield from evaluator.run_on(chain, np.arange(first, end), FIRST)


@dataclass(frozen=True)
class PartsTask(Task):
    """Writes some of the spans of a `WriteParts`, and gives a `Part` for each."""

    def requests(self, job: Job) -> list[Request]:
        writer = self._writer(job)
        spans = (writer.spans[index] for index in self.indices)
        positions = np.concatenate([positions_of(range(*span[:2])) for span in spans])
        return [Request(writer.chain.base, positions, self.epoch)]

    def outputs(self, job: Job, evaluator: Evaluator, allocate: Allocate) -> Iterator[Output]:
        writer = self._writer(job)
        for index in self.indices:
            span = writer.spans[index]
            pieces = pieces_between(chain_of(writer.input), span.start, span.stop, evaluator)
            yield index, Objects([writer.write(pieces, lambda: span)])  # noqa: B023

    def by_run(self, job: Job) -> list[range]:
        """Divides the parts among a cluster's tasks: one each, unless they begin in the same run.

        Another task would have to decode that run from its start again.
        """
        writer = self._writer(job)
        starts = np.array([writer.spans[index].start for index in self.indices])
        layout = writer.chain.base.layout
        runs = layout.bounds.searchsorted(starts, "right") if layout else starts
        cuts = [0, *(np.flatnonzero(np.diff(runs)) + 1).tolist(), len(starts)]
        return [self.indices[start:stop] for start, stop in pairwise(cuts)]

    def _writer(self, job: Job) -> WriteParts:
        writer = job.stages[self.stage]
        assert isinstance(writer, WriteParts)
        return writer
