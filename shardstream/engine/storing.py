"""Writing a dataset's elements as a new corpus."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any

from shardstream.blocks.columns import Objects
from shardstream.blocks.describing import spec_of
from shardstream.blocks.hashing import content_key
from shardstream.engine.passes import Pass
from shardstream.indexer import writing
from shardstream.manifest.manifest import Manifest
from shardstream.stages.base import Epoch, Stage, Trait, fingerprint, walk
from shardstream.stages.files import Indexed
from shardstream.stages.lengths import exact_length
from shardstream.stages.local import PIECE_BYTES, Local, Piece, regrouped

_CHECKED = 256


class _Encode(Local):
    format: str
    compression: str | None

    @property
    def call(self) -> str:
        return f"write(format={self.format!r})"

    def flow(self, pieces: Iterable[Piece], epoch: Epoch) -> Iterator[Piece]:
        encode = partial(writing.encode_piece, format=self.format, compression=self.compression)
        for piece in regrouped(pieces, PIECE_BYTES):
            for encoded, origins in self.by_halves(encode, piece, epoch):
                yield Piece(Objects([encoded]), origins[:1])


def write(
    root: Stage, folder: Any, format: str, compression: str | None, key: Any, how: Pass
) -> Manifest:
    if Trait.ENDLESS in root.traits:
        exact_length(root, "write")

    def pieces() -> Iterator[writing.Piece]:
        for block in how.blocks(_Encode(root, format, compression)):
            yield from block.elements()

    manifests = [stage.manifest for stage in walk(root) if isinstance(stage, Indexed)]
    return writing.write(
        pieces,
        folder,
        format=format,
        compression=compression,
        stamp=_stamp(root, key),
        agrees=lambda manifest: root.length in (None, len(manifest)),
        inputs=(file.path for manifest in manifests for file in manifest.files),
    )


def _stamp(root: Stage, key: Any) -> str:
    """Equal for a result that is already there. Functions are told apart by their first results."""
    calls = [stage.call for stage in walk(root)]
    if Trait.GENERATED in root.traits:  # Nothing vouches for a generator but the caller's key.
        return fingerprint(root, calls, os.urandom(16) if key is None else str(key))
    with closing(Pass().blocks(root)) as blocks:
        first = list(islice(chain.from_iterable(block.elements() for block in blocks), _CHECKED))
    return fingerprint(root, calls, str(key), root.spec or spec_of(first), content_key(first))
