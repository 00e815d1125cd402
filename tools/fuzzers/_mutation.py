"""Random helpers for the fuzzers. Edits are small, so that a parser gets deep into the data."""

from collections.abc import Sequence
from random import Random


def mutated(rng: Random, data: bytes, words: Sequence[bytes] = ()) -> bytes:
    """`data` with up to three edits, which may bring in some of `words`."""
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
        start = rng.randint(0, len(data))
        stop = start + rng.choice([0, 0, 1, 1, 1, 2, 8, len(data)])
        source = rng.randint(0, len(data))
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start : start + 1])
        inserts = [b"", rng.randbytes(1), flipped, data[source : source + rng.randrange(40)]]
        data = data[:start] + rng.choice(rng.choice([inserts, words or inserts])) + data[stop:]
    return data


def size(rng: Random) -> int:
    """A random length: mostly small, and at times longer than a few SIMD vectors."""
    return rng.randrange(rng.choice([2, 4, 4, 20, 150]))


def step(rng: Random, data: bytes) -> int:
    """How many bytes a scan is given at a time."""
    return len(data) // rng.randint(1, 5) + 1


def span(rng: Random, data: bytes) -> list[int]:
    """A random start and stop in `data`, or half of the time all of it."""
    return rng.choice([[0, len(data)], sorted(rng.randint(0, len(data)) for _ in range(2))])
