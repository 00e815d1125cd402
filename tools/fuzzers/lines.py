"""Lines of text, against Python's UTF-8 decoder."""

from random import Random

from shardstream.formats.text import Text
from tests.support.oracles import check_stale, check_text
from tools.fuzzers._mutation import mutated, size, span, step

CHARACTERS = "a \t\r\x00\x7f\x80\u07ff\u0800\u2028\ud7ff\ue000\uffff\U00010000\U0010ffff"
WORDS = [bytes([byte]) for byte in b"\n\r\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xe0\xed\xf0\xf4\xf5"]


def trial(rng: Random) -> None:
    alphabet = CHARACTERS[: rng.choice([4, 6, len(CHARACTERS)])]
    lines = ["".join(rng.choices(alphabet, k=size(rng))) for _ in range(rng.randrange(8))]
    clean = "\n".join(lines).encode() * rng.choice([1] * 100 + [150])
    data = mutated(rng, clean, WORDS)
    check_text(data, step(rng, data), skip_blank=rng.random() < 0.3)
    check_stale(Text(), clean, data, *span(rng, data))
