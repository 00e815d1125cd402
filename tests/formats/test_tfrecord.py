import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstream import _core
from shardstream.blocks.spec import Field, Lengths
from shardstream.errors import BadFileError
from shardstream.formats.tfrecord import TFRecord
from tests.support.oracles import check_examples, check_framing, read, records_of, same
from tests.support.scanning import read_in_steps
from tests.support.tfrecord import Steps, checked, example, frame, payloads, sized, varint

EXAMPLES, RAW = TFRecord(), TFRecord(raw=True)
KINDS = [st.integers(-(2**63), 2**63 - 1), st.integers(0, 60_000), st.floats(width=32), st.binary()]
FEATURES = st.one_of(
    st.none(),
    *(st.lists(kind, max_size=1) | st.lists(kind, min_size=30) for kind in KINDS[:2]),
    *(st.lists(kind) for kind in KINDS[2:]),
    *(st.lists(st.none() | st.lists(kind, min_size=1)).map(Steps) for kind in KINDS),
)


def framed(records):
    return b"".join(map(frame, records))


def spec_of(records):
    return EXAMPLES.spec(read(EXAMPLES, framed(records))[2])


def holding(*entry):
    return sized(1, sized(1, b"".join(entry)))


@given(
    st.lists(st.dictionaries(st.sampled_from(["a", "b", "é\n", ""]), FEATURES), max_size=4),
    st.integers(1, 999),
)
def test_any_examples(records, step):
    check_examples(list(map(example, records)), step)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ([1, 2], "int64"),
        ([0.5, None], "float32 | None"),
        ([b"a", b"b"], "bytes"),
        ([[1, 2], [3, 4]], "int64[2]"),
        ([[1], []], "int64[?]"),
        ([np.zeros(0)], "float32[0]"),
        ([[b"a", b"b"], [b"c"]], "bytes[?]"),
        ([None], "int64 | None"),
        ([1, 0.5], "object"),
        ([1, None, Steps([[1]])], "object | None"),
        ([Steps([[1], [2]]), Steps([])], "int64[?]"),
        ([Steps([[1]])], "int64[1]"),
        ([Steps([[1.0, 2.0]]), Steps([[1.0, 2.0]] * 2)], "float32[?, 2]"),
        ([Steps([[1], None]), Steps([[1, 2]])], "int64[?, ?]"),
        ([Steps([[b"a"], [b"b"]])], "bytes[2]"),
    ],
    ids=str,
)
def test_types(features, expected):
    records = [{"a": feature} for feature in features]
    assert repr(spec_of(records)["a"]) == expected
    check_examples(list(map(example, records)), 1)


def test_elements():
    records = [
        {"n": 1, "ids": [-1, 2], "x": 0.5, "tags": [b"\xff", b""], "kindless": None},
        {"tags": [b"b"], "x": 1.5, "ids": [3], "n": 2},
    ]
    expected = [
        {
            "ids": np.array([-1, 2]),
            "kindless": None,
            "n": np.int64(1),
            "tags": [b"\xff", b""],
            "x": np.float32(0.5),
        },
        {"ids": np.array([3]), "n": np.int64(2), "tags": [b"b"], "x": np.float32(1.5)},
    ]
    elements = read(EXAMPLES, framed(records))[3]
    assert same(elements, expected)
    assert list(elements[0]) == list(expected[0])
    assert spec_of(records)["ids"].lengths == Lengths(1, 2, 3, (0, 1, 1))


def test_only_the_fields_asked_for():
    record = {"a": list(range(99)), "b": list(range(200, 299)), "c": b"x"}
    data, spec = frame(record), {"b": spec_of([record])["b"]}
    elements = EXAMPLES.decode(records_of(data, [0], [len(data)]), spec).elements()
    assert same(elements, [{"b": np.arange(200, 299)}])


KEY, ONE, TWO = sized(1, b"a"), *(sized(3, sized(1, varint(n))) for n in (1, 2))


