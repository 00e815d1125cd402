"""Running a stream: a dataset of unknown length, which cannot be asked for positions.

Positions are dealt to the ranks at the last stage that has a length (`dealt.py`). Each rank runs
the stages after that on its own share (`regrouping.py`, `combined.py`). Only a stage that goes by
an element's number in the whole order, such as `take`, has every rank run all that comes before it
(`replicated.py`).

`cursor.py` explains how a stream resumes, and `resharding.py` how it resumes on other ranks.
"""

from shardstream.engine.chunk_order import ChunkOrder
from shardstream.engine.streams.combined import ConcatStream, MixStream, RepeatStream
from shardstream.engine.streams.dealt import ChunkStream, PositionStream
from shardstream.engine.streams.regrouping import BatchStream, ChainStream, ShuffleStream
from shardstream.engine.streams.replicated import GeneratorStream, SliceStream, ZipStream
from shardstream.engine.streams.resharding import Stream
from shardstream.stages.base import Stage
from shardstream.stages.batching import Batch
from shardstream.stages.chain import ChainStage
from shardstream.stages.combining import Concat, Mix, Zip
from shardstream.stages.ordering import Repeat, Shuffle, Slice
from shardstream.stages.precomputed import Generated


def stream_of(stage: Stage, batch: Batch | None = None) -> Stream:
    """How to read a stage from the front, whether or not it has a length.

    `batch` is the stage that the blocks go on to untouched, if there is one.
    """
    if stage.length is not None:
        return PositionStream(stage)
    match stage:
        case ChainStage(chain=chain) if chain.base.length is not None:
            return ChunkStream(stage, all(link.ignores_chunk_ends for link in chain.stages), batch)
        case ChainStage(chain=chain):
            return ChainStream(stage, stream_of(chain.base))
        case Batch():
            return BatchStream(stage, stream_of(stage.input, stage))
        case Shuffle() if ChunkOrder(stage).exists:
            return ShuffleStream(stage, ChunkStream(stage), whole_chunks=True)
        case Shuffle():
            return ShuffleStream(stage, stream_of(stage.input), whole_chunks=False)
        case Repeat():
            stream = stream_of(stage.input, batch)
            return RepeatStream(stage.input, stream, stage.count, stage.count)
        case Concat():
            return ConcatStream([stream_of(part, batch) for part in stage.parts])
        case Mix():
            sources = [RepeatStream(p, stream_of(p), None, stage.limit) for p in stage.parts]
            return MixStream(stage, sources)
        case Slice():
            return SliceStream(stage, stream_of(stage.input))
        case Zip():
            return ZipStream(stage, list(map(stream_of, stage.parts)))
        case Generated():
            return GeneratorStream(stage)
    raise NotImplementedError(f"{stage.call} needs a Stream, to run on an unknown length.")
