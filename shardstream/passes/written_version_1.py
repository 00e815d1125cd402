"""Checking a folder whose receipt is of version 1, and so has no recipe and no parts."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from shardstream.blocks.columns import Objects, size_of
from shardstream.formats import encoders
from shardstream.manifest.manifest import StoredManifest
from shardstream.passes.reuse import Reuse
from shardstream.passes.run import Pass
from shardstream.reading.reader import Reader
from shardstream.stages.base import Stage, fingerprint, walk
from shardstream.stages.chain import CHUNK_BYTES

_SAMPLE_SIZE = 256


def accepts(stamp: str, manifest: StoredManifest, root: Stage, reuse: Reuse, suffix: str) -> bool:
    """Whether the result with this stamp and manifest is that of `root`, in files of `suffix`."""
    if manifest.format.name not in encoders.FORMATS or stamp not in _stamps(
        manifest, root, reuse.key, suffix
    ):
        return reuse.refuse("the corpus, the stages or key= are not those that it recorded")
    return reuse.allows(root, reuse.recipe(root, suffix), None, partial(_agrees, manifest))


def _stamps(manifest: StoredManifest, root: Stage, key: str | None, suffix: str) -> Iterator[str]:
    """Yields every stamp that version 1 could have given this pipeline's result.

    Such a stamp hashes the stages, the key and the first records. It does not say how many records,
    so each number is tried.
    """
    if root.length not in (None, len(manifest)):
        return
    digest = hashlib.sha256()
    stamp = partial(fingerprint, root, [s.call for s in walk(root)], str(key))
    yield stamp() + suffix  # A generator was not sampled.
    yield stamp(digest.hexdigest()) + suffix
    reader = Reader(manifest)
    for position in range(min(len(manifest), _SAMPLE_SIZE)):
        digest.update(reader.raw(np.array([position]))[0])
        yield stamp(digest.hexdigest()) + suffix


def _agrees(manifest: StoredManifest, copy: Stage) -> bool:
    """Whether the stored records begin with those that the pipeline makes now."""
    with closing(Pass().blocks(copy)) as blocks:
        sample, ended = _sample(chain.from_iterable(blocks))
    if len(sample) > len(manifest) or (ended and len(sample) < len(manifest)):
        return False
    stored = Reader(manifest).raw(np.arange(len(sample))) if sample else []
    return encoders.encode(Objects(sample), manifest.format.name) == b"".join(stored)


def _sample(elements: Iterable[Any]) -> tuple[list[Any], bool]:
    """Returns the first elements, fewer if they are large, and whether there are no more."""
    sample, nbytes = [], 0
    for element in elements:
        sample.append(element)
        nbytes += size_of(element)
        if len(sample) == _SAMPLE_SIZE or nbytes > 8 * CHUNK_BYTES:
            return sample, False
    return sample, True
