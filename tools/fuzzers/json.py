"""JSON Lines, arrays, objects end to end and wrapped records, against `json`."""

import json
from collections.abc import Callable
from random import Random
from typing import Any

from shardstream.errors import BadFileError
from shardstream.formats.interface import Header
from shardstream.formats.jsonl import JsonLines
from tests.support.oracles import (
    BAD,
    check_json_array,
    check_json_lines,
    check_stale,
    loads,
    read,
    same,
)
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
    """A decimal number with random digits, or one at or next to the midpoint of two doubles."""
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
    """A function that makes JSON texts of one random structure, so that they get columns."""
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


def values_in(data: bytes) -> list[Any] | None:
    """The objects and arrays that `data` holds end to end, or None if it holds anything else."""
    values = []
    try:
        text = data.decode()
        while text := text.lstrip(" \t\r\n\ufeff"):
            value, stop = json.JSONDecoder().raw_decode(text)
            values.append(value)
            text = text[stop:]
    except ValueError:
        return None
    return values if all(isinstance(value, dict | list) for value in values) else None


def outcome(format: JsonLines, data: bytes, size: int, layout: str) -> Any:
    """The elements and the bad records' offsets, or None if the file is refused."""
    try:
        _, bad, _, elements = read(format, data, size, Header(0, layout))
    except BadFileError:
        return None
    return [elements, [offset for offset, _ in bad]]


def check_end_to_end(rng: Random, texts: list[bytes]) -> None:
    objects = [b'{%s"k": %s}' % (rng.choice([b"", b"\n", b"\n  "]), text) for text in texts]
    data = mutated(rng, rng.choice([b"", b" ", b"\n", b"\r\n"]).join(objects), WORDS)
    found, expected = outcome(JsonLines(), data, step(rng, data), "end to end"), values_in(data)
    assert found[1] if expected is None else same(found, [expected, []])
    assert same(found, outcome(JsonLines(), data, len(data) + 1, "end to end"))


def check_wrapped(rng: Random, texts: list[bytes]) -> None:
    """Sound JSON gives its array or is refused. Damage to the array itself never goes unnoticed."""
    before = b'{"x": %s, "r": {"y":%s,\n"items" : [' % (rng.choice(texts), rng.choice(texts))
    items, after = b",".join(texts), b'], "z": %s}, "items": []}' % rng.choice(texts)
    format, clean = JsonLines(record_path="r.items"), before + items + after
    data = mutated(rng, clean, WORDS)
    found, whole = outcome(format, data, step(rng, data), "wrapped"), loads(data)
    assert same(found, outcome(format, data, len(data) + 1, "wrapped"))
    if whole is not BAD:
        try:
            expected = whole["r"]["items"]
        except (KeyError, TypeError):
            expected = None
        # A key that comes twice is refused, though `json` takes the last.
        if data.count(b'"items"') <= 2 and data.count(b'"r"') <= 1:
            assert same(found, [expected, []] if isinstance(expected, list) else None)
    elif found and not found[1] and data.startswith(before):
        array = data[len(before) - 1 :].decode(errors="replace")
        assert same(found[0], json.JSONDecoder().raw_decode(array)[0])


def trial(rng: Random) -> None:
    make = schema(rng, rng.choice([",", ",", ", ", ", ", " ,\t "]))
    clean = [make().encode() for _ in range(rng.randint(1, 5))]
    lines = [rng.choice([line, mutated(rng, line, WORDS)]) for line in clean]
    data = rng.choice([b"\n", b"\r\n", b"\n\n"]).join(lines) + rng.choice([b"", b"\n"])
    check_json_lines(data, step(rng, data))
    array = b"[" + mutated(rng, rng.choice([b",", b",\n "]).join(clean) + b"]\n", WORDS)
    check_json_array(array, step(rng, array))
    check_end_to_end(rng, clean)
    check_wrapped(rng, clean)
    check_stale(JsonLines(), b"\n".join(clean), lines[0], *span(rng, lines[0]))
