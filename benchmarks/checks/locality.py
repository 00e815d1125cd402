"""How many ranks and machines read each shard, by `sharding=`, and what dealing costs a rank.

It follows every rank's real plan through a whole epoch of a synthetic manifest, and reads nothing.
A machine has eight neighbouring ranks.
"""

import tempfile
from collections import Counter
from itertools import repeat
from pathlib import Path
from time import process_time

import numpy as np

import shardstream as ss
from benchmarks.checks import harness
from shardstream.engine.schedule import KnownLength
from shardstream.engine.state import Checkpoint
from shardstream.engine.tasks import ChunkTask, Job, ReadTask
from shardstream.indexer.build import open_manifest
from shardstream.manifest.writer import write_manifest
from shardstream.stages.base import FIRST, sources_of

PER_MACHINE = 8
RANK_LIMITS = {7: 1.6, 24: 1.6}
MACHINE_LIMITS = {96: 1.6, 200: 1.6, 256: 1.6, 1000: 3, 1024: 3}


def synthetic(folder, shards, records):
    """A corpus that lists one file of 4 MiB, which is one shard of `records`, many times over."""
    length = (4 << 20) // records
    np.zeros((records, length), np.uint8).tofile(folder / "tokens.bin")
    one = open_manifest(folder / "tokens.bin", dtype="uint8", length=length)
    path = str(folder / "synthetic.manifest")
    write_manifest(path, one.storage, one.settings, repeat(one.indexed(0), shards))
    return ss.open(path)


def records_read(ds, rank, world, sharding):
    """The corpus's records that a rank's tasks ask for in an epoch. A stream has one chain."""
    options = {"rank": rank, "world_size": world, "sharding": sharding, "remainder": "uneven"}
    schedule = ss.Loader(ds, workers=0, **options)._settled()
    job = Job(schedule.root)
    last = job.numbers[schedule.root]
    if isinstance(schedule, KnownLength):
        share = schedule.share(Checkpoint())
        task = ReadTask(last, FIRST, share.batches, share)
    else:
        chunks = range(rank, job.chunk_order(last).count + rank, world)
        task = ChunkTask(last, FIRST, chunks, rank=schedule.rank)
    requests = (source for request in task.requests(job) for source in sources_of(request))
    return np.concatenate([request.positions for request in requests])


def readers(ds, records, world, sharding):
    """The mean numbers of ranks and of machines that read a shard, which has `records`."""
    on_ranks, on_machines = Counter(), Counter()
    for first in range(0, world, PER_MACHINE):
        fetched = set()
        for rank in range(first, min(first + PER_MACHINE, world)):
            counts = np.bincount(records_read(ds, rank, world, sharding) // records)
            on_ranks.update(shards := np.flatnonzero(counts).tolist())
            fetched.update(shards)
        on_machines.update(fetched)
    return on_ranks.total() / len(on_ranks), on_machines.total() / len(on_machines)


def planning_cost(ds, world, sharding):
    """Nanoseconds of CPU to plan one element of a rank: the least of five epochs."""
    costs = []
    for _ in range(5):
        began = process_time()
        count = len(records_read(ds, world // 2, world, sharding))
        costs.append((process_time() - began) * 1e9 / count)
    return min(costs)


def pipelines(corpus):
    half = len(corpus) // 2
    halves = [corpus[:half].shuffle(seed=0), corpus[half:].shuffle(seed=1)]
    return {
        "shuffle": corpus.shuffle().batch(32),
        "split": corpus.train_test_split(0.1)[0].shuffle().batch(32),
        "mix": ss.mix(halves, [1, 1], length=len(corpus)).batch(32),
        "shuffle, filter": corpus.shuffle().filter(len),
        "filter, shuffle": corpus.filter(len).shuffle(),
        "in order": corpus.batch(32),
    }


def check(shards, records):
    with tempfile.TemporaryDirectory() as folder:
        for name, ds in pipelines(synthetic(Path(folder), shards, records)).items():
            for world, limit in (RANK_LIMITS | MACHINE_LIMITS).items():
                unit = "ranks" if world in RANK_LIMITS else "machines"
                stride, local = (
                    readers(ds, records, world, sharding)[unit == "machines"]
                    for sharding in ("stride", "local")
                )
                figure = f"{name} on {world:,} ranks: {unit} for each shard"
                measured = f"{stride:.2f} by stride, {local:.2f} local"
                if name == "in order":
                    yield harness.Row(figure, measured)
                else:
                    yield harness.Row(figure, measured, f"at most {limit}", local <= limit)
            stride, local = (planning_cost(ds, 1024, one) for one in ("stride", "local"))
            figure = f"{name} on 1,024 ranks: ns to plan an element"
            yield harness.Row(figure, f"{stride:.0f} by stride, {local:.0f} local")


if __name__ == "__main__":
    harness.run(check, __doc__, shards=16001, records=512)
