import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstream.blocks.columns import Objects
from shardstream.errors import ElementError
from shardstream.formats.encoders import encode
from tests.support import tfrecord


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=40),
    st.lists(st.floats(width=32, allow_nan=False), min_size=1),
    st.lists(st.binary(), min_size=1),
)
def test_protobuf_reads_our_examples(integers, floats, strings):
    element = {"i": np.array(integers, np.int64), "f": floats, "b": strings, "n": 7, "s": "é"}
    data = encode(Objects([element]), "tfrecord")
    assert data == tfrecord.frame(data[12:-4])
    expected = {"i": integers, "f": floats, "b": strings, "n": [7], "s": ["é".encode()]}
    assert tfrecord.parse(data[12:-4]) == expected


def test_json_reads_our_lines():
    element = {"a": np.arange(2), "b": (np.float32(0.5), None), "c": "\ud800é\n\u2028", "d": 2**70}
    first, second, rest = encode(Objects([element, "x"]), "jsonl").split(b"\n")
    assert json.loads(first.decode()) == element | {"a": [0, 1], "b": [0.5, None]}
    assert (second, rest) == (b'"x"', b"")


def test_text_is_a_line_each():
    assert encode(Objects(["é", "", "a\rb"]), "text") == "é\n\na\rb\n".encode()


@pytest.mark.parametrize(
    ("format", "element", "reason"),
    [
        ("text", "a\nb", "line end"),
        ("text", "a\r", "line end"),
        ("text", "\ud800", "surrogates"),
        ("text", {"a": "b"}, "not a str"),
        ("jsonl", {"a": b"x"}, "bytes"),
        ("jsonl", {"a": [{1: 2}]}, "key 1 is not text"),
        ("jsonl", np.datetime64(1, "ns"), "datetime64"),
        ("tfrecord", [1], "not a dict"),
        ("tfrecord", {"a": 0.1}, "'a' would change as float32"),
        ("tfrecord", {"a": np.uint64(2**63)}, "'a' would change as int64"),
        ("tfrecord", {"a": np.eye(2)}, "flat sequence"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(format, element, reason):
    with pytest.raises(ElementError, match=f"{reason}.*msgpack"):
        encode(Objects([element]), format)