@pytest.mark.parametrize(
    "payload",
    [
        holding(sized(2, ONE), KEY),
        holding(KEY),
        holding(sized(2, ONE)),
        holding(KEY, sized(2, sized(3, b"\x08\x01" + sized(1, b"\x02\x03") + b"\x08\x04"))),
        holding(KEY, sized(2, sized(2, b"\x0d" + struct.pack("<f", 1.5)))),
        holding(KEY, sized(2, ONE + TWO), sized(2, ONE)),
        holding(KEY, sized(2, sized(1, sized(1, b"replaced")) + TWO)),
        example({"a": b"replaced", "b": 1}) + example({"a": 2}),
        example({"a": 1}) + sized(9, b"unknown") + b"\x50\x01",
        b"",
    ],
)
def test_every_spelling_that_protobuf_allows(payload):
    assert not EXAMPLES.scan(memoryview(frame(payload)), None, True).bad
    check_examples([payload], 99)


@pytest.mark.parametrize(
    "payload",
    [
        b"plain bytes",
        b"\x08\x01",
        sized(3, b"only unknown fields"),
        sized(1, example({"a": 1})),
        holding(sized(1, b"\xff"), sized(2, ONE)),
        holding(KEY, sized(2, sized(2, sized(1, b"abc")))),
        holding(KEY, sized(2, sized(3, sized(1, b"\x01" * 99 + b"\x80")))),
        holding(KEY, sized(2, sized(3, sized(1, b"\x80" * 10 + b"\x01" * 99)))),
        example({"a": 1}) + example({"a": Steps([[1]])}),
        example({"a": Steps([[1], [0.5]])}),
    ],
)
def test_other_payloads_are_not_taken_for_examples(payload):
    [(_, reason)] = read(EXAMPLES, frame(payload))[1]
    assert "raw=True" in reason
    assert read(RAW, frame(payload))[3] == [payload]


def test_too_many_features():
    survey = EXAMPLES.scan(
        memoryview(frame({f"f{n}": n for n in range(_core.MOST_FIELDS + 1)})), None, True
    ).survey
    with pytest.raises(BadFileError, match="raw=True"):
        EXAMPLES.spec(survey)


@pytest.mark.parametrize("step", [5, 999])
def test_a_flipped_bit_costs_its_own_record_alone(step):
    # The checksum of an eight-byte payload makes it look like a header.
    records = [b"first", struct.pack("<Q", 20), b"", b"x" * 40, b"last"]
    data = framed(records)
    starts = read(RAW, data)[0]
    for at in range(len(data)):
        damaged = data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]
        elements, [(offset, reason)] = read_in_steps(RAW, damaged, step)
        hit = np.searchsorted(starts, at, "right") - 1
        assert (elements, offset) == (records[:hit] + records[hit + 1 :], starts[hit])
        assert "checksum" in reason


def test_a_cut_is_never_a_clean_end():
    whole = frame(b"abc")
    for cut in range(1, len(whole)):
        elements, [(offset, reason)] = read_in_steps(RAW, whole + whole[:cut], 7)
        assert (elements, offset) == ([b"abc"], len(whole))
        assert "cut short" in reason


def test_a_huge_length_is_refused_before_more_is_read():
    data = memoryview(checked(struct.pack("<Q", 2**60)) + bytes(99))
    with pytest.raises(BadFileError, match="max_record_bytes"):
        RAW.scan(data, None, False)
    assert "max_record_bytes" in RAW.scan(data, None, True).bad[0].reason


def test_damage_after_indexing_is_found_when_read():
    data = frame(b"abc").replace(b"abc", b"abd")
    with pytest.raises(BadFileError, match="checksum"):
        RAW.decode(records_of(data, [0], [len(data)]), Field(bytes))


def test_signature_and_resync():
    assert frame(b"").hex() == "000000000000000029039807d8ea82a2"
    data = framed([b"x" * 35_615, b"y"])
    assert data.startswith(b"\x1f\x8b")
    assert [RAW.recognises(head) for head in (data, data[1:], data[:11], bytes(99))] == [1, 0, 0, 0]
    assert RAW.resync(memoryview(data), None) == 35_615 + 16
    assert RAW.resync(memoryview(data)[:999], None) is None


def test_samples(samples):
    others = {"tfrecord_iterator_test.tfrecord", "test_numerical_elwc.tfrecord"}
    for path in (samples / "tfrecord").iterdir():
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        records = list(payloads(data))
        check_framing(data, 50_000)
        check_examples(records, 50_000)
        assert len(read(EXAMPLES, data)[1]) == (len(records) if path.name in others else 0)
