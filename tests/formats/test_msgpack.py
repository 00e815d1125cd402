import collections
import datetime
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as drawn

import shardstream as ss
from shardstream.blocks.columns import Dense, Lists, Objects
from shardstream.blocks.spec import Field
from shardstream.errors import BadFileError, BadRecordError, ElementError
from shardstream.formats.encoders import encode
from shardstream.formats.msgpack import MessagePack
from shardstream.formats.msgpack_values import pack
from tests.support.oracles import records_of
from tests.support.references import check_msgpack, identical
from tests.support.scanning import read_in_steps, scan_in_steps

GOLDEN = Path(__file__).with_name("golden") / "values-v1.msgpack"
GOLDEN_VALUES = [
    {
        "tokens": np.arange(n, dtype="<u2"),
        "image": np.full((2, 1, 3), n, ">f4"),
        "label": np.int8(n),
        "pair": (n, "\ud800é"),
        "big": -(2**70) * n,
    }
    for n in range(3)
]

PLAIN = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.text(max_size=3),
    st.binary(max_size=3),
)
ARRAYS = drawn.arrays(
    drawn.scalar_dtypes() | drawn.unicode_string_dtypes() | drawn.array_dtypes(),
    drawn.array_shapes(min_side=0, max_side=2),
)
KEYS = st.sampled_from(["a", "b", 1, b"c", "ss\1t0"])


def nests(inner):
    return st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)


@given(st.lists(st.recursive(PLAIN, nests, max_leaves=6), max_size=4), st.integers(1, 30))
def test_what_the_package_writes_comes_back_wherever_it_is_cut(values, step):
    elements, bad = read_in_steps(MessagePack(), b"".join(map(msgpack.packb, values)), step)
    assert identical(elements, values)
    assert not bad


@given(st.binary(max_size=20), st.integers(1, 9))
def test_any_bytes_are_read_or_refused_as_the_package_does(data, step):
    check_msgpack(data, step)


@given(
    st.lists(
        st.recursive(
            PLAIN | ARRAYS | st.integers() | st.just("\udfff"),
            lambda inner: nests(inner) | st.lists(inner, max_size=3).map(tuple),
            max_leaves=4,
        ),
        max_size=2,
    )
)
def test_what_we_write_comes_back_with_its_types(values):
    elements, _ = read_in_steps(MessagePack(), encode(Objects(values * 2), "msgpack"), 1000)
    assert identical(elements, values * 2)


def test_the_stored_format_stays_as_it_is():
    assert pack(GOLDEN_VALUES) == GOLDEN.read_bytes()
    assert identical(list(ss.open(GOLDEN)), GOLDEN_VALUES)


def test_arrays_and_tuples_become_columns():
    format, data = MessagePack(), GOLDEN.read_bytes()
    _, starts, _, survey = scan_in_steps(format, data, 50)
    spec = format.spec(survey)
    assert spec == {
        "tokens": Field(np.dtype("<u2"), (None,)),
        "image": Field(np.dtype(">f4"), (2, 1, 3)),
        "label": Field(np.dtype(np.int8)),
        "pair": (Field(np.dtype(np.int64)), Field(str)),
        "big": Field(object),
    }
    assert spec["tokens"].lengths.histogram == (1, 1, 1)
    columns = format.decode(records_of(data, starts, [len(data)] * 3), spec).fields
    kinds = [type(columns[name]) for name in ("tokens", "image", "label")]
    assert kinds == [Lists, Dense, Dense]
    assert columns["pair"].kind is tuple
    assert columns["image"].array.flags.writeable


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        datetime.date(2024, 1, 2),
        collections.namedtuple("Point", "x y")(1, 2),
        np.array([{}]),
        np.ma.masked_equal([1, 2], 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_come_back_changed_is_refused(value):
    with pytest.raises(ElementError, match="cannot be stored"):
        encode(Objects([{"a": value}]), "msgpack")


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (b"\xa1\xff", "not UTF-8"),
        (b"\x81\x90\x01", "for a key"),
        (msgpack.packb(msgpack.ExtType(83, b"ss\2a")), "newer version"),
    ],
)
def test_a_bad_record_hides_no_others(record, reason):
    elements, [(offset, found)] = read_in_steps(MessagePack(), b"\1" + record + b"\2", 2)
    assert (elements, offset, reason in found) == ([1, 2], 1, True)


@pytest.mark.parametrize(
    ("data", "error", "reason"),
    [
        (b"\x01\x92\x01", BadRecordError, "record 1, at byte 1.*cut short"),
        (b"\xdd\xff\xff\xff\xff\x01", BadRecordError, "cut short"),
        (b"\x01\xc1\x01", BadFileError, "not MessagePack"),
        (b"\x91" * 1_000_000, BadFileError, "max_depth"),
        (msgpack.packb(msgpack.ExtType(83, b"ss\1s|O\n" + bytes(8))), BadFileError, "damaged"),
    ],
    ids=range(5),
)
def test_damaged_files_are_refused(tmp_path, data, error, reason):
    (tmp_path / "a.msgpack").write_bytes(data)
    with pytest.raises(error, match=reason):
        ss.open(tmp_path)
