"""The pass that reads every element's keys. Each rank makes it, and all get the same result."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardstream.indexer.progress import notebook_progress
from shardstream.passes.run import Pass
from shardstream.stages.base import Stage
from shardstream.stages.keys import Keys, UniqueKeys


def key_hashes(keys: Keys, words: int, data_pass: Pass) -> NDArray[np.uint64]:
    """Runs the pass, and returns a `[words, elements]` array of each element's 64-bit words."""
    hashes, done = np.empty((words, keys.length or 0), np.uint64), 0
    block: Any
    with notebook_progress("Reading keys", keys.length) as advance:
        for block in data_pass.blocks(keys, alone=False):
            hashes[:, done : done + len(block)] = block.array.T
            done += len(block)
            advance(len(block))
    return hashes


def equality_hashes(stage: Stage, key: Any, data_pass: Pass) -> NDArray[np.uint64]:
    """The `key_hashes` of one key, which are long enough to be equal only for equal keys."""
    return key_hashes(UniqueKeys.over(stage, [key]), 2, data_pass)


def first_occurrences(hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Marks the columns of `hashes` that equal no earlier one. It sorts them in place."""
    order = np.lexsort(hashes)  # It is stable, so the first of equal keys stays the first.
    differs = np.zeros(len(order), bool)
    differs[:1] = True
    for word in hashes:
        word[:] = word[order]
        differs[1:] |= word[1:] != word[:-1]
    firsts = np.empty_like(differs)
    firsts[order] = differs
    return firsts
