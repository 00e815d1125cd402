"""Examples and SequenceExamples in every spelling that protobuf allows, against `protobuf`."""

from random import Random

from shardstream.formats.tfrecord import TFRecord
from tests.support.oracles import check_examples, check_stale
from tests.support.tfrecord import frame, sized, varint
from tools.fuzzers._mutation import mutated, size, span, step

WORDS = [b"\x00", b"\x80", b"\xff" * 9, b"\x0a\x00", b"\x12\x00", b"\x1a\x00", b"\x08\x01", b"\x0b"]
UNKNOWN = [b"\x20\x07", b"\x2a\x02hi", b"\x35abcd", b"\x39abcdefgh"]


def message(rng: Random, fields: list[bytes]) -> bytes:
    """Joins the fields of a message, at times adding an unknown field or repeating one."""
    if rng.random() < 0.05:
        fields.insert(rng.randint(0, len(fields)), rng.choice(UNKNOWN + fields))
    return b"".join(fields)


def feature(rng: Random, kind: int, count: int) -> bytes:
    """A `Feature` of `kind` (1 bytes, 2 floats, 3 integers), packed or not, at times damaged."""
    if rng.random() < 0.03:
        return rng.choice([b"", feature(rng, rng.randint(1, 3), 1) + feature(rng, kind, count)])
    if kind == 1:
        return sized(
            1, message(rng, [sized(1, rng.randbytes(size(rng))) for _ in range(count % 5)])
        )
    widths = rng.choice([[16], [7, 14, 21, 56], [16] * 20 + [57, 64], [63, 64]])
    values = [
        rng.randbytes(4) if kind == 2 else varint(rng.getrandbits(rng.choice(widths)))
        for _ in range(count)
    ]
    if rng.random() < 0.1:
        fields = [(b"\x0d" if kind == 2 else b"\x08") + value for value in values]
    else:
        packed = b"".join(values)
        fields = [sized(1, mutated(rng, packed, WORDS) if rng.random() < 0.1 else packed)]
    return sized(kind, message(rng, fields))


def entry(rng: Random, name: bytes, value: bytes) -> bytes:
    fields = [sized(1, name), sized(2, value)] + [sized(2, value)] * (rng.random() < 0.03)
    return sized(1, b"".join(rng.sample(fields, len(fields))))


def trial(rng: Random) -> None:
    """Checks a few records of one random schema, some of them mutated."""
    names = [b"a", b"b", "é".encode(), b"", b"a rather longer name", b"c", b"d"]
    schema = [
        (
            rng.choice(names),
            rng.choice([1, 2, 3, 3]),
            rng.choice([None, None, 1, 3]),
            rng.choice([1, 1, 2]),
        )
        for _ in range(rng.randrange(4))
    ]

    def payload() -> bytes:
        parts: dict[int, list[bytes]] = {}
        for name, kind, count, part in schema:
            steps = [feature(rng, kind, count or size(rng)) for _ in range(rng.randint(1, 3))]
            value = steps[0] if part == 1 else message(rng, [sized(1, one) for one in steps[1:]])
            if rng.random() < 0.95:
                parts.setdefault(part, []).append(entry(rng, name, value))
        return message(rng, [sized(part, message(rng, entries)) for part, entries in parts.items()])

    clean = [payload() for _ in range(rng.randint(1, 4))]
    payloads = [rng.choice([one, mutated(rng, one, WORDS)]) for one in clean]
    check_examples(payloads, step(rng, b"".join(map(frame, payloads))))
    other = frame(mutated(rng, clean[0], WORDS))
    check_stale(TFRecord(), b"".join(map(frame, clean)), other, *span(rng, other))
