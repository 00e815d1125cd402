"""tf.data, as its performance guide advises: batch before map, parallel calls, prefetch."""

import tensorflow as tf

from benchmarks.contestants import plain

READ_BYTES = 1 << 20
PARALLEL = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}


def iterated(dataset):
    yield from dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


def text(corpus, epochs):
    return tf.data.TextLineDataset(corpus.paths, buffer_size=READ_BYTES).repeat(epochs)


def index(corpus, epochs):
    batches = text(corpus, 1).batch(4096)
    yield int(batches.reduce(0, lambda count, batch: count + tf.size(batch)))


def lines(corpus, epochs):
    for batch in iterated(text(corpus, epochs).shuffle(plain.BUFFER, seed=0).batch(256)):
        yield [line.decode() for line in batch.tolist()]


def tokens(corpus, epochs):
    features = {
        "id": tf.io.FixedLenFeature([], tf.int64),
        "tokens": tf.io.RaggedFeature(tf.int64),
        "label": tf.io.FixedLenFeature([], tf.int64 if corpus.spelling == "first" else tf.float32),
    }

    def parse(payloads):
        batch = tf.io.parse_example(payloads, features)
        return batch | {"tokens": batch["tokens"].to_tensor(shape=[None, 256])}

    records = tf.data.TFRecordDataset(corpus.paths, buffer_size=READ_BYTES).repeat(epochs)
    return iterated(records.shuffle(plain.BUFFER, seed=0).batch(256).map(parse, **PARALLEL))


def windows(corpus, epochs, by):
    rows = tf.data.Dataset.from_tensor_slices(plain.signals(corpus)).repeat(epochs)
    cut = rows.map(lambda row: {name: tf.reshape(row[name], [768, 32]) for name in row})
    return iterated(cut.rebatch(512) if by == "rebatch" else cut.unbatch().batch(512))


def python_map(corpus, epochs):
    def hashed(batch):
        return plain.hash_lines([line.decode() for line in batch])

    batches = text(corpus, epochs).batch(64)
    return iterated(batches.map(lambda batch: tf.numpy_function(hashed, [batch], tf.int64)))
