"""A shuffled epoch of Megatron, MDS and bin files, against each one's own reader, on one core.

It needs megatron-core and mosaicml-streaming, as `tests/golden/tokens/make.py` installs them.
"""

import json
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import shardstream as ss
from benchmarks.checks import harness
from tests.support.token_files import owners_module

BATCH, WINDOW = 256, 1025


def batches_of(count):
    return np.split(np.random.default_rng(0).permutation(count), range(BATCH, count, BATCH))


def ours(source, last_token, **options):
    ds = ss.open(source, **options).shuffle(seed=0).batch(BATCH, ragged=not options)
    with ss.Loader(ds, workers=0) as loader:
        return sum(int(last_token(batch).sum()) for batch in loader)


def ends(rows):
    return rows.values[rows.offsets[1:] - 1]


def megatron_reader(prefix):
    ds = owners_module("megatron.core.datasets.indexed_dataset").IndexedDataset(prefix)
    batches = (np.concatenate([ds[n] for n in batch.tolist()]) for batch in batches_of(len(ds)))
    lengths = (ds.sequence_lengths[batch].cumsum() for batch in batches_of(len(ds)))
    return sum(int(batch[at - 1].sum()) for batch, at in zip(batches, lengths, strict=True))


def mosaic_reader(folder):
    """The shard readers under `StreamingDataset`, without its own work for each sample."""
    reader = owners_module("streaming.base.format.mds.reader").MDSReader
    listed = json.loads(Path(folder, "index.json").read_text())["shards"]
    shards = [reader.from_json(folder, None, shard) for shard in listed]
    places = [(shard, n) for shard in shards for n in range(len(shard))]
    order = np.concatenate(batches_of(len(places))).tolist()
    return sum(int(shard.get_item(n)["tokens"][-1]) for shard, n in map(places.__getitem__, order))


def numpy_gather(path):
    tokens = np.memmap(path, np.uint16, "r")
    windows = np.lib.stride_tricks.sliding_window_view(tokens, WINDOW)[:: WINDOW - 1]
    return sum(int(windows[batch][:, -1].sum()) for batch in batches_of(len(windows)))


def write(folder, megabytes):
    """Writes documents of about 500 tokens with each owner's writer. MDS gets a quarter of them."""
    rng = np.random.default_rng(0)
    builder = owners_module("megatron.core.datasets.indexed_dataset").IndexedDatasetBuilder
    writer = owners_module("streaming.base.format.mds.writer").MDSWriter
    megatron = builder(f"{folder}/tokens.bin", np.uint16)
    with writer(out=f"{folder}/mds", columns={"id": "int", "tokens": "ndarray:uint16"}) as mds:
        for number, length in enumerate(rng.geometric(1 / 500, megabytes * 1000).tolist()):
            tokens = rng.integers(0, 50_000, length, np.uint16)
            megatron.add_document(tokens, [length])
            if number % 4 == 0:
                mds.write({"id": number, "tokens": tokens})
    megatron.finalize(f"{folder}/tokens.idx")


def timed(epoch):
    start = time.process_time()
    return epoch(), time.process_time() - start


def check(megabytes, rounds):
    folder = tempfile.mkdtemp()
    prefix, mds = f"{folder}/tokens", f"{folder}/mds"
    windows = {"dtype": "uint16", "length": WINDOW, "step": WINDOW - 1}
    races = {
        "Megatron, over IndexedDataset": (
            partial(ours, prefix, ends),
            partial(megatron_reader, prefix),
        ),
        "MDS, over MDSReader": (
            partial(ours, mds, lambda batch: ends(batch["tokens"])),
            partial(mosaic_reader, mds),
        ),
        "Windows, over a NumPy gather": (
            partial(ours, f"{prefix}.bin", lambda batch: batch[:, -1], **windows),
            partial(numpy_gather, f"{prefix}.bin"),
        ),
    }
    try:
        write(folder, megabytes)
        for name, (our, their) in races.items():
            yield harness.equal(f"{name}: checksum", our(), their())
            ratios = [timed(their)[1] / timed(our)[1] for _ in range(rounds)]
            yield harness.at_least(f"{name}: speed", ratios, 1, "x")
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    harness.run(check, __doc__, megabytes=400, rounds=3)
