import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstream import _core

MIXED = "naïve да 語 🙂".encode()


def strings(parts, text=True):
    return _core.strings(b"".join(parts), np.cumsum([0, *map(len, parts)]), text)


@given(st.lists(st.text(st.characters())))
def test_any_texts_come_back(texts):
    parts = [text.encode("utf-8", "surrogatepass") for text in texts]
    assert strings(parts) == texts
    assert strings(parts, text=False) == parts


@pytest.mark.usefixtures("each_kernel")
def test_every_character_comes_back():
    characters = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    random.Random(0).shuffle(characters)
    texts = ["".join(characters[at : at + 999]) for at in range(0, len(characters), 999)]
    assert strings([text.encode() for text in texts]) == texts


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("alphabet", ["a\0é", "aé語", "a\0éд語🙂", "🙂"])
def test_mixed_texts_of_every_length_come_back(alphabet):
    rng = random.Random(alphabet)
    texts = ["".join(rng.choices(alphabet, k=length)) for length in [*range(70)] * 20]
    texts += ["a" * size + alphabet[-1] for size in range(16375, 16390)]
    assert strings([text.encode() for text in texts]) == texts


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize(
    "parts", [[MIXED, b"\xff"], [MIXED[:-1]], [MIXED[:-1], MIXED[-1:]], [MIXED[:3], b"", MIXED[3:]]]
)
def test_a_text_that_is_not_utf8_raises(parts):
    with pytest.raises(UnicodeDecodeError):
        strings(parts)


@pytest.mark.parametrize("offsets", [[], [-1, 0], [2, 1], [0, 4], [0, 4, 3]])
def test_spans_must_exist(offsets):
    with pytest.raises(ValueError, match="out of bounds"):
        _core.strings(b"abc", np.array(offsets, np.int64), False)
