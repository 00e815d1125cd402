"""Writing a dataset's elements as a new corpus."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from shardstream.blocks.columns import Objects, size_of
from shardstream.engine.passes import Pass
from shardstream.engine.ranks import current_ranks
from shardstream.errors import ElementError
from shardstream.formats import encoders
from shardstream.indexer import writing
from shardstream.manifest.manifest import Manifest
from shardstream.stages.base import Epoch, Stage, Trait, fingerprint, walk
from shardstream.stages.files import Indexed
from shardstream.stages.lengths import exact_length
from shardstream.stages.local import CHUNK_BYTES, Local, Piece, regrouped

_CHECKED = 256


class _Encode(Local):
    format: str
    compression: str | None

    @property
    def call(self) -> str:
        return f"write(format={self.format!r})"

    @property
    def seamless(self) -> bool:
        return False

    def flow(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        encode = partial(writing.encode_piece, format=self.format, compression=self.compression)
        for piece in regrouped(pieces, CHUNK_BYTES):
            for encoded, origins in self.by_halves(encode, piece, epoch):
                yield Piece(Objects([encoded]), origins[:1])


def write(
    root: Stage, folder: Any, format: str, compression: str | None, key: Any, how: Pass
) -> Manifest:
    if Trait.ENDLESS in root.traits:
        exact_length(root, "write")

    def pieces() -> Iterator[writing.Encoded]:
        for block in how.blocks(_Encode(root, format, compression)):
            yield from block.elements()

    return writing.write(
        pieces,
        folder,
        format=format,
        compression=compression,
        stamp=_stamp(root, format, key),
        agrees=lambda manifest: root.length in (None, len(manifest)),
        sources=[stage.manifest for stage in walk(root) if isinstance(stage, Indexed)],
    )


def _stamp(root: Stage, format: str, key: Any) -> str:
    """Equal for a result that is already there. Functions are told apart by their first results."""
    stages = walk(root)
    calls = [stage.call for stage in stages]
    if not all(isinstance(stage, Indexed) for stage in stages if not stage.inputs):
        # Nothing vouches for all of what is in memory, but a key, or being ranks of one job.
        if key is None and current_ranks(need_rank=False).world == 1:
            return os.urandom(16).hex()
        if Trait.GENERATED in root.traits:
            return fingerprint(root, calls, str(key))
    digest, nbytes = hashlib.sha256(), 0
    with closing(Pass().blocks(root)) as blocks:
        for element in islice(chain.from_iterable(blocks), _CHECKED):
            with suppress(ElementError):  # The pass meets it again, and names the record.
                digest.update(encoders.encode(Objects([element]), format))
            if (nbytes := nbytes + size_of(element)) > 8 * CHUNK_BYTES:
                break
    return fingerprint(root, calls, str(key), digest.hexdigest())
