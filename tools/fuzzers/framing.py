"""Damaged TFRecord framing, against a plain reading of it in Python."""

import struct
from random import Random

from shardstream.formats.tfrecord import TFRecord
from tests.support.oracles import check_framing, check_stale
from tests.support.tfrecord import checked, frame
from tools.fuzzers._mutation import mutated, size, span, step

HEADERS = [checked(struct.pack("<Q", length)) for length in (0, 1, 40, 2**31, 2**60)]


def trial(rng: Random) -> None:
    payloads = [
        rng.randbytes(size(rng) * rng.choice([1, 1, 1, 4])) for _ in range(rng.randrange(6))
    ]
    clean = b"".join(frame(frame(one) if rng.random() < 0.1 else one) for one in payloads)
    data = mutated(rng, clean, HEADERS)
    check_framing(data, step(rng, data))
    data = mutated(rng, clean, [checked(struct.pack("<Q", 2**64 - rng.randint(1, 17)))])
    check_stale(TFRecord(raw=True), clean, data, *span(rng, data))
