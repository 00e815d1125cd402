"""How a pipeline's output is divided into parts, and which stored parts belong to it.

A part is usually the output of a range of positions before the last chain, which any worker can
make and write by itself (`ByPosition`). If that chain reads straight from a corpus, a part depends
only on the files up to its end, so it stays good when more are added (`ByFile`). Any other pipeline
is read from the front by the caller, which notes a cursor with each part (`FromFront`).
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from shardstream.blocks.columns import Block, offsets_of
from shardstream.engine.runner import Runner
from shardstream.engine.streams import stream_of
from shardstream.engine.streams.cursor import StreamReader
from shardstream.engine.streams.resharding import Context
from shardstream.export.staging import Part, Staging
from shardstream.manifest.container import pack
from shardstream.passes.digests import Digester
from shardstream.passes.part_tasks import (
    SAMPLE_SIZE,
    PartSpan,
    PartsTask,
    SampleDigest,
    WriteParts,
    aligned_spans,
    chain_of,
    pieces_between,
)
from shardstream.passes.run import Pass
from shardstream.stages.base import FIRST, Stage, StageFlag, walk
from shardstream.stages.chain import Piece
from shardstream.stages.corpus import Corpus, FileChunks, Indexed
from shardstream.stages.evaluate import Evaluator
from shardstream.stages.on_error import ReplaceFailed
from shardstream.stages.precomputed import ChainOutput, ChunkedSource

PART_BYTES = 32 << 20
_LARGEST_PART_BYTES = 512 << 20
_MANY_PARTS = 4096
"""Past this many, parts grow from `PART_BYTES` towards the largest size."""
_FUNCTION_PARTS = 64
"""A user's function may be slow however little it reads, so its work gets this many parts."""
_ASSUMED_ELEMENT_BYTES = 1 << 10
_FIRST_STREAM_PART = 1024


def plan_for(root: Stage) -> "PartPlan":
    """Chooses how to divide the pipeline's output into parts."""
    root = _uncounted(root)
    base = chain_of(root).base
    # A worker would have to make whole chunks again for each few elements that it needs of them.
    if base.length is None or any(isinstance(stage, ChunkedSource) for stage in walk(base)):
        return FromFront(root)
    # What replaces a failed element is chosen among all, so it changes when files are added.
    replaces = any(isinstance(stage, ReplaceFailed) for stage in chain_of(root).stages)
    grows = isinstance(base, Corpus | FileChunks) and not replaces
    return ByFile(root) if grows else ByPosition(root)


@contextmanager
def _running(root: Stage, data_pass: Pass, staging: Staging, *, whole: bool) -> Iterator[Runner]:
    """A runner for making parts. They are dropped if a function exceeds its `max_error_rate`.

    Otherwise the next call would keep them, see no failure, and publish them.
    """
    runner = None
    try:
        with data_pass.runner(root) as runner:
            yield runner
            runner.meter.failures.end(whole=whole)
    finally:
        if runner and runner.meter.failures.exceeded:
            staging.clear()


def _uncounted(root: Stage) -> Stage:
    """A counted chain has the elements of that chain, and writing them needs no length."""
    return root.input if isinstance(root, ChainOutput) else root


