import codecs
import random
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstream.blocks.spec import Field, Lengths
from shardstream.errors import BadFileError
from shardstream.formats.text import Text
from tests.support.oracles import check_text, read
from tests.support.scanning import read_in_steps


def lines_of(data, **options):
    elements, bad = read_in_steps(Text(**options), data, 3)
    assert not bad
    return elements


@given(
    st.lists(st.text() | st.sampled_from(["\n", "\r\n", "\r", " "])),
    st.integers(1, 50),
    st.booleans(),
)
def test_lines_are_pythons(parts, step, skip_blank):
    check_text("".join(parts).encode(), step, skip_blank)


@pytest.mark.parametrize("before", [0, 29, 30, 31, 62, 100])
def test_utf8_is_checked_as_python_checks_it(before):
    edges = b"\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5\xff"
    tails = [b"", b"\x80", b"a", b"\xbf\x80", b"\x80a", b"\x80\x80\x80"]
    cases = product(edges, edges, tails, [b"", b"z" * 40])
    lines = [
        b"a" * before + bytes([first, second]) + b"".join(rest) for first, second, *rest in cases
    ]
    check_text(b"\n".join(lines), 1 << 20)


def test_every_first_byte_is_checked_with_every_kind_of_second():
    cases = product(range(0x80, 0x100), range(0x78, 0xC8, 8), range(3))
    check_text(b"\n".join(bytes([a, b, *[0x80] * more]) for a, b, more in cases), 1 << 20)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", []),
        (codecs.BOM_UTF8, []),
        (b"\n", [""]),
        (codecs.BOM_UTF8 + b"a\r\n\r\nb", ["a", "", "b"]),
        (b"a\rb\n", ["a\rb"]),
        (b"10%\r50%\r100%\ndone\n", ["10%\r50%\r100%", "done"]),
        ("a\v\f\x1c\x85\u2028b\n".encode(), ["a\v\f\x1c\x85\u2028b"]),
        (b"a stray \0 byte\nmore\n", ["a stray \0 byte", "more"]),
        (b"1\x012\x013\x014\x015\x016\n", ["1\x012\x013\x014\x015\x016"]),
    ],
)
def test_what_a_line_is(data, expected):
    assert lines_of(data) == expected


def test_skip_blank():
    assert lines_of(b"\n a\n \t\r\n\nb\n ", skip_blank=True) == [" a", "b"]


@pytest.mark.parametrize("data", [b"a\r", b"a\rb", b"a\rb\r", b"a\rb\rc\n", b"a\rb\rc\r\n"])
def test_cr_alone_is_named(data):
    with pytest.raises(BadFileError, match="CR"):
        lines_of(data)


@pytest.mark.parametrize(
    "encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
)
@pytest.mark.parametrize(
    "text",
    [
        "one\ntwo\n",
        "one",
        "щи\nдым\n",
        "привет",
        "上下\r\n你好\r\n",
        "it\u2019s long " * 999 + "\n",
    ],
    ids=lambda text: ascii(text[:5]),
)
def test_wide_encodings_are_named(text, encoding):
    with pytest.raises(BadFileError, match=f'encoding="{encoding}"'):
        lines_of(text.encode(encoding))


def test_latin1_is_a_bad_record():
    elements, [(offset, reason)] = read_in_steps(Text(), "a\ncafé\nb".encode("latin-1"), 99)
    assert (elements, offset) == (["a", "b"], 2)
    assert "encoding=" in reason


def test_a_line_past_the_limit_is_a_bad_record():
    elements, [(offset, reason)] = read_in_steps(Text(max_record_bytes=3), b"abc\r\nabcd\n", 99)
    assert (elements, offset) == (["abc"], 5)
    assert "max_record_bytes" in reason


def test_the_spec_has_the_lengths_in_bytes():
    spec = Text().spec(read(Text(), "\né\nabcd\r\nabc".encode(), step=2)[2])
    assert (spec, spec.lengths) == (Field(str), Lengths(0, 4, 9, (1, 0, 2, 1)))
    assert Text().spec(Text().merge([])) == Field(str)


def test_resync():
    found = [Text().resync(memoryview(data), None) for data in (b"\nab\n", b"ab\nc", b"ab")]
    assert found == [1, 3, None]


@pytest.mark.parametrize("seed", range(6))
def test_long_texts_are_cut_and_checked_as_python_does(seed):
    """Lines of every length, with rare wide characters and rare bad bytes at any alignment."""
    rng = random.Random(seed)
    rare = ["é".encode(), "語".encode(), "🙂".encode(), b"\xf0\x9f\x99", b"\xc3", b"\x80"]
    rare = rare[: 3 if seed % 2 else 6]
    lines = []
    for _ in range(400):
        line = b"x" * rng.choice([0, 1, 2, 63, rng.randrange(600), rng.randrange(9000)])
        at = rng.randint(0, len(line))
        lines.append(line[:at] + rng.choice(rare) * (rng.random() < 0.1) + line[at:])
    good = [line.decode() for line in lines if line.decode(errors="ignore").encode() == line]
    _, bad, _, elements = read(Text(), b"\n".join([*lines, b"end"]), step=100_003)
    assert elements == [*good, "end"]
    assert len(bad) == len(lines) - len(good)
