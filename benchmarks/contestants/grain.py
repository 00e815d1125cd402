"""Grain. Reading threads are off, as its documentation advises for data that is in memory, and
records are decoded a batch at a time."""

from contextlib import closing
from functools import partial

import grain
from absl import flags

from benchmarks import functions
from benchmarks.contestants import plain

flags.FLAGS.mark_as_parsed()  # Grain expects to have been started by absl.

NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def iterated(dataset, workers):
    if isinstance(dataset, grain.MapDataset):
        dataset = dataset.to_iter_dataset(NO_THREADS)
    options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=4)
    with closing(iter(dataset.mp_prefetch(options))) as batches:
        yield from batches


def mapped(corpus):
    return grain.MapDataset.source(plain.MappedLines(corpus))


def decoded(lines):
    return [line.decode() for line in lines]


def lines(corpus, epochs, workers):
    batches = mapped(corpus).shuffle(seed=0).repeat(epochs).batch(256, batch_fn=decoded)
    return iterated(batches, workers)


def tokens(corpus, epochs, workers):
    """Grain's TFRecord reader does not verify checksums."""
    if corpus.suffix == ".tfrecord":
        paths = grain.MapDataset.source(corpus.paths).repeat(epochs)
        files = paths.map(grain.experimental.TFRecordIterDataset)
        records = grain.experimental.WindowShuffleIterDataset(
            grain.experimental.InterleaveIterDataset(files, cycle_length=1),
            window_size=plain.BUFFER,
            seed=0,
        )
    else:
        records = mapped(corpus).shuffle(seed=0).repeat(epochs)
    return iterated(records.batch(256, batch_fn=partial(plain.decode_tokens, corpus)), workers)


def windows(corpus, epochs, workers):
    arrays = plain.signals(corpus)
    rows = grain.MapDataset.range(len(arrays["mix"])).repeat(epochs)
    cut = rows.map(lambda row: functions.frames({name: arrays[name][row] for name in arrays}))
    rebatched = grain.experimental.RebatchIterDataset(cut.to_iter_dataset(NO_THREADS), 512)
    return iterated(rebatched, workers)


def python_map(corpus, epochs, workers):
    batches = mapped(corpus).repeat(epochs).batch(64, batch_fn=decoded)
    return iterated(batches.map(plain.hash_lines), workers)


def transport(corpus, epochs, workers):
    images = grain.MapDataset.range(corpus.records).repeat(epochs).map(functions.image)
    return iterated(images.batch(64), workers)
