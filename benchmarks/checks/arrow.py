"""A shuffled epoch of Arrow streams, against pyarrow's and `datasets`' readers, by processor time.

Each side opens the file, and gives batches of NumPy arrays and strings in one process. The file is
laid out as `save_to_disk` lays it out, and has been indexed. pyarrow joins its record batches
first, in memory, since its `take` is far slower otherwise.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from datasets.table import MemoryMappedTable

import shardstream as ss
from benchmarks.checks import harness


def documents(rng):
    offsets = np.append(0, rng.integers(500, 5500, 40_000).cumsum()).astype(np.int32)
    text = rng.integers(97, 123, offsets[-1], np.uint8)
    return {"text": pa.StringArray.from_buffers(40_000, *map(pa.py_buffer, (offsets, text)))}


def tokens(rng):
    offsets = np.append(0, rng.lognormal(5.3, 0.6, 100_000).astype(int).cumsum())
    return {"tokens": pa.ListArray.from_arrays(offsets, rng.integers(0, 50_000, offsets[-1], "i4"))}


def table(rng):
    floats = {f"f{n}": rng.random(400_000, np.float32) for n in range(13)}
    return floats | {f"i{n}": rng.integers(0, 1 << 40, 400_000) for n in range(25)}


def collated(batch):
    def convert(column):
        if pa.types.is_string(column.type):
            return column.to_pylist()
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if pa.types.is_list(column.type):
            return column.flatten().to_numpy(), column.offsets.to_numpy()
        return column.to_numpy()

    return dict(zip(batch.column_names, map(convert, batch.columns), strict=True))


def with_shardstream(path, size):
    with ss.Loader(ss.open(path).shuffle().batch(size, ragged=True), workers=0) as loader:
        yield from loader


def with_pyarrow(path, size):
    whole = pa.ipc.open_stream(pa.memory_map(path)).read_all().combine_chunks()
    order = np.random.default_rng(0).permutation(len(whole))
    for start in range(0, len(order), size):
        yield collated(whole.take(order[start : start + size]))


def with_datasets(path, size):
    dataset = datasets.Dataset(MemoryMappedTable.from_file(path), fingerprint="0")
    dataset = dataset.shuffle(0, keep_in_memory=True, new_fingerprint="1")
    return map(collated, dataset.with_format("arrow").iter(size))


def rate(reader, path, size, seconds):
    """Rows for each second of processor time, over an epoch or the first `seconds` of it."""
    start, ids = time.process_time(), []
    for batch in reader(path, size):
        ids.append(batch["id"].copy())
        if time.process_time() - start > seconds:
            break
    spent, ids = time.process_time() - start, np.concatenate(ids)
    assert len(np.unique(ids)) == len(ids)
    return len(ids) / spent


def check(rounds, seconds):
    for make, size in ((documents, 64), (tokens, 256), (table, 4096)):
        with tempfile.TemporaryDirectory() as folder:
            path, made = str(Path(folder, "data.arrow")), pa.table(make(np.random.default_rng(0)))
            made = made.append_column("id", pa.array(np.arange(len(made))))
            with pa.ipc.new_stream(path, made.schema) as writer:
                writer.write_table(made, 1000)
            ss.open(path)
            measure = partial(rate, path=path, size=size, seconds=seconds)
            readers = with_shardstream, with_pyarrow, with_datasets
            ours, *others = np.array([list(map(measure, readers)) for _ in range(rounds)]).T
            yield harness.Row(f"{make.__name__}: rows a second", f"{np.median(ours):,.0f}")
            for name, theirs in zip(("pyarrow", "datasets"), others, strict=True):
                yield harness.at_least(f"{make.__name__}: over {name}", list(ours / theirs), 1, "x")


if __name__ == "__main__":
    harness.run(check, __doc__, rounds=3, seconds=1.5)
