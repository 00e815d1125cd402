"""MessagePack, with our arrays and tuples, against the `msgpack` package."""

from collections.abc import Callable
from random import Random
from typing import Any

import msgpack
import numpy as np

from shardstream.formats.msgpack import MessagePack
from shardstream.formats.msgpack_values import pack, unpack
from tests.support.references import check_msgpack, check_stale, identical
from tools.fuzzers._mutation import mutated, size, span, step

WORDS = [
    *(bytes([byte]) for byte in b"\x80\x81\x90\x92\xa1\xff\n\t" + bytes(range(0xC0, 0xE0))),
    b"ss\1",
]

SCALARS: list[Callable[[Random], Any]] = [
    lambda rng: rng.getrandbits(rng.choice([3, 7, 8, 16, 32, 53, 63])) * rng.choice([1, 1, -1]),
    lambda rng: rng.getrandbits(16),
    lambda rng: 2 ** rng.choice([53, 63, 64, 70]) * rng.choice([1, -1]) + rng.randint(-1, 1),
    lambda rng: rng.gauss(0, 1e6),
    lambda rng: rng.random() < 0.5,
    lambda rng: None,
    lambda rng: "".join(rng.choices(rng.choice(["abc", "aé€😀", "a\ud83d"]), k=size(rng))),
    lambda rng: rng.randbytes(size(rng)),
    lambda rng: msgpack.Timestamp(rng.getrandbits(rng.choice([30, 40])), rng.choice([0, 5])),
    lambda rng: msgpack.ExtType(rng.choice([1, 83]), rng.randbytes(size(rng))),
    lambda rng: np.float32(rng.random()),
]


def schema(rng: Random, depth: int = 0) -> Callable[[], Any]:
    """A function that makes values of one random structure, so that they get columns."""
    choice, fixed = rng.random() + 0.15 * depth, rng.choice([0, 0, 2])
    if choice < 0.45:
        keys = rng.choices(
            ["a", "b", "é", "", "\ud800", "ss\1t0", 7, (1,), b"k"], [9] * 4 + [1] * 5, k=3
        )
        fields = [(key, schema(rng, depth + 1)) for key in keys]
        return lambda: {key: make() for key, make in rng.sample(fields, rng.choice([2, 3, 3, 3]))}
    if choice < 0.6:
        items = [schema(rng, depth + 3) for _ in range(rng.choice([0, 1, 2, 3, 12]))]
        return lambda: tuple(make() for make in items[: rng.choice([1] + [12] * 20)])
    if choice < 0.85:
        item = schema(rng, depth + 3)
        return lambda: [item() for _ in range(fixed or size(rng) // (depth // 3 * 9 + 1))]
    if choice < 1.0:
        dtype, row = (
            rng.choice(["u1", ">i2", "f8", "M8[s]", "i1,f4"]),
            rng.choice([(), (), (3,), (0,)]),
        )
        return lambda: np.full((fixed or size(rng), *row), rng.randrange(100), dtype)
    usual, rare = rng.choice(SCALARS), rng.choice(SCALARS)
    return lambda: (rare if rng.random() < 0.03 else usual)(rng)


def trial(rng: Random) -> None:
    make = schema(rng)
    values = [make() for _ in range(rng.randint(1, 5))]
    clean = pack(values)
    assert identical(unpack(pack([values])), values)
    data = mutated(rng, clean, WORDS)
    check_msgpack(data, step(rng, data))
    check_stale(MessagePack(), clean, data, *span(rng, data))