class PartPlan(ABC):
    """The parts of the pipeline that ends at `root`."""

    def __init__(self, root: Stage) -> None:
        self.root = root

    @property
    def stages(self) -> Stage:
        """The pipeline as it is hashed to compare parts, without what each part notes itself."""
        return self.root

    @property
    def positions(self) -> int | None:
        """Where the last part will stop, if that is known."""
        return self.root.length

    @abstractmethod
    def keepable(self, parts: Sequence[Part]) -> list[Part]:
        """Those of the parts that can be kept, in order. All were made by the same `stages`."""

    @abstractmethod
    def make(self, kept: Sequence[Part], writer: WriteParts, data_pass: Pass) -> Iterator[Part]:
        """Writes the parts that are not among those `kept`."""

    @abstractmethod
    def _blocks(self, root: Stage, part: Part) -> Generator[Block, None, None]:
        """Makes a part's elements again in this process, with a copy of the pipeline."""

    def locate(self, part: Part) -> str:
        """Where a part begins, for an error message."""
        return f"element {part.start} of {self.root.call}"

    def agrees(self, parts: Sequence[Part], copy: Stage) -> bool:
        """Whether the copy of the pipeline gives the first elements that these parts had."""
        seen = 0
        for part in parts:
            sample, made = SampleDigest(), 0
            blocks = self._blocks(_uncounted(copy), part)
            for block in blocks:
                sample.add(block)
                if (made := made + len(block)) > part.sampled:
                    break
            blocks.close()
            ends_alike = (made > part.sampled) == (part.records > part.sampled)
            if sample.digest != part.sample or not ends_alike:
                return False
            if (seen := seen + made) >= SAMPLE_SIZE or made > part.sampled:
                break
        return True


