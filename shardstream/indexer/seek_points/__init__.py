"""Finding seek points inside gzip members and zstd frames, while the indexer decompresses them.

Neither library can save its state, or start from one. So a seek point holds a primer: made-up
compressed bytes that bring a new decompressor into that state. `deflate_primers.py` and
`zstd_primers.py` propose them, and `point_finder.py` says when, and keeps those that work.
"""

from bisect import bisect_left
from collections.abc import Sequence

from shardstream.indexer.seek_points.deflate_primers import GzipProposer
from shardstream.indexer.seek_points.point_finder import PointFinder
from shardstream.indexer.seek_points.zstd_primers import ZstdProposer
from shardstream.manifest.entries import Shard
from shardstream.storage.compression import Decompressor
from shardstream.storage.decoded_reader import DecodedReader, Layers
from shardstream.storage.raw_reader import RawReader


class IndexingReader(DecodedReader):
    """Reads a file from its start, and finds seek points at least about `spacing` bytes apart."""

    def __init__(self, stored: RawReader, layers: Layers, spacing: int) -> None:
        self._spacing = spacing
        super().__init__(stored, layers)

    def _new_decompressor(self) -> Decompressor:
        self.finder = PointFinder(self.stored, self._layers, self._spacing)
        # Transcoding has a state too, and changes the offsets.
        match self._layers.compression if self._layers.encoding == "utf-8" else None:
            case "gzip" | "zlib" as compression:
                return GzipProposer(self.stored, compression, self.finder)
            case "zstd":
                return ZstdProposer(self.stored, self._layers.max_window_bytes, self.finder)
        return super()._new_decompressor()

    def seek_points(self, shards: Sequence[Shard]) -> dict[int, bytes]:
        """The packed points that are the best way into one of `shards`, by that shard's index."""
        starts, best = [shard.start for shard in shards], {}
        for plain, packed in self.finder.found:
            index = bisect_left(starts, plain)
            if index < len(shards) and shards[index].entry_plain < plain:
                best[index] = packed
        return best
