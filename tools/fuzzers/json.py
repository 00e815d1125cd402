"""JSON Lines and JSON arrays, against `json`."""

import json
from collections.abc import Callable
from random import Random

from shardstream.formats.jsonl import JsonLines
from tests.support.oracles import check_json_array, check_json_lines, check_stale
from tools.fuzzers._mutation import mutated, size, span, step

WORDS = [
    *(bytes([byte]) for byte in b'{}[]:,"\\ \t\r\n-+.eE0019/\x00\x1f\x7f\x80\xc3\xed'),
    *b"null true false NaN Infinity -Infinity -0 1e400 ,, 00 9223372036854775808".split(),
    *rb"\u \ud800 \udc00 \ud83d\ude00 \u00e9 \u0061 \n".split(),
    b"\xef\xbb\xbf",
    b", ",
]


def integer(rng: Random) -> str:
    bits = rng.choice([3, 16, 16, 26, 53, 63, 64, 70])
    return str(
        rng.choice([rng.getrandbits(bits), 2**bits + rng.randint(-1, 1)]) * rng.choice([1, -1])
    )


def token(rng: Random) -> str:
    return str(rng.randrange(10 ** rng.randint(1, 8)) * rng.choice([1, 1, 1, -1]))


def real(rng: Random) -> str:
    """Any digits, or those of a point midway between two doubles."""
    if rng.random() < 0.2:
        places = rng.choice([1, 2, 3, 30, 1075])
        digits = (rng.getrandbits(54) | 1) * 5**places + rng.randint(-1, 1)
        return f"{digits}e-{places}"
    fraction = "".join(rng.choices("0000123456789", k=rng.randint(1, 22)))
    exponent = rng.choice(["", "", f"e{rng.randint(-30, 30)}", f"E{rng.randint(-340, 320):+}"])
    return f"{rng.choice(['0', '-0', token(rng)])}.{fraction}{exponent}"


def string(rng: Random) -> str:
    alphabet = rng.choice(["abc ", "abcdefgh" * 9 + '"\\\n\x01', "aé€😀\x7f", "a\ud83d\ude00"])
    text = "".join(rng.choices(alphabet, k=size(rng))) * rng.choice([1] * 50 + [60])
    return json.dumps(text, ensure_ascii="\ud83d" in alphabet or rng.random() < 0.5)


def word(rng: Random) -> str:
    return rng.choice(["null", "true", "false", "NaN", "-Infinity", "[]", "{}"])


def schema(rng: Random, comma: str, depth: int = 0) -> Callable[[], str]:
    """Makes values that are mostly alike, so that they get columns."""
    scalars = [integer, token, token, real, string, word]
    choice = rng.random() + 0.15 * depth
    if choice < 0.55:
        keys = rng.choices(["a", "b", "\\u0061", "é", "", "long enough key", "\\ud800"], k=3)
        fields = [(key, schema(rng, comma, depth + 1)) for key in keys]

        def members() -> str:
            some = rng.sample(fields, rng.choice([2, 3, 3, 3]))
            return "{" + comma.join(f'"{key}":{make()}' for key, make in some) + "}"

        return members
    if choice < 0.9:
        item, fixed = schema(rng, comma, depth + 3), rng.choice([0, 0, 2])
        return lambda: (
            f"[{comma.join(item() for _ in range(fixed or size(rng) // (depth // 3 * 9 + 1)))}]"
        )
    usual, rare = rng.choice(scalars), rng.choice(scalars)
    return lambda: (rare if rng.random() < 0.02 else usual)(rng)


def trial(rng: Random) -> None:
    make = schema(rng, rng.choice([",", ",", ", ", ", ", " ,\t "]))
    clean = [make().encode() for _ in range(rng.randint(1, 5))]
    lines = [rng.choice([line, mutated(rng, line, WORDS)]) for line in clean]
    data = rng.choice([b"\n", b"\r\n", b"\n\n"]).join(lines) + rng.choice([b"", b"\n"])
    check_json_lines(data, step(rng, data))
    array = b"[" + mutated(rng, rng.choice([b",", b",\n "]).join(clean) + b"]\n", WORDS)
    check_json_array(array, step(rng, array))
    check_stale(JsonLines(), b"\n".join(clean), lines[0], *span(rng, lines[0]))