class ByPosition(PartPlan):
    """Parts that are ranges of the positions before the last chain."""

    @property
    def positions(self) -> int | None:
        return chain_of(self.root).base.length

    def keepable(self, parts: Sequence[Part]) -> list[Part]:
        kept: list[Part] = []
        for part in sorted(parts, key=lambda part: (part.start, not part.published)):
            if (kept[-1].stop if kept else 0) <= part.start < part.stop and self._can_keep(part):
                kept.append(part)
        return kept

    def make(self, kept: Sequence[Part], writer: WriteParts, data_pass: Pass) -> Iterator[Part]:
        """Cuts up the gaps between the kept parts, and has the workers write them as parts."""
        size, spans = self._part_size(), []
        ends = [0, *(end for part in kept for end in (part.start, part.stop)), self._length]
        for start, stop in zip(ends[::2], ends[1::2], strict=True):
            spans += [PartSpan(a, b, self._source(b)) for a, b in aligned_spans(start, stop, size)]
        if not spans:
            return
        writer = writer.replace(spans=spans)
        with _running(writer, data_pass, writer.staging, whole=not kept) as runner:
            task = PartsTask(runner.job.numbers[writer], FIRST, range(len(spans)))
            for _, block in runner.run(task):
                yield from block.elements()

    def _blocks(self, root: Stage, part: Part) -> Generator[Block, None, None]:
        for piece in pieces_between(chain_of(root), part.start, part.stop, Evaluator()):
            yield piece.block

    def locate(self, part: Part) -> str:
        return chain_of(self.root).base.locate(part.start, FIRST)

    def _source(self, stop: int) -> str | None:
        """What a part that ends at `stop` depends on, if `stages` leaves something out."""
        return None

    @property
    def _length(self) -> int:
        return chain_of(self.root).base.length or 0

    def _can_keep(self, part: Part) -> bool:
        """Whether a part has the same source as now, and ends where a part may end.

        One that ends within a chunk of `pack` or the like can be kept only as the last part.
        """
        chunk = chain_of(self.root).required_chunk_size or 1
        whole = part.stop == self._length or (part.stop < self._length and not part.stop % chunk)
        return whole and part.source == self._source(part.stop)

    def _part_size(self) -> int:
        """How many positions a part has: a whole number of chunks, whatever the workers."""
        chain = chain_of(self.root)
        nbytes = int(self._length * (chain.base.element_bytes or _ASSUMED_ELEMENT_BYTES))
        count = max(
            _FUNCTION_PARTS if StageFlag.USER in self.root.flags else 1,
            min(-(-nbytes // PART_BYTES), _MANY_PARTS),
            nbytes // _LARGEST_PART_BYTES,
        )
        return max(-(-chain.count // count), 1) * chain.size


class _AnyFiles(Stage):
    """Stands for a corpus in a digest: how its files are read, but not which there are."""

    reading: Any

    call = "open()"


class ByFile(ByPosition):
    """Parts of a chain that reads a corpus. Each notes a digest of the files up to its end."""

    @property
    def stages(self) -> Stage:
        # The reader has the corpus's types, which a new file may widen for the old records too.
        source = self._corpus
        how = source.reader if isinstance(source, Corpus) else source.settings()["size"]
        stage: Stage = _AnyFiles((Digester().digest(how), tuple(source.manifest.settings)))
        for link in chain_of(self.root).stages:
            stage = link.with_inputs([stage])
        return stage

    def _source(self, stop: int) -> str:
        starts, digests = self._files
        return digests[int(starts.searchsorted(stop)) - 1]

    @property
    def _corpus(self) -> Indexed:
        source = chain_of(self.root).base
        assert isinstance(source, Indexed)
        return source

    @cached_property
    def _files(self) -> tuple[Any, list[str]]:
        """Each file's first position, and a digest of that file together with all before it."""
        source, manifest = self._corpus, self._corpus.manifest
        counts = np.diff(manifest.file_starts)
        if isinstance(source, FileChunks):
            counts = -(-counts // source.size)
        running, digests, partitions = hashlib.sha256(), [], manifest.labels.partitions
        for number in range(manifest.file_count):
            file, _, plain_size = manifest.file(number)
            shards = [manifest.shard(n, plain_size)[:4] for n in manifest.shards_of(number)]
            values = [repr(column[number]) for column in partitions.values()]
            context, skipped = manifest.notes(number).context, manifest.skipped_in(number)
            running.update(pack([ascii(file.path), shards, values, context, skipped]))
            digests.append(running.hexdigest()[:32])
        return offsets_of(counts), digests


class _Elements(Stage):
    """Stands for a stream in errors, which can name an element only by its number."""

    stream_call: str

    @property
    def call(self) -> str:
        return self.stream_call


class FromFront(PartPlan):
    """Parts that are ranges of the elements. Each notes the cursors at its start and at its end.

    The last part's end is None. Parts grow as they go, so a short stream still has several.
    """

    def keepable(self, parts: Sequence[Part]) -> list[Part]:
        kept: list[Part] = []
        for part in sorted(parts, key=lambda part: (part.start, not part.published)):
            if part.start == (kept[-1].stop if kept else 0) and part.records:
                kept.append(part)
        return kept

    def make(self, kept: Sequence[Part], writer: WriteParts, data_pass: Pass) -> Iterator[Part]:
        start, cursor = (kept[-1].stop, kept[-1].source[1]) if kept else (0, None)
        if kept and cursor is None:
            return
        writer = writer.with_inputs([_Elements(self.root.call)])
        with _running(self.root, data_pass, writer.staging, whole=not kept) as runner:
            reader = stream_of(self.root).open(Context(runner, FIRST), cursor)
            while True:
                yield (part := self._next_part(reader, start, writer))
                if part.source[1] is None:
                    return
                start = part.stop

    def _next_part(self, reader: StreamReader, start: int, writer: WriteParts) -> Part:
        """Writes the elements that come next, the first of which has the number `start`."""
        first, stop = reader.cursor, start

        def pieces() -> Iterator[Piece]:
            nonlocal stop
            end, nbytes = start + max(_FIRST_STREAM_PART, start // 4), 0
            while stop < end and nbytes < _LARGEST_PART_BYTES and (ready := reader.ready()):
                block = reader.read(min(ready, end - stop))
                stop, nbytes = stop + len(block), nbytes + block.nbytes
                yield Piece(block, np.arange(stop - len(block), stop))

        return writer.write(
            pieces(),
            lambda: PartSpan(start, stop, [first, reader.cursor if reader.ready() else None]),
        )

    def _blocks(self, root: Stage, part: Part) -> Generator[Block, None, None]:
        first, end = part.source
        left = part.records + (end is None)  # One more shows whether the stream ends as it did.
        with Pass().runner(root) as runner:
            reader = stream_of(root).open(Context(runner, FIRST), first)
            while left and (count := min(left, reader.ready())):
                left -= count
                yield reader.read(count)
