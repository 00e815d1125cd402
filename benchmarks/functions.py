"""The user's functions in the workloads. Every contestant runs these same ones."""

from functools import cache

import numpy as np

from benchmarks.environments import TOKENIZER

IMAGE_SHAPE = (224, 224, 3)
WINDOW = 1025
"""Tokens in a window of `token-windows`."""


def hash_words(line):
    """About 100 µs of pure Python for a line of 200 bytes."""
    ids = []
    for word in line.encode().split():
        value = 0
        for byte in word * 12:
            value = (value * 31 + byte) % 50_257
        ids.append(value)
    return ids


def image(number):
    return np.full(IMAGE_SHAPE, number % 251, np.uint8)


def frames(signals):
    return {name: row.reshape(768, 32) for name, row in signals.items()}


@cache
def tokenizer(threads):
    import tokenizers

    tokenizers.set_max_threads(threads)
    return tokenizers.Tokenizer.from_file(TOKENIZER).compile()


def tokenize(batch, threads=1):
    encodings = tokenizer(threads).encode_batch(batch["text"])
    return {"tokens": [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]}
